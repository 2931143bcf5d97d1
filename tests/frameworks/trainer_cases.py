"""Subclasses of transformers' Trainer. Each loads what it has saved with its own library."""

import functools
import os

import datasets
import peft
import pytest
import sentence_transformers
import tokenizers
import torch
import transformers
import trl
from cases import world_size
from sentence_transformers.sentence_transformer import losses, modules
from torch.testing import assert_close

import shardkeep
from shardkeep.transformers import adapt

WORDS = ["<pad>", "<eos>", "<unk>", *(f"w{number}" for number in range(29))]
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"vocab_size": len(WORDS), "pad_token_id": 0}
OPTIONS = {
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "max_steps": 5,
    "learning_rate": 0.01,
    # A large one keeps Adam from blowing up the rounding noise of a gradient that is zero in theory.
    "adam_epsilon": 1e-3,
    "logging_steps": 2,
    "save_steps": 4,
    "use_cpu": True,
    "bf16": False,
    "report_to": "none",
    "disable_tqdm": True,
}


def tokenizer():
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: at for at, w in enumerate(WORDS)}, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "<eos>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special)


def pretrained(run, name):
    return str(run.folder.parents[1] / "models" / name)


def models(run):
    """Makes the random models that the other cases start from."""
    torch.manual_seed(0)
    llama = functools.partial(transformers.LlamaConfig, **SIZES, eos_token_id=1, bos_token_id=None)
    made = {
        "llama": transformers.LlamaForCausalLM(llama()),
        "dropping": transformers.LlamaForCausalLM(llama(attention_dropout=0.1)),
        "judge": transformers.LlamaForSequenceClassification(llama(num_labels=1)),
        "bert": transformers.BertModel(transformers.BertConfig(**SIZES)),
    }
    for name, model in made.items() if os.environ["RANK"] == "0" else ():
        model.save_pretrained(pretrained(run, name))
        tokenizer().save_pretrained(pretrained(run, name))


def texts(*columns, count=24):
    draw = torch.Generator().manual_seed(0)

    def text(length):
        return (
            "".join(f" {WORDS[at]}" for at in torch.randint(3, len(WORDS), (length,), generator=draw)) + " "
        )

    return datasets.Dataset.from_dict({name: [text(2 + at % 3) for at in range(count)] for name in columns})


class Killer(transformers.TrainerCallback):
    def __init__(self, run):
        self.run = run

    def on_step_begin(self, args, state, control, **_):
        self.run.may_die("begin", state.global_step)

    def on_log(self, args, state, control, **_):
        self.run.may_die("log", state.global_step)


def train(run, kind, *arguments, **options):
    torch.manual_seed(0)
    trainer = (adapt(kind) if run.is_ours else kind)(*arguments, callbacks=[Killer(run)], **options)
    trainer.train()
    trainer.save_model(run.folder / "saved")
    trainer.accelerator.wait_for_everyone()
    return trainer


def outcome(trainer, loaded):
    weights = trainer.model.state_dict()
    assert_close(loaded.state_dict(), weights, rtol=0, atol=0)
    noisy = ("_runtime", "_second", "_time", "total_flos")
    logs = [{k: v for k, v in log.items() if not k.endswith(noisy)} for log in trainer.state.log_history]
    result = {"weights": weights, "logs": [{k: float(v) for k, v in log.items()} for log in logs]}
    if reference := getattr(trainer, "ref_model", None):
        result["reference"] = reference.state_dict()
    return result


def causal_outcome(run, trainer, base):
    for other in (getattr(trainer, "ref_model", None), *getattr(trainer, "reward_funcs", ())):
        if isinstance(other, torch.nn.Module):
            assert all((type(p) is not torch.nn.Parameter) == run.is_ours for p in other.parameters())
    load = transformers.AutoModelForCausalLM.from_pretrained
    if isinstance(trainer.model, peft.PeftModel):
        return outcome(trainer, peft.PeftModel.from_pretrained(load(base), run.folder / "saved"))
    return outcome(trainer, load(run.folder / "saved"))


def adapters(has_lora):
    return peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM") if has_lora else None


def sft(run, has_lora=False):
    base = model = pretrained(run, "dropping")
    options = {}
    if run.is_ours and has_lora:
        with shardkeep.empty_weights():
            model = transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(base))
        options["weights"] = base
    args = trl.SFTConfig(run.folder, **OPTIONS)
    trainer = train(
        run,
        trl.SFTTrainer,
        model,
        args,
        train_dataset=texts("text"),
        peft_config=adapters(has_lora),
        **options,
    )
    return causal_outcome(run, trainer, base)


def dpo(run, has_lora=False):
    base = pretrained(run, "llama")
    options = {"sync_ref_model": not has_lora, "ref_model_sync_steps": 2, "bf16": run.form == "bf16"}
    args = trl.DPOConfig(run.folder, **OPTIONS | options)
    data = texts("prompt", "chosen", "rejected")
    trainer = train(run, trl.DPOTrainer, base, args=args, train_dataset=data, peft_config=adapters(has_lora))
    return causal_outcome(run, trainer, base)


def ones(completions, **_):
    return [float(text.count("1")) for text in completions]


def grpo(run, has_lora=False):
    base, judge = pretrained(run, "llama"), pretrained(run, "judge")
    options = {"num_generations": 2, "num_iterations": 2, "max_completion_length": 4, "beta": 0.1}
    args = trl.GRPOConfig(run.folder, **OPTIONS, **options)
    data = texts("prompt", count=8)
    trainer = train(run, trl.GRPOTrainer, base, [ones, judge], args, data, peft_config=adapters(has_lora))
    return causal_outcome(run, trainer, base)


sft_lora, dpo_lora, grpo_lora = (functools.partial(case, has_lora=True) for case in (sft, dpo, grpo))


def seq2seq(run):
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2, "vocab_size": len(WORDS)}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0))
    words = tokenizer()
    rows = [{**words(row["a"]), "labels": words(row["b"]).input_ids} for row in texts("a", "b")]
    options = {"eval_strategy": "steps", "predict_with_generate": True, "generation_max_length": 4}
    args = transformers.Seq2SeqTrainingArguments(run.folder, **OPTIONS, **options)
    data = transformers.DataCollatorForSeq2Seq(words, model), rows, rows[:5]

    def metrics(prediction):
        return {"generated": prediction.predictions.sum()}

    trainer = train(run, transformers.Seq2SeqTrainer, model, args, *data, compute_metrics=metrics)
    return outcome(trainer, transformers.AutoModelForSeq2SeqLM.from_pretrained(run.folder / "saved"))


def sentences(run):
    encoder = modules.Transformer(pretrained(run, "bert"))
    model = sentence_transformers.SentenceTransformer(modules=[encoder, modules.Pooling(16)], device="cpu")
    options = OPTIONS | {"ddp_find_unused_parameters": True}
    args = sentence_transformers.SentenceTransformerTrainingArguments(run.folder, **options)
    loss = losses.MultipleNegativesRankingLoss(model)
    kind = sentence_transformers.SentenceTransformerTrainer
    trainer = train(run, kind, model, args, texts("anchor", "positive"), loss=loss)
    # Its own `_save` runs on every rank, and two that wrote the weights would race.
    trainer.save_model(own := run.folder / f"rank-{os.environ['RANK']}")
    assert (own / "model.safetensors").exists() == trainer.is_world_process_zero()
    return outcome(trainer, sentence_transformers.SentenceTransformer(str(run.folder / "saved")))


def plain(run):
    """It draws no random numbers and keeps the total batch size, so any number of ranks gives the same."""
    model = transformers.AutoModelForCausalLM.from_pretrained(pretrained(run, "llama"))
    rows = torch.randint(len(WORDS), (24, 6), generator=torch.Generator().manual_seed(0))
    options = {"gradient_accumulation_steps": 4 // world_size(), "fp16": run.form == "fp16"}
    args = transformers.TrainingArguments(run.folder, **OPTIONS | options | {"logging_steps": 1})
    trainer = train(
        run, transformers.Trainer, model, args, None, [{"input_ids": r, "labels": r} for r in rows]
    )
    return outcome(trainer, transformers.AutoModelForCausalLM.from_pretrained(run.folder / "saved"))


def overflowing(run):
    """Under fp16 the first steps overflow. The scheduler must wait for them, as it does with a GradScaler."""

    class Steep(transformers.Trainer):
        def compute_loss(self, *args, **kwargs):
            return 8 * super().compute_loss(*args, **kwargs)

    model = transformers.AutoModelForCausalLM.from_pretrained(pretrained(run, "llama"))
    rows = torch.randint(len(WORDS), (24, 6), generator=torch.Generator().manual_seed(0))
    args = transformers.TrainingArguments(run.folder, **OPTIONS | {"fp16": True, "max_steps": 10})
    before = shardkeep.stats()["skipped_steps"]
    trainer = train(run, Steep, model, args, None, [{"input_ids": r, "labels": r} for r in rows])
    return {
        "skipped": shardkeep.stats()["skipped_steps"] - before,
        "scheduled": trainer.lr_scheduler.last_epoch,
    }


def refusals(run):
    with pytest.raises(shardkeep.Error, match=r"takes a subclass of transformers\.Trainer"):
        adapt(trl.SFTConfig)
    model = pretrained(run, "llama")
    with pytest.raises(shardkeep.Error, match="weights= fills the model that is given"):
        adapt(trl.SFTTrainer)(model, weights=model)
    args = trl.GRPOConfig(run.folder, **OPTIONS | {"use_cpu": False}, num_generations=2)
    with pytest.raises(shardkeep.Error, match="GRPOConfig has worked out its batch sizes for one rank"):
        adapt(trl.GRPOTrainer)(model, ones, args, texts("prompt"))

"""Our Trainer beside that of transformers. As a script, this is a job whose trainers get killed."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from jobs import ALONE, TWO, Job, on
from torch.testing import assert_close

import shardkeep

pytest.importorskip("transformers", minversion="5.27")

from shardkeep.transformers import Trainer

VOCABULARY, LENGTH = 48, 8
# On two ranks an epoch is five batches, and so three steps of which the last is short.
SAMPLES = 20
OPTIONS = {
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "num_train_epochs": 2,
    "learning_rate": 0.01,
    # A large one keeps Adam from blowing up the rounding noise of a gradient that is zero in theory.
    "adam_epsilon": 1e-3,
    "weight_decay": 0.1,
    "max_grad_norm": 0.5,
    "warmup_steps": 1,
    "logging_steps": 1,
    "disable_tqdm": True,
}


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, vocab_size=VOCABULARY, attention_dropout=0.1)
    return transformers.LlamaForCausalLM(config)


def lora():
    return peft.get_peft_model(llama(), peft.LoraConfig(r=4, target_modules="all-linear", lora_dropout=0.1))


def texts(count):
    """Each has its own number of labels, so that a mean of means would be wrong."""
    rows = torch.randint(VOCABULARY, (count, LENGTH), generator=torch.Generator().manual_seed(count))
    hidden = [torch.arange(LENGTH) < at % 5 for at in range(count)]
    return [{"input_ids": r, "labels": r.masked_fill(h, -100)} for r, h in zip(rows, hidden, strict=True)]


def mask_at_random(samples):
    batch = transformers.default_data_collator(samples)
    batch["input_ids"] = batch["input_ids"] * (torch.rand(batch["input_ids"].shape) > 0.2)
    return batch


def accuracy(prediction):
    return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}


def make(folder, build=llama, kind=Trainer, callbacks=None, **options):
    args = transformers.TrainingArguments(folder, **OPTIONS | options)
    data = (mask_at_random, texts(SAMPLES), texts(5))
    return kind(build(), args, *data, compute_metrics=accuracy, callbacks=callbacks)


def logs(trainer):
    timings = ("_runtime", "_second", "_time")
    return [
        {k: float(v) for k, v in log.items() if not k.endswith(timings)} for log in trainer.state.log_history
    ]


def assert_alike(ours, stock):
    assert_close(logs(ours), logs(stock), rtol=1e-4, atol=1e-6)
    assert_close(ours.model.state_dict(), stock.model.state_dict(), rtol=1e-4, atol=1e-5)


@on(TWO)
@pytest.mark.parametrize("optim", ["adafactor", "adamw_bnb_8bit", "schedule_free_adamw"])
def test_another_optimizer_trains_and_resumes_as_in_the_stock_trainer(job, folder, optim):
    options = {"optim": optim, "max_steps": 3, "save_steps": 2, "eval_strategy": "steps", "eval_steps": 2}
    for checkpoint in (None, "checkpoint-2"):
        trainers = []
        for name, kind in (("ours", Trainer), ("stock", transformers.Trainer)):
            trainers.append(make(folder / optim / name, llama, kind, use_cpu=True, **options))
            trainers[-1].train(checkpoint and str(folder / optim / name / checkpoint))
            dist.barrier()
        assert_close(*(trainer.model.state_dict() for trainer in trainers), rtol=1e-3, atol=1e-4)


@on(TWO)
def test_a_model_that_was_sharded_with_no_optimizer_is_trained(job, folder):
    stock = make(folder / "stock", llama, transformers.Trainer, use_cpu=True, max_steps=2)
    stock.train()
    ours = make(folder / "ours", lambda: shardkeep.shard(llama()), max_steps=2)
    ours.train()
    assert_alike(ours, stock)

    unclear = make(folder / "unclear")
    shardkeep.shard(unclear.model.model)
    with pytest.raises(shardkeep.Error, match=r"embed_tokens.weight is frozen only because"):
        unclear.train()


@on(ALONE, TWO)
@pytest.mark.parametrize("build", [llama, lora])
def test_it_matches_the_stock_trainer(job, build, folder):
    folder /= build.__name__
    options = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
    # So that the best model is not the last.
    options |= {"greater_is_better": build is lora, "metric_for_best_model": "loss"}
    stock = make(folder / "stock", build, transformers.Trainer, use_cpu=True, **options)
    stock.train()
    ours = make(folder / "ours", build, **options)
    ours.train()
    assert ours.state.global_step == (10 if job is ALONE else 6)
    assert_alike(ours, stock)

    predictions = []
    for trainer in (ours, stock):
        torch.manual_seed(0)
        predictions.append(trainer.predict(texts(7)).predictions)
    assert_close(*predictions, rtol=1e-4, atol=1e-5)

    ours.save_model(folder / "saved")
    ours.accelerator.wait_for_everyone()
    if build is lora:
        loaded = peft.PeftModel.from_pretrained(llama(), folder / "saved")
    else:
        loaded = transformers.AutoModelForCausalLM.from_pretrained(folder / "saved")
    assert_close(loaded.state_dict(), ours.model.state_dict(), rtol=0, atol=0)


@on(TWO)
def test_each_trainer_resumes_from_the_others_checkpoint(job, folder):
    kinds = {"ours": Trainer, "stock": transformers.Trainer}
    for name, kind in kinds.items():
        make(folder / name, kind=kind, use_cpu=True, save_steps=4, max_grad_norm=0).train()
    dist.barrier()
    resumed = []
    for kind, other in zip(kinds.values(), reversed(kinds), strict=True):
        resumed.append(make(folder, kind=kind, use_cpu=True, save_strategy="no", max_grad_norm=0))
        resumed[-1].train(str(folder / other / "checkpoint-4"))
    assert_alike(*resumed)


def compiled_mixtral():
    """Both its experts and its compiled layer have other names in a checkpoint."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"num_key_value_heads": 2, "num_local_experts": 2, "vocab_size": VOCABULARY}
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes))
    model.model.norm = torch.compile(model.model.norm, backend="eager")
    return model


class Wrapper(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = llama()

    def forward(self, input_ids, labels):
        return self.inner(input_ids, labels=labels)

    def save_pretrained(self, folder):
        self.inner.save_pretrained(folder)


@on(ALONE)
@pytest.mark.parametrize("build", [compiled_mixtral, Wrapper])
def test_every_weight_comes_back_from_a_checkpoint_and_the_saved_model_loads(job, build, folder):
    folder /= build.__name__
    whole = make(folder, build, save_steps=2, max_steps=3)
    resumed = make(folder, build, save_strategy="no", max_steps=3)
    for trainer, checkpoint in [(whole, None), (resumed, str(folder / "checkpoint-2"))]:
        trainer.data_collator = transformers.default_data_collator
        with torch.compiler.set_stance("force_eager"):
            trainer.train(checkpoint)
    assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
    whole.save_model(folder / "saved")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder / "saved")
    assert_close(list(loaded.state_dict().values()), list(whole.model.state_dict().values()), rtol=0, atol=0)
    with pytest.raises(shardkeep.Error, match="is a URL"):
        make("s3://bucket/out", build)


@on(ALONE)
def test_bf16_learns_what_fp32_does(job, folder):
    stock = make(folder / "stock", kind=transformers.Trainer, use_cpu=True, save_strategy="no")
    expected = stock.train().training_loss
    ours = make(folder / "ours", use_cpu=True, bf16=True)
    assert ours.train().training_loss == pytest.approx(expected, rel=0.01)
    assert logs(ours)[0]["grad_norm"] == pytest.approx(logs(stock)[0]["grad_norm"], rel=0.05)
    assert ours.evaluate()["eval_loss"] == pytest.approx(stock.evaluate()["eval_loss"], rel=0.01)


@on(ALONE)
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("deepspeed", "zero3.json"),
        ("fsdp", True),
        ("optim", "lomo"),
        ("auto_find_batch_size", True),
        ("parallelism_config", {"tp_size": 2}),
        ("bf16_full_eval", True),
        ("fp16_full_eval", True),
        ("save_on_each_node", True),
        ("enable_jit_checkpoint", True),
        ("ignore_data_skip", True),
        ("fp16", True),
        ("dataloader_in_order", False),
    ],
)
def test_a_conflicting_argument_is_refused_by_name(job, name, value, folder):
    args = transformers.TrainingArguments(folder)
    assert hasattr(args, name)
    # The constructor would want DeepSpeed to be installed.
    setattr(args, name, value)
    with pytest.raises(shardkeep.Error, match=name):
        Trainer(llama(), args)


@on(ALONE)
def test_a_hyperparameter_search_is_refused_by_name(job, folder):
    with pytest.raises(shardkeep.Error, match="hyperparameter_search"):
        make(folder).hyperparameter_search()


@on(TWO)
def test_the_best_model_needs_a_shared_folder(job, folder):
    with pytest.raises(shardkeep.Error, match="load_best_model_at_end needs every rank"):
        make(folder / str(shardkeep.rank()), eval_strategy="steps", load_best_model_at_end=True)


def test_importing_shardkeep_leaves_transformers_alone():
    check = "import shardkeep, sys; assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)


# Each event, with the Trainer's step at which rank 1 is killed in it.
KILLS = [("on_substep_end", 1), ("on_prediction_step", 2), ("on_step_begin", 3), ("on_save", 6), ("end", 6)]


def kill_once(folder, event, step):
    mark = folder / f"killed-{event}"
    if (event, step) in KILLS and shardkeep.rank() == 1 and not mark.exists():
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)


def killer(folder):
    callback = transformers.TrainerCallback()
    for event, _ in KILLS:
        setattr(callback, event, lambda _, state, *a, e=event, **k: kill_once(folder, e, state.global_step))
    return callback


class Normalizing(Trainer):
    mean = 1.0

    def compute_loss(self, model, inputs, return_outputs=False, **options):
        global losses_seen
        loss, outputs = super().compute_loss(model, inputs, True, **options)
        if model.training:
            losses_seen += 1
            self.mean += (loss.item() - self.mean) / losses_seen
        return (loss / self.mean, outputs) if return_outputs else loss / self.mean


def train_twice(folder):
    """Once in peace, which a restart skips, and once with kills."""
    global losses_seen
    options = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "eval_on_start": True}
    options |= {"load_best_model_at_end": True, "greater_is_better": True, "num_train_epochs": 3}
    for name, callbacks in [("calm", []), ("killed", [killer(folder)])]:
        # It ends the run at step 6 of 9, when the best model is that of step 4.
        stopper = transformers.EarlyStoppingCallback(2, early_stopping_threshold=1.0)
        trainer = make(folder / name, kind=Normalizing, callbacks=[stopper, *callbacks], **options)
        losses_seen = 0
        if not trainer.train().global_step:
            continue
        if callbacks:
            kill_once(folder, "end", trainer.state.global_step)
        trainer.save_model()
        if trainer.is_world_process_zero():
            (folder / name / "logs.json").write_text(json.dumps(logs(trainer)))


def test_a_run_with_kills_ends_with_the_same_weights(tmp_path):
    job = Job("restarting", 2, ("recovery={maxRestarts: 3, standby: true}",))
    result = job.run([sys.executable, __file__, tmp_path])
    assert result.returncode == 0, result.stdout
    assert len(list(tmp_path.glob("killed-*"))) == len(KILLS), result.stdout
    for file in ("logs.json", "model.safetensors", "checkpoint-6/model.safetensors"):
        assert (tmp_path / "killed" / file).read_bytes() == (tmp_path / "calm" / file).read_bytes(), file


if __name__ == "__main__":
    train_twice(Path(sys.argv[1]))

"""Small models of the architectures in transformers, and PEFT."""

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from jobs import BF16, TWO, on
from torch.testing import assert_close
from twins import Twins, join_group

import shardkeep

VOCABULARY = 96
SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = SMALL | {"vocab_size": VOCABULARY, "num_key_value_heads": 2, "eos_token_id": None}


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**DECODER, tie_word_embeddings=True))


def mixtral():
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**DECODER, num_local_experts=4))


def bert():
    return transformers.BertModel(transformers.BertConfig(**SMALL, vocab_size=VOCABULARY))


def vit():
    return transformers.ViTForImageClassification(transformers.ViTConfig(**SMALL, image_size=8, patch_size=4))


def tokens():
    return torch.randint(VOCABULARY, (2, 6))


def predict(model, rank=0, step=0):
    text = tokens()
    model(text, labels=text).loss.backward()


def encode_without_the_pooler(model, rank, step):
    (model(tokens()).last_hidden_state * torch.randn(32)).mean().backward()


def classify(model, rank, step):
    model(torch.randn(2, 3, 8, 8), labels=torch.tensor([0, 1])).loss.backward()


@on(TWO)
@pytest.mark.parametrize(
    ("build", "work"),
    [(llama, predict), (mixtral, predict), (bert, encode_without_the_pooler), (vit, classify)],
)
def test_a_model(job, build, work):
    Twins(build).train(work, max_norm=0.5)


@on(TWO)
@pytest.mark.parametrize("build", [llama, mixtral])
def test_ranks_generate_different_lengths(job, build):
    twins = Twins(build).train(predict, steps=1)
    prompt, options = tokens(), {"max_new_tokens": 2 + 5 * shardkeep.rank(), "do_sample": False}
    assert torch.equal(twins.model.generate(prompt, **options), twins.plain.generate(prompt, **options))
    twins.train(predict, steps=1)


@on(TWO, BF16)
def test_tied_embeddings_stay_tied_through_save_and_load(job, folder):
    join_group()
    twins = Twins(llama)
    predict(twins.model)
    twins.optimizer.step()
    shardkeep.save(twins.model, folder)
    dist.barrier()
    loaded, state = transformers.AutoModelForCausalLM.from_pretrained(folder), twins.model.state_dict()
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert state["lm_head.weight"] is state["model.embed_tokens.weight"]
    assert_close(loaded.state_dict(), state, rtol=0, atol=0)

    twins.model.load_state_dict(twins.plain.state_dict())
    assert twins.model.lm_head.weight is twins.model.model.embed_tokens.weight
    assert_close(twins.model.state_dict(), twins.plain.state_dict(), rtol=0, atol=0)


@on(TWO, BF16)
@pytest.mark.parametrize("reentrant", [False, True])
def test_lora_trains_fp32_adapters_on_a_bf16_base(job, reentrant):
    def build():
        base = llama().bfloat16()
        enable = getattr(base, "activation_checkpointing_enable", base.gradient_checkpointing_enable)
        enable({"use_reentrant": reentrant})
        base.enable_input_require_grads()
        return peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules="all-linear")).train()

    # SGD's update is exact. AdamW's last bit could tip a rounding to bf16 in a second pass.
    twins = Twins(build, lambda model: torch.optim.SGD(model.parameters(), 0.5)).train(predict, steps=2)
    Twins(build).train(predict, steps=1)
    assert {(p.dtype, p.requires_grad) for p in twins.model.parameters()} == {
        (torch.bfloat16, False),
        (torch.float32, True),
    }

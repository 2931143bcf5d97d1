"""Frozen weights that are integers, or that a library has quantized."""

import copy
from pathlib import Path

import peft
import pytest
import torch
import transformers
from jobs import BF16, ON_DISK, THREE_OWNERS, TWO, on
from torch import nn
from torch.testing import assert_close
from twins import WIDTH, Twins, once, settled_stats

import shardkeep

TORCHAO = Path(__file__).parents[2] / "target/torchao"
TOKENS = torch.arange(24).view(2, 12)
CONFIGS = {
    "4-bit": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "8-bit": {"load_in_8bit": True},
}


def frozen(values):
    return nn.Parameter(values, requires_grad=False)


@on(TWO, BF16, ON_DISK)
def test_tensors_of_any_type_keep_their_bits_and_can_be_loaded_and_edited(job):
    def build(seed):
        generator = torch.Generator().manual_seed(seed)
        data = torch.randint(256, (9, 8 * 131), generator=generator, dtype=torch.uint8)
        values = {"odd": data[:, :71].clone(), "turned": data.t(), "long": data.view(torch.int64).clone()}
        values |= {
            "flags": data > 9,
            "fp8": data.view(torch.float8_e4m3fn).clone(),
            "count": torch.tensor(seed),
        }
        return nn.ParameterDict({name: frozen(value) for name, value in values.items()})

    def bits(state):
        return {name: value.flatten().view(torch.uint8) for name, value in state.items()}

    model = shardkeep.shard(build(shardkeep.rank()))
    assert_close(bits(model.state_dict()), bits(build(0).state_dict()))
    assert_close(bits({name: p.clone() for name, p in model.items()}), bits(build(0).state_dict()))
    model.load_state_dict((other := build(7)).state_dict())
    for each in (model, other):
        each["odd"][2:4] //= 3
    assert_close(bits(model.state_dict()), bits(other.state_dict()))


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes))


def predict(model, rank, step):
    model(TOKENS + rank, labels=TOKENS + step).loss.backward()


def adapted(base):
    torch.manual_seed(0)
    return peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))


@on(THREE_OWNERS)
@pytest.mark.parametrize("bits", CONFIGS)
def test_qlora_matches_with_a_share_of_the_base_on_each_rank(job, folder, bits):
    def load():
        config = transformers.BitsAndBytesConfig(**CONFIGS[bits])
        base = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)
        return peft.prepare_model_for_kbit_training(base, use_gradient_checkpointing=False)

    once(lambda: llama().save_pretrained(folder))
    before = settled_stats()["state_bytes"]
    base = load()
    whole = sum(p.nbytes for p in base.parameters())
    shardkeep.shard(base)
    assert (shardkeep.stats()["state_bytes"] - before) / whole == pytest.approx(1 / 3, abs=0.1)

    twins = Twins(lambda: adapted(load()).train(), lambda model: torch.optim.SGD(model.parameters(), 0.01))
    twins.train(predict, steps=2)
    layer = twins.model.base_model.model.model.layers[0].mlp.up_proj
    assert type(getattr(getattr(layer, "state", None), "CB", layer.weight)) is not torch.Tensor
    assert twins.model.get_nb_trainable_parameters() == twins.plain.get_nb_trainable_parameters()
    assert_close(copy.deepcopy(twins.model)(TOKENS).logits, twins.plain(TOKENS).logits)
    merged = [model.merge_and_unload()(TOKENS).logits for model in (twins.model, twins.plain)]
    assert_close(*merged, rtol=0, atol=1e-3)


@on(TWO)
@pytest.mark.skipif(not TORCHAO.exists(), reason="`make test` installs torchao")
@pytest.mark.skipif(torch.__version__ < (2, 11), reason="torchao needs a newer PyTorch")
def test_the_tensors_inside_a_subclass_of_torchao_are_sharded(job, monkeypatch):
    monkeypatch.syspath_prepend(TORCHAO)
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    def build():
        base = nn.Sequential(nn.Linear(WIDTH, 512, bias=False), nn.Linear(512, WIDTH, bias=False))
        quantize_(base, Int8WeightOnlyConfig())
        return nn.Sequential(nn.Linear(WIDTH, WIDTH), base)

    before = settled_stats()["state_bytes"]
    frozen_base = shardkeep.shard(build()[1]).to("cpu")
    assert shardkeep.stats()["state_bytes"] - before == pytest.approx(512 * WIDTH, rel=0.2)

    twins = Twins(build)
    for _ in range(2):
        twins.backward()
        twins.step()
    inputs, other = torch.randn(3, WIDTH), build()
    other.load_state_dict(twins.model.state_dict())
    frozen_base.load_state_dict(twins.plain[1].state_dict())
    compiled = torch.compile(twins.model, backend="aot_eager", fullgraph=True)
    for model in (
        twins.model,
        compiled,
        other,
        copy.deepcopy(twins.model),
        nn.Sequential(other[0], frozen_base),
    ):
        assert_close(model(inputs), twins.plain(inputs))

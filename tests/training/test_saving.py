"""`save` beside `save_pretrained`, and the way from FSDP2 and back through torch.distributed.checkpoint."""

import copy
import json
import os
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from jobs import BF16, TWO, on
from safetensors.torch import load_file, save_model
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close
from twins import Twins, adamw, join_group, mlp, once, regress

import shardkeep

SIZES = {"vocab_size": 32, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def roberta():
    config = transformers.XLMRobertaConfig(**SIZES, intermediate_size=8, max_position_embeddings=8)
    return transformers.XLMRobertaForMaskedLM(config)


def t5():
    return transformers.T5ForConditionalGeneration(transformers.T5Config(**SIZES, d_ff=8, d_kv=4))


def two_adapters():
    model = peft.get_peft_model(roberta(), peft.LoraConfig(target_modules=["query"]))
    model.add_adapter("second", peft.LoraConfig(target_modules=["value"]))
    return model


class Sentences(nn.Sequential):
    """It saves itself as a SentenceTransformer does."""

    def __init__(self):
        super().__init__(nn.ModuleDict({"model": roberta()}), nn.Linear(8, 4))

    def save_pretrained(self, path):
        self[0]["model"].save_pretrained(path, safe_serialization=True)
        Path(path, "1_Dense").mkdir()
        save_model(self[1], f"{path}/1_Dense/model.safetensors")
        Path(path, "modules.json").write_text("[]")


def contents(folder):
    readers = {".safetensors": load_file, ".json": lambda path: json.loads(path.read_text())}
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): readers.get(path.suffix, Path.read_text)(path) for path in paths}


def assert_same_files(ours, theirs):
    ours, theirs = contents(ours), contents(theirs)
    assert ours.keys() == theirs.keys()
    for name in ours:
        if name.endswith(".safetensors"):
            assert_close(ours[name], theirs[name], rtol=0, atol=0)
        else:
            assert ours[name] == theirs[name]


def compile_parts(model):
    # First, or PyTorch 2.6 would take a PEFT model for the compiled one that it wraps.
    whole = torch.compile(model)
    for module in list(model.modules()):
        for name, child in module.named_children():
            if isinstance(child, nn.LayerNorm | transformers.PreTrainedModel):
                setattr(module, name, torch.compile(child))
    return whole


@on(BF16)
@pytest.mark.parametrize("build", [roberta, t5, two_adapters, Sentences])
def test_the_files_are_those_of_save_pretrained_even_if_the_model_is_compiled(job, folder, build):
    folder /= build.__name__
    torch.manual_seed(0)
    plain = build()
    if build is two_adapters:
        plain.set_requires_grad("second")
    model = copy.deepcopy(plain)
    shardkeep.shard(model, adamw(model))
    once(lambda: [plain.save_pretrained(folder / "plain"), shardkeep.save(model, folder / "ours")])
    assert_same_files(folder / "ours", folder / "plain")
    once(lambda: shardkeep.save(compile_parts(model), folder / "compiled"))
    assert_same_files(folder / "compiled", folder / "plain")


@on(TWO)
def test_the_old_model_is_whole_until_the_new_one_has_been_written(job, folder):
    torch.manual_seed(0)
    old, model, out = t5(), shardkeep.shard(roberta()), folder / "out"
    once(lambda: [old.save_pretrained(folder / name, max_shard_size="1kB") for name in ("out", "copy")])

    def fail():
        with pytest.raises(shardkeep.Error, match="cannot hold unwritable"):
            shardkeep.save(model, out)

    model.register_buffer("unwritable", torch.ones(1, dtype=torch.complex128))
    once(fail)
    assert_same_files(out, folder / "copy")

    del model.unwritable
    once(lambda: [(out / "notes").touch(), shardkeep.save(model, out)])
    assert sorted(os.listdir(out)) == [
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "notes",
    ]
    assert_close(type(model).from_pretrained(out).state_dict(), model.state_dict(), rtol=0, atol=0)


@on(TWO)
def test_a_tilde_is_the_home_folder_and_a_url_is_never_taken_for_a_folder(job, folder, monkeypatch):
    once(folder.mkdir)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HOME", str(folder))
    model = shardkeep.shard(mlp(1))
    for url in (Path("gs://bucket/model"), f"file://{folder}/model"):
        with pytest.raises(shardkeep.Error, match="is a URL"):
            shardkeep.save(model, url)
    once(lambda: shardkeep.save(model, "~/model"))
    assert (os.listdir(), os.listdir("model")) == (["model"], ["model.safetensors"])


def save_checkpoint(model, optimizer, folder, **options):
    state = get_state_dict(model, optimizer, options=StateDictOptions(**options))
    dcp.save(dict(zip("mo", state, strict=True)), checkpoint_id=folder)


def load_checkpoint(model, optimizer, folder, **options):
    options = StateDictOptions(**options)
    state = dict(zip("mo", get_state_dict(model, optimizer, options=options), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"], options=options
    )


def small():
    return mlp(2)


CHECKPOINTS = {
    "adamw": (adamw, {}),
    "flat": (adamw, {"flatten_optimizer_state_dict": True}),
    "full": (adamw, {"full_state_dict": True}),
    "momentum": (lambda model: torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), {}),
    "sgd": (lambda model: torch.optim.SGD(model.parameters(), 0.1), {}),
}


@on(TWO)
@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_a_distributed_checkpoint_brings_the_optimizers_state(job, folder, kind):
    join_group()
    optimizer, options = CHECKPOINTS[kind]
    first, second = Twins(small, optimizer).train(steps=2), Twins(small, optimizer)
    save_checkpoint(first.model, first.optimizer, folder / kind, **options)
    load_checkpoint(second.model, second.optimizer, folder / kind, **options)
    second.plain, second.plain_optimizer = first.plain, first.plain_optimizer
    second.check().train(steps=1)


@on(TWO)
@pytest.mark.skipif(not hasattr(torch.cpu.Stream, "record_event"), reason="its FSDP2 needs a GPU")
def test_training_goes_on_under_fsdp2_and_comes_back(job, folder):
    join_group()
    first, last = Twins(small).train(steps=2), Twins(small)
    save_checkpoint(first.model, first.optimizer, folder / "ours")
    model = fully_shard(small(), mesh=init_device_mesh("cpu", (2,)))
    first.model, first.optimizer = model, adamw(model)
    load_checkpoint(model, first.optimizer, folder / "ours")
    first.backward(regress)
    first.step()
    save_checkpoint(model, first.optimizer, folder / "fsdp2")
    load_checkpoint(last.model, last.optimizer, folder / "fsdp2")
    last.plain, last.plain_optimizer = first.plain, first.plain_optimizer
    last.check().train(steps=1)
    assert last.optimizer.state_dict()["state"][0]["step"] == 4

"""Models that go from safetensors into shards and back without ever being whole."""

import json
import warnings

import huggingface_hub
import pytest
import torch
import transformers
from jobs import BF16, ON_DISK, TWO, on
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close
from twins import mlp, once

import shardkeep

SIZES = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TOKENS = torch.arange(12).view(2, 6)
MODELS = {
    "gpt2": (transformers.GPT2LMHeadModel, {"n_positions": 8, "bos_token_id": 0, "eos_token_id": 0}),
    "bert": (transformers.BertForMaskedLM, {"intermediate_size": 8, "max_position_embeddings": 8}),
    "marian": (
        transformers.MarianMTModel,
        {"decoder_layers": 1, "decoder_attention_heads": 2, "pad_token_id": 0, "decoder_start_token_id": 0}
        | {"encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "max_position_embeddings": 8},
    ),
    "mixtral": (
        transformers.MixtralForCausalLM,
        {"intermediate_size": 8, "num_key_value_heads": 2, "num_local_experts": 12},
    ),
}


def build(name, **changes):
    torch.manual_seed(0)
    kind, sizes = MODELS[name]
    return kind(kind.config_class(**SIZES | sizes | changes)).eval()


def empty(builder, *arguments, **changes):
    with shardkeep.empty_weights():
        model = builder(*arguments, **changes)
    assert all(p.is_meta for p in model.parameters())
    assert not any(buffer.is_meta for buffer in model.buffers())
    return model


def shard_and_expect(warning, model, weights):
    """Rank 0 gives this one warning, or none."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        shardkeep.shard(model, weights=weights)
    expected = [f"{weights} {warning}"] if warning and shardkeep.rank() == 0 else []
    assert [str(each.message) for each in caught if each.filename == __file__] == expected
    return model


@on(TWO, ON_DISK)
@pytest.mark.parametrize("name", ["gpt2", "bert", "mixtral"])
def test_a_transformers_model_streams_in_and_out(job, folder, name):
    plain, source, target = build(name), folder / name, folder / f"{name}-saved"
    once(lambda: plain.save_pretrained(source, max_shard_size="4kB"))
    assert (source / "model.safetensors.index.json").exists()
    model = empty(build, name)
    shardkeep.shard(model, torch.optim.AdamW(model.parameters()), weights=source)
    assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert_close(model(TOKENS).logits, plain(TOKENS).logits)
    assert len(list(model.parameters())) == len(list(plain.parameters()))

    once(lambda: shardkeep.save(model, target))
    assert_close(type(plain).from_pretrained(target).state_dict(), plain.state_dict(), rtol=0, atol=0)
    index = json.loads((source / "model.safetensors.index.json").read_text())
    assert load_file(target / "model.safetensors").keys() == index["weight_map"].keys()


@on(TWO)
def test_the_generation_config_comes_with_the_weights_but_the_scripts_settings_win(job, folder):
    plain = build("gpt2")
    plain.generation_config.update(eos_token_id=[2, 7], do_sample=True, temperature=0.6)
    once(lambda: plain.save_pretrained(folder))
    untouched, changed, replaced = (empty(build, "gpt2") for _ in range(3))
    changed.generation_config.temperature = 0.9
    replaced.generation_config = transformers.GenerationConfig(eos_token_id=3)
    for model, expected in [(untouched, ([2, 7], 0.6)), (changed, ([2, 7], 0.9))]:
        settings = shardkeep.shard(model, weights=folder / "model.safetensors").generation_config
        assert (settings.eos_token_id, settings.temperature) == expected
    settings = shardkeep.shard(replaced, weights=folder).generation_config
    assert settings == transformers.GenerationConfig(eos_token_id=3)
    once(lambda: shardkeep.save(untouched, folder / "saved"))
    assert transformers.GenerationConfig.from_pretrained(folder / "saved") == plain.generation_config

    once(lambda: (folder / "generation_config.json").write_text("{"))
    with pytest.raises(shardkeep.Error, match="cannot read generation_config"):
        shardkeep.shard(empty(build, "gpt2"), weights=folder)
    once((folder / "generation_config.json").unlink)
    assert shardkeep.shard(empty(build, "gpt2"), weights=folder).generation_config.eos_token_id == 0


@on(TWO)
def test_weights_that_transformers_never_saves_are_computed(job, folder):
    plain = build("marian")
    once(lambda: plain.save_pretrained(folder))
    model = shard_and_expect(None, empty(build, "marian"), folder)
    assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)


@on(TWO)
def test_a_new_head_is_initialized_as_from_pretrained_does(job, folder):
    plain, kind = build("gpt2"), transformers.AutoModelForSequenceClassification
    once(lambda: plain.save_pretrained(folder))
    model, without_a_rule = empty(kind.from_config, plain.config), empty(kind.from_config, plain.config)
    torch.manual_seed(1)
    expected, next_draw = kind.from_pretrained(folder).state_dict(), torch.rand(1)
    torch.manual_seed(1)
    shard_and_expect("lacks score.weight, which are newly initialized", model, folder)
    assert torch.rand(1) == next_draw
    assert_close(model.state_dict(), expected, rtol=0, atol=0)

    without_a_rule.scale = nn.Parameter(torch.empty(1, device="meta"))
    with pytest.raises(shardkeep.Error, match="lacks scale;"):
        shardkeep.shard(without_a_rule, weights=folder)


def test_a_parameter_from_outside_keeps_its_values():
    outside = nn.Embedding(4, 2)
    values = outside.weight.detach().clone()
    with shardkeep.empty_weights():
        inside = nn.Linear(2, 4)
        inside.weight = outside.weight
    assert inside.weight is outside.weight
    assert inside.bias.is_meta
    assert_close(outside.weight, values)


@on(TWO)
def test_the_base_models_prefix_may_be_missing_or_extra(job, folder):
    plain = build("gpt2")
    once(lambda: [plain.transformer.save_pretrained(folder / "base"), plain.save_pretrained(folder / "head")])
    with_head = shardkeep.shard(empty(build, "gpt2"), weights=str(folder / "base"))
    bare = shardkeep.shard(empty(build, "gpt2").transformer, weights=folder / "head/model.safetensors")
    assert_close(with_head.state_dict(), plain.state_dict())
    assert_close(bare.state_dict(), plain.transformer.state_dict())


@on(TWO)
def test_adapters_are_added_to_a_streamed_model_and_saved_alone(job, folder):
    once(lambda: build("gpt2").save_pretrained(folder / "base"))
    base = shardkeep.shard(empty(build, "gpt2"), weights=folder / "base")
    model = get_peft_model(base, LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)).eval()
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    shardkeep.shard(model, optimizer)
    model(TOKENS, labels=TOKENS).loss.backward()
    optimizer.step()
    once(lambda: shardkeep.save(model, folder / "adapter"))
    loaded = PeftModel.from_pretrained(build("gpt2"), folder / "adapter")
    assert_close(loaded(TOKENS).logits, model(TOKENS).logits)
    assert not torch.equal(loaded(TOKENS).logits, build("gpt2")(TOKENS).logits)


@on(BF16)
def test_a_model_that_gets_its_optimizer_later_starts_from_exact_weights(job, folder):
    plain = build("gpt2")
    once(lambda: plain.save_pretrained(folder))
    for model in shardkeep.shard(empty(build, "gpt2"), weights=folder), shardkeep.shard(build("gpt2")):
        shardkeep.shard(model, torch.optim.AdamW(model.parameters()))
        assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)


@on(TWO)
@pytest.mark.parametrize("has_optimizer", [True, False])
@pytest.mark.parametrize(("name", "is_tied"), [("gpt2", True), ("gpt2", False), ("bert", True)])
def test_a_streamed_model_is_given_new_tokens(job, folder, name, is_tied, has_optimizer):
    def sgd(model):
        return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

    plain, source = build(name, tie_word_embeddings=is_tied), folder / f"{name}-{is_tied}"
    once(lambda: plain.save_pretrained(source))
    model = empty(build, name, tie_word_embeddings=is_tied)
    shardkeep.shard(model, optimizer := sgd(model) if has_optimizer else None, weights=source)
    for each in (plain, model):
        torch.manual_seed(0)
        each.resize_token_embeddings(70)
    if not has_optimizer:
        shardkeep.shard(model, optimizer := sgd(model))
    assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert len(list(model.parameters())) == len(list(plain.parameters()))

    for each, stepper in [(model, optimizer), (plain, sgd(plain))]:
        each(TOKENS + 58, labels=TOKENS + 58).loss.backward()
        stepper.step()
    assert_close(model.state_dict(), plain.state_dict())
    with pytest.raises(shardkeep.Error, match="in its old shape; resize the model before the first step"):
        model.resize_token_embeddings(80)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.memory = nn.BatchNorm1d(4), nn.LSTM(4, 4)
        self.first = self.second = nn.Parameter(torch.randn(4, 3).T)
        self.codes = nn.Parameter(torch.randint(9, (5,)), requires_grad=False)
        self.register_buffer("computed", torch.arange(3.0), persistent=False)
        self.norm.running_mean.normal_()


@on(TWO)
def test_buffers_ties_and_integers_arrive_and_a_new_head_keeps_its_values(job, folder):
    torch.manual_seed(0)
    plain, head = Mixed(), nn.Linear(4, 2)
    state = {
        name: tensor.contiguous().clone() for name, tensor in plain.state_dict().items() if name != "first"
    }
    del state["norm.running_var"]
    once(lambda: [folder.mkdir(), save_file(state, folder / "mixed.safetensors")])
    model = empty(Mixed)
    model.head = plain.head = head
    expected = {name: tensor.clone() for name, tensor in plain.state_dict().items()}
    kept = "lacks head.weight, head.bias, norm.running_var, which keep their own values"
    shard_and_expect(kept, model, folder)
    assert_close(model.state_dict(), expected, rtol=0, atol=0)
    assert model.first is model.second
    assert_close(model.computed, plain.computed)
    assert_close(model.memory(torch.ones(2, 4))[0], plain.memory(torch.ones(2, 4))[0])


@on(TWO)
def test_bad_weights_raise_on_every_rank_and_leave_the_model_as_it_was(job, folder):
    torch.manual_seed(0)
    state = mlp(2).state_dict()

    def make_files():
        (folder / "nothing").mkdir(parents=True)
        save_file(state, folder / "good.safetensors")
        save_file(mlp(1).state_dict(), folder / "short.safetensors")
        save_file(state | {"1.0.bias": torch.ones(3)}, folder / "narrow.safetensors")
        save_file({"other": torch.ones(1)}, folder / "other.safetensors")
        renamed = {name if "1.0.bias" in name else f"body.{name}": x for name, x in state.items()}
        save_file(renamed, folder / "renamed.safetensors")
        (folder / "cut.safetensors").write_bytes((folder / "good.safetensors").read_bytes()[:-1])
        (folder / "pointer.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
        (folder / "index.json").write_text('\ufeff{"weight_map": {"0.0.weight": "gone.safetensors"}}')

    once(make_files)
    model = empty(mlp, 2)
    for name, says in {
        "missing": "do not exist",
        "a" * 300: "too long|do not exist",
        "nothing": "has neither",
        "short.safetensors": "lacks 1.0.weight, 1.0.bias",
        "narrow.safetensors": r"1.0.bias is .* \[16\] in the model, but .* \[3\]",
        "other.safetensors": "none of the model's tensors",
        "renamed.safetensors": "few of the model's tensors: it has body.0.0.bias",
        "cut.safetensors": "cut.safetensors is not a whole",
        "pointer.safetensors": "Git LFS",
        "index.json": "cannot read .*gone.safetensors",
    }.items():
        with pytest.raises(shardkeep.Error, match=says):
            shardkeep.shard(model, weights=folder / name)
    with pytest.raises(shardkeep.Error, match="weights="):
        shardkeep.shard(model)
    if shardkeep.rank() == 0:
        with pytest.raises(shardkeep.Error, match="no values to save"):
            shardkeep.save(model, folder / "saved")
    assert_close(shardkeep.shard(model, weights=folder / "good.safetensors").state_dict(), state)


@on(TWO)
def test_weights_that_are_tied_only_in_the_model_are_refused(job, folder):
    once(lambda: build("gpt2", tie_word_embeddings=False).save_pretrained(folder))
    with pytest.raises(shardkeep.Error, match="tied in the model but differ"):
        shardkeep.shard(empty(build, "gpt2"), weights=folder)


@on(TWO)
def test_a_lone_file_fills_a_model_whose_layers_are_compiled(job, folder):
    plain = build("gpt2")
    once(lambda: [folder.mkdir(), save_file(plain.transformer.state_dict(), folder / "lone.safetensors")])
    model = empty(build, "gpt2")
    model.transformer.h[1] = torch.compile(model.transformer.h[1], backend="eager")
    shard_and_expect(None, torch.compile(model, backend="eager"), folder / "lone.safetensors")
    assert_close(list(model.state_dict().values()), list(plain.state_dict().values()), rtol=0, atol=0)


@on(TWO)
def test_the_hub_gives_the_revision_that_is_asked_for(job, folder, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(folder))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    cache, old, new = folder / "models--org--tiny", build("gpt2"), build("gpt2", initializer_range=1.0)
    old.generation_config.eos_token_id = 7

    def fill_cache():
        (cache / "refs").mkdir(parents=True)
        for model, branch, commit in [(old, "v1", "1" * 40), (new, "main", "2" * 40)]:
            model.save_pretrained(cache / "snapshots" / commit, max_shard_size="4kB")
            (cache / "refs" / branch).write_text(commit)

    def load(**options):
        model = empty(build, "gpt2", name_or_path="org/tiny")
        return shardkeep.shard(model, weights="org/tiny", **options)

    once(fill_cache)
    assert_close(load().state_dict(), new.state_dict(), rtol=0, atol=0)
    assert_close(load(revision="v1").state_dict(), old.state_dict(), rtol=0, atol=0)
    assert load(revision="v1").generation_config.eos_token_id == 7
    # As on a machine that has fetched only a pinned configuration.
    once((cache / "snapshots" / ("2" * 40) / "config.json").unlink)
    with pytest.raises(shardkeep.Error, match="the same revision="):
        load()
    for weights, says in [(folder, "for a model on the Hub"), (None, "give both"), ("ftp://b/m", "is a URL")]:
        with pytest.raises(shardkeep.Error, match=says):
            shardkeep.shard(empty(build, "gpt2"), weights=weights, revision="v1")

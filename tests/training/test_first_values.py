"""Models that are trained from scratch without ever being whole."""

import pytest
import torch
import transformers
from jobs import ALONE, BF16, THREE_OWNERS, TWO, on
from torch import nn
from torch.testing import assert_close
from twins import adamw

import shardkeep

TOKENS = torch.arange(12).view(2, 6)


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(8)), nn.Parameter(torch.zeros(8))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm, self.statistics = nn.Embedding(20, 8), Norm(), nn.BatchNorm1d(8)
        self.layers = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
        self.head = nn.Linear(8, 20, bias=False)
        self.head.weight = self.table.weight


def rule(module):
    if isinstance(module, nn.Linear | nn.Embedding):
        assert type(module.weight) is nn.Parameter
        module.weight.data = torch.randn(module.weight.shape)
    if isinstance(module, nn.Linear) and module.bias is not None:
        nn.init.uniform_(module.bias)
    if isinstance(module, Net):
        nn.init.normal_(module.layers[1].weight, std=0.01)


@on(ALONE, TWO, THREE_OWNERS, BF16)
@pytest.mark.parametrize("is_trained", [True, False])
def test_a_function_gives_what_apply_would_at_any_world_size(job, is_trained):
    plain = Net()
    torch.manual_seed(0)
    plain.apply(rule)
    with shardkeep.empty_weights():
        model = Net()
    torch.manual_seed(shardkeep.rank())
    shardkeep.shard(model, adamw(model) if is_trained else None, init=rule)
    assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)


@on(TWO)
def test_what_the_function_leaves_out_gets_its_default(job):
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64), nn.BatchNorm1d(64))
    state = shardkeep.shard(model, adamw(model), init=lambda module: None).state_dict()
    assert_close(model[2].state_dict(), nn.BatchNorm1d(64).state_dict())
    assert state["0.weight"].std() == pytest.approx(3**-0.5 / 8, rel=0.05)
    assert not torch.equal(state["0.weight"], state["1.weight"])


@on(TWO)
def test_a_parents_reset_reaches_its_children_and_the_function_comes_after_it(job):
    def rule(module):
        if isinstance(module, nn.Linear) and module.out_features == 256:
            nn.init.normal_(module.weight, std=0.5)

    with shardkeep.empty_weights():
        model = nn.Transformer(64, 2, 1, 1, 256, batch_first=True)
    state = shardkeep.shard(model, init=rule).state_dict()
    for name, value in nn.Transformer(64, 2, 1, 1, 256, batch_first=True).apply(rule).state_dict().items():
        assert_close(state[name].std(), value.std(), rtol=0.3, atol=0, msg=name)


@on(TWO)
@pytest.mark.parametrize(
    "context", [shardkeep.empty_weights, lambda: torch.device("meta")], ids=["ours", "meta"]
)
@pytest.mark.parametrize("kind", [transformers.GPT2LMHeadModel, transformers.LlamaForCausalLM])
def test_a_transformers_model_uses_its_own_rule(job, kind, context):
    config = kind.config_class(vocab_size=64, hidden_size=32, num_hidden_layers=2, num_attention_heads=2)
    config.intermediate_size = 64
    with context():
        model = kind(config).eval()
    shardkeep.shard(model, adamw(model), init=True)
    plain, state = kind(config).eval(), model.state_dict()
    for name, value in plain.state_dict().items():
        assert_close(torch.std_mean(state[name]), torch.std_mean(value), rtol=0.2, atol=0.004)
    plain.load_state_dict(state)
    assert_close(model(TOKENS).logits, plain(TOKENS).logits)


class Drawn(nn.Module):
    def __init__(self):
        super().__init__()
        self.position = nn.Parameter(torch.zeros(4))
        nn.init.trunc_normal_(self.position)


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.ones(3, 3, dtype=torch.bool).tril())


@on(TWO)
def test_a_value_that_nothing_gives_is_named(job):
    with shardkeep.empty_weights():
        drawn = Drawn()
    with torch.device("meta"):
        masked = Masked()
    for model, name in [(drawn, "position"), (masked, "mask")]:
        with pytest.raises(shardkeep.Error, match=f"{name} has no value after init="):
            shardkeep.shard(model, init=True)


def test_a_rule_that_would_not_be_called_is_named():
    with pytest.raises(shardkeep.Error, match="init=True would not call init_weights"):
        shardkeep.shard(type("Own", (Norm,), {"init_weights": rule})(), init=True)


class Computed(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("steps", torch.arange(4, device=self.weight.device), persistent=False)
        self.register_buffer("scale", self.weight.new_full((4,), 2.0))
        self.register_buffer("mask", torch.ones_like(self.weight).tril())
        self.register_buffer("shift", torch.arange(4).to(self.weight))
        self.inner = nn.utils.spectral_norm(nn.Linear(4, 4)).to(self.weight.device)


def test_buffers_that_are_computed_on_the_device_of_an_empty_weight_have_their_values():
    with shardkeep.empty_weights():
        model = Computed()
    assert all(p.is_meta for p in model.parameters())
    assert_close(*(dict(each.named_buffers(recurse=False)) for each in (model, Computed())))

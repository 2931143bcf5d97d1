"""Optimizers whose steps the trainers compute."""

import copy

import pytest
import torch
import torch.distributed as dist
from jobs import ALONE, BF16, EVERY_LAYOUT, FP16, SLICED, THREE_OWNERS, TWO, on
from optimizers import NEED_ALL_PARAMETERS, OPTIMIZERS, one
from torch import nn, optim
from torch.testing import assert_close
from twins import WIDTH, batch, join_group, mlp, regress, settled_stats

import shardkeep
from shardkeep._optim import custom, runs


class Pair:
    """The plain optimizers get the sharded model's mean gradients, so that the results can be equal."""

    def __init__(self, make, build=lambda: mlp(3)):
        torch.manual_seed(0)
        self.plain = build()
        self.model = copy.deepcopy(self.plain)
        self.theirs, self.ours = make(self.plain), make(self.model)
        shardkeep.shard(self.model, self.ours)
        torch.manual_seed(shardkeep.data_rank())

    def train(self, steps=3, layers=3):
        for _ in range(steps):
            inputs = batch()
            outputs = self.model[:layers](inputs)
            if outputs.dtype == torch.float32:
                assert_close(outputs, self.plain[:layers](inputs))
            shardkeep.backward(outputs.float().square().mean())
            for theirs, ours in zip(self.plain[:layers].parameters(), self.model.parameters(), strict=False):
                theirs.grad = ours.grad.clone()
            for optimizer in (*self.theirs, *self.ours):
                optimizer.step()
                optimizer.zero_grad()
        return self.check()

    def check(self):
        # The sidecars' AdamW rounds in another order.
        tolerance = {"rtol": 0, "atol": 0} if len(self.ours) == 1 else {}
        assert_close(self.model.state_dict(), self.plain.state_dict(), **tolerance)
        ours, theirs = (optimizers[-1].state_dict() for optimizers in (self.ours, self.theirs))
        assert_close(ours["state"], {k: v for k, v in theirs["state"].items() if v}, rtol=0, atol=0)
        assert ours["param_groups"] == theirs["param_groups"]
        return self


@on(THREE_OWNERS)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_gives_the_bits_of_plain_pytorch(job, name):
    pair = Pair(OPTIMIZERS[name]).train()
    is_whole = custom.of(pair.ours[-1]).division is runs.Division.WHOLE
    assert is_whole == (name in NEED_ALL_PARAMETERS)


@on(ALONE, *EVERY_LAYOUT, BF16, FP16)
def test_every_layout_and_precision_with_unused_parameters_and_a_scheduler(job, monkeypatch):
    monkeypatch.setattr(runs, "BATCH_ELEMENTS", WIDTH)
    pair = Pair(one(optim.Adafactor, lr=0.1, weight_decay=0.1))
    schedulers = [optim.lr_scheduler.StepLR(each, 1, 0.5) for each in (*pair.ours, *pair.theirs)]
    for layers in (2, 3, 1):
        pair.train(1, layers)
        for scheduler in schedulers:
            scheduler.step()


@on(TWO)
def test_state_larger_than_the_window_is_divided_and_freed(job):
    def build():
        layers = [nn.Linear(WIDTH, 70_000, bias=False), nn.Linear(70_000, WIDTH, bias=False)]
        return nn.Sequential(layers[0], nn.Tanh(), layers[1])

    before = settled_stats()["state_bytes"]
    pair = Pair(one(optim.RMSprop), build).train(2)
    # Each rank has half of the weights, of their gradients and of the state.
    assert shardkeep.stats()["state_bytes"] - before == pytest.approx(3 * 70_000 * WIDTH * 4, rel=0.01)
    del pair
    assert settled_stats()["state_bytes"] == before


@on(TWO, BF16)
@pytest.mark.parametrize("name", ["NAdam", "8-bit", "schedule-free"])
def test_state_loads_and_is_reset(job, name):
    pair = Pair(OPTIMIZERS[name]).train(1)
    saved = copy.deepcopy(pair.theirs[0].state_dict())
    for state in (saved, saved | {"state": {}}):
        pair.train(1)
        for optimizer in (*pair.ours, *pair.theirs):
            optimizer.load_state_dict(copy.deepcopy(state))
        pair.check().train(1)


@on(TWO)
def test_schedule_free_switches_its_weights_for_evaluation(job):
    pair = Pair(OPTIMIZERS["schedule-free"]).train()
    for switch in ("eval", "train"):
        for optimizer in (*pair.ours, *pair.theirs):
            getattr(optimizer, switch)()
        pair.check()
    pair.train(1)


@on(TWO, SLICED)
def test_a_gradient_that_is_not_finite_anywhere_leaves_even_the_counters(job):
    pair = Pair(OPTIMIZERS["schedule-free"]).train(1)
    skipped = shardkeep.stats()["skipped_steps"]
    (pair.model(batch()).sum() * (float("inf") if shardkeep.rank() == 1 else 1)).backward()
    pair.ours[0].step()
    pair.ours[0].zero_grad()
    assert shardkeep.stats()["skipped_steps"] == skipped + 1
    pair.check().train(1)


@on(TWO)
def test_a_closure_and_hooks_run_once_and_a_group_can_be_added(job):
    pair, calls = Pair(lambda model: [optim.Adagrad(model[:2].parameters())]), []
    pair.train(1, layers=2)
    for model, optimizer in ((pair.model, *pair.ours), (pair.plain, *pair.theirs)):
        model.append(nn.Linear(WIDTH, WIDTH))
        nn.init.ones_(model[3].weight), nn.init.zeros_(model[3].bias)
        optimizer.add_param_group({"params": [*model[2:].parameters()], "lr": 0.1})
        for p in model[2:].parameters() if optimizer is pair.theirs[0] else model[3].parameters():
            optimizer.state[p] = {"step": torch.tensor(0.0), "sum": torch.ones_like(p)}
    shardkeep.shard(pair.model, pair.ours)
    pair.ours[0].load_state_dict(copy.deepcopy(pair.theirs[0].state_dict()))
    pair.train(1, layers=4)
    pair.ours[0].register_step_post_hook(lambda *_: calls.append("hook"))
    assert pair.ours[0].step(lambda: (calls.append("closure"), regress(pair.model), 7)[-1]) == 7
    assert calls == ["closure", "hook"]


class Wrapper(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.inner = optim.SGD(self.param_groups)


def stepping(action):
    return one(type("Odd", (optim.SGD,), {"step": lambda self, closure=None: action(self, closure)}))


def keep_a_function(optimizer, _):
    for p in optimizer.param_groups[0]["params"]:
        optimizer.state[p]["rule"] = print


def holding(action):
    def make(model):
        [optimizer] = stepping(lambda self, _: action(self))(model)
        optimizer.model, optimizer.average = model, copy.deepcopy(model)
        return [optimizer]

    return make


REFUSED = {
    "such as a model's": holding(lambda self: self.model[0][0].weight.norm()),
    "or an average's": holding(lambda self: self.average[0][0].weight.data.mul_(0.9)),
    "wraps a SGD": one(Wrapper),
    "calls torch.distributed": stepping(lambda *_: dist.all_reduce(torch.ones(1))),
    "closure twice": stepping(lambda _, closure: (closure(), closure())),
}


@on(TWO)
@pytest.mark.parametrize("message", REFUSED)
def test_an_optimizer_that_would_go_wrong_is_refused(job, message):
    join_group()
    with pytest.raises(shardkeep.Error, match=message):
        (pair := Pair(REFUSED[message])).ours[0].step(lambda: regress(pair.model))


@on(ALONE)
def test_state_that_cannot_be_kept_and_changes_outside_a_step_are_refused(job):
    with pytest.raises(shardkeep.Error, match="keeps a builtin_function_or_method"):
        Pair(stepping(keep_a_function)).train(1)
    pair = Pair(OPTIMIZERS["RMSprop"]).train(1)
    [optimizer], weight = pair.ours, pair.model[0][0].weight
    assert optimizer.state[weight]["step"] == 1
    for change in (optimizer.state.clear, lambda: optimizer.state[weight].update(step=0)):
        with pytest.raises(shardkeep.Error, match="cannot be changed there"):
            change()
    with pytest.raises(shardkeep.Error, match="cannot be copied"):
        copy.deepcopy(optimizer)
    with pytest.raises(shardkeep.Error, match=r"call optimizer\.step\(\) itself"):
        optim.RMSprop.step(optimizer)
    pair.train(1)


def test_ranks_get_equal_work_in_batches(monkeypatch):
    monkeypatch.setattr(runs, "BATCH_ELEMENTS", 5)
    assert [runs.assign([1, 9, 4, 4, 2], 2, rank) for rank in range(2)] == [[[0], [1]], [[2], [3], [4]]]


@on(TWO)
def test_noise_is_independent_and_leaves_the_ranks_generators_alike(job):
    def add_noise(optimizer, _):
        for p in optimizer.param_groups[0]["params"]:
            p.data.add_(torch.randn_like(p))

    model = nn.ParameterList([torch.zeros(1000) for _ in range(4)])
    shardkeep.shard(model, optimizers := stepping(add_noise)(model))
    torch.manual_seed(0)
    before, values = torch.get_rng_state(), [torch.zeros(4, 1000)]
    for _ in range(2):
        sum(model).sum().backward()
        optimizers[0].step()
        values.append(torch.stack(list(model.state_dict().values())))
    noise = torch.stack(values).diff(dim=0).flatten(0, 1)
    assert_close(noise.cov(), torch.eye(8), rtol=0, atol=0.25)
    assert torch.equal(torch.get_rng_state(), before)

"""A job that makes and deletes models does not grow."""

import collections
import copy
import gc
import sys
import weakref

import pytest
import torch
from jobs import ALONE, BF16, EVERY_LAYOUT, TWO, on
from torch import nn
from torch.testing import assert_close
from twins import Twins, adamw, batch, mlp, regress, settled_stats

import shardkeep

SIZES = ("state_bytes", "disk_bytes")


def sizes():
    stats = settled_stats()
    return [len(stats["chunks"]), *(stats[name] for name in SIZES)]


@on(ALONE, *EVERY_LAYOUT)
def test_a_deleted_model_is_freed_once_every_rank_has_let_go_of_it(job):
    kept = Twins().train(steps=1)
    before = sizes()
    gone = Twins().train(steps=1)
    # Its next chunks are on their way, and it has gradients that nobody will use.
    regress(gone.model)
    gone.model[0](batch())
    grown, weight = shardkeep.stats()["state_bytes"], weakref.ref(gone.model[0][0].weight)
    view, value = gone.model[3][0].weight.detach()[1], gone.plain[3][0].weight[1]
    if shardkeep.rank() != job.world_size - 1:
        del view
    del gone
    kept.train(steps=1)
    assert settled_stats()["state_bytes"] == grown
    if shardkeep.rank() == job.world_size - 1:
        assert_close(view.clone(), value)
        del view
    assert sizes() == before
    assert weight() is None
    kept.train(steps=2)


@on(TWO, BF16)
def test_the_trainer_needs_no_collector_to_let_go_of_a_model(job):
    settled_stats()
    gc.disable()
    try:
        model = nn.Sequential(mlp(2), nn.BatchNorm1d(16))
        optimizer = adamw(model)
        shardkeep.shard(model, optimizer)
        regress(model)
        optimizer.step()
        copies = model.state_dict(), optimizer.state_dict()
        references = [
            weakref.ref(x)
            for x in (model, optimizer, model[1].running_mean, model[1].weight._stored.lifetime)
        ]
        del model, optimizer
        assert [reference() for reference in references] == [None] * 4
        assert copies[0]["1.weight"].isfinite().all()
    finally:
        gc.enable()


@on(TWO)
def test_a_shard_that_failed_halfway_does_not_get_another_model_deleted(job):
    with pytest.raises(ZeroDivisionError):
        shardkeep.shard(mlp(1), init=lambda module: 1 / 0)
    kept, gone = Twins(), Twins()
    before = sizes()
    del gone
    assert sizes() < before
    kept.train()


@on(TWO)
def test_models_that_take_turns_with_no_step_reuse_one_models_memory(job):
    settled_stats()
    taken = []
    for _ in range(4):
        torch.manual_seed(0)
        plain, x = mlp(), batch()
        model = shardkeep.shard(copy.deepcopy(plain))
        assert_close(model(x), plain(x))
        taken.append(shardkeep.stats()["host_bytes"])
        del model
    assert len(set(taken)) == 1


def calls_in_a_step(twins):
    """The least of three, since Python may run a finalizer in any of them."""
    return min((count_calls(twins) for _ in range(3)), key=collections.Counter.total)


def count_calls(twins):
    def count(frame, event, argument):
        calls[frame.f_code.co_name] += event == "call"

    calls = collections.Counter()
    twins.train(steps=2)
    twins.backward()
    gc.collect()
    sys.setprofile(count)
    try:
        twins.optimizer.step()
    finally:
        sys.setprofile(None)
    twins.plain_optimizer.step()
    twins.plain_optimizer.zero_grad()
    return +calls


@on(TWO)
def test_a_step_does_the_same_work_after_200_calls_of_shard(job):
    # A step notes the variables of this function, so they must be the same in both measurements.
    def shard_twice():
        shardkeep.shard(twins.model, twins.optimizer)
        model = nn.BatchNorm1d(2)
        shardkeep.shard(model, adamw(model))

    twins, measured = Twins(lambda: mlp(2)).train(steps=1), shardkeep.transient([])
    measured.append((sizes(), calls_in_a_step(twins)))
    [shard_twice() for _ in range(100)]
    assert [(sizes(), calls_in_a_step(twins))] == measured

"""Narrow working weights over fp32 master weights."""

import copy
import pickle

import pytest
import torch
from jobs import BF16, BF16_WIDE_SUMS, FP16, TWO, on
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close
from twins import WIDTH, Twins, batch, mlp, regress, settled_stats

import shardkeep

DTYPES = {BF16: torch.bfloat16, BF16_WIDE_SUMS: torch.bfloat16, FP16: torch.float16}


def scaled_regress(model, rank=0, step=0):
    loss = (model(batch()).float() - batch()).square().mean()
    is_sharded = type(next(model.parameters())) is not nn.Parameter
    shardkeep.backward(loss) if is_sharded else loss.backward()


def sgd(lr):
    return lambda model: torch.optim.SGD(model.parameters(), lr)


def flat(model):
    return torch.cat([tensor.flatten() for tensor in model.state_dict().values()])


@on(*DTYPES)
def test_training_follows_fp32(job):
    twins = Twins(lambda: mlp(4), sgd(0.1))
    start = flat(twins.plain)
    assert_close(flat(twins.model), start, rtol=0, atol=0)
    assert {p.dtype for p in twins.model.parameters()} == {DTYPES[job]}
    for _ in range(5):
        twins.backward(scaled_regress)
        expected = nn.utils.clip_grad_norm_(twins.plain.parameters(), 0.1)
        assert_close(shardkeep.clip_grad_norm_(twins.model.parameters(), 0.1), expected, rtol=0.02, atol=0)
        twins.step()
    assert (flat(twins.model) - flat(twins.plain)).norm() < 0.02 * (flat(twins.plain) - start).norm()
    weight = twins.model[0][0].weight
    assert torch.equal(weight, twins.model.state_dict()["0.0.weight"].to(weight.dtype))


@on(*DTYPES)
def test_updates_too_small_for_the_working_type_add_up(job):
    model = nn.ParameterList([torch.ones(3)])
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    shardkeep.shard(model, optimizer)
    for _ in range(10):
        shardkeep.backward(model[0].float().sum() / 64)
        optimizer.step()
    assert_close(flat(model), torch.full((3,), 1 - 10e-3 / 64))


@on(BF16, FP16)
def test_a_clamp_keeps_the_masters_that_it_leaves_alone_and_a_load_does_not(job):
    model = nn.ParameterList([torch.tensor([1.0, 1.0, 9.0])])
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    shardkeep.shard(model, optimizer)
    for _ in range(10):
        shardkeep.backward(model[0][:2].float().sum() / 64)
        optimizer.step()
        with torch.no_grad():
            model[0].copy_(model[0].clamp(-5, 5))
            model[0].copy_(model[0] * torch.tensor([1.0, 0.0, 1.0]))
    assert_close(flat(model), torch.tensor([1 - 10e-3 / 64, 0, 5]))
    model.load_state_dict({"0": torch.ones(3, dtype=DTYPES[job])})
    assert flat(model).tolist() == [1, 1, 1]


@on(BF16)
def test_copies_and_averages_have_the_master_weights(job):
    twins = Twins(lambda: mlp(2), sgd(0.1))
    average = AveragedModel(twins.model, multi_avg_fn=get_ema_multi_avg_fn(0.99))
    expected = flat(twins.model)
    for _ in range(4):
        average.update_parameters(twins.model)
        expected.lerp_(flat(twins.model), 0.01)
        twins.backward()
        twins.step()
    assert_close(flat(average.module), expected, rtol=0, atol=1e-7)

    twins.plain.load_state_dict(twins.model.state_dict())
    x = batch()
    for copied in (copy.deepcopy(twins.model), pickle.loads(pickle.dumps(twins.model))):
        assert torch.equal(copied(x), twins.plain(x))
        assert torch.equal(shardkeep.shard(copied)(x), twins.model(x))


@on(BF16, BF16_WIDE_SUMS)
def test_only_a_sum_in_fp32_keeps_small_gradients_beside_a_large_one(job):
    model = nn.ParameterList([torch.zeros(1)])
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    shardkeep.shard(model, optimizer)
    for gradient in [1024, *[1] * 8]:
        (model[0] * gradient).sum().backward()
    optimizer.step()
    assert flat(model).item() == (-1032 if job is BF16_WIDE_SUMS else -1024)


@on(FP16)
def test_an_overflow_skips_the_step_and_halves_the_scale(job):
    twins = Twins(lambda: mlp(2), sgd(0.1))
    before = shardkeep.stats()
    shardkeep.backward(twins.model(batch()).float().sum() * (1e4 if shardkeep.rank() else 1e-3))
    assert not shardkeep.clip_grad_norm_(twins.model.parameters(), 1.0).isfinite()
    twins.optimizer.step()
    after = shardkeep.stats()
    assert after["skipped_steps"] == before["skipped_steps"] + 1
    assert after["loss_scale"] == before["loss_scale"] / 2
    assert_close(flat(twins.model), flat(twins.plain), rtol=0, atol=0)


@on(FP16)
def test_fp16_refuses_an_unscaled_backward(job):
    with pytest.raises(shardkeep.Error, match=r"shardkeep\.backward"):
        regress(Twins().model)


@on(BF16)
def test_frozen_weights_have_no_master_and_no_moments(job):
    def state_bytes_per_weight(model):
        before = settled_stats()["state_bytes"]
        optimizer = torch.optim.AdamW(model.parameters())
        shardkeep.shard(model, optimizer)
        model(torch.randn(2, 256, requires_grad=True)).sum().backward()
        optimizer.step()
        return (shardkeep.stats()["state_bytes"] - before) / (256 * 256 / job.world_size)

    assert state_bytes_per_weight(nn.Linear(256, 256, bias=False)) == 2 + 2 + 4 + 8
    assert state_bytes_per_weight(nn.Linear(256, 256, bias=False).requires_grad_(False)) == 2


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("angles", 10000 ** -torch.linspace(0, 1, WIDTH), persistent=False)

    def forward(self, x):
        return x * self.angles.cos()


@on(TWO, BF16)
def test_buffers_keep_their_dtype_and_values(job):
    def work(model, rank, step):
        torch.manual_seed(step)
        regress(model)

    twins = Twins(
        lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), Rotary(), mlp(1)), sgd(0.1)
    )
    for step in range(3):
        work(twins.model, 0, step)
        work(twins.plain, 0, step)
        twins.step()
    assert torch.equal(twins.model[2].angles, twins.plain[2].angles)
    tolerance = 1e-5 if job is TWO else 1e-2
    assert_close(twins.model.state_dict(), twins.plain.state_dict(), rtol=0, atol=tolerance)

"""`p.grad` reads and writes as the mean gradient of all ranks."""

import pytest
import torch
import torch.distributed as dist
from jobs import ALONE, BF16, EVERY_LAYOUT, FP16, HYBRID, TWO, on
from torch import nn
from torch.testing import assert_close
from twins import Twins, batch, join_group, mlp, regress

import shardkeep


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.1)


def unevenly(model, rank, step):
    """No rank uses the last layer."""
    regress(model[: 2 + rank % 2])


def gradients(model):
    return [p.grad for p in model[:3].parameters()]


def mask_rows(model):
    model[0][0].weight.grad[:5] = 0
    model[1][0].weight.grad.data.t()[3].mul_(2)


def assign(model):
    model[0][0].weight.grad = model[0][0].weight.grad.sign()
    model[1][0].bias.grad.data = torch.ones(16)
    model[3][0].bias.grad = torch.full((16,), 0.5)


def divide(model):
    for parameter in model[:2].parameters():
        parameter.grad /= 3


USES = {
    "clip": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.01),
    "clip-one-by-one": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.01, foreach=False),
    "clip-largest": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.001, float("inf")),
    "clip-value": lambda model: nn.utils.clip_grad_value_(model.parameters(), 0.001),
    "norms": lambda model: [g.norm() for g in gradients(model)] + [gradients(model)[0].norm(dim=1)],
    "values": lambda model: torch.cat([g.flatten() for g in gradients(model)]),
    "lists": lambda model: gradients(model)[1].tolist(),
    "decay": lambda model: model[0][0].weight.grad.add_(model[0][0].weight.data, alpha=0.1).sum(),
    "mask-rows": mask_rows,
    "assign": assign,
    "divide": divide,
}


def train(use):
    twins = Twins(lambda: mlp(4), sgd)
    for _ in range(2):
        # What has been read or edited still accumulates.
        for _ in range(2):
            twins.backward(unevenly)
            assert_close(use(twins.model), use(twins.plain), rtol=1e-4, atol=1e-6)
        twins.step()
    twins.check()


@on(TWO)
@pytest.mark.parametrize("use", USES)
def test_a_use_of_the_gradients(job, use):
    train(USES[use])


@on(ALONE, *EVERY_LAYOUT)
def test_torchs_clipping_in_every_layout(job):
    train(lambda model: [USES[use](model) for use in ("clip", "clip-value")])


@on(TWO, HYBRID)
def test_one_rank_reads_alone_while_the_others_clip_or_step(job):
    twins = Twins(lambda: mlp(4), sgd)
    for reader in range(job.world_size):
        twins.backward(unevenly)
        for use in ("norms", "values") if shardkeep.rank() == reader else ():
            assert_close(USES[use](twins.model), USES[use](twins.plain), rtol=1e-4, atol=1e-6)
        if reader % 2:
            twins.clip(0.01)
        twins.step()
    twins.check()


@on(TWO)
def test_torchs_clipping_moves_no_gradient(job):
    twins = Twins(lambda: mlp(4), sgd)
    twins.backward()
    # This waits for the reduces.
    twins.clip(100)
    before = shardkeep.stats()["sent_bytes"]
    for model in (twins.model, twins.plain):
        USES["clip"](model)
    assert shardkeep.stats()["sent_bytes"] == before
    twins.step()
    twins.check()


@on(TWO)
def test_a_collective_reads_a_copy_and_cannot_write(job):
    join_group()
    twins = Twins(lambda: mlp(1), sgd)
    twins.backward()
    ours, theirs = twins.model[0][0].weight, twins.plain[0][0].weight
    for value, expected in ((ours.data, theirs.data), (ours.grad, theirs.grad)):
        parts = [torch.empty_like(expected) for _ in range(2)]
        dist.all_gather(parts, value)
        assert_close(parts, [expected] * 2)
        with pytest.raises(shardkeep.Error, match=r"would write to 0\.0\.weight"):
            dist.all_reduce(value)


@on(BF16, FP16)
def test_narrow_gradients_read_as_unscaled_fp32(job):
    model = nn.ParameterList([torch.zeros(2)])
    optimizer = torch.optim.SGD(model.parameters(), 2.0**20)
    shardkeep.shard(model, optimizer)
    shardkeep.backward((model[0].float() * torch.tensor([1, 4])).sum() * (1 + 2 * shardkeep.rank()) / 2**27)
    assert_close(model[0].grad * 2**26, torch.tensor([1.0, 4.0]), rtol=0, atol=0)
    nn.utils.clip_grad_value_(model.parameters(), 2**-25)
    optimizer.step()
    assert (model.state_dict()["0"] * -(2**6)).tolist() == [1, 2]


@on(TWO)
def test_a_gradient_that_would_not_be_plain_pytorchs_is_refused(job):
    twins = Twins(lambda: mlp(2), sgd)
    weight = twins.model[0][0].weight
    hook = weight.register_post_accumulate_grad_hook(lambda p: p.grad.norm())
    with hook, pytest.raises(shardkeep.Error, match=r"only when backward\(\) has ended"):
        regress(twins.model)
    kept = weight.grad
    twins.optimizer.zero_grad()
    regress(twins.model)
    with pytest.raises(shardkeep.Error, match=r"gradient of 0\.0\.weight is gone"):
        kept.norm()
    if shardkeep.rank() == 0:
        weight.grad.norm()
        with pytest.raises(shardkeep.Error, match=r"read the gradient of 0\.0\.weight alone"):
            (weight * batch(16)).sum().backward()
    twins.optimizer.step()
    with pytest.raises(shardkeep.Error, match=r"gradient of 0\.0\.weight is gone"):
        weight.grad.norm()


@on(TWO)
def test_an_edit_that_would_not_be_plain_pytorchs_is_refused(job):
    twins = Twins(lambda: mlp(2), sgd)
    regress(twins.model[0])
    with pytest.raises(shardkeep.Error, match=r"no rank has used 1\.0\.weight in this step"):
        twins.model[1][0].weight.grad.add_(1)
    twins.model[0][0].bias.grad = assigned = torch.ones(16)
    assigned.mul_(2)
    with pytest.raises(shardkeep.Error, match=r"changed after it was assigned to the \.grad of 0\.0\.bias"):
        twins.optimizer.step()

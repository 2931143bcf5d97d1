"""The judge: a sharded model beside a plain twin, which does the work of all ranks in one process."""

import functools
import gc

import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import shardkeep

WIDTH = 16


def adamw(model):
    # A large eps keeps Adam from blowing up the rounding noise of a gradient that is zero in theory.
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3, weight_decay=0.1)


def mlp(layers=8):
    return nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(layers)))


def batch(rows=4):
    return torch.randn(rows, WIDTH)


def regress(model, rank=0, step=0):
    (model(batch()).float() - batch()).square().mean().backward()


def join_group():
    if not dist.is_initialized():
        dist.init_process_group("gloo")


def once(action):
    """Has rank 0 do it, after the others have finished with what was there and before they go on."""
    join_group()
    dist.barrier()
    if shardkeep.rank() == 0:
        action()
    dist.barrier()


class Twins:
    """Each rank builds its sharded model from another seed, so that only rank 0's values can be right."""

    def __init__(self, build=mlp, optimizer=adamw):
        torch.manual_seed(0)
        self.plain = build()
        self.plain_optimizer = optimizer(self.plain)
        torch.manual_seed(shardkeep.data_rank())
        self.model = build()
        self.optimizer = optimizer(self.model)
        shardkeep.shard(self.model, self.optimizer)
        self.steps = 0

    def backward(self, work=regress):
        """Runs `work(model, rank, step)`, which draws its own data, as this rank and as all plain ones."""
        ranks = shardkeep.data_world_size()
        trained = [p for p in self.plain.parameters() if p.requires_grad]
        means = [p.register_hook(lambda gradient: gradient / ranks) for p in trained]
        for model, rank in [
            *((self.plain, rank) for rank in range(ranks)),
            (self.model, shardkeep.data_rank()),
        ]:
            torch.manual_seed(1000 * self.steps + rank + 1)
            work(model, rank, self.steps)
        for hook in means:
            hook.remove()

    def clip(self, max_norm):
        expected = nn.utils.clip_grad_norm_(self.plain.parameters(), max_norm)
        assert_close(
            shardkeep.clip_grad_norm_(self.model.parameters(), max_norm), expected, rtol=1e-4, atol=0
        )
        return expected

    def step(self):
        for optimizer in (self.plain_optimizer, self.optimizer):
            optimizer.step()
            optimizer.zero_grad()
        self.steps += 1

    def train(self, work=regress, steps=3, max_norm=None):
        for _ in range(steps):
            self.backward(work)
            if max_norm:
                self.clip(max_norm)
            self.step()
        return self.check()

    def check(self):
        """Compares every weight, moment and step count."""
        names = [name for name, _ in self.plain.named_parameters(remove_duplicate=False)]
        ours, theirs = self.model.state_dict(), self.plain.state_dict()
        assert ours.keys() == theirs.keys()
        assert_close({n: ours[n] for n in names}, {n: theirs[n] for n in names}, rtol=1e-4, atol=1e-5)
        ours, theirs = (
            optimizer.state_dict()["state"] for optimizer in (self.optimizer, self.plain_optimizer)
        )
        assert_close(ours, {key: state for key, state in theirs.items() if state}, rtol=1e-3, atol=1e-5)
        return self


def settled_stats():
    """The counters, once the sidecars have freed every model that is garbage. Every rank must call it."""
    # What a weak dictionary lets go of in one pass is collected in the next.
    while gc.collect():
        pass
    model, optimizer = _smallest()
    optimizer.step()
    model.state_dict()
    return shardkeep.stats()


@functools.cache
def _smallest():
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    return shardkeep.shard(model, optimizer), optimizer

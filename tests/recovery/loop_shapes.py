"""Loops of many shapes, each of which crashes somewhere. They write their steps to OUT/steps.json.

`Plain` runs the same loops in PyTorch alone, with no crash.
"""

import collections
import json
import os
import random
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader
from tqdm import tqdm

import shardkeep

DATA = torch.arange(48.0).view(12, 4).sin()
SHAPES = {}


class Plain:
    def __init__(self):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 1))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.02)
        self.steps = collections.defaultdict(list)

    def run(self):
        for name in self.over(list(SHAPES)):
            self.name = name
            torch.manual_seed(0)
            self.optimizer.param_groups[0].pop("initial_lr", None)
            self.optimizer.param_groups[0]["lr"] = 0.02
            SHAPES[self.name](self)
        return self

    def over(self, iterable, **stateful):
        return iterable

    def crash(self, condition):
        pass

    def backward(self, x):
        self.loss = self.model(x).square().mean()
        self.loss.backward()

    def step(self):
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.steps[self.name].append([self.optimizer.param_groups[0]["lr"], self.loss.item()])

    def train(self, x, crash=False):
        self.backward(x)
        self.crash(crash)
        self.step()

    @torch.no_grad()
    def evaluate(self):
        self.model[0](DATA)


class Sharded(Plain):
    def __init__(self):
        super().__init__()
        shardkeep.shard(self.model, self.optimizer)
        self.out, self.loss = Path(os.environ["OUT"]), torch.zeros(())

    def over(self, iterable, **stateful):
        return shardkeep.resumable(iterable, **stateful)

    def crash(self, condition):
        mark = self.out / f"{self.name}.{condition:d}.crashed"
        if condition and shardkeep.rank() == 0 and not mark.exists():
            mark.touch()
            os._exit(1)


def shape(function):
    SHAPES[function.__name__] = function
    return function


def loader(seed=None, **options):
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    return DataLoader(DATA, batch_size=3, shuffle=True, generator=generator, **options)


@shape
def evaluation_passes_before_and_after_the_step(t):
    scheduler = lr_scheduler.ExponentialLR(t.optimizer, 0.9)
    for epoch in range(3):
        for at, x in t.over(enumerate(loader()), scheduler=scheduler):
            for _ in t.over(range(at % 2)):
                t.evaluate()
            t.train(x, crash=(epoch, at) == (1, 2))
            for _ in t.over(range(2)):
                t.evaluate()
            scheduler.step()


@shape
def files_and_then_batches(t):
    for epoch in range(3):
        for file in t.over(range(2)):
            for at, x in t.over(enumerate(DATA[file::2].split(3))):
                t.train(x, crash={(1, 1, 1): 1, (2, 0, 0): 2}.get((epoch, file, at), 0))


@shape
def a_step_before_an_inner_pass_that_steps(t):
    for outer in t.over(range(3)):
        t.train(DATA)
        for inner in t.over(range(2)):
            t.train(DATA[inner], crash=(outer, inner) == (1, 1))


@shape
def an_inner_pass_that_accumulates(t):
    for at, x in t.over(enumerate(loader())):
        for row in t.over(x):
            t.backward(row)
            t.crash(at == 2)
        t.step()


class Kept:
    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


@shape
def epochs_that_stop_early(t):
    patience, batches = Kept(left=4), loader(seed=1)
    scheduler = lr_scheduler.ExponentialLR(t.optimizer, 0.5)
    for epoch in t.over(range(9), patience=patience, scheduler=scheduler):
        for at, x in t.over(enumerate(batches)):
            t.train(x, crash={(1, 2): 1, (3, 0): 2}.get((epoch, at), 0))
        scheduler.step()
        patience.state["left"] -= 1
        if not patience.state["left"]:
            break


@shape
def enumerate_of_a_loader_with_a_worker(t):
    batches = loader(num_workers=1)
    for epoch in range(2):
        for at, x in t.over(enumerate(batches)):
            t.train(x * at, crash=(epoch, at) == (1, 2))


@shape
def persistent_workers_inside_epochs(t):
    batches = loader(num_workers=1, persistent_workers=True)
    for epoch in t.over(range(2)):
        for x in t.over(batches):
            t.train(x, crash=epoch == 1 and x.eq(DATA[0]).all(1).any().item())


@shape
def a_permutation_drawn_before_the_pass(t):
    for epoch in range(3):
        for at, rows in t.over(enumerate(torch.randperm(12).split(3))):
            t.train(DATA[rows], crash=(epoch, at) == (1, 2))


@shape
def a_break_before_the_step(t):
    batches = loader(seed=1)
    for epoch in range(2):
        for at, x in t.over(enumerate(batches)):
            if at == 2:
                break
            t.train(x)
        t.crash(epoch == 0)


@shape
def a_break_from_a_named_bar_over_a_loader_with_a_generator(t):
    batches = loader(seed=1)
    for epoch in range(4):
        bar = tqdm(t.over(batches), disable=True)
        for at, x in enumerate(bar):
            t.train(x, crash=(epoch, at) == (2, 0))
            if at == 1:
                break
        for _ in t.over(range(2)):
            t.evaluate()


@shape
def a_break_that_goes_unseen_shifts_no_other_pass(t):
    for epoch in range(4):
        held = iter(t.over(range(4)))
        for at in held:
            t.train(DATA[at], crash=(epoch, at) == (2, 1))
            if at == 1:
                break
        for _ in t.over(range(2)):
            t.evaluate()


@shape
def a_scheduler_of_epochs_and_a_crash_after_the_step(t):
    scheduler = lr_scheduler.StepLR(t.optimizer, 1, 0.1)
    for epoch in range(2):
        for at in t.over(range(4), scheduler=scheduler):
            t.train(DATA[at], crash=(epoch, at) == (0, 2))
            t.evaluate()
            t.crash(2 * ((epoch, at) == (0, 2)))
        scheduler.step()


@shape
def a_chained_scheduler_named_by_the_outer_pass(t):
    parts = [lr_scheduler.ExponentialLR(t.optimizer, 0.9), lr_scheduler.StepLR(t.optimizer, 2, 0.5)]
    scheduler = lr_scheduler.ChainedScheduler(parts)
    for epoch in t.over(range(2), scheduler=scheduler):
        for at in t.over(range(3)):
            t.train(DATA[at])
            t.evaluate()
            t.crash((epoch, at) == (1, 0))
            scheduler.step()


def leftovers(t, epochs, always):
    scheduler, batches = lr_scheduler.ExponentialLR(t.optimizer, 0.8), loader(seed=1)
    for epoch in epochs:
        waiting = False
        for at, x in t.over(enumerate(batches), scheduler=scheduler):
            t.backward(x)
            t.crash((epoch, at) == (2, 0))
            waiting = at != 2
            if not waiting:
                t.step()
                scheduler.step()
        if waiting or always:
            t.step()
            scheduler.step()


@shape
def a_step_on_leftover_gradients(t):
    leftovers(t, t.over(range(3)), always=False)


@shape
def such_a_step_that_the_replay_makes_again(t):
    leftovers(t, range(3), always=True)


@shape
def named_generators_and_containers(t):
    generators = {"new": np.random.default_rng(0), "old": np.random.RandomState(0), "own": random.Random(0)}
    kept = Kept(seen=collections.defaultdict(list), pair=collections.namedtuple("Pair", "a b")(1, 2))
    rows = (row for _ in range(1) for row in generators["new"].permutation(4))
    for at, row in t.over(enumerate(rows), kept=kept, **generators):
        kept.state["seen"][at].append(kept.state["pair"].b)
        t.train(DATA[row] * sum(g.random() for g in generators.values()) / len(kept.state["seen"]), at == 2)


@shape
def nested_tensors(t):
    for layout in (torch.strided, torch.jagged):
        for x in t.over([torch.nested.nested_tensor([DATA[:1], DATA[:2]], layout=layout)]):
            t.train(x.unbind()[1])


@shape
def what_only_a_finished_pass_has_named(t):
    scheduler, meter = lr_scheduler.ExponentialLR(t.optimizer, 0.9), Kept(scale=1)
    for x in t.over(DATA[:1], meter=meter):
        t.train(x)
        meter.state["scale"] = 2
    for at, x in enumerate(tqdm(t.over(DATA[:4]), disable=True), start=1):
        t.train(x * at * meter.state["scale"], crash=at == 3)
        scheduler.step()


if __name__ == "__main__":
    trained = Sharded().run()
    if shardkeep.rank() == 0:
        (trained.out / "steps.json").write_text(json.dumps(trained.steps))

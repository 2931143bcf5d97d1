"""Times the calls in which a trainer keeps its loop's state, and those in which it gets that back."""

import collections
import itertools
import json
import os
import statistics
import sys
import time

import torch

import shardkeep
from shardkeep._resume import loop

BATCH_SIZE = 5


def cost(count, warmup, steps):
    """The seconds of a whole step, and of them those at its two marks, which include sending the state."""
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config())
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer)
    shardkeep.shard(model, optimizer)
    loader = torch.utils.data.DataLoader(
        torch.randint(50_000, (2 * (warmup + steps + 1), 128)), 2, shuffle=True
    )
    losses, begin_step, marks = [], loop.begin_step, shardkeep.transient([])

    def timed(*arguments):
        marks.append(time.perf_counter())
        result = begin_step(*arguments)
        marks.append(time.perf_counter())
        return result

    loop.begin_step = timed
    for index, batch in enumerate(shardkeep.resumable(loader)):
        marks.append(time.perf_counter())
        losses += [at / 7 for at in range(count)] if index == 0 else []
        loss = model(batch, labels=batch).loss
        loss.backward()
        shardkeep.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        marks.append(time.perf_counter())
    rounds = [marks[4 * at : 4 * at + 5] for at in range(warmup, warmup + steps)]
    whole = statistics.median(following - start for start, *_, following in rounds)
    return whole, statistics.median(
        after - before + following - end for _, before, after, end, following in rounds
    )


class Numbers(torch.utils.data.IterableDataset):
    at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]

    def __iter__(self):
        while True:
            self.at += 1
            yield self.at - 1


def place(samples):
    """The seconds from the start of the loop to the first new batch, after a crash at that sample."""
    from torchdata.stateful_dataloader import StatefulDataLoader

    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    shardkeep.shard(model, optimizer)
    batches, start = shardkeep.iterator(StatefulDataLoader(Numbers(), BATCH_SIZE)), time.perf_counter()
    for index in shardkeep.resumable(range(2)):
        if index == 0:
            collections.deque(itertools.islice(batches, samples // BATCH_SIZE), maxlen=0)
            optimizer.step()
        elif os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            model(torch.ones(1))
            os._exit(1)
        else:
            assert next(batches)[0] == samples
            return time.perf_counter() - start
    raise AssertionError("the loop has ended early")


if __name__ == "__main__":
    print(json.dumps({"cost": cost, "place": place}[sys.argv[1]](*map(int, sys.argv[2:]))))

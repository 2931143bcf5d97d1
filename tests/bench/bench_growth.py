"""One rank of a job that shards many models. Rank 0 prints the time of a step at each stage."""

import json
import statistics
import time

import torch

import shardkeep

CALLS, STEPS = 200, 200


def sharded():
    model = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(8)))
    optimizer = torch.optim.AdamW(model.parameters())
    return shardkeep.shard(model, optimizer), optimizer


def step_seconds(model, optimizer, steps=STEPS):
    times = []
    for _ in range(steps):
        start = time.perf_counter()
        model(torch.ones(4, 16)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main():
    first = sharded()
    figures = [step_seconds(*first)]
    others = [sharded() for _ in range(CALLS - 1)]
    for other in others:
        step_seconds(*other, steps=1)
    figures.append(step_seconds(*first))
    del others, other
    figures.append(step_seconds(*first))
    if shardkeep.rank() == 0:
        print(json.dumps(figures))


if __name__ == "__main__":
    main()

"""Loops over prepared loaders, as under Accelerate. Its numbers are whole, and so depend on no processor."""

import torch
from faults import fault
from torch.utils.data import DataLoader

import shardkeep
from shardkeep._frameworks.loaders import make_resume

model = torch.nn.Linear(1, 1, bias=False)
torch.nn.init.zeros_(model.weight)
shardkeep.shard(model, optimizer := torch.optim.SGD(model.parameters(), lr=1))
train, held_out = (make_resume(DataLoader(torch.arange(1.0, end))) for end in (4, 3))
scores = []
for epoch in range(4):
    for x in train:
        fault(shardkeep.step(), "forward")
        (-model(x * 10**epoch)).backward()
        optimizer.step()
        optimizer.zero_grad()
    score = 0
    for x in held_out:
        score += int(model(x))
    scores.append(score)
    print("evaluated epoch", epoch, "on", int(x), "batches")
print("scores", scores)

"""Trains with Lion beside a sharded average and integer weights, and checks all against plain PyTorch.

Lion moves each weight by a power of two, so the result depends on no processor.
"""

import torch
from faults import fault
from lion_pytorch import Lion
from torch import nn

import shardkeep

STEPS = 7


def build():
    model = nn.ParameterDict({"weight": torch.arange(3000) / 1024})
    model["codes"] = nn.Parameter((torch.arange(333) * 7).to(torch.int8), requires_grad=False)
    # These values need no master until the average has moved.
    average = nn.ParameterDict({"weight": torch.ones(3000)}).requires_grad_(False)
    return model, Lion([model["weight"]], 2**-12, betas=(0.5, 0.75)), average


def iterate(model, optimizer, average, step, die=lambda step, where: None):
    (model["weight"] * (torch.arange(3000) * (step + 3) % 7 - 3)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    with torch.no_grad():
        average["weight"].lerp_(model["weight"], 2**-10)
        model["codes"].add_(1)
    die(step, "averaged")


parts, plain = build(), build()
shardkeep.shard(*parts[:2])
shardkeep.shard(parts[2])
for _ in shardkeep.resumable(range(100)):
    if (step := shardkeep.step()) == STEPS:
        break
    iterate(*parts, step, fault)

for step in range(STEPS):
    iterate(*plain, step)
for ours, theirs in zip(parts, plain, strict=True):
    found, wanted = (state.get("state", state) for state in (ours.state_dict(), theirs.state_dict()))
    torch.testing.assert_close(found, wanted, rtol=0, atol=1e-6)
print("all equal at step", shardkeep.step())

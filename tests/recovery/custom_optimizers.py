"""Steps a model for each custom optimizer in every iteration, and checks each against plain PyTorch.

The mean gradients are small multiples of a power of two, so they are exact at any world size.
"""

import torch
from faults import fault
from optimizers import OPTIMIZERS
from torch import nn

import shardkeep
from shardkeep._runtime import memory

STEPS = 7


def build():
    torch.manual_seed(0)
    models = {
        name: nn.Sequential(*(nn.Sequential(nn.Linear(16, 16)) for _ in range(3))) for name in OPTIMIZERS
    }
    return nn.ModuleDict(models), [each for name, make in OPTIMIZERS.items() for each in make(models[name])]


def backward(model, step, offset):
    generator = torch.Generator().manual_seed(step)
    noises = [torch.randint(-20, 20, p.shape, generator=generator) + offset for p in model.parameters()]
    sum((p * noise).sum() / 64 for p, noise in zip(model.parameters(), noises, strict=True)).backward()


def draft_weights(stored, value, draft=memory.draft_weights):
    draft(stored, value)
    # The last optimizer that divides its work. All before it have stepped.
    if stored.name.startswith("schedule-free"):
        fault(shardkeep.step() - 1, "step")


memory.draft_weights = draft_weights
model, optimizers = build()
shardkeep.shard(model, optimizers)
for _ in shardkeep.resumable(range(100)):
    if (step := shardkeep.step()) == STEPS:
        break
    backward(model, step, 2 * shardkeep.rank() + 1 - shardkeep.world_size())
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    if step == 3:
        model.state_dict()
    fault(step, "end")

plain, plain_optimizers = build()
for step in range(STEPS):
    backward(plain, step, 0)
    for optimizer in plain_optimizers:
        optimizer.step()
        optimizer.zero_grad()
for (name, ours), theirs in zip(model.state_dict().items(), plain.state_dict().values(), strict=True):
    # The sidecars' AdamW rounds in another order.
    tolerance = 1e-6 if name.startswith("Muon") and name.endswith("bias") else 0
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance, msg=name)
print("all equal at step", shardkeep.step())

"""A loop with all that a restart must put back. It writes its results to OUT/RANK.pt."""

import os
import random
from pathlib import Path

import psutil
import torch
from faults import FAULTS, fault
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import shardkeep

OUT = Path(os.environ["OUT"])


class Meter:
    def __init__(self):
        self.draws = []

    def state_dict(self):
        return {"draws": self.draws}

    def load_state_dict(self, state):
        self.draws = state["draws"]


random.seed(shardkeep.rank())
torch.manual_seed(0)
width = int(os.environ.get("WIDTH", 48))
model = nn.Sequential(
    nn.Linear(8, width), nn.BatchNorm1d(width), nn.Dropout(0.3), nn.Linear(width, 40), nn.Linear(40, 1)
)
model[3].bias.requires_grad_(False)
if "CODES" in os.environ:
    model.codes = nn.Parameter(torch.arange(100), requires_grad=False)
pretrained = {name: value.clone() for name, value in model.state_dict().items()}
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.8)
shardkeep.shard(model, optimizer)
# After a restart this must not undo the training.
model.load_state_dict(pretrained)
history, meter = shardkeep.History("seen", 96, 3), Meter()

data = TensorDataset(torch.arange(96), torch.randn(96, 8))
sampler = DistributedSampler(data, shardkeep.data_world_size(), shardkeep.data_rank())
loader = DataLoader(data, batch_size=4, sampler=sampler)
noise = DataLoader(torch.randn(96), batch_size=4, shuffle=True)
torch.manual_seed(shardkeep.rank())


class Batches:
    def __iter__(self):
        return zip(loader, noise, strict=False)


for epoch in range(int(os.environ.get("EPOCHS", 3))):
    sampler.set_epoch(epoch)
    for at, ((rows, x), y) in enumerate(shardkeep.resumable(Batches(), scheduler=scheduler, meter=meter)):
        step = shardkeep.step()
        output = model(x + history.pull(rows).mean()).float()
        fault(step, "forward")
        output.register_hook(lambda _, step=step: fault(step, "backward"))
        shardkeep.backward((output.squeeze() - y).square().mean() / 64)
        history.push(output.detach().expand(-1, 3) / 8, rows)
        if at % 2:
            shardkeep.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            if [step, "evaluation"] in [entry[:2] for entry in FAULTS]:
                model[0](x)
                fault(step, "evaluation")
            fault(step, "step")
            scheduler.step()
            optimizer.zero_grad()
            meter.draws.append((step, random.random()))
            if step == 8:
                break
    fault(shardkeep.step(), "epoch")

result = {
    "model": model.state_dict(),
    "optimizer": optimizer.state_dict()["state"],
    "history": history.pull(torch.arange(96)),
    "lr": scheduler.get_last_lr(),
    "step": shardkeep.step(),
    "steps": [step for step, _ in meter.draws],
    "draws": [draw for _, draw in meter.draws],
}
torch.save(result, OUT / f"{shardkeep.rank()}.pt")
print(f"rank {shardkeep.rank()} was forked: {'_runtime.standby' in ' '.join(psutil.Process().cmdline())}")

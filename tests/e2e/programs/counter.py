"""Arguments: FOLDER [STEPS]. Trains for so many steps, or until the file `stop` appears in the folder.

The file `hold` keeps a new trainer from its state, and `hog` makes the last rank use up its memory, once.
The first rank adds a line to `steps` in each iteration, and at the end writes its state's digest to `bits`.
"""

import hashlib
import itertools
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import shardkeep

folder, steps, life = Path(sys.argv[1]), [int(word) for word in sys.argv[2:]], os.urandom(8).hex()


def record():
    with open(folder / "steps", "a") as file:
        file.write(f"{life} {shardkeep.world_size()} {shardkeep.step()}\n")


dist.init_process_group("gloo")
torch.manual_seed(0)
counter, network = (
    nn.Linear(500, 1, bias=False),
    nn.Sequential(nn.Linear(8, 32), nn.Dropout(), nn.Linear(32, 1)),
)
nn.init.zeros_(counter.weight)
model = nn.ModuleList([counter, network])
# Under a constant gradient, Adam adds its rate to each weight.
groups = [{"params": counter.parameters(), "lr": 1}, {"params": network.parameters()}]
optimizer = torch.optim.AdamW(groups, weight_decay=0)
while (folder / "hold").exists():
    (folder / "held").touch()
    time.sleep(0.25)
shardkeep.shard(model, optimizer)
torch.manual_seed(shardkeep.rank())

for _ in shardkeep.resumable(itertools.count()):
    if shardkeep.rank() == shardkeep.world_size() - 1 and (folder / "hog").exists():
        (folder / "hog").unlink()
        print(len([bytearray(b"x") * (64 << 20) for _ in range(100)]))
    loss = network(torch.randn(4, 8)).square().mean() + counter(-torch.ones(500))
    # The weights have been read, so every step so far has committed.
    if shardkeep.rank() == 0:
        record()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    shardkeep.log(loss=loss.item())
    time.sleep(0 if steps else 0.25)
    stop = torch.tensor(int(shardkeep.step() in steps or (folder / "stop").exists()))
    dist.all_reduce(stop)
    if stop:
        break

assert (counter.weight.round() == shardkeep.step()).all(), "a step was lost or taken twice"
state = [*model.state_dict().values(), *(x["exp_avg_sq"] for x in optimizer.state_dict()["state"].values())]
if shardkeep.rank() == 0:
    (folder / "bits").write_text(hashlib.sha256(b"".join(x.numpy().tobytes() for x in state)).hexdigest())

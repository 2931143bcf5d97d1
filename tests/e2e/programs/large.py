"""Streams a model whose state is larger than the pods' memory from a file, and trains it."""

import json
import os

import torch

import shardkeep

LAYERS, WIDTH = 96, 1024

with shardkeep.empty_weights():
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))

# Every layer is the identity. The file is written in parts, since it too is larger than the trainer's memory.
identity = torch.eye(WIDTH).numpy().tobytes()
entries = {
    name: {
        "dtype": "F32",
        "shape": [WIDTH, WIDTH],
        "data_offsets": [at * len(identity), (at + 1) * len(identity)],
    }
    for at, name in enumerate(model.state_dict())
}
header = json.dumps(entries).encode()
with open("/tmp/model.safetensors", "wb", buffering=0) as file:
    file.write(len(header).to_bytes(8, "little") + header)
    for _ in range(LAYERS if shardkeep.rank() == 0 else 0):
        file.write(identity)
        os.fdatasync(file.fileno())

optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
shardkeep.shard(model, optimizer, weights="/tmp/model.safetensors")
losses = []
for _ in range(3):
    loss = model(torch.ones(WIDTH)).square().mean()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
print(json.dumps({"losses": losses, "diskBytes": shardkeep.stats()["disk_bytes"]}))

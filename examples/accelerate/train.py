"""Fits a curve with Accelerate. The marked line is all that differs from a stock script."""

import torch
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from shardkeep.accelerate import Accelerator  # shardkeep

set_seed(0)
accelerator = Accelerator(gradient_accumulation_steps=2)
points = torch.rand(1024, 1) * 6 - 3
model = nn.Sequential(nn.Linear(1, 64), nn.GELU(), nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
loader = DataLoader(TensorDataset(points, points.sin()), batch_size=16, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

for epoch in range(3):
    for inputs, targets in loader:
        with accelerator.accumulate(model):
            loss = nn.functional.mse_loss(model(inputs), targets)
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        accelerator.log({"epoch": epoch, "loss": loss.item()})
accelerator.save_model(model, "out")
accelerator.end_training()

"""Fits a curve with Lightning. The two marked lines are all that differs from a stock script."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from shardkeep.lightning import Strategy  # shardkeep


class Curve(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(1, 64), nn.GELU(), nn.Linear(64, 1))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        loss = nn.functional.mse_loss(self.layers(batch[0]), batch[1])
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.02)


lightning.seed_everything(0)
points = torch.rand(1024, 1) * 6 - 3
loader = DataLoader(TensorDataset(points, points.sin()), batch_size=32, shuffle=True)
trainer = lightning.Trainer(strategy=Strategy(), max_epochs=3, default_root_dir="out")  # shardkeep
trainer.fit(Curve(), loader)

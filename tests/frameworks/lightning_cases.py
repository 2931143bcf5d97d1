"""Lightning's Trainer and Fabric."""

import copy
import csv
import re
from pathlib import Path

import lightning
import torch
import torchmetrics
from cases import network, regression, world_size
from lightning.fabric.loggers import CSVLogger
from lightning.pytorch import callbacks
from torch.nn.functional import mse_loss
from torch.testing import assert_close
from torch.utils.data import DataLoader

from shardkeep.lightning import Strategy


def settings(run, stock="ddp"):
    lightning.seed_everything(0, verbose=False)
    if run.is_ours:
        return {"strategy": Strategy(), "precision": "bf16-mixed" if run.form == "bf16" else None}
    return {"strategy": stock, "accelerator": "cpu", "devices": 1, "num_nodes": world_size()}


class Recorder(lightning.Callback):
    def __init__(self, run):
        self.run, self.history = run, []

    def on_train_batch_start(self, trainer, module, batch, index):
        self.run.may_die("batch", trainer.current_epoch, index)

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.history.append(outputs["loss"].item())

    def on_validation_batch_start(self, trainer, *_):
        self.run.may_die("validation", trainer.global_step)

    def on_train_epoch_end(self, trainer, module):
        self.history.append({name: value.item() for name, value in trainer.callback_metrics.items()})

    def on_train_end(self, trainer, module):
        self.run.may_die("end")


class Predictions(lightning.Callback):
    def on_validation_epoch_end(self, trainer, module):
        outputs = module.layers(torch.ones(6))
        if trainer.is_global_zero:
            torch.save(outputs, Path(trainer.default_root_dir, f"predictions-{trainer.global_step}.pt"))


class Regressor(lightning.LightningModule):
    def __init__(self, dropout=0.1):
        super().__init__()
        self.layers, self.error = network(dropout), torchmetrics.MeanAbsoluteError()

    def training_step(self, batch, index):
        loss = mse_loss(outputs := self.layers(batch[0]), batch[1])
        self.error(outputs, batch[1])
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        self.log("error", self.error, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, index):
        self.log("held_out", mse_loss(self.layers(batch[0]), batch[1]), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01, eps=1e-3)
        steps = self.trainer.estimated_stepping_batches
        by_step = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
        return [optimizer], [
            {"scheduler": by_step, "interval": "step"},
            {"scheduler": plateau, "monitor": "loss"},
        ]


def fit(run):
    """Validation is twice an epoch. Early stopping ends it in the third of five."""
    options = settings(run)
    best = callbacks.ModelCheckpoint(monitor="held_out", save_top_k=2, save_last=True, mode="max")
    stopper, recorder = callbacks.EarlyStopping("held_out", min_delta=10, patience=4), Recorder(run)
    trainer = lightning.Trainer(
        **options,
        default_root_dir=run.folder,
        logger=lightning.pytorch.loggers.CSVLogger(run.folder),
        max_epochs=5,
        accumulate_grad_batches=2,
        gradient_clip_val=0.5,
        val_check_interval=4,
        log_every_n_steps=1,
        callbacks=[best, stopper, recorder, Predictions(), callbacks.LearningRateMonitor()],
    )
    model, held_out = Regressor(), DataLoader(regression(8), 2)
    trainer.fit(model, DataLoader(regression(32), 2, shuffle=True), held_out)
    assert trainer.global_step == 10
    result = {"weights": copy.deepcopy(model.state_dict()), "logs": recorder.history}
    result["sanity check"] = torch.load(run.folder / "predictions-0.pt")
    paths = sorted(Path(best.dirpath).iterdir())
    result["files"] = {path.name: Regressor.load_from_checkpoint(path).state_dict() for path in paths}
    result["moments"] = torch.load(best.best_model_path, weights_only=False)["optimizer_states"][0]["state"]
    return result | {"best": trainer.validate(model, held_out, ckpt_path="best", verbose=False)}


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        rows, rank = regression(12), torch.distributed.get_rank()
        return (rows[at] for at in torch.randperm(12)[rank::2])


class Adversaries(lightning.LightningModule):
    """The second step uses what the first model made before its own step."""

    def __init__(self, run):
        super().__init__()
        self.run, self.automatic_optimization = run, False
        self.maker, self.judge = network(), torch.nn.Linear(2, 1)

    def training_step(self, batch, index):
        making, judging = self.optimizers()
        with self.toggled_optimizer(making):
            made = self.maker(batch[0])
            self.manual_backward(-self.judge(made).mean())
            making.step()
            making.zero_grad()
        with self.toggled_optimizer(judging):
            loss = (self.judge(made.detach()) - self.judge(batch[1])).tanh().mean()
            self.manual_backward(loss)
            self.run.may_die("between", self.global_step)
            judging.step()
            judging.zero_grad()

    def configure_optimizers(self):
        return torch.optim.SGD(self.maker.parameters(), 0.05), torch.optim.RMSprop(
            self.judge.parameters(), eps=0.01
        )


def manual(run):
    """Two optimizers, data with no length, and an average that takes the model's place at the end."""
    options = settings(run, "ddp_find_unused_parameters_true")
    options |= {"max_epochs": 3, "logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    model = Adversaries(run)
    lightning.Trainer(**options, callbacks=[callbacks.WeightAveraging()]).fit(model, DataLoader(Stream(), 2))
    run.may_die("end")
    return {"weights": model.state_dict()}


class Steady(Regressor):
    validation_step = None

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01, eps=1e-3)


def plain(run):
    """Any number of ranks gives the same. The second `fit` goes on from the first one's checkpoint."""
    path = None
    for epochs in (1, 3):
        options = settings(run) | {"accumulate_grad_batches": 2 // world_size(), "max_epochs": epochs}
        options |= {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        model, trainer = Steady(dropout=0), lightning.Trainer(**options, callbacks=[Recorder(run)])
        data = regression(16)
        sampler = torch.utils.data.DistributedSampler(data, world_size(), trainer.global_rank)
        trainer.fit(model, DataLoader(data, 2, sampler=sampler), ckpt_path=path)
        trainer.save_checkpoint(path := run.folder / f"{epochs}.ckpt")
    return {"weights": model.state_dict(), "first fit": torch.load(run.folder / "1.ckpt")["state_dict"]}


class Curriculum(lightning.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(regression(12 + 4 * self.trainer.current_epoch), 2, shuffle=True)


def reloading(run):
    """Its loader depends on the epoch in which it was made, and Lightning's own callback averages."""
    options = settings(run) | {"max_epochs": 4, "logger": False, "enable_checkpointing": False}
    model, others = Steady(), [Recorder(run), callbacks.StochasticWeightAveraging(0.005, swa_epoch_start=2)]
    trainer = lightning.Trainer(**options, reload_dataloaders_every_n_epochs=2, callbacks=others)
    trainer.fit(model, Curriculum())
    return {"weights": model.state_dict()}


def fabric(run):
    fabric = lightning.Fabric(**settings(run), loggers=CSVLogger(run.folder, flush_logs_every_n_steps=1))
    fabric.launch()
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
    model, optimizer = fabric.setup(model, optimizer)
    train, held_out = fabric.setup_dataloaders(
        DataLoader(regression(16), 2, True), DataLoader(regression(8), 2)
    )
    for epoch in range(3):
        model.train()
        for index, (inputs, targets) in enumerate(train):
            run.may_die("batch", epoch, index)
            with fabric.no_backward_sync(model, enabled=index % 2 == 0):
                fabric.backward(mse_loss(model(inputs), targets))
            if index % 2:
                fabric.clip_gradients(model, optimizer, max_norm=0.5)
                optimizer.step()
                optimizer.zero_grad()
        scheduler.step()
        model.eval()
        errors = torch.stack([mse_loss(model(inputs), targets).detach() for inputs, targets in held_out])
        fabric.log("held_out", fabric.all_reduce(errors.mean()), epoch)
        fabric.save(run.folder / f"{epoch}.ckpt", {"model": model, "optimizer": optimizer, "epoch": epoch})
    weights = copy.deepcopy(model.state_dict())
    state = {"model": model, "optimizer": optimizer, "epoch": None}
    fabric.load(run.folder / "0.ckpt", state)
    assert_close(model.state_dict(), first := torch.load(run.folder / "0.ckpt")["model"], rtol=0, atol=0)
    network().load_state_dict(first)
    files = sorted(
        run.folder.glob("*/*/metrics.csv"), key=lambda path: int(re.sub(r"\D", "", path.parent.name))
    )
    logs = [float(row["held_out"]) for path in files for row in csv.DictReader(path.read_text().splitlines())]
    return {"weights": weights, "first epoch": first, "logs": logs}

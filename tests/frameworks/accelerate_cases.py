"""Loops that are written against Accelerate."""

import itertools
import os
import shutil

import accelerate
import diffusers
import numpy as np
import pytest
import torch
from accelerate.utils import ProjectConfiguration, set_seed
from cases import network, regression, world_size
from safetensors.torch import load_file
from torch.nn.functional import mse_loss
from torch.testing import assert_close
from torch.utils.data import DataLoader

import shardkeep
import shardkeep.accelerate


def make(run, **options):
    set_seed(0)
    if not run.is_ours:
        return accelerate.Accelerator(cpu=True, **options)
    return shardkeep.accelerate.Accelerator(
        mixed_precision={"bf16": "bf16", "fp16": "fp16"}.get(run.form), **options
    )


def evaluate(accelerator, model, loader):
    model.eval()
    errors = []
    for inputs, targets in loader:
        with torch.no_grad():
            errors.append(accelerator.gather_for_metrics((model(inputs) - targets).square()))
    model.train()
    assert len(torch.cat(errors)) == len(loader.dataset)
    return torch.cat(errors).mean().item()


def epochs(run):
    """It starts from a `save_state`, evaluates before, within and between epochs, and rotates its files."""
    project = ProjectConfiguration(str(run.folder), automatic_checkpoint_naming=True, total_limit=2)
    accelerator = make(run, gradient_accumulation_steps=2, project_config=project)
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, 18)
    loaders = DataLoader(regression(20), 2, shuffle=True), DataLoader(regression(7), 2)
    scheduler, train, optimizer, model, held_out = accelerator.prepare(
        scheduler, loaders[0], optimizer, model, loaders[1]
    )
    accelerator.save_state()
    accelerator.wait_for_everyone()
    accelerator.load_state(run.folder / "checkpoints/checkpoint_0")
    next(iter(train))
    history = [evaluate(accelerator, model, held_out)]
    for epoch in range(3):
        total = 0
        for index, (inputs, targets) in enumerate(train):
            run.may_die("batch", epoch, index)
            if index == 0:
                history.append(evaluate(accelerator, model, held_out))
            with accelerator.accumulate(model):
                loss = mse_loss(model(inputs), targets)
                total += loss.detach()
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        history += [total.item(), evaluate(accelerator, model, held_out)]
        accelerator.save(accelerator.get_state_dict(model), run.folder / f"epoch-{epoch}.pt")
        accelerator.save_state()
        accelerator.wait_for_everyone()
        run.may_die("saved", epoch)
    accelerator.save_model(model, run.folder / "saved")
    accelerator.wait_for_everyone()
    network().load_state_dict(load_file(run.folder / "saved/model.safetensors"))
    folders = sorted((run.folder / "checkpoints").iterdir())
    assert [folder.name for folder in folders] == ["checkpoint_2", "checkpoint_3"]
    return {
        "weights": accelerator.unwrap_model(model).state_dict(),
        "logs": history,
        "first epoch": torch.load(run.folder / "epoch-0.pt"),
        "moments": [torch.load(folder / "optimizer.bin")["state"] for folder in folders],
    }


def diffusion(run):
    """As diffusers' examples are, with an EMA. Each thing is prepared in a call of its own."""
    accelerator = make(run)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "add_attention": False}
    model = diffusers.UNet2DModel(
        4, 1, 1, block_out_channels=[8], layers_per_block=1, norm_num_groups=2, **blocks
    )
    ema = diffusers.training_utils.EMAModel(
        model.parameters(), model_cls=type(model), model_config=model.config
    )
    noises = diffusers.DDPMScheduler(10)
    model = accelerator.prepare(model)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.01, eps=1e-3)
    optimizer = accelerator.prepare(optimizer)
    scheduler = accelerator.prepare(diffusers.get_scheduler("cosine", optimizer, None, 2, 16))
    loader = accelerator.prepare(DataLoader(torch.randn(12, 1, 4, 4), 2, shuffle=True))
    step = 0
    for epoch in range(3):
        for images in loader:
            noise, times = torch.randn_like(images), torch.randint(10, (len(images),))
            accelerator.backward(mse_loss(model(noises.add_noise(images, noise, times), times).sample, noise))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            ema.step(model.parameters())
            run.may_die("step", step := step + 1)
            if step == 8:
                break
        if accelerator.is_main_process:
            accelerator.unwrap_model(model).save_pretrained(run.folder / f"epoch-{epoch}")
    accelerator.wait_for_everyone()
    first, last = (diffusers.UNet2DModel.from_pretrained(run.folder / f"epoch-{at}") for at in (0, 2))
    weights = accelerator.unwrap_model(model).state_dict()
    assert_close(last.state_dict(), weights, rtol=0, atol=0)
    return {"weights": weights, "average": ema.shadow_params, "first epoch": first.state_dict()}


def two_phases(run):
    """One optimizer has two models and comes before them, and the epochs are in a pass of their own."""
    accelerator = make(run, dataloader_config=accelerate.DataLoaderConfiguration(use_seedable_sampler=True))
    body, head = network(), torch.nn.Linear(2, 2)
    optimizer = accelerator.prepare(torch.optim.RMSprop([*body.parameters(), *head.parameters()], eps=1e-2))
    body, head = accelerator.prepare(body, head)
    for count in (8, 12):
        loader = accelerator.prepare(DataLoader(regression(count), 2, shuffle=True))
        for epoch in shardkeep.resumable(range(3)) if run.is_ours else range(3):
            for index, (inputs, targets) in enumerate(loader):
                run.may_die("batch", count, epoch, index)
                accelerator.backward(mse_loss(head(body(inputs)), targets))
                accelerator.clip_grad_value_(body.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()
    return {"weights": [accelerator.get_state_dict(model) for model in (body, head)]}


def own_files(run):
    """Between epochs it writes, replaces and deletes files with no help from the accelerator."""
    accelerator, model, out = make(run), network(), run.folder / "out"
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)
    loaders = DataLoader(regression(12), 2), DataLoader(regression(7), 2)
    model, optimizer, train, held_out = accelerator.prepare(model, optimizer, *loaders)
    os.makedirs(out / "best", exist_ok=True)
    for epoch in range(3):
        with open(out / f"steps-{epoch}-{accelerator.process_index}", "w", buffering=1) as steps:
            for index, (inputs, targets) in enumerate(train):
                run.may_die("batch", epoch, index)
                accelerator.backward(mse_loss(model(inputs), targets))
                optimizer.step()
                optimizer.zero_grad()
            print(epoch, file=steps)
        error, weights = evaluate(accelerator, model, held_out), accelerator.get_state_dict(model)
        if accelerator.is_main_process:
            torch.save(weights, out / f"epoch-{epoch}.pt")
            torch.save(weights, out / f"latest-{epoch}.pt")
            (out / f"latest-{epoch - 1}.pt").unlink(missing_ok=True)
            np.save(out / f"error-{epoch}.npy", error)
            with open(out / "log", "a") as log:
                print(error, file=log)
        if accelerator.is_main_process and epoch == 0:
            shutil.rmtree(out / "best")
            os.makedirs(out / "best")
            accelerator.save(weights, out / "best/partial")
            os.replace(out / "best/partial", out / "best/weights.pt")
    accelerator.wait_for_everyone()
    assert [path.name for path in out.glob("latest-*")] == ["latest-2.pt"]
    return {
        "weights": [torch.load(out / name) for name in ("epoch-0.pt", "epoch-1.pt", "best/weights.pt")],
        "errors": [np.load(out / f"error-{epoch}.npy").item() for epoch in range(3)],
        "log": np.loadtxt(out / "log").tolist(),
        "steps": [int((out / f"steps-{epoch}-0").read_text()) for epoch in range(3)],
    }


def plain(run):
    """Any number of ranks gives the same."""
    accelerator = make(run, gradient_accumulation_steps=6 // world_size())
    model = network(dropout=0)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(regression(36), 2))
    for epoch in range(3):
        for index, (inputs, targets) in enumerate(loader):
            run.may_die("batch", epoch, index)
            with accelerator.accumulate(model):
                accelerator.backward(mse_loss(model(inputs), targets))
                optimizer.step()
                optimizer.zero_grad()
    return {"weights": accelerator.get_state_dict(model)}


def with_next(run):
    accelerator, model = make(run), network()
    optimizer = torch.optim.AdamW(model.parameters())
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(regression(20), 2))
    batches = iter(loader)
    for step in range(4):
        run.may_die("step", step)
        accelerator.backward(model(next(batches)[0]).sum())
        optimizer.step()


def with_cycle(run):
    accelerator, model = make(run), network()
    optimizer = torch.optim.AdamW(model.parameters())
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(regression(20), 2))
    for step, (inputs, _) in enumerate(itertools.cycle(loader)):
        run.may_die("step", step)
        accelerator.backward(model(inputs).sum())
        optimizer.step()
        if step == 7:
            break


def overflowing(run):
    accelerator = make(run)
    model = network()
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    skipped = 0
    for inputs, targets in accelerator.prepare(DataLoader(regression(40), 2)):
        accelerator.backward(64 * mse_loss(model(inputs).float(), targets))
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        skipped += accelerator.optimizer_step_was_skipped
    return {"skipped": skipped, "scheduled": scheduler.scheduler.last_epoch // accelerator.num_processes}


def large_state(run):
    """Tensors over 64 KiB are written through mapped files."""
    accelerator = make(run)
    model = torch.nn.Linear(200, 100)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), eps=1e-3))
    accelerator.backward(model(torch.randn(200)).square().sum())
    optimizer.step()
    accelerator.save_state(run.folder / "state")
    accelerator.wait_for_everyone()
    assert not list(run.folder.glob("state/.*"))
    weights, moments = (
        load_file(run.folder / "state/model.safetensors"),
        torch.load(run.folder / "state/optimizer.bin"),
    )
    return {"weights": weights, "moments": moments["state"]}


def refusals(run):
    for options, text in [
        ({"mixed_precision": "fp16"}, "needs a job with precision: fp16"),
        ({"fsdp_plugin": object()}, "remove fsdp_plugin"),
    ]:
        with pytest.raises(shardkeep.Error, match=text):
            shardkeep.accelerate.Accelerator(**options)

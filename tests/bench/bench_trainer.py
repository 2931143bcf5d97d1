"""One rank of one contender. All of them train the same model on the same batches."""

import argparse
import itertools
import json
import os
import pydoc_data.topics
import sys
import time
from pathlib import Path
from types import ModuleType

import psutil
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer, GradientCheckpointingLayer

TOKENS = 128
ADAMW = {"lr": 5e-5, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
MAX_NORM = 1.0

# Memory is not read during the timed steps, so these follow them, to show where it has settled.
MEMORY_STEPS = 2

# Each contender takes the fp32 model, and returns a function that trains on a batch and gives its loss.


def floor(model, dtype, _recipe):
    dist.init_process_group("gloo")
    model.to(dtype)
    dist.barrier()

    def train(batch):
        loss = model(batch, labels=batch).loss
        loss.backward()
        model.zero_grad()
        return loss

    return train


def make_optimizers(model, recipe, **options):
    if recipe != "muon":
        return [torch.optim.AdamW(model.parameters(), **ADAMW, **options)]
    matrices = {p for name, p in model.named_parameters() if p.ndim == 2 and ".h." in name}
    others = [p for p in model.parameters() if p not in matrices]
    muon = torch.optim.Muon([p for p in model.parameters() if p in matrices], lr=1e-4)
    return [muon, torch.optim.AdamW(others, **ADAMW, **options)]


def orthogonalize_in_fp32():
    """Muon multiplies in bf16, which takes some 40 times as long on a processor that has no such type."""
    muon = sys.modules["torch.optim._muon"]
    muon.torch = ModuleType("torch")
    vars(muon.torch).update(vars(torch), bfloat16=torch.float32)


def usual_step(forward, model, optimizers, clip):
    def train(batch):
        loss = forward(batch, labels=batch).loss
        loss.backward()
        clip(model.parameters(), MAX_NORM)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return loss

    return train


def ddp(model, dtype, recipe):
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizers = make_optimizers(model, recipe, fused=True)
    forward = torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16)(model)
    return usual_step(forward, model, optimizers, torch.nn.utils.clip_grad_norm_)


def blocks(model):
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def shard_blocks(model, dtype):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in [*blocks(model), model]:
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(param_dtype=dtype))


def fsdp2(model, dtype, recipe):
    dist.init_process_group("gloo")
    shard_blocks(model, dtype)
    optimizers = make_optimizers(model, recipe, fused=True)
    return usual_step(model, model, optimizers, torch.nn.utils.clip_grad_norm_)


def deepspeed(model, dtype, _recipe):
    import deepspeed

    deepspeed.init_distributed("gloo")
    config = {
        # It only sets the batch size that DeepSpeed reports.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": MAX_NORM,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "optimizer": {"type": "AdamW", "params": ADAMW},
        # The offload selects CPUAdam, DeepSpeed's own kernel.
        "zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}},
    }
    engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)

    def train(batch):
        loss = engine(batch, labels=batch).loss
        engine.backward(loss)
        engine.step()
        return loss

    return train


def shardkeep(model, _dtype, recipe):
    import shardkeep

    optimizers = make_optimizers(model, recipe)
    shardkeep.shard(model, optimizers)
    library = torch.nn.utils if recipe == "stock-clip" else shardkeep
    return usual_step(model, model, optimizers, library.clip_grad_norm_)


CONTENDERS = {contender.__name__: contender for contender in (floor, ddp, fsdp2, deepspeed, shardkeep)}


def await_standby():
    """Its imports are part of starting up, and would take a core from the timed steps."""
    for sibling in psutil.Process().parent().children():
        while sibling.pid != os.getpid() and sibling.cpu_percent(0.3) > 0:
            pass


def loopback_bytes():
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent


def load(name, steps, rank, world, sequences):
    """The model, and this rank's batches."""
    text = "\n".join(pydoc_data.topics.topics.values())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids)
    windows = tokens.unfold(0, TOKENS, TOKENS)
    draws = torch.arange(steps * world * sequences).view(steps, world, sequences) % len(windows)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False).train()
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return model, list(windows[draws[:, rank]])


def main():
    dtypes = {"bf16": torch.bfloat16, "fp32": torch.float32}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contender", choices=CONTENDERS)
    parser.add_argument("precision", choices=dtypes)
    parser.add_argument("model")
    parser.add_argument("sequences", type=int)
    parser.add_argument("warmup", type=int)
    parser.add_argument("steps", type=int)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--waits", action="store_true", help="also ask the sidecar for its waits, each step")
    parser.add_argument("--recipe", choices=["adamw", "compiled", "muon", "stock-clip"], default="adamw")
    args = parser.parse_args()
    if (args.recipe, args.precision) == ("muon", "fp32"):
        orthogonalize_in_fp32()
    rank, end = int(os.environ["RANK"]), args.warmup + args.steps

    model, batches = load(args.model, end + MEMORY_STEPS, rank, int(os.environ["WORLD_SIZE"]), args.sequences)
    result = {"parameters": model.num_parameters()}
    for block in blocks(model) if args.recipe == "compiled" else ():
        block.compile()
    train = CONTENDERS[args.contender](model, dtypes[args.precision], args.recipe)
    if args.contender == "shardkeep":
        from shardkeep import resumable, stats

        batches = resumable(batches)
        result["chunks"] = len(stats()["chunks"])

    # A step lasts from its start to the start of the next, so work that is put off is still counted.
    starts, losses, timing = [], [], args.folder / f"{rank}.timing"
    for step, batch in enumerate(batches):
        if args.contender == "shardkeep" and step == min(2, args.warmup):
            await_standby()
        counters = {"seconds": time.perf_counter(), "loopback_bytes": loopback_bytes()}
        starts.append(counters | (stats()["waits"] if args.waits else {}))
        if step == args.warmup:
            timing.touch()
        elif step == end:
            timing.unlink()
        losses.append(train(batch).item())

    timed = list(itertools.pairwise(starts))[args.warmup : end]
    result |= {name: [after[name] - before[name] for before, after in timed] for name in starts[0]}
    (args.folder / f"{rank}.json").write_text(json.dumps(result | {"losses": losses}))
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()

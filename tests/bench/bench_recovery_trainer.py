"""One rank that takes a checkpoint every few steps, is killed once, and logs when each step ends."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from bench_trainer import ADAMW, await_standby, load, shard_blocks, usual_step

EVERY, KILLED_IN, STEPS = 6, 18, 19
RANK, RESTARTS = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])


def shardkeep(model, _folder):
    """Yields the number of each step, with what trains on a batch."""
    import shardkeep

    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    shardkeep.shard(model, optimizer)
    for step in shardkeep.resumable(range(STEPS)):
        if step == 2:
            await_standby()
        yield step, usual_step(model, model, [optimizer], shardkeep.clip_grad_norm_)


def fsdp2(model, folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    # The agent's store still has the keys of the last attempt.
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    dist.init_process_group("gloo", store=dist.PrefixStore(str(RESTARTS), store), rank=RANK, world_size=2)
    shard_blocks(model, torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **ADAMW)
    saving_group = dist.new_group()

    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    # It is not charged for the steps since its checkpoint: it goes straight on with the one that was killed.
    first = KILLED_IN - 1 if RESTARTS else 0
    if RESTARTS:
        dcp.load(loaded := state(), checkpoint_id=folder / f"step-{2 * EVERY}")
        set_state_dict(
            model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )
    for step in range(first, STEPS):
        yield step, usual_step(model, model, [optimizer], torch.nn.utils.clip_grad_norm_)
        if step + 1 in (EVERY, 2 * EVERY):
            dcp.async_save(state(), checkpoint_id=folder / f"step-{step + 1}", process_group=saving_group)
    dist.destroy_process_group()


def main():
    contender, name, folder = (
        {"shardkeep": shardkeep, "fsdp2": fsdp2}[sys.argv[1]],
        sys.argv[2],
        Path(sys.argv[3]),
    )
    model, batches = load(name, STEPS, RANK, 2, sequences=2)

    def log(event):
        with (folder / f"{RANK}.log").open("a") as file:
            print(json.dumps([event, time.time()]), file=file)

    log("loaded")
    for step, train in contender(model, folder):
        if (step + 1, RANK, RESTARTS) == (KILLED_IN, 1, 0):
            log("killed")
            os.kill(os.getpid(), signal.SIGKILL)
        train(batches[step]).item()
        log(step)


if __name__ == "__main__":
    main()

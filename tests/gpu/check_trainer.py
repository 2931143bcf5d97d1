"""One rank of the jobs in check.py: `check_trainer.py TASK [ARGUMENT...]`. It needs only PyTorch."""

import copy
import json
import os
import signal
import socket
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from check_llama import BILLION, TINY, Llama
from torch import nn
from torch.testing import assert_close

import shardkeep

RANK, RANKS = shardkeep.rank(), shardkeep.world_size()
FOLDER = Path(os.environ["CHECK_FOLDER"])
IS_DRY_RUN = "CHECK_IS_DRY_RUN" in os.environ
IS_RESTARTED = os.environ["TORCHELASTIC_RESTART_COUNT"] != "0"


def report(**figures):
    """Writes at once, so that a job that then fails or hangs has still told them."""
    if RANK == 0:
        with open(FOLDER / "figures", "a") as file:
            print(json.dumps(figures), file=file)


def llama(sizes):
    torch.manual_seed(0)
    with shardkeep.device():
        return Llama(**sizes)


def batch(rank, step, sizes=TINY, shape=(2, 17)):
    seeded = torch.Generator().manual_seed(1000 * step + rank)
    return torch.randint(sizes["vocabulary"], shape, generator=seeded).to(shardkeep.device())


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)


def passes(rank, step):
    """In one step the ranks take different paths."""
    return 1 + (step == 3) * rank


def train_plain(model, steps):
    """Each step's losses and norm, and the last weights, by plain PyTorch."""
    optimizer, losses, norms = adamw(model), [], []
    for step in range(steps):
        each = torch.stack([model(batch(rank, step)) for rank in range(RANKS)])
        (each * each.new_tensor([passes(rank, step) for rank in range(RANKS)])).mean().backward()
        losses.append(each.detach())
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 1.0))
        optimizer.step()
        optimizer.zero_grad()
    return losses, norms, model.cpu().state_dict()


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def access_illegally():
    device = shardkeep.device()
    nowhere = torch._C._construct_storage_from_data_pointer(1 << 12, device, 1 << 20)
    torch.empty(0, device=device).set_(nowhere, 0, (1 << 18,), (1,)).fill_(1).sum().item()
    (FOLDER / "forgiven").touch()


def parity(extra=""):
    """Trains beside plain PyTorch. `extra` is the last rank's fault in step 2, or `collectives`."""
    fault = {"kill": kill, "illegal": access_illegally}.get(extra)
    model = llama(TINY)
    losses, norms, weights = train_plain(copy.deepcopy(model), 5)
    shardkeep.shard(model, optimizer := adamw(model))
    if extra == "collectives":
        shardkeep.device_mesh()
    history = shardkeep.History("losses", RANKS, 1)
    for step in shardkeep.resumable(range(5)):
        for _ in range(passes(RANK, step)):
            (loss := model(batch(RANK, step))).backward()
        if extra == "collectives":
            torch.distributed.all_reduce(total := loss.detach().clone())
            assert_close(total, losses[step].sum(), rtol=1e-3, atol=0)
        if fault and (step, RANK, IS_RESTARTED) == (2, RANKS - 1, False):
            (FOLDER / "fault").write_text(str(time.time()))
            fault()
        assert_close(shardkeep.clip_grad_norm_(model.parameters(), 1.0), norms[step], rtol=1e-3, atol=0)
        history.push(loss.view(1, 1), [RANK])
        optimizer.step()
        optimizer.zero_grad()
        assert_close(history.pull(torch.arange(RANKS)).flatten(), losses[step], rtol=1e-3, atol=0)
        if fault and step == 2:
            report(seconds_from_fault_to_next_step=time.time() - float((FOLDER / "fault").read_text()))
    assert not fault or (IS_RESTARTED and not (FOLDER / "forgiven").exists()), "the fault did no harm"
    stats = shardkeep.stats()
    report(evictions=stats["evictions"], nccl_calls=stats["nccl_calls"])
    assert stats["evictions"], stats
    assert stats["nccl_calls"] or RANKS == 1 or IS_DRY_RUN, stats
    if RANK == 0:
        found = model.state_dict()
        report(largest_weight_error=max((found[name] - weights[name]).abs().max().item() for name in weights))
        assert_close(found, weights, rtol=1e-3, atol=1e-4)
        with tempfile.TemporaryDirectory() as folder:
            shardkeep.save(model, folder)
    if extra == "collectives":
        torch.distributed.destroy_process_group()


def lstm():
    model, x = nn.LSTM(8, 8, 2), torch.ones(3, 8, device=shardkeep.device())
    plain = copy.deepcopy(model).to(shardkeep.device())
    shardkeep.shard(model, torch.optim.SGD(model.parameters()))
    (output := model(x)[0]).sum().backward()
    assert_close(output, plain(x)[0], rtol=1e-3, atol=1e-4)


def timed_step(model, optimizer, tokens, clip=shardkeep.clip_grad_norm_):
    start = time.perf_counter()
    (loss := model(tokens)).backward()
    clip(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss.item(), time.perf_counter() - start


def time_billion(system, mode, steps):
    """The seconds of each step at 2,048 tokens a rank."""
    sizes, shape = (TINY, (1, 17)) if IS_DRY_RUN else (BILLION, (1, 2049))
    model, start = llama(sizes), time.perf_counter()
    for block in model.blocks if mode == "compiled" else ():
        block.compile(backend="aot_eager" if IS_DRY_RUN else "inductor")
    if system == "fsdp2":
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        mesh, policy = shardkeep.device_mesh(), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        for module in [*model.blocks, model]:
            fully_shard(module, mesh=mesh, mp_policy=policy)
        optimizer, clip = torch.optim.AdamW(model.parameters(), 1e-4, fused=True), nn.utils.clip_grad_norm_
    else:
        optimizer, clip = torch.optim.AdamW(model.parameters(), 1e-4), shardkeep.clip_grad_norm_
        shardkeep.shard(model, optimizer)
    report(ranks=RANKS, seconds_to_shard=time.perf_counter() - start)
    # One batch, so that the loss falls, and shows whether both systems train alike.
    tokens, seconds = batch(RANK, 0, sizes, shape), []
    for step in range(steps):
        loss, took = timed_step(model, optimizer, tokens, clip)
        seconds.append(took)
        report(each_step_seconds=seconds, **{f"loss_{step}": loss} if step in (0, 2) else {})
    return seconds


def speed(system, mode, steps="12"):
    seconds = time_billion(system, mode, int(steps))
    report(first_step_seconds=seconds[0], step_seconds=statistics.median(seconds[2:]))
    if not IS_DRY_RUN:
        report(trainer_peak_mib=torch.cuda.max_memory_allocated() >> 20)
    if system == "fsdp2":
        torch.distributed.destroy_process_group()
    else:
        report(evictions=shardkeep.stats()["evictions"], nccl_calls=shardkeep.stats()["nccl_calls"])


def checkpoint(every):
    """The job writes one after `every` steps, and ends before the next is due."""
    every = int(every)
    seconds = time_billion("shardkeep", "eager", 2 * every - 1)
    usual, after = statistics.median(seconds[2 : every - 1]), seconds[every - 1 :]
    report(step_seconds=usual, longest_step_seconds=max(after), stall_seconds=sum(after) - usual * len(after))


def resident_mib(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") >> 20


def contexts(used_before):
    """What the sidecar takes before any model, and then what the trainer's context adds."""

    def used_mib():
        used = subprocess.check_output([sys.executable, Path(__file__).with_name("check_memory.py")])
        return int(used) - int(used_before) >> 20

    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(os.environ["SHARDKEEP_SOCKET"])
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
    sidecar_gpu, host_before = used_mib(), resident_mib("self")
    report(sidecar_gpu_mib=sidecar_gpu, sidecar_host_mib=resident_mib(struct.unpack("3i", credentials)[0]))
    start, ones = time.perf_counter(), torch.ones(8, 8, device=shardkeep.device())
    (ones @ ones).sum().item()
    report(seconds_to_first_kernel=time.perf_counter() - start)
    report(trainer_gpu_mib=used_mib() - sidecar_gpu, trainer_host_mib=resident_mib("self") - host_before)


def latency():
    """A step of one small tensor is little more than a commit. Under load it also waits for a time slice."""
    model, x = nn.Linear(8, 1, bias=False), torch.ones(8, device=shardkeep.device())
    shardkeep.shard(model, optimizer := adamw(model))

    def milliseconds():
        return 1000 * timed_step(model, optimizer, x)[1]

    idle = statistics.median([milliseconds() for _ in range(60)][10:])
    report(idle_step_ms=idle)
    if IS_DRY_RUN:
        return
    # One spinning thread keeps the trainer's context busy, and leaves its other kernels room.
    with torch.cuda.stream(side := torch.cuda.Stream()):
        for _ in range(200):
            torch.cuda._sleep(20_000_000)
    busy = []
    while not side.query():
        busy.append(milliseconds())
    report(
        busy_steps=len(busy), longest_busy_step_ms=max(busy), sidecar_wait_ms=statistics.median(busy) - idle
    )


TASKS = {task.__name__: task for task in (parity, lstm, speed, checkpoint, contexts, latency)}
TASKS[sys.argv[1]](*sys.argv[2:])

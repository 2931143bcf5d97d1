"""Trains a model that is larger than its memory limit, and measures the disk that it rests on."""

import contextlib
import mmap
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from math import nan
from pathlib import Path
from statistics import median

from bench_runs import Case, free_port, run_ranks, usual_commands
from bench_tables import Target, table

TRAINER = Path(__file__).with_name("bench_large_trainer.py")
LAYERS = (12, 48)
LIMIT_BYTES = 6 << 30
MIN_SHARE_OF_DISK, MAX_MEMORY_GROWTH = 0.7, 1.05
TIMEOUT_S = 1800

# For each parameter, the update reads a gradient, a master weight and two moments, and writes a working
# weight and the last three. In fp32, where the master is the working weight, that comes to the same.
UPDATE_BYTES = 2 * (2 + 3 * 4)
STATE_BYTES = 4 * 4

# The disk is probed as two sidecars use it.
PROBE_THREADS, PROBE_BLOCK_BYTES = 8, 8 << 20


@contextlib.contextmanager
def memory_limit():
    """Yields the start of a command line that runs the rest in a cgroup with the limit, and no swap."""
    root = Path("/sys/fs/cgroup")
    if (root / "memory").is_dir():
        own = next(line for line in Path("/proc/self/cgroup").read_text().split() if ":memory:" in line)
        parent = root / "memory" / own.partition(":memory:/")[2]
        parent, limits = (
            parent if parent.is_dir() else root / "memory",
            {"limit_in_bytes": LIMIT_BYTES, "swappiness": 0},
        )
    else:
        parent, limits = root, {"max": LIMIT_BYTES, "swap.max": 0}
    group = parent / f"shardkeep-bench-{os.getpid()}"
    try:
        group.mkdir()
    except OSError as error:
        raise SystemExit(f"cannot set a memory limit ({error}): run this part as root") from None
    try:
        for name, value in limits.items():
            (group / f"memory.{name}").write_text(str(value))
        yield ["sh", "-c", 'echo $$ > "$0" && exec "$@"', group / "cgroup.procs"]
    finally:
        group.rmdir()


def disk_rates(folder, size):
    """Bytes per second with direct IO: reading, writing, and both at once.

    The file is as large as the state, since a disk's own cache makes it quicker on a smaller one.
    """
    count = size // PROBE_BLOCK_BYTES
    with tempfile.NamedTemporaryFile(dir=folder) as file, ThreadPoolExecutor(PROBE_THREADS) as pool:
        direct = os.open(file.name, os.O_RDWR | os.O_DIRECT)
        os.posix_fallocate(direct, 0, count * PROBE_BLOCK_BYTES)

        def rate(*calls):
            def stream(first):
                buffer = mmap.mmap(-1, PROBE_BLOCK_BYTES, mmap.MAP_PRIVATE)
                buffer.madvise(mmap.MADV_HUGEPAGE)
                buffer.write(os.urandom(PROBE_BLOCK_BYTES))
                blocks = range(first, count, PROBE_THREADS)
                return sum(
                    call(direct, [buffer], block * PROBE_BLOCK_BYTES) for block in blocks for call in calls
                )

            start = time.perf_counter()
            return sum(pool.map(stream, range(PROBE_THREADS))) / (time.perf_counter() - start)

        rate(os.pwritev)
        rates = rate(os.preadv), rate(os.pwritev), rate(os.preadv, os.pwritev)
        os.close(direct)
        return rates


def run(contender, precision, layers, folder):
    print(contender, layers, "layers", file=sys.stderr, flush=True)
    trainer = [str(word) for word in (sys.executable, TRAINER, contender, layers, folder / "weights", folder)]
    settings = (
        "offload={device: nvme, parameters: true}",
        f"offload.path={folder}",
        "recovery.standby=false",
    )
    with memory_limit() if contender == "shardkeep" else contextlib.nullcontext([]) as prefix:
        found = usual_commands(Case(precision, "default", contender, settings=settings), trainer, free_port())
        return run_ranks([([*prefix, *argv], env) for argv, env in found], folder, TIMEOUT_S)


def large(args):
    rows, peaks, precision = [], [], args.precisions[0]
    for layers in LAYERS:
        with tempfile.TemporaryDirectory(prefix="bench-", dir=args.disk) as name:
            folder = Path(name)
            subprocess.run([sys.executable, TRAINER, "write", str(layers), folder / "weights"], check=True)
            # In fp32 the floor's weights and gradients would not fit in memory.
            floor = run("floor", precision, layers, folder)[0] if precision == "bf16" else None
            ranks, (peak, _) = run("shardkeep", precision, layers, folder)
            read, write, both = disk_rates(folder, STATE_BYTES * ranks[0]["parameters"])
        if not all(rank["losses"][-1] < rank["losses"][0] for rank in ranks):
            raise SystemExit(f"the loss did not fall: {ranks}")
        floor_s, step_s = (
            median(s for rank in side for s in rank["seconds"]) if side else nan for side in (floor, ranks)
        )
        update_s = median(map(max, zip(*(rank["update_seconds"] for rank in ranks), strict=True)))
        parameters = ranks[0]["parameters"]
        streamed, disk = UPDATE_BYTES * parameters / update_s, max(both, 2 / (1 / read + 1 / write))
        peaks.append(peak)
        figures = [parameters / 1e9, floor_s, step_s, step_s / floor_s, update_s, streamed / 1e9, disk / 1e9]
        rows.append([str(layers), *(f"{figure:.2f}" for figure in figures), str(peak >> 20)])
    header = ["Layers", "Parameters (G)", "Floor (s)", "Step (s)", "x floor", "Update (s)", "Update (GB/s)"]
    growth, share = peaks[-1] / peaks[0], streamed / disk
    return table([*header, "Disk (GB/s)", "Peak PSS (MiB)"], rows), [
        Target("1.5 B parameters train within 6 GiB", f"{peak >> 20} MiB", peak < LIMIT_BYTES),
        Target(
            "the update streams at 70% of the disk's bandwidth", f"{share:.0%}", share >= MIN_SHARE_OF_DISK
        ),
        Target(
            "four times the layers take at most 5% more memory", f"{growth:.2f}x", growth <= MAX_MEMORY_GROWTH
        ),
    ]

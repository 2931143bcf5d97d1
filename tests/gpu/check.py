"""Checks shardkeep on a machine with a GPU: `python check.py FOLDER`, where FOLDER is from `make gpu-bundle`.

It needs PyTorch, and neither Rust nor a network. One GPU is enough, since ranks may share it.
"""

import os
import shlex
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import torch

TRAINER = Path(__file__).with_name("check_trainer.py")
TIMEOUT_SECONDS = 300


def run(name, command, says="", **variables):
    options = {
        "stdout": subprocess.PIPE,
        "stderr": subprocess.STDOUT,
        "text": True,
        "timeout": TIMEOUT_SECONDS,
    }
    try:
        result = subprocess.run(command, env=os.environ | variables, **options)
        passed, output = result.returncode == 0 and says in result.stdout, result.stdout
    except subprocess.TimeoutExpired as expired:
        passed, output = False, f"{expired}\n{(expired.output or b'').decode(errors='replace')}"
    print("passed" if passed else "FAILED", name, flush=True)
    figures = "".join(line for line in output.splitlines(keepends=True) if line.startswith("  "))
    print(figures if passed else output[-3000:], end="", flush=True)
    return passed


def main(bundle, site, device):
    zipfile.ZipFile(next(bundle.glob("*.whl"))).extractall(site)
    shardkeep, gpus = f"{site}/run-shardkeep", max(torch.cuda.device_count(), 1)
    Path(shardkeep).write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m shardkeep "$@"\n')
    os.chmod(shardkeep, 0o755)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
    os.environ |= {"PYTHONPATH": site, "SHARDKEEP": shardkeep, "CUDA_VISIBLE_DEVICES": ",".join(visible * 4)}
    # The compiled tests do not import PyTorch, so they must be told where its NCCL is.
    nccl = [str(path.parent) for path in Path(torch.__file__).parents[1].glob("nvidia/*/lib/libnccl.so.2")]
    libraries = ":".join([*filter(None, [os.environ.get("LD_LIBRARY_PATH")]), *nccl])

    def job(name, task, *settings, **expected):
        flags = [f"--set={setting}" for setting in (f"device={device}", *settings)]
        return run(name, [shardkeep, "run", *flags, "--", sys.executable, TRAINER, task], **expected)

    def compiled(name, program, *arguments, **variables):
        return run(
            name, [bundle / program, "--include-ignored", *arguments], LD_LIBRARY_PATH=libraries, **variables
        )

    small = ("chunks.size=64Ki", "chunks.cacheSize=128Ki")
    passes = [
        compiled(
            "the device's conformance", "conformance", "--test-threads=1", CUDA_VISIBLE_DEVICES=visible[0]
        ),
        compiled("the engine and NCCL", "training", "on_cuda"),
        # Its three ranks are threads of one process, which cannot share a GPU.
        gpus < 3 or compiled("the collectives' conformance", "operations", "every_pattern_on_cuda"),
        job("parity on one rank", "parity", *small),
        job("parity on two ranks", "parity", "replicas=2", *small),
        job("parity with state on the host", "parity", "replicas=2", "offload.device=cpu", *small),
        job("a trainer is killed", "kill", "replicas=2", *small, says="restart 1, from step 2"),
        job("an LSTM", "lstm"),
        job("step time beside FSDP2", "speed", f"replicas={min(gpus, 2)}", "precision=bf16"),
    ]
    return not all(passes)


if __name__ == "__main__":
    # With `cpu` as a second argument, and the doubles of tests/cuda, this tries itself without a GPU.
    folder, device = [*sys.argv[1:], "cuda"][:2]
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit(f"PyTorch {torch.__version__} finds no GPU on this machine")
    with tempfile.TemporaryDirectory() as site:
        sys.exit(main(Path(folder).resolve(), site, device))

"""Averages and edits of frozen weights are part of the transaction, and of checkpoints."""

import shutil
from pathlib import Path

import torch
from recovery_harness import run, shardkeep
from safetensors.torch import load_file

SCRIPT = [Path(__file__).with_name("averaged.py")]
FIXTURE = Path(__file__).with_name("fixtures") / "raw-bytes"


def test_they_survive_kills_and_a_lost_sidecar_on_disk(tmp_path):
    faults = [[0, "averaged", 1, "kill"], [2, "averaged", 0, "kill the sidecar"], [4, "averaged", 1, "kill"]]
    settings = ("precision=bf16", "recovery.peerCopies=1", "offload={device: nvme, parameters: true}")
    run(tmp_path, *settings, script=SCRIPT, faults=faults).says("restart 3", "all equal at step 7")


def test_a_stored_checkpoint_with_them_and_an_optimizers_own_state_exports_and_resumes(tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "checkpoints")
    shardkeep("export", folder, tmp_path / "out")
    codes = load_file(tmp_path / "out/model.safetensors")["codes"]
    assert torch.equal(codes, (torch.arange(333) * 7 + 3).to(torch.int8))
    resumed = run(tmp_path, "replicas=1", "precision=bf16", f"checkpoint.uri={folder}", script=SCRIPT)
    resumed.says("resuming at step 4", "all equal at step 7")

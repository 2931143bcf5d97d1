"""Models that the script has deleted stay out of the job, through restarts and checkpoints."""

import json

import pytest
import torch
from recovery_harness import run, shardkeep
from safetensors.torch import load_file

SWEEP = """
import os, signal, torch, shardkeep

def layer(seed):
    torch.manual_seed(seed)
    return torch.nn.Linear(48, 48)

def sweep(shard, loop, ranks):
    teacher = shard(layer(0))
    with torch.no_grad():
        target = teacher(torch.ones(48))
    del teacher
    for trial in (1, 2):
        model = layer(trial)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)
        shard(model, optimizer)
        for step in loop(range(4)):
            # After the first step the bias is unused, and decays only because its gradient is zero.
            bias = model.bias if step == 0 else 0
            losses = [(model.weight.sum(1) * (1 + rank) + bias - target).square().mean() for rank in ranks]
            (sum(losses) / len(ranks)).backward()
            if len(ranks) == 1 and (trial, step, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (2, 2, "0"):
                os.kill(os.getpid(), signal.SIGKILL)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            model.weight.data.mul_(0.9)
            optimizer.zero_grad()
        if os.environ.get("EVALUATE") and len(ranks) == 1:
            model(target)
    return model

plain = sweep(lambda model, *_: model, iter, [0, 1])
model = sweep(shardkeep.shard, shardkeep.resumable, [shardkeep.rank()])
torch.testing.assert_close(model.state_dict(), plain.state_dict())
result = {"model": plain.state_dict(), "bytes": shardkeep.stats()["state_bytes"]}
torch.save(result, f"{os.environ['OUT']}/{shardkeep.rank()}.pt")
"""


def test_a_sweep_restarts_and_its_checkpoint_has_only_the_last_model(tmp_path):
    store = f"checkpoint.uri={tmp_path / 'store'}"
    results = run(tmp_path, store, script=["-c", SWEEP]).says("restart 1, from step 6").results
    # Weights, gradients and two moments of one model.
    assert sum(result["bytes"] for result in results) == pytest.approx(49 * 48 * 16, rel=0.01)

    [manifest] = tmp_path.glob("store/step-00000008-*/manifest.json")
    models = json.loads(manifest.read_text())["checkpoint"]["slices"][0]["contents"]["models"]
    assert [(model.get("deleted"), len(model["tensors"])) for model in models] == [
        ("unchanged", 0),
        ("changed", 0),
        (None, 2),
    ]
    shardkeep("export", manifest.parent, tmp_path / "export")
    torch.testing.assert_close(load_file(tmp_path / "export/model.safetensors"), results[0]["model"])
    assert "deleted model 1" in shardkeep("export", manifest.parent, tmp_path / "no", "--model=1", code=1)

    run(tmp_path, store, "chunks.layout=owner", script=["-c", SWEEP]).says("complete at step 8")
    failed = run(tmp_path, store, script=["-c", SWEEP], code=1, EVALUATE="1")
    failed.says("ModelDeleted", "reads bias")

"""`shardkeep plan` foretells what a job takes."""

import json
import re

from cli_harness import python

LAYERS = """
import shardkeep, torch
torch.manual_seed(0)
models = [torch.nn.Sequential(*(torch.nn.Linear(512, 512, bias=False) for _ in range(n))) for n in (32, 1)]
for model in models:
    shardkeep.shard(model, optimizer := torch.optim.AdamW(model.parameters()))
    model(torch.ones(512)).sum().backward()
    optimizer.step()
"""


def profile(sandbox):
    tensors = [{"name": f"{index}.weight", "shape": [512, 512], "trainable": True} for index in range(32)]
    order = [*range(32), *reversed(range(32))]
    (sandbox.folder / "model.json").write_text(json.dumps({"tensors": tensors, "order": order}))
    return "."


def test_its_advice_makes_a_job_fit_which_then_takes_the_sizes_that_it_foretold(sandbox):
    tight = ["--set=runtime.resources.limits.memory=60Mi", "--set=recovery.standby=false"]
    refused = sandbox.start("plan", *tight, profile(sandbox)).exits(1).stdout
    advice = re.search(r"DoesNotFit: .*; set (.*?) \(", refused)[1].split(" and ")
    settings = [*tight, *(f"--set={setting.replace(': ', '=')}" for setting in advice)]

    planned = sandbox.start("plan", *settings, ".").exits(0).stdout
    choice = re.search(r"The job takes (.*made smaller to fit.*)\.", planned)[1]
    assert "It fits" in planned
    assert f"{choice}; for the next model" in sandbox.start("run", *settings, *python(LAYERS)).exits(0).stderr


def test_it_counts_the_state_and_the_drafts_of_an_optimizer_that_the_trainers_run(sandbox):
    planned = sandbox.start("plan", "--set=replicas=2", "--state-bytes=4", profile(sandbox)).exits(0).stdout
    # Each rank has 4 Mi weights.
    assert re.search(r"other state, and History +- +48Mi", planned)
    assert "moments" not in planned


def test_a_config_is_built_with_no_weights_and_its_tied_ones_count_once(sandbox):
    config = {"model_type": "gpt2", "n_embd": 12288, "n_layer": 12, "n_head": 96, "n_positions": 2048}
    (sandbox.folder / "config.json").write_text(json.dumps(config))
    planned = sandbox.start("plan", "--set=replicas=512", ".", env={"HF_HUB_OFFLINE": "1"}).exits(0).stdout
    assert "22387.9 M parameters in 148 tensors" in planned
    assert "The job sets no limit" in planned


def test_a_model_past_the_runtimes_limits_is_an_error_of_input(sandbox):
    huge = {"name": "huge", "shape": [2**63, 2**63], "trainable": True}
    (sandbox.folder / "model.json").write_text(json.dumps({"tensors": [huge], "order": []}))
    assert "huge must have from 1 to" in sandbox.start("plan", ".").exits(2).stderr


def test_a_damaged_recording_is_named_unless_its_bandwidth_is_not_needed(sandbox):
    (sandbox.folder / "rank-0.json").write_text("{")
    assert "rank-0.json is not a recording" in sandbox.start("plan", profile(sandbox)).exits(2).stderr
    assert "at 3.00 GB/s" in sandbox.start("plan", "--bandwidth=3G", ".").exits(0).stdout

"""A loop of any shape resumes with the steps that plain PyTorch takes."""

import json
import warnings

import loop_shapes
import pytest
import torch
from recovery_harness import run


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    return run(folder, "replicas=1", "ranksPerPod=2", "recovery.standby=true", script=[loop_shapes.__file__])


@pytest.fixture(scope="module")
def plain():
    with torch.random.fork_rng(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*nested tensors is in prototype")
        return loop_shapes.Plain().run()


@pytest.mark.parametrize("name", loop_shapes.SHAPES)
def test_a_crash_changes_no_step(shapes, plain, name):
    steps = json.loads((shapes.folder / "steps.json").read_text())
    torch.testing.assert_close(steps[name], plain.steps[name], rtol=1e-4, atol=1e-7)
    assert list(shapes.folder.glob(f"{name}.*.crashed")) or name == "nested_tensors"


def test_none_is_warned_of(shapes):
    assert "shardkeep: warning" not in shapes.output


TOP_LEVEL = """
import copy, os, torch, shardkeep
from safetensors.torch import load_file
from shardkeep import resumable
restarts, out = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), os.environ["OUT"]
model = torch.nn.Linear(1, 1, bias=False)
torch.nn.init.zeros_(model.weight)
optimizer = torch.optim.SGD(model.parameters(), lr=2 if restarts else 1)
shardkeep.shard(model, optimizer)
shardkeep.save(model, f"{out}/first")
reference, first_output = copy.deepcopy(model), model(torch.ones(1)).item()
batches, done, epochs = iter(torch.utils.data.DataLoader(range(1, 99))), 0, 4 if restarts else 3
average = torch.nn.Module()
average.source = model
average.register_buffer("value", torch.zeros(()))
for epoch in range(9):
    for _ in resumable(range(2), average=average):
        loss = model(-(next(batches) + reference.weight.item() + first_output).float())
        loss.backward()
        assert (done, restarts) not in [(3, 0), (5, 1)]
        optimizer.step()
        average.value += model.weight.item()
        done += 1
    shardkeep.save(model, f"{out}/{epoch}")
    loss.item()
    if epoch + 1 == epochs:
        break
saved = [load_file(f"{out}/{name}/model.safetensors")["weight"].item() for name in ["first", *range(4)]]
print("saved", saved, "after", done, "with the sum", average.value.item(), flush=True)
print("lengths", len(resumable("abc")), hasattr(resumable(iter("abc")), "__len__"), flush=True)
try:
    for _ in zip(resumable("ab"), resumable("cd")):
        print("zipped")
except shardkeep.Error as error:
    print(error, flush=True)
"""


def test_a_script_with_no_functions_gets_its_state_back_and_keeps_its_new_settings(tmp_path):
    result = run(tmp_path, "replicas=1", script=["-c", TOP_LEVEL]).says("restart 2, from step 5")
    result.says("saved [0.0, 3.0, 10.0, 21.0, 36.0] after 8 with the sum 120.0")
    result.says("changed lr from 1 to 2, but the job goes on with its own", "as in resumable(zip(a, b))")
    result.says("lengths 3 False")
    assert "zipped" not in result.output

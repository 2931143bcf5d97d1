"""A restart that cannot be exact fails the job by name, with the change that would make it so."""

import pytest
from recovery_harness import run, steps_in

PREAMBLE = """
import itertools, os, random, sys, torch, shardkeep
from shardkeep import resumable
is_first = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
model, other = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
optimizer, second = (torch.optim.SGD(each.parameters(), lr=1) for each in (model, other))
shardkeep.shard(model, optimizer)
shardkeep.shard(other, second)
def crash(is_now):
    if is_now and is_first:
        os._exit(1)
def train(x=1):
    crash(shardkeep.step() == 3)
    model(torch.tensor([float(x)])).backward()
    optimizer.step()
"""

# Each script, what the failure says, and what the log has said before the crash.
STOPS = {
    "a generator": (
        "batches = (x for x in range(9))\nfor _ in resumable(range(5)): train(next(batches))",
        "nothing shows how far batches had been read",
        "cannot put back batches, an iterator, and fails if the script needs it; wrap it",
    ),
    "a slice around the pass": (
        "for _ in itertools.islice(resumable(range(9)), 5): train()",
        "as in resumable(islice(loader, 100))",
        "a restart within this pass fails, because the islice",
    ),
    "other data": (
        "for x in resumable(x * is_first for x in range(5)): train(x)",
        "item 2 of the data of this pass is not what it was",
        "",
    ),
    "an earlier epoch's weights": (
        "for _ in range(2):\n for _ in resumable(range(2)): train()\n"
        " torch.save(model.state_dict(), os.devnull)",
        "takes the state_dict() of an earlier step",
        "",
    ),
    "an end before the place": (
        "for _ in range(2):\n for _ in resumable(range(2)): train()\n"
        " if shardkeep.step() and not is_first: break",
        "the script has ended before its loop was back there",
        "",
    ),
    "results in a comprehension": (
        "def fit():\n for _ in resumable(range(1)): train()\nscores = [fit() for _ in range(5)]",
        "a comprehension has collected results from passes that a restart skips",
        "",
    ),
    "a start that has moved": (
        "for epoch in range(0 if is_first else 1, 4):\n for _ in resumable(range(2)): train()",
        "the pass that had begun with epoch = 1 now begins with 2; if the script resumes from a checkpoint",
        "",
    ),
    "a step that is only logged": (
        "for index in range(5):\n step = shardkeep.step()\n train()",
        "would train on data from before it",
        "",
    ),
    "a gradient from before another step": (
        "for at in resumable(range(5)):\n other(model(torch.ones(1))).backward()\n optimizer.step()\n"
        " model(torch.ones(1))\n crash(at == 2)\n second.step()",
        "was computed before another optimizer's step",
        "",
    ),
}


@pytest.mark.parametrize("name", STOPS)
def test_the_job_fails_by_name_after_a_checkpoint(tmp_path, name):
    script, failure, warning = STOPS[name]
    result = run(
        tmp_path, "replicas=1", f"checkpoint.uri={tmp_path}", script=["-c", PREAMBLE + script], code=1
    )
    result.says("the job failed: CannotResume: the job cannot go on exactly from step 3", failure)
    assert warning in result.output.partition("restart 1")[0]
    assert "restart 2" not in result.output
    assert steps_in(tmp_path) == [3]


def test_another_job_with_fewer_steps_does_not_pass_off_the_checkpoints_model(tmp_path):
    script = ["-c", PREAMBLE + "is_first = False\nfor _ in resumable(range(int(sys.argv[1]))): train()"]
    run(tmp_path, "replicas=1", f"checkpoint.uri={tmp_path}", script=[*script, "6"])
    result = run(tmp_path, "replicas=1", f"checkpoint.uri={tmp_path}", script=[*script, "4"], code=1)
    result.says("CannotResume", "ends after 4 items, but the job has had 6", "a checkpoint.uri of its own")


def test_a_while_loop_that_starts_later_is_set_back(tmp_path):
    script = (
        "epoch, total = 0 if is_first else 1, 0\nwhile epoch < 4:\n x = epoch / 1\n"
        " for _ in resumable(range(2)):\n  train(x)\n  total += x\n epoch += 1\nprint('total', total)"
    )
    run(tmp_path, "replicas=1", script=["-c", PREAMBLE + script]).says("restart 1", "total 12.0", "at step 8")

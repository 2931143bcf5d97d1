"""Ranks that cannot agree end the job, with the first difference. Each case takes a launch of its own."""

import sys

import pytest
from jobs import ALONE, TWO, Job, groups

SCRIPT = """
import torch, torch.distributed as dist, shardkeep
{first}
rank = shardkeep.rank()
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, {outputs}))
optimizer = torch.optim.AdamW(model.parameters(), lr={lr})
shardkeep.shard(model, optimizer)
{before}
for _ in range({steps}):
    model(torch.ones(4)).sum().backward()
    {within}
    optimizer.step()
{after}
"""


def run(job=TWO, variables=None, **changes):
    parts = {"outputs": 4, "lr": 0.1, "steps": 3, "first": "", "before": "", "within": "", "after": ""}
    return job.run([sys.executable, "-c", SCRIPT.format(**parts | changes)], **(variables or {}))


CASES = {
    "models": (
        {"outputs": "4 + rank"},
        ["ModelMismatch", "1.weight (shape [4, 4]", "1.weight (shape [5, 4]"],
    ),
    "steps": (
        {"steps": "3 + rank"},
        ["UnevenSteps", "after 3 steps", "rank 0 has finished", "optimizer.step()"],
    ),
    "steps-before-a-barrier": (
        {"steps": "3 + rank", "before": "dist.init_process_group('gloo')", "after": "dist.barrier()"},
        ["UnevenSteps", "after 3 steps", "rank 0 is in torch.distributed.barrier()"],
    ),
    "steps-before-other-waits": (
        {
            "steps": "3 + rank",
            "first": "import shardkeep._runtime.watchdog as d; d._FIRST_NOTICE_SECONDS = 1",
            "before": "dist.init_process_group('gloo')",
            "after": "import time; time.sleep(2); dist.all_reduce(torch.ones(1), async_op=True).wait()",
        },
        ["rank 1 has waited 1 s in optimizer.step()", "UnevenSteps", "torch.distributed.Work.wait()"],
    ),
    "settings": ({"lr": "0.1 + rank"}, ["UnevenSteps", "lr: 0.1", "lr: 1.1"]),
    "clipping": (
        {"within": "rank and shardkeep.clip_grad_norm_(model.parameters(), 1)"},
        ["UnevenSteps", "rank 1 is in shardkeep.clip_grad_norm_()"],
    ),
    "unsharded-part": (
        {
            "before": "head = torch.nn.Linear(4, 2); other = torch.optim.SGD(head.parameters())",
            "within": "head(torch.ones(4) * rank).sum().backward(); other.step()",
        },
        [
            "UnevenSteps",
            "after 0 steps",
            "SGD of 2 parameters whose first has the shape [2, 4]",
            "not sharded",
        ],
    ),
    "discarding": ({"within": "rank and model.zero_grad()"}, ["UnevenSteps", "rank 1 discarded", "0.weight"]),
}


@pytest.mark.parametrize("case", CASES)
def test_ranks_differ_in(case):
    changes, phrases = CASES[case]
    result = run(**changes)
    assert result.returncode == 1
    assert all(phrase in result.stdout for phrase in phrases), result.stdout


def test_groups_that_do_not_multiply_to_the_world_size_are_refused():
    result = run(Job("odd", 3, (groups(replicate=2, shard=2),)))
    assert result.returncode != 0
    assert all(phrase in result.stdout for phrase in ("processGroups", "[2, 2]", "3 * 1 = 3")), result.stdout


def test_torchrun_is_refused():
    result = run(ALONE, {"WORLD_SIZE": "2"})
    assert result.returncode != 0
    assert "not with torchrun" in result.stdout

"""A job that has stopped learning fails, and says which gradient is not finite."""

import sys

from jobs import ALONE, FP16

SCRIPT = """
import torch, shardkeep
model = torch.nn.ParameterDict({{name: torch.zeros(64) for name in "abcd"}})
optimizer = torch.optim.SGD(model.parameters(), lr=0)
shardkeep.shard(model, optimizer)
for step in range({steps}):
    loss = model["a"].float().sum() / 64 + model["d"].float().sum() / 64
    if {is_bad}:
        # The loss is finite. The first rank keeps a and b, and the last c and d.
        loss = loss + sum(model[name].float().square().sum().sqrt() for name in "dc")
    shardkeep.backward(loss)
    shardkeep.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
"""


def run(job, steps, is_bad):
    return job.run([sys.executable, "-c", SCRIPT.format(steps=steps, is_bad=is_bad)])


def test_a_long_run_fails_the_job_but_neither_a_shorter_one_nor_the_search_for_a_loss_scale():
    # The scale takes 16 steps to fall to 1. Then 49 are skipped, and one is good.
    result = run(FP16, 200, "step != 16 + 49")
    assert result.returncode == 1
    phrases = ("NotFinite", "the last 50 steps, up to step 116,", "the gradient of c is the first")
    assert all(phrase in result.stdout for phrase in phrases), result.stdout


def test_a_short_job_fails_if_every_step_was_skipped():
    result = run(ALONE, 3, "True")
    assert result.returncode == 1
    phrases = ("NotFinite", "every one of the job's 3 steps was skipped", "the gradient of c is the first")
    assert all(phrase in result.stdout for phrase in phrases), result.stdout

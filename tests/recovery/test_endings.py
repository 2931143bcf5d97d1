"""What a job that cannot go on leaves behind, and says."""

from recovery_harness import run, steps_in

SCRIPT = """
import os, signal, torch, shardkeep
from shardkeep._session import session
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters())
shardkeep.shard(model, optimizer)
{before}
for step in shardkeep.resumable(range(3)):
    {within}
    model(torch.ones(1)).backward()
    optimizer.step()
"""


def script(before="", within=""):
    return ["-c", SCRIPT.format(before=before, within=within)]


def test_a_trainer_can_fail_the_job_by_name_with_no_restart_and_a_last_checkpoint(tmp_path):
    fail = "if (step, shardkeep.rank()) == (2, 1): model(torch.ones(1)), session.client.fail('Odd', 'why')"
    result = run(tmp_path, f"checkpoint.uri={tmp_path}", script=script(within=fail), code=1)
    assert "restart" not in result.says("the job failed: Odd: why").output
    assert steps_in(tmp_path) == [2]


def test_a_store_that_fails_is_reported_and_training_goes_on_but_the_job_is_not_complete(tmp_path):
    block = f"shardkeep.rank() or (os.rmdir('{tmp_path}/saved'), open('{tmp_path}/saved', 'w'))"
    store = f"checkpoint={{uri: {tmp_path}/saved, everySteps: 1, retrySeconds: 0}}"
    run(tmp_path, store, script=script(before=block), code=1).says(
        "a checkpoint has failed: cannot write to",
        "CheckpointFailed: every rank finished, but the checkpoint of step 3 could not be written",
    )


LOSE_A_SIDECAR = """
import psutil
def lose_a_sidecar(step):
    print(f"rank {shardkeep.rank()} takes step {step} from {shardkeep.step()}")
    if (step, shardkeep.rank(), os.environ["TORCHELASTIC_RESTART_COUNT"]) == (2, 1, "0"):
        model(torch.ones(1))
        words = {"sidecar", os.environ["SHARDKEEP_SOCKET"]}
        [own] = [p for p in psutil.process_iter(["cmdline"]) if words <= set(p.info["cmdline"] or ())]
        own.kill()
        signal.pause()
"""


def test_a_job_that_loses_its_state_before_its_first_checkpoint_starts_over(tmp_path):
    losing = script(LOSE_A_SIDECAR, "lose_a_sidecar(step)")
    result = run(tmp_path, f"checkpoint.uri={tmp_path}", script=losing)
    result.says("at step 2 is gone, and there is no checkpoint yet, so the job starts over")
    assert result.output.count("rank 0 takes step 0 from 0") == 2
    assert steps_in(tmp_path) == [3]


EVICT_WITH_NO_STORE = """
import psutil
def evict(step, store=os.environ["OUT"] + "/saved"):
    restarts = os.environ["TORCHELASTIC_RESTART_COUNT"]
    if (step, shardkeep.rank(), restarts) == (2, 1, "0"):
        model(torch.ones(1))
        os.rmdir(store), open(store, "w").close()
        words = {"launch", os.environ["SHARDKEEP_SOCKET"]}
        [own] = [p for p in psutil.process_iter(["cmdline"]) if words <= set(p.info["cmdline"] or ())]
        own.terminate()
        signal.pause()
    elif (step, shardkeep.rank(), restarts) == (2, 1, "1"):
        os.remove(store)
"""


def test_a_pod_that_is_evicted_while_the_store_fails_hands_its_state_to_the_others(tmp_path):
    evicting = script(EVICT_WITH_NO_STORE, "evict(step)")
    result = run(tmp_path, f"checkpoint.uri={tmp_path}/saved", script=evicting)
    result.says("a checkpoint has failed", "hands its state of step 2", "restart 1, from step 2")
    assert steps_in(tmp_path / "saved") == [3]


def test_the_step_timeout_covers_the_time_before_the_first_forward_pass(tmp_path):
    timeout = "recovery={stepTimeoutSeconds: 1, maxRestarts: 0}"
    hang = "while True: signal.pause()"
    run(tmp_path, timeout, script=script(before=hang), code=1).says("StepTimeout: no step was taken in 1 s")

"""Whatever dies, and wherever, the job ends with the bits of a run in which nothing did."""

from recovery_harness import run, steps_in


def test_trainers_that_die_anywhere_lose_nothing(tmp_path, undisturbed):
    faults = [
        [1, "forward", 0, "kill"],
        [2, "backward", 1, "kill"],
        [3, "step", 0, "kill"],
        # One that raised here could take so long to exit that the step commits without it.
        [5, "step", 1, "kill"],
        [6, "epoch", 0, "raise"],
        [7, "backward", 1, "hang"],
        [9, "epoch", 1, "kill"],
        [15, "epoch", 0, "kill"],
    ]
    result = run(tmp_path, "recovery.maxRestarts=1", "recovery.stepTimeoutSeconds=6", faults=faults)
    result.equals(undisturbed).says(
        "restart 3, from step 3", "restart 8, from step 15", "rank 1 was forked: True"
    )
    result.says("no step was taken in 6 s", "in fault", "the job keeps the newer ones")


SIDECAR_DEATHS = [[2, "backward", 0, "kill the pod"], [7, "step", 1, "kill the sidecar"]]


def test_a_lost_sidecars_state_comes_from_a_peer_copy(tmp_path, undisturbed):
    on_disk = "offload={device: nvme, parameters: true}"
    result = run(tmp_path, "recovery.peerCopies=1", on_disk, faults=SIDECAR_DEATHS)
    result.equals(undisturbed).says("restart 1, from step 2", "restart 2, from step 7")


def test_or_from_a_twin(tmp_path):
    twins = "processGroups=[{name: twins, role: replicate}]"
    (tmp_path / "calm").mkdir()
    result = run(tmp_path, twins, faults=SIDECAR_DEATHS[1:]).says("restart 1, from step 7")
    result.equals(run(tmp_path / "calm", twins))


def test_with_no_copy_it_comes_from_a_checkpoint_which_an_evicted_pod_writes_first(tmp_path, undisturbed):
    faults = [[5, "forward", 0, "evict"], [7, "forward", 1, "kill the sidecar"]]
    result = run(tmp_path, f"checkpoint.uri={tmp_path}", faults=faults)
    result.equals(undisturbed).says("restart 1, from step 5", "restart 2, from step 5")


def test_with_neither_an_evicted_pod_hands_its_state_to_the_others(tmp_path, undisturbed):
    result = run(
        tmp_path, "recovery.maxRestarts=0", faults=[[3, "forward", 1, "evict"], [8, "backward", 0, "evict"]]
    )
    result.equals(undisturbed).says(
        "restart 1, from step 3", "hands its state of step 8", "restart 2, from step 8"
    )


def test_with_neither_the_job_fails_and_never_starts_over(tmp_path):
    result = run(tmp_path, "replicas=1", faults=[[4, "forward", 0, "kill the sidecar"]], code=1)
    result.says("StateLost", "set recovery.peerCopies or checkpoint")


def test_an_iteration_whose_step_was_needed_before_its_end_is_run_again(tmp_path, undisturbed):
    run(tmp_path, faults=[[3, "evaluation", 1, "kill"]]).says("restart 1, from step 4").equals(undisturbed)


def test_a_failure_that_repeats_uses_up_the_budget_and_leaves_a_checkpoint(tmp_path):
    faults = [[4, "forward", 1, "raise"]] * 3
    result = run(tmp_path, "recovery.maxRestarts=2", f"checkpoint.uri={tmp_path}", faults=faults, code=1)
    result.says("TrainerFailed: rank 1", "a bad batch\nThat is 3 failures at step 4")
    assert steps_in(tmp_path) == [4]


PLAIN = """
import os, torch, shardkeep
restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
model = torch.nn.Linear(1, 1, bias=False)
torch.nn.init.zeros_(model.weight)
optimizer = torch.optim.SGD(model.parameters(), lr=1)
shardkeep.shard(model, optimizer)
for step in range(shardkeep.step(), 5):
    assert (step, restarts) != (2, 0)
    model(-torch.ones(1) * 10**step).backward()
    optimizer.step()
print("weight", model.weight.item())
"""


def test_a_loop_without_resumable_can_start_from_step(tmp_path):
    run(tmp_path, "replicas=1", script=["-c", PLAIN]).says("restart 1, from step 2", "weight 11111.0")


MORE_COPIES = """
import json, os, pathlib, signal, torch, shardkeep
model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(64)))
optimizer = torch.optim.AdamW(model.parameters())
shardkeep.shard(model, optimizer)
for step in shardkeep.resumable(range(3)):
    model(torch.ones(512)).sum().backward()
    if (step, os.environ["TORCHELASTIC_RESTART_COUNT"], shardkeep.rank()) == (2, "0", 0):
        path = pathlib.Path(os.environ["SHARDKEEP_SOCKET"]).with_name("roster")
        roster = json.loads(path.read_text())
        roster["policy"]["peerCopies"] = 1
        path.with_suffix(".new").write_text(json.dumps(roster))
        path.with_suffix(".new").rename(path)
        signal.pause()
    optimizer.step()
"""


def test_copies_that_are_asked_for_later_and_do_not_fit_are_left_out(tmp_path):
    room = ["chunks.size=4Mi", "runtime.resources.limits.memory=260Mi"]
    result = run(tmp_path, *room, script=["-c", MORE_COPIES])
    result.says("recovery.peerCopies is held at 0", "(it has 260Mi)", "complete at step 3")

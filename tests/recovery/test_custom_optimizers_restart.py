"""A step that the trainers compute is a transaction too."""

from pathlib import Path

from recovery_harness import run, steps_in

SCRIPT = [Path(__file__).with_name("custom_optimizers.py")]


def test_every_optimizer_survives_kills_a_lost_sidecar_and_another_world_size(tmp_path):
    store = f"checkpoint.uri={tmp_path}"
    faults = [
        [1, "step", 1, "kill"],
        [2, "step", 2, "kill the sidecar"],
        # This step has committed before the end of its iteration.
        [3, "end", 0, "kill"],
        [5, "step", 0, "stop the job"],
    ]
    settings = ("replicas=3", "recovery.peerCopies=1", "offload.device=nvme", store)
    stopped = run(tmp_path, *settings, script=SCRIPT, faults=faults, code=143)
    stopped.says("restart 1, from step 1", "restart 2, from step 2", "restart 3, from step 4")
    assert steps_in(tmp_path) == [5]
    run(tmp_path, store, script=SCRIPT).says("all equal at step 7")

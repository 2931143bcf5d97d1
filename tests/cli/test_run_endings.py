"""A run exits 0 only if its trainers did their work, whatever its command is wrapped in."""

import json
import os
import subprocess
import sys

import pytest
from cli_harness import TIMEOUT_S, python, wait_until

ONCE = "--set=recovery.maxRestarts=0"
FATAL = "--set=podFailurePolicy.rules=[{action: FailJob, onExitCodes: {operator: In, values: [3]}}]"


def shell(sandbox, ending, line="python train.py 2>&1 | tee log"):
    (sandbox.folder / "train.py").write_text(f"import os, sys, shardkeep\nshardkeep.log(loss=1)\n{ending}")
    return ["--", "sh", "-c", line]


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ("os.kill(os.getpid(), 9)", "TrainerFailed: rank 0 was killed"),
        ("raise ValueError('no data')", "TrainerFailed: rank 0 exited with code 1 behind a shell or pipe"),
        ("sys.exit(3)", "PodFailurePolicy: rank 0 exited with code 3"),
    ],
)
def test_a_pipe_hides_no_crash(sandbox, ending, message):
    assert message in sandbox.start("run", ONCE, FATAL, *shell(sandbox, ending)).exits(1).stderr


def test_a_crash_behind_a_pipe_is_restarted_and_a_clean_exit_is_none(sandbox):
    ending = "os.environ['TORCHELASTIC_RESTART_COUNT'] == '0' and os._exit(9)\nos.fork() or sys.exit(1)"
    log = sandbox.start("run", *shell(sandbox, ending)).exits(0).stderr
    assert "restart 1" in log
    assert "restart 2" not in log


def test_nor_does_a_shell_that_goes_on_hide_one(sandbox):
    command = sandbox.start("run", ONCE, *shell(sandbox, "os._exit(9)", "python train.py; tail -f /dev/null"))
    assert "TrainerFailed: rank 0 was killed" in command.exits(1).stderr


def test_with_no_wrapper_the_exit_code_is_believed(sandbox):
    sandbox.start("run", ONCE, *python("import os, shardkeep; shardkeep.log(loss=1); os._exit(0)")).exits(0)


@pytest.mark.parametrize("setting", ["precision=bf16", "offload.device=nvme", "checkpoint.uri=saved"])
def test_a_setting_that_no_shard_call_has_used_fails_the_job(sandbox, setting):
    log = sandbox.start("run", "--set=replicas=2", f"--set={setting}", "--", "true").exits(1).stderr
    assert f"NeverSharded: the job sets {setting.split('=')[0].split('.')[0]}," in log
    assert "restart" not in log


def test_a_store_that_cannot_be_written_fails_the_job_before_any_trainer_starts(sandbox):
    (sandbox.folder / "taken").touch()
    command = sandbox.start("run", "--set=replicas=2", "--set=checkpoint.uri=taken", "--", "echo", "started")
    assert "CheckpointFailed: cannot " in command.exits(1).stderr
    assert command.stdout == ""


def test_a_job_completes_only_once_its_store_is_mended(sandbox):
    trainer = python("""
        import os, torch, shardkeep
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters())
        shardkeep.shard(model, optimizer)
        model(torch.ones(1)).backward()
        optimizer.step()
        os.rmdir("saved")
        open("saved", "w").close()
    """)
    command = sandbox.start("run", "--set=checkpoint.uri=saved", "--set=recovery.standby=false", *trainer)
    shown = "is waiting: the job has finished, but its checkpoint of step 1 cannot be written"
    wait_until(lambda: shown in command.stderr or command.process.poll() is not None, "the status shows it")
    (sandbox.folder / "saved").unlink()
    assert shown in command.exits(0).stderr
    assert len(list(sandbox.folder.glob("saved/step-00000001-*/manifest.json"))) == 1


REPORT = """
import json, os, sys
restarts = os.environ["TORCHELASTIC_RESTART_COUNT"]
with open(f"{restarts}-{os.environ['RANK']}.json", "w") as file:
    json.dump({**os.environ, "arguments": sys.argv[1:], "prefix": sys.prefix}, file)
sys.exit((restarts, os.environ["RANK"]) == ("0", "0"))
"""


@pytest.mark.parametrize("tool", ["torchrun --standalone --nnodes=2", "accelerate launch --num_processes 2"])
def test_another_launcher_as_the_command_runs_the_script_with_the_jobs_ranks(sandbox, tool):
    (sandbox.folder / "train.py").write_text(REPORT)
    sandbox.start("run", "--set=replicas=2", "--", *tool.split(), "train.py", "--nnodes", "9").exits(0)
    seen = [json.loads((sandbox.folder / f"{name}.json").read_text()) for name in ("0-0", "1-0", "1-1")]
    assert len({env["TORCHELASTIC_RUN_ID"] for env in seen}) == 1
    for env in seen:
        assert (env["WORLD_SIZE"], env["TORCHELASTIC_MAX_RESTARTS"]) == ("2", "3")
        assert (env["arguments"], env["prefix"]) == (["--nnodes", "9"], sys.prefix)
        assert ("ACCELERATE_USE_CPU" in env) == tool.startswith("accelerate")


def test_its_flags_must_not_contradict_the_job(sandbox):
    command = sandbox.start("run", "--", "torchrun", "--nproc_per_node=8", "train.py").exits(2)
    assert "--nproc_per_node 8 contradicts the job's ranksPerPod: 1" in command.stderr


def test_ranks_that_a_torchrun_within_a_shell_has_renumbered_are_refused(sandbox):
    as_torchrun = "TORCHELASTIC_ERROR_FILE=error.json RANK=0 WORLD_SIZE=1 python train.py"
    command = sandbox.start("run", ONCE, "--set=replicas=2", *shell(sandbox, "shardkeep.rank()", as_torchrun))
    assert "has made it rank 0 of 1" in command.exits(1).stderr


@pytest.mark.parametrize(
    ("variables", "is_refused"),
    [
        ({"SLURM_NTASKS": "4", "SLURM_PROCID": "1"}, True),
        ({"OMPI_COMM_WORLD_SIZE": "4"}, True),
        ({"SLURM_NTASKS": "4", "SLURM_STEP_NUM_TASKS": "1"}, False),
        ({"SLURM_NTASKS": "4", "WORLD_SIZE": "1"}, False),
    ],
)
def test_one_of_several_tasks_does_not_train_alone(variables, is_refused):
    argv = python("import shardkeep; shardkeep.rank()")[1:]
    done = subprocess.run(argv, env=os.environ | variables, capture_output=True, text=True, timeout=TIMEOUT_S)
    assert (done.returncode, "would train alone" in done.stderr) == (is_refused, is_refused), done.stderr

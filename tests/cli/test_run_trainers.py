"""What trainers are given, what happens to their output, and how their exits end the job."""

import json
import os
import sys

import pytest
from cli_harness import PARKED, python, wait_until

VARIABLES = python("""
    import json, os
    prefixes = ("RANK", "WORLD_", "LOCAL_", "GROUP_", "MASTER_", "OMP_", "GLIBC_")
    print(json.dumps({name: value for name, value in os.environ.items() if name.startswith(prefixes)}))
""")


def test_trainers_get_torchruns_variables(sandbox):
    command = sandbox.start("run", "--set", "replicas=2", "--set", "ranksPerPod=2", *VARIABLES).exits(0)
    ranks = [json.loads(line.partition("] ")[2]) for line in sorted(command.stdout.splitlines())]
    assert [env["RANK"] + env["GROUP_RANK"] + env["LOCAL_RANK"] for env in ranks] == [
        "000",
        "101",
        "210",
        "311",
    ]
    for env in ranks:
        assert (env["WORLD_SIZE"], env["LOCAL_WORLD_SIZE"]) == ("4", "2")
        assert (env["MASTER_ADDR"], env["MASTER_PORT"]) == ("127.0.0.1", ranks[0]["MASTER_PORT"])
        assert 1 <= int(env["OMP_NUM_THREADS"]) <= max(1, len(os.sched_getaffinity(0)) // 4)
        assert env["GLIBC_TUNABLES"] == "glibc.malloc.tcache_count=0"
    assert command.stderr == "shardkeep: the job is complete at step 0\n"
    sandbox.assert_clean()


def test_the_users_own_tuning_is_kept(sandbox):
    own = {"OMP_NUM_THREADS": "7", "GLIBC_TUNABLES": "glibc.malloc.arena_max=2"}
    command = sandbox.start("run", *VARIABLES, env=own).exits(0)
    assert json.loads(command.stdout).items() >= own.items()


def test_python_is_that_of_shardkeeps_environment_without_activating_it(sandbox):
    command = sandbox.start(
        "run", "--", "python", "-c", "import sys; print(sys.prefix)", env={"PATH": "/bin"}
    )
    assert command.exits(0).stdout.strip() == sys.prefix


def test_torch_distributed_works(sandbox):
    trainer = python("""
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        total = torch.tensor(dist.get_rank() + 1)
        dist.all_reduce(total)
        print(total.item())
        dist.destroy_process_group()
    """)
    lines = sandbox.start("run", "--set", "replicas=2", *trainer).exits(0).stdout.splitlines()
    assert {"[rank 0] 3", "[rank 1] 3"} <= set(lines)


def test_two_runs_share_a_machine(sandbox):
    first = sandbox.start("run", "--set", "replicas=2", *python(PARKED + "print(os.environ['MASTER_PORT'])"))
    sandbox.wait_for_ranks(2)
    second = sandbox.start("run", "--set", "replicas=2", "--", "printenv", "MASTER_PORT").exits(0)
    sandbox.release()
    assert first.exits(0).stdout.split()[-1] != second.stdout.split()[-1]


def test_a_long_tmpdir_does_not_break_the_socket(sandbox):
    long = sandbox.tmp / ("x" * 150)
    long.mkdir()
    command = sandbox.start("run", "--", "printenv", "SHARDKEEP_SOCKET", env={"TMPDIR": str(long)}).exits(0)
    assert not os.path.exists(os.path.dirname(command.stdout))


def test_output_passes_through_byte_for_byte(sandbox):
    output = r"b'\r 1%\r99%\n\xff\xfe\0' + b'x' * 5_000_000 + b'\nno newline'"
    command = sandbox.start("run", *python(f"import sys; sys.stdout.buffer.write({output})")).exits(0)
    assert command.raw_stdout == eval(output)


def test_a_progress_bar_shows_before_its_line_ends(sandbox):
    command = sandbox.start("run", *python("print('50%', end='')" + PARKED))
    wait_until(lambda: command.stdout == "50%", "the unfinished line is shown")
    sandbox.release()
    command.exits(0)


def test_a_failing_trainer_fails_the_job_once_with_its_rank_and_last_output(sandbox):
    trainer = "import os\nif os.environ['RANK'] == '1': raise ValueError('no ' + 'data')" + PARKED
    command = sandbox.start("run", "--set", "replicas=3", *python(trainer)).exits(1)
    [_, report] = command.stderr.split("TrainerFailed: ")
    assert report.startswith("rank 1 exited with code 1")
    assert report.endswith(
        "ValueError: no data\nThat is 4 failures at step 0, and recovery.maxRestarts is 3.\n"
    )
    sandbox.assert_clean()


@pytest.mark.parametrize(
    ("trainer", "message"),
    [
        (["sh", "-c", "kill -9 $$"], "rank 0 was killed by SIGKILL"),
        (["no-such-program"], 'rank 0: cannot start "no-such-program"'),
    ],
)
def test_a_trainer_that_is_killed_or_cannot_start_fails_the_job(sandbox, trainer, message):
    assert f"TrainerFailed: {message}" in sandbox.start("run", "--", *trainer).exits(1).stderr
    sandbox.assert_clean()


def test_a_rank_may_fail_after_another_has_finished(sandbox):
    trainer = "import os\nif os.environ['RANK'] == '0': exit(0)" + PARKED + "exit(3)"
    command = sandbox.start("run", "--set", "replicas=2", *python(trainer))
    sandbox.wait_for_ranks(1)
    wait_until(lambda: not command.child("launch", 0).children(), "rank 0 has finished")
    sandbox.release()
    assert "rank 1 exited with code 3" in command.exits(1).stderr

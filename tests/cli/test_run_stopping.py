"""However a run ends, nothing is left behind."""

import os
import signal
import subprocess

import pytest
from cli_harness import PARKED, python, wait_until

# Starts a daemon that leaves its parent, process group and session, and keeps the trainer's pipes open.
WITH_DAEMON = "import subprocess; subprocess.run('sleep 1000 &', shell=True, start_new_session=True)" + PARKED
STUBBORN = "import signal; signal.signal(signal.SIGTERM, lambda *_: print('not now'))" + PARKED


def start(sandbox, trainer=WITH_DAEMON, **options):
    command = sandbox.start("run", "--set", "replicas=2", *python(trainer), **options)
    sandbox.wait_for_ranks(2)
    assert list(sandbox.tmp.iterdir())
    return command


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=lambda n: n.name)
def test_a_signal_leaves_no_process_and_no_file(sandbox, number):
    command = start(sandbox, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL))
    # A terminal signals the whole foreground group.
    os.killpg(command.process.pid, number)
    assert (
        command.exits(128 + number).stderr == f"shardkeep: the job was stopped: Interrupted: {number.name}\n"
    )
    sandbox.assert_clean()


def test_a_job_under_nohup_outlives_its_terminal(sandbox):
    command = start(sandbox, PARKED, under=("nohup",))
    os.killpg(command.process.pid, signal.SIGHUP)
    sandbox.release()
    command.exits(0)


@pytest.mark.parametrize("twice", [False, True])
def test_a_trainer_that_ignores_sigterm_is_killed(sandbox, twice):
    command = start(sandbox, STUBBORN)
    command.process.send_signal(signal.SIGINT)
    wait_until(lambda: "not now" in command.stdout, "a trainer has had SIGTERM")
    if twice:
        command.process.send_signal(signal.SIGINT)
    command.exits(130)
    sandbox.assert_clean()


def test_a_closed_stdout_stops_the_job(sandbox):
    command = start(sandbox, stdout=subprocess.PIPE)
    command.process.stdout.close()
    command.exits(128 + signal.SIGPIPE)
    sandbox.assert_clean()


def test_kill_9_leaves_no_process(sandbox):
    start(sandbox).process.kill()
    wait_until(lambda: not sandbox.processes(), "every process is gone")


def test_a_complete_job_leaves_no_daemon(sandbox):
    command = start(sandbox)
    sandbox.release()
    command.exits(0)
    sandbox.assert_clean()


def test_the_shells_own_children_are_spared(sandbox):
    under = ("bash", "-c", 'exec "$@" 2> >(cat > log)', "bash")
    sandbox.start("run", "--", "true", under=under).exits(0)
    wait_until(lambda: not sandbox.processes(), "cat has ended")
    assert "complete" in (sandbox.folder / "log").read_text()


@pytest.mark.parametrize("victim", ["sidecar", "launch"])
def test_a_killed_sidecar_or_launcher_is_replaced_and_its_trainers_are_ended(sandbox, victim):
    command = start(sandbox)
    for mark in sandbox.folder.glob("up*"):
        mark.unlink()
    command.child(victim, 1).kill()
    sandbox.wait_for_ranks(2)
    sandbox.release()
    assert "restart 1, from step 0" in command.exits(0).stderr
    sandbox.assert_clean()


@pytest.mark.parametrize(("victim", "reason"), [("sidecar", "RuntimeFailed"), ("launch", "TrainerFailed")])
def test_past_the_budget_they_fail_the_job(sandbox, victim, reason):
    command = sandbox.start("run", "--set=replicas=2", "--set=recovery.maxRestarts=0", *python(WITH_DAEMON))
    sandbox.wait_for_ranks(2)
    command.child(victim, 1).kill()
    assert command.exits(1).stderr.count(f"the job failed: {reason}") == 1
    sandbox.assert_clean()

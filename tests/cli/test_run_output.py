"""How the output of several ranks is shown, and how `breakpoint()` gets the terminal."""

import re
import subprocess

import warm
from cli_harness import PARKED, TIMEOUT_S, Terminal, python, wait_until

TWO = "--set=replicas=2"
FOUR = (TWO, "--set=ranksPerPod=2")


def test_lines_carry_their_rank_stay_whole_and_keep_their_stream(sandbox):
    trainer = python(r"""
        import os
        for n in range(300):
            os.write(1, b"%d " % n), os.write(1, os.environ["RANK"].encode() * 500 + b"\n")
        os.write(2, b"\r 1%\r99%\n\0no newline")
    """)
    command = sandbox.start("run", *FOUR, *trainer).exits(0)
    for rank in "0123":
        own = [line for line in command.stdout.splitlines() if line.startswith(f"[rank {rank}] ")]
        assert own == [f"[rank {rank}] {n} {rank * 500}" for n in range(300)]
    lines = [f"[rank {rank}] {text}" for rank in "0123" for text in ("\0no newline", "99%")]
    assert sorted(command.stderr.splitlines()[:-1]) == lines


def test_one_rank_can_be_shown_alone(sandbox):
    assert sandbox.start("run", *FOUR, "--rank=2", "--", "printenv", "RANK").exits(0).stdout == "2\n"
    assert "ranks 0 to 3" in sandbox.start("run", *FOUR, "--rank=4", "--", "true").exits(2).stderr


def test_a_traceback_that_all_ranks_share_is_shown_once(sandbox):
    trainer = python("""
        import glob, os, pathlib, time, traceback
        def load():
            raise ValueError("no " + "data")
        try:
            load()
        except ValueError:
            traceback.print_exc()
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        pathlib.Path(f"{attempt}-{os.environ['RANK']}").touch()
        while len(glob.glob(f"{attempt}-*")) < 4:
            time.sleep(0.01)
        exit(1)
    """)
    log = sandbox.start("run", *FOUR, "--set=recovery.maxRestarts=1", *trainer).exits(1).stderr
    assert (log.count("Traceback"), log.count("in load"), log.count("the job failed")) == (1, 1, 1), log
    assert "ValueError: no data (its traceback is above)" in log
    assert "Its last output:\nValueError: no data\n" in log


def test_the_bars_of_two_ranks_do_not_scroll_a_terminal(sandbox):
    bars = "import time, tqdm\nbar = tqdm.tqdm(total=9, ncols=60, mininterval=0)\n"
    bars += "for _ in range(5): time.sleep(0.25), bar.update()"
    with Terminal(sandbox, "run", TWO, *python(bars + PARKED + "bar.update(4)")) as terminal:
        wait_until(lambda: sum("5/9" in line for line in terminal.lines) == 2, "both bars are shown")
        sandbox.release()
        lines = sorted(line[:13] for line in terminal.exits(0).lines)
    assert lines == ["[rank 0] 100%", "[rank 1] 100%", "shardkeep: th"]


def test_a_loss_is_shown_with_its_own_step(sandbox, warm_trainers):
    trainer = python("""
        import os, pathlib, time, torch, shardkeep
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters())
        shardkeep.shard(model, optimizer)
        for epoch in shardkeep.resumable(range(2)):
            for index in shardkeep.resumable(range(2)):
                step, loss = 2 * epoch + index + 1, model(torch.ones(1))
                shardkeep.log(before=step)
                loss.backward()
                optimizer.step()
                shardkeep.log(after=step)
                if step == 3:
                    shardkeep.stats(), pathlib.Path("up").touch()
                    while not os.path.exists("go"):
                        time.sleep(0.01)
        shardkeep.log(before=-1)
    """)
    command = sandbox.start("run", "--set=recovery.standby=false", *trainer, env=warm.variables)
    sandbox.wait_for_ranks(1)
    wait_until(lambda: "shardkeep: step 2, after=2, before=2\n" in command.stderr, "step 2 is shown")
    sandbox.release()
    assert command.exits(0).stderr.endswith("complete at step 4, after=4, before=-1\n")
    for step, *values in re.findall(r": step (\d), after=(\d), before=(\d)", command.stderr):
        assert values == [step, step]


def test_a_breakpoint_outlasts_the_step_timeout(sandbox, warm_trainers):
    trainer = python("""
        import torch, shardkeep
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters())
        shardkeep.shard(model, optimizer)
        for index in shardkeep.resumable(range(3)):
            model(torch.ones(1)).backward()
            if (index, shardkeep.rank()) == (1, 1):
                breakpoint()
            optimizer.step()
    """)
    limits = "--set=recovery={stepTimeoutSeconds: 25, maxRestarts: 0, standby: false}"
    with Terminal(sandbox, "run", TWO, limits, *trainer, env=warm.variables) as terminal:
        wait_until(lambda: terminal.output.endswith("[rank 1] (Pdb) "), "pdb asks")
        terminal.type("import time; time.sleep(28); print('index', index, *model.weight.shape)")
        wait_until(lambda: "[rank 1] index 1 1 1" in terminal.lines, "pdb answers")
        terminal.type("continue")
        lines = terminal.exits(0).lines
    assert lines[-1].endswith("shardkeep: the job is complete at step 3")
    assert not any("has waited" in line for line in lines)


def test_pdbs_own_function_and_its_interact_command_work(sandbox):
    trainer = python("import pdb, shardkeep\nvalue = 6\npdb.set_trace()\nprint('went on')")
    command = sandbox.start("run", *trainer, stdin=subprocess.PIPE)
    command.process.communicate(b"interact\nprint('got', value * 7)\nraise SystemExit\nc\n", TIMEOUT_S)
    assert "got 42" in command.exits(0).stderr
    assert "went on" in command.stdout


def test_ranks_take_turns_at_a_breakpoint_and_quitting_stops_the_job(sandbox):
    trainer = python("import os\nrank = int(os.environ['RANK'])\nbreakpoint()\nprint('went on')")
    for typed, code in [("p rank + 70\nc\n" * 2, 0), ("q\n", 130), ("", 130)]:
        command = sandbox.start("run", TWO, *trainer, stdin=subprocess.PIPE)
        command.process.communicate(typed.encode(), TIMEOUT_S)
        log = command.exits(code).stderr
        assert ("[rank 0] 70\n" in log, "[rank 1] 71\n" in log) == (code == 0, code == 0), log
        assert (command.stdout.count("went on"), "was quit" in log) == ((0, True) if code else (2, False))
        assert "restart" not in log
        sandbox.assert_clean()

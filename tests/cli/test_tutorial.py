"""The tutorial's commands, up to the cluster. tests/e2e/test_submit.py runs the rest."""

import re
import subprocess
import sys

import pytest
import tutorial
from cli_harness import TIMEOUT_S, Terminal, wait_until


def test_the_converted_script_is_killed_resumes_and_ends_as_the_plain_one(sandbox):
    [_, *plain], [_, *run], [kill, signal, _] = tutorial.LOCAL
    tutorial.save_files(sandbox.folder)
    alone = subprocess.check_output([sys.executable, *plain], cwd=sandbox.folder, timeout=TIMEOUT_S)
    with Terminal(sandbox, *run) as terminal:
        live = r"shardkeep: step \d+, loss=\S+, [\d.]+ (steps/s|s/step), \d+:\d\d:\d\d left"
        wait_until(lambda: re.search(live, terminal.output), "the progress is shown")
        victim = re.search(r"\[rank 1] process (\d+) starts at step 0", terminal.output)[1]
        subprocess.run(f"{kill} {signal} {victim}", shell=True, check=True)
        lines = terminal.exits(0).lines

    [step] = re.findall(
        r"^shardkeep: restart 1, from step ([1-9]\d*): rank 1 was killed", "\n".join(lines), re.M
    )
    assert sum(line.endswith(f"starts at step {step}") for line in lines) == 2
    assert tutorial.errors("\n".join(lines)) == pytest.approx(tutorial.errors(alone.decode()) * 2, abs=0.0011)
    assert lines[-1].startswith("shardkeep: the job is complete at step 200, loss=")
    assert not any("left" in line for line in lines)
    assert (sandbox.folder / "out/model.safetensors").exists()

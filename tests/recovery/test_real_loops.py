"""Ordinary training code, killed again and again, ends with the bits of a run in which nothing died."""

import pytest
import real_loops
from recovery_harness import differences, run_real_loops

KILLS = 3


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return [run_real_loops(tmp_path_factory.mktemp("loops"), kills) for kills in (0, KILLS)]


@pytest.mark.parametrize("name", real_loops.LOOPS)
def test_kills_change_no_bit(runs, name):
    calm, killed = runs
    assert len(list(killed.folder.glob(f"{name}.*.killed"))) == KILLS
    assert not differences(calm, killed, name)


def test_none_of_them_is_warned_of(runs):
    assert all("shardkeep: warning" not in run.output for run in runs)

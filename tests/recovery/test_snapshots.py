"""A loop's state is found in one run of a function, and put back into another, with no job."""

import collections
import io
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import shardkeep
from shardkeep._resume import frames, script, serialize, snapshot
from shardkeep._resume.lost import Lost
from shardkeep._resume.manual import has_started_over
from shardkeep._resume.nodes import Heap
from shardkeep._resume.restore import Restore
from shardkeep._session import session


@pytest.fixture
def restarted(monkeypatch):
    """Gives the variables that `make` returns, as a restart has them after each of `changes` has run."""
    monkeypatch.setattr(snapshot, "say", print)

    def begin(make):
        monkeypatch.setattr(session, "_parts", {})
        monkeypatch.setattr(session, "has_read_weights", False)
        scopes = [frames.Scope("loop", make(), None)]
        snapshot.take(scopes, snapshot.Moment())
        return scopes

    def run(make, *changes, remake=None):
        scopes = begin(make)
        for change in changes:
            change(scopes[0].variables)
            nodes = snapshot.take(scopes, snapshot.Moment(skipped_since=1, pass_began=1))
        root, _ = serialize.loads(serialize.dumps(serialize.encode(nodes), {}))
        scopes, tick = begin(remake or make), session[Heap].tick
        session[Heap].tick = tick + 100
        Restore(serialize.decode(root), is_resized=False).run(scopes)
        return scopes[0].variables

    return run


def test_only_what_the_loop_has_changed_is_put_back(restarted):
    def make(epochs=1):
        return {"epochs": epochs, "config": {"epochs": epochs, "seen": 0}, "done": 0}

    found = restarted(make, lambda v: (v.update(done=2), v["config"].update(seen=3)), remake=lambda: make(5))
    assert found == {"epochs": 5, "config": {"epochs": 5, "seen": 3}, "done": 2}


def test_an_object_stays_itself_and_a_view_leaves_its_data_alone(restarted):
    def make():
        data, shared = torch.arange(4.0), [np.zeros(2)]
        return {"data": data, "batch": data[:2], "one": shared, "other": shared}

    def change(variables):
        variables["batch"] = variables["data"][2:]
        variables["one"][0] += 1

    found = restarted(make, change)
    assert (found["data"].tolist(), found["batch"].tolist()) == ([0, 1, 2, 3], [2, 3])
    assert found["one"] is found["other"]
    assert found["one"][0].tolist() == [1, 1]


def test_what_functions_and_data_sets_hold_is_put_back(restarted):
    def make():
        def draw(generator=np.random.default_rng(0), *, seen=[]):  # noqa: B006, B008
            seen.append(generator.random())
            return list(seen)

        script.add_package(__name__)
        subset = torch.utils.data.Subset(range(9), [0, 1])
        return {"draw": draw, "subset": subset, "sobol": torch.quasirandom.SobolEngine(1)}

    def change(variables):
        variables["subset"].indices = [index + 1 for index in variables["subset"].indices]
        variables.setdefault("made", torch.Generator().manual_seed(1))
        drawn = variables["sobol"].draw().item(), torch.rand((), generator=variables["made"]).item()
        return variables["draw"](), list(variables["subset"]), drawn

    wanted = make()
    assert change(restarted(make, change, change)) == [change(wanted) for _ in range(3)][-1]


def test_simple_values_keep_their_types(restarted):
    values = [
        Path("a"),
        torch.bfloat16,
        2j,
        range(3),
        np.float32(0.1),
        (1, (2.0, "x")),
        {3},
        "y" * 5000,
        b"\0",
    ]
    found = restarted(lambda: {"values": []}, lambda v: v["values"].extend(values))["values"]
    assert [(type(value), value) for value in found] == [(type(value), value) for value in values]


def test_long_containers_are_put_back_however_they_change(restarted):
    def make():
        lists = {
            "losses": [0.5] * 3000,
            "order": [[at] for at in range(3000)],
            "nested": [[] for _ in range(3000)],
        }
        return {**lists, "counts": collections.Counter(range(3000))}

    def change(variables):
        variables["losses"].append(torch.ones(()))
        variables["counts"][7] += 1
        random.Random(0).shuffle(variables["order"])
        for inner in variables["nested"]:
            inner.append(1)

    wanted = make()
    for _ in range(3):
        change(wanted)
    assert restarted(make, *[change] * 3) == wanted


def test_a_step_encodes_only_the_end_of_a_long_list(restarted):
    variables, sizes = restarted(lambda: {"losses": [0.0]}, lambda _: None), []
    variables["losses"] += map(float, range(100_000))
    for _ in range(2):
        variables["losses"].append(1.0)
        [node] = snapshot.take([frames.Scope("loop", variables, None)], snapshot.Moment(1, 1)).values()
        sizes.append(node.children)
    assert len({*sizes[0]} ^ {*sizes[1]}) == 2


@pytest.mark.parametrize(
    ("made", "advice"),
    [
        (lambda: iter([1]), "shardkeep.iterator("),
        (lambda: torch.optim.SGD([torch.ones(1)]), "make it before the loop"),
        (lambda: torch.zeros(100_000), "name its owner"),
    ],
)
def test_what_cannot_be_kept_is_named_at_once_and_is_lost(restarted, monkeypatch, capsys, made, advice):
    monkeypatch.setattr(snapshot, "MOST_BYTES", 0)
    found = restarted(lambda: {"thing": None}, lambda v: v.update(thing=made()))["thing"]
    assert "a restart cannot put back loop.thing" in capsys.readouterr().out
    assert type(found) is Lost
    assert advice in found.why


def test_a_transient_value_and_an_open_log_are_left_alone(restarted):
    def make():
        return {"cache": shardkeep.transient({}), "log": io.StringIO()}

    found = restarted(make, lambda v: (v["cache"].update(a=1), v["log"].write("a")))
    assert (found["cache"], found["log"].getvalue()) == ({}, "")
    assert script.is_transient(found["cache"])


@pytest.mark.parametrize(
    ("now", "is_over"),
    [({"for at": 0, "step": 5}, True), ({"for at": 5, "step": 5}, False), ({"for at": 5, "step": 0}, False)],
)
def test_the_variable_of_a_for_statement_shows_whether_a_loop_has_skipped_ahead(now, is_over):
    assert has_started_over({"for at": 0, "step": 0}, {"for at": 4, "step": 4}, now) == is_over


def test_frames_are_read_and_set_with_the_standard_library_alone():
    """`python3.X frames_check.py` tries another Python."""
    subprocess.run([sys.executable, Path(__file__).with_name("frames_check.py")], check=True)

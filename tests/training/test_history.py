"""History tables, judged against one plain tensor that every rank keeps for itself."""

import copy
import itertools

import numpy as np
import pytest
import torch
from jobs import ALONE, HYBRID, ON_DISK, SLICED, THREE_OWNERS, TWO, on
from torch.testing import assert_close
from twins import Twins

import shardkeep
from shardkeep._history import transfers

NAMES = (f"table-{number}" for number in itertools.count())


def table(rows=100, dim=3, dtype=torch.float32):
    return shardkeep.History(next(NAMES), rows, dim, dtype)


def assert_equal(ours, theirs):
    assert_close(ours, theirs, rtol=0, atol=0)


def pushes(round, rank, rows, dim):
    """A few batches whose rows repeat, within and between them."""
    generator = torch.Generator().manual_seed(100 * round + rank)
    for size in torch.randint(rows, (round + rank,), generator=generator).tolist():
        yield torch.rand(size, dim, generator=generator), torch.randint(rows, (size,), generator=generator)


def write(plain, values, index):
    plain.numpy()[index.numpy()] = values.numpy()  # In NumPy the last of equal indices wins.


@on(ALONE, TWO, THREE_OWNERS, HYBRID, SLICED, ON_DISK)
@pytest.mark.parametrize(("rows", "dim"), [(1, 1), (4, 3), (3001, 65)])
def test_pushes_are_seen_at_once_by_their_rank_and_after_a_commit_by_all(job, rows, dim):
    history, committed, twins = table(rows, dim), torch.zeros(rows, dim), Twins()
    for round in range(4):
        own = committed.clone()
        for values, index in pushes(round, shardkeep.data_rank(), rows, dim):
            history.push(values, index)
            write(own, values, index)
        index = torch.randint(rows, (2 * rows,))
        before_the_commit = history.pull_async(index)
        if round % 2:
            history.flush()
        else:
            twins.train(steps=1)
        for rank in range(shardkeep.data_world_size()):
            for pushed in pushes(round, rank, rows, dim):
                write(committed, *pushed)
        assert_equal(history.pull(index), committed[index])
        assert_equal(before_the_commit.wait(), own[index])


@on(TWO, ON_DISK)
def test_many_pulls_keep_their_values_in_whatever_order_they_are_awaited(job):
    history, plain = table(5000, 32), torch.arange(5000.0 * 32).view(5000, 32)
    history.push(plain, torch.arange(5000))
    history.flush()
    indices = [torch.randint(5000, (size,)) for size in [0, 1, 7000, 0, *range(20 + shardkeep.rank())]]
    pulls = [history.pull_async(index) for index in indices]
    expected = [plain[index] for index in indices]
    history.pull_async(indices[2])  # This one is never awaited.
    history.push(-plain, torch.arange(5000))
    indices[-1].zero_()
    assert_equal([pull.wait() for pull in reversed(pulls)][::-1], expected)
    assert_equal(history.pull(indices[2]), -expected[2])
    assert_equal([pull.wait() for pull in pulls], expected)


@on(TWO, ON_DISK)
def test_runs_and_rows(job):
    history, values = table(), torch.rand(8, 3, generator=torch.Generator().manual_seed(0))
    runs, rows = (
        (torch.tensor([95, 100, 48]), torch.tensor([5, 0, 3])),
        torch.tensor([50, 0], dtype=torch.int32),
    )
    history.push(values.requires_grad_(), runs)
    history.flush()
    assert_equal(history.pull([95, 96, 97, 98, 99, 48, 49, 50]), values)
    expected = torch.cat([values, values[-1:], torch.zeros(1, 3)])
    for index in [(*runs, rows), (runs, rows)]:
        assert_equal(history.pull(index), expected)
    for index in [[np.int64(95), np.int64(96)], list(torch.tensor([95, 96]))]:
        assert_equal(history.pull(index), values[:2])
    with pytest.raises(TypeError):
        history.pull(*runs)


@on(TWO, ON_DISK)
def test_every_type_keeps_its_bits_in_any_mode(job):
    names = "bool uint8 uint16 uint32 uint64 int64 float16 bfloat16 float64 complex64 complex128"
    newer = [name for name in ("float8_e8m0fnu", "float4_e2m1fn_x2") if hasattr(torch, name)]
    index, generator = torch.tensor([9, 0, 5, 4]), torch.Generator().manual_seed(0)
    for name in [*names.split(), "float8_e4m3fn", *newer]:
        dtype = getattr(torch, name)
        history, shape = table(10, 3, dtype), (10, 3 * dtype.itemsize)
        bits = torch.randint(2 if name == "bool" else 256, shape, dtype=torch.uint8, generator=generator)
        with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
            history.push(bits[:5].view(dtype), torch.arange(5))
            history.push(bits[5:].view(dtype), torch.arange(5, 10))
            pull = history.pull_async(index)
        history.flush()
        for pulled in [pull.wait(), history.pull(index)]:
            assert pulled.dtype == dtype
            assert_equal(pulled.view(torch.uint8), bits[index])


@on(TWO)
def test_a_push_takes_the_values_of_a_view(job):
    values = torch.randn(3, 2, dtype=torch.complex64).T.conj()
    weight = shardkeep.shard(torch.nn.Linear(3, 2)).weight
    for view in [values, values.imag, weight]:
        history = table(2, 3, view.dtype)
        history.push(view, [0, 1])
        assert_equal(history.pull([0, 1]), view.clone())


@on(ON_DISK)
@pytest.mark.parametrize("stage", ["start", "finish"])
def test_a_pull_that_fails_holds_up_no_other(job, monkeypatch, stage):
    history = table()
    history.push(torch.ones(1, 3), [7])
    with monkeypatch.context() as patch:
        patch.setattr(transfers._Piece, stage, lambda *_: 1 / 0)
        failed = [history.pull_async([7]) for _ in range(3)]  # There are two slots.
        history.flush()
    assert history.pull([7]).all()
    for pull in failed:
        with pytest.raises(shardkeep.Error, match="division by zero"):
            pull.wait()


@on(ON_DISK)
def test_a_row_may_fill_a_slot_but_for_its_index(job):
    widest = (128 << 10) - 64
    history = table(2, widest, torch.uint8)
    with pytest.raises(shardkeep.Error, match=r"raise ioPool\.bufferSize"):
        table(2, widest + 1, torch.uint8)
    history.push(torch.ones(2, widest, dtype=torch.uint8), [0, 1])
    history.flush()
    assert history.pull([0, 1]).all()


@on(TWO)
def test_bad_input_raises_and_changes_nothing(job):
    history, ones, two_rows = table(), torch.ones(2, 3), torch.tensor([0, 1])
    for index, says in [
        (torch.tensor([0, 100]), "row 100 is out of range"),
        (torch.tensor([-1, 0]), "row -1 is out of range"),
        (([99], [2]), "run of 2 rows from 99"),
        (([0, 1], [3, -1]), "run of -1 rows"),
        (([2**63 - 1], [2]), "out of range"),
        (([0, 1], [2]), "2 offsets but 1 counts"),
        (torch.tensor([0.0, 1.0]), "not torch.float32"),
        (torch.tensor([True, True]), "not torch.bool"),
        (two_rows.view(2, 1), r"shape \(2, 1\)"),
        (None, "one-dimensional"),
        (two_rows.to_sparse(), "must be dense"),
        ((two_rows, (two_rows, two_rows)), "is rows, "),
    ]:
        with pytest.raises(shardkeep.Error, match=says):
            history.push(ones, index)
        with pytest.raises(shardkeep.Error, match=says):
            history.pull(index)
    for values in [ones[:1], ones[:, :2], ones.double(), ones.flatten(), ones.tolist()]:
        with pytest.raises(shardkeep.Error, match="takes"):
            history.push(values, two_rows)
    history.flush()
    assert not history.pull(torch.arange(100)).any()


@on(TWO)
def test_a_name_means_one_table(job):
    history = table()
    history.push(torch.ones(1, 3), [7])
    assert shardkeep.History(history.name, 100, 3).pull([7]).all()
    assert copy.deepcopy(history).pull([7]).all()
    for arguments, says in [
        ((history.name, 100, 4), "exists already"),
        (("x", 0, 1), "rows"),
        (("x", 1, 1.5), "dim"),
        (("x", 1, 1, torch.qint8), "scale"),
    ]:
        with pytest.raises(shardkeep.Error, match=says):
            shardkeep.History(*arguments)

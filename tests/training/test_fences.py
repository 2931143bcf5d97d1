"""When a trainer on a GPU says that a stream may be waiting for other ranks. Gloo stands in for NCCL."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from shardkeep import _torch
from shardkeep._profiling.calls import Calls
from shardkeep._runtime import fences
from shardkeep._session import Session


@pytest.fixture
def operator(monkeypatch):
    """Ends an operator on a stream, and says whether that has left a fence."""
    session, fenced = Session(), []
    session.identity, session.client = SimpleNamespace(gpu=0), SimpleNamespace(fence=fenced.append)
    monkeypatch.setattr(fences, "session", session)

    def operator(stream=7):
        monkeypatch.setattr(fences, "stream", lambda: stream)
        fenced.clear()
        assert fences.fenced_stream() == stream
        return fenced == [stream]

    fences.watch_waits.cache_clear()
    dist.init_process_group("gloo", store=_torch.HashStore(), rank=0, world_size=1)
    with _torch.patch("wait", lambda wait: wait):
        yield operator
    dist.destroy_process_group()
    fences.watch_waits.cache_clear()


def test_each_stream_is_fenced_once_after_a_collective_or_a_wait_for_one(operator):
    tensor, functional = torch.ones(1), torch.ops._c10d_functional
    assert [operator(), operator()] == [True, False]
    dist.all_reduce(tensor)
    assert [operator(), operator(), operator(stream=8), operator(stream=8)] == [True, False, True, False]
    work = dist.all_reduce(tensor, async_op=True)
    assert [operator(), operator(), work.wait(), operator(), operator()] == [True, False, True, True, False]
    result = functional.all_reduce(tensor, "sum", dist.group.WORLD.group_name)
    assert [operator(), operator()] == [True, False]
    functional.wait_tensor(result)
    assert [operator(), operator()] == [True, False]


@pytest.mark.skipif(torch.__version__ < (2, 16), reason="a profile needs hooks on process groups")
def test_waits_are_still_seen_after_a_profile_of_the_first_operator(operator):
    with Calls().following():
        operator()
    work = dist.all_reduce(torch.ones(1), async_op=True)
    assert [operator(), work.wait(), operator(), operator()] == [True, True, True, False]

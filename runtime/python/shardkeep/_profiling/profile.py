"""Records what a rank does, and files each call under the section that made it."""

import bisect
import contextlib
import itertools
import json
import os
import re
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from .. import _torch
from .._io.files import local
from .._native import Error, write_timeline
from .._params.gradients import Backwards
from .._params.weight import Weight
from .._runtime.job import stats
from .._runtime.stored import Stored
from .._session import session
from .calls import Calls, Span, span
from .sections import Occurrence, Sections

# A larger job's timeline is left to `shardkeep report`, since making it here would hold training up.
_MAX_RANKS_TO_MERGE = 16

_GATHERS = ("all_gather", "broadcast", "partial_gather")
_REDUCES = ("reduce_scatter", "reduce")


@contextlib.contextmanager
def profile(path: str | os.PathLike[str]) -> Iterator[None]:
    """Records this rank's compute, waits, collectives and IO into the folder `path`, for `shardkeep report`.

    It waits for no other rank, and changes no result.
    """
    if not isinstance(path, str | os.PathLike):
        raise Error(f"profile() takes the path of a folder, not a {type(path).__name__}")
    if not hasattr(torch.autograd.graph, "node_creation_hook"):
        raise Error(f"profile() needs hooks that PyTorch {torch.__version__} lacks; use 2.16 or newer")
    if not session.profile_lock.acquire(blocking=False):
        raise Error("a profile is already being recorded; end it before starting another")
    try:
        folder = local(path).absolute()
        _clear(folder)
        recorder = _Recorder()
        try:
            with recorder.following():
                yield
        except BaseException:
            # What led up to the error is worth having, but not at the price of hiding it.
            with contextlib.suppress(Error):
                _write(folder, recorder)
            raise
        _write(folder, recorder)
    finally:
        session.profile_lock.release()


class _Recorder:
    """Notes as little as it can while the model runs, and makes sense of it afterwards."""

    def __init__(self) -> None:
        self._sections, self._calls = Sections(), Calls()
        self._uses: list[tuple[int, Stored]] = []
        self._forwards: dict[int, int] = {}
        """When each forward pass began, by the number of backward passes before it."""
        self._steps: list[int] = []
        self._step = session.client.clock()[0]
        self._recorded: list[str] = []
        """By the native client and the sidecar, as JSON."""
        self._counters = stats()
        self._start = self._end = time.time_ns()
        session.client.record(True)

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        session.on_use = self._note_use
        try:
            with (
                self._sections.following(),
                self._calls.following(),
                register_optimizer_step_post_hook(self._note_step),
            ):
                yield
        finally:
            session.on_use = None
            self._end = time.time_ns()

    def _note_use(self, weights: list[Stored]) -> None:
        now = time.time_ns()
        if not _torch.is_in_backward():
            self._forwards.setdefault(session[Backwards].count, now)
        self._uses.extend((now, stored) for stored in weights)

    def _note_step(self, *_: Any) -> None:
        if self._step != (step := session.client.clock()[0]):
            self._step = step
            self._steps.append(time.time_ns())
            # So that the sidecar, whose memory is planned, never holds more than a step's.
            self._recorded.append(session.client.take_recorded())

    def finish(self) -> dict[str, Any]:
        """Stops the sidecar's part, and returns a `Recording` as the profile crate reads it."""
        self._recorded.append(session.client.take_recorded())
        session.client.record(False)
        recorded = [part for text in self._recorded for part in json.loads(text)]
        spans = [*self._calls.spans, *(span for part in recorded for span in part["spans"])]
        spans.sort(key=lambda span: span["start"])
        stretches = list(self._sections.stretches(self._end))

        runs: dict[str, dict[Occurrence, list[Span]]] = defaultdict(dict)
        for occurrence in (self._sections.outside, *(occurrence for *_, occurrence in stretches)):
            runs[occurrence.name][occurrence] = []
        for this, moment in _causes(spans, self._uses):
            occurrence = self._sections.at(moment)
            this["block"] = occurrence.name
            if this.get("traffic"):
                runs[occurrence.name][occurrence].append(this)

        counters = stats()
        return {
            **{name: getattr(session.identity, name) for name in ("rank", "world_size", "precision")},
            **{name: counters[name] - self._counters[name] for name in ("evictions", "deadlines")},
            "start": self._start,
            "end": self._end,
            "steps": self._steps,
            "dropped": sum(part["dropped"] for part in recorded),
            "blocks": {
                name: {"count": len(of), "calls": next(iter(of.values()))} for name, of in runs.items()
            },
            "spans": [*(span("block", run.name, start, end) for start, end, run in stretches), *spans],
        }

    def model(self) -> dict[str, Any]:
        """The tensors, and the order in which the last step's first pass read them, for `shardkeep plan`."""
        start, end = [self._start, *self._steps][-2:] if self._steps else (self._start, self._end)
        later_passes = [moment for moment in self._forwards.values() if start <= moment][1:]
        end = min([end, *later_passes])
        used = [stored for moment, stored in self._uses if start <= moment < end]
        parameters = (p for module in session.modules for p in module.parameters())
        sharded = {*used, *(p._stored for p in parameters if isinstance(p, Weight))}
        indices = {
            stored: index for index, stored in enumerate(sorted(sharded, key=lambda stored: stored.id))
        }
        return {
            "tensors": [
                {"name": s.name, "shape": s.layout.shape, "trainable": s.is_trained} for s in indices
            ],
            "order": [indices[stored] for stored, _ in itertools.groupby(used)],
        }


def _causes(spans: list[Span], uses: list[tuple[int, Stored]]) -> Iterator[tuple[Span, int]]:
    """Each call and wait, with a moment at which the trainer was in the section that it is for.

    A gather runs ahead of its chunk's use, and a reduce behind its gradients. Those for other ranks' sake
    are left out. `spans` must be in the order of their starts.
    """
    used: dict[int, list[int]] = defaultdict(list)
    for moment, stored in uses:
        used[stored.chunk].append(moment)
    opened: dict[int, int] = {}
    for this in spans:
        lane, name, chunk = this["lane"], this["name"], this.get("chunk", -1)
        if lane == "exchange" and name in _GATHERS:
            next_use = bisect.bisect_left(used[chunk], this["end"])
            if this["traffic"]["outputs"] and next_use < len(used[chunk]):
                yield this, used[chunk][next_use]
        elif lane == "exchange" and name in _REDUCES:
            if chunk in opened:
                yield this, opened[chunk]
        elif lane in ("exchange", "distributed", "wait"):
            if name == "gradient buffer":
                opened[chunk] = this["start"]
            yield this, this["start"]


def _clear(folder: Path) -> None:
    """Removes this rank's part of an earlier profile, and fails now if the folder is of no use."""
    rank, world_size = session.identity.rank, session.identity.world_size
    with _explained(folder):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        (folder / "timeline.json").unlink(missing_ok=True)
        for path in folder.iterdir():
            number = re.fullmatch(r"rank-(\d+)\.json", path.name)
            if number and (int(number[1]) == rank or int(number[1]) >= world_size):
                path.unlink(missing_ok=True)


def _write(folder: Path, recorder: _Recorder) -> None:
    rank, world_size = session.identity.rank, session.identity.world_size
    recording = recorder.finish()
    with _explained(folder):
        if rank == 0:
            _write_json(folder / "model.json", recorder.model())
        _write_json(folder / f"rank-{rank}.json", recording)
    files = (folder / f"rank-{other}.json" for other in range(world_size))
    if world_size <= _MAX_RANKS_TO_MERGE and all(file.exists() for file in files):
        # Another rank may have begun its next profile here. `shardkeep report` tries again.
        with contextlib.suppress(Error):
            write_timeline(os.fspath(folder))


def _write_json(path: Path, value: Any) -> None:
    """At a stroke, since other ranks read it."""
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(value))
    partial.replace(path)


@contextlib.contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise Error(f"cannot write a profile into the folder {folder}: {error}") from error

"""Counts the items that an iterable yields, and brings it back to the same item after a restart."""

import collections
import functools
import inspect
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, IterableDataset

from .. import _torch
from .._native import Error
from .._runtime.job import say
from .._session import session
from . import rng, samples, script
from .lost import stop
from .serialize import Encoded, decode, encode

T = TypeVar("T")

_MOST_DRAWS = 1024
_RECENT = 4
_ATTRIBUTE = "_shardkeep_cursor"


@dataclass
class Position:
    """How far an iterable has been read."""

    data_world_size: int
    items: int = 0
    start: Encoded | None = None
    """The random states, its own generators' states and whether it had workers, all as at `iter()`."""
    draws: dict[int, Encoded] = field(default_factory=dict)
    """The random states before those items that may have shuffled the rest, and before the last two."""
    generators: list[torch.Tensor] = field(default_factory=list)
    first: int | None = None
    """A digest of the first item."""
    last: int | None = None
    state: Encoded | None = None
    """The loader's `state_dict()`."""
    state_items: int = 0
    """How many items come before the one that it yields next once that is loaded."""

    def share(self, data_world_size: int) -> int:
        """How many items each of so many ranks would have read."""
        return self.items * self.data_world_size // data_world_size


@dataclass
class Loaders:
    epochs: int = 0
    """How often any DataLoader has begun to iterate."""


class Cursor(Iterator[T]):
    """An iterator that knows its `Position`. It calls `iter()` only when it is first read."""

    def __init__(self, source: Iterable[T] | None) -> None:
        self.source = source
        self.stateful, self._reads_ahead = _stateful_part(source)
        self.items = 0
        self._iterator: Iterator[T] | None = None
        self._at = Position(0)
        self.fetches = 0
        self.parts = rng.parts_of(source)
        self._generators = rng.generators_of(source)
        self._has_drawn = False
        self._recent_draws: collections.deque[tuple[int, Encoded]] = collections.deque(maxlen=2)
        self._recent_states: collections.deque[tuple[int, Encoded]] = collections.deque(maxlen=_RECENT)

    def __next__(self) -> T:
        return self.fetch(functools.partial(next, self.open()))

    def open(self) -> Iterator[T]:
        if self._iterator is None:
            self.note_start()
            self._iterator = self._iterate()
        return self._iterator

    def _iterate(self) -> Iterator[T]:
        return iter(self.source)  # type: ignore[arg-type]

    def close(self) -> None:
        """Lets the loader's workers end."""
        self.source, self.stateful, self.parts, self._iterator = None, None, [], iter(())

    def note_start(self) -> None:
        if session.has_sidecar:
            states = [generator.get_state() for generator in self._generators]
            self._at.start = encode([rng.capture(), states, _has_workers(self.source)])

    def fetch(self, take: Callable[[], T]) -> T:
        if not session.has_sidecar:
            return take()
        before, epochs = rng.capture(), session[Loaders].epochs
        item = take()
        has_drawn = not rng.is_at(before)
        if has_drawn:
            self._recent_draws.append((self.items, encode(before)))
            # Augmentation draws for every item, and changes no other. A shuffle draws now and then.
            if (not self._has_drawn or epochs != session[Loaders].epochs) and len(
                self._at.draws
            ) < _MOST_DRAWS:
                self._at.draws[self.items] = self._recent_draws[-1][1]
        self._has_drawn, self._at.last = has_drawn, samples.digest(item)
        self._at.first = self._at.first if self.items else self._at.last
        self.items, self.fetches = self.items + 1, self.fetches + 1
        if state := self._save_state():
            self._recent_states.append((self.items + self._reads_ahead, state))
        return item

    def _save_state(self) -> Encoded | None:
        try:
            return None if self.stateful is None else encode(self.stateful.state_dict())
        except Error:
            self.stateful = None
            return None

    def position(self) -> Position:
        # The last item is read again, to show that the state is whole. A loader that reads ahead made that
        # item while it gave the one before.
        wanted = self.items - 1 - self._reads_ahead
        state = next((recent for recent in self._recent_states if recent[0] == wanted), (0, None))
        return replace(
            self._at,
            data_world_size=session.identity.data_world_size,
            items=self.items,
            draws=self._at.draws | dict(self._recent_draws),
            generators=[generator.get_state() for generator in self._generators],
            state_items=state[0],
            state=state[1],
        )

    @property
    def last_digest(self) -> int | None:
        return self._at.last

    def matches(self, digest: int | None) -> bool:
        return digest == self._at.last or script.is_transient(self.source)

    def go_to(self, saved: Position, what: str, count: int | None = None, is_over: bool = False) -> None:
        """Reads on to `saved`. After a resize the items are others, and `count` says how many to pass.

        If no more will be read, one item is enough to show that the data is the same.
        """
        is_same, now = count is None, rng.capture()
        count = saved.items if count is None else count
        if self.items > count:
            stop(f"the script has read {self.items} items of {what} where it had read {count}")
        if not (is_same and not is_over and self._load(saved, what)):
            self._begin_again(saved)
            problem = self._skip(
                saved, min(count, 1) if is_over else count, what, not _is_indexed(self.source)
            )
            if problem and is_same and not script.is_transient(self.source):
                stop(problem)
        self.items = count
        if is_same:
            self._at = replace(saved, draws=dict(saved.draws))
        self._set_generators(saved.generators)
        rng.restore(now)

    def _begin_again(self, saved: Position) -> None:
        if self._iterator is None and saved.start:
            random, states, had_workers = decode(saved.start)
            if had_workers:
                start_workers(self.source)
            rng.restore(random)
            self._set_generators(states)

    def _load(self, saved: Position, what: str) -> bool:
        """Returns False if the items must be read again after all."""
        if saved.state is None or self.stateful is None or self.items >= saved.state_items:
            return False
        # A DataLoader would start its workers to answer.
        first = None if self.items or isinstance(self.stateful, DataLoader) else self._save_state()
        self._begin_again(saved)
        self.stateful.load_state_dict(decode(saved.state))
        self._recent_states.append((saved.state_items, saved.state))
        self._iterator, self.items = self._iterate(), saved.state_items
        problem = self._skip(saved, saved.items, what, checks_last=True)
        if not problem or script.is_transient(self.source):
            return True
        if not first:
            stop(problem)
        say(f"the state_dict() of {what} does not bring back the same items, so they are read from the start")
        self.stateful.load_state_dict(decode(first))
        self._iterator, self.items = None, 0
        return False

    def _skip(self, saved: Position, count: int, what: str, checks_last: bool) -> str | None:
        """Says what is wrong with the data, if anything."""
        items, problem = self.open(), None
        while (at := self.items) < count:
            if at in saved.draws:
                rng.restore(decode(saved.draws[at]))
            try:
                item = self.fetch(items.__next__) if at == 0 or at >= count - _RECENT else next(items)
            except StopIteration:
                return f"{what} ends after {at} items, but the job has had {saved.items}; {ANOTHER_JOB}"
            self.items = at + 1
            wanted = saved.first if at == 0 else saved.last if checks_last and at + 1 == saved.items else None
            if wanted is not None and wanted != samples.digest(item):
                problem = problem or differs(what, at)
        return problem

    def _set_generators(self, states: list[torch.Tensor]) -> None:
        for generator, state in zip(self._generators, states, strict=False):
            generator.set_state(state)


ANOTHER_JOB = "if this is another job, give it a checkpoint.uri of its own"
OWN_CHECKPOINT = (
    "if the script resumes from a checkpoint of its own, have it start where it first did, since shardkeep "
    "skips what is done"
)


def differs(what: str, index: int) -> str:
    return (
        f"item {index} of {what} is not what it was, so data would be repeated or left out; seed what it "
        "draws on and turn persistent_workers off, or accept other data with shardkeep.transient(loader); "
        f"if the data depends on the weights, put the epochs in a pass too; {OWN_CHECKPOINT}; {ANOTHER_JOB}"
    )


def iterator(iterable: Iterable[T]) -> Iterator[T]:
    """Like `iter(iterable)`, but a restart brings it back to the item that it had reached."""
    return Cursor(iterable)


def _stateful_part(source: Any) -> tuple[Any, bool]:
    """What has the `state_dict()` for a loader, and whether that is one item ahead of the loader."""
    # Accelerate's loaders wrap one of these, and always have the method.
    base = vars(source).get("base_dataloader", source) if hasattr(source, "__dict__") else source
    if _has_state(base):
        return base, base is not source
    if isinstance(base, DataLoader) and not base.num_workers:
        # Accelerate wraps a dataset too, to give each rank its share.
        for dataset in (base.dataset, getattr(base.dataset, "dataset", None) if base is not source else None):
            if isinstance(dataset, IterableDataset) and _has_state(dataset):
                return dataset, base is not source
    return None, False


def _has_state(value: Any) -> bool:
    if isinstance(value, torch.nn.Module) or not hasattr(type(value), "load_state_dict"):
        return False
    try:
        inspect.signature(value.state_dict).bind()
    except (AttributeError, TypeError, ValueError):
        return False
    return True


def _is_indexed(source: Any) -> bool:
    """Its first item shows its order. What it makes of a later index may follow a curriculum."""
    return isinstance(source, DataLoader) and not isinstance(source.dataset, IterableDataset)


def _has_workers(loader: Any) -> bool:
    """A loader with persistent workers draws a seed only when it starts them."""
    return bool(getattr(loader, "persistent_workers", False) and _torch.has_started_workers(loader))


def start_workers(loader: Any) -> None:
    if getattr(loader, "persistent_workers", False) and not _has_workers(loader):
        iter(getattr(loader, "base_dataloader", loader))


def cursor_of(value: Any) -> Cursor[Any]:
    """That of a `Cursor` or of a DataLoader's iterator."""
    if type(value) is Cursor:
        return value
    if _ATTRIBUTE not in vars(value):
        # It was made before `shard`.
        attach(Cursor(None), value)
    cursor: Cursor[Any] = vars(value)[_ATTRIBUTE]
    return cursor


def attach(cursor: Cursor[Any], batches: Any) -> None:
    # Weakly, so that the workers still end as soon as the script drops the iterator.
    take, get = inspect.unwrap(_torch.Batches.__next__), weakref.ref(batches)
    vars(batches)[_ATTRIBUTE], cursor._iterator = cursor, iter(lambda: take(get()), object())


@functools.cache
def follow_loaders() -> None:
    """Gives each DataLoader's iterator a cursor, since scripts often read one with `next`."""

    def begin(original: Any) -> Any:
        def __iter__(loader: Any) -> Any:
            session[Loaders].epochs += 1
            cursor: Cursor[Any] = Cursor(loader)
            cursor.stateful = None
            cursor.note_start()
            attach(cursor, batches := original(loader))
            return batches

        return __iter__

    def take(original: Any) -> Any:
        @functools.wraps(original)
        def __next__(batches: Any) -> Any:
            return cursor_of(batches).fetch(functools.partial(original, batches))

        return __next__

    _torch.patch("loader_iter", begin)
    _torch.patch("loader_next", take)

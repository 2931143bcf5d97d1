"""The loop state that the sidecars keep with each commit, and that a checkpoint has.

A restart takes the script through a row of marks, and puts the state back at each: the start of each open
pass, the latest end of an iteration in it, and, if the job stopped within an iteration, its latest step.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import torch

from .._native import Error
from . import serialize
from .cursor import Position
from .serialize import Encoded, decode, encode
from .state import Groups

VERSION = 2

# Only the last mark must be whole. An earlier one that is larger leaves its large parts out.
_EARLIER_MARK_BYTES = 32 << 20
_LARGE_PART_BYTES = 64 << 10


@dataclass
class Mark:
    """The trainer's state at one point of the script."""

    step: int
    data_world_size: int
    random: dict[str, Any]
    groups: dict[str, Groups] = field(default_factory=dict)
    """By its number, each optimizer's."""
    named: list[dict[str, Encoded | None]] = field(default_factory=list)
    """The states of each open pass's named objects."""
    nodes: dict[str, Encoded | None] = field(default_factory=dict)
    has_read_weights: bool = False
    """Whether the script has since the mark before."""
    gradients: dict[str, list[int]] | None = None
    unused_gradients: list[int] = field(default_factory=list)
    """The parameters whose gradients wait for a later step."""
    pushes: dict[str, Any] = field(default_factory=dict)

    def encode(self) -> Encoded:
        return encode(vars(self))

    def encode_light(self, whole: Encoded) -> Encoded:
        def light(parts: dict[str, Encoded | None]) -> dict[str, Encoded | None]:
            return {
                name: None if len(part or ()) > _LARGE_PART_BYTES else part for name, part in parts.items()
            }

        if len(whole) <= _EARLIER_MARK_BYTES:
            return whole
        return replace(self, named=list(map(light, self.named)), nodes=light(self.nodes), pushes={}).encode()

    @classmethod
    def decode(cls, encoded: Encoded) -> "Mark":
        return cls(**decode(encoded))


@dataclass(frozen=True)
class Place:
    """An open pass, at its start or at the end of an iteration."""

    number: int
    """Among the passes in one iteration of its parent, or among those that have no parent."""
    lead_in: Encoded | None
    """The mark at the end of the pass before it."""
    start: Encoded
    mark: Encoded
    position: Encoded
    is_outer: bool = False
    """Whether a pass inside it has stepped."""
    is_over: bool = False
    problem: str | None = None
    """Why a restart cannot go on from here."""
    counters: dict[str, dict[str, int]] = field(default_factory=dict)
    """By scope, the script's own at the start of a pass that has no parent."""
    trained: list[list[int]] = field(default_factory=list)
    """`Tally.trained` of its parent."""


@dataclass
class Signs:
    """What shows, at a step outside all passes, how far the script has come."""

    counters: dict[str, int]
    rates: list[float]
    has_written: bool
    """Since the step before."""


@dataclass
class Note:
    shard_calls: int
    last: Encoded
    """The mark that the job goes on from."""
    places: list[Place] = field(default_factory=list)
    steps: int = 0
    """The calls of `optimizer.step()` between the last of `places` and `last`."""
    where: list[tuple[int, int, int | None]] | None = None
    """For each pass that was open at the last of those, its number, its items and the latest's digest."""
    first_settings: dict[str, str] = field(default_factory=dict)
    """Each optimizer's numbers when a pass first saw it, as JSON."""
    shard_mark: Encoded | None = None
    """At the first call of `shard`. It has only random states."""
    early_saves: list[str] = field(default_factory=list)
    """The folders that `save` wrote to before the first pass."""
    signs: list[Signs] = field(default_factory=list)
    """Those of the job's first step and of its latest, if it has had no pass."""
    tick: int = 0
    version: int = VERSION

    def encode(self, named: dict[str, torch.Tensor]) -> bytes:
        # What changes least comes first, so that most pages stay as they were.
        fields = {"shard_mark": self.shard_mark, "places": list(map(vars, self.places))}
        fields |= {name: value for name, value in vars(self).items() if name not in fields}
        return serialize.dumps(encode({**fields, "signs": list(map(vars, self.signs))}), named)

    @classmethod
    def decode(cls, data: bytes, step: int) -> tuple["Note", dict[str, torch.Tensor]]:
        """It and the buffers of the sharded models. `step` is the job's."""
        try:
            root, tensors = serialize.loads(data)
            if isinstance(root, dict):
                return _from_version_1(root, step), tensors
            fields = decode(root)
            if (version := fields.pop("version")) != VERSION:
                raise ValueError(f"it has version {version}; upgrade shardkeep")
            fields["places"] = [Place(**place) for place in fields["places"]]
            fields["signs"] = [Signs(**signs) for signs in fields["signs"]]
            return cls(**fields), tensors
        except (ValueError, TypeError, LookupError, RuntimeError, StopIteration) as error:
            raise Error(f"the loop's state in the checkpoint cannot be read: {error!r}") from error


def _from_version_1(tree: dict[str, Any], step: int) -> Note:
    """It has one mark, and counts the item of an unfinished iteration."""

    def by_number(saved: Any) -> dict[str, Any]:
        return saved if isinstance(saved, dict) else {str(number): part for number, part in enumerate(saved)}

    loop, size = tree["loop"] or {}, tree["dataWorldSize"]
    named: list[dict[str, Any]] = [
        {name: encode(state) for name, state in states.items()} for states in loop.get("stateful", [])
    ]
    last = Mark(step, size, tree["random"], by_number(tree["settings"]), named, pushes=loop.get("pushes", {}))
    is_mid_step = loop.get("lags") is not None and not loop.get("isLeftover")
    passes, places = loop.get("passes", []), []
    for depth, old in enumerate(passes, 1):
        began, is_innermost = old["start"], depth == len(passes)
        generators = {name: encode(state) for name, state in began.get("named", {}).items()}
        start_named = [dict.fromkeys(states) for states in named[:depth]]
        start_named[-1] |= generators
        start = Mark(step, size, began["random"], named=start_named).encode()
        position = Position(
            size,
            items=old["items"] - (is_mid_step or not is_innermost),
            start=encode([began["random"], began["own"], began.get("hadWorkers", False)]),
            generators=old.get("own", []) if is_innermost else [],
            first=old.get("digest"),
        )
        following: Any = (
            passes[depth]["start"].get("leadIn") or passes[depth]["start"]["random"]
            if not is_innermost
            else None
        )
        mark = replace(last, step=step - is_mid_step) if is_innermost else Mark(step, size, following)
        lead_in = Mark(step, size, began["leadIn"]).encode() if began.get("leadIn") else None
        is_over = is_innermost and loop["isLast"]
        places.append(
            Place(
                old["number"],
                lead_in,
                start,
                mark.encode(),
                encode(vars(position)),
                old.get("is_outer", False),
                is_over,
            )
        )
    first_settings = by_number(tree.get("firstSettings", []))
    return Note(
        tree["shardCalls"], last.encode(), places, int(is_mid_step), first_settings=first_settings, version=1
    )

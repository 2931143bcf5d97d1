"""Finds the loop's state: what has changed among the objects that the script's variables and models reach.

Each object gets a `Node`, which is made anew only when the object has changed. A snapshot is the nodes that
differ from those at the start of the first pass, since a restarted script builds the rest itself.
"""

import collections
import inspect
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from .. import _torch
from .._params.gradients import ShardedParameter
from .._runtime.device import device
from .._runtime.job import say
from .._session import session
from . import kinds, outline, samples, script, serialize, stateful
from .cursor import cursor_of
from .frames import Scope
from .kinds import Kind
from .long import Long
from .nodes import Entry, Heap, Node, path_of, same
from .outline import Outline
from .serialize import Encoded, Tag

MOST_BYTES = 256 << 20
"""Of the tensors and long containers that have changed, but for those of named objects."""

# Something larger that a restarted script makes again is only checked.
_REMADE_BYTES = 4 << 20
_SHORT_ITEMS = 256
_SHORT_TEXT = 4096
_FLAT = frozenset((type(None), bool, int, float))

STREAM_ADVICE = "wrap it where it is made, as in batches = shardkeep.iterator(cycle(loader))"
NEW_ADVICE = "make it before the loop, or pass it to shardkeep.transient() if it holds nothing that matters"
LARGE_ADVICE = "shard it, or name its owner, as in shardkeep.resumable(loader, ema=ema)"


@dataclass
class Moment:
    """When a snapshot is taken."""

    skipped_since: int | None = None
    """The snapshot since which a restart skips the script's code. None if it runs that code again."""
    pass_began: int | None = None
    """The snapshot at the start of the innermost pass, unless this is that one."""
    named: Collection[int] = ()
    """The ids of the objects that passes keep by name."""
    sources: Collection[int] = ()
    """The ids of what the open passes take their items from."""


def note_shard(scopes: list[Scope]) -> None:
    """Notes what cannot have been computed from sharded weights."""
    heap = session[Heap]
    if not heap.tick:
        heap.at_shard = _Walk(heap, Moment(), is_constant=True).run(scopes)


def take(scopes: list[Scope], moment: Moment) -> dict[str, Encoded]:
    heap = session[Heap]
    if heap.baseline is None:
        nodes = _Walk(heap, Moment(), is_constant=not session.has_read_weights).run(scopes)
        heap.baseline = _without_derived(nodes, heap.at_shard) if session.has_read_weights else nodes
        heap.at_shard = {}
    else:
        nodes = _Walk(heap, moment).run(scopes)
    baseline = heap.baseline
    return {
        name: node.encode(baseline.get(name))
        for name, node in nodes.items()
        if node is not baseline.get(name)
    }


def _without_derived(nodes: dict[str, Node], at_shard: dict[str, Node]) -> dict[str, Node]:
    """Leaves out what may have come from the weights, since a restarted script sees newer ones."""
    kept = {}
    for name, node in nodes.items():
        old = at_shard.get(name)
        if node is old or node.kind not in (Kind.TENSOR, Kind.STATEFUL, Kind.LIST, Kind.SET):
            kept[name] = node
        if node is not old and type(node.body) is dict:
            before = old.body if old and type(old.body) is dict else {}
            body = {k: v for k, v in node.body.items() if not isinstance(v, float) or same(v, before.get(k))}
            kept[name] = (
                node if len(body) == len(node.body) else Node(node.kind, node.label, body, node.traits)
            )
    return kept


@dataclass
class _Walk:
    heap: Heap
    moment: Moment
    is_constant: bool = False
    """Whether a restarted script makes all that it finds, so that large things need no copy."""
    nodes: dict[str, Node] = field(default_factory=dict)
    names: set[str] = field(default_factory=set)
    waiting: list[tuple[Entry, Any]] = field(default_factory=list)
    checksums: dict[int, int] = field(default_factory=dict)
    """By id, those that have been read ahead."""
    bytes_left: int = field(default_factory=lambda: MOST_BYTES)
    is_live: bool = True
    epoch: tuple[int, int] = field(default_factory=outline.epoch)

    def run(self, scopes: list[Scope]) -> dict[str, Node]:
        bodies: dict[str, dict[str, Any]] = {}
        heap, unread = self.heap, []
        heap.tick += 1
        for scope in scopes:
            body, live = bodies.setdefault(scope.name, {}), scope.live
            for key, value in list(scope.variables.items()):
                if type(value) in _FLAT:
                    body[key] = value
                elif key.startswith(("__", ".")):
                    continue
                elif live is None or key in live:
                    body[key] = self.visit(value, scope.name, key)
                else:
                    unread.append((scope.name, key, value))
        self.finish()
        self.is_live = False
        for name, key, value in unread:
            if self.may_be_shared(value):
                bodies[name][key] = self.visit(value, name, key)
        self.finish()
        for name, body in bodies.items():
            heap.scopes[name] = self.nodes[name] = self.reuse(
                name, heap.scopes.get(name), Kind.SCOPE, "", body
            )
        heap.forget_unused()
        return self.nodes

    def may_be_shared(self, value: Any) -> bool:
        """Whether a variable that the script will not read again holds something that a library may."""
        entry = self.heap.entry_of(value)
        kind = entry.kind if entry else kinds.kind_of(value)
        if kind in (Kind.TENSOR, Kind.TUPLE, Kind.STREAM):
            return False
        if kind is Kind.VALUE:
            return type(value) not in (str, bytes) or len(value) <= _SHORT_TEXT
        since = self.moment.pass_began
        return since is None or (entry is not None and entry.born <= since)

    def visit(self, value: Any, owner: str, key: Any) -> Any:
        """What stands for `value` in its owner's body."""
        if type(value) in _FLAT:
            return value
        entry = self.heap.entry_of(value)
        if entry is None:
            kind = kinds.kind_of(value)
            if kind is Kind.VALUE and (type(value) not in (str, bytes) or len(value) <= _SHORT_TEXT):
                return value
            if kind is Kind.SHARDED:
                self.heap.weight_shapes.add(value.shape)
                return Tag("sharded", value._stored.id)
            if kind is Kind.TUPLE and len(value) <= _SHORT_ITEMS:
                parts = [self.visit(part, owner, f"{key}.{at}") for at, part in enumerate(value)]
                return Tag("tuple", (serialize.label_of(type(value)), *parts))
            name = f"{owner.rpartition('@')[0] or owner}.{key}@{self.heap.tick}"
            while name in self.names:
                name += "'"
            self.names.add(name)
            entry = self.heap.add(value, name, kind)
        elif isinstance(value, ShardedParameter):  # `shard` has swapped it since.
            del self.heap.entries[id(value)]
            return self.visit(value, owner, key)
        self.reach(entry, value)
        return entry.reference

    def reach(self, entry: Entry, value: Any) -> None:
        if entry.seen != self.heap.tick:
            entry.seen = self.heap.tick
            self.waiting.append((entry, value))

    def finish(self) -> None:
        named, since, transient = (
            self.moment.named,
            self.moment.skipped_since,
            session[script.Script].transient,
        )
        for entry, value in self.by_level():
            if id(value) in transient and script.is_transient(value):
                node = entry.node = self.reuse(entry.name, entry.node, Kind.TRANSIENT, "")
            elif id(value) in named:
                node = self.reuse(entry.name, None, Kind.OTHER, serialize.label_of(type(value)))
            else:
                node = entry.node = self.try_to_observe(entry, value)
            self.nodes[entry.reference.body] = node
            if since is not None and entry.born > since and not kinds.can_make(value, node.kind):
                self.warn(entry, f"a {type(value).__name__} that the loop has made", NEW_ADVICE)

    def by_level(self) -> Iterator[tuple[Entry, Any]]:
        """What is waiting, and what that adds. The host waits for the GPU once a level, not once a tensor."""
        while self.waiting:
            level, self.waiting = self.waiting, []
            if device().type == "cuda":
                # A prefetcher's stream may still be copying the next batch.
                for stream in (value for _, value in level if type(value) is torch.cuda.Stream):
                    stream.synchronize()
                tensors = [value for entry, value in level if entry.kind is Kind.TENSOR]
                read = [t for t in tensors if getattr(t, "is_cuda", False) and _is_read(t, self.heap)]
                self.checksums = dict(zip(map(id, read), samples.checksums(read), strict=True))
            yield from level

    def reuse(
        self, name: str, last: Node | None, kind: Kind, label: str, body: Any = None, **traits: Any
    ) -> Node:
        for known in (last, (self.heap.baseline or {}).get(name)):
            is_equal = known and known.kind is kind and known.traits == traits and same(known.body, body)
            if known and is_equal and (kind is not Kind.DICT or same(list(known.body), list(body))):
                return known
        return Node(kind, label, body, traits)

    def try_to_observe(self, entry: Entry, value: Any) -> Node:
        try:
            return self.outlined(entry, value) or self.observe(entry, value)
        except Exception as error:  # The script never asked for this, so a failure must not end it.
            self.warn(entry, f"which cannot be read ({error!r})", NEW_ADVICE)
            entry.probe = None
            return Node(Kind.LOST, "", NEW_ADVICE)

    def observe(self, entry: Entry, value: Any) -> Node:
        kind, last = entry.kind, entry.node
        if last and kind is Kind.OTHER:
            return last
        name = entry.name
        label = last.label if last else serialize.label_of(type(value))
        match kind:
            case Kind.OTHER | Kind.LOST:
                return last or self.reuse(name, None, kind, label)
            case Kind.OBJECT:
                return self.observe_attributes(entry, kinds.attributes(value), label)
            case Kind.MODULE:
                return self.observe_module(entry, value, label)
            case Kind.TENSOR:
                return self.observe_tensor(entry, value, label)
            case Kind.STATEFUL:
                return self.observe_stateful(entry, value, label)
            case Kind.CURSOR:
                cursor = cursor_of(value)
                source = (
                    self.visit(cursor.source, name, "source")
                    if not isinstance(cursor.source, Iterator)
                    else None
                )
                if last and entry.probe == (id(cursor), cursor.items):
                    return last
                entry.probe = id(cursor), cursor.items
                return Node(kind, label, [source, serialize.encode(vars(cursor.position()))])
            case Kind.STREAM:
                return self.reuse(name, last, self.observe_stream(entry, value), label)
            case Kind.VALUE:
                return last or Node(kind, label, None if self.is_remade(entry, len(value)) else value)
        return self.observe_container(entry, value, label)

    def observe_attributes(self, entry: Entry, state: dict[str, Any], label: str) -> Node:
        name = entry.name
        body = {k: v if type(v) in _FLAT else self.visit(v, name, k) for k, v in state.items()}
        return self.reuse(name, entry.node, entry.kind, label, body)

    def outlined(self, entry: Entry, module: Any) -> Node | None:
        """The node of a module that has not changed."""
        known = entry.probe
        if type(known) is not Outline or known.node is not entry.node or known.epoch != self.epoch:
            return None
        if not known.holds(module, self.heap):
            return None
        for child, _ in known.children:
            self.reach(child, child.get())
        return known.node

    def observe_module(self, entry: Entry, module: nn.Module, label: str) -> Node:
        state = kinds.module_state(module)
        node = self.observe_attributes(entry, state, label)
        entry.probe = Outline.of(module, state, node, self.heap)
        return node

    def is_remade(self, entry: Entry, size: int) -> bool:
        """Whether it is large, and new from code that a restart runs again."""
        most = samples.SMALL_BYTES if self.is_constant else _REMADE_BYTES
        return entry.node is None and self.moment.skipped_since is None and size > most

    def observe_stream(self, entry: Entry, value: Any) -> Kind:
        is_idle = inspect.isgenerator(value) and inspect.getgeneratorstate(value) in (
            "GEN_CREATED",
            "GEN_RUNNING",
        )
        if self.moment.skipped_since is None or is_idle or id(value) in self.moment.sources:
            return Kind.OTHER
        self.warn(entry, "an iterator", STREAM_ADVICE)
        return Kind.STREAM

    def observe_tensor(self, entry: Entry, value: Any, label: str) -> Node:
        checksum = self.checksums.get(id(value))
        last, probe = entry.node, probe_tensor(value, self.heap, checksum)
        if last and entry.probe == probe:
            self.bytes_left -= (
                len(last.body or ()) if last is not (self.heap.baseline or {}).get(entry.name) else 0
            )
            return last
        is_tensor = isinstance(value, torch.Tensor)
        traits = {
            "shape": list(value.shape),
            "checksum": checksum or samples.checksum(value),
            "is_derived": last is None and self.moment.skipped_since is None,
            "is_weight": value.shape in self.heap.weight_shapes and value.ndim > 0,
            "requires_grad": is_tensor and value.requires_grad,
            "has_graph": is_tensor and value.grad_fn is not None,
        }
        entry.probe, body = probe, None
        if not self.is_remade(entry, 0 if traits["is_weight"] and not self.is_constant else value.nbytes):
            if value.nbytes <= max(self.bytes_left, samples.SMALL_BYTES):
                body = serialize.encode([value, _gradient(value)])
                self.bytes_left -= len(body)
            else:
                self.warn_of_size(entry)
        return Node(Kind.TENSOR, label, body, traits)

    def observe_stateful(self, entry: Entry, value: Any, label: str) -> Node:
        state = stateful.found_state(value)
        if state is None:
            entry.kind, entry.node = Kind.OBJECT if kinds.is_sharded_optimizer(value) else Kind.OTHER, None
            return self.observe(entry, value)
        probe = samples.summary(state, reads=True)
        if entry.node and same(entry.probe, probe):
            return entry.node
        size = sum(part.nbytes for part in _torch.tree_leaves(state) if isinstance(part, torch.Tensor))
        entry.probe = probe
        if self.is_constant and self.is_remade(entry, size):
            return Node(Kind.STATEFUL, label)
        if size > max(self.bytes_left, samples.SMALL_BYTES):
            self.warn_of_size(entry)
            return Node(Kind.LOST, label, LARGE_ADVICE)
        self.bytes_left -= size
        traits = {"is_on_gpu": value.device.type == "cuda"} if type(value) is torch.Generator else {}
        return Node(Kind.STATEFUL, label, serialize.encode(state, kinds.unknown), traits)

    def observe_container(self, entry: Entry, value: Any, label: str) -> Node:
        kind, name, last, traits = entry.kind, entry.name, entry.node, _traits(value)
        if kind is Kind.TUPLE or (len(value) > _SHORT_ITEMS and not self.holds_weights(value)):
            return self.observe_long(entry, value, label, traits)
        entry.probe = None
        if kind is Kind.DICT:
            body: Any = {
                k if type(k) is str else self.visit(k, name, "key"): self.visit(v, name, _shown(k))
                for k, v in list(value.items())
            }
        else:
            body = [v if type(v) in _FLAT else self.visit(v, name, at) for at, v in enumerate(list(value))]
        return self.reuse(name, last, kind, label, body, **traits)

    def holds_weights(self, container: Any) -> bool:
        """Such items are updated in place, and others refer to them."""
        first = next(iter(container.values() if isinstance(container, dict) else container))
        is_weight = isinstance(first, torch.Tensor) and first.ndim and first.shape in self.heap.weight_shapes
        if isinstance(container, dict) and isinstance(next(iter(container)), ShardedParameter):
            return True
        return isinstance(first, nn.Module | nn.Parameter) or bool(
            is_weight and len(container) <= 64 * _SHORT_ITEMS
        )

    def observe_long(self, entry: Entry, value: Any, label: str, traits: dict[str, Any]) -> Node:
        last, long = entry.node, entry.probe
        if not isinstance(long, Long):
            long = entry.probe = Long(value)
        elif not long.update(value) and last:
            return last
        traits = {**traits, "is_long": True, "digest": long.digest()}
        is_new = last is None and self.moment.skipped_since is None
        if is_new and (self.is_constant or len(long.items) > 64 * _SHORT_ITEMS):
            return Node(entry.kind, label, None, traits)
        base = (self.heap.baseline or {}).get(entry.name)
        if base and base.traits.get("is_long") and entry.kind is Kind.LIST and (order := long.order()):
            return Node(entry.kind, label, order, traits)
        runs = long.encode(_REMADE_BYTES if is_new else self.bytes_left)
        if runs is None and not is_new:
            self.warn_of_size(entry)
            return Node(Kind.LOST, label, LARGE_ADVICE)
        return Node(entry.kind, label, runs, traits)

    def warn_of_size(self, entry: Entry) -> None:
        self.warn(entry, f"past the {MOST_BYTES >> 20} MiB that are kept without being named", LARGE_ADVICE)

    def warn(self, entry: Entry, what: str, advice: str) -> None:
        path = path_of(entry.name)
        variable = ".".join(path.split(".")[:2])
        if self.is_live and variable not in self.heap.warned:
            self.heap.warned.add(variable)
            say(
                f"warning: a restart cannot put back {path}, {what}, and fails if the script needs it; "
                f"{advice}"
            )


def probe_tensor(value: Any, heap: Heap, checksum: int | None = None) -> Any:
    if not isinstance(value, torch.Tensor):
        return value.shape, samples.checksum(value)
    gradient = _gradient(value)
    return (
        value.shape,
        samples.version(value),
        _is_read(value, heap) and (checksum or samples.checksum(value)),
        gradient is not None and samples.checksum(gradient),
    )


def _is_read(tensor: torch.Tensor, heap: Heap) -> bool:
    # Reading every tensor of a data set would be slow, and those are not written to through `.data`.
    return tensor.numel() <= 4096 or tensor.shape in heap.weight_shapes or type(tensor) is nn.Parameter


def _gradient(value: Any) -> torch.Tensor | None:
    is_trained = isinstance(value, torch.Tensor) and value.requires_grad and value.is_leaf
    return value.grad if is_trained and serialize.is_dense(value.grad) else None


def _traits(container: Any) -> dict[str, Any]:
    if isinstance(container, collections.deque):
        return {"maxlen": container.maxlen}
    if isinstance(container, collections.defaultdict) and (factory := container.default_factory):
        return {"factory": serialize.label_of(factory) if isinstance(factory, type) else ""}
    return {}


def _shown(key: Any) -> Any:
    return key if type(key) in (str, int) else "item"

"""Gives the script's objects the state of a snapshot, in place wherever the restarted script has them."""

import array
import collections
import copy
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from .. import _torch
from .._params.gradients import ShardedParameter
from .._runtime.device import HOST, device
from .._session import session
from . import kinds, rng, samples, serialize, snapshot, stateful
from .cursor import Cursor, Position, attach, cursor_of
from .frames import Scope
from .kinds import Kind
from .long import Long
from .lost import Lost, stop
from .nodes import Entry, Heap, Node, path_of, same
from .serialize import Encoded, Tag, decode

_ABSENT: Any = object()
_CONTAINERS = (Kind.LIST, Kind.SET, Kind.DICT)


def sharded_parameters() -> dict[int, ShardedParameter]:
    found = [p for module in session.modules for p in module.parameters() if isinstance(p, ShardedParameter)]
    return {parameter._stored.id: parameter for parameter in found}


@dataclass
class Restore:
    saved: dict[str, Encoded | None]
    """A node that was left out for its size is None."""
    is_resized: bool
    script_keeps: tuple[type, ...] = ()
    """The types of value that the restarted script has just set itself, and knows better."""
    heap: Heap = field(default_factory=lambda: session[Heap])

    def __post_init__(self) -> None:
        self.known = {entry.name: entry for entry in self.heap.entries.values() if entry.get() is not None}
        self.targets: dict[str, Any] = {}
        self.waiting: collections.deque[tuple[str, Node, Any]] = collections.deque()
        self.parameters = sharded_parameters()
        self.find_class = functools.cache(serialize.find_class)
        self.cursors: list[tuple[str, Node, Any]] = []

    def run(self, scopes: list[Scope]) -> None:
        # Reading items draws on other objects, which are still as they were when it began.
        for name, entry in self.known.items():
            if (
                entry.kind is Kind.CURSOR
                and self.saved.get(name)
                and (node := self.node(name)).kind is Kind.CURSOR
            ):
                _advance(name, node, cursor_of(entry.get()))
        self.fill_scopes(scopes)
        if self.cursors:
            for name, node, source in self.cursors:
                self.make_cursor(name, node, source)
            Restore(self.saved, self.is_resized, self.script_keeps).fill_scopes(scopes)

    def fill_scopes(self, scopes: list[Scope]) -> None:
        for scope in scopes:
            for key, value in self.changes(scope.name, self.node(scope.name), scope.variables):
                scope.assign(key, value)
        while self.waiting:
            self.fill(*self.waiting.popleft())

    def node(self, name: str) -> Node:
        base = (self.heap.baseline or {}).get(name)
        if encoded := self.saved.get(name):
            return Node.decode(encoded, base)
        return base if base and name not in self.saved else Node(Kind.TRANSIENT, "")

    def changes(self, name: str, node: Node, state: Mapping[Any, Any]) -> Iterator[tuple[Any, Any]]:
        """Each attribute or variable that must be set."""
        for key, saved in (node.body or {}).items():
            current = state.get(key, _ABSENT)
            if type(saved) is not Tag and kinds.kind_of(current) is Kind.VALUE:
                if type(current) is type(saved) and same(current, saved):
                    continue
                if isinstance(current, self.script_keeps):
                    self.heap.kept_by_script[name, key] = saved
                if same(self.heap.kept_by_script.get((name, key), _ABSENT), saved):
                    continue
            if (value := self.resolve(saved, current)) is not current:
                yield key, value

    def resolve(self, saved: Any, current: Any = _ABSENT) -> Any:
        """The value that `saved` stands for. `current` is what the script has in its place."""
        if type(saved) is not Tag:
            return saved
        match saved:
            case "ref", name:
                if name not in self.targets:
                    self.targets[name] = self.find(name, self.node(name), current)
                return current if self.targets[name] is _ABSENT else self.targets[name]
            case "sharded", number:
                return self.parameters.get(number, current)
            case "tuple", [label, *parts]:
                olds = current if isinstance(current, tuple) and len(current) == len(parts) else ()
                values = _present(map(self.resolve, parts, olds or [_ABSENT] * len(parts)))
                if olds and all(
                    new is old or _is_equal(new, old) for new, old in zip(values, olds, strict=True)
                ):
                    return current
                return self.make_tuple(label, values)
            case "object", [label, attributes] if (made := self.make_object(label)) is not _ABSENT:
                for key, value in attributes.items():
                    kinds.set_attribute(made, key, value)
                return made
        return Lost(f"the loop has made a {saved.body} within a container; keep tensors and numbers there")

    def find(self, name: str, node: Node, current: Any) -> Any:
        """The object of that name: a known one, one that the script has made again, or a new one."""
        path, entry = path_of(name), self.known.get(name)
        if node.kind is Kind.TRANSIENT:
            return entry.get() if entry else _ABSENT
        if node.kind is Kind.STREAM:
            return self.lose(name, f"nothing shows how far {path} had been read; {snapshot.STREAM_ADVICE}")
        if node.kind is Kind.LOST and node.body:
            return self.lose(name, f"{path} could not be kept; {node.body}")
        target = entry.get() if entry else _ABSENT
        if type(target) is Lost:
            return target
        if not entry and self.is_made_again(node, current):
            target = current
        if node.kind is Kind.TENSOR:
            return self.find_tensor(name, node, target, entry)
        if node.body is None and node.traits.get("is_long") and target is not _ABSENT:
            return self.find_unchanged(name, node, target, entry)
        if target is _ABSENT and node.kind is Kind.CURSOR:
            self.cursors.append((name, node, self.resolve(node.body[0])))
            return _ABSENT
        if target is _ABSENT and (target := self.make(node, current)) is _ABSENT:
            what = node.label.rpartition(".")[2]
            return self.lose(
                name, f"{path} is a {what} from code that is not run again; {snapshot.NEW_ADVICE}"
            )
        if not entry:
            self.heap.add(target, name, kinds.kind_of(target))
        self.waiting.append((name, node, target))
        return target

    def is_made_again(self, node: Node, current: Any) -> bool:
        is_alike = current is not _ABSENT and serialize.label_of(type(current)) == node.label
        is_fixed = node.kind in (Kind.VALUE, Kind.TUPLE) and node.body is not None
        return is_alike and not is_fixed and self.heap.entry_of(current) is None

    def lose(self, name: str, why: str) -> Lost:
        for key in [key for key, entry in self.heap.entries.items() if entry.name == name]:
            self.heap.entries[key].reference = Tag("ref", f"{name}'")
        self.heap.add(lost := Lost(why), name, Kind.LOST).node = Node(Kind.LOST, "")
        return lost

    def find_unchanged(self, name: str, node: Node, target: Any, entry: Entry | None) -> Any:
        """A long container of which only a digest was kept."""
        if entry and name not in self.saved and isinstance(entry.probe, Long):
            if node.kind is not Kind.TUPLE and not same(kinds.items_of(target), entry.probe.first):
                _refill(target, node.kind, entry.probe.first)
            return target
        if not self.is_resized and Long(target).digest() != node.traits["digest"]:
            return self.lose(
                name, f"the script has made another {path_of(name)} than before; seed what it draws on"
            )
        entry = entry or self.heap.add(target, name, node.kind)
        entry.node, entry.probe = node, entry.probe or Long(target)
        return target

    def find_tensor(self, name: str, node: Node, target: Any, entry: Entry | None) -> Any:
        traits, path = node.traits, path_of(name)
        is_there = target is not _ABSENT
        fits = is_there and list(target.shape) == traits["shape"]
        if entry and node is entry.node and entry.probe == snapshot.probe_tensor(target, self.heap):
            return target
        # Other settings, or another number of ranks, give the script other data.
        if (
            is_there
            and traits["is_derived"]
            and not traits["is_weight"]
            and (self.is_resized or (entry and not fits))
        ):
            if not entry:
                self.heap.add(target, name, Kind.TENSOR)
            return target
        if node.body is None:
            if not (fits and samples.checksum(target) == traits["checksum"]):
                advice = (
                    "if it is a copy of weights, make it before shard(); otherwise " + snapshot.LARGE_ADVICE
                )
                return self.lose(name, f"{path} was too large to keep, and is not what it was; {advice}")
        else:
            value, gradient = decode(node.body)
            fits = fits and target.dtype == value.dtype
            if not (fits and _has_same_bytes(target, value)):
                # One that the script has made again may be a view of its data, or part of a graph.
                if fits and (entry or type(target) is nn.Parameter) and not traits["has_graph"]:
                    _write(target, value)
                else:
                    target, entry = _new_tensor(value, node, path), None
            if isinstance(target, torch.Tensor) and target.is_leaf and target.requires_grad:
                target.grad = gradient
        entry = entry or self.heap.add(target, name, Kind.TENSOR)
        entry.node, entry.probe = node, snapshot.probe_tensor(target, self.heap)
        return target

    def make(self, node: Node, current: Any) -> Any:
        """An empty object for `fill`, in place of one from code that is skipped."""
        if node.body is None:
            return _ABSENT
        if node.kind is Kind.VALUE:
            return node.body
        if node.kind is Kind.TUPLE:
            return self.make_tuple(node.label, self.long_items(node, None))
        if node.kind is Kind.OBJECT:
            return self.make_object(node.label)
        if node.kind in _CONTAINERS:
            return self.make_container(node, current)
        if node.label == serialize.label_of(torch.Generator):
            return torch.Generator(device() if node.traits.get("is_on_gpu") else HOST)
        others = (entry.get() for entry in self.known.values())
        model = next((other for other in others if serialize.label_of(type(other)) == node.label), None)
        return copy.deepcopy(model) if isinstance(model, nn.Module) or rng.is_generator(model) else _ABSENT

    def make_tuple(self, label: str, values: list[Any]) -> Any:
        if label == "builtins.frozenset":
            return frozenset(values)
        kind: Any = self.find_class(label, tuple) or tuple
        return kind._make(values) if hasattr(kind, "_make") else kind(values)

    def make_object(self, label: str) -> Any:
        kind: Any = self.find_class(label)
        return kind.__new__(kind) if kind and kinds.is_plain_class(kind) else _ABSENT

    def make_container(self, node: Node, current: Any) -> Any:
        bases = (
            (collections.deque, list) if node.kind is Kind.LIST else (set if node.kind is Kind.SET else dict,)
        )
        kind: Any = next(filter(None, (self.find_class(node.label, base) for base in bases)), None)
        if kind is None:
            return _ABSENT
        made = kind.__new__(kind)
        if "maxlen" in node.traits:
            collections.deque.__init__(made, (), node.traits["maxlen"])
        if "factory" in node.traits:
            factory = self.find_class(node.traits["factory"])
            is_safe = factory in serialize.FACTORIES.values() or (factory and kinds.is_own(factory))
            made.default_factory = factory if is_safe else getattr(current, "default_factory", None)
            return made if made.default_factory else _ABSENT
        return made

    def make_cursor(self, name: str, node: Node, source: Any) -> None:
        """For an iterator that the loop has made, as when the last one ran out."""
        if source is None or source is _ABSENT or type(source) is Lost:
            self.lose(
                name,
                f"{path_of(name)} is an iterator from code that is not run again; {snapshot.STREAM_ADVICE}",
            )
            return
        made: Any = Cursor(source)
        is_cursor = node.label == serialize.label_of(Cursor)
        made.stateful = made.stateful if is_cursor else None
        _advance(name, node, made)
        if not is_cursor:
            attach(made, made := made.open())
        # Nothing else holds it until its variable is set.
        self.targets[name] = made
        self.heap.add(made, name, Kind.CURSOR)

    def fill(self, name: str, node: Node, target: Any) -> None:
        match node.kind:
            case Kind.OBJECT:
                state = kinds.attributes(target)
                for key, value in self.changes(name, node, state):
                    kinds.set_attribute(target, key, value)
                if node.removed is None and kinds.is_plain_class(type(target)):
                    for key in state.keys() - node.body.keys() - {key for _, key in self.heap.kept_by_script}:
                        getattr(target, "__dict__", {}).pop(key, None)
            case Kind.MODULE:
                self.fill_module(name, node, target)
            case Kind.STATEFUL if node.body:
                stateful.load_found(target, node.body)
            case Kind.CURSOR:
                _advance(name, node, cursor_of(target))
            case Kind.LIST | Kind.SET | Kind.DICT if node.traits.get("is_long"):
                entry = self.heap.entry_of(target)
                _refill(target, node.kind, self.long_items(node, entry and entry.probe))
            case Kind.DICT:
                keys = _present(map(self.resolve, node.body))
                olds = [target[key] if key in target else _ABSENT for key in keys]  # noqa: SIM401
                pairs = dict(zip(keys, map(self.resolve, node.body.values(), olds), strict=True))
                pairs = {key: value for key, value in pairs.items() if value is not _ABSENT}
                pairs = pairs if node.removed is None else {**target, **pairs}
                _refill(target, node.kind, kinds.items_of(pairs))
            case Kind.LIST | Kind.SET:
                olds = [*target, *[_ABSENT] * len(node.body)]
                _refill(target, node.kind, _present(map(self.resolve, node.body, olds)))

    def long_items(self, node: Node, long: Any) -> list[Any]:
        if isinstance(node.body, list):
            return [item for run in node.body for item in decode(run, self.resolve)]
        order = array.array("q", decode(node.body))
        if not isinstance(long, Long) or len(long.first) != len(order):
            stop("a list that the loop has shuffled has another length than before")
        return [long.first[place] for place in order]

    def fill_module(self, name: str, node: Node, module: nn.Module) -> None:
        state = kinds.module_state(module)
        if state.get(kinds.HOOKS, 0) != node.body.get(kinds.HOOKS, 0) and node.removed is None:
            stop(f"the loop has added or removed a hook of {path_of(name)}; register it before the loop")
        for key, value in list(self.changes(name, node, state)):
            if key == kinds.EXTRA_STATE:
                module.set_extra_state(decode(Encoded(value), self.resolve))
            elif key.endswith(kinds.TRAINS):
                parameter = _torch.own_parameters(module).get(key.removesuffix(kinds.TRAINS))
                if isinstance(parameter, torch.Tensor):
                    parameter.requires_grad_(value)
            elif key != kinds.HOOKS:
                _set_in_module(module, key, value)


def _set_in_module(module: nn.Module, key: str, value: Any) -> None:
    for table in (_torch.own_parameters(module), _torch.own_buffers(module), _torch.own_modules(module)):
        if key in table:
            table[key] = value
            return
    if isinstance(value, nn.Module | nn.Parameter):
        setattr(module, key, value)
    # What a library makes on first use, it makes again.
    elif type(value) is not Lost or kinds.is_own(type(module)):
        vars(module)[key] = value


def _advance(name: str, node: Node, cursor: Cursor[Any]) -> None:
    saved = Position(**decode(node.body[1]))
    if saved.items != cursor.items:
        size = session.identity.data_world_size
        cursor.go_to(saved, path_of(name), None if saved.data_world_size == size else saved.share(size))


def _present(values: Any) -> list[Any]:
    return [None if value is _ABSENT else value for value in values]


def _is_equal(new: Any, old: Any) -> bool:
    return type(new) is type(old) and type(new) in serialize.IMMUTABLE and new == old


def _refill(target: Any, kind: Kind, items: list[Any]) -> None:
    now = kinds.items_of(target)
    if len(now) == len(items) and all(a is b or _is_equal(a, b) for a, b in zip(items, now, strict=True)):
        return
    if kind is Kind.DICT:
        keys = items[: len(items) // 2]
        if not same(list(target), keys[: len(target)]):
            target.clear()
        for key, value in zip(keys, items[len(keys) :], strict=True):
            target[key] = value
    else:
        target.clear()
        (target.update if kind is Kind.SET else target.extend)(items)


def _has_same_bytes(one: Any, other: Any) -> bool:
    return serialize.encode(one).data.partition(b"\0")[2] == serialize.encode(other).data.partition(b"\0")[2]


def _write(target: Any, value: Any) -> None:
    if isinstance(target, torch.Tensor):
        with torch.inference_mode(target.is_inference()):
            target.detach().copy_(value)
    else:
        target[...] = value


def _new_tensor(value: Any, node: Node, path: str) -> Any:
    if node.label == serialize.label_of(nn.Parameter):
        return nn.Parameter(value, node.traits["requires_grad"])
    if node.traits["has_graph"]:
        why = f"backward() goes through {path}, whose graph needs older weights; compute it again"
        value.requires_grad_().register_hook(lambda _: stop(f"{why} after the step"))
        with torch.enable_grad():
            return value.clone()
    return value.requires_grad_() if node.traits["requires_grad"] else value


def fill_in(scope: Scope, names: frozenset[str], marks: list[dict[str, Encoded | None]]) -> None:
    """Gives some value to what a skipped pass would have assigned, so that the code after it can run."""
    for saved in marks:
        body = Node.decode(encoded, None).body if (encoded := saved.get(scope.name)) else {}
        for key in names & body.keys():
            value = body[key]
            if type(value) is Tag:
                encoded = saved.get(value.body) if value.kind == "ref" else None
                node = Node.decode(encoded, None) if encoded else None
                if not (node and node.kind is Kind.TENSOR and node.body):
                    continue
                value = decode(node.body)[0]
            scope.assign(key, value)
            names -= {key}

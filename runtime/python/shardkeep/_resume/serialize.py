"""Turns nested values into bytes and back. Unlike a pickle, the bytes can hold no code."""

import array
import collections
import contextlib
import datetime
import enum
import json
import pathlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .._native import Error
from .._runtime import safetensors

_COLLECTIONS = {kind.__name__: kind for kind in (tuple, set, frozenset)}
_MAPPINGS = {kind.__name__: kind for kind in (collections.Counter, collections.OrderedDict, dict)}
FACTORIES = {kind.__name__: kind for kind in (bool, int, float, str, list, set, dict)}
_JSON = frozenset((type(None), bool, int, float, str))

# Immutable types, each with the arguments that make a value again.
_SIMPLE: dict[type, Callable[[Any], list[Any]]] = {
    complex: lambda number: [number.real, number.imag],
    range: lambda numbers: [numbers.start, numbers.stop, numbers.step],
    datetime.timedelta: lambda span: [span.days, span.seconds, span.microseconds],
    pathlib.PosixPath: lambda path: [str(path)],
    torch.device: lambda device: [str(device)],
}
IMMUTABLE = frozenset((*_JSON, *_SIMPLE, bytes, datetime.datetime, torch.dtype))


@dataclass(eq=False, slots=True)
class Encoded:
    """A value as it was at one moment. One that lies in several others is stored once."""

    data: bytes
    """JSON, a zero byte, and the bytes of the tensors."""
    children: tuple["Encoded", ...] = ()

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return len(self.data) + sum(map(len, self.children))


class Tag(NamedTuple):
    """Stands for a value that only the caller can make again."""

    kind: str
    body: Any


def label_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def find_class(label: str, base: type = object) -> type | None:
    """It imports nothing."""
    seen: set[int] = set()
    waiting = [base]
    while waiting:
        if label_of(kind := waiting.pop()) == label:
            return kind
        direct: list[type] = type.__subclasses__(kind)
        subclasses = [sub for sub in direct if id(sub) not in seen]
        seen.update(map(id, subclasses))
        waiting += subclasses
    return None


def encode(value: Any, other: Callable[[Any], Tag] | None = None, path: str = "") -> Encoded:
    """`other` is given each value of a type that is not known here."""
    encoder = _Encoder(other)
    text = json.dumps(encoder.encode(value, path), separators=(",", ":")).encode()
    return Encoded(b"".join([text, b"\0", *encoder.raw]), tuple(encoder.children))


def decode(encoded: Encoded, revive: Callable[[Tag], Any] | None = None) -> Any:
    """A new copy of the value. Each `Encoded` that lay in it is still one."""
    end = encoded.data.index(0)
    decoder = _Decoder(memoryview(encoded.data)[end + 1 :], encoded.children, {}, revive)
    return decoder.decode(json.loads(encoded.data[:end]))


def dumps(root: Encoded, named: dict[str, torch.Tensor]) -> bytes:
    """A safetensors file. `named` keeps its names there, for other programs to find."""
    numbers: dict[int, int] = {}
    records: list[bytes] = []
    table = array.array("q")

    def add(encoded: Encoded) -> int:
        if id(encoded) not in numbers:
            children = [add(child) for child in encoded.children]
            table.extend([len(encoded.data), len(children), *children])
            numbers[id(encoded)] = len(records)
            records.append(encoded.data)
        return numbers[id(encoded)]

    add(root)
    joined = torch.frombuffer(bytearray().join(records), dtype=torch.uint8)
    return safetensors.dumps({**named, "records": joined, "table": from_bytes(table.tobytes())})


def loads(data: bytes) -> tuple[Encoded | dict[str, Any], dict[str, torch.Tensor]]:
    """The root and the named tensors. Version 1 of the loop state is a tree of dictionaries."""
    tensors = safetensors.loads(data)
    if "records" not in tensors:
        tree = json.loads(safetensors.to_bytes(tensors["tree"]))
        return _Decoder(memoryview(b""), (), tensors, None).decode(tree), tensors
    joined, table = (safetensors.to_bytes(tensors.pop(name)) for name in ("records", "table"))
    records: list[Encoded] = []
    numbers, start = iter(array.array("q", table)), 0
    for length in numbers:
        children = tuple([records[next(numbers)] for _ in range(next(numbers))])
        records.append(Encoded(joined[start : start + length], children))
        start += length
    return records[-1], tensors


def from_bytes(data: bytes | memoryview) -> torch.Tensor:
    return torch.frombuffer(bytearray().join([data, b"\0"]), dtype=torch.uint8)[:-1]


def is_dense(value: Any) -> bool:
    """Whether it is a tensor whose bytes are all that there is to it."""
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.layout == torch.strided
        and not (value.is_meta or value.is_quantized or value.is_nested)
    )


def is_numeric_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return bool(numpy and isinstance(value, numpy.ndarray | numpy.generic) and value.dtype.kind in "biufc")


class _Encoder:
    """A JSON object always stands for something else, which its one key names."""

    def __init__(self, other: Callable[[Any], Tag] | None) -> None:
        self.other = other
        self.raw: list[bytes] = []
        self.end = 0
        self.children: list[Encoded] = []

    def keep(self, data: bytes) -> list[int]:
        self.raw.append(data)
        self.end += len(data)
        return [self.end - len(data), self.end]

    def each(self, items: Any, path: str) -> list[Any]:
        return [item if type(item) in _JSON else self.encode(item, path) for item in items]

    def encode(self, value: Any, path: str) -> Any:
        kind = type(value)
        if kind in _JSON:
            return value
        if kind is Encoded:
            self.children.append(value)
            return {"packed": len(self.children) - 1}
        if kind is Tag:
            return {"tag": self.each(value, path)}
        if isinstance(value, list):
            return self.each(value, path)
        if isinstance(value, dict):
            return self.encode_mapping(value, path)
        if is_dense(value):
            data, dtype = safetensors.to_bytes(value), str(value.dtype).removeprefix("torch.")
            return {"dense": [self.keep(data), dtype, value.shape, not value.is_cpu]}
        if is_numeric_array(value):
            shape = None if sys.modules["numpy"].isscalar(value) else value.shape
            return {"numpy": [self.keep(value.tobytes()), value.dtype.str, shape]}
        if isinstance(value, enum.Enum):
            return {"enum": [label_of(kind), value.value if isinstance(value, enum.Flag) else value.name]}
        if isinstance(value, str | int | float):
            return value
        if isinstance(value, bytes):
            return {"bytes": self.keep(value)}
        if kind in _SIMPLE:
            return {"simple": [kind.__name__, _SIMPLE[kind](value)]}
        if kind in (datetime.datetime, torch.dtype):
            return {kind.__name__: str(value)}
        if isinstance(value, collections.deque):
            return {"deque": [self.each(value, path), value.maxlen]}
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return {"namedtuple": [kind.__name__, value._fields, self.each(value, path), label_of(kind)]}
        for name, collection in _COLLECTIONS.items():
            if isinstance(value, collection):
                return {name: self.each(value, path)}
        if self.other:
            return self.encode(self.other(value), path)
        raise Error(
            f"the loop's state{path} is a {kind.__name__}, which cannot be kept; use tensors, arrays, "
            "numbers and strings, in lists and dictionaries"
        )

    def encode_mapping(self, value: dict[Any, Any], path: str) -> Any:
        if isinstance(value, collections.defaultdict) and (factory := value.default_factory):
            if factory in FACTORIES.values():
                return {"defaultdict": [factory.__name__, self.encode(dict(value), path)]}
            if self.other:
                return self.encode(self.other(value), path)
            raise Error(
                f"the loop's state{path} is a defaultdict of {factory!r}, which cannot be kept; have "
                "state_dict() give a dict, and load_state_dict() update the defaultdict from it"
            )
        name = next(name for name, mapping in _MAPPINGS.items() if isinstance(value, mapping))
        return {
            name: [
                [
                    self.encode(key, path),
                    item if type(item) in _JSON else self.encode(item, f"{path}[{key!r}]"),
                ]
                for key, item in value.items()
            ]
        }


@dataclass
class _Decoder:
    raw: memoryview
    children: tuple[Encoded, ...]
    tensors: dict[str, torch.Tensor]
    """Version 1 refers to these by name, in place of `raw`."""
    revive: Callable[[Tag], Any] | None

    def __post_init__(self) -> None:
        self.classes: dict[str, Any] = {}

    def find(self, label: str, base: type) -> Any:
        if label not in self.classes:
            self.classes[label] = find_class(label, base)
        return self.classes[label]

    def fetch(self, where: str | list[int]) -> torch.Tensor:
        return self.tensors[where] if isinstance(where, str) else from_bytes(self.raw[where[0] : where[1]])

    def decode(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self.decode(item) for item in value]
        if not isinstance(value, dict):
            return value
        [(kind, body)] = value.items()
        match kind, body:
            case "packed", number:
                return self.children[number]
            case "tag", [name, inner]:
                tag = Tag(name, self.decode(inner))
                return self.revive(tag) if self.revive else tag
            case "tensor", [name, is_on_gpu]:
                return _placed(self.tensors[name], is_on_gpu)
            case "dense", [where, dtype, shape, is_on_gpu]:
                tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
                if tensor.numel():
                    tensor.view(-1).view(torch.uint8).copy_(self.fetch(where))
                return _placed(tensor, is_on_gpu)
            case "numpy", [where, dtype, shape]:
                numbers = self.fetch(where).numpy().view(dtype)
                return numbers[0] if shape is None else numbers.reshape(shape)
            case "bytes", where:
                return safetensors.to_bytes(self.fetch(where))
            case "enum", [label, name]:
                members = self.find(label, enum.Enum)
                return members[name] if isinstance(name, str) else members(name)
            case "simple", [name, arguments]:
                return next(simple for simple in _SIMPLE if simple.__name__ == name)(*arguments)
            case "datetime", text:
                return datetime.datetime.fromisoformat(text)
            case "dtype", text:
                return torch.empty(0, dtype=getattr(torch, text.removeprefix("torch."))).dtype
            case "deque", [items, most]:
                return collections.deque(self.decode(items), most)
            case "namedtuple", [name, fields, items, *label]:
                with contextlib.suppress(AttributeError, IndexError, TypeError):
                    return self.find(label[0], tuple)._make(self.decode(items))
                return collections.namedtuple(name, fields, rename=True)(*self.decode(items))
            case "defaultdict", [factory, items]:
                return collections.defaultdict(FACTORIES[factory], self.decode(items))
        items = self.decode(body)
        return _MAPPINGS[kind](dict(items)) if kind in _MAPPINGS else _COLLECTIONS[kind](items)


def _placed(tensor: torch.Tensor, is_on_gpu: bool) -> torch.Tensor:
    return tensor.to("cuda" if is_on_gpu and torch.cuda.is_initialized() else "cpu")

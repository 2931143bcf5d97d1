"""Turns nested values into a safetensors file and back. Unlike a pickle, it can hold no code."""

import collections
import json
import sys
from typing import Any

import torch

from .._io import safetensors
from .._native import Error

_TREE = "tree"
_COLLECTIONS = {kind.__name__: kind for kind in (tuple, set, frozenset)}
_MAPPINGS = {kind.__name__: kind for kind in (collections.Counter, collections.OrderedDict, dict)}
_FACTORIES = {kind.__name__: kind for kind in (bool, int, float, str, list, set, dict)}


def pack(tree: Any, named: dict[str, torch.Tensor]) -> bytes:
    """`named` keeps its names in the file, for other programs to find."""
    tensors = dict(named)
    tensors[_TREE] = from_bytes(json.dumps(_encode(tree, tensors, "")).encode())
    return safetensors.dumps(tensors)


def unpack(data: bytes) -> tuple[Any, dict[str, torch.Tensor]]:
    tensors = safetensors.loads(data)
    return _decode(json.loads(safetensors.to_bytes(tensors[_TREE])), tensors), tensors


def from_bytes(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data) + b"\0", dtype=torch.uint8)[:-1]


def _encode(value: Any, tensors: dict[str, torch.Tensor], path: str) -> Any:
    """A JSON object always stands for something else, which its one key names."""

    def kept(tensor: torch.Tensor) -> str:
        name = str(len(tensors))
        tensors[name] = tensor
        return name

    def each(items: Any) -> list[Any]:
        return [_encode(item, tensors, path) for item in items]

    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.ndarray | numpy.generic) and value.dtype.kind in "biufc":
        shape = list(value.shape) if isinstance(value, numpy.ndarray) else None
        return {"numpy": [kept(from_bytes(value.tobytes())), value.dtype.str, shape]}
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list):
        return each(value)
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        return {"tensor": [kept(value), value.device.type != "cpu"]}
    if isinstance(value, bytes):
        return {"bytes": kept(from_bytes(value))}
    if isinstance(value, collections.deque):
        return {"deque": [each(value), value.maxlen]}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return {"namedtuple": [type(value).__name__, list(value._fields), each(value)]}
    if isinstance(value, collections.defaultdict) and (factory := value.default_factory):
        if factory not in _FACTORIES.values():
            raise Error(
                f"the loop's state{path} is a defaultdict of {factory!r}, which cannot be kept; have "
                "state_dict() give a dict, and load_state_dict() update the defaultdict from it"
            )
        return {"defaultdict": [factory.__name__, _encode(dict(value), tensors, path)]}
    for name, kind in _COLLECTIONS.items():
        if isinstance(value, kind):
            return {name: each(value)}
    for name, mapping in _MAPPINGS.items():
        if isinstance(value, mapping):
            items = value.items()
            return {name: [[*each([k]), _encode(v, tensors, f"{path}[{k!r}]")] for k, v in items]}
    raise Error(
        f"the loop's state{path} is a {type(value).__name__}, which cannot be kept; use tensors, arrays, "
        "numbers and strings, in lists and dictionaries"
    )


def _decode(value: Any, tensors: dict[str, torch.Tensor]) -> Any:
    if isinstance(value, list):
        return [_decode(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    [(kind, body)] = value.items()
    match kind, body:
        case "tensor", [name, is_on_gpu]:
            return tensors[name].to("cuda" if is_on_gpu and torch.cuda.is_initialized() else "cpu")
        case "numpy", [name, dtype, shape]:
            array = tensors[name].numpy().view(dtype)
            return array[0] if shape is None else array.reshape(shape)
        case "bytes", name:
            return safetensors.to_bytes(tensors[name])
        case "deque", [items, most]:
            return collections.deque(_decode(items, tensors), most)
        case "namedtuple", [name, fields, items]:
            return collections.namedtuple(name, fields, rename=True)(*_decode(items, tensors))
        case "defaultdict", [factory, items]:
            return collections.defaultdict(_FACTORIES[factory], _decode(items, tensors))
    items = _decode(body, tensors)
    return _MAPPINGS[kind](dict(items)) if kind in _MAPPINGS else _COLLECTIONS[kind](items)

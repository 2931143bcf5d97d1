"""Reads and writes safetensors one tensor at a time. The trainer's image need not have the package."""

import ctypes
import functools
import itertools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from .._native import Bucket, Error, find_weights, read_header, write_header
from .device import on_host

Loader = Callable[[str], torch.Tensor]
"""Gives a tensor on a device. On "meta" it reads nothing."""

_DTYPES = {
    "BF16": torch.bfloat16,
    "BOOL": torch.bool,
    "C64": torch.complex64,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "U8": torch.uint8,
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_AS_BYTES = " as bytes of "


def find(source: Path | Bucket) -> dict[str, Loader]:
    """The tensors of a file, an index or a folder."""
    found = source.find_weights() if isinstance(source, Bucket) else find_weights(source)
    read: Any = functools.partial(_download, source) if isinstance(source, Bucket) else _read
    loaders: dict[str, Loader] = {}
    for name, (path, (dtype, shape, start)) in found.items():
        if dtype not in _DTYPES:
            raise Error(f"{name} in {path} has the unsupported type {dtype}; use unquantized weights")
        loaders[name] = functools.partial(read, path, _DTYPES[dtype], shape, start)
    return loaders


def _download(
    bucket: Bucket, url: str, dtype: torch.dtype, shape: list[int], start: int, device: str
) -> torch.Tensor:
    layout = torch.empty(shape, dtype=dtype, device="meta")
    if device == "meta" or not layout.nbytes:
        return torch.empty_like(layout, device=device)
    return torch.frombuffer(bucket.read(url, start, layout.nbytes), dtype=dtype).view(shape).to(device)


def _read(path: Path, dtype: torch.dtype, shape: list[int], start: int, device: str) -> torch.Tensor:
    """It is read, not mapped, so that the file never counts as this process's memory."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if tensor.is_meta:
        return tensor
    try:
        with path.open("rb") as file:
            file.seek(start)
            if file.readinto(_bytes(tensor)) != tensor.nbytes:
                raise OSError("it ends too soon")
    except OSError as error:
        raise Error(f"cannot read {path}: {error}") from error
    return tensor


def can_hold(value: Any) -> bool:
    return getattr(value, "dtype", None) in _DTYPE_NAMES


def dtype_name(name: str, value: Any) -> str:
    if not can_hold(value):
        raise Error(f"safetensors cannot hold {name}; use torch.save(model.state_dict(), ...) instead")
    return _DTYPE_NAMES[value.dtype]


def write(path: Path, layouts: dict[str, Any], values: Iterable[tuple[str, torch.Tensor]]) -> None:
    """`layouts` has each tensor's shape and type. `values` may yield them in any order."""
    header, starts = _header(layouts, 8)
    with path.open("wb") as file:
        file.write(header)
        for name, value in values:
            dense = value.cpu().contiguous()
            file.seek(len(header) + starts[name])
            file.write(_bytes(dense))


def dumps(tensors: dict[str, torch.Tensor]) -> bytes:
    """A whole file. Its header has room to grow, so that its tensors stay where they were in the last."""
    # A type that the format lacks goes as bytes, under a name that says what they are.
    dense = {
        name if t.dtype in _DTYPE_NAMES else f"{name}{_AS_BYTES}{t.dtype}": (
            t if t.dtype in _DTYPE_NAMES else t.contiguous().unsqueeze(-1).view(torch.uint8)
        )
        for name, t in zip(tensors, on_host(list(tensors.values())), strict=True)
    }
    header, starts = _header(dense, 1024)
    return b"".join([header, *(to_bytes(dense[name]) for name in starts)])


def loads(data: bytes) -> dict[str, torch.Tensor]:
    tensors = {}
    for key, (stored_as, shape, start) in read_header(data).items():
        name, _, dtype = key.partition(_AS_BYTES + "torch.")
        tensor = torch.empty(shape, dtype=_DTYPES[stored_as], device="cpu")
        memoryview(_bytes(tensor)).cast("B")[:] = data[start : start + tensor.nbytes]
        tensors[name] = tensor.view(getattr(torch, dtype)).squeeze(-1) if dtype else tensor
    return tensors


def to_bytes(tensor: torch.Tensor) -> bytes:
    dense = tensor.cpu().resolve_conj().resolve_neg().contiguous()
    return ctypes.string_at(dense.data_ptr(), dense.nbytes)


def _header(layouts: dict[str, Any], multiple: int) -> tuple[bytes, dict[str, int]]:
    """All that comes before the data, and where each tensor starts in that, in order."""
    dtypes = {name: dtype_name(name, layout) for name, layout in layouts.items()}
    # Widest first, which keeps every tensor aligned.
    layouts = dict(sorted(layouts.items(), key=lambda item: -item[1].itemsize))
    described = [(name, dtypes[name], list(layout.shape)) for name, layout in layouts.items()]
    starts = itertools.accumulate((layout.nbytes for layout in layouts.values()), initial=0)
    return write_header(described, multiple), dict(zip(layouts, starts, strict=False))


def _bytes(tensor: torch.Tensor) -> "ctypes.Array[ctypes.c_char]":
    return (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())

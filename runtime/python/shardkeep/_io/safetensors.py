"""Reads and writes safetensors one tensor at a time. The trainer's image need not have the package."""

import ctypes
import json
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .._native import Error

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
_MAX_HEADER_BYTES = 100_000_000


@dataclass(frozen=True)
class Entry:
    """One tensor in a file."""

    path: Path
    start: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    def read(self, device: str = "cpu") -> torch.Tensor:
        """It is read, not mapped, so that the file never counts as this process's memory."""
        tensor = torch.empty(self.shape, dtype=self.dtype, device=device)
        if tensor.is_meta:
            return tensor
        try:
            with self.path.open("rb") as file:
                file.seek(self.start)
                if file.readinto(_bytes(tensor)) != tensor.nbytes:
                    raise OSError("it ends too soon")
        except OSError as error:
            raise Error(f"cannot read {self.path}: {error}") from error
        return tensor


def entries(path: Path) -> dict[str, Entry]:
    try:
        with path.open("rb") as file:
            size, header_bytes = os.fstat(file.fileno()).st_size, int.from_bytes(file.read(8), "little")
            if not 0 < header_bytes <= min(size - 8, _MAX_HEADER_BYTES):
                raise ValueError("it has no header; is it a Git LFS pointer, or a PyTorch pickle?")
            header = json.loads(file.read(header_bytes))
        header.pop("__metadata__", None)
        return {name: _entry(path, name, spec, 8 + header_bytes, size) for name, spec in header.items()}
    except OSError as error:
        raise Error(f"cannot read {path}: {error}") from error
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise Error(f"{path} is not a whole safetensors file: {error}") from error


def _entry(path: Path, name: str, spec: Any, base: int, size: int) -> Entry:
    if spec["dtype"] not in _DTYPES:
        raise Error(
            f"{name} in {path} has the type {spec['dtype']}, which is not supported; use unquantized weights"
        )
    dtype, shape, (start, end) = _DTYPES[spec["dtype"]], tuple(spec["shape"]), spec["data_offsets"]
    is_natural = all(type(number) is int and number >= 0 for number in (*shape, start, end))
    if not is_natural or end - start != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"the offsets of {name} do not match its shape")
    if base + end > size:
        raise ValueError(f"it ends before {name} does; copy or download it again")
    return Entry(path, base + start, dtype, shape)


def write(path: Path, layouts: dict[str, Any], values: Iterable[tuple[str, torch.Tensor]]) -> None:
    """`layouts` has each tensor's shape and type. `values` may yield them in any order."""
    for name, layout in layouts.items():
        if getattr(layout, "dtype", None) not in _DTYPE_NAMES:
            raise Error(f"safetensors cannot hold {name}; use torch.save(model.state_dict(), ...) instead")
    header, starts = _header(layouts, 8)
    with path.open("wb") as file:
        file.write(header)
        for name, value in values:
            dense = value.cpu().contiguous()
            file.seek(len(header) + starts[name])
            file.write(_bytes(dense))
        file.flush()
        os.fsync(file.fileno())


def dumps(tensors: dict[str, torch.Tensor]) -> bytes:
    """A whole file. Its header has room to grow, so that its tensors stay where they were in the last."""
    # A type that the format lacks goes as bytes, under a name that says what they are.
    dense = {
        name if t.dtype in _DTYPE_NAMES else f"{name}{_AS_BYTES}{t.dtype}": (
            t if t.dtype in _DTYPE_NAMES else t.contiguous().unsqueeze(-1).view(torch.uint8)
        )
        for name, t in tensors.items()
    }
    header, starts = _header(dense, 1024)
    return b"".join([header, *(to_bytes(dense[name]) for name in starts)])


def loads(data: bytes) -> dict[str, torch.Tensor]:
    base = 8 + int.from_bytes(data[:8], "little")
    tensors = {}
    for key, spec in json.loads(data[8:base]).items():
        if key != "__metadata__":
            (start, end), (name, _, dtype) = spec["data_offsets"], key.partition(_AS_BYTES + "torch.")
            tensor = torch.empty(spec["shape"], dtype=_DTYPES[spec["dtype"]], device="cpu")
            memoryview(_bytes(tensor)).cast("B")[:] = data[base + start : base + end]
            tensors[name] = tensor.view(getattr(torch, dtype)).squeeze(-1) if dtype else tensor
    return tensors


def to_bytes(tensor: torch.Tensor) -> bytes:
    dense = tensor.cpu().resolve_conj().resolve_neg().contiguous()
    return ctypes.string_at(dense.data_ptr(), dense.nbytes)


def _header(layouts: dict[str, Any], multiple: int) -> tuple[bytes, dict[str, int]]:
    """All that comes before the data, and where each tensor starts in that, in order."""
    specs: dict[str, Any] = {}
    end = 0
    # Widest first, which keeps every tensor aligned.
    for name, layout in sorted(layouts.items(), key=lambda item: -item[1].itemsize):
        start, end = end, end + layout.nbytes
        specs[name] = {
            "dtype": _DTYPE_NAMES[layout.dtype],
            "shape": layout.shape,
            "data_offsets": [start, end],
        }
    text = json.dumps({"__metadata__": {"format": "pt"}, **specs}).encode()
    text += b" " * (-len(text) % multiple)
    return len(text).to_bytes(8, "little") + text, {name: s["data_offsets"][0] for name, s in specs.items()}


def _bytes(tensor: torch.Tensor) -> "ctypes.Array[ctypes.c_char]":
    return (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())

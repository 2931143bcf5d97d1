"""Short summaries of values, which show whether one has changed."""

import itertools
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from .. import _torch
from .._runtime import safetensors
from .._runtime.device import on_host
from . import serialize

SMALL_BYTES = 64 << 10
# NumPy does not count writes, so a sample would miss a change to a few elements.
_WHOLE_ARRAY_BYTES = 8 << 20
_SAMPLED_ELEMENTS = 1024


def digest(item: Any) -> int:
    """Of the first numbers of each part of a batch. It is the same in every process."""
    return zlib.crc32(repr(list(itertools.islice(_first_numbers(item), 64))).encode())


def _first_numbers(item: Any) -> Iterator[Any]:
    if isinstance(item, torch.Tensor) and item.is_nested:
        item = item.unbind()
    if isinstance(item, Mapping | list | tuple):
        for part in item.values() if isinstance(item, Mapping) else item:
            yield from _first_numbers(part)
    elif type(item) is torch.Tensor:
        if item.layout == torch.strided and not (item.is_meta or item.is_quantized):
            yield item.flatten()[:256].tolist()
    elif isinstance(item, str | bytes | int | float):
        yield item
    elif type(item).__module__ == "numpy" and hasattr(item, "flat") and not item.dtype.hasobject:
        yield item.flat[:256].tolist()


def checksum(value: Any) -> int:
    """Of a tensor or an array: all of a small one, and a grid of elements in a large one."""
    sample = _sample(value)
    return zlib.crc32(safetensors.to_bytes(sample) if isinstance(value, torch.Tensor) else sample.tobytes())


def checksums(tensors: list[torch.Tensor]) -> list[int]:
    """`checksum` of each, with one wait for the GPU."""
    return [zlib.crc32(safetensors.to_bytes(sample)) for sample in on_host(list(map(_sample, tensors)))]


def _sample(value: Any) -> Any:
    is_tensor = isinstance(value, torch.Tensor)
    value = value.detach() if is_tensor and value.requires_grad else value
    if value.nbytes <= (SMALL_BYTES if is_tensor else _WHOLE_ARRAY_BYTES):
        return value
    each = _SAMPLED_ELEMENTS ** (1 / sum(size > 1 for size in value.shape))
    return value[tuple(slice(None, None, max(1, int(size / each))) for size in value.shape)]


def version(tensor: torch.Tensor) -> tuple[int, int]:
    """It misses a write through `.data`."""
    return tensor.data_ptr(), _torch.version(tensor)


def summary(value: Any, reads: bool, depth: int = 6) -> Any:
    """Is equal as long as nothing in `value` changes. With `reads`, tensors count by their contents."""
    if type(value) in serialize.IMMUTABLE:
        return value
    if serialize.is_dense(value):
        if not reads:
            return version(value)
        return checksum(value), value.nbytes > SMALL_BYTES and version(value)
    if serialize.is_numeric_array(value):
        return checksum(value) if reads or value.nbytes <= SMALL_BYTES else id(value)
    if isinstance(value, dict):
        value = [*value, *value.values()]
    elif not isinstance(value, list | tuple | set | frozenset):
        value = list(getattr(value, "__dict__", {}).values())
    if not depth or {*map(type, value)} <= serialize.IMMUTABLE:
        return tuple(value) if depth else None
    return tuple([summary(item, reads, depth - 1) for item in value])

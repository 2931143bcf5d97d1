"""A custom optimizer's state for one parameter, as the bytes that the sidecars keep.

They are the length of a description, the description, and each tensor's memory. Checkpoints store them.
"""

import functools
import struct
from typing import Any

import torch
from torch.optim import Optimizer

from .. import _torch
from .._native import Error
from .._resume import serialize
from .._resume.serialize import Encoded, Tag
from .._runtime import memory
from .._runtime.device import HOST
from .._runtime.safetensors import to_bytes
from .._runtime.stored import Stored
from .._session import session

State = dict[Any, Any]

_LENGTH = struct.Struct("<Q")
_ALIGN_BYTES = 64


def draft(optimizer: Optimizer, stored: Stored, state: State) -> None:
    """It takes effect with the next step, or with `install`."""
    segments: list[torch.Tensor] = []

    def set_aside(tensor: torch.Tensor) -> Any:
        if not serialize.is_dense(tensor):
            return tensor
        layout = torch.empty_like(tensor, device="meta")
        if layout.stride() != tensor.stride():
            tensor = torch.empty_like(tensor).copy_(tensor)
        segments.append(tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8))
        where = [len(segments) - 1, tensor.dtype, list(tensor.shape), tensor.stride(), not tensor.is_cpu]
        return Tag("tensor", where)

    def describe(value: Any) -> Tag:
        # Such as GaLore's projector: an object that is no more than its attributes.
        kind: Any = type(value)
        if kind.__new__ is object.__new__ and hasattr(value, "__dict__"):
            attributes = _torch.tree_map_only(torch.Tensor, set_aside, vars(value))
            return Tag("object", [serialize.label_of(type(value)), attributes])
        raise Error(
            f"{type(optimizer).__name__} keeps a {type(value).__name__} in its state for {stored.name}, "
            "which cannot be stored; use an optimizer whose state is tensors, numbers and containers of them"
        )

    if state:
        description = _torch.tree_map_only(torch.Tensor, set_aside, dict(state))
        frozen = serialize.encode(description, describe)
        header = serialize.encode([type(optimizer).__name__, [len(s) for s in segments], frozen.data]).data
        segments.insert(0, serialize.from_bytes(_LENGTH.pack(len(header)) + header))
    starts = _starts([len(segment) for segment in segments])
    memory.draft_state(
        stored, session.optimizers[optimizer], dict(zip(starts, segments, strict=False)), starts[-1]
    )


def _starts(lengths: list[int]) -> list[int]:
    """The last is the end."""
    starts = [0]
    for length in lengths:
        starts.append(starts[-1] + -(-length // _ALIGN_BYTES) * _ALIGN_BYTES)
    return starts


def read(
    optimizer: Optimizer, stored: Stored, device: torch.device = HOST, with_scalars: bool = False
) -> State:
    """A copy on `device`. A scalar that was on the host stays there, unless `with_scalars`."""
    data = memory.read_state(stored, session.optimizers[optimizer])
    if not len(data):
        return {}
    end = _LENGTH.size + _LENGTH.unpack(to_bytes(data[: _LENGTH.size]))[0]
    kind, lengths, description = serialize.decode(Encoded(to_bytes(data[_LENGTH.size : end])))
    if kind != type(optimizer).__name__:
        session.client.fail(
            "ModelMismatch",
            f"the job has the state of a {kind} for {stored.name}, but the script now uses a "
            f"{type(optimizer).__name__}; give the job another checkpoint.uri to start afresh",
        )
    starts = _starts([end, *lengths])[1:]

    def revive(tag: Tag) -> Any:
        if tag.kind == "object":
            value: Any = object.__new__(_class_of(tag.body[0]))
            vars(value).update(tag.body[1])
            return value
        index, dtype, shape, strides, was_on_gpu = tag.body
        memory = data[starts[index] : starts[index] + lengths[index]]
        # With a storage of its own, as in plain PyTorch.
        tensor = torch.empty_strided(
            shape, strides, dtype=dtype, device=device if shape or was_on_gpu or with_scalars else HOST
        )
        tensor.as_strided((tensor.numel(),), (1,)).copy_(memory.view(dtype))
        return tensor

    state: State = serialize.decode(Encoded(description), revive)
    return state


@functools.cache
def _class_of(label: str) -> type:
    if (kind := serialize.find_class(label)) is None:
        raise Error(f"the optimizer's state has a {label}, which this process lacks; import it first")
    return kind

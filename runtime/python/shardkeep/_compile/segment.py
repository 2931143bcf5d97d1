"""Runs one compiled graph on its weights' blocks, and lets go of them until its backward."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph

from .. import _torch
from .._native import Error
from .._params import quantized
from .._params.weight import Weight, lease_for
from .._runtime.leases import Lease, is_on_block


class Segment:
    """Takes the graph's own inputs, among which are weights."""

    def __init__(self, compiled: Callable[..., Any], graph: Graph) -> None:
        self._compiled = compiled
        # As by `enable_grad()`, when the caller is inside `no_grad()`.
        switches = graph.find_nodes(op="call_function", target=_torch.SET_GRAD_MODE)
        self._enables_grad = any(node.args[0] for node in switches)

    def __call__(self, *args: Any) -> Any:
        found = {
            at: quantized.weights_in(arg) for at, arg in enumerate(args) if type(arg) is not torch.Tensor
        }
        found = {at: weights for at, weights in found.items() if weights}
        if not found:
            return self._compiled(*args)
        call, inputs = _Call([weight for weights in found.values() for weight in weights]), list(args)
        lease = lease_for(call.weights)
        has_grad = self._enables_grad or torch.is_grad_enabled()
        if trained := [at for at in found if args[at].requires_grad] if has_grad else []:
            with torch.enable_grad():
                plain = _Lend.apply(call, lease, *(args[at] for at in trained))
            for at, tensor in zip(trained, plain, strict=True):
                inputs[at] = tensor
        for at in found.keys() - trained:
            inputs[at] = call.lend(args[at], lease)
        versions = [_torch.version(inputs[at]) for at in found]
        with call.saving() if has_grad else contextlib.nullcontext():
            outputs = self._compiled(*inputs)
        for (at, weights), version in zip(found.items(), versions, strict=True):
            if _torch.version(inputs[at]) != version:
                raise Error(
                    f"a compiled kernel wrote to {weights[0]._stored.name}, which is sharded; let it write "
                    "to a clone(), and on every rank copy_() that into the parameter"
                )
        return [call.public(output) for output in outputs]


class _Lend(torch.autograd.Function):
    """The identity, from weights to plain tensors."""

    @staticmethod
    def forward(ctx: Any, call: "_Call", lease: Lease, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(call.lend(tensor, lease) for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return None, None, *gradients


@dataclass(slots=True)
class _SavedView:
    weight: Weight
    version: int
    dtype: torch.dtype
    geometry: tuple[Any, ...]


class _Call:
    """One run of the graph. Autograd keeps it until backward, so it refers to no lease."""

    def __init__(self, weights: list[Weight]) -> None:
        self.weights = weights
        self._outer = _torch.saved_tensor_hooks()
        self._saved: list[Weight] = []

    def lend(self, tensor: torch.Tensor, lease: Lease) -> torch.Tensor:
        if not isinstance(tensor, Weight):
            lent: torch.Tensor = quantized.with_inner(tensor, lambda inner: self.lend(inner, lease))
            return lent
        plain = lease.tensor(tensor._region)
        vars(plain.untyped_storage())["weight"] = tensor
        return plain

    def saving(self) -> contextlib.AbstractContextManager[Any]:
        if not _torch.can_nest_saved_tensor_hooks():
            return contextlib.nullcontext()
        return torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack)

    def public(self, output: Any) -> Any:
        """A view of a weight is a `Weight`, as it would be outside the graph."""
        weight = _weight_behind(output)
        if weight is None or output.dtype != weight.dtype:
            return output
        base = weight if output.requires_grad else weight.detach()
        return base.as_strided(output.shape, output.stride(), output.storage_offset())

    def _pack(self, tensor: torch.Tensor) -> Any:
        if (weight := _weight_behind(tensor)) is not None:
            self._saved.append(weight)
            geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
            return _SavedView(weight, _torch.version(weight), tensor.dtype, geometry)
        # Activation checkpointing and offloading have hooks of their own.
        return self._outer[0](tensor) if self._outer else (tensor.detach(), _torch.version(tensor))

    def _unpack(self, saved: Any) -> torch.Tensor:
        if isinstance(saved, _SavedView):
            _check_unchanged(saved.weight, saved.version)
            storage = lease_for(self._saved).storage(saved.weight._stored)
            return torch.empty(0, dtype=saved.dtype, device=storage.device).set_(storage, *saved.geometry)
        if not self._outer:
            _check_unchanged(*saved)
        tensor: torch.Tensor = self._outer[1](saved) if self._outer else saved[0]
        return tensor


def _weight_behind(value: Any) -> Weight | None:
    return vars(value.untyped_storage()).get("weight") if is_on_block(value) else None


def _check_unchanged(tensor: torch.Tensor, version: int) -> None:
    """Autograd leaves this to the hooks, if there are any."""
    if _torch.version(tensor) != version:
        raise Error(
            f"a tensor of shape {list(tensor.shape)} that a compiled backward needs has been modified by an "
            "inplace operation; run backward() before that, or change a clone()"
        )

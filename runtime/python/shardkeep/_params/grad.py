"""What a script gets from `p.grad`."""

from collections.abc import Callable
from typing import Any, Protocol

import torch

from .. import _torch
from .._native import Error
from .._runtime.device import device
from .._runtime.stored import Stored
from .._runtime.watchdog import started
from .._session import session
from .._torch import OpOverload, aten
from . import views
from .means import Means


class _Parameter(Protocol):
    _stored: Stored
    _layout: torch.Tensor
    _generation: int
    _was_read_alone: bool
    grad: Any

    def _zero(self) -> None: ...
    def _check_present(self) -> None: ...
    def _prepare_gradient(self, generation: int) -> None: ...
    def _replace_gradient(self, value: torch.Tensor) -> None: ...


class Gradient(views.View):
    """`p.grad`, or a view of it: the mean of all ranks' gradients, in fp32, fetched at each use."""

    parameter: _Parameter
    _generation: int

    @classmethod
    def of(cls, parameter: _Parameter, layout: torch.Tensor | None = None) -> "Gradient":
        layout = parameter._layout if layout is None else layout
        gradient = cls.without_memory(_torch.geometry(layout, torch.float32, device()))
        gradient.parameter, gradient._generation = parameter, parameter._generation
        gradient._stored, gradient._layout = parameter._stored, layout
        return gradient

    @classmethod
    @_torch.outside_graphs
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: OpOverload, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if op is _torch.CAN_ASSIGN_DATA:
            return True
        if op is _torch.UNSCALE:
            raise Error(
                "GradScaler cannot unscale gradients that are summed in the sidecars; remove it and call "
                "shardkeep.backward(loss), which scales the loss if the job's precision is fp16"
            )
        if views.is_collective(op):
            return views.run_collective(op, args, kwargs, Gradient)
        gradients = views.among((*args, *kwargs.values()), Gradient)
        if _torch.is_composite(op, device()):
            return _torch.decompose(op, args, kwargs)
        if views.changes_layout(op) or op in (aten.view.dtype, aten.view_as_complex.default):
            raise Error(f"{op} cannot be done on the gradient of {gradients[0]._stored.name}; clone() it")
        if views.is_view(op):
            return _torch.tree_map_only(torch.Tensor, args[0]._view, op(args[0]._layout, *args[1:], **kwargs))
        shortcut = _SHORTCUTS.get(op) if all(gradient._is_whole() for gradient in gradients) else None
        result = shortcut(_listed(args[0]), *args[1:], **kwargs) if shortcut else NotImplemented
        if result is not NotImplemented:
            return result if isinstance(args[0], list) else result[0] if result else args[0]
        means = _inspect(gradients)
        result, changed = views.run_on_copies(op, args, kwargs, Gradient, lambda g: means.value(g._stored))
        for gradient, value in changed:
            if gradient._stored.id not in means.held:
                gradient.parameter._check_present()
            gradient.parameter._replace_gradient(value)
        return result

    def _view(self, layout: torch.Tensor) -> "Gradient":
        view = Gradient.of(self.parameter, layout)
        view._generation = self._generation
        return view

    def _is_all_of(self, parameter: _Parameter) -> bool:
        is_current = self.parameter is parameter and self._generation == parameter._generation
        return is_current and self._layout.stride() == parameter._layout.stride()

    def _is_whole(self) -> bool:
        ours, whole = self._layout, self._stored.layout
        is_alike = (ours.shape, ours.stride()) == (whole.shape, whole.stride())
        return ours.numel() == whole.numel() and (is_alike or ours.is_contiguous())

    @property
    def data(self) -> torch.Tensor:
        return self

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        self.parameter.grad = value

    def __format__(self, spec: str) -> str:
        return format(self.clone(), spec) if spec else repr(self)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Gradient({self._stored.name}, shape={tuple(self.shape)})"


_torch.allow_foreach(Gradient)


def _listed(value: Any) -> list[torch.Tensor]:
    return value if isinstance(value, list) else [value]


def _zero(tensors: list[torch.Tensor]) -> None:
    for tensor in tensors:
        tensor.parameter._zero() if isinstance(tensor, Gradient) else tensor.zero_()


def _norms(
    tensors: list[torch.Tensor], order: float = 2, *others: Any, dtype: torch.dtype | None = None
) -> Any:
    """The sidecars measure their own parts, so no gradient moves. `others` would be dimensions."""
    if order != 2 or any(other not in (None, False) for other in others):
        return NotImplemented
    means = _inspect(views.among(tensors, Gradient))
    ours = [means.norm(tensor._stored) for tensor in tensors if isinstance(tensor, Gradient)]
    norms = iter(torch.tensor(ours, dtype=dtype or torch.float32, device=device()).unbind())
    return [
        next(norms) if isinstance(t, Gradient) else torch.linalg.vector_norm(t, dtype=dtype) for t in tensors
    ]


def _multiply(tensors: list[torch.Tensor], factor: Any) -> Any:
    """The sidecars only note the factor."""
    gradients = views.among(tensors, Gradient)
    ids = {gradient._stored.id for gradient in gradients}
    if not ids or len(ids) < len(gradients) or (isinstance(factor, torch.Tensor) and factor.ndim):
        return NotImplemented
    _prepare(gradients)
    session.client.scale(list(ids), float(factor), started())
    for tensor in tensors:
        if not isinstance(tensor, Gradient):
            tensor.mul_(factor)


def _divide(tensors: list[torch.Tensor], divisor: Any) -> Any:
    return _multiply(tensors, 1 / divisor) if isinstance(divisor, torch.Tensor) or divisor else NotImplemented


# Each takes a list of tensors in place of the operator's first argument.
_SHORTCUTS: dict[OpOverload, Callable[..., Any]] = {
    aten.zero_.default: _zero,
    _torch.ZERO_EACH: _zero,
    aten.linalg_vector_norm.default: _norms,
    _torch.NORM_OF_EACH: lambda tensors, order=2, dtype=None: _norms(tensors, order, dtype=dtype),
    aten.mul_.Tensor: _multiply,
    aten.div_.Tensor: _divide,
    **dict.fromkeys(_torch.MULTIPLY_EACH, _multiply),
}


def _prepare(gradients: list[Gradient]) -> None:
    for gradient in gradients:
        gradient.parameter._prepare_gradient(gradient._generation)


def _inspect(gradients: list[Gradient]) -> Means:
    _prepare(gradients)
    means = Means.of([gradient._stored for gradient in gradients])
    for gradient in gradients:
        gradient.parameter._was_read_alone |= means.is_alone
    return means

"""Lets fp32 inputs meet narrowed weights.

An input may be a timestep or a position, which the model turns into features in fp32. So it is not cast as it
enters a module, but by each function that needs equal types and is given both. Autocast would also narrow
the products of two fp32 tensors, which a model computes in fp32 on purpose.
"""

import functools
from collections.abc import Callable, Container, Iterable
from typing import Any

import torch
from torch import nn
from torch.fx import Node, map_arg
from torch.overrides import TorchFunctionMode

from .. import _torch
from . import hooks
from .precision import working_dtype
from .weight import Weight

_Rule = Callable[[list[torch.Tensor]], torch.dtype | None]
"""The type in which a function runs, given operands of both types. With None they are left as they are."""


def _narrow(operands: list[torch.Tensor]) -> torch.dtype:
    is_kept_wide = any(isinstance(x, (Weight, nn.Parameter)) and x.dtype == torch.float32 for x in operands)
    return torch.float32 if is_kept_wide else working_dtype()


def _widen(operands: list[torch.Tensor]) -> torch.dtype:
    return torch.float32


def _widen_weights(operands: list[torch.Tensor]) -> torch.dtype | None:
    """PyTorch normalizes a narrow input with fp32 weights, but not the reverse."""
    return torch.float32 if operands[0].dtype == torch.float32 else None


def _as_target(operands: list[torch.Tensor]) -> torch.dtype:
    return operands[0].dtype


_FUNCTIONS: dict[_Rule, str] = {
    _narrow: """
        linear bilinear matmul __matmul__ __rmatmul__ mm bmm mv dot vdot inner addmm addbmm baddbmm addmv
        einsum tensordot linalg_matmul linalg_multi_dot linalg_vecdot _sparse_mm _sparse_addmm spmm
        _grouped_mm conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d conv_tbc prelu
        embedding_bag scaled_dot_product_attention multi_head_attention_forward lstm gru rnn_tanh rnn_relu
        lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
    """,
    _widen: """
        cdist cross linalg_cross lerp complex polar grid_sample cross_entropy nll_loss binary_cross_entropy
        binary_cross_entropy_with_logits mse_loss l1_loss smooth_l1_loss huber_loss soft_margin_loss
        index_add index_copy index_put masked_scatter scatter scatter_add scatter_reduce
    """,
    _widen_weights: "layer_norm group_norm rms_norm instance_norm",
    _as_target: """
        __setitem__ setitem index_add_ index_copy_ index_put_ index_reduce_ masked_scatter_ scatter_
        scatter_add_ scatter_reduce_ addmm_ baddbmm_ lerp_
    """,
}
_RULES = {name: rule for rule, names in _FUNCTIONS.items() for name in names.split()}


class _Casting(TorchFunctionMode):
    """It is on until `module` returns."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    @_torch.not_compiled
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_compiling() and getattr(func, "__name__", "") in _RULES:
            args, kwargs = _cast_operands(func.__name__, args, kwargs)
        return func(*args, **kwargs)


@_torch.outside_graphs
def _cast_operands(function: str, args: Any, kwargs: Any) -> Any:
    dtype = _common_dtype(function, args, kwargs)
    return _cast((args, kwargs), dtype) if dtype else (args, kwargs)


def _may_be_cast(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in (torch.float32, working_dtype())


def _common_dtype(function: str, args: Any, kwargs: Any) -> torch.dtype | None:
    if rule := _RULES.get(function):
        operands = list(filter(_may_be_cast, _tensors((args, kwargs))))
        return rule(operands) if len({x.dtype for x in operands}) > 1 else None
    return None


@functools.cache
def _cast_in_graphs() -> None:
    """Dynamo cannot switch a mode inside a checkpoint or a branch, so the casts become nodes as it traces."""

    def wrap(run: Callable[..., Any]) -> Callable[..., Any]:
        def run_node(tracer: Any, node: Node, args: Any, kwargs: Any, *rest: Any) -> Any:
            if dtype := _common_dtype(str(getattr(node.target, "__name__", node.target)), args, kwargs):
                cast = functools.partial(_cast_node, node, dtype)
                node.args, node.kwargs = map_arg(node.args, cast), map_arg(node.kwargs, cast)
                args, kwargs = _cast((args, kwargs), dtype)
            return run(tracer, node, args, kwargs, *rest)

        return run_node

    _torch.patch("dynamo_node", wrap)


def _cast_node(user: Node, dtype: torch.dtype, operand: Node) -> Node:
    value: Any = operand.meta.get("example_value")
    if not _may_be_cast(value) or value.dtype == dtype:
        return operand
    with user.graph.inserting_before(user):
        cast = user.graph.call_method("to", (operand, dtype))
    cast.meta = user.meta | {"example_value": value.to(dtype)}
    return cast


def _tensors(values: Iterable[Any]) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, tuple | list | dict):
            found += _tensors(value.values() if isinstance(value, dict) else value)
    return found


def _cast(tree: Any, dtype: torch.dtype) -> Any:
    return _torch.tree_map_only(torch.Tensor, lambda x: x.to(dtype) if _may_be_cast(x) else x, tree)


def hook_modules(model: nn.Module, narrowed: Container[torch.Tensor]) -> None:
    """Hooks each module with such weights: any may be called alone, as activation checkpointing does."""
    _cast_in_graphs()
    for module in model.modules():
        is_hooked = any(hook in (_before, _cast_inputs) for hook in _torch.forward_pre_hooks(module))
        if is_hooked or not any(parameter in narrowed for parameter in module.parameters()):
            continue
        # These compare their input's type with their weights' before they call any function.
        if isinstance(module, nn.RNNBase):
            handles = [module.register_forward_pre_hook(_cast_inputs, prepend=True, with_kwargs=True)]
        else:
            handles = [
                module.register_forward_pre_hook(_before, prepend=True, with_kwargs=True),
                module.register_forward_hook(_after, always_call=True),
            ]
        hooks.leave_out_of_copies(handles)


def _cast_inputs(module: nn.Module, args: Any, kwargs: Any) -> Any:
    return _cast((args, kwargs), working_dtype())


@_torch.not_compiled
def _before(module: nn.Module, args: Any, kwargs: Any) -> None:
    if not torch.compiler.is_compiling():
        _enter(module, args, kwargs)


@_torch.not_compiled
def _after(module: nn.Module, args: Any, output: Any) -> None:
    if not torch.compiler.is_compiling():
        _leave(module)


@_torch.outside_graphs
def _enter(module: nn.Module, args: Any, kwargs: Any) -> None:
    if any(x.dtype == torch.float32 for x in _tensors((args, kwargs))):
        owners = [mode.module for mode in _torch.function_modes() if isinstance(mode, _Casting)]
        if not owners or owners[-1] is module:
            _Casting(module).__enter__()  # type: ignore[no-untyped-call]


@_torch.outside_graphs
def _leave(module: nn.Module) -> None:
    for mode in _torch.function_modes()[-1:]:
        if isinstance(mode, _Casting) and mode.module is module:
            mode.__exit__(None, None, None)  # type: ignore[no-untyped-call]

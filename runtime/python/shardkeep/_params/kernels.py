"""Gives weights real memory while code runs that may take their address without calling an operator.

That is an `autograd.Function`, through which any kernel that trains must go, and a module that calls a C++
extension itself.
"""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterable, Iterator
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import torch
from torch import nn

from .. import _torch
from .._session import session
from . import hooks, views
from .scope import Scope, Scopes
from .weight import Weight

_IS_WRAPPED = "_shardkeep_gives_memory"


@functools.cache
def watch_functions() -> None:
    _torch.before_functions(_wrap_function)


def _wrap_function(kind: Any, context: Any) -> None:
    """`apply` may have been looked up long ago, but the methods that it calls are looked up each time."""
    if kind.__module__.partition(".")[0] in ("torch", "shardkeep"):
        return
    for name in ("forward", "backward"):
        method = inspect.getattr_static(kind, name)
        function = getattr(method, "__func__", method)
        if not hasattr(function, _IS_WRAPPED) and method is not inspect.getattr_static(
            torch.autograd.Function, name
        ):
            binding = classmethod if isinstance(method, classmethod) else staticmethod
            setattr(kind, name, binding(_with_memory(function)))
    context.saved_tensors = property(_saved_tensors)


def _with_memory(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        with _enter(args, kwargs):
            return function(*args, **kwargs)

    setattr(call, _IS_WRAPPED, True)
    return _torch.not_compiled(call)


@_torch.outside_graphs
def _enter(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Scope:
    contexts = (arg for arg in args[:2] if isinstance(arg, torch.autograd.function.FunctionCtx))
    kept = [value for context in contexts for value in vars(context).values()]
    return Scope(views.among((args, *kwargs.values(), kept), Weight))


@_torch.outside_graphs
def _saved_tensors(context: Any) -> Any:
    tensors = _torch.SAVED_TENSORS.__get__(context)
    if scopes := session[Scopes].open:
        scopes[-1].add(views.among(tensors, Weight))
    return tensors


class _Calls(threading.local):
    """The hooked modules that this thread is in."""

    def __init__(self) -> None:
        self.modules: list[tuple[nn.Module, Scope, int]] = []
        """Each with the number of the first node that autograd makes in it."""


def hook_modules(model: nn.Module) -> None:
    for module in model.modules():
        calls = _calls_extension(type(module).forward) or any(map(_is_extension, vars(module).values()))
        if calls and _before not in _torch.forward_pre_hooks(module):
            before = module.register_forward_pre_hook(_before)
            hooks.leave_out_of_copies([before, module.register_forward_hook(_after, always_call=True)])


@_torch.outside_graphs
def _before(module: nn.Module, args: Any) -> None:
    # Blocks in a container have calls of their own, and together may not fit.
    children = [child for child in module.children() if not isinstance(child, nn.ModuleList | nn.Sequential)]
    parameters = [p for owner in (module, *children) for p in owner.parameters(recurse=False)]
    scope = Scope(views.among(parameters, Weight))
    session[_Calls].modules.append((module, scope, _torch.next_node_number()))


@_torch.outside_graphs
def _after(module: nn.Module, args: Any, output: Any) -> None:
    modules = session[_Calls].modules
    if modules and modules[-1][0] is module:
        _, scope, first = modules.pop()
        scope.close()
        for node in _cpp_functions(output, first):
            _reopen_in(node, scope.weights)


def _cpp_functions(output: Any, first: int) -> list[Any]:
    """The nodes of `torch::autograd::Function` that lead to `output`, from number `first` on."""
    waiting, seen = [getattr(value, "grad_fn", None) for value in _torch.tree_leaves(output)], set()
    while waiting:
        if (node := waiting.pop()) and node not in seen and _torch.node_number(node) >= first:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return [node for node in seen if "CppNode" in node.name()]


def _reopen_in(node: Any, weights: list[views.View]) -> None:
    """What it has saved is among these."""
    scopes: list[Scope] = []
    node.register_prehook(lambda _: scopes.append(Scope(weights)))
    node.register_hook(lambda *_: scopes.pop().close())


@functools.cache
def _calls_extension(function: Any) -> bool:
    """Whether it names a function of a C++ extension, or a Python function that does."""
    waiting, seen = [function], set()
    while waiting:
        value = waiting.pop()
        if isinstance(value, BuiltinFunctionType) and _is_extension(value):
            return True
        if isinstance(value, FunctionType) and value not in seen:
            seen.add(value)
            waiting += _named_by(value)
    return False


def _named_by(function: FunctionType) -> Iterator[Any]:
    if wrapped := vars(function).get("__wrapped__"):
        yield wrapped
    if _is_torchs(function):
        return
    names = function.__code__.co_names
    values = [function.__globals__.get(name) for name in names]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # It is not assigned yet.
            values.append(cell.cell_contents)
    for value in values:
        yield from map(vars(value).get, names) if isinstance(value, ModuleType) else [value]


def _is_extension(value: Any) -> bool:
    """pybind11 writes the types of a function's arguments into its docstring."""
    values: Iterable[Any] = vars(value).values() if isinstance(value, ModuleType) else [value]
    functions = (
        value for value in values if isinstance(value, BuiltinFunctionType) and not _is_torchs(value)
    )
    return any("torch.Tensor" in (function.__doc__ or "").partition("\n")[0] for function in functions)


def _is_torchs(function: Any) -> bool:
    return (function.__module__ or "torch").partition(".")[0] == "torch"

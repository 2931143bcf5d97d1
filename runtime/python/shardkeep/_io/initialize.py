"""Gives a sharded model its first values, one module at a time."""

import contextlib
from collections.abc import Callable, Container, Iterator
from typing import Any

import torch
from torch import nn

from .. import _torch
from .._native import Error
from .._params.gradients import ShardedParameter
from .._runtime import memory
from .._session import session
from . import pretrained
from .empty import CONSTANT

Rule = Callable[[Any], Any]

_BLANK_BYTE = 0xAB


def run(model: nn.Module, init: Rule | bool, new: list[ShardedParameter], empty: set[Any]) -> None:
    """Every rank must call it. Of the `new` parameters, those that are `empty` have had no values."""
    blank = _make_buffers(model)
    # The loop's state has the random generators as the first call of `shard` left them.
    if not (blank or session.shard_calls) and all(memory.is_replayed(p._stored) for p in new):
        return
    for parameter in new:
        vars(parameter).pop(pretrained.INITIALIZED, None)
    with torch.random.fork_rng([]):
        seed = int(torch.randint(1 << 40, (), device="cpu")) + (session.shard_calls << 40)
    order, drawn = list(_in_order(model, init, None)), frozenset(empty)
    empty, unfinished = set(empty), {}

    def fill(module: nn.Module, seed: int | None, rule: Rule | None) -> None:
        held: dict[str, Any] = _torch.own_parameters(module)
        own = {name: p for name, p in held.items() if isinstance(p, ShardedParameter)}
        values = {p: nn.Parameter(_first_value(p, p in empty), p.requires_grad) for p in own.values()}
        is_new = not empty.isdisjoint(values) or not blank.isdisjoint(module.buffers(recurse=False))
        with _holding([module], values):
            if seed is not None and (is_new or (not own and not drawn.isdisjoint(module.parameters()))):
                _reset(module, seed, drawn)
            if rule:
                rule(module)
            results = {p: held[name] for name, p in own.items()}
        for parameter, value in results.items():
            if value is None or value.shape != parameter.shape:
                raise Error(f"init= has changed the shape of {parameter._stored.name}")
            memory.write(parameter._stored, parameter._own(value.detach()))
            unfinished[parameter] = _is_blank(value)
        empty.difference_update(values)

    # Constructors come before the rule. That takes a round of its own only where one can reach its children.
    parents = [module for module, _ in order if _reset_of(module) and list(module.children())]
    early = {inner for parent in parents for inner in parent.modules()}
    with torch.no_grad():
        for index, (module, _) in enumerate(order):
            if module in early:
                fill(module, seed + index, None)
        for index, (module, rule) in enumerate(order):
            fill(module, None if module in early else seed + index, rule)
    # A module may have filled a parameter of its child.
    names = [p._stored.name for p, was in unfinished.items() if was and _is_blank(_read(p))]
    names += [name for name, tensor in _kept(model) if tensor in blank and _is_blank(tensor)]
    names += [parameter._stored.name for parameter in empty]
    if names:
        raise Error(
            f"{names[0]} has no value after init=, or has NaNs; have the function set it, or give its module "
            "a reset_parameters() that does"
        )


def _in_order(
    module: nn.Module, init: Rule | bool, inherited: Rule | None
) -> Iterator[tuple[nn.Module, Rule]]:
    """As `Module.apply` goes. With `init=True`, a module's rule is that of the nearest transformers model."""
    rule = init if callable(init) else pretrained.first_values(module) or inherited
    for child in module.children():
        yield from _in_order(child, init, rule)
    yield module, rule or (lambda _: None)


def _reset_of(module: nn.Module) -> Callable[[], Any] | None:
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def _reset(module: nn.Module, seed: int, drawn: Container[Any]) -> None:
    """What the constructor would have left. It draws apart, so that the rule's draws are those of `apply`."""
    if reset := _reset_of(module):
        # A child that came with values keeps them.
        others = {p for p in module.parameters() if isinstance(p, ShardedParameter) and p not in drawn}
        hollow = {p: nn.Parameter(torch.empty(p.shape, device="meta")) for p in others}
        with torch.random.fork_rng([]), _holding(list(module.modules()), hollow):
            torch.default_generator.manual_seed(seed)
            reset()


@contextlib.contextmanager
def _holding(modules: list[nn.Module], values: dict[Any, nn.Parameter]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for held in map(_torch.own_parameters, modules):
            sharded = {name: p for name, p in held.items() if p in values}
            undo.callback(held.update, sharded)
            held.update({name: values[p] for name, p in sharded.items()})
        yield


def _first_value(parameter: ShardedParameter, is_empty: bool) -> torch.Tensor:
    if not is_empty:
        return _read(parameter)
    value = torch.empty_strided(
        parameter.shape, parameter.stride(), dtype=parameter._original_dtype, device="cpu"
    )
    return value.fill_(vars(parameter)[CONSTANT]) if CONSTANT in vars(parameter) else _blank(value)


def _read(parameter: ShardedParameter) -> torch.Tensor:
    value: Any = parameter._public(parameter._original())
    whole: torch.Tensor = value.full_tensor() if _torch.is_dtensor(value) else value
    return whole.cpu()


def _kept(model: nn.Module) -> list[tuple[str, torch.Tensor]]:
    tensors = (*model.named_buffers(), *model.named_parameters())
    return [(name, tensor) for name, tensor in tensors if not isinstance(tensor, ShardedParameter)]


def _make_buffers(model: nn.Module) -> set[torch.Tensor]:
    """Gives memory to those on the meta device, and returns them."""
    hollow = {tensor for _, tensor in _kept(model) if tensor.is_meta}
    for tensor in hollow:
        real = _blank(torch.empty_like(tensor, device="cpu"))
        torch.utils.swap_tensors(tensor, _torch.as_subclass(type(tensor), real, tensor.requires_grad))
    return hollow


def _blank(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor.fill_(torch.nan)
    tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).fill_(_BLANK_BYTE)
    return tensor


def _is_blank(tensor: torch.Tensor) -> bool:
    if tensor.is_floating_point() or tensor.is_complex():
        return bool(tensor.isnan().any())
    return tensor.numel() > 0 and bool((tensor.flatten().view(torch.uint8) == _BLANK_BYTE).all())

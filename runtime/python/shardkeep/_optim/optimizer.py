"""Makes an optimizer's steps transactions. The sidecars compute those of AdamW, Adam and SGD themselves."""

import functools
import itertools
import json
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import SGD, AdamW, Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .. import _torch
from .._history import table as history
from .._native import Error
from .._params import gradients, lost_writes
from .._params.gradients import ShardedParameter
from .._resume import loop
from .._runtime import addresses, memory, standby
from .._runtime.device import device
from .._runtime.watchdog import started
from .._session import session
from . import custom, garbage, moments, skips, unsharded
from .stand_ins import parameters as _parameters

_Group = dict[str, Any]


class _Stepped(set[int]):
    """The numbers of the optimizers that have stepped in this process."""


def check(optimizer: object) -> Optimizer:
    """Raises unless its steps can be exactly those of plain PyTorch."""
    if not isinstance(optimizer, Optimizer):
        raise Error(
            f"shard() takes a torch.optim.Optimizer or a list of them, not a {type(optimizer).__name__}"
        )
    if not _is_fused(optimizer):
        custom.check(optimizer)
    for group in optimizer.param_groups:
        _rule(optimizer, group)
    return optimizer


def _is_fused(optimizer: Optimizer) -> bool:
    if optimizer in session.optimizers:
        return not custom.of(optimizer)
    return type(optimizer) in moments.NAMES and not any(g.get("amsgrad") for g in optimizer.param_groups)


def moment_count(optimizer: Optimizer) -> int:
    """How many arrays of state the sidecars' own kernels keep for each weight."""
    if not _is_fused(optimizer) or not any(group.get("momentum", True) for group in optimizer.param_groups):
        return 0
    return len(moments.NAMES[type(optimizer)])


def _rule(optimizer: Optimizer, group: _Group) -> dict[str, Any] | None:
    if group.get("differentiable"):
        raise Error("the optimizer option differentiable=True is not supported; leave it off")
    if not _is_fused(optimizer):
        return None
    if group.get("amsgrad"):
        raise Error("the optimizer option amsgrad=True cannot be turned on after shard(); set it before")

    def number(name: str, value: Any) -> float:
        if not math.isfinite(value):
            raise Error(f"the optimizer's {name} is {value}; it must be finite")
        return float(value)

    def numbers(*names: str) -> dict[str, Any]:
        shared = {name: number(name, group[name]) for name in ("lr", "weight_decay", *names)}
        return {**shared, "maximize": bool(group["maximize"])}

    if type(optimizer) is SGD:
        return {"Sgd": {**numbers("momentum", "dampening"), "nesterov": bool(group["nesterov"])}}
    is_decoupled = bool(group.get("decoupled_weight_decay", type(optimizer) is AdamW))
    betas = [number("betas", beta) for beta in group["betas"]]
    return {"Adam": {**numbers("eps"), "betas": betas, "decoupled_weight_decay": is_decoupled}}


def attach(optimizer: Optimizer) -> None:
    """Takes over an optimizer whose parameters are sharded, with any state that it has."""
    is_fused, is_new = _is_fused(optimizer), optimizer not in session.optimizers
    if is_new:
        session.optimizers[optimizer] = next(session.optimizer_numbers)
        optimizer.register_step_post_hook(_after_step)
    _note_holder(optimizer)
    if not is_fused:
        custom.attach(optimizer)
    if not (is_fused and is_new):
        return
    for parameter in _parameters(optimizer):
        _write_state(optimizer, parameter, optimizer.state.pop(parameter, {}))
    moments.seal(optimizer)
    optimizer.register_state_dict_post_hook(_add_state, prepend=True)
    optimizer.register_load_state_dict_pre_hook(_take_state)
    optimizer.register_load_state_dict_post_hook(moments.seal_afresh, prepend=True)


def release(parameters: set[ShardedParameter]) -> list[Optimizer]:
    """Drops the state of parameters that are about to change their shape, and returns their optimizers."""
    holders = [one for one in session.optimizers if not parameters.isdisjoint(_parameters(one))]
    for parameter in parameters if holders else ():
        if parameter._consumed_in >= 0:
            raise Error(
                f"the optimizer has state for {parameter._stored.name} in its old shape; resize the model "
                "before the first step, or delete the optimizer first and make a new one"
            )
    for optimizer, parameter in itertools.product(holders, parameters):
        if _is_fused(optimizer):
            optimizer.state.pop(parameter, None)
    return holders


@functools.cache
def intercept_steps() -> None:
    # On every optimizer, to catch one that `shard` was not given.
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(unsharded.report_step)
    skips.watch_exit()


@_torch.outside_graphs
def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Steps inside the closure. The optimizer's own code then finds no gradients, and does nothing."""
    if (own := custom.of(optimizer)) and own.is_running:
        return None
    if own and not own.is_entered:
        raise Error("call optimizer.step() itself, not its class's or one that was looked up before shard()")
    if not any(group["params"] for group in optimizer.param_groups):
        _refuse_empty()
    if optimizer not in session.optimizers:
        for parameter in _parameters(optimizer):
            raise Error(
                f"this optimizer holds {parameter._stored.name}, which is sharded, but was not given to "
                "shardkeep; call shardkeep.shard(model, optimizer) with it"
            )
        return None
    closure: Callable[[], Any] | None = args[1] if len(args) > 1 else kwargs.get("closure")

    @_torch.outside_graphs
    def step() -> Any:
        loss = closure() if closure else None
        _step(optimizer, custom.own_step(optimizer, loss, args[1:], kwargs))
        return loss

    return (optimizer, step), {}


def _refuse_empty() -> None:
    """An optimizer of the parameters that require gradients is empty if `shard` has frozen them all."""
    for module in session.modules:
        for parameter in _awaiting_optimizer(module):
            raise Error(
                f"this optimizer has no parameters, and {parameter._stored.name} is frozen because shard() "
                "was given no optimizer; make the optimizer first, and call shardkeep.shard(model, optimizer)"
            )


def _awaiting_optimizer(module: nn.Module) -> list[ShardedParameter]:
    """The parameters that are frozen only because `shard` had no optimizer for them."""
    return [p for p in module.parameters() if isinstance(p, ShardedParameter) and p._awaits_optimizer]


def thaw_model(model: nn.Module) -> None:
    """For a trainer that makes its optimizer of the parameters that require gradients."""
    waiting = _awaiting_optimizer(model)
    if waiting and any(parameter.requires_grad for parameter in model.parameters()):
        raise Error(
            f"{waiting[0]._stored.name} is frozen only because shard() was given no optimizer, beside "
            "parameters that are trained; call requires_grad_(True) on its module to train it too, or else "
            "requires_grad_(False)"
        )
    thaw(waiting)


def thaw(parameters: Iterable[torch.Tensor]) -> None:
    """Every rank must call it."""
    waiting = [p for p in parameters if isinstance(p, ShardedParameter) and p._awaits_optimizer]
    for parameter in waiting:
        parameter.requires_grad_(True)
        parameter._stored.is_trained = True
    memory.widen(parameter._stored for parameter in waiting)


def _step(optimizer: Optimizer, own_step: Callable[[], Any]) -> None:
    groups = []
    for group in optimizer.param_groups:
        ids = [p._stored.id for p in group["params"] if isinstance(p, ShardedParameter)]
        if len(ids) < len(group["params"]) and any(map(_is_left_out, group["params"])):
            raise Error(
                "the optimizer has a parameter that is not sharded; call shardkeep.shard() again to add it"
            )
        if len(set(ids)) < len(ids):
            raise Error("the optimizer has a parameter twice in one group; list each once")
        groups.append((ids, json.dumps(_rule(optimizer, group))))
    number, parameters = session.optimizers[optimizer], _parameters(optimizer)
    _note_holder(optimizer)
    _refuse_spent(number, parameters)
    if not (own := custom.of(optimizer)):
        moments.seal(optimizer)
    lost_writes.check()
    garbage.release()
    # First, since it changes settings that the loop's state has.
    if own and not session.is_replaying:
        gradients.settle(parameters)
        custom.compute(own, own_step)
    if (opens_iteration := loop.begin_step(optimizer)) is None:
        return gradients.consume(parameters)
    if number not in session[_Stepped]:
        session[_Stepped].add(number)
        standby.list_imports()
        if device().type == "cuda":
            # The sidecar is about to allocate the moments.
            torch.cuda.empty_cache()
    gradients.settle(parameters)
    before = session.client.clock()
    with addresses.changing(parameter._stored for parameter in parameters):
        with history.committing():
            session.client.step(number, groups, opens_iteration, started())
        gradients.consume(parameters)
        loop.end_step()
    skips.note_step(number, before, session.client.clock())


def _is_left_out(parameter: torch.Tensor) -> bool:
    return not isinstance(parameter, ShardedParameter) and parameter.requires_grad and parameter.numel() > 0


def _note_holder(optimizer: Optimizer) -> None:
    number = session.optimizers[optimizer]
    for parameter in _parameters(optimizer):
        if number not in parameter._optimizers:
            parameter._optimizers |= {number}


@_torch.outside_graphs
def _after_step(optimizer: Optimizer, *_: Any) -> None:
    """In plain PyTorch the gradients would still be there, to be zeroed or for another optimizer."""
    number = session.optimizers[optimizer]
    for parameter in _parameters(optimizer):
        parameter._is_stepping = False
        if len(parameter._optimizers) > 1 and parameter.requires_grad:
            parameter._spent_by = number


def _refuse_spent(number: int, parameters: list[ShardedParameter]) -> None:
    for parameter in parameters:
        if parameter._spent_by not in (None, number):
            raise Error(
                f"{parameter._stored.name} is in two optimizers, and the other's step has used up its "
                "gradient; give it to only one, or call zero_grad() and backward() between their steps"
            )


def _keyed(optimizer: Optimizer, state_dict: dict[str, Any]) -> list[tuple[int, ShardedParameter]]:
    """Each sharded parameter with its key in `state_dict`."""
    keys = [group["params"] for group in state_dict["param_groups"]]
    parameters = [group["params"] for group in optimizer.param_groups]
    if list(map(len, keys)) != list(map(len, parameters)):
        raise Error("the optimizer's parameter groups differ in number or size from those of the state_dict")
    pairs = zip(itertools.chain(*keys), itertools.chain(*parameters), strict=True)
    return [(key, parameter) for key, parameter in pairs if isinstance(parameter, ShardedParameter)]


def _add_state(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    moments.seal(optimizer)
    for key, parameter in _keyed(optimizer, state_dict):
        found = state_dict["state"].pop(key, {})
        state = {name: value for name, value in found.items() if not isinstance(value, moments.Sealed)}
        for index, name in enumerate(moments.NAMES[type(optimizer)]):
            moment = (session.optimizers[optimizer], index)
            value, steps = memory.read(parameter._stored, torch.float32, moment)
            if steps:
                state |= {} if type(optimizer) is SGD else {"step": torch.tensor(float(steps))}
                state[name] = parameter._public(lost_writes.watched(value, parameter._stored, moment))
        if state:
            state_dict["state"][key] = state
    # `dcp.load` fills only the keys that it is given. PyTorch makes them with a step at a learning rate of 0.
    if not state_dict["state"] and _torch.is_in_distributed_checkpoint():
        for key, parameter in _keyed(optimizer, state_dict):
            if parameter.requires_grad and (state := moments.zeros(optimizer, parameter)):
                state_dict["state"][key] = state


def _take_state(optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
    """Loads the moments before PyTorch can round them to the type of the working weights."""
    for group in state_dict["param_groups"]:
        _rule(optimizer, group)
    for key, parameter in _keyed(optimizer, state_dict):
        _write_state(optimizer, parameter, state_dict["state"].get(key, {}), replaces=True)
    return {**state_dict, "state": {}}


def _write_state(
    optimizer: Optimizer, parameter: ShardedParameter, state: dict[str, Any], replaces: bool = False
) -> None:
    for index, name in enumerate(moments.NAMES[type(optimizer)]):
        moment = (session.optimizers[optimizer], index)
        lost_writes.forget(parameter._stored, moment)
        if state.get(name) is not None:
            memory.write(parameter._stored, parameter._own(state[name]), moment, int(state.get("step", 1)))
        elif replaces and parameter._stored.is_trained:
            memory.write(parameter._stored, torch.zeros(()), moment, 0)

"""Has the trainers compute the steps of an optimizer that the sidecars have no kernel for.

Each parameter goes whole to one rank, which runs the optimizer's own code on it and sends the results to the
sidecars. They put all results into effect when the step commits.
"""

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import LBFGS, Optimizer, SparseAdam

from .. import _torch
from .._native import Error
from .._params.gradients import ShardedParameter
from .._params.means import Means
from .._resume import samples
from .._resume import state as loop_state
from .._runtime import memory
from .._runtime.device import device
from .._runtime.job import say
from .._runtime.watchdog import started
from .._session import session
from . import blobs, runs, stand_ins
from .custom_state import StateView, make_plain, refuse_change
from .runs import Division, Runner
from .stand_ins import Key, Shared


@dataclass
class Custom:
    view: StateView
    is_entered: bool = False
    """Whether the script is in our `step`."""
    is_running: bool = False
    """Whether the optimizer's own code is."""
    division: Division = Division.WHOLE
    tried: tuple[list[int], list[set[str]]] | None = None
    """The tensors that were trained when `division` was found, and each group's settings that were on."""
    changed: set[Key] = field(default_factory=set)
    """The shared values that steps have changed, which a restart must put back."""

    def save(self) -> bytes:
        values = stand_ins.shared(self.view.optimizer, self.view.others)
        return stand_ins.encode(self.view.optimizer, {k: v for k, v in values.items() if k in self.changed})

    def load(self, data: bytes) -> None:
        values = stand_ins.decode(self.view.optimizer, data)
        stand_ins.update(self.view.optimizer, self.view.others, values)
        self.changed |= values.keys()


class _Customs(weakref.WeakKeyDictionary[Optimizer, Custom]):
    """Those that are attached."""


def of(optimizer: Optimizer) -> Custom | None:
    return session[_Customs].get(optimizer)


def check(optimizer: Optimizer) -> None:
    name = type(optimizer).__name__
    if isinstance(optimizer, LBFGS):
        raise Error(f"{name} is not supported: it runs the model again between changes of the weights")
    if isinstance(optimizer, SparseAdam):
        raise Error(f"{name} is not supported, since sparse gradients are summed densely; use Adam")
    attributes = [value for key, value in vars(optimizer).items() if key != "state"]
    for inner in (leaf for leaf in _torch.tree_leaves(attributes) if isinstance(leaf, Optimizer)):
        raise Error(
            f"{name} wraps a {type(inner).__name__}, which is not supported; give shard() the inner "
            "optimizer, or a list of them"
        )


def attach(optimizer: Optimizer) -> None:
    """Takes over its state. Call it again for parameters that have been sharded since."""
    if custom := of(optimizer):
        return custom.view.take(custom.view.others, replaces=False)
    custom = session[_Customs][optimizer] = Custom(StateView(optimizer))
    custom.view.take(optimizer.state, replaces=False)
    session[loop_state.Trainer].custom_optimizers[optimizer] = custom
    optimizer.register_state_dict_post_hook(make_plain, prepend=True)

    # The hook before it has put our step in the closure.
    hooked = Optimizer.profile_hook_step(torch.enable_grad()(lambda _, closure: closure()))

    def step(*args: Any, **kwargs: Any) -> Any:
        custom.is_entered = True
        try:
            _torch.note_step_for_schedulers(custom.view.optimizer)
            return hooked(custom.view.optimizer, *args, **kwargs)
        finally:
            custom.is_entered = False

    _torch.keep_schedulers_off(step)
    vars(optimizer).update(state=custom.view, step=step, load_state_dict=custom.view.load)


def own_step(
    optimizer: Optimizer, loss: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Callable[[], Any]:
    """The script's call, with a closure that only hands out the loss of the script's."""

    def call() -> Any:
        losses = [loss]

        def closure() -> Any:
            if not losses:
                raise Error(f"{type(optimizer).__name__} runs its closure twice in a step; use another")
            return losses.pop()

        positional = (closure, *args[1:]) if args and args[0] else args
        named = kwargs | {"closure": closure} if kwargs.get("closure") else kwargs
        return _torch.step_without_hooks(optimizer)(optimizer, *positional, **named)

    return call


def compute(custom: Custom, call: Callable[[], Any]) -> None:
    """Leaves the results as drafts in the sidecars."""
    optimizer = custom.view.optimizer
    if optimizer.state is not custom.view:
        refuse_change()
    runner = Runner(optimizer, custom.view.others, custom.view.outlines, call)
    custom.is_running = True
    try:
        _find_division(custom, runner)
        parameters, job = stand_ins.parameters(optimizer), session.identity
        ids = [parameter._stored.id for parameter in parameters]
        held, _ = session.client.begin_step(session.optimizers[optimizer], ids, _settings(custom), started())
        means = Means({tensor: (norm, factor) for tensor, norm, factor in held}, is_alone=False)
        parameters = [p for p in parameters if p._stored.id in means.held]
        if not parameters:
            return
        batches = runs.assign([p._layout.numel() for p in parameters], job.data_world_size, job.data_rank)
        if custom.division is Division.WHOLE:
            batches = [list(range(len(parameters)))] if job.data_rank == 0 else []
        changes = [
            _update(runner, [parameters[at] for at in batch], means, custom.division) for batch in batches
        ]
    finally:
        custom.is_running = False
    if any(stand_ins.fingerprints(one) != stand_ins.fingerprints(changes[0]) for one in changes[1:]):
        raise Error(
            f"the step of {type(optimizer).__name__} has begun to combine values of different parameters, "
            "which it did not at first; its work cannot be divided among the ranks"
        )
    custom.load(memory.share_bytes(stand_ins.encode(optimizer, changes[0]) if changes else b""))


def _find_division(custom: Custom, runner: Runner) -> None:
    optimizer = runner.optimizer
    trained = [p._stored.id for p in stand_ins.parameters(optimizer) if p.requires_grad]
    switches = [
        {name for name, value in group.items() if isinstance(value, int | float) and 0 < value < math.inf}
        for group in optimizer.param_groups
    ]
    if (trained, switches) == custom.tried or not trained:
        return
    # bitsandbytes finds the parameters that are to have 32-bit state by their identity.
    getattr(optimizer, "check_overrides", lambda: None)()
    custom.division, custom.tried = runner.find_division(), (trained, switches)
    runner.check_slices(custom.division)
    if custom.division is Division.WHOLE:
        _explain_whole(type(optimizer).__name__)


@functools.cache
def _explain_whole(name: str) -> None:
    say(f"the step of {name} needs all its parameters at once, so rank 0 computes it alone")


def _settings(custom: Custom) -> str:
    optimizer = custom.view.optimizer
    lines = [type(optimizer).__name__, custom.division.name]
    for index, group in enumerate(optimizer.param_groups):
        for name, value in group.items():
            value = value.item() if type(value) is torch.Tensor and not value.ndim else value
            if all(isinstance(leaf, int | float | str | None) for leaf in _torch.tree_leaves(value)):
                lines.append(f"{name}={value} in group {index}")
    return "\n".join(lines)


def _update(runner: Runner, parameters: list[ShardedParameter], means: Means, division: Division) -> Shared:
    batch = {p: runner.operand(p, memory.read(p._stored, torch.float32)[0]) for p in parameters}
    for parameter, operand in batch.items():
        operand.weights.grad = means.value(parameter._stored)
    with _own_draws(parameters[0], batch[parameters[0]].weights):
        changes = runner.run(batch, division, {})
    for parameter, operand in batch.items():
        memory.draft_weights(parameter._stored, operand.weights)
        blobs.draft(runner.optimizer, parameter._stored, operand.state)
    return changes


@contextlib.contextmanager
def _own_draws(first: ShardedParameter, weights: torch.Tensor) -> Iterator[None]:
    """Ranks that share a seed would add the same noise to different parameters, and then fall out of step."""
    is_divided, gpus = session.identity.data_world_size > 1, [device()] if device().type == "cuda" else []
    with torch.random.fork_rng(gpus, enabled=is_divided):
        if is_divided:
            # The weights tell two steps of one iteration apart.
            place = session.client.clock()[0], first._stored.id, samples.checksum(weights)
            torch.default_generator.manual_seed(seed := hash((torch.initial_seed(), *place)))
            if gpus:
                torch.cuda.manual_seed(seed)
        yield

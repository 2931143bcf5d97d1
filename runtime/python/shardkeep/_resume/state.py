"""The state that stays in the trainer. The sidecar keeps a copy of it with each step, for a restart."""

import atexit
import functools
import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from .._native import Error
from .._runtime.device import device
from .._runtime.job import client, has_sidecar, identity
from . import rng, serialize

# A larger buffer that no state_dict() has is taken for a constant table, until it is written to.
_SMALL_BUFFER_BYTES = 64 << 10


@dataclass
class Model:
    """A module that was given to `shard`."""

    module: nn.Module
    recipe: dict[str, Any] = field(default_factory=dict)
    """What `shardkeep export` needs to know of it."""
    owners: list[tuple[str, nn.Module]] = field(default_factory=list)
    """Its modules that have buffers, each with the prefix of their names."""
    constants: dict[str, tuple[int, int]] = field(default_factory=dict)

    def buffers(self) -> dict[str, tuple[nn.Module, str, torch.Tensor]]:
        return {
            prefix + name: (owner, name, buffer)
            for prefix, owner in self.owners
            for name, buffer in owner._buffers.items()
            if buffer is not None and buffer.layout == torch.strided
        }


@dataclass
class _Trainer:
    models: list[Model] = field(default_factory=list)
    optimizers: list[Optimizer] = field(default_factory=list)
    shard_calls: int = 0
    recipes: torch.Tensor = field(default_factory=lambda: serialize.from_bytes(b"[]"))
    first_settings: list[str] = field(default_factory=list)
    """Each optimizer's numbers when a pass first saw it, as JSON."""
    has_caught_up: bool = False
    has_looped: bool = False
    has_read_step: bool = False


trainer = _Trainer()


@functools.cache
def recalled() -> tuple[dict[str, Any], dict[str, torch.Tensor]] | None:
    """The state that this process goes on from, and its buffers, unless the job is new."""
    if state := recall():
        atexit.register(_check_exit, client().clock()[0])
    return state


def recall() -> tuple[dict[str, Any], dict[str, torch.Tensor]] | None:
    """A copy that no object has been given, and so none has changed."""
    data = client().recall() if has_sidecar() else b""
    try:
        return serialize.unpack(data) if data else None
    except (ValueError, TypeError, KeyError, RuntimeError) as error:
        raise Error(f"the loop's state in the checkpoint cannot be read: {error!r}") from error


def _check_exit(step: int) -> None:
    # An uncaught exception has said more already.
    if trainer.has_caught_up or hasattr(sys, "last_value"):
        return
    text = (
        f"the script has ended before its loop was back at step {step}, so nothing was trained, and any "
        "load_state_dict() was ignored; if code between passes ended it, as early stopping can, loop over "
        "shardkeep.resumable(range(epochs))"
    )
    # One that only evaluates, or that knows from step() that it has finished, may be right.
    if not trainer.has_looped or trainer.has_read_step:
        return say(f"warning: {text}")
    print(f"shardkeep.Error: {text}", file=sys.stderr, flush=True)
    try:
        sys.stdout.flush()
    finally:
        # An exception here would leave the exit code at 0.
        os._exit(1)


def is_replaying() -> bool:
    """Whether the script is still doing again what it had done before the step that it goes on from."""
    return not trainer.has_caught_up and recalled() is not None


def is_kept(shard_call: int) -> bool:
    """Whether the sidecars have newer values of that call's parameters than the script can have."""
    state = recalled()
    return state is not None and is_replaying() and shard_call < state[0]["shardCalls"]


def say(text: str) -> None:
    if identity().rank == 0:
        print(f"shardkeep: {text}", file=sys.stderr, flush=True)


def add_model(module: nn.Module, describe: Callable[[int], dict[str, Any]]) -> None:
    """Notes a call of `shard`. After a restart, the module's buffers are put back."""
    known = next((model for model in trainer.models if model.module is module), None)
    model = known or Model(module)
    trainer.models += [] if known else [model]
    number = next(at for at, other in enumerate(trainer.models) if other is model)
    modules = module.named_modules()
    model.owners = [(f"buffer{number}/{name}." if name else f"buffer{number}/", m) for name, m in modules]
    model.owners = [(prefix, owner) for prefix, owner in model.owners if owner._buffers]
    model.constants = {
        key: _identify(buffer)
        for key, (owner, name, buffer) in model.buffers().items()
        if name in owner._non_persistent_buffers_set and buffer.nbytes > _SMALL_BUFFER_BYTES
    }
    if has_sidecar() and identity().data_rank == 0:
        model.recipe = describe(number)
        trainer.recipes = serialize.from_bytes(json.dumps([m.recipe for m in trainer.models]).encode())
    if is_kept(trainer.shard_calls):
        _restore_buffers(model)
    trainer.shard_calls += 1


def _identify(buffer: torch.Tensor) -> tuple[int, int]:
    return buffer.data_ptr(), 0 if buffer.is_inference() else buffer._version


def note(loop: dict[str, Any] | None) -> None:
    """Gives the sidecar the state as it is now, for the next step or end of an iteration."""
    if not has_sidecar():
        return
    named = {"exports": trainer.recipes}
    for model in trainer.models:
        for key, (_, _, buffer) in model.buffers().items():
            if key not in model.constants or model.constants[key] != _identify(buffer):
                named[key] = buffer
    tree = {
        "shardCalls": trainer.shard_calls,
        "dataWorldSize": identity().data_world_size,
        "random": rng.capture(),
        "settings": [[_settings(group) for group in o.param_groups] for o in trainer.optimizers],
        "firstSettings": trainer.first_settings,
        "loop": loop,
    }
    client().note(serialize.pack(tree, named))


def begin_pass() -> None:
    trainer.has_looped = True
    for optimizer in trainer.optimizers[len(trainer.first_settings) :]:
        groups = [_settings(group) for group in optimizer.param_groups]
        trainer.first_settings.append(json.dumps(groups, default=torch.Tensor.tolist))


def compare_settings(tree: dict[str, Any]) -> None:
    """Says so if the script has been given other numbers than the job began with."""
    saved = tree.get("firstSettings", [])
    changes = {
        f"{name} from {old[name]} to {new[name]}": None
        for texts in zip(saved, trainer.first_settings, strict=False)
        for old, new in zip(*map(json.loads, texts), strict=False)
        for name in old
        if old[name] != new.get(name, old[name])
    }
    if changes:
        say(
            f"the script has changed {', '.join(changes)}, but the job goes on with its own settings; to "
            "change them, set them inside the loop"
        )
    trainer.first_settings[: len(saved)] = saved


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    """The numbers, such as the learning rate, which a scheduler may have changed."""

    def is_numeric(value: Any) -> bool:
        if isinstance(value, tuple):
            return all(map(is_numeric, value))
        return type(value) is torch.Tensor or (isinstance(value, int | float) and not isinstance(value, bool))

    return {name: value for name, value in group.items() if is_numeric(value)}


def catch_up(tree: dict[str, Any], with_settings: bool) -> None:
    """Puts the state back, and ends the replay."""
    rng.restore(tree["random"])
    for model in trainer.models:
        _restore_buffers(model)
    for optimizer, saved in zip(trainer.optimizers, tree["settings"] if with_settings else (), strict=False):
        for group, settings in zip(optimizer.param_groups, saved, strict=False):
            group.update(settings)
    trainer.has_caught_up = True


def _restore_buffers(model: Model) -> None:
    _, tensors = recalled() or ({}, {})
    for prefix, owner in model.owners:
        for name, buffer in owner._buffers.items():
            if (saved := tensors.get(prefix + name)) is None:
                continue
            if buffer is None or buffer.shape != saved.shape:
                owner._buffers[name] = saved.to(device(), copy=True)
            # An expanded buffer cannot be written to, and is almost always equal already.
            elif not torch.equal(buffer, saved := saved.to(buffer)):
                with torch.inference_mode(buffer.is_inference()):
                    buffer.detach().copy_(saved)

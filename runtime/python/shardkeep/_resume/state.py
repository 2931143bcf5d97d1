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

from .. import _torch
from .._native import Error
from .._runtime.device import device
from .._runtime.job import say
from .._session import Model, session
from . import rng, serialize

# A larger buffer that no state_dict() has is taken for a constant table, until it is written to.
_SMALL_BUFFER_BYTES = 64 << 10


@dataclass
class Trainer:
    recipes: torch.Tensor = field(default_factory=lambda: serialize.from_bytes(b"[]"))
    first_settings: dict[str, str] = field(default_factory=dict)
    """Each optimizer's numbers when a pass first saw it, as JSON."""
    has_looped: bool = False
    has_read_step: bool = False


def _buffers(model: Model) -> dict[str, tuple[nn.Module, str, torch.Tensor]]:
    return {
        prefix + name: (owner, name, buffer)
        for prefix, owner in model.owners.items()
        for name, buffer in _torch.own_buffers(owner).items()
        if buffer is not None and buffer.layout == torch.strided
    }


@functools.cache
def recalled() -> tuple[dict[str, Any], dict[str, torch.Tensor]] | None:
    """The state that this process goes on from, and its buffers, unless the job is new."""
    if state := recall() if session.is_replaying else None:
        atexit.register(_check_exit, session.client.clock()[0])
    return state


def recall() -> tuple[dict[str, Any], dict[str, torch.Tensor]] | None:
    """A copy that no object has been given, and so none has changed."""
    data = session.client.recall() if session.has_sidecar else b""
    try:
        return serialize.unpack(data) if data else None
    except (ValueError, TypeError, KeyError, RuntimeError) as error:
        raise Error(f"the loop's state in the checkpoint cannot be read: {error!r}") from error


def _check_exit(step: int) -> None:
    # An uncaught exception has said more already.
    if not session.is_replaying or hasattr(sys, "last_value"):
        return
    text = (
        f"the script has ended before its loop was back at step {step}, so nothing was trained, and any "
        "load_state_dict() was ignored; if code between passes ended it, as early stopping can, loop over "
        "shardkeep.resumable(range(epochs))"
    )
    # One that only evaluates, or that knows from step() that it has finished, may be right.
    if not session[Trainer].has_looped or session[Trainer].has_read_step:
        return say(f"warning: {text}")
    print(f"shardkeep.Error: {text}", file=sys.stderr, flush=True)
    try:
        sys.stdout.flush()
    finally:
        # An exception here would leave the exit code at 0.
        os._exit(1)


def is_kept(shard_call: int) -> bool:
    """Whether the sidecars have newer values of that call's parameters than the script can have."""
    state = recalled()
    return state is not None and session.is_replaying and shard_call < state[0]["shardCalls"]


def add_model(module: nn.Module, describe: Callable[[int], dict[str, Any]]) -> None:
    """Notes a call of `shard`. After a restart, the module's buffers are put back."""
    model = session.model_of(module)
    model.owners.clear()
    for name, owner in module.named_modules():
        if _torch.own_buffers(owner):
            model.owners[f"buffer{model.number}/{name}." if name else f"buffer{model.number}/"] = owner
    model.constants = {
        key: _identify(buffer)
        for key, (owner, name, buffer) in _buffers(model).items()
        if not _torch.is_persistent(owner, name) and buffer.nbytes > _SMALL_BUFFER_BYTES
    }
    if session.has_sidecar and session.identity.data_rank == 0:
        session.recipes[model.number] = describe(model.number)
        session[Trainer].recipes = serialize.from_bytes(json.dumps(session.recipes).encode())
    if is_kept(session.shard_calls):
        _restore_buffers(model)
    session.shard_calls += 1


def _identify(buffer: torch.Tensor) -> tuple[int, int]:
    return buffer.data_ptr(), _torch.version(buffer)


def note(loop: dict[str, Any] | None) -> None:
    """Gives the sidecar the state as it is now, for the next step or end of an iteration."""
    if not session.has_sidecar:
        return
    named = {"exports": session[Trainer].recipes}
    for model in session.models:
        for key, (_, _, buffer) in _buffers(model).items():
            if key not in model.constants or model.constants[key] != _identify(buffer):
                named[key] = buffer
    first = session[Trainer].first_settings
    tree = {
        "shardCalls": session.shard_calls,
        "dataWorldSize": session.identity.data_world_size,
        "random": rng.capture(),
        "settings": {
            str(n): [_settings(group) for group in o.param_groups] for o, n in session.optimizers.items()
        },
        "firstSettings": {n: text for n in map(str, session.optimizers.values()) if (text := first.get(n))},
        "loop": loop,
    }
    session.client.note(serialize.pack(tree, named))


def begin_pass() -> None:
    session[Trainer].has_looped = True
    for optimizer, number in session.optimizers.items():
        groups = [_settings(group) for group in optimizer.param_groups]
        session[Trainer].first_settings.setdefault(
            str(number), json.dumps(groups, default=torch.Tensor.tolist)
        )


def compare_settings(tree: dict[str, Any]) -> None:
    """Says so if the script has been given other numbers than the job began with."""
    saved, first = _by_optimizer(tree.get("firstSettings", [])), session[Trainer].first_settings
    changes = {
        f"{name} from {old[name]} to {new[name]}": None
        for texts in ((saved[number], first[number]) for number in saved if number in first)
        for old, new in zip(*map(json.loads, texts), strict=False)
        for name in old
        if old[name] != new.get(name, old[name])
    }
    if changes:
        say(
            f"the script has changed {', '.join(changes)}, but the job goes on with its own settings; to "
            "change them, set them inside the loop"
        )
    first.update(saved)


def _by_optimizer(saved: list[Any] | dict[str, Any]) -> dict[str, Any]:
    """Older checkpoints have a list."""
    return saved if isinstance(saved, dict) else {str(number): entry for number, entry in enumerate(saved)}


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
    for model in session.models:
        _restore_buffers(model)
    saved = _by_optimizer(tree["settings"]) if with_settings else {}
    for optimizer, number in session.optimizers.items():
        for group, settings in zip(optimizer.param_groups, saved.get(str(number), ()), strict=False):
            group.update(settings)
    session.is_replaying = False


def _restore_buffers(model: Model) -> None:
    _, tensors = recalled() or ({}, {})
    for prefix, owner in model.owners.items():
        for name, buffer in _torch.own_buffers(owner).items():
            if (saved := tensors.get(prefix + name)) is None:
                continue
            if buffer is None or buffer.shape != saved.shape:
                _torch.own_buffers(owner)[name] = saved.to(device(), copy=True)
            # An expanded buffer cannot be written to, and is almost always equal already.
            elif not torch.equal(buffer, saved := saved.to(buffer)):
                with torch.inference_mode(buffer.is_inference()):
                    buffer.detach().copy_(saved)

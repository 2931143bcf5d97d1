"""The buffers of sharded models and the settings of their optimizers, which stay in the trainer."""

import json
import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from .. import _torch
from .._params.gradients import ShardedParameter
from .._runtime.device import device
from .._runtime.job import say
from .._session import Model, session
from . import samples, serialize


class _CustomOptimizer(Protocol):
    """What its steps change besides the state of each parameter."""

    def save(self) -> bytes: ...
    def load(self, data: bytes) -> None: ...


Groups = list[dict[str, Any]] | serialize.Encoded
"""An optimizer's parameter groups, with ids for the parameters."""


class _EncodedGroups(NamedTuple):
    encoded: serialize.Encoded
    probe: Any
    held: Any
    """What `probe` has the ids of, so that no other object gets one."""


@dataclass
class Trainer:
    encoded_groups: weakref.WeakKeyDictionary[Any, _EncodedGroups] = field(
        default_factory=weakref.WeakKeyDictionary
    )
    custom_optimizers: weakref.WeakKeyDictionary[Any, _CustomOptimizer] = field(
        default_factory=weakref.WeakKeyDictionary
    )
    recipes: torch.Tensor = field(default_factory=lambda: serialize.from_bytes(b"[]"))
    first_settings: dict[str, str] = field(default_factory=dict)
    """Each optimizer's numbers when a pass first saw it, as JSON."""


def set_recipe(model: int, recipe: dict[str, Any] | None) -> None:
    session.recipes[model] = recipe
    session[Trainer].recipes = serialize.from_bytes(json.dumps(session.recipes).encode())


def find_buffers(model: Model, module: nn.Module) -> None:
    model.owners.clear()
    for name, owner in module.named_modules():
        if _torch.own_buffers(owner):
            model.owners[f"buffer{model.number}/{name}." if name else f"buffer{model.number}/"] = owner
    # A larger buffer that no state_dict() has is taken for a constant table, until it is written to.
    model.constants = {
        key: samples.version(buffer)
        for key, (owner, name, buffer) in _buffers(model).items()
        if not _torch.is_persistent(owner, name) and buffer.nbytes > samples.SMALL_BYTES
    }


def _buffers(model: Model) -> dict[str, tuple[nn.Module, str, torch.Tensor]]:
    return {
        prefix + name: (owner, name, buffer)
        for prefix, owner in model.owners.items()
        for name, buffer in _torch.own_buffers(owner).items()
        if buffer is not None and buffer.layout == torch.strided
    }


def named_tensors() -> dict[str, torch.Tensor]:
    """What `shardkeep export` reads of the loop state."""
    named = {"exports": session[Trainer].recipes}
    for model in session.models:
        for key, (_, _, buffer) in _buffers(model).items():
            if key not in model.constants or model.constants[key] != samples.version(buffer):
                named[key] = buffer
    return named


def restore_buffers(model: Model, tensors: dict[str, torch.Tensor]) -> None:
    for prefix, owner in model.owners.items():
        for name, buffer in _torch.own_buffers(owner).items():
            if (saved := tensors.get(prefix + name)) is None:
                continue
            if not isinstance(buffer, torch.Tensor) or buffer.shape != saved.shape:
                _torch.own_buffers(owner)[name] = saved.to(device(), copy=True)
            # An expanded buffer cannot be written to, and is almost always equal already.
            elif not torch.equal(buffer, saved := saved.to(buffer)):
                # Unseen by autograd, since an iteration that is run again may have saved it for backward.
                with torch.inference_mode(buffer.is_inference()):
                    buffer.data.copy_(saved)


def groups() -> dict[str, Groups]:
    customs = session[Trainer].custom_optimizers.items()
    saved: dict[str, Groups] = {
        f"{session.optimizers[one]}/custom": [{"values": custom.save()}] for one, custom in customs
    }
    known = session[Trainer].encoded_groups
    for optimizer, number in session.optimizers.items():
        # Idle optimizers are only compared, so that they add little to another's step.
        probe = [
            (*group, *map(id, group.values()), *map(id, group["params"])) for group in optimizer.param_groups
        ]
        if (last := known.get(optimizer)) is None or last.probe != probe:
            last = known[optimizer] = _encode_groups(optimizer.param_groups, probe)
        saved[str(number)] = last.encoded
    return saved


def _encode_groups(groups: list[dict[str, Any]], probe: Any) -> _EncodedGroups:
    plain = [{name: v for name, v in g.items() if _is_plain(v)} | {"params": _ids(g)} for g in groups]
    # A tensor changes in place.
    has_tensor = any(
        isinstance(leaf, torch.Tensor) for leaf in _torch.tree_leaves([{**g, "params": None} for g in plain])
    )
    held = [[*group.values(), *group["params"]] for group in groups]
    return _EncodedGroups(serialize.encode(plain), None if has_tensor else probe, held)


def _ids(group: dict[str, Any]) -> list[int]:
    return [p._stored.id for p in group["params"] if isinstance(p, ShardedParameter)]


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return value is None or type(value) is torch.Tensor or isinstance(value, str | int | float)


def restore_groups(groups: dict[str, Groups], parameters: dict[int, ShardedParameter]) -> None:
    saved = {key: one if isinstance(one, list) else serialize.decode(one) for key, one in groups.items()}
    for optimizer, number in session.optimizers.items():
        if (wanted := saved.get(str(number))) is None:
            continue
        now = optimizer.param_groups
        now[len(wanted) :] = []
        now += [{"params": []} for _ in wanted[len(now) :]]
        for group, settings in zip(now, wanted, strict=True):
            ids = settings.get("params", _ids(group))
            group.update(
                settings, params=group["params"] if ids == _ids(group) else [parameters[at] for at in ids]
            )
        if (custom := session[Trainer].custom_optimizers.get(optimizer)) and f"{number}/custom" in saved:
            custom.load(saved[f"{number}/custom"][0]["values"])


def note_first_settings() -> None:
    first = session[Trainer].first_settings
    for optimizer, number in session.optimizers.items():
        if str(number) not in first:
            numbers = [{n: v for n, v in group.items() if _is_plain(v)} for group in optimizer.param_groups]
            first[str(number)] = json.dumps(numbers, default=torch.Tensor.tolist)


def first_settings() -> dict[str, str]:
    first = session[Trainer].first_settings
    return {number: first[number] for number in map(str, session.optimizers.values()) if number in first}


def compare_settings(saved: dict[str, str]) -> None:
    """Says so if the script has been given other numbers than the job began with."""
    first = session[Trainer].first_settings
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

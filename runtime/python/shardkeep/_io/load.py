"""Says where in a checkpoint each weight of a model is."""

import functools
import json
import os
import warnings
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from .. import _torch
from .._native import Bucket, Error
from .._params import quantized
from .._params.gradients import ShardedParameter
from .._runtime import memory, safetensors
from .._runtime.device import device
from .._runtime.safetensors import Loader
from .._session import session
from . import files, folder, pretrained


@dataclass
class _Findings:
    """What the first rank has learnt from a checkpoint, and tells the others."""

    error: str = ""
    missing: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    generation: dict[str, Any] | None = None


def locate(
    model: nn.Module, tensors: dict[str, torch.Tensor], weights: str | os.PathLike[str], revision: str | None
) -> dict[torch.Tensor, Loader]:
    """A loader for each of `tensors` that gets a new value. Only the first rank reads, but all raise."""
    with folder.unwrapped(model) as model:
        named = {name.replace(_torch.COMPILED_PREFIX, ""): tensor for name, tensor in tensors.items()}
        return _locate_everywhere(model, named, weights, revision)


def _locate_everywhere(
    model: nn.Module, tensors: dict[str, torch.Tensor], weights: str | os.PathLike[str], revision: str | None
) -> dict[torch.Tensor, Loader]:
    is_first = session.identity.data_rank == 0
    try:
        loaders, findings = _locate(model, tensors, weights, revision) if is_first else ({}, _Findings())
    except Error as error:
        loaders, findings = {}, _Findings(error=str(error))
    findings = _Findings(**json.loads(memory.share_text(json.dumps(asdict(findings)))))
    if findings.error:
        raise Error(findings.error)

    # Every rank draws the new values, so that random generators that were in step stay so.
    empty = [name for name in findings.missing if tensors[name].is_meta]
    drawn = pretrained.initialize(model, [tensors[name] for name in empty])
    if lacking := [name for name in empty if tensors[name] not in drawn]:
        raise Error(f"{weights} lacks {_some(lacking)}; build new modules outside shardkeep.empty_weights()")
    if findings.generation is not None:
        pretrained.adopt_generation_config(model, findings.generation)
    if is_first:
        missing = pretrained.unexpectedly_missing(model, findings.missing)
        for names, text in [
            ([name for name in missing if tensors[name] in drawn], "lacks {}, which are newly initialized"),
            (
                [name for name in missing if tensors[name] not in drawn],
                "lacks {}, which keep their own values",
            ),
            (findings.unused, "has {}, for which the model has no place"),
        ]:
            if names:
                warnings.warn(f"{weights} {text.format(_some(names))}", stacklevel=4)
    return loaders | drawn


def _locate(
    model: nn.Module, tensors: dict[str, torch.Tensor], weights: str | os.PathLike[str], revision: str | None
) -> tuple[dict[torch.Tensor, Loader], _Findings]:
    try:
        path = files.resolve(weights, revision, getattr(getattr(model, "config", None), "name_or_path", None))
    except Error:
        raise
    except (OSError, ValueError, RuntimeError) as error:  # A name that cannot be a path.
        raise Error(f"cannot look for the weights {weights}: {error}") from error
    if not (found := safetensors.find(path)) and (isinstance(path, Bucket) or path.is_dir()):
        raise Error(
            f"{weights} has neither {folder.WEIGHTS} nor an index; convert the weights to safetensors"
        )
    state = {name: t for name, t in model.state_dict(keep_vars=True).items() if isinstance(t, torch.Tensor)}
    by_name, unused = pretrained.match(model, set(state), found)
    chosen: dict[torch.Tensor, str] = {}
    for name, tensor in state.items():
        if name in by_name:
            _check(name, tensor, by_name[name]("meta"), weights)
            first = chosen.setdefault(tensor, name)
            if first != name and not torch.equal(by_name[first]("cpu"), by_name[name]("cpu")):
                raise Error(f"{first} and {name} are tied in the model but differ in {weights}; untie them")

    # A buffer that is not persistent is in no checkpoint.
    missing = [
        name
        for name, t in tensors.items()
        if t not in chosen and t.numel() and (t.is_meta or name in state or isinstance(t, nn.Parameter))
    ]
    # A new head, or a part of a larger model, is one thing. If most of both is left over, the names differ.
    lacking = sum(tensors[name].numel() for name in missing)
    left = sum(found[key]("meta").numel() for key in unused)
    if not chosen or min(lacking, left) > sum(tensor.numel() for tensor in chosen):
        raise Error(
            f"{weights} has {'few' if chosen else 'none'} of the model's tensors: it has {_some(unused)}, "
            f"and the model {_some(missing or list(state))}; shard the part that it was saved from with "
            "these weights, and wrap that afterwards"
        )
    generation = pretrained.read_generation_config(
        model, functools.partial(files.beside, path, weights), weights
    )
    loaders = {tensor: by_name[name] for tensor, name in chosen.items()}
    return loaders, _Findings(missing=missing, unused=unused, generation=generation)


def _check(name: str, tensor: torch.Tensor, saved: torch.Tensor, weights: str | os.PathLike[str]) -> None:
    if quantized.is_wrapper(tensor):
        raise Error(
            f"{name} is a {type(tensor).__name__}; load and quantize the model first, with no weights="
        )
    if isinstance(tensor, ShardedParameter):
        raise Error(
            f"{name} is sharded already; give weights= to the first shard(), or use load_state_dict()"
        )
    if saved.shape != tensor.shape or (tensor.is_floating_point() and not saved.is_floating_point()):
        raise Error(
            f"{name} is {tensor.dtype} of shape {list(tensor.shape)} in the model, but {saved.dtype} of "
            f"shape {list(saved.shape)} in {weights}; build the model from the configuration of these "
            "weights, and resize it after shard()"
        )


def _some(names: list[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(names[:3]) + more if names else "nothing"


def fill(tensor: torch.Tensor, loader: Loader | None) -> None:
    """Puts a tensor that stays in the trainer on its device, with the loader's value if there is one."""
    if tensor.is_meta:
        real = torch.zeros_like(tensor, device=device())
        is_parameter = isinstance(tensor, nn.Parameter)
        real = nn.Parameter(real, tensor.requires_grad) if is_parameter else real
        torch.utils.swap_tensors(tensor, real)
    elif tensor.device != device():
        tensor.data = tensor.to(device())
    if loader:
        tensor.detach().copy_(loader("cpu"))


def taking_saved_names(model: nn.Module) -> RemovableHandle:
    """Until the end of a `with` on the result, `load_state_dict` takes the names that `save` writes."""

    def rename(_: nn.Module, state: dict[str, Any], *__: Any) -> None:
        names = {name.replace(_torch.COMPILED_PREFIX, ""): name for name in model.state_dict(keep_vars=True)}
        with folder.unwrapped(model) as bare:
            loaders, unused = pretrained.match(bare, set(names), {key: x.to for key, x in state.items()})
        renamed = {names[name]: load("cpu") for name, load in loaders.items()}
        renamed |= {key: state[key] for key in unused}
        state.clear()
        state.update(renamed)

    handle: RemovableHandle = model.register_load_state_dict_pre_hook(rename)
    return handle

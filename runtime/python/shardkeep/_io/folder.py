"""Decides which files and names a model's folder has, for `save` and `shardkeep export` alike."""

import abc
import contextlib
import functools
import importlib
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn

from .. import _torch
from .._params.gradients import ShardedParameter
from .._runtime import memory
from . import pretrained

State = dict[str, Any]
"""Part of `state_dict(keep_vars=True)`, which reads no weight."""

WEIGHTS = "model.safetensors"


class Writer(abc.ABC):
    """Lays a model out as its own `save_pretrained` would. A subclass supplies the tensors."""

    @abc.abstractmethod
    def value(self, entry: Any) -> Any:
        """What a library is given to write in the place of an entry of the state."""

    @abc.abstractmethod
    def write_weights(self, model: nn.Module, groups: list[State], path: Path) -> None:
        """One file, under the names that `pretrained.as_saved` gives to each group."""

    def call_library(self, model: Any, folder: Path, /, **options: Any) -> None:
        """Has the model's own code write it."""
        type(model).save_pretrained(model, str(folder), **options)

    def can_stream(self, model: Any) -> bool:
        """Whether a transformers model leaves saving to transformers' usual code."""
        is_usual = type(model).save_pretrained is pretrained.base_class().save_pretrained
        return is_usual and not getattr(model, "hf_quantizer", None) and pretrained.is_supported()

    def write(self, model: nn.Module, folder: Path, as_wrapper: bool = True) -> None:
        """Without `as_wrapper`, only transformers and PEFT models are asked for their layout."""
        folder.mkdir(parents=True, exist_ok=True)
        with unwrapped(model) as model:
            if is_peft(model) or getattr(model, "_hf_peft_config_loaded", False):
                self._write_adapters(model, folder)
            elif pretrained.is_pretrained(model):
                self._write_pretrained(model, folder)
            elif as_wrapper and hasattr(type(model), "save_pretrained"):
                self._write_wrapper(model, folder)
            else:
                self._write_plain(model, folder)

    def _write_plain(self, model: nn.Module, folder: Path) -> None:
        """What `load_state_dict` takes, with a tied weight under each of its names."""
        groups = [{name: entry} for name, entry in model.state_dict(keep_vars=True).items()]
        self.write_weights(model, groups, folder / WEIGHTS)
        if save_config := getattr(getattr(model, "config", None), "save_pretrained", None):
            save_config(folder)

    def _write_pretrained(self, model: Any, folder: Path) -> None:
        settings = dict(vars(model.config))
        try:
            if self.can_stream(model):
                pretrained.base_class().save_pretrained(model, folder, state_dict={})
                (folder / f"{WEIGHTS}.index.json").unlink(missing_ok=True)
                self.write_weights(model, _layers(pretrained.saved_state(model)), folder / WEIGHTS)
            else:
                self.call_library(model, folder)
        finally:
            vars(model.config).update(settings)
        # It has recorded the type of the working weights, to which loading would round the master weights.
        sharded = (p for p in model.parameters() if isinstance(p, ShardedParameter))
        if any(
            p.requires_grad or p._stored.is_trained or memory.exact_dtype(p._stored) != p.dtype
            for p in sharded
        ):
            config = json.loads((folder / "config.json").read_bytes())
            config.update({key: "float32" for key in ("dtype", "torch_dtype") if key in config})
            (folder / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")

    def _write_adapters(self, model: Any, folder: Path) -> None:
        """PEFT picks what it saves from the whole state. Only that is fetched."""
        state, options = model.state_dict(keep_vars=True), self.adapter_options(model)
        pick = functools.partial(importlib.import_module("peft").get_peft_model_state_dict, model, **options)
        picked = {id(entry) for adapter in model.peft_config for entry in pick(dict(state), adapter).values()}
        state = {name: self.value(entry) if id(entry) in picked else entry for name, entry in state.items()}
        self.call_library(model, folder, state_dict=state, **options)

    def adapter_options(self, model: Any) -> dict[str, Any]:
        return {}

    def _write_wrapper(self, model: nn.Module, folder: Path) -> None:
        with self.writing_parts(model):
            self.call_library(model, folder)

    def writing_parts(self, model: nn.Module) -> contextlib.AbstractContextManager[None]:
        """While a wrapper writes its own files, the models that it asks to save themselves are streamed."""

        def save_part(part: Any, save_directory: str, *args: Any, **options: Any) -> None:
            if args or options not in ({}, {"safe_serialization": True}):
                type(part).save_pretrained(part, save_directory, *args, **options)
            else:
                self.write(part, Path(save_directory))

        return shadowing("save_pretrained", list(_parts(model)), save_part)


def is_peft(model: nn.Module) -> bool:
    return isinstance(model, getattr(sys.modules.get("peft.peft_model"), "PeftModel", ()))


def _parts(wrapper: nn.Module) -> Iterator[nn.Module]:
    for child in wrapper.children():
        yield from [child] if is_peft(child) or pretrained.is_pretrained(child) else _parts(child)


def _layers(state: State) -> list[State]:
    """Groups that each hold all that one of transformers' conversions can need."""
    layers: dict[str, State] = {}
    for name, entry in state.items():
        layer = re.match(r".*?\.\d+\.", name)
        layers.setdefault(layer[0] if layer else "", {})[name] = entry
    return list(layers.values())


@contextlib.contextmanager
def shadowing(method: str, modules: list[nn.Module], function: Any) -> Iterator[None]:
    """Has these modules, and not their classes, call `function` in the place of a method."""
    modules = [module for module in modules if method not in vars(module)]
    for module in modules:
        vars(module)[method] = functools.partial(function, module)
    try:
        yield
    finally:
        for module in modules:
            vars(module).pop(method, None)


@contextlib.contextmanager
def unwrapped(model: nn.Module) -> Iterator[nn.Module]:
    """The model without the wrappers of `torch.compile`, at any depth, so that no name has their prefix."""
    model = _torch.uncompiled(model)
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        model = _torch.uncompiled(model.module)
    with contextlib.ExitStack() as undo:
        for children in [_torch.own_modules(module) for module in model.modules()]:
            for name, child in children.items():
                if child is not None and (inner := _torch.uncompiled(child)) is not child:
                    undo.callback(children.update, {name: child})
                    children[name] = inner
        yield model

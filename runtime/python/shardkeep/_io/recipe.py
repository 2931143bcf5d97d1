"""Tells `shardkeep export`, which has no Python, what `save` would write.

It rehearses a save in a temporary folder, with a small marker in the place of each tensor.
"""

import contextlib
import io
import os
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from .. import _torch
from .._native import Error
from .._params.gradients import ShardedParameter
from .._runtime import safetensors
from . import folder, pretrained
from .folder import State

_Sources = dict[str, tuple[Any, torch.Tensor | None]]
"""For each name in a file, an entry of the state, and which view of it unless it is whole."""

_MARK = int.from_bytes(b"shardkee", "big")
_MAX_CONSTANT_BYTES = 16 << 10

# Their `save_pretrained` is known to do nothing but write, given these options.
_LIBRARIES: dict[str, dict[str, Any]] = {
    "huggingface_hub": {},
    "peft": {},
    "sentence_transformers": {"create_model_card": False},
    "transformers": {},
}


def describe(model: nn.Module, number: int) -> dict[str, Any]:
    """`number` counts the models of this process. `Recipe` in `export.rs` reads the result."""
    buffers = {id(buffer): f"buffer{number}/{name}" for name, buffer in model.named_buffers()}
    sharded = (p for p in model.parameters() if isinstance(p, ShardedParameter))
    recipe = {"trained": any(p._stored.is_trained for p in sharded), "texts": {}}
    try:
        if any(map(_torch.is_dtensor, model.parameters())):
            raise Error("each slice has only its own part of a DTensor")
        files, texts = _rehearse(model)
        first, *others = (_describe_file(path, sources, buffers) for path, sources in files.items())
        return recipe | first | {"others": others, "texts": texts}
    except Exception as error:  # It has run the libraries' code, and a job may never be exported.
        with folder.unwrapped(model) as model:
            state = model.state_dict(keep_vars=True)
        kept = {name: x for name, x in state.items() if _can_export(x) or id(x) in buffers}
        file = _describe_file("state_dict.safetensors", {n: (x, None) for n, x in kept.items()}, buffers)
        return recipe | file | {"obstacle": str(error)}


def _can_export(entry: Any) -> bool:
    is_stored = isinstance(entry, ShardedParameter) and safetensors.can_hold(entry)
    return is_stored and (entry.is_contiguous() or not entry._stored.is_raw)


def _describe_file(path: str, sources: _Sources, buffers: dict[int, str]) -> dict[str, Any]:
    file: dict[str, Any] = {kind: {} for kind in ("parameters", "views", "raw", "buffers", "constants")}
    file["weights"] = path
    for name, (entry, view) in sources.items():
        if isinstance(entry, ShardedParameter):
            file["parameters"][name] = entry._stored.shard_call, entry._stored.name
            if entry._stored.is_raw:
                if view is not None or not entry.is_contiguous():
                    raise Error(f"{name} is {entry.dtype}, and would have to be rearranged")
                file["raw"][name] = safetensors.dtype_name(name, entry), entry._layout.shape
            elif view is not None:
                file["views"][name] = {
                    "shape": view.shape,
                    "strides": view.stride(),
                    "offset": view.storage_offset(),
                }
        elif id(entry) in buffers:
            file["buffers"][name] = buffers[id(entry)]
        elif isinstance(entry, nn.Parameter) and entry.nbytes <= _MAX_CONSTANT_BYTES:
            data = list(safetensors.to_bytes(entry.detach()))
            file["constants"][name] = safetensors.dtype_name(name, entry), entry.shape, data
        else:
            raise Error(f"{name} is neither a sharded parameter nor a buffer, and so is in no checkpoint")
    return file


def _rehearse(model: nn.Module) -> tuple[dict[str, _Sources], dict[str, str]]:
    """The files of tensors and of text, by their paths in the folder."""
    rehearsal = _Rehearsal()
    with (
        tempfile.TemporaryDirectory() as root,
        _quiet_and_offline(),
        folder.unwrapped(model) as model,
        folder.shadowing("state_dict", list(model.modules()), rehearsal.state_dict),
    ):
        rehearsal.write(model, Path(root))
        texts = {}
        for path in sorted(Path(root).rglob("*")):
            if path.suffix == ".safetensors" and path not in rehearsal.files:
                rehearsal.read_markers(path)
            # A model card would replace the user's.
            elif path.is_file() and path not in rehearsal.files and path.name != "README.md":
                texts[str(path.relative_to(root))] = path.read_bytes().decode()
        return {str(path.relative_to(root)): sources for path, sources in rehearsal.files.items()}, texts


@contextlib.contextmanager
def _quiet_and_offline() -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        undo.enter_context(contextlib.redirect_stderr(io.StringIO()))
        undo.enter_context(warnings.catch_warnings(record=True))
        # PEFT would ask the Hub about the base model.
        if "HF_HUB_OFFLINE" not in os.environ:
            os.environ["HF_HUB_OFFLINE"] = "1"
            undo.callback(os.environ.pop, "HF_HUB_OFFLINE")
        yield


class _Rehearsal(folder.Writer):
    def __init__(self) -> None:
        self.files: dict[Path, _Sources] = {}
        self._marked: list[Any] = []

    def value(self, entry: Any) -> torch.Tensor:
        self._marked.append(entry)
        return torch.tensor([_MARK, len(self._marked) - 1], device="cpu")

    def state_dict(self, module: nn.Module, *args: Any, keep_vars: bool = False, **options: Any) -> State:
        state: State = type(module).state_dict(module, *args, keep_vars=True, **options)
        return state if keep_vars else {name: self.value(entry) for name, entry in state.items()}

    def read_markers(self, path: Path) -> None:
        sources = self.files[path] = {}
        for name, load in safetensors.find(path).items():
            if load("meta").shape != (2,) or load("cpu")[0] != _MARK:
                raise Error(f"{name} is computed as the model is saved")
            sources[name] = self._marked[load("cpu")[1]], None

    def write_weights(self, model: nn.Module, groups: list[State], path: Path) -> None:
        self.files[path] = {name: x for group in groups for name, x in _as_views(model, group).items()}

    def can_stream(self, model: Any) -> bool:
        return True

    def call_library(self, model: Any, path: Path, /, **options: Any) -> None:
        library = type(model).save_pretrained.__module__.partition(".")[0]
        if library not in _LIBRARIES:
            raise Error(f"{type(model).__name__} has a save_pretrained() of its own")
        super().call_library(model, path, **options, **_LIBRARIES[library])

    def adapter_options(self, model: Any) -> dict[str, Any]:
        """PEFT saves an embedding that has been resized, but offline it can tell only for a local model."""
        if any(config.is_prompt_learning for config in model.peft_config.values()):
            raise Error("a learnt prompt is computed as the model is saved")
        with contextlib.suppress(OSError, ValueError, AttributeError):
            name = model.active_peft_config.base_model_name_or_path
            base = type(model.config).from_pretrained(name, local_files_only=True) if name else model.config
            if base.vocab_size != model.config.vocab_size:
                return {"save_embedding_layers": True}
        return {}


def _as_views(model: nn.Module, group: State) -> _Sources:
    """Follows transformers' conversions on meta tensors. Renaming, splitting and transposing give views."""
    whole: _Sources = {name: (entry, None) for name, entry in group.items()}
    if not pretrained.is_pretrained(model):
        return whole
    layouts = {
        name: torch.empty_like(x._stored.layout if isinstance(x, ShardedParameter) else x, device="meta")
        for name, x in group.items()
    }
    entries = {id(layouts[name]): entry for name, entry in group.items()}
    sources: _Sources = {}
    try:
        with _WithoutCopies():
            saved = pretrained.as_saved(model, dict(layouts))
        for name, view in saved.items():
            base = _torch.base_of(view)
            if base is not view and not isinstance(entries[id(base)], ShardedParameter):
                raise KeyError(name)
            sources[name] = entries[id(base)], None if base is view else view
    except (KeyError, RuntimeError):
        # `from_pretrained` also takes the model's own names, unless it would convert those again.
        if not pretrained.loads_unchanged(model, list(group)):
            raise Error(f"transformers rearranges the layer of {next(iter(group))} to save it") from None
        return whole
    return sources


class _WithoutCopies(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is torch.Tensor.contiguous else func(*args, **(kwargs or {}))

"""Does what `from_pretrained` and `save_pretrained` do, for a model that is never whole.

From version 5 on, the names in a model and in its checkpoints can differ: modules are renamed, and experts
are merged into one tensor. The rules are transformers' own, applied here to a few tensors at a time.
"""

import copy
import functools
import importlib
import json
import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .. import _torch
from .._native import Error
from .._runtime.safetensors import Loader

# Older versions saved these buffers, which models now compute.
_OBSOLETE = (r"rotary_emb\.inv_freq$", r"position_ids$", r"attn\.(masked_)?bias$")


_OLDEST = (5, 20)

INITIALIZED = "_is_hf_initialized"
"""The rules for first values spare a tensor that has this attribute."""


def base_class() -> Any:
    """`PreTrainedModel`, if the script has imported it."""
    return getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())


def is_pretrained(model: nn.Module) -> bool:
    return isinstance(model, base_class())


def is_supported() -> bool:
    return tuple(map(int, sys.modules["transformers"].__version__.split(".")[:2])) >= _OLDEST


def _conversions(model: nn.Module) -> Any:
    if not is_pretrained(model):
        return None
    if not is_supported():
        oldest, version = ".".join(map(str, _OLDEST)), sys.modules["transformers"].__version__
        raise Error(f"this needs transformers {oldest} or newer, and the script has {version}; upgrade it")
    return importlib.import_module("transformers.core_model_loading")


def match(model: nn.Module, names: set[str], found: dict[str, Loader]) -> tuple[dict[str, Loader], list[str]]:
    """A loader for each of `names` that the checkpoint has, and the keys that are left over unexpectedly."""
    prefix, rename = getattr(model, "base_model_prefix", ""), _renamer(model)
    loaders: dict[str, Loader] = {}
    groups: dict[str, tuple[Any, list[tuple[str, str, Loader]]]] = {}
    unused = []
    for saved_as in sorted(found, key=_natural):
        load, key = found[saved_as], saved_as.replace(_torch.COMPILED_PREFIX, "")
        renamed, converter, pattern = rename(key)
        if name := _with_or_without(prefix, renamed, names):
            if converter:
                groups.setdefault(name, (converter, []))[1].append((key, pattern, load))
            else:
                loaders[name] = load
        elif name := _with_or_without(prefix, key, names):
            loaders[name] = load
        else:
            unused.append(saved_as)
    for first, (converter, sources) in groups.items():
        convert = functools.partial(_convert, model, first, converter, sources)
        loaders.update({name: functools.partial(_one_of, convert, name) for name in convert("meta")})
    expected = (*_OBSOLETE, *(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()))
    return loaders, [key for key in unused if not any(re.search(pattern, key) for pattern in expected)]


def _natural(key: str) -> list[str]:
    """Experts are merged in the order of their numbers."""
    return [part.zfill(20) if part.isdigit() else part for part in key.split(".")]


def _with_or_without(prefix: str, key: str, names: set[str]) -> str | None:
    candidates = (key, f"{prefix}.{key}", key.removeprefix(f"{prefix}."))
    return next((name for name in candidates if name in names), None)


def _renamer(model: nn.Module) -> Callable[[str], tuple[str, Any, str]]:
    """Gives a key's new name and, if its tensor must be converted, the converter and its pattern."""
    if not (conversions := _conversions(model)):
        return lambda key: (key, None, "")
    rules = importlib.import_module("transformers.conversion_mapping").get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, conversions.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, conversions.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}

    def rename(key: str) -> tuple[str, Any, str]:
        renamed, pattern = conversions.rename_source_key(key, renamings, converters)
        return renamed, by_pattern.get(pattern), pattern

    return rename


def _convert(
    model: nn.Module, first: str, converter: Any, sources: list[tuple[str, str, Loader]], device: str
) -> dict[str, Any]:
    converter = copy.deepcopy(converter)
    for key, pattern, load in sources:
        converter.add_tensor(first, key, pattern, functools.partial(load, device))
    return dict(converter.convert(first, model=model, config=model.config))


def _one_of(convert: Callable[[str], dict[str, Any]], name: str, device: str) -> torch.Tensor:
    value = convert(device)[name]
    tensor: torch.Tensor = value[0] if isinstance(value, list) else value
    return tensor


def first_values(model: Any) -> Callable[[nn.Module], None] | None:
    """The rule by which a transformers model initializes each of its modules."""
    return model._init_weights if is_pretrained(model) else None


def initialize(model: nn.Module, empty: list[torch.Tensor]) -> dict[torch.Tensor, Loader]:
    """A loader for each of the model's `empty` tensors to which transformers gives a first value."""
    if not (empty and is_pretrained(model)):
        return {}
    # What is still NaN afterwards has no rule.
    values = {t: torch.full_like(t, torch.nan, device="cpu") for t in empty if t.is_floating_point()}
    # The rules run on a copy with no other weights, since not all of them spare a tensor that has values.
    stand_ins: dict[int, Any] = {id(tensor): value for tensor, value in values.items()}
    for parameter in model.parameters():
        if parameter not in values:
            stand_ins[id(parameter)] = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
            stand_ins[id(parameter)]._is_hf_initialized = True
    try:
        twin: Any = copy.deepcopy(model, stand_ins)
        for module in twin.modules():
            module._is_hf_initialized = False
        twin.initialize_weights()
    except Exception as error:  # The rules are the model's own code.
        raise Error(
            f"cannot initialize the tensors that the weights lack ({error!r}); build new modules outside "
            "shardkeep.empty_weights()"
        ) from error
    return {tensor: value.to for tensor, value in values.items() if not value.isnan().any()}


def unexpectedly_missing(model: nn.Module, names: list[str]) -> list[str]:
    expected = getattr(model, "_keys_to_ignore_on_load_missing", None) or ()
    return [name for name in names if not any(re.search(pattern, name) for pattern in expected)]


def read_generation_config(
    model: Any, beside: Callable[[str], AbstractContextManager[Path]], weights: object
) -> dict[str, Any] | None:
    """The settings for `generate` that are kept beside the weights."""
    if not (is_pretrained(model) and model.can_generate()):
        return None
    # Older checkpoints have them in the model's configuration.
    for file, options in [("generation_config.json", {}), ("config.json", {"_from_model_config": True})]:
        with beside(file) as path:
            if not path.exists():
                continue
            try:
                saved = type(model.generation_config).from_pretrained(path.parent, file, **options)
                return dict(json.loads(saved.to_json_string()))
            except Exception as error:
                raise Error(f"cannot read {file} of {weights}: {error}") from error
    return None


def adopt_generation_config(model: Any, settings: dict[str, Any]) -> None:
    """What the script has set stays: single values, or a whole configuration of its own."""
    own = model.generation_config
    try:
        built = type(own).from_model_config(model.config)
    except NotImplementedError:
        built = type(own)()
    if own._from_model_config != built._from_model_config:
        return
    loaded = type(own).from_dict(settings)
    # With this, saving accepts whatever loading did.
    loaded._original_object_hash = hash(loaded)
    for name, value in vars(own).items():
        if not name.startswith("_") and value != getattr(built, name, None):
            setattr(loaded, name, value)
    model.generation_config = loaded


def saved_state(model: Any) -> dict[str, Any]:
    """The entries that `save_pretrained` keeps. Of tied names, it drops those that loading ties again."""
    state = model.state_dict(keep_vars=True)
    patterns = [
        f"{prefix}.{key}" if prefix else key
        for prefix, module in model.named_modules()
        for key in getattr(module, "_tied_weights_keys", None) or ()
    ]
    ties: dict[int, list[str]] = {}
    for name in sorted(state.keys() - set(model._keys_to_ignore_on_save or ())):
        ties.setdefault(id(state[name]), []).append(name)
    kept = set()
    for names in ties.values():
        kept.update([name for name in names if not any(re.search(p, name) for p in patterns)] or names[-1:])
    return {name: entry for name, entry in state.items() if name in kept}


def loads_unchanged(model: nn.Module, names: list[str]) -> bool:
    rename = _renamer(model)
    return all(rename(name)[:2] == (name, None) for name in names)


def as_saved(model: nn.Module, state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Part of a model's state, under the names that its checkpoints use."""
    conversions = _conversions(model)
    return dict(conversions.revert_weight_conversion(model, state)) if conversions else state

"""Tells `shardkeep export`, which has no Python, what `save` would write."""

import importlib
import json
from typing import Any

import torch

from .._params.weight import Weight
from . import pretrained


def describe(model: Any, number: int) -> dict[str, Any]:
    """`number` counts the models of this process."""
    state = model.state_dict(keep_vars=True)
    buffers = {id(buffer): f"buffer{number}/{name}" for name, buffer in model.named_buffers()}
    weights, texts = "model.safetensors", {}
    if getattr(model, "peft_config", None) and isinstance(getattr(model, "active_adapter", None), str):
        pick = importlib.import_module("peft").get_peft_model_state_dict
        # Left to decide on the embeddings, it would ask the Hub.
        state = pick(model, dict(state), model.active_adapter, save_embedding_layers=False)
        config = {**model.peft_config[model.active_adapter].to_dict(), "inference_mode": True}
        weights, texts = "adapter_model.safetensors", {"adapter_config.json": _json(config)}
    elif pretrained.is_pretrained(model):
        # Of tied weights it takes only the first.
        state = dict({id(entry): (name, entry) for name, entry in reversed(state.items())}.values())
        texts = _configuration(model)
    sharded = {name: entry._stored for name, entry in state.items() if isinstance(entry, Weight)}
    return {
        "trained": any(stored.is_trained for stored in sharded.values()),
        "weights": weights,
        "texts": texts,
        "parameters": {name: (stored.shard_call, stored.name) for name, stored in sharded.items()},
        "buffers": {name: buffers[id(entry)] for name, entry in state.items() if id(entry) in buffers},
    }


def _configuration(model: Any) -> dict[str, str]:
    config = {**model.config.to_diff_dict(), "architectures": [type(model).__name__]}
    # Loading would round the master weights to the type that the model was built in.
    is_trained = any(isinstance(p, Weight) and p._stored.is_trained for p in model.parameters())
    dtype = str(torch.float32 if is_trained else model.dtype).removeprefix("torch.")
    texts = {"config.json": _json({**config, "torch_dtype" if "torch_dtype" in config else "dtype": dtype})}
    if generation := getattr(model, "generation_config", None):
        texts["generation_config.json"] = _json(generation.to_diff_dict())
    return texts


def _json(value: Any) -> str:
    return json.dumps(value, indent=2, default=lambda x: sorted(x) if isinstance(x, set) else str(x)) + "\n"

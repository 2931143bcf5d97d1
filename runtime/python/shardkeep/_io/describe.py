"""For `shardkeep plan`: prints a transformers config's model as a profile would, or else why it cannot."""

import contextlib
import json
import sys
from typing import Any

import torch
from torch import nn


def build(source: str) -> nn.Module:
    import transformers

    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    named = getattr(transformers, config.architectures[0], None) if config.architectures else None
    causal: Any = transformers.AutoModelForCausalLM
    with torch.device("meta"):
        model: nn.Module = named(config) if named else causal.from_config(config)
    return model


def describe(model: nn.Module) -> dict[str, Any]:
    named = {p: name for name, p in model.named_parameters() if p.is_floating_point() and p.numel()}
    tensors = [{"name": name, "shape": p.shape, "trainable": p.requires_grad} for p, name in named.items()]
    indices = {p: index for index, p in enumerate(named)}
    # A tied weight is used wherever it is registered.
    forward = [indices[p] for _, p in model.named_parameters(remove_duplicate=False) if p in indices]
    return {"tensors": tensors, "order": forward + forward[::-1]}


def main() -> None:
    try:
        with contextlib.redirect_stdout(sys.stderr):
            model = build(sys.argv[1])
    except Exception as error:  # transformers raises the errors of the Hub's client and of each model.
        print(error)
        sys.exit(1)
    print(json.dumps(describe(model)))


if __name__ == "__main__":
    main()

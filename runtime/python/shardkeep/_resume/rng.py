"""The states of the random generators that a loop draws on."""

import array
import gc
import itertools
import random
import sys
from typing import Any

import torch

from .. import _torch
from .._runtime.device import device


def capture() -> dict[str, Any]:
    version, words, gauss = random.getstate()
    # A long list would be slow to pack.
    states = {"python": (version, array.array("I", words).tobytes(), gauss), "torch": torch.get_rng_state()}
    if numpy := sys.modules.get("numpy.random"):
        states["numpy"] = numpy.get_state(legacy=False)
    if device().type == "cuda":
        states["cuda"] = torch.cuda.get_rng_state(device())
    return states


def restore(states: dict[str, Any]) -> None:
    version, words, gauss = states["python"]
    random.setstate((version, tuple(array.array("I", words)), gauss))
    torch.set_rng_state(states["torch"])
    if "numpy" in states and (numpy := sys.modules.get("numpy")):
        numpy.random.set_state(states["numpy"])
    if "cuda" in states and device().type == "cuda":
        torch.cuda.set_rng_state(states["cuda"], device())


def is_generator(value: Any) -> bool:
    numpy = sys.modules.get("numpy.random")
    kinds = (numpy.Generator, numpy.RandomState) if numpy else ()
    return isinstance(value, (torch.Generator, random.Random, *kinds))


def state_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    return generator.bit_generator.state if hasattr(generator, "bit_generator") else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif hasattr(generator, "bit_generator"):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def generators_of(loader: Any, depth: int = 8) -> list[torch.Generator]:
    """Those that a DataLoader, or its sampler, has been given, even inside `enumerate` and its like."""
    if isinstance(loader, torch.Generator):
        return [loader]
    if loader is None or depth == 0:
        return []
    if isinstance(loader, enumerate | zip | map | filter | itertools.islice):
        # They have no attribute for what they wrap.
        parts = [p for held in gc.get_referents(loader) for p in (held if type(held) is tuple else [held])]
    else:
        names = ("generator", "sampler", "batch_sampler", "iterable")
        parts = [*(getattr(loader, name, None) for name in names), _torch.index_sampler(loader)]
    return list({id(found): found for part in parts for found in generators_of(part, depth - 1)}.values())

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
from . import samples


def capture() -> dict[str, Any]:
    version, words, gauss = random.getstate()
    # A long list would be slow to encode.
    states = {"python": (version, array.array("I", words).tobytes(), gauss), "torch": torch.get_rng_state()}
    if numpy := sys.modules.get("numpy.random"):
        states["numpy"] = numpy.get_state(legacy=False)
    # A loader's forked worker cannot use the GPU.
    if device().type == "cuda" and torch.cuda.is_initialized():
        states["cuda"] = torch.cuda.get_rng_state(device())
    return states


def is_at(states: dict[str, Any]) -> bool:
    """Whether nothing has drawn a number since `capture` gave these."""
    now = capture()
    if now.keys() != states.keys() or now["python"] != states["python"]:
        return False
    if "numpy" in now and samples.summary(now["numpy"], True) != samples.summary(states["numpy"], True):
        return False
    return all(torch.equal(now[name], states[name]) for name in ("torch", "cuda") if name in now)


def restore(states: dict[str, Any]) -> None:
    version, words, gauss = states["python"]
    random.setstate((version, tuple(array.array("I", words)), gauss))
    torch.set_rng_state(states["torch"])
    if "numpy" in states and (numpy := sys.modules.get("numpy")):
        numpy.random.set_state(states["numpy"])
    if "cuda" in states and device().type == "cuda":
        torch.cuda.set_rng_state(states["cuda"], device())


def generator_types() -> tuple[type, ...]:
    numpy = sys.modules.get("numpy.random")
    return torch.Generator, random.Random, *((numpy.Generator, numpy.RandomState) if numpy else ())


def is_generator(value: Any) -> bool:
    return isinstance(value, generator_types())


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


def generators_of(loader: Any) -> list[torch.Generator]:
    """Those that a DataLoader, or its sampler, has been given."""
    synchronized = getattr(loader, "synchronized_generator", None)
    found = [part for part in parts_of(loader) if isinstance(part, torch.Generator)]
    return [synchronized, *found] if synchronized else found


def parts_of(loader: Any, depth: int = 8) -> list[Any]:
    """It and all that it takes its items or their order from, even through `enumerate` and its like."""
    if loader is None or depth == 0:
        return []
    if isinstance(loader, enumerate | zip | map | filter | itertools.islice):
        # They have no attribute for what they wrap.
        parts = [p for held in gc.get_referents(loader) for p in (held if type(held) is tuple else [held])]
    else:
        parts = [getattr(loader, name, None) for name in ("generator", "sampler", "batch_sampler")]
        parts += [_torch.index_sampler(loader), getattr(loader, "iterable", None)]
    inner = [found for part in parts for found in parts_of(part, depth - 1)]
    return list({id(found): found for found in [loader, *inner]}.values())

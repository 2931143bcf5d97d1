"""A stretch of code in which some weights, and the views taken of them, have their blocks as their memory."""

import threading
from collections.abc import Iterable

import torch

from .. import _torch
from .._runtime import addresses, leases
from .._runtime.stored import Stored
from .._session import session
from . import views


class Scopes(threading.local):
    """Those that this thread is in."""

    def __init__(self) -> None:
        self.open: list[Scope] = []


class Scope:
    def __init__(self, weights: Iterable[views.View]) -> None:
        self._leases: dict[Stored, leases.Lease] = {}
        self.weights: list[views.View] = []
        self.add(weights)
        session[Scopes].open.append(self)

    def add(self, weights: Iterable[views.View]) -> None:
        weights = [weight for weight in weights if weight._scope is None]
        if new := [weight._stored for weight in weights if weight._stored not in self._leases]:
            self._leases |= dict.fromkeys(new, leases.take(new))
            # A kernel may have kept the address from an earlier step.
            for stored in filter(addresses.has_address, new):
                addresses.filled(stored, in_use(), is_checked=False)
        for weight in weights:
            weight._scope = self
            self.weights.append(weight)
            with torch.inference_mode(False):
                _torch.set_memory(weight, self.tensor(weight))

    def tensor(self, weight: views.View) -> torch.Tensor:
        """A plain tensor on the weight's block."""
        return self._leases[weight._stored].tensor(weight._region)

    def close(self) -> None:
        session[Scopes].open.remove(self)
        for weight in self.weights:
            weight._scope = None
            _torch.set_memory(weight, type(weight).without_memory(weight._region.geometry))

    def __enter__(self) -> None:
        pass

    @_torch.outside_graphs
    def __exit__(self, *_: object) -> None:
        self.close()


def in_use() -> list[Stored]:
    """The weights of the scopes that this thread is in."""
    return [stored for scope in session[Scopes].open for stored in scope._leases]

"""Optimizers that the sidecars have no kernel for. Each entry makes a list of them for a model."""

import bitsandbytes
import lion_pytorch
import prodigyopt
import schedulefree
import torch
from torch import optim


class Subclass(optim.AdamW):
    def step(self, closure=None):
        return super().step(closure)


class Homemade(optim.Optimizer):
    """It counts in an attribute, knows parameters by identity, and expects a gradient for each."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})
        self.count = 0
        self.rates = {p: 1 / (1 + at) for at, p in enumerate(self.param_groups[0]["params"])}
        for p in self.rates:
            self.state[p]["sign"] = (-1) ** p.ndim

    def step(self):
        self.count += 1
        for p in self.param_groups[0]["params"]:
            rate = self.param_groups[0]["lr"] * self.rates[p] * self.state[p]["sign"] / self.count
            p.data = p.data - rate * p.grad


class Normalized(optim.Optimizer):
    """It divides by the norm of all gradients, and keeps nothing that would show it."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        used = [p for p in self.param_groups[0]["params"] if p.grad is not None]
        norm = torch.stack([p.grad.norm() for p in used]).norm()
        for p in used:
            p -= self.param_groups[0]["lr"] * p.grad / norm


class ClippingLater(optim.SGD):
    steps = 0

    def step(self):
        self.steps += 1
        if self.steps > 2:
            torch.nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.01)
        super().step()


def one(kind, **options):
    return lambda model: [kind(model.parameters(), **options)]


def muon_and_adamw(model):
    matrices, others = (
        [p for p in model.parameters() if (p.ndim == 2) == wanted] for wanted in (True, False)
    )
    return [optim.AdamW(others, 0.01), optim.Muon(matrices, 0.02)]


def schedule_free(model):
    optimizer = schedulefree.AdamWScheduleFree(model.parameters(), 0.01, warmup_steps=3)
    optimizer.train()
    return [optimizer]


def eight_bits(model):
    optimizer = bitsandbytes.optim.Adam8bit(model.parameters(), 0.01, min_8bit_size=256)
    # The manager is one for the process, and knows parameters by their positions.
    optimizer.mng = type(optimizer.mng).__new__(type(optimizer.mng))
    optimizer.mng.initialize()
    optimizer.mng.register_module_override(model[1][0], "weight", {"optim_bits": 32})
    return [optimizer]


_ELSEWHERE = ("Optimizer", "Adam", "AdamW", "SGD", "Muon", "LBFGS", "SparseAdam")
_TORCHS = {name: kind for name in optim.__all__ if isinstance(kind := getattr(optim, name), type)}

OPTIMIZERS = {
    **{name: one(kind, lr=0.01) for name, kind in _TORCHS.items() if name not in _ELSEWHERE},
    **({"Muon": muon_and_adamw} if "Muon" in _TORCHS else {}),
    "amsgrad": one(optim.Adam, amsgrad=True, foreach=True),
    "subclass": one(Subclass, fused=True),
    "homemade": one(Homemade),
    "normalized": one(Normalized),
    "clipping later": one(ClippingLater, lr=0.1),
    "Lion": one(lion_pytorch.Lion, lr=0.01),
    "8-bit": eight_bits,
    "schedule-free": schedule_free,
    "Prodigy": one(prodigyopt.Prodigy, d0=1e-3),
}
NEED_ALL_PARAMETERS = ("normalized", "clipping later", "Prodigy")

"""Calls a custom optimizer's `step` for some of its parameters, and finds out whether that is sound."""

import enum
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from .. import _torch
from .._native import Error
from .._params.gradients import ShardedParameter
from .._resume import samples, serialize
from .._runtime.device import device
from .._runtime.watchdog import started
from .._session import session
from . import blobs, stand_ins
from .blobs import State
from .stand_ins import Shared

BATCH_ELEMENTS = 8 << 20
"""A run takes this many weights, or one larger parameter."""

_TRIAL_PARAMETERS = 6
_LATER_STEPS = 1_000_000


class Division(enum.Enum):
    """What a run sees of the parameters that it is not to update. The first that works is taken."""

    PLACEHOLDERS = "meta tensors with no gradient, so that every parameter keeps its position"
    OMITTED = "nothing"
    WHOLE = "one run has every parameter that has a gradient"


@dataclass
class Operand:
    """A parameter in a run."""

    weights: nn.Parameter
    state: State


@dataclass
class Runner:
    optimizer: Optimizer
    others: State
    """The entries of `optimizer.state` that are not of sharded parameters."""
    outlines: dict[int, State]
    """By tensor, the state that a placeholder gets. Some optimizers look at it before the gradient."""
    call: Callable[[], Any]
    """Calls the optimizer's own `step`."""
    placeholders: dict[int, nn.Parameter] = field(default_factory=dict)

    def operand(self, parameter: ShardedParameter, weights: torch.Tensor) -> Operand:
        groups = self.optimizer.param_groups
        with_scalars = any(group.get("capturable") or group.get("fused") for group in groups)
        state = blobs.read(self.optimizer, parameter._stored, device(), with_scalars)
        return Operand(stand_ins.stand_in(parameter, weights.to(device())), state)

    def run(self, batch: dict[ShardedParameter, Operand], division: Division, earlier: Shared) -> Shared:
        """Updates the operands, and returns the shared values that it has changed since `earlier`."""
        optimizer, real = self.optimizer, stand_ins.parameters(self.optimizer)
        plain = [batch[p].weights if p in batch else self._placeholder(p) for p in real]
        swap = {id(p): one for p, one in zip(real, plain, strict=True)}
        state = stand_ins.copied(self.others, swap)
        for parameter, one in zip(real, plain, strict=True):
            own = batch[parameter].state if parameter in batch else self.outlines.get(parameter._stored.id)
            state |= {one: own if parameter in batch else stand_ins.copied(own, {})} if own else {}
        before = stand_ins.fingerprints(stand_ins.shared(optimizer, self.others) | earlier)
        collectives = started()
        with stand_ins.standing_in(optimizer, swap, state):
            stand_ins.update(optimizer, optimizer.state, stand_ins.copied(earlier, swap))
            _torch.drop_step_hooks(optimizer)
            for group in optimizer.param_groups if division is not Division.PLACEHOLDERS else ():
                group["params"] = [p for p in group["params"] if not p.is_meta]
            self._call_apart()
            for parameter, operand in batch.items():
                for name in vars(operand.weights).keys() - vars(parameter).keys():
                    raise Error(
                        f"{type(optimizer).__name__} sets {name} on {parameter._stored.name}, "
                        "where it would be lost; keep it in optimizer.state"
                    )
                operand.state = optimizer.state.get(operand.weights, {})
            back = {id(one): p for p, one in zip(real, plain, strict=True)}
            values: Shared = stand_ins.copied(stand_ins.shared(optimizer, optimizer.state), back)
        if started() != collectives:
            raise Error(
                f"the step of {type(optimizer).__name__} calls torch.distributed, but shardkeep divides the "
                "work among the ranks itself; use the optimizer's version for a single device"
            )
        return {
            key: values[key] for key, now in stand_ins.fingerprints(values).items() if now != before.get(key)
        }

    def _call_apart(self) -> None:
        """Modules have no stand-ins, so a step must not reach weights through one."""
        modules = [
            m for m in _torch.tree_leaves(list(vars(self.optimizer).values())) if isinstance(m, nn.Module)
        ]
        plain = [t for m in modules for t in (*m.parameters(), *m.buffers()) if serialize.is_dense(t)]
        before, had_read = samples.checksums(plain), session.has_read_weights
        session.has_read_weights = False
        try:
            self.call()
            has_reached = session.has_read_weights or samples.checksums(plain) != before
        finally:
            session.has_read_weights |= had_read
        if has_reached:
            raise Error(
                f"the step of {type(self.optimizer).__name__} uses weights that it does not take from its "
                "param_groups, such as a model's or an average's; do that in the loop, after step()"
            )

    def _placeholder(self, parameter: ShardedParameter) -> nn.Parameter:
        if parameter._stored.id not in self.placeholders:
            layout = torch.empty_like(parameter._layout, dtype=torch.float32)
            self.placeholders[parameter._stored.id] = stand_ins.stand_in(parameter, layout)
        self.placeholders[parameter._stored.id].grad = None
        return self.placeholders[parameter._stored.id]

    def find_division(self) -> Division:
        """Tries three steps on a few made-up gradients, with the parameters together and one at a time."""
        sample = self._sample()
        for division in (Division.PLACEHOLDERS, Division.OMITTED):
            try:
                if _are_close(*(self._trial(runs, division) for runs in ([sample], [[p] for p in sample]))):
                    return division
            except Error:
                raise
            except Exception:  # If the optimizer is at fault, and not the division, the real step says so.
                continue
        return Division.WHOLE

    def check_slices(self, division: Division) -> None:
        """Raises unless a step on this slice's part of a DTensor gives that part of a step on the whole."""
        for group in self.optimizer.param_groups:
            split = [
                p for p in group["params"] if p.requires_grad and p.shape != getattr(p, "_layout", p).shape
            ]
            for parameter in {p.ndim: p for p in sorted(split, key=torch.numel, reverse=True)}.values():
                whole, own = (self._moves(parameter, division, cut) for cut in (torch.clone, parameter._own))
                if not _are_close(parameter._own(whole), own):
                    raise Error(
                        f"{type(self.optimizer).__name__} needs all of {parameter._stored.name}, which is "
                        "split along a model axis; give it to an optimizer that treats each element alone"
                    )

    def _moves(
        self, parameter: ShardedParameter, division: Division, cut: Callable[[torch.Tensor], torch.Tensor]
    ) -> torch.Tensor:
        generator = torch.Generator().manual_seed(0)
        draws = (
            torch.randn(parameter.shape, generator=generator, dtype=torch.float32, device="cpu")
            for _ in "wgg"
        )
        first, *gradients = (cut(draw.to(device())) for draw in draws)
        operand, values = Operand(stand_ins.stand_in(parameter, first.clone()), {}), self._warm_rates()
        for gradient in gradients:
            operand.weights.grad = gradient
            values |= self.run({parameter: operand}, division, values)
        return operand.weights.detach() - first

    def _warm_rates(self) -> Shared:
        """At the start of a warm-up nothing would move."""
        rates = [group.get("lr") for group in self.optimizer.param_groups]
        return {(at, "lr"): 1e-3 for at, rate in enumerate(rates) if type(rate) is float and not rate}

    def _sample(self) -> list[ShardedParameter]:
        """The two smallest of each group, as far as they fit a batch, in the optimizer's order."""
        candidates = []
        for group in self.optimizer.param_groups:
            trained = [p for p in group["params"] if isinstance(p, ShardedParameter) and p.requires_grad]
            candidates += sorted(trained, key=torch.numel)[:2]
        chosen: set[ShardedParameter] = set()
        for parameter in sorted(candidates, key=torch.numel)[:_TRIAL_PARAMETERS]:
            if len(chosen) < 2 or sum(map(torch.numel, chosen)) + parameter.numel() <= BATCH_ELEMENTS:
                chosen.add(parameter)
        return [p for p in stand_ins.parameters(self.optimizer) if p in chosen]

    def _trial(self, runs: list[list[ShardedParameter]], division: Division) -> Any:
        """All that the steps give, or None if the runs of one step disagree."""
        generator = torch.Generator().manual_seed(0)

        def draw(parameter: ShardedParameter, scale: float) -> torch.Tensor:
            value = torch.empty_like(parameter._layout, dtype=torch.float32, device="cpu")
            return value.normal_(0, scale, generator=generator).to(device())

        operands = {p: self.operand(p, draw(p, 0.01)) for run in runs for p in run}
        values, moves = self._warm_rates(), []
        with torch.random.fork_rng([device()] if device().type == "cuda" else []):
            for step in range(3):
                if step == 2:
                    values = _much_later(values, operands.values())
                # Sizes far apart, and large enough for any clipping, show a sum across parameters.
                for index, (parameter, operand) in enumerate(operands.items()):
                    operand.weights.grad = draw(parameter, 100 if (index + step) % 2 else 0.1)
                before = {p: operand.weights.detach().clone() for p, operand in operands.items()}
                changes = [self.run({p: operands[p] for p in run}, division, values) for run in runs]
                if any(stand_ins.fingerprints(one) != stand_ins.fingerprints(changes[0]) for one in changes):
                    return None
                values |= changes[0]
                moves += [operands[p].weights.detach() - old for p, old in before.items()]
        return moves, [operand.state for operand in operands.values()], values


def _much_later(changed: Shared, operands: Iterable[Operand]) -> Shared:
    """Moves the counts of steps past any warm-up, after which an optimizer may begin to clip."""
    for state in (operand.state for operand in operands if "step" in operand.state):
        state["step"] = state["step"] + _LATER_STEPS
    return {key: value + _LATER_STEPS if type(value) is int else value for key, value in changed.items()}


def _are_close(one: Any, other: Any) -> bool:
    ours, theirs = _torch.tree_leaves(one), _torch.tree_leaves(other)

    def is_close(a: Any, b: Any) -> bool:
        if isinstance(a, torch.Tensor) and not isinstance(a, ShardedParameter):
            a, b = a.float().nan_to_num(0, 0, 0), b.float().nan_to_num(0, 0, 0)
            return a.shape == b.shape and bool((a - b).norm() <= 1e-4 * a.norm())
        return not isinstance(a, int | float) or bool(abs(a - b) <= 1e-4 * abs(a) or a == b)

    return one is not None and len(ours) == len(theirs) and all(map(is_close, ours, theirs))


def assign(sizes: list[int], ranks: int, rank: int) -> list[list[int]]:
    """The batches of one rank, as indices into `sizes`. Rank 0 has the largest."""
    loads, own = [0] * ranks, []
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        taker = loads.index(min(loads))
        loads[taker] += sizes[index]
        own += [index] if taker == rank else []
    batches: list[list[int]] = []
    room = 0
    for index in sorted(own):
        if sizes[index] > room:
            batches.append([])
            room = BATCH_ELEMENTS
        batches[-1].append(index)
        room -= sizes[index]
    return batches

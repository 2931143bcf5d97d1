"""Takes gradients to the sidecar as backward makes them, and stands in for them in `p.grad`."""

import contextlib
import math
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from .. import _torch
from .._native import Error
from .._runtime import memory
from .._runtime.device import device, stream
from .._runtime.fences import fenced_stream
from .._runtime.lifetime import Registration
from .._runtime.regions import Region
from .._runtime.stored import Stored
from .._runtime.watchdog import started
from .._session import session
from . import views
from .grad import Gradient

_Rows = list[tuple[torch.Tensor, torch.Tensor]]
"""Parts of a gradient: indices, and the rows at them."""

# A flag of the passes that `backward` starts.
_IS_SCALED = "shardkeep.is_scaled"


@dataclass
class Backwards:
    """The backward passes of this process."""

    count: int = 0
    occasions: int = 0
    """Those, and each step and clip, before which another rank may have run a pass that this one has not."""
    task: int = -1
    """Autograd's number for the latest."""
    latest: dict[int, tuple[int, int]] = field(default_factory=dict)
    """For each call of `shard`, the thread and the task that last gave its model a gradient."""
    overtaken: dict[int, set[int]] = field(default_factory=dict)
    """For each of those, the tasks that another thread has followed, and that must therefore be over."""
    lock: threading.Lock = field(default_factory=threading.Lock)
    discards: list[int] = field(default_factory=list)
    """The tensors whose gradients have been set to None, until the sidecar next needs to know."""
    rows: dict[int, dict[int, _Rows]] = field(default_factory=dict)
    """By tensor and autograd's task: those that wait for the rest of that tensor's gradient."""
    present: set[int] = field(default_factory=set)
    """The tensors whose `.grad` plain PyTorch would have on this rank. A step leaves it there."""
    zeroed: set[int] = field(default_factory=set)
    """Those of them that were zeroed. Unlike None, zero is a gradient, with decay and momentum."""
    needs_scale: bool = field(default_factory=lambda: session.identity.precision == "fp16")
    hidden_from: int | None = None
    """The thread for which every `.grad` is None."""


class ShardedParameter(views.View, _torch.CountsAsParameter):
    """What `shard` turns a parameter into. `_layout` is that of the part which this slice has."""

    _slot: Region
    """Its gradient's place in a buffer."""
    _cleared_at: int
    """`Backwards.occasions` when its gradient was last consumed or discarded."""
    _awaits_optimizer = False
    """Whether it is frozen only because its model came with no optimizer, and not by the user."""
    _original_dtype: torch.dtype
    """Its type before `shard`."""
    _spans_slices = False
    """Whether every slice of the model has it, or a part of it."""
    _is_held = False
    """Whether this rank has sent a gradient that still counts."""
    _generation = 0
    """Rises when a `Gradient` that the script has kept no longer means this one."""
    _consumed_in = -1
    """`Backwards.count` at its last step."""
    _assigned: tuple[torch.Tensor, int] | None = None
    """An empty tensor that counts the writes to the one that was assigned to `.grad`, and that count then."""
    _was_read_alone = False
    _is_stepping = False
    """Whether the optimizer's own code is running, which must find no gradient."""
    _optimizers: frozenset[int] = frozenset()
    """The numbers of those that hold it."""
    _spent_by: int | None = None
    """The optimizer that used up its gradient, if it has others, until `zero_grad()` or a new gradient."""

    @property
    def requires_grad(self) -> bool:
        return bool(_torch.REAL_REQUIRES_GRAD.__get__(self))

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        _torch.REAL_REQUIRES_GRAD.__set__(self, value)
        self._awaits_optimizer = False

    def requires_grad_(self, requires_grad: bool = True) -> "ShardedParameter":
        self.requires_grad = requires_grad
        return self

    @property
    def grad(self) -> torch.Tensor | None:
        # After any backward pass, even one that left this parameter out: other ranks may have used it, and
        # `zero_grad()` must act alike on all of them.
        backwards = session[Backwards]
        is_left = self._stored.id in backwards.present and not self._is_stepping
        is_set = is_left or self._may_have_gradient() or self._spent_by is not None
        is_shown = is_set and backwards.hidden_from != threading.get_ident()
        return self._public(Gradient.of(self)) if is_shown else None

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        if value is None:
            del self.grad
        elif value.shape != self.shape:
            raise Error(f"{self._stored.name} has the shape {list(self.shape)}, and its gradient must too")
        elif not (isinstance(value := self._own(value), Gradient) and value._is_all_of(self)):
            self._assigned = None
            self._replace_gradient(value.detach().to_dense().to(torch.float32, copy=True))
            self._generation += 1
            if type(value) is torch.Tensor and value.layout == torch.strided:
                counter = value.detach()
                counter.data = value.new_empty(0)
                self._assigned = counter, _torch.version(counter)

    @grad.deleter
    def grad(self) -> None:
        self._discard()
        self._generation += 1

    def _replace_gradient(self, value: torch.Tensor) -> None:
        """`value` becomes this rank's share, so the mean is `value` if every rank has the same."""
        _refuse_in_backward(self._stored.name)
        assigned = self._assigned
        self._discard()
        self._assigned = assigned
        _report_discards()
        with session[Backwards].lock:
            _send(self, value.to(device()) * session.client.clock()[2])
            session.client.flush()
        self._cleared_at = -1

    def _prepare_gradient(self, generation: int) -> None:
        backwards, tensor = session[Backwards], self._stored.id
        _refuse_in_backward(self._stored.name)
        is_left = tensor in backwards.present and not (self._is_held or tensor in backwards.zeroed)
        if generation != self._generation or (is_left and self._consumed_in == backwards.count):
            raise Error(
                f"this gradient of {self._stored.name} is gone, since step(), zero_grad() or an assignment; "
                "use it before that, or keep a clone() of it"
            )
        _report_discards()

    def _check_present(self) -> None:
        """`.grad` cannot tell that it should be None, and an edit would train what PyTorch leaves alone."""
        if self._stored.id not in session[Backwards].present:
            raise Error(
                f"no rank has used {self._stored.name} in this step, so it has no gradient to edit; test for "
                "that with `p.grad is not None and p.grad.norm() > 0`, or give it one with p.grad = value"
            )

    def _check_assigned(self) -> None:
        if self._assigned and _torch.version(self._assigned[0]) != self._assigned[1]:
            raise Error(
                f"a tensor was changed after it was assigned to the .grad of {self._stored.name}, which took "
                "a copy of it; change .grad itself, or assign the tensor after its last change"
            )

    def _may_have_gradient(self) -> bool:
        return self._cleared_at < session[Backwards].occasions and (
            self.requires_grad or self._stored.is_trained
        )

    def _discard(self) -> None:
        if self._may_have_gradient():
            session[Backwards].discards.append(self._stored.id)
        session[Backwards].present.discard(self._stored.id)
        self._clear()

    def _zero(self) -> None:
        backwards, tensor = session[Backwards], self._stored.id
        had_gradient = tensor in backwards.present
        self._discard()
        if had_gradient:
            backwards.present.add(tensor)
            backwards.zeroed.add(tensor)

    def _clear(self) -> None:
        self._cleared_at, self._is_held, self._spent_by = session[Backwards].occasions, False, None
        self._was_read_alone, self._assigned = False, None
        session[Backwards].zeroed.discard(self._stored.id)

    def _add_rows(self, accumulator: Any, indices: torch.Tensor, rows: torch.Tensor) -> None:
        """Adds to the gradient that its `accumulator` is about to get, if any. The indices must differ."""
        task, waiting = _torch.backward_id(), session[Backwards].rows.setdefault(self._stored.id, {})

        @_torch.outside_graphs
        def send_if_alone(*_: Any) -> None:
            if task == _torch.backward_id() and task in waiting:
                _take(self, torch.zeros((), device=device()))

        hook = accumulator.register_hook(send_if_alone)
        _torch.after_backward(hook.remove)
        waiting.setdefault(task, []).append((indices, rows))

    def _public(self, own: torch.Tensor) -> torch.Tensor:
        """What the script gets for this slice's part of a value, such as a gradient or a moment."""
        return own

    def _own(self, value: torch.Tensor) -> torch.Tensor:
        """This slice's part of a value that has the parameter's shape."""
        return value

    def _original(self) -> torch.Tensor:
        """A copy of this slice's part, in the type that it had before `shard`."""
        return memory.read(self._stored, self._original_dtype)[0].to(device())


def has_sharded(module: torch.nn.Module) -> bool:
    return any(isinstance(parameter, ShardedParameter) for parameter in module.parameters())


@contextlib.contextmanager
def hidden() -> Iterator[None]:
    """For a compiler that describes a parameter, and would refuse a gradient of another type."""
    backwards = session[Backwards]
    before, backwards.hidden_from = backwards.hidden_from, threading.get_ident()
    try:
        yield
    finally:
        backwards.hidden_from = before


@_torch.outside_graphs
def _refuse_in_backward(name: str) -> None:
    if _torch.is_in_compiled_autograd():
        raise Error(f"compiled autograd cannot sum the gradient of {name}, which is sharded; turn it off")
    if _torch.is_in_backward():
        raise Error(
            f"the gradient of {name} is summed over the ranks only when backward() has ended; use .grad "
            "after that, or see this rank's share with register_hook()"
        )


def intercept(parameter: ShardedParameter) -> None:
    """Makes the parameter require gradients, and sends them to the sidecar. The hook outlasts freezing."""
    parameter._slot = Region(parameter._stored, parameter._layout)
    parameter._cleared_at = session[Backwards].occasions
    if not parameter._stored.is_raw:
        parameter.requires_grad = True
        parameter.register_post_accumulate_grad_hook(_take_gradient)  # type: ignore[no-untyped-call]


def release(parameter: ShardedParameter) -> None:
    """Undoes `intercept`."""
    parameter._discard()
    hooks = _torch.gradient_hooks(parameter)[1] or {}
    for key in [key for key, hook in hooks.items() if hook is _take_gradient]:
        del hooks[key]


@_torch.outside_graphs
def _take_gradient(parameter: ShardedParameter) -> None:
    gradient = _torch.get_gradient(parameter)
    _torch.set_gradient(parameter, None)
    if gradient is not None:
        own = parameter._own(gradient.detach() if gradient.requires_grad else gradient)
        _take(parameter, own if own.layout is torch.strided else own.to_dense())


def _take(parameter: ShardedParameter, gradient: torch.Tensor) -> None:
    stored, backwards, task = parameter._stored, session[Backwards], _torch.backward_id()
    if backwards.needs_scale and not _torch.is_set_for_backward(_IS_SCALED):
        raise Error(
            "under fp16 small gradients would round to zero; call shardkeep.backward(loss) instead, with no "
            "GradScaler"
        )
    if parameter._was_read_alone:
        raise Error(
            f"this rank read the gradient of {stored.name} alone, and so saw the other ranks' "
            "later backward passes in it; read it on every rank, or after the last backward pass of a step"
        )
    with backwards.lock:
        if backwards.latest.get(stored.shard_call) != (threading.get_ident(), task):
            _refuse_overlap(stored)
        if backwards.discards or task != backwards.task:
            _note_pass()
        waiting = backwards.rows.get(stored.id)
        _send(parameter, gradient, waiting.pop(task, ()) if waiting else ())


def _send(
    parameter: ShardedParameter,
    gradient: torch.Tensor,
    rows: Iterable[tuple[torch.Tensor, torch.Tensor]] = (),
) -> None:
    stored, backwards, client, used = parameter._stored, session[Backwards], session.client, stream()
    stored.is_trained = True
    parameter._is_held, parameter._spent_by = True, None
    backwards.present.add(stored.id)
    backwards.zeroed.discard(stored.id)
    address, is_occupied = client.gradient_slot(stored.id, used)
    slot = parameter._slot.on(address)
    slot.add_(gradient) if is_occupied else slot.copy_(gradient)
    for indices, values in rows:
        slot.index_add_(0, indices, values)
    client.gradient_written(stored.id, fenced_stream(used))


def _refuse_overlap(stored: Stored) -> None:
    """Autograd's lock does not cover our hook, so one thread could take a gradient as another adds to it."""
    thread, task = threading.get_ident(), _torch.backward_id()
    other_thread, other_task = session[Backwards].latest.get(stored.shard_call, (thread, task))
    session[Backwards].latest[stored.shard_call] = thread, task
    if other_thread != thread and other_task != task:
        overtaken = session[Backwards].overtaken.setdefault(stored.shard_call, set())
        if task in overtaken:
            raise Error(
                f"two threads run backward through the model of {stored.name} at once, which can lose "
                "gradients; hold a lock around backward()"
            )
        overtaken.add(other_task)


def _note_pass() -> None:
    _report_discards()
    task = _torch.backward_id()
    if task != session[Backwards].task:
        session[Backwards].task = task
        session[Backwards].count += 1
        session[Backwards].occasions += 1
        _torch.after_backward(_flush)


@_torch.outside_graphs
def _flush() -> None:
    # Another thread's backward may be writing to a buffer.
    with session[Backwards].lock:
        # Reentrant checkpointing runs a pass inside a node of another, which has more to overlap.
        if _torch.current_node() is None:
            session.client.end_backward(stream())
        else:
            session.client.flush()


def _report_discards() -> None:
    if session[Backwards].discards:
        session.client.discard(session[Backwards].discards)
        session[Backwards].discards = []


def settle(parameters: Iterable[ShardedParameter]) -> None:
    """Tells the sidecar all that it needs before a step or a clip of these parameters."""
    _report_discards()
    backwards, is_over = session[Backwards], not _torch.is_in_backward()
    for parameter in parameters:
        parameter._check_assigned()
        # Only for these parameters, since another thread may be in the backward of another model.
        if is_over and (backwards.rows or backwards.overtaken):
            backwards.rows.pop(parameter._stored.id, None)  # What a backward that failed has left.
            backwards.overtaken.pop(parameter._stored.shard_call, None)
        if backwards.zeroed and parameter._stored.id in backwards.zeroed:
            _send(parameter, torch.zeros((), device=device()))
    backwards.occasions += 1


def consume(parameters: list[ShardedParameter]) -> None:
    """Notes that a step has used up their gradients and changed their values."""
    for parameter in parameters:
        parameter._clear()
        parameter._generation, parameter._consumed_in = parameter._generation + 1, session[Backwards].count
        parameter._is_stepping = parameter._stored.lifetime.registration.has_changed = True
    # So that autograd refuses a graph that saved the old values. Frozen weights have not changed.
    torch.autograd.graph.increment_version([p for p in parameters if p.requires_grad])


def forget(registration: Registration) -> None:
    """Its parameters have been deleted."""
    backwards = session[Backwards]
    backwards.present.difference_update(registration.tensors)
    backwards.zeroed.difference_update(registration.tensors)
    backwards.latest.pop(registration.call, None)
    backwards.overtaken.pop(registration.call, None)
    for tensor in registration.tensors:
        backwards.rows.pop(tensor, None)


def capture() -> dict[str, list[int]]:
    """Which gradients are not None. That decides whether an unused weight decays, so a restart needs it."""
    return {"present": list(session[Backwards].present), "zeroed": list(session[Backwards].zeroed)}


def restore(saved: dict[str, list[int]]) -> None:
    session[Backwards].present, session[Backwards].zeroed = set(saved["present"]), set(saved["zeroed"])


@_torch.outside_graphs
def backward(loss: torch.Tensor, **options: Any) -> None:
    """`loss.backward(**options)`, with the dynamic loss scale that fp16 needs."""
    _, _, scale = session.client.clock()
    was_scaled = _torch.is_set_for_backward(_IS_SCALED)
    _torch.set_for_backward(_IS_SCALED, True)
    # Even if it reaches no weight here, as on a rank with no data.
    session[Backwards].occasions += 1
    try:
        (loss if scale == 1 else loss.float() * scale).backward(**options)
    finally:
        _torch.set_for_backward(_IS_SCALED, was_scaled)


@_torch.outside_graphs
def clip_grad_norm_(
    parameters: torch.Tensor | Iterable[torch.Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> torch.Tensor:
    """Like `torch.nn.utils.clip_grad_norm_`, on the mean gradient of all ranks. Every rank must call it.

    Returns the norm before clipping. If that is not finite, the next step of these parameters is skipped.
    """
    if norm_type != 2:
        raise Error(f"for norm_type={norm_type}, use torch.nn.utils.clip_grad_norm_ in place of shardkeep's")
    if not max_norm >= 0:
        raise Error(f"clip_grad_norm_ needs a max_norm of 0 or more, not {max_norm}")
    sharded = []
    for parameter in [parameters] if isinstance(parameters, torch.Tensor) else parameters:
        if isinstance(parameter, ShardedParameter):
            sharded.append(parameter)
        elif parameter.requires_grad and parameter.numel():
            raise Error(
                "clip_grad_norm_ was given a parameter that is not sharded; call shardkeep.shard() first"
            )
    settle(sharded)
    replicas = [p._stored.id for p in sharded if p._stored.is_replica]
    norm = session.client.clip([p._stored.id for p in sharded], replicas, float(max_norm), started())
    if error_if_nonfinite and not math.isfinite(norm):
        raise Error(f"the norm of the gradients is {norm}, so they cannot be clipped")
    return torch.tensor(norm, dtype=torch.float32, device=device())

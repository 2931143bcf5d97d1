"""Tensors with no memory of their own, which borrow a chunk's block for the length of one operator.

Hooks are on operators, not modules, because weights are often used outside their module. A view of a weight
is another such tensor, so nothing that autograd or the user keeps ever points into a block.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar, cast

import torch

from .. import _torch
from .._native import Error
from .._runtime import memory
from .._runtime.device import device, stream
from .._runtime.fences import fenced_stream
from .._runtime.memory import Stored
from .._session import session
from .._torch import OpOverload, aten
from . import embedding, lost_writes, views

W = TypeVar("W", bound="Weight")


class Weight(views.View):
    """A sharded parameter, or a view of one."""

    @classmethod
    def wrap(cls: type[W], stored: Stored, layout: torch.Tensor) -> W:
        # A view must be an inference tensor exactly if its base is, and parameters never are.
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else contextlib.nullcontext():
            weight = cls.without_memory(
                layout.shape, layout.stride(), layout.storage_offset(), dtype=layout.dtype, device=device()
            )
        weight._stored, weight._layout = stored, layout
        return weight

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(
        cls, op: OpOverload, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _handler(op)(op, args, kwargs or {})

    @property
    def data(self) -> torch.Tensor:
        # Unlike `detach()`, it has a version of its own, so autograd does not notice an edit through it.
        return _alias(self)

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        # `module.to()` assigns each parameter to itself when it has nothing to change.
        if not (isinstance(value, Weight) and value._stored is self._stored and value._is_like(self._layout)):
            _refuse_write(self, "assigning to .data, as casting or moving the model does,")

    def _is_like(self, layout: torch.Tensor) -> bool:
        ours, theirs = ((t.dtype, t.shape, t.stride(), t.storage_offset()) for t in (self._layout, layout))
        return ours == theirs

    def _copy(self) -> torch.Tensor:
        return self.detach().clone()

    def data_ptr(self) -> NoReturn:
        raise Error(f"{self._stored.name} is sharded and has no address; get one with shardkeep.gathered()")

    def __dlpack__(self, *args: Any, **kwargs: Any) -> NoReturn:
        self.data_ptr()

    def numpy(self, *, force: bool = False) -> Any:
        array = self._copy().numpy(force=force)
        # It is a copy, so a write to it would be lost.
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self._copy().tolist()

    def __format__(self, spec: str) -> str:
        return format(self._copy(), spec)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({self._stored.name}, shape={tuple(self.shape)}, dtype={self.dtype})"

    def _plain(self) -> torch.Tensor:
        return self._copy()

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        memo[id(self)] = plain = self._plain()
        return plain

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _alias(weight: Weight) -> Weight:
    return Weight.wrap(weight._stored, weight._layout)


_Handler = Callable[[OpOverload, tuple[Any, ...], dict[str, Any]], Any]


@functools.cache
def _handler(op: OpOverload) -> _Handler:
    if op is aten.copy_.default:
        return _copy_into
    if op is _torch.CAN_ASSIGN_DATA:
        # Otherwise `module.half()` would replace the parameter, rather than assign to its `.data`.
        return lambda *_: True
    if views.is_collective(op):
        return functools.partial(views.run_collective, kind=Weight)
    # Inference mode hands over composite operators whole, and `reshape` may or may not make a view.
    if _torch.is_composite(op, device()):
        return lambda op, args, kwargs: op.decompose(*args, **kwargs)
    if op in _torch.LAZY_VIEWS:
        return _view_of_copy
    if op.overloadpacket in _UNDECLARED_WRITES:
        return _normalize
    if op is aten.embedding.default:
        return _look_up
    if op is aten.embedding_renorm_.default:
        return _renormalize
    if views.is_view(op):
        return _view
    return _write_or_compute if _torch.schema(op).is_mutable else _compute


# They update running statistics, although their schemas do not say so.
_UNDECLARED_WRITES = (
    aten.native_batch_norm,
    aten.cudnn_batch_norm,
    aten.miopen_batch_norm,
    aten.batch_norm_update_stats,
    aten.batch_norm_gather_stats,
    aten.batch_norm_gather_stats_with_counts,
)


def _view(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    base = args[0]
    if op is aten.view.dtype and args[1] != base.dtype:
        _refuse_rounded_bits(base._stored)
    layouts = op(base._layout, *args[1:], **kwargs)
    if isinstance(layouts, torch.Tensor):
        return Weight.wrap(base._stored, layouts)
    return [Weight.wrap(base._stored, layout) for layout in layouts]


def _refuse_rounded_bits(stored: Stored) -> None:
    if stored.is_narrowed and not stored.is_trained:
        raise Error(
            f"the bits of {stored.name} are read as another type, but shard() took them for numbers and "
            f"rounded them to {session.identity.precision}; keep packed weights in an integer tensor, or "
            "name them in the module's _keep_in_fp32_modules_strict"
        )


def _view_of_copy(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A lazy conjugate or negation is a bit on the tensor, which a `Weight` does not carry to its block."""
    with torch.inference_mode(False):
        copy = torch.empty_like(args[0]._layout, device=device())
    return op(copy.copy_(args[0]))


def _normalize(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    named = dict(zip((argument.name for argument in _torch.schema(op).arguments), args, strict=False))
    if named.get("training", True):
        for weight in _weights((named["running_mean"], named["running_var"])):
            raise Error(
                f"batch norm would update {weight._stored.name}, which is sharded because it is a parameter; "
                "keep running statistics with register_buffer()"
            )
    return _compute(op, args, kwargs)


def _look_up(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    output = _compute(op, args, kwargs)
    embedding.note(output, *args)
    return output


def _renormalize(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    refuse_max_norm(next(_weights(args))._stored.name)


def refuse_max_norm(name: str) -> NoReturn:
    raise Error(
        f"max_norm rewrites rows of {name} at each lookup, which a sharded weight does not allow; leave it "
        "off, and have every rank call weight.data.copy_(weight.renorm(2, 0, max_norm)) after each step"
    )


def _compute(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    embedding.follow()
    chunks = list(dict.fromkeys(map(_chunk_of, _weights((*args, *kwargs.values())))))
    session.has_read_weights = True
    addresses = dict(zip(chunks, session.client.borrow(chunks, stream()), strict=True))
    if session.on_use:
        session.on_use(_weights((*args, *kwargs.values())))

    def real(value: Any) -> Any:
        if isinstance(value, Weight):
            return memory.place(value._stored, value._layout, addresses[value._stored.chunk])
        return [real(item) for item in value] if isinstance(value, list) else value

    def owned(value: Any) -> Any:
        """A custom operator may return its input, whose block is about to change hands."""
        if type(value) is torch.Tensor:
            slabs = (memory.slab_tensor(slab, value.dtype) for slab, _ in addresses.values())
            is_alias = any(_torch.is_alias_of(value, slab) for slab in slabs)
            return value.clone() if is_alias else value
        return type(value)(map(owned, value)) if isinstance(value, tuple | list) else value

    try:
        return owned(op(*map(real, args), **{name: real(value) for name, value in kwargs.items()}))
    finally:
        session.client.release(chunks, fenced_stream())


def _chunk_of(weight: Weight) -> int:
    weight._stored.check_readable()
    return weight._stored.chunk


def _write_or_compute(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if targets := list(_weights(views.written(op, args, kwargs))):
        return _edit(op, args, kwargs, targets)
    if op.overloadpacket is aten.set_:
        next(_weights(args)).data_ptr()
    return _compute(op, args, kwargs)


def _edit(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], targets: list[Weight]) -> Any:
    """Reads, edits and writes. An edit that changes nothing needs no other rank."""
    for weight in _weights((*args, *kwargs.values())):
        if views.changes_layout(op) or weight.dtype != weight._stored.layout.dtype:
            _refuse_write(targets[0], str(op))
    if all(weight._stored.is_restored for weight in targets) and session.is_replaying:
        # The job has the result already, or a later one.
        results = views.written(op, args, kwargs)[: len(_torch.schema(op).returns)]
        return tuple(results) if len(results) > 1 else next(iter(results), None)
    narrow = {w.dtype for w in targets if w._stored.is_trained or w._stored.is_narrowed} - {torch.float32}

    def widen(value: torch.Tensor) -> torch.Tensor:
        is_input = not isinstance(value, Weight) and not any(value is output for output in outputs)
        return value.float() if is_input and value.dtype in narrow else value

    def fetch(weight: Weight) -> torch.Tensor:
        stored = weight._stored
        if weight.dtype in narrow:
            return memory.read(stored, torch.float32)[0].to(device())
        return Weight.wrap(stored, stored.layout).clone()

    outputs = _torch.tree_leaves(views.written(op, args, kwargs))
    args, kwargs = _torch.tree_map_only(torch.Tensor, widen, (args, kwargs))
    result, changed = views.run_on_copies(op, args, kwargs, Weight, fetch)
    for weight, value in changed:
        _refuse_repeated_rounding(weight._stored, value)
    for weight, value in changed:
        memory.write(weight._stored, value)
        lost_writes.forget(weight._stored)
    return result


def _refuse_repeated_rounding(stored: Stored, value: torch.Tensor) -> None:
    """One edit, such as a merge, is rounded as the weight itself was. A running average would stop moving."""
    if stored.is_trained or not stored.is_narrowed or torch.equal(value.to(stored.layout.dtype), value):
        return
    step = session.client.clock()[0]
    if stored.rounded_at not in (None, step):
        raise Error(
            f"{stored.name} is frozen and has no fp32 master, so edits at each step would round away in "
            f"{session.identity.precision}; keep such an average in an unsharded copy, as AveragedModel does"
        )
    stored.rounded_at = step


def _copy_into(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A copy into a whole parameter, as by `load_state_dict`, is a write even if it changes nothing here."""
    target, source = args[:2]
    if not (isinstance(target, Weight) and target._is_like(target._stored.layout)):
        return _write_or_compute(op, args, kwargs)
    is_exact = getattr(source, "_is_exact", False)
    if isinstance(source, Weight):
        is_whole = source._is_like(source._stored.layout)
        is_exact |= is_whole
        source = memory.read(source._stored, torch.float32)[0] if is_whole else source._copy()
    memory.write(target._stored, source if is_exact else _with_masters(target._stored, source))
    lost_writes.forget(target._stored)
    return target


def _with_masters(stored: Stored, source: torch.Tensor) -> torch.Tensor:
    """Keeps each master whose working weight is unchanged, or `p.copy_(p.clamp(...))` would round it."""
    if stored.layout.dtype == torch.float32 or not stored.is_trained or session.identity.data_rank != 0:
        return source
    masters = memory.read(stored, torch.float32)[0]
    source = source.to("cpu", torch.float32)
    return torch.where(source == masters.to(stored.layout.dtype), masters, source)


def exact(value: torch.Tensor) -> torch.Tensor:
    """Marks a value that is being loaded: it replaces every master, however close."""
    value = value.detach()
    value._is_exact = True  # type: ignore[attr-defined]
    return value


def _weights(values: Any) -> Iterator[Weight]:
    return views.among(values, Weight)


def _refuse_write(weight: Weight, what: str) -> NoReturn:
    raise Error(
        f"{what} would change {weight._stored.name}, which is sharded; do it before shardkeep.shard(), or "
        "compute the new value and, on every rank, copy_() it into the whole parameter, or load it"
    )


@contextlib.contextmanager
def gathered(*parameters: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """Gives a plain tensor at a fixed address for each parameter, for kernels that take raw pointers.

    Gradients flow back through them. They are copies, so changing one raises.
    """
    tensors = tuple(p.clone() if isinstance(p, Weight) else p for p in parameters)
    yield tensors
    for parameter, tensor in zip(parameters, tensors, strict=True):
        # Bytes are compared because a raw pointer leaves no other trace.
        if tensor is not parameter and not views.have_same_bits(tensor.detach(), parameter.detach().clone()):
            _refuse_write(cast(Weight, parameter), "a write or a step inside gathered()")

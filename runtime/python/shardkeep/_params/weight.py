"""Tensors with no memory of their own, which borrow a chunk's block for the length of one operator.

Hooks are on operators, not modules, because weights are often used outside their module. A view of a weight
is another such tensor, so nothing that autograd or the user keeps ever points into a block.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn, TypeVar, cast

import torch

from .. import _torch
from .._native import Error
from .._runtime import addresses, leases, memory
from .._runtime.bits import have_same_bits
from .._runtime.device import device, tensor_on
from .._runtime.regions import Region
from .._runtime.stored import Stored
from .._session import session
from .._torch import OpOverload, aten
from . import embedding, lost_writes, reads, scope, views

W = TypeVar("W", bound="Weight")


class Weight(views.View):
    """A sharded parameter, or a view of one."""

    @classmethod
    def wrap(cls: type[W], region: Region) -> W:
        weight = cls.without_memory(region.geometry)
        weight._stored, weight._layout, weight._region = region.stored, region.layout, region
        return weight

    @classmethod
    @_torch.not_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: OpOverload, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # As by `outside_graphs`, but with no further call.
        tracer = _torch.set_tracer(None)
        try:
            # An operator's hash is slow.
            handler = _HANDLERS.get(id(op)) or _HANDLERS.setdefault(id(op), (_handler(op), op))
            return handler[0](op, args, kwargs or {})
        finally:
            _torch.set_tracer(tracer)

    @property
    @_torch.outside_graphs
    def data(self) -> torch.Tensor:
        # Unlike `detach()`, it has a version of its own, so autograd does not notice an edit through it.
        return self._alias(self._region)

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        # `module.to()` assigns each parameter to itself when it has nothing to change.
        if not (isinstance(value, Weight) and value._stored is self._stored and value._is_like(self._layout)):
            refuse_write(self, "assigning to .data, as casting or moving the model does,")

    def _alias(self, region: Region) -> "Weight":
        alias = Weight.wrap(region)
        if self._scope:
            self._scope.add([alias])
        return alias

    def _is_like(self, layout: torch.Tensor) -> bool:
        ours, theirs = ((t.dtype, t.shape, t.stride(), t.storage_offset()) for t in (self._layout, layout))
        return ours == theirs

    def _is_whole(self) -> bool:
        return self._is_like(self._stored.layout)

    @_torch.outside_graphs
    def data_ptr(self) -> int:
        caller, offset = sys._getframe(2), int(self._layout.storage_offset()) * self.itemsize
        # PEFT and scripts compare addresses to see whether two weights are tied.
        if reads.only_compares(caller):
            return addresses.reserved(self._stored) + offset
        if self._scope and reads.is_triton(caller):
            return super().data_ptr()
        return addresses.filled(self._stored, scope.in_use(), is_checked=not self._scope) + offset

    def untyped_storage(self) -> torch.UntypedStorage:
        if not self._scope and reads.is_triton(sys._getframe(1)):
            return addresses.storage(self._stored)
        return super().untyped_storage()

    @_torch.outside_graphs
    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        plain = (
            self._scope.tensor(self)
            if self._scope
            else tensor_on(addresses.storage(self._stored), self._layout)
        )
        return plain.requires_grad_(self.requires_grad).__dlpack__(*args, **kwargs)

    def __format__(self, spec: str) -> str:
        return format(self._copy(), spec)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({self._stored.name}, shape={tuple(self.shape)}, dtype={self.dtype})"


_Handler = Callable[[OpOverload, tuple[Any, ...], dict[str, Any]], Any]


_Place = Callable[[leases.Lease, Region], torch.Tensor]
_HANDLERS: dict[int, tuple[_Handler, OpOverload]] = {}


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
        return _directly(_FUNCTIONS[op]) if op in _FUNCTIONS else _torch.decompose
    if op in _torch.LAZY_VIEWS:
        return _view_of_copy
    if op.overloadpacket in _UNDECLARED_WRITES:
        return _normalize
    if op is aten.embedding.default:
        return _look_up
    if op is aten.embedding_renorm_.default:
        return _renormalize
    if op is aten.t.default:
        return _transpose
    if views.is_view(op):
        return _view
    if op in reads.ARITHMETIC and session.identity.precision != "fp32":
        return _compute_exactly
    if op.namespace != "aten" or "sparse" in op.name() or "nested" in op.name():
        return _compute_custom
    if op in _FUNCTIONS:
        return _directly(_FUNCTIONS[op])
    return _write_or_compute if _torch.schema(op).is_mutable else _compute


# Most calls are of these. They take no lists, and their functions are quicker to call than they are.
_FUNCTIONS: dict[OpOverload, Callable[..., torch.Tensor]] = {
    aten.linear.default: torch.nn.functional.linear,
    aten.mm.default: torch.mm,
    aten.addmm.default: torch.addmm,
    aten.mul.Tensor: torch.mul,
}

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
    layouts = _torch.native(op)(base._layout, *args[1:], **kwargs)
    if isinstance(layouts, torch.Tensor):
        return base._alias(Region(base._stored, layouts))
    return [base._alias(Region(base._stored, layout)) for layout in layouts]


def _transpose(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Each linear layer does, forward and backward."""
    base = args[0]
    if torch.is_grad_enabled() or not _torch.is_linear_layer(sys._getframe(1).f_back):
        return base._alias(base._region.transposed())
    # It goes into one product and is dropped, so that product need not come through Python.
    lease = lease_for([base])
    plain = lease.operand(base._region).t()
    vars(plain)["lease"] = lease
    return plain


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
    refuse_max_norm(_weights(args)[0]._stored.name)


def refuse_max_norm(name: str) -> NoReturn:
    raise Error(
        f"max_norm rewrites rows of {name} at each lookup, which a sharded weight does not allow; leave it "
        "off, and have every rank call weight.data.copy_(weight.renorm(2, 0, max_norm)) after each step"
    )


def lease_for(weights: list[Weight]) -> leases.Lease:
    embedding.follow()
    return leases.take([weight._stored for weight in weights])


def _compute(
    op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], place: _Place = leases.Lease.operand
) -> Any:
    lease = lease_for(views.among((*args, *kwargs.values()) if kwargs else args, Weight))
    if kwargs:
        kwargs = dict(zip(kwargs, _on_blocks(kwargs.values(), lease, place), strict=True))
    return _torch.native(op)(*_on_blocks(args, lease, place), **kwargs)


def _directly(function: Callable[..., torch.Tensor]) -> _Handler:
    """A shortcut for `_compute`, while the weights are leased and lie where they did at their last use."""

    def compute(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        lease, operands = None if session.on_use else leases.latest(), []
        if lease is None:
            return _compute(op, args, kwargs)
        for value in args:
            if isinstance(value, Weight):
                last = (region := value._region).last
                if last is None or last[0] != lease.blocks.get(region.chunk):
                    del lease  # Or its chunks would stay pinned.
                    return _compute(op, args, kwargs)
                value = last[1]
            operands.append(value)
        embedding.follow()
        return function(*operands, **kwargs)

    return compute


def _compute_custom(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """It may keep its input, or return it, and then a write to the result would spoil the block."""
    if targets := _weights(views.written(op, args, kwargs)):
        return _edit(op, args, kwargs, targets)
    result = _compute(op, args, kwargs, leases.Lease.tensor)
    return _torch.tree_map_only(torch.Tensor, lambda x: x.clone() if leases.is_on_block(x) else x, result)


def _on_blocks(values: Iterable[Any], lease: leases.Lease, place: _Place) -> list[Any]:
    placed = []
    for value in values:
        if isinstance(value, Weight):
            value = place(lease, value._region)
        elif type(value) is list:
            value = _on_blocks(value, lease, place)
        placed.append(value)
    return placed


def _compute_exactly(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if reads.needs_masters(op, args, kwargs):
        args = _torch.tree_map_only(Weight, lambda w: _in_fp32(w) if w._stored.is_narrowed else w, args)
    return _compute(op, args, kwargs)


def _write_or_compute(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if targets := _weights(views.written(op, args, kwargs)):
        return _edit(op, args, kwargs, targets)
    if op.overloadpacket is aten.set_:
        name = _weights(args)[0]._stored.name
        raise Error(f"set_() cannot share the memory of {name}, which is sharded; use copy_() instead")
    # An average outside the sidecars is in fp32, and `lerp_` takes no other type with it.
    is_exact = op in _torch.LERPS or (op is aten.copy_.default and reads.needs_masters(op, args, {}))
    if is_exact and all(target.dtype == torch.float32 for target in _torch.tree_leaves(args[0])):
        args = _torch.tree_map_only(Weight, lambda w: _in_fp32(w) if w.dtype != torch.float32 else w, args)
    return _compute(op, args, kwargs)


def _in_fp32(weight: Weight) -> torch.Tensor:
    whole, layout = memory.read(weight._stored, torch.float32)[0].to(device()), weight._layout
    return whole.as_strided(layout.shape, layout.stride(), layout.storage_offset())


def _edit(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], targets: list[Weight]) -> Any:
    """Reads, edits and writes. An edit that changes nothing needs no other rank."""
    for weight in _weights((*args, *kwargs.values())):
        if views.changes_layout(op) or weight.dtype != weight._stored.layout.dtype:
            refuse_write(targets[0], str(op))
    outputs = views.written(op, args, kwargs)
    if all(memory.is_replayed(weight._stored) for weight in targets):
        if torch.Tag.nondeterministic_seeded in op.tags:  # So that later draws are what they were.
            views.run_on_copies(op, args, kwargs, Weight, _blank)
    elif pairs := _lerp_pairs(op, args):
        memory.lerp(pairs, args[2])
        for weight in targets:
            lost_writes.forget(weight._stored)
    else:
        return _edit_copies(op, args, kwargs, targets)
    results = outputs[: len(_torch.schema(op).returns)]
    return tuple(results) if len(results) > 1 else next(iter(results), None)


def _blank(weight: Weight) -> torch.Tensor:
    stored = weight._stored
    dtype = torch.float32 if stored.is_trained or stored.is_narrowed else weight.dtype
    return torch.zeros_like(stored.layout, dtype=dtype, device=device())


def _lerp_pairs(op: OpOverload, args: tuple[Any, ...]) -> list[tuple[Stored, Stored]]:
    """Each target and its source, if the sidecars can do the operator where they keep them."""
    # From a half on, PyTorch counts back from the source, so as to reach it exactly.
    if op not in _torch.LERPS or not 0 <= args[2] < 0.5:
        return []
    pairs = list(zip(_torch.tree_leaves(args[0]), _torch.tree_leaves(args[1]), strict=True))
    for pair in pairs:
        if not all(isinstance(w, Weight) and w._is_whole() and not w._stored.is_raw for w in pair):
            return []
        if len({(w.shape, w.stride()) for w in pair}) > 1:
            return []
    return [(target._stored, source._stored) for target, source in pairs]


def _edit_copies(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], targets: list[Weight]) -> Any:
    narrow = {w.dtype for w in targets if w._stored.is_narrowed or memory.exact_dtype(w._stored) != w.dtype}
    outputs = _torch.tree_leaves(views.written(op, args, kwargs))

    def widen(value: torch.Tensor) -> torch.Tensor:
        is_input = not isinstance(value, Weight) and not any(value is output for output in outputs)
        return value.float() if is_input and value.dtype in narrow else value

    def fetch(weight: Weight) -> torch.Tensor:
        stored = weight._stored
        if weight.dtype in narrow:
            return memory.read(stored, torch.float32)[0].to(device())
        return views.plain_copy(Weight.wrap(Region(stored, stored.layout)))

    args, kwargs = _torch.tree_map_only(torch.Tensor, widen, (args, kwargs))
    result, changed = views.run_on_copies(op, args, kwargs, Weight, fetch)
    for weight, value in changed:
        _store(weight._stored, value)
    return result


def _store(stored: Stored, value: torch.Tensor) -> None:
    # A frozen weight that changes during training may be an average, whose small updates would round away.
    if stored.is_narrowed and session.client.clock()[0]:
        memory.widen([stored])
    memory.write(stored, value)
    lost_writes.forget(stored)


def _copy_into(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A copy into a whole parameter, as by `load_state_dict`, is a write even if it changes nothing here."""
    target, source = args[:2]
    if not (isinstance(target, Weight) and target._is_whole()):
        return _write_or_compute(op, args, kwargs)
    is_exact = getattr(source, "_is_exact", False)
    if isinstance(source, Weight):
        stored, is_whole = source._stored, source._is_whole()
        is_exact |= is_whole
        source = memory.read(stored, memory.exact_dtype(stored))[0] if is_whole else source._copy()
    _store(target._stored, source if is_exact else _with_masters(target._stored, source))
    return target


def _with_masters(stored: Stored, source: torch.Tensor) -> torch.Tensor:
    """Keeps each master whose working weight is unchanged, or `p.copy_(p.clamp(...))` would round it."""
    if (
        session.identity.data_rank
        or memory.is_replayed(stored)
        or memory.exact_dtype(stored) == stored.layout.dtype
    ):
        return source
    masters = memory.read(stored, torch.float32)[0]
    source = source.to("cpu", torch.float32)
    return torch.where(source == masters.to(stored.layout.dtype), masters, source)


def exact(value: torch.Tensor) -> torch.Tensor:
    """Marks a value that is being loaded: it replaces every master, however close."""
    value = value.detach()
    vars(_torch.local_tensor(value))["_is_exact"] = True
    return value


def _weights(values: Any) -> list[Weight]:
    return views.among(values, Weight)


def refuse_write(weight: views.View, what: str) -> NoReturn:
    raise Error(
        f"{what} would change {weight._stored.name}, which is sharded; do it before shardkeep.shard(), or "
        "compute the new value and, on every rank, copy_() it into the whole parameter, or load it"
    )


@contextlib.contextmanager
def gathered(*parameters: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """Gives a plain tensor for each parameter, for code that cannot take a sharded one.

    Gradients flow back through them. They are copies, so changing one raises.
    """
    tensors = tuple(views.plain_copy(p) if isinstance(p, Weight) else p for p in parameters)
    yield tensors
    for parameter, tensor in zip(parameters, tensors, strict=True):
        # Bytes are compared because a raw pointer leaves no other trace.
        if tensor is not parameter and not have_same_bits(
            tensor.detach(), views.plain_copy(parameter.detach())
        ):
            refuse_write(cast(Weight, parameter), "a write or a step inside gathered()")

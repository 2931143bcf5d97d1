"""Every private name of PyTorch that shardkeep uses, and everything in PyTorch that it patches.

`tests/training/test_torch.py` checks each of them, on the oldest supported PyTorch and on the newest.
"""

import contextlib
import copy
import functools
import operator
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import nn
from torch._C._distributed_c10d import HashStore as HashStore
from torch._dynamo import compiled_autograd, eval_frame, output_graph, trace_rules
from torch._dynamo import utils as dynamo_utils
from torch._dynamo.variables import builder
from torch._guards import TracingContext, tracing
from torch._ops import HigherOrderOperator as HigherOrderOperator
from torch._ops import OpOverload as OpOverload
from torch.autograd.function import BackwardCFunction
from torch.distributed import distributed_c10d as c10d
from torch.fx import GraphModule
from torch.optim.swa_utils import AveragedModel
from torch.utils._foreach_utils import _foreach_supported_types
from torch.utils._python_dispatch import is_traceable_wrapper_subclass as is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

Batches = _BaseDataLoaderIter
"""What `iter()` of a DataLoader gives."""

T = TypeVar("T", bound=torch.Tensor)
W = TypeVar("W", bound="Wrapper")
F = TypeVar("F", bound=Callable[..., Any])

# Patches

PATCHED: dict[str, tuple[Any, str]] = {
    # To tell sends and receives from collectives.
    "send": (dist.ProcessGroup, "send"),
    "recv": (dist.ProcessGroup, "recv"),
    "recv_anysource": (dist.ProcessGroup, "recv_anysource"),
    # To give it master weights.
    "average": (AveragedModel, "update_parameters"),
    # On a GPU it would ask for the weights' addresses.
    "flatten": (nn.RNNBase, "flatten_parameters"),
    # `Module.to()` would swap such a parameter for a plain one, even with nothing to change.
    "swaps": (nn.modules.module, "is_traceable_wrapper_subclass"),
    # To bring a loader's iterator back to its place after a restart.
    "loader_iter": (DataLoader, "__iter__"),
    "loader_next": (Batches, "__next__"),
    # To have weights traced as plain tensors, and to give them memory when the graph runs.
    "dynamo_value": (builder.VariableBuilder, "_wrap"),
    "dynamo_backend": (output_graph.OutputGraph, "call_user_compiler"),
    # To keep it from compiling our own functions.
    "dynamo_frame": (trace_rules, "check"),
    # To refuse it before it looks into weights.
    "compiled_autograd": (compiled_autograd.AutogradCompilerInstance, "begin_capture"),
    # To let fp32 inputs meet narrowed weights in a graph.
    "dynamo_node": (dynamo_utils, "run_node"),
    # Only inside `empty_weights`.
    "new_parameter": (nn.Parameter, "__new__"),
    # On GPUs, to see a stream fall behind other ranks; and inside `profile`.
    "wait": (dist.Work, "wait"),
    # Only inside `profile`.
    "new_group": (c10d, "_register_pg_in_world"),
}


def patch(name: str, wrap: Callable[[Any], Any]) -> contextlib.ExitStack[Any]:
    """Replaces a function with `wrap(function)`: for good, or until the end of a `with` on the result."""
    owner, attribute = PATCHED[name]
    undo = contextlib.ExitStack()
    undo.callback(setattr, owner, attribute, vars(owner)[attribute])
    setattr(owner, attribute, wrap(getattr(owner, attribute)))
    return undo


# Tensors


_NO_MEMORY = (
    "a sharded parameter and its gradient have no memory of their own; call a C++ extension from a Python "
    "torch.autograd.Function or inside shardkeep.gathered(), as also to_dlpack(), and in place of "
    "`other.data = p.data` write other.data.copy_(p.data)"
)


Geometry = tuple[Any, ...]


def geometry(layout: torch.Tensor, dtype: torch.dtype, device: torch.device) -> Geometry:
    """Of a `Wrapper` with the shape, the strides and the offset of `layout`."""
    return layout.shape, layout.stride(), layout.storage_offset(), None, dtype, torch.strided, device


_make_wrapper: Callable[..., Any] = torch.Tensor._make_wrapper_subclass
# conda-forge's PyTorch 2.6 lacks it, and faults where others would raise.
_set_memory_error = getattr(torch._C, "_set_storage_data_ptr_access_error_msg", lambda *_: None)
_storage_address = torch._C._storage_address  # type: ignore[attr-defined]


class Wrapper(torch.Tensor):
    """A tensor with no memory, whose operators go to `__torch_dispatch__`."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def without_memory(cls: type[W], geometry: Geometry) -> W:
        # A view must be an inference tensor exactly if its base is, and parameters never are.
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False):
                return cls.without_memory(geometry)
        tensor: W = _make_wrapper(cls, *geometry)
        # After `plain.data = tensor`, which has no hook, a kernel would follow a null pointer.
        _set_memory_error(_storage_address(tensor), _NO_MEMORY)
        return tensor


class CountsAsParameter:
    """Makes a subclass of `Tensor` pass `isinstance(x, nn.Parameter)`."""

    _is_param = True


# The C++ tensor's own attributes, for a subclass that overrides them.
get_gradient: Callable[[torch.Tensor], Any] = cast(Any, torch._C.TensorBase.grad).__get__
set_gradient: Callable[[torch.Tensor, None], None] = cast(Any, torch._C.TensorBase.grad).__set__
REAL_REQUIRES_GRAD: Any = torch._C.TensorBase.requires_grad
set_memory: Callable[[torch.Tensor, torch.Tensor], None] = cast(Any, torch._C.TensorBase.data).__set__
"""`tensor.data = other`, after which `tensor` still has its class, its version and its place in autograd."""

is_alias_of: Callable[[torch.Tensor, torch.Tensor], bool] = torch._C._is_alias_of  # type: ignore[attr-defined]
storage_at: Callable[..., torch.UntypedStorage] = torch._C._construct_storage_from_data_pointer  # type: ignore[assignment]


def as_subclass(kind: type[T], value: torch.Tensor, requires_grad: bool) -> T:
    """A leaf on the memory of `value`, made without the class's own constructor."""
    return torch.Tensor._make_subclass(kind, value, requires_grad)


def inner_tensors(wrapper: Any) -> dict[str, torch.Tensor]:
    """What a traceable wrapper subclass consists of, by attribute."""
    parts = {name: getattr(wrapper, name) for name in wrapper.__tensor_flatten__()[0]}
    return {name: part for name, part in parts.items() if isinstance(part, torch.Tensor)}


def with_inner_tensors(wrapper: Any, parts: dict[str, torch.Tensor]) -> Any:
    """Another like it, with these in the place of its own."""
    names, context = wrapper.__tensor_flatten__()
    parts = {name: getattr(wrapper, name) for name in names} | parts
    return type(wrapper).__tensor_unflatten__(parts, context, wrapper.shape, wrapper.stride())


def is_dtensor(tensor: Any) -> bool:
    """Importing the class takes a second, and a script that has one has done so."""
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local_tensor(tensor: Any) -> torch.Tensor:
    """This rank's part of a DTensor, or else the tensor itself."""
    local: torch.Tensor = tensor._local_tensor if is_dtensor(tensor) else tensor
    return local


def as_dtensor_subclass(kind: Callable[..., T], dtensor: Any) -> T:
    return kind(dtensor._local_tensor, dtensor._spec, requires_grad=False)


def version(tensor: torch.Tensor) -> int:
    """How often it has been written to. PyTorch does not count that for an inference tensor."""
    return 0 if tensor.is_inference() else tensor._version


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor of which it is a view, or else itself."""
    return tensor if tensor._base is None else tensor._base


def raw_stream(gpu: int) -> int:
    return torch._C._cuda_getCurrentRawStream(gpu)


# Operators

aten = torch.ops.aten
CAN_ASSIGN_DATA = aten._has_compatible_shallow_copy_type.default
UNSCALE = aten._amp_foreach_non_finite_check_and_unscale_.default
ZERO_EACH = aten._foreach_zero_.default
NORM_OF_EACH = aten._foreach_norm.Scalar
MULTIPLY_EACH = (aten._foreach_mul_.Tensor, aten._foreach_mul_.Scalar)
LERPS = (aten.lerp_.Scalar, aten._foreach_lerp_.Scalar)
CONVERT = aten._to_copy.default
LAZY_VIEWS = (aten._conj.default, aten._neg_view.default)
UNSAFE_VIEW = aten._unsafe_view.default


def allow_foreach(kind: type[torch.Tensor]) -> None:
    """Has `torch.nn.utils` clip tensors of this class with one operator for them all."""
    _foreach_supported_types.append(kind)


native: Callable[[OpOverload], Callable[..., Any]] = operator.attrgetter("_op")
"""The operator with no Python around it."""


def schema(op: OpOverload) -> Any:
    return op._schema


def is_composite(op: OpOverload, device: torch.device) -> bool:
    """Whether PyTorch would run it as other operators there. A kernel of its own comes first."""

    def has_kernel(key: str) -> bool:
        return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)

    own = (device.type.upper(), "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
    return has_kernel("CompositeImplicitAutograd") and not any(map(has_kernel, own))


def decompose(op: OpOverload, args: Any, kwargs: Any) -> Any:
    """`op.decompose` would prefer what was written for compilers, which calls no fused kernel."""
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


function_modes: Callable[[], list[Any]] = torch.overrides._get_current_function_mode_stack

# Compilers

ENTER_AUTOCAST = torch.amp._enter_autocast  # type: ignore[attr-defined]
SET_GRAD_MODE = torch._C._set_grad_enabled
ENTER_INFERENCE, DISABLE_HOOKS = "_enter_inference_mode", "_saved_tensors_hooks_disable"
MODE_ENDS = {
    ENTER_INFERENCE: "_exit_inference_mode",
    DISABLE_HOOKS: "_saved_tensors_hooks_enable",
    "_enter_dual_level": "_exit_dual_level",
    **{f"_{name}_increment_nesting": f"_{name}_decrement_nesting" for name in ("grad", "jvp", "vmap")},
}
"""The names of the nodes that enter a mode, each with that of the one that leaves it."""
is_inside_transform = torch._C._functorch.is_functorch_wrapped_tensor
set_tracer: Callable[[Any], Any] = torch._C._dynamo.eval_frame.set_eval_frame
"""Sets what Dynamo does with each new frame of this thread, and returns what it did before."""


def not_compiled(function: F) -> F:
    """Dynamo may trace it for a caller, but makes no graph of it alone."""
    eval_frame.skip_code(function.__code__)
    return function


def outside_graphs(function: F) -> F:
    """`torch.compiler.disable`, at a tenth of its cost for each call."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        tracer = set_tracer(None)
        try:
            return function(*args, **kwargs)
        finally:
            set_tracer(tracer)

    vars(call)["_torchdynamo_disable"] = True
    return cast(F, not_compiled(call))


def inductor_uses_cuda_graphs(backend: Any) -> bool:
    if getattr(backend, "__name__", "") != "inductor":
        return False
    from torch._inductor import config

    return bool(getattr(backend, "config", {}).get("triton.cudagraphs", config.triton.cudagraphs))


def as_fakes(inputs: list[Any]) -> list[Any]:
    """The inputs of the graph that a backend is compiling, as tensors with no values."""
    mode: Any = TracingContext.get().fake_mode
    return [
        dynamo_utils.to_fake_tensor(value, mode) if isinstance(value, torch.Tensor) else value
        for value in inputs
    ]


def compile_part(backend: Any, part: GraphModule, fakes: list[Any]) -> tuple[Any, Any]:
    """Gives `backend` a part of the graph that it was called for. Returns the result, and fake outputs."""
    shared = TracingContext.get()
    # A backward is compiled later, from what its forward has left in the context.
    context = copy.copy(shared)
    context.fw_metadata, context.fakify_first_call = None, True
    with tracing(context):
        compiled = backend(part, list(fakes))
        # After AOTAutograd, the first call gives fakes with the strides of the real results.
        # A checkpoint around the call would count what this saves.
        with cast(Any, shared.fake_mode), dynamo_utils._disable_saved_tensors_hooks_during_tracing():
            return compiled, (compiled if context.fw_metadata else part)(*fakes)


# Autograd

backward_id = torch._C._current_graph_task_id
"""Autograd's number for the backward pass that this thread is in, or -1."""
current_node: Callable[[], Any] = torch._C._current_autograd_node
accumulates_everywhere: Callable[[], bool] = torch.autograd._is_checkpoint_valid
"""False under `autograd.grad` and `backward(inputs=...)`."""
next_node_number: Callable[[], int] = torch.autograd._get_sequence_nr  # type: ignore[attr-defined]
node_number: Callable[[Any], int] = operator.methodcaller("_sequence_nr")

SAVED_TENSORS: Any = torch._C._FunctionBase.saved_tensors


def before_functions(prepare: Callable[[Any, Any], None]) -> None:
    """Calls `prepare` with each `autograd.Function` and the class of its `ctx`, when it is first applied."""

    @outside_graphs
    def start(context: Any) -> None:
        kind = type(context)
        kind.__init__ = object.__init__
        prepare(kind._forward_cls, kind)

    BackwardCFunction.__init__ = start  # type: ignore[method-assign, assignment]


_top_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)


def can_nest_saved_tensor_hooks() -> bool:
    """Before 2.8, PyTorch does not tell which hooks there are already."""
    return _top_hooks is not None and torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]


def saved_tensor_hooks() -> tuple[Any, Any] | None:
    """The functions that pack and unpack what autograd saves, if any."""
    return _top_hooks(False) if _top_hooks else None


_LINEAR = nn.Linear.forward.__code__
_ENGINE = torch.autograd.graph._engine_run_backward.__code__


def is_linear_layer(caller: FrameType | None) -> bool:
    """Whether an operator comes from `nn.Linear`, or from autograd's formula for a product of matrices."""
    # Autograd's threads for GPUs have no frame of their own.
    if caller is None or caller.f_code is _ENGINE:
        return type(current_node()).__name__ in ("MmBackward0", "AddmmBackward0")
    return caller.f_code is _LINEAR


def is_in_backward() -> bool:
    return backward_id() != -1


def is_in_compiled_autograd() -> bool:
    return compiled_autograd.in_compiled_autograd_region


def after_backward(callback: Callable[[], Any]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def set_for_backward(key: str, value: bool) -> None:
    """Sets a flag of this thread, which autograd hands on to the threads that run its backward passes."""
    torch._C._stash_obj_in_tls(key, value)


def is_set_for_backward(key: str) -> bool:
    return torch._C._is_key_in_tls(key) and bool(torch._C._get_obj_in_tls(key))


def gradient_hooks(tensor: Any) -> tuple[Any, Any]:
    """The dictionaries, or None, of `register_hook` and of `register_post_accumulate_grad_hook`."""
    return tensor._backward_hooks, tensor._post_accumulate_grad_hooks


def set_gradient_hooks(tensor: Any, hooks: tuple[Any, Any]) -> None:
    tensor._backward_hooks, tensor._post_accumulate_grad_hooks = hooks


# Modules


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    return module._parameters


def own_modules(module: nn.Module) -> dict[str, nn.Module | None]:
    return module._modules


COMPILED_PREFIX = "_orig_mod."
"""What `torch.compile(module)` puts in the names of the module's tensors."""


def uncompiled(module: nn.Module) -> nn.Module:
    inner = module._modules.get("_orig_mod")
    return module if inner is None else uncompiled(inner)


def own_buffers(module: nn.Module) -> dict[str, torch.Tensor | None]:
    return module._buffers


_tables_in = operator.itemgetter(
    "_parameters", "_buffers", "_modules", "_forward_pre_hooks", "_forward_hooks"
)


def module_tables(module: nn.Module) -> list[dict[Any, Any]]:
    """Its attributes, parameters, buffers, children and forward hooks."""
    held = vars(module)
    return [held, *_tables_in(held)]


def forward_hooks(module: nn.Module) -> list[Any]:
    """Those before its forward, and those after."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def forward_pre_hooks(module: nn.Module) -> list[Any]:
    return list(module._forward_pre_hooks.values())


def pruned_name(hook: Any) -> str:
    return str(hook._tensor_name)


def drop_flat_weights(module: nn.RNNBase) -> Callable[[], None]:
    """Drops its weak references to its weights, and returns what makes them again."""
    module._flat_weight_refs = []
    return module._init_flat_weights


# Optimizers

_STEP_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
OPTIMIZER_HOOKS = (
    *_STEP_HOOKS,
    *(
        f"_optimizer_{call}_{when}_hooks"
        for call in ("state_dict", "load_state_dict")
        for when in ("pre", "post")
    ),
)
"""The attributes that hold them."""


def drop_step_hooks(optimizer: Any) -> None:
    vars(optimizer).update({name: {} for name in _STEP_HOOKS})


def step_without_hooks(optimizer: Any) -> Callable[..., Any]:
    step: Any = type(optimizer).step
    own: Callable[..., Any] = step.__wrapped__ if getattr(step, "hooked", False) else step
    return own


def keep_schedulers_off(step: Any) -> None:
    """A scheduler would wrap `optimizer.step`, only to do what `note_step_for_schedulers` does."""
    vars(step)["_wrapped_by_lr_sched"] = True


def note_step_for_schedulers(optimizer: Any) -> None:
    optimizer._opt_called = True


# Loaders


def has_started_workers(loader: Any) -> bool:
    return getattr(loader, "_iterator", None) is not None


def index_sampler(loader: Any) -> Any:
    return getattr(loader, "_index_sampler", None)


# torch.distributed


def process_groups() -> list[dist.ProcessGroup]:
    return list(c10d._world.pg_map)


def sequence_number(group: Any) -> int:
    """How many collectives this rank has started in the group. Not every backend counts them."""
    return int(group._get_sequence_number_for_group())


def unawaited_collectives() -> int:
    """How many functional collectives, such as DTensor's, have yet to be waited for."""
    return torch._C._distributed_c10d._get_work_registry_size()


def is_in_distributed_checkpoint() -> bool:
    """Whether `get_state_dict` or `set_state_dict` is running. Importing them to patch them is slow."""
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe()))
    return "torch.distributed.checkpoint.state_dict" in modules

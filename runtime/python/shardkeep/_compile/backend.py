"""Has Dynamo trace weights as plain tensors, and stands between it and the backend that the script chose."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import nn
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.passes.split_module import split_module

from .. import _torch
from .._native import Error
from .._params import gradients, quantized
from .._params.weight import Weight
from .._runtime.device import device
from .._runtime.stored import Stored
from . import cuts, segment
from .aliases import tensors

_Backend = Callable[[GraphModule, list[Any]], Callable[..., Any]]

_PACKAGE = os.path.join(os.path.dirname(_torch.__file__), "")


@functools.cache
def install() -> None:
    def trace(wrap: Callable[..., Any]) -> Callable[..., Any]:
        def call(builder: Any, value: Any) -> Any:
            if not _weights_in(value):
                return wrap(builder, value)
            with gradients.hidden(), _as_plain(value):
                return builder.wrap_tensor(value)

        return call

    def stand_between(compile_graph: Callable[..., Any]) -> Callable[..., Any]:
        def call(output: Any, *args: Any) -> Any:
            backend = output.compiler_fn
            output.compiler_fn = functools.wraps(backend)(functools.partial(_compile, backend))
            try:
                return compile_graph(output, *args)
            finally:
                output.compiler_fn = backend

        return call

    def refuse_weights(capture: Callable[..., Any]) -> Callable[..., Any]:
        @_torch.outside_graphs
        def call(compiler: Any, inputs: list[Any], *args: Any) -> Any:
            if names := [weight._stored.name for value in inputs for weight in _weights_in(value)]:
                raise Error(f"compiled autograd cannot use {names[0]}, which is sharded; turn it off")
            return capture(compiler, inputs, *args)

        return call

    def skip_our_frames(is_skipped: Callable[..., bool]) -> Callable[..., bool]:
        # Inside a compiled step, Dynamo would try to make a graph of each of our hooks.
        def call(code: Any, *args: Any, **kwargs: Any) -> bool:
            return getattr(code, "co_filename", "").startswith(_PACKAGE) or is_skipped(code, *args, **kwargs)

        return call

    _torch.patch("compiled_autograd", refuse_weights)
    _torch.patch("dynamo_frame", skip_our_frames)
    _torch.patch("dynamo_value", trace)
    _torch.patch("dynamo_backend", stand_between)


@contextlib.contextmanager
def _as_plain(value: torch.Tensor) -> Iterator[None]:
    """Dynamo goes by the class. It makes its guards later, from the real one."""
    kind = type(value)
    if isinstance(value, Weight):
        value.__class__ = nn.Parameter if isinstance(value, nn.Parameter) else torch.Tensor  # type: ignore[assignment]
    try:
        yield
    finally:
        value.__class__ = kind


def _weights_in(value: Any) -> list[Weight]:
    return quantized.weights_in(value) if issubclass(type(value), torch.Tensor) else []


def _compile(backend: _Backend, graph: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    placeholders = graph.graph.find_nodes(op="placeholder")
    found = zip(placeholders, map(_weights_in, inputs), strict=True)
    weights = {node: [weight._stored for weight in own] for node, own in found if own}
    # Inductor's freezing makes constants of weights, which would then miss every step.
    has_constants = any(map(_weights_in, (*graph.parameters(), *graph.buffers())))
    if has_constants or (weights and _writes_to(weights, graph)):
        return graph
    if not weights:
        return backend(graph, inputs)
    if device().type == "cuda" and uses_cuda_graphs(backend):
        return _refuse_cuda_graphs
    if graph.graph.find_nodes(op="call_function", target=torch.autograd.grad):
        return _refuse_backward
    with gradients.hidden():
        fakes = _torch.as_fakes(inputs)
    parts = cuts.choose(graph.graph, weights)
    if not any(parts.values()):
        return segment.Segment(backend(graph, fakes), graph.graph)
    return _compile_in_parts(backend, graph, parts, fakes)


def _compile_in_parts(
    backend: _Backend, graph: GraphModule, parts: dict[Node, int], fakes: list[Any]
) -> GraphModule:
    """Returns a graph that calls a `Segment` for each part in turn."""
    whole = split_module(graph, graph, parts.__getitem__, keep_original_order=True)
    last = whole.graph.find_nodes(op="call_module")[-1].target

    class Compiler(Interpreter):
        def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
            part: Any = whole.get_submodule(target)
            [output] = part.graph.find_nodes(op="output")
            is_single = isinstance(output.args[0], Node)
            output.args = (output.args if is_single else output.args[0] or (),)
            if target != last and part.graph.find_nodes(op="call_function", target=_torch.SET_GRAD_MODE):
                # The next part sets its own mode, but must be called in that of the whole graph.
                with part.graph.inserting_before(output):
                    part.graph.call_function(_torch.SET_GRAD_MODE, (torch.is_grad_enabled(),))
            part.recompile()
            compiled, results = _torch.compile_part(backend, part, args)
            run = segment.Segment(compiled, part.graph)
            delattr(whole, target)
            setattr(whole, target, (lambda *inputs: run(*inputs)[0]) if is_single else run)
            return results[0] if is_single else results

    Compiler(whole).run(*fakes)
    return whole


def _writes_to(weights: dict[Node, list[Stored]], graph: GraphModule) -> bool:
    """An edit goes through the sidecars, so such a graph runs operator by operator."""
    fakes = [fake for node in weights for fake in tensors(node)]
    written = [value for node in graph.graph.nodes for value in tensors(node) if _torch.version(value)]
    # The `_foreach_` operators do not count their writes to fakes.
    for node in graph.graph.nodes:
        if re.fullmatch(r"_foreach_\w+_(\.\w+)?", getattr(node.target, "__name__", "")):
            written += [value for target in _torch.tree_leaves(node.args[0]) for value in tensors(target)]
    return any(_torch.is_alias_of(value, fake) for value in written for fake in fakes)


def uses_cuda_graphs(backend: Any) -> bool:
    return getattr(backend, "__name__", "") == "cudagraphs" or _torch.inductor_uses_cuda_graphs(backend)


def _refuse_cuda_graphs(*_: Any) -> NoReturn:
    raise Error(
        "CUDA graphs cannot capture sharded weights, whose addresses change from step to step; compile "
        'without mode="reduce-overhead", and write "max-autotune-no-cudagraphs" for "max-autotune"'
    )


def _refuse_backward(*_: Any) -> NoReturn:
    raise Error(
        "a graph that uses sharded weights cannot hold a backward pass; turn trace_autograd_ops off, or call "
        "backward() and autograd.grad() outside the compiled function"
    )

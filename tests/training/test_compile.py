"""`torch.compile` of sharded models, beside plain ones that are not compiled."""

import weakref

import pytest
import torch
import torch.nn.functional as F
import transformers
from jobs import ALONE, BF16, TWO, on
from torch import nn
from torch._dynamo.convert_frame import output_codes
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from twins import WIDTH, Twins, adamw, batch, mlp, regress

import shardkeep
from shardkeep._compile.backend import uses_cuda_graphs
from shardkeep._runtime import leases

needs_nested_hooks = pytest.mark.skipif(torch.__version__ < (2, 8), reason="older ones save whole weights")
needs_traced_llama = pytest.mark.skipif(
    torch.__version__ < (2, 8), reason="older ones cannot trace transformers"
)


@pytest.fixture(autouse=True)
def _no_old_graphs():
    torch.compiler.reset()
    counters.clear()


def llama(layers=3):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 64}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=layers, use_cache=False, tie_word_embeddings=True
    )
    return transformers.LlamaForCausalLM(config)


def predict(model, *_):
    text = torch.randint(64, (2, 6))
    F.cross_entropy(model(text).logits.flatten(0, 1).float(), text.flatten()).backward()


def compile_each(modules, backend="aot_eager"):
    counter = CompileCounterWithBackend(backend)
    for module in modules:
        module.compile(backend=counter, fullgraph=True)
    return counter


def only_ours(function, twins, **options):
    """`function(model, ...)`, compiled for the sharded model alone."""
    compiled = torch.compile(function, **{"backend": "aot_eager", "fullgraph": True} | options)
    return lambda model, *args: (compiled if model is twins.model else function)(model, *args)


@pytest.fixture
def pinned(monkeypatch):
    """Gives the number of chunks that tensors keep in their blocks."""
    alive, start = weakref.WeakSet(), leases.Lease.__init__

    def note(lease, *args):
        start(lease, *args)
        alive.add(lease)

    def count():
        leases.end()
        return len({chunk for lease in alive for chunk in lease.blocks})

    monkeypatch.setattr(leases.Lease, "__init__", note)
    return count


@on(TWO)
@needs_traced_llama
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_the_blocks_of_a_llama_share_one_graph(job, reentrant):
    def checkpointed(forward):
        return lambda x, **options: checkpoint(lambda x: forward(x, **options), x, use_reentrant=reentrant)

    twins, counter = Twins(llama), CompileCounterWithBackend("aot_eager")
    for layer in twins.model.model.layers:
        forward = torch.compile(layer.forward, backend=counter, fullgraph=True)
        layer.forward = forward if reentrant is None else checkpointed(forward)
    twins.train(predict, max_norm=0.5)
    # A reentrant checkpoint first runs with no gradients.
    assert counter.frame_count == 1 + bool(reentrant)


@on(TWO)
@needs_traced_llama
def test_a_whole_llama_is_one_graph_for_dynamo(job):
    twins = Twins(llama)
    forward = only_ours(lambda model, text: model(text), twins)
    twins.train(lambda model, *_: predict(lambda text: forward(model, text)))
    assert counters["stats"]["unique_graphs"] == 1


@on(ALONE)
def test_inductor_gives_the_plain_result_and_a_new_model_finds_its_kernels_in_the_cache(job):
    for _ in range(2):
        torch.compiler.reset()
        counters.clear()
        twins = Twins(lambda: mlp(2))
        # In PyTorch 2.6, `compile()` of a built-in module compiles nothing.
        twins.model.forward = torch.compile(twins.model.forward, fullgraph=True, mode="reduce-overhead")
        twins.train()
    assert counters["inductor"]["fxgraph_cache_hit"] > 0 == counters["inductor"]["fxgraph_cache_miss"]


@on(TWO)
def test_a_model_that_was_compiled_and_run_before_shard(job):
    def build():
        model = mlp()
        if built:
            model.compile(backend="aot_eager", fullgraph=True)
            with torch.no_grad():
                model(batch())
        built.append(model)
        return model

    built = []
    Twins(build).train()


@on(TWO)
@needs_nested_hooks
def test_a_whole_model_holds_neither_its_weights_nor_all_its_gradients(job, pinned):
    twins, events, most = Twins(lambda: mlp(24)), [], []

    def backend(graph, inputs):
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        def run(*args):
            outputs = compiled(*args)
            if type(outputs[0]) is torch.Tensor:
                most.append(pinned())
                outputs[0].register_hook(lambda _: events.append("backward"))
            return outputs

        return run

    twins.model.compile(backend=backend, fullgraph=True)
    for parameter in twins.model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda _: events.append("gradient"))
    loss = twins.model(batch()).sum()
    assert (max(most), pinned()) == (1, 0)
    loss.backward()
    assert max(map(len, "".join(event[0] for event in events).split("b"))) <= 6
    twins.optimizer.zero_grad()
    twins.train()


@on(TWO)
def test_ranks_take_different_compiled_blocks(job):
    twins = Twins(lambda: mlp(12))
    counter = compile_each(twins.model)
    twins.train(lambda model, rank, step: regress(model[: 1 + 2 * step] if rank else model[::-1]))
    assert counter.frame_count <= 2


def checkpoints_inside(model, x):
    for layer in model:
        x = checkpoint(layer, x, use_reentrant=False)
    return x


def autocast_inside(model, x):
    with torch.autocast("cpu", torch.bfloat16):
        return model(x).float()


def part_with_no_gradients(model, x):
    with torch.no_grad():
        target = model(x.flip(0))
    return model(x) - target


def a_list_that_lives_across_blocks(model, x):
    halves = x.chunk(2)
    return model(halves[0]) * halves[1]


def views_and_data(model, x):
    return model(x @ model[-1][0].weight.T) + model[0][0].weight.data[1]


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight.T, x.T @ gradient


def a_function_that_has_run_eagerly(model, x):
    return Product.apply(model(x), model[2][0].weight)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def a_reversed_gradient(model, x):
    features = model[0](x)
    flipped = Reversed.apply(features)
    return model[4](features) + model[7](flipped) + flipped


def a_late_hook(model, x):
    output = through(model[1:], features := model[0](x))
    features.register_hook(lambda gradient: gradient * -9)
    return output + features


def views_with_no_gradient(model, x):
    features = model[0](x)
    with torch.no_grad():
        column, row = features[:, :1], model[0][0].weight[0]
    return through(model[1:], features) - column * row


def a_detach_in_place(model, x):
    features = model[0](x)
    x = model[4](features * 2)
    features.detach_()
    return through(model[5:], x) + features


def a_teacher_that_ends_inside_a_part(model, x):
    with torch.no_grad():
        target = model(x)
    return model[-1](target)


def a_view_that_is_taken_just_after_a_teacher(model, x):
    features = model[0](x)
    with torch.no_grad():
        target = model[4](x)
    column = features[:, :1]
    return model[7](target) * column


def an_edit_that_a_view_sees(model, x):
    column = (positions := torch.arange(4))[:, None]
    for layer in model:
        x = layer(x) + column * 0.1
        positions += 1
    return x


def transforms_after_a_layer(model, x):
    x = torch.func.vmap(lambda row: model[4](row))(model[0](x))
    return sum(torch.func.jvp(lambda x: model[7](x), (x,), (x,)))


def an_inner_gradient(model, x):
    return model[7](torch.func.grad(lambda x: model[4](x).sum())(model[0](x)))


def a_teacher_in_inference_mode(model, x):
    features = model[0](x)
    with torch.inference_mode():
        target = x.tanh()
    return model[7](features) * target.clone()


def statistics_that_a_later_block_updates(model, x):
    mean, variance = torch.zeros(WIDTH), torch.ones(WIDTH)
    x = model[7](model[4](model[0](x) * variance.sqrt()))
    return F.batch_norm(x, mean, variance, training=True) * x


def through(layers, x):
    for layer in layers:
        x = layer(x)
    return x


def a_clamp(model, x):
    model[1][0].weight.data.clamp_(-0.1, 0.1)
    return model(x)


@on(TWO)
@pytest.mark.parametrize(
    "forward",
    [
        checkpoints_inside,
        autocast_inside,
        part_with_no_gradients,
        a_list_that_lives_across_blocks,
        views_and_data,
        a_function_that_has_run_eagerly,
        a_reversed_gradient,
        pytest.param(a_late_hook, marks=pytest.mark.skipif(torch.__version__ < (2, 16), reason="not traced")),
        views_with_no_gradient,
        a_detach_in_place,
        a_teacher_that_ends_inside_a_part,
        a_view_that_is_taken_just_after_a_teacher,
        an_edit_that_a_view_sees,
        transforms_after_a_layer,
        an_inner_gradient,
        a_teacher_in_inference_mode,
        statistics_that_a_later_block_updates,
    ],
)
def test_a_compiled_function_with(job, forward):
    twins = Twins(optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.1))
    run = only_ours(forward, twins)
    twins.train(lambda model, *_: run(model, batch()).square().mean().backward(), steps=2)


@on(TWO)
def test_under_inductor_later_blocks_edit_a_sum_and_a_factor_and_the_graph_is_still_cut(job):
    def forward(model, x):
        total, factor, outputs = 0, torch.ones(32), []
        for layer in model:
            outputs.append(x := layer(x) * (factor * 2))
            total += x
            factor *= 0.5
        return total + sum(outputs)

    def count(graph, inputs):
        parts.append(graph)
        return torch._dynamo.lookup_backend("inductor")(graph, inputs)

    parts, twins = [], Twins(lambda: nn.Sequential(*(nn.Linear(32, 32) for _ in range(3))))
    run = only_ours(forward, twins, backend=count)
    twins.train(lambda model, *_: run(model, torch.randn(4, 32)).square().mean().backward(), steps=2)
    assert len(parts) == 3


@on(TWO)
def test_a_graph_may_enable_gradients_for_a_caller_that_has_none(job):
    def forward(model, x):
        with torch.enable_grad():
            return model(x).square().mean()

    twins = Twins()
    run = torch.no_grad()(only_ours(forward, twins))
    twins.train(lambda model, *_: run(model, batch()).backward())


@on(TWO)
def test_a_checkpoint_may_be_around_the_call_that_compiles_several_blocks(job):
    twins = Twins()
    run = only_ours(lambda model, x: model(x), twins)
    twins.train(lambda model, *_: checkpoint(run, model, batch(), use_reentrant=False).sum().backward())


@on(ALONE)
@pytest.mark.skipif(torch.__version__ < (2, 16), reason="older ones may not trace backward")
def test_a_backward_pass_inside_a_graph_is_refused_by_name(job):
    with (
        torch._dynamo.config.patch(trace_autograd_ops=True),
        pytest.raises(shardkeep.Error, match="turn trace_autograd_ops off"),
    ):
        torch.compile(lambda model: model(batch()).sum().backward(), backend="aot_eager")(Twins().model)


def a_clamp_of_all_weights(model, x):
    with torch.no_grad():
        torch._foreach_clamp_max_(list(model.parameters()), 0.1)
    return model(x)


@on(TWO)
@pytest.mark.parametrize("edit", [a_clamp, a_clamp_of_all_weights])
def test_an_edit_inside_a_graph_reaches_the_sidecars(job, edit):
    twins = Twins()
    run = only_ours(edit, twins)
    twins.train(lambda model, *_: run(model, batch()).square().mean().backward())


@on(TWO)
def test_batches_of_many_sizes_need_two_graphs(job):
    twins = Twins()
    run = only_ours(lambda model, x: model(x), twins)
    twins.train(lambda model, rank, step: run(model, batch(2 + step + rank)).sum().backward(), steps=4)
    assert counters["stats"]["unique_graphs"] == 2


@on(TWO)
def test_a_view_that_leaves_a_graph_follows_its_weight(job, pinned):
    twins = Twins()
    run = only_ours(lambda model, x: (model[0](x), model[0][0].weight.t()[1:]), twins)
    ours, theirs = (run(model, batch())[1].detach() for model in (twins.model, twins.plain))
    assert pinned() == 0 or torch.__version__ < (2, 8)
    twins.train(lambda model, *_: (model(batch()).sum() + run(model, batch())[1].square().sum()).backward())
    assert_close(ours.clone(), theirs)


@on(TWO)
def test_a_whole_step_may_be_compiled_with_its_clip_and_optimizer(job):
    def step(model, optimizer, x):
        model(x).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
        optimizer.zero_grad()

    twins, compiled = Twins(lambda: mlp(2)), torch.compile(step, backend="aot_eager")
    for seed in range(3):
        x = torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(seed))
        step(twins.plain, twins.plain_optimizer, x)
        compiled(twins.model, twins.optimizer, x)
    twins.check()
    traced = {code().co_filename for code in output_codes.seen if code()}
    assert __file__ in traced
    assert not [name for name in traced if name.startswith(shardkeep.__path__[0])]


@on(TWO)
@needs_nested_hooks
def test_a_compiled_backward_refuses_values_that_have_changed(job):
    twins = Twins()
    twins.model.compile(backend="aot_eager", fullgraph=True)
    stale = twins.model(batch()).sum()
    twins.train(steps=1)
    for loss in (stale, twins.model(batch()).mul_(2).sum()):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    twins.optimizer.zero_grad()


@on(ALONE)
def test_compiled_autograd_is_refused_by_name(job):
    with (
        torch._dynamo.config.patch(compiled_autograd=True),
        pytest.raises(shardkeep.Error, match="compiled autograd"),
    ):
        torch.compile(regress, backend="aot_eager")(Twins(lambda: mlp(1)).model)


@on(BF16)
@pytest.mark.parametrize("parts", ["whole", "blocks", "wrapped", "checkpoints"])
def test_fp32_inputs_meet_narrow_weights_as_they_do_eagerly(job, parts):
    model = mlp(4)
    shardkeep.shard(model, optimizer := adamw(model))
    x = batch()
    expected = model(x)
    # The graph is then made while there are gradients, whose type is not the weights'.
    expected.sum().backward()
    compile_each({"whole": [model], "blocks": model}.get(parts, []))
    wrappers = {"wrapped": model, "checkpoints": lambda x: checkpoints_inside(model, x)}
    run = torch.compile(wrappers[parts], backend="aot_eager", fullgraph=True) if parts in wrappers else model
    assert_close(output := run(x), expected, rtol=0, atol=0)
    output.sum().backward()
    optimizer.step()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, False),
        ({"mode": "reduce-overhead"}, True),
        ({"mode": "max-autotune"}, True),
        ({"mode": "max-autotune-no-cudagraphs"}, False),
        ({"options": {"triton.cudagraphs": True}}, True),
        ({"backend": "cudagraphs"}, True),
    ],
)
def test_the_modes_that_use_cuda_graphs_are_recognized(monkeypatch, options, expected):
    def look(output, graph, *_):
        seen.append(uses_cuda_graphs(output.compiler_fn))
        return graph.forward

    seen = []
    monkeypatch.setattr(torch._dynamo.output_graph.OutputGraph, "call_user_compiler", look)
    torch.compile(nn.Tanh().forward, **options)(torch.ones(1))
    assert seen == [expected]

"""Embeddings, whose gradients are added as the rows that were looked up."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from jobs import ALONE, TWO, on
from torch import nn
from torch.nn.functional import embedding
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from twins import Twins

import shardkeep

ROWS = 50


class Table(nn.Embedding):
    """A lookup is followed only once another weight is used."""

    def __init__(self, **options):
        super().__init__(ROWS, 8, **options)
        self.scale = nn.Parameter(torch.randn(8))

    def forward(self, indices):
        return super().forward(indices) * self.scale


def indices():
    return torch.randint(5, (2, 6))


def untied(model):
    return model(indices()).sin().sum()


def tied(model):
    return (model(indices()) @ model.weight.T).sin().mean()


def checkpointed(model, reentrant):
    def inner(x):
        return x * tied(model)

    return checkpoint(inner, model(indices()), use_reentrant=reentrant).sin().mean()


def through_one_buffer(model):
    buffer = indices()
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
        return sum(model(buffer.add_(10)).sin().sum() for _ in range(2))


def jagged(model):
    nested = torch.nested.nested_tensor([indices()[0], indices()[0, :2]], layout=torch.jagged)
    return (embedding(nested, model.weight).values() @ model.scale).sin().sum()


def halved_at(node_of):
    def loss(model):
        rows = embedding(indices(), model.weight)
        result = (rows @ model.weight.T).sin().sum()
        node_of(rows).register_prehook(lambda gradients: (gradients[0] / 2,))
        return result

    return loss


def backward_events(loss):
    with torch.profiler.profile(profile_memory=True) as profile:
        loss.backward()
    return profile.events()


LOSSES = {
    "one-buffer": through_one_buffer,
    "jagged": jagged,
    "hook-on-the-lookup": halved_at(lambda rows: rows.grad_fn),
    "hook-on-the-accumulator": halved_at(lambda rows: rows.grad_fn.next_functions[0][0]),
    "untied": untied,
    "tied": tied,
    "three-lookups": lambda model: untied(model) + tied(model) + untied(model),
    "int32": lambda model: model(indices().int()).sin().sum(),
    "no-indices": lambda model: model(indices()[:0]).sum(),
    "one-index": lambda model: model(torch.tensor(3)).sin().sum(),
    "changed-in-place": lambda model: (embedding(indices(), model.weight).mul_(2) @ model.scale).sin().sum(),
    "of-a-view": lambda model: (embedding(indices(), model.weight[2:]) @ model.scale).sin().sum(),
    "last": lambda model: embedding(indices(), model.weight).sin().sum(),
    "checkpointed": lambda model: checkpointed(model, reentrant=False),
    "reentrant": lambda model: checkpointed(model, reentrant=True),
}


@on(TWO)
@pytest.mark.parametrize("name", LOSSES)
def test_a_use(job, name):
    Twins(Table).train(lambda model, *_: LOSSES[name](model).backward(), max_norm=1)


@on(TWO)
@pytest.mark.parametrize(
    "options", [{"padding_idx": 2}, {"padding_idx": -1}, {"scale_grad_by_freq": True}], ids=str
)
def test_an_option(job, options):
    Twins(lambda: Table(**options)).train(lambda model, *_: tied(model).backward(), max_norm=1)


@on(TWO)
def test_a_graph_that_is_run_twice(job):
    def twice(model, *_):
        loss = untied(model)
        loss.backward(retain_graph=True)
        loss.backward()

    Twins(Table).train(twice, max_norm=1)


@on(ALONE)
def test_whoever_asks_for_the_gradient_gets_all_of_it(job):
    def gradients(model):
        torch.manual_seed(1)
        seen = [torch.autograd.grad(tied(model), model.weight)[0]]
        model.weight.register_hook(lambda gradient: seen.append(gradient.clone()))
        tied(model).backward()
        return seen

    twins = Twins(Table)
    assert_close(gradients(twins.model), gradients(twins.plain))


@on(ALONE)
def test_rows_of_a_backward_that_failed_do_not_count_later(job):
    twins = Twins(Table)
    weight = twins.model.weight * 1
    weight.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (untied(twins.model) + weight.sum()).backward()
    twins.optimizer.zero_grad()
    twins.train(lambda model, *_: untied(model).backward(), max_norm=1)


@on(ALONE)
def test_rows_outlast_a_clip_of_another_model_in_another_thread(job):
    other = Twins(Table).model

    def clip_other(_):
        with ThreadPoolExecutor() as pool:
            pool.submit(shardkeep.clip_grad_norm_, other.parameters(), 1).result()

    def work(model, *_):
        # Backward comes to this after the lookup, while the rows wait.
        weight = model.weight * 1
        weight.register_hook(clip_other)
        (untied(model) + weight.sum()).backward()

    Twins(Table).train(work, max_norm=1)


@on(ALONE)
def test_no_table_of_zeros_is_made(job):
    events = backward_events(untied(Twins(Table).model))
    assert 0 < max(event.self_cpu_memory_usage for event in events) < ROWS * 8 * 4


@on(ALONE)
def test_the_lookup_of_a_tied_weight_makes_no_table(job):
    # The weight's other use does make one.
    events = backward_events(tied(Twins(Table).model))
    made = [event.cpu_memory_usage for event in events if "embedding_dense" in event.name]
    assert 0 < max(made) < ROWS * 8 * 4


@on(ALONE)
def test_a_compiled_function_may_call_backward(job):
    work = torch.compile(lambda model, ids: model(ids).sin().sum().backward(), backend="eager")
    Twins(Table).train(lambda model, *_: work(model, indices()))

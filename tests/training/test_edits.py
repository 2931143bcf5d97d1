"""Weights that are edited in place."""

import copy
import sys

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from jobs import ALONE, BF16, HYBRID, ON_DISK, THREE_OWNERS, TWO, on
from torch import nn
from torch.testing import assert_close
from twins import WIDTH, Twins, adamw, batch, join_group, mlp, regress

import shardkeep
from shardkeep._params import weight


def assign_to_part(model):
    model[0][0].weight[2:4, ::2] = model[1][0].weight[:2, :8]
    model[0][0].bias.data[torch.tensor([1, 5])] = torch.tensor([3.0, 4.0])


def add_to_data(model):
    model[0][0].weight.data += 0.5 * model[1][0].weight.t()


EDITS = {
    "clamp": lambda model: [p.clamp_(-0.1, 0.1) for p in model.parameters()],
    "mask": lambda model: model[0][0].weight.data.masked_fill_(torch.eye(WIDTH).bool(), 0),
    "view": lambda model: model[0][0].weight.t()[1].zero_(),
    "part": assign_to_part,
    "add-to-data": add_to_data,
    "out": lambda model: torch.mul(model[1][0].weight, 2, out=model[0][0].weight),
    "foreach": lambda model: torch._foreach_lerp_([*model[0].parameters()], [*model[1].parameters()], 0.25),
    "init": lambda model: nn.init.normal_(model[0][0].weight, generator=torch.Generator().manual_seed(0)),
}


@on(TWO, BF16)
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_acts_on_the_master_weights(job, edit):
    twins = Twins(lambda: mlp(2))
    with torch.no_grad():
        for model in (twins.model, twins.plain):
            EDITS[edit](model)
    assert_close(twins.model.state_dict(), twins.plain.state_dict(), rtol=0, atol=0)
    if job is TWO:
        twins.train(steps=1)


@on(TWO, HYBRID)
def test_a_clamp_in_forward_needs_other_ranks_only_if_it_changes_something(job):
    def work(model, rank, step):
        first = model(batch())
        model[1][0].weight.data.clamp_(-0.2, 0.2)
        for _ in range(rank):
            model[1][0].weight.data.clamp_(-120, 120)
        (first + model(batch())).square().mean().backward()

    twins = Twins(lambda: mlp(2))
    for _ in range(3):
        for model in (twins.model, twins.plain):
            model[1][0].weight.data.clamp_(-0.2, 0.2)
        twins.train(work, steps=1)


@on(TWO)
def test_lora_adapters_merge_and_unmerge(job):
    config = peft.LoraConfig(r=2, target_modules=["0.0", "1.0"], init_lora_weights=False)
    twins = Twins(lambda: peft.get_peft_model(mlp(2), copy.deepcopy(config))).train(steps=1)
    for model in (twins.model, twins.plain):
        model.merge_adapter()
        model.unmerge_adapter()
    twins.train(steps=1)
    assert_close(twins.model.merge_and_unload().state_dict(), twins.plain.merge_and_unload().state_dict())


@on(TWO)
@pytest.mark.parametrize("own_tables", [None, ["wte", "lm_head"]], ids=["tied", "untied"])
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_a_merge_sees_whether_the_embeddings_are_still_tied(job, own_tables):
    def build():
        config = transformers.GPT2Config(vocab_size=20, n_embd=16, n_layer=1, n_head=2)
        model = transformers.GPT2LMHeadModel(config)
        lora = peft.LoraConfig(target_modules=["c_attn"], modules_to_save=own_tables, init_lora_weights=False)
        return peft.get_peft_model(model, lora)

    twins = Twins(build)
    ours, theirs = twins.model.merge_and_unload(), twins.plain.merge_and_unload()
    assert_close(ours.state_dict(), theirs.state_dict())
    assert ours.config.tie_word_embeddings == theirs.config.tie_word_embeddings == (not own_tables)


def perturb_and_restore(weight, teacher, shadow):
    backup = weight.data.clone()
    weight.data.add_(0.1)
    weight.data.copy_(backup)


SMALL_CHANGES = {
    "restore": perturb_and_restore,
    "rows": lambda weight, teacher, shadow: weight[:4].copy_(weight[:4].clone()),
    "decay": lambda weight, teacher, shadow: weight.data.copy_(weight.data * 0.9999),
    "teacher": lambda weight, teacher, shadow: teacher.copy_(0.999 * teacher + 0.001 * weight),
    "shadow": lambda weight, teacher, shadow: shadow.sub_(0.001 * (shadow - weight)),
    "copy": lambda weight, teacher, shadow: shadow.copy_(weight),
}


@on(BF16)
@pytest.mark.parametrize("change", SMALL_CHANGES)
def test_arithmetic_on_weights_outside_the_model_keeps_small_changes(job, change):
    def train(shard):
        torch.manual_seed(0)
        model, teacher = nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False)
        optimizer = torch.optim.SGD(model.parameters(), 1e-4)
        shard(model, optimizer)
        shard(teacher)
        shadow = model.weight.detach().clone()
        for _ in range(3):
            model(torch.ones(8)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():
                SMALL_CHANGES[change](model.weight, teacher.weight, shadow)
        return model.state_dict(), teacher.state_dict(), shadow

    assert_close(train(shardkeep.shard), train(lambda *_: None), rtol=0, atol=1e-7)


@on(BF16)
def test_a_forward_pass_with_no_gradients_still_reads_the_working_weights(job):
    class Doubled(nn.Linear):
        def forward(self):
            return self.weight * 2

    with torch.no_grad():
        assert shardkeep.shard(Doubled(2, 2))().dtype == torch.bfloat16


AVERAGES = {
    "lerp": lambda ours, theirs: [a.lerp_(b, 0.001) for a, b in zip(ours, theirs, strict=True)],
    "foreach": lambda ours, theirs: torch._foreach_lerp_(ours, theirs, 0.001),
    "by-hand": lambda ours, theirs: [
        a.mul_(0.999).add_(b, alpha=0.001) for a, b in zip(ours, theirs, strict=True)
    ],
}


@on(TWO, BF16, THREE_OWNERS, HYBRID, ON_DISK)
@pytest.mark.parametrize("how", AVERAGES)
def test_an_average_follows_its_model_in_fp32(job, how):
    join_group()
    torch.manual_seed(0)
    model = mlp(6)
    optimizer = adamw(model)
    average, unsharded, expected = (copy.deepcopy(model).requires_grad_(False) for _ in range(3))
    shardkeep.shard(model, optimizer)
    shardkeep.shard(average)
    for _ in range(3):
        regress(model)
        optimizer.step()
        masters = copy.deepcopy(model)
        with torch.no_grad():
            AVERAGES[how]([*expected.parameters()], [*masters.parameters()])
            AVERAGES[how]([*unsharded.parameters()], [*model.parameters()])
            # The sidecars also send what other ranks read.
            dist.barrier()
            sent = shardkeep.stats()["sent_bytes"]
            AVERAGES[how]([*average.parameters()], [*model.parameters()])
        if how != "by-hand" and job is not THREE_OWNERS:
            assert shardkeep.stats()["sent_bytes"] == sent
        dist.barrier()
    assert_close(average.state_dict(), expected.state_dict(), rtol=0, atol=1e-7)
    assert_close(unsharded.state_dict(), expected.state_dict(), rtol=0, atol=1e-5)
    assert_close(average(inputs := batch()).float(), expected(inputs), rtol=0, atol=0.02)


@on(THREE_OWNERS, TWO)
def test_an_average_that_is_split_otherwise_and_larger_than_the_window(job):
    def build(*sizes):
        return nn.ParameterList([torch.arange(size).sin() + len(sizes) for size in sizes])

    source, target = shardkeep.shard(build(100, 1_500_000)), shardkeep.shard(build(1_500_000, 7, 100))
    expected = build(1_500_000, 7, 100)
    with torch.no_grad():
        for ours, theirs in ((target, source), (expected, build(100, 1_500_000))):
            torch._foreach_lerp_([ours[0], ours[2]], [theirs[1], theirs[0]], 0.25)
    assert_close(target.state_dict(), expected.state_dict())


@on(ALONE)
def test_only_a_linear_layers_own_transposes_skip_the_dispatch_of_their_product(job, monkeypatch):
    layer, leased, kinds = nn.Linear(4, 4, bias=False), [], []
    shardkeep.shard(layer, torch.optim.SGD(layer.parameters()))
    lease_for = weight.lease_for
    monkeypatch.setattr(
        weight, "lease_for", lambda w: leased.append(sys._getframe(1).f_code.co_name) or lease_for(w)
    )
    x = torch.ones(2, 4, requires_grad=True)
    y = layer(x)
    assert "_transpose" not in leased
    y.grad_fn.register_prehook(lambda _: kinds.append(type(layer.weight.t())))
    y.sum().backward()
    with torch.no_grad():
        kinds.append(type(layer.weight.t()))
        assert torch.equal(layer(x), y)
    assert (kinds, leased.count("_transpose")) == ([weight.Weight] * 2, 2)
    torch.testing.assert_close(x.grad, layer.weight.sum(0).expand(2, 4))

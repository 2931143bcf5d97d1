"""Optimizers, their settings and their state; and several models in one process."""

import copy

import pytest
import torch
from jobs import ALONE, EVERY_LAYOUT, TWO, on
from torch import nn
from torch.optim import SGD, Adam, AdamW
from torch.testing import assert_close
from twins import WIDTH, Twins, adamw, batch, mlp, regress, settled_stats

import shardkeep

OPTIMIZERS = {
    "adamw-fused": lambda p: AdamW(p, 0.01, eps=1e-3, fused=True),
    "adamw-maximize": lambda p: AdamW(p, torch.tensor(0.01), (0.5, 0.9), 1e-3, maximize=True),
    "adam-decay": lambda p: Adam(p, 0.01, eps=1e-3, weight_decay=0.1, foreach=True),
    "adam-decoupled": lambda p: Adam(p, 0.01, eps=1e-3, weight_decay=0.1, decoupled_weight_decay=True),
    "sgd": lambda p: SGD(p, 0.1, weight_decay=0.1),
    "sgd-dampened": lambda p: SGD(p, 0.1, momentum=0.9, dampening=0.3),
    "sgd-nesterov": lambda p: SGD(p, 0.1, momentum=0.9, nesterov=True, maximize=True),
}
if torch.__version__ < (2, 7):
    del OPTIMIZERS["adam-decoupled"]


@on(TWO)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer(job, name):
    Twins(optimizer=lambda model: OPTIMIZERS[name](model.parameters())).train(steps=5)


@on(TWO)
def test_sparse_gradients_are_summed_as_dense_ones(job):
    twins = Twins(lambda: nn.Embedding(200, 8, sparse=True), lambda model: SGD(model.parameters(), 0.1))
    twins.train(lambda model, *_: model(torch.randint(9, (6,))).square().sum().backward())


@on(ALONE, TWO)
def test_parameter_groups_follow_their_scheduler(job):
    def grouped(model):
        groups = [{"params": [p for p in model.parameters() if p.ndim == ndim]} for ndim in (1, 2)]
        return AdamW([groups[0] | {"weight_decay": 0.0}, groups[1]], eps=1e-3, weight_decay=0.5)

    twins = Twins(optimizer=grouped)
    optimizers = (twins.optimizer, twins.plain_optimizer)
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(o, [0.01, 0.03], total_steps=8) for o in optimizers]
    start = shardkeep.step()
    for _ in shardkeep.resumable(range(6), scheduler=schedulers[0]):
        twins.train(steps=1)
        for scheduler in schedulers:
            scheduler.step()
    assert shardkeep.step() == start + 6


@on(TWO)
def test_a_closure_runs_and_its_loss_is_returned(job):
    twins = Twins()
    assert twins.optimizer.step(lambda: twins.backward() or 7) == 7
    twins.plain_optimizer.step()
    twins.check()


@on(*EVERY_LAYOUT)
def test_a_gan_steps_two_optimizers_in_one_iteration(job):
    def judge_loss(judge, maker):
        (judge(maker(batch()).detach()).mean() - judge(batch()).mean()).backward()

    judge, maker = Twins(), Twins()
    start = shardkeep.step()
    for _ in shardkeep.resumable(range(3)):
        partners = {judge.plain: maker.plain, judge.model: maker.model}
        partners |= {b: a for a, b in partners.items()}
        # The maker's loss leaves gradients in the judge, which must not reach its next step.
        judge.optimizer.zero_grad()
        judge.plain_optimizer.zero_grad()
        judge.train(lambda model, *_, partners=partners: judge_loss(model, partners[model]), steps=1)
        maker.train(lambda model, *_, partners=partners: partners[model](model(batch())).sum().backward(), 1)
    assert shardkeep.step() == start + 3


@on(TWO)
def test_a_frozen_teacher_keeps_only_its_weights(job):
    def distil(student, rank, step):
        x = batch()
        (student(x) - (teacher if student is twins.model else plain_teacher)(x)).square().mean().backward()

    torch.manual_seed(0)
    plain_teacher = mlp(12).requires_grad_(False)
    before = settled_stats()["state_bytes"]
    teacher = shardkeep.shard(copy.deepcopy(plain_teacher).requires_grad_(True))
    weight_bytes = sum(p.nbytes for p in plain_teacher.parameters())
    assert shardkeep.stats()["state_bytes"] - before == pytest.approx(weight_bytes / 2, rel=0.1)
    twins = Twins().train(steps=0)
    twins.train(distil)
    assert_close(teacher.state_dict(), plain_teacher.state_dict(), rtol=0, atol=0)


@on(*EVERY_LAYOUT)
def test_layers_are_frozen_and_thawed_while_training(job):
    def half_frozen():
        model = mlp()
        model[:4].requires_grad_(False)
        return model

    twins = Twins(half_frozen).train(max_norm=0.1)
    for model in (twins.model, twins.plain):
        model[:4].requires_grad_(True)
        model[6:].requires_grad_(False)
    twins.train(max_norm=0.1)


@on(TWO)
def test_two_optimizers_share_one_model(job):
    twins = Twins(optimizer=lambda model: adamw(model[:4]))
    others = [SGD(model[4:].parameters(), 0.1, momentum=0.9) for model in (twins.model, twins.plain)]
    shardkeep.shard(twins.model, others[0])
    for _ in range(3):
        twins.backward()
        twins.step()
        for optimizer in others:
            optimizer.step()
            optimizer.zero_grad()
    twins.check()


@on(TWO)
def test_two_optimizers_that_share_a_layer_need_a_backward_pass_each(job):
    twins = Twins(optimizer=lambda model: adamw(model[:5]))
    others = [SGD(model[4:].parameters(), 0.1, momentum=0.9) for model in (twins.model, twins.plain)]
    shardkeep.shard(twins.model, others[0])
    for _ in range(2):
        twins.backward()
        twins.step()
        twins.backward(lambda model, rank, step: None if rank else regress(model))
        for optimizer in others:
            optimizer.step()
            optimizer.zero_grad()
    twins.check().backward()
    twins.optimizer.step()
    with pytest.raises(shardkeep.Error, match=r"4\.0\.weight is in two optimizers"):
        others[0].step()


@on(TWO)
def test_optimizer_state_may_be_walked_and_is_reset_by_loading(job):
    twins = Twins().train(steps=1)
    for state in twins.optimizer.state.values():
        state.update({name: value.to(shardkeep.device()) for name, value in state.items()})
    twins.train(steps=1)
    for optimizer in (twins.optimizer, twins.plain_optimizer):
        optimizer.load_state_dict(optimizer.state_dict() | {"state": {}})
    twins.train(steps=2)


@on(TWO)
def test_a_head_that_is_added_later(job):
    twins = Twins().train()
    for model, optimizer in ((twins.model, twins.optimizer), (twins.plain, twins.plain_optimizer)):
        torch.manual_seed(0)
        model.append(nn.Linear(WIDTH, WIDTH))
        optimizer.add_param_group({"params": model[-1].parameters()})
    shardkeep.shard(twins.model, twins.optimizer)
    twins.train()


@on(*EVERY_LAYOUT)
def test_state_dicts_load_into_a_model_that_is_sharded_or_about_to_be(job):
    twins = Twins().train()
    weights, moments = copy.deepcopy((twins.plain.state_dict(), twins.plain_optimizer.state_dict()))
    twins.train()
    for model, optimizer in ((twins.model, twins.optimizer), (twins.plain, twins.plain_optimizer)):
        model.load_state_dict(weights, assign=model is twins.model)
        optimizer.load_state_dict(copy.deepcopy(moments))
    twins.train()

    twins.model = copy.deepcopy(twins.plain)
    twins.optimizer = adamw(twins.model)
    twins.optimizer.load_state_dict(copy.deepcopy(twins.plain_optimizer.state_dict()))
    shardkeep.shard(twins.model, twins.optimizer)
    twins.train()


@on(ALONE, *EVERY_LAYOUT)
@pytest.mark.parametrize("poison", [float("inf"), float("nan")])
def test_a_non_finite_gradient_on_one_rank_skips_the_step_on_all(job, poison):
    twins = Twins().train(steps=1)
    skipped = shardkeep.stats()["skipped_steps"]
    regress(twins.model)
    if shardkeep.rank() == job.world_size - 1:
        (twins.model[2][0].bias[0] * poison).backward()
    twins.optimizer.step()
    twins.optimizer.zero_grad()
    assert shardkeep.stats()["skipped_steps"] == skipped + 1
    twins.check().train()

"""What cannot be done right raises, by name, and leaves the model as it was."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from jobs import TWO, on
from torch import nn
from twins import WIDTH, Twins, adamw, batch, mlp, regress

import shardkeep


def shard_with(optimizer=adamw, build=mlp):
    model = build()
    shardkeep.shard(model, optimizer(model))


def on_meta():
    with torch.device("meta"):
        return mlp()


def with_an_alias():
    model = mlp()
    model[0].register_buffer("rows", model[1][0].weight.data[2:])
    return model


AT_SHARD = {
    "1.0.weight and 0.rows share memory": lambda: shard_with(build=with_an_alias),
    "LBFGS": lambda: shard_with(lambda model: torch.optim.LBFGS(model.parameters())),
    "SparseAdam": lambda: shard_with(lambda model: torch.optim.SparseAdam(model.parameters())),
    "float64": lambda: shard_with(build=lambda: mlp().double()),
    "lazy module": lambda: shard_with(build=lambda: nn.LazyLinear(3)),
    "max_norm rewrites rows of weight": lambda: shard_with(build=lambda: nn.Embedding(9, 4, max_norm=1.0)),
    "meta device": lambda: shard_with(build=on_meta),
    "torch.nn.Module": lambda: shardkeep.shard(adamw(mlp())),
}


@on(TWO)
@pytest.mark.parametrize("cause", AT_SHARD)
def test_shard_refuses(job, cause):
    with pytest.raises(shardkeep.Error, match=cause):
        AT_SHARD[cause]()


@on(TWO)
def test_a_live_view_is_refused_before_anything_has_moved(job):
    model = mlp()
    view = model[5][0].weight.t()
    with pytest.raises(shardkeep.Error, match=r"5\.0\.weight while a view"):
        shardkeep.shard(model)
    assert {type(p) for p in model.parameters()} == {nn.Parameter}
    del view
    shardkeep.shard(model)


def write_inside_gathered(layer):
    with shardkeep.gathered(layer.weight) as (weight,):
        weight.zero_()


MISUSES = {
    "cast": lambda layer: layer.half(),
    "to": lambda layer: layer.to(torch.float64),
    "assign-data": lambda layer: setattr(layer.weight, "data", torch.zeros(WIDTH, WIDTH)),
    "replace": lambda layer: setattr(layer, "weight", nn.Parameter(torch.zeros(WIDTH, WIDTH))),
    "transpose": lambda layer: layer.weight.t_(),
    "write-bits": lambda layer: layer.weight.view(torch.int32).zero_(),
    "resize-out": lambda layer: torch.add(batch(), 1, out=layer.weight),
    "write-gathered": write_inside_gathered,
    "max-norm": lambda layer: F.embedding(torch.arange(2), layer.weight, max_norm=1.0),
    "running-statistics": lambda layer: F.batch_norm(batch(), *layer.weight.data[:2], training=True),
    "set": lambda layer: torch.empty(0).set_(layer.weight),
    "transpose-grad": lambda layer: layer.weight.grad.t_(),
    "assign-misshapen-grad": lambda layer: setattr(layer.weight, "grad", batch()),
    "another-optimizer": lambda layer: adamw(layer).step(),
}


@on(TWO)
@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize("misuse", MISUSES)
def test_a_misuse_names_the_weight_and_changes_nothing(job, misuse):
    twins = Twins()
    twins.backward()
    with torch.no_grad(), pytest.raises(shardkeep.Error, match=r"1\.0\.weight"):
        MISUSES[misuse](twins.model[1][0])
    twins.step()
    twins.check()


@on(TWO)
def test_a_tensor_that_is_given_the_data_of_a_sharded_one_raises_when_it_is_used(job):
    twins, target = Twins(), nn.Linear(WIDTH, WIDTH)
    twins.backward()
    for source in (twins.model[1][0].weight.data, twins.model[1][0].weight.grad):
        target.weight.data = source
        with pytest.raises(RuntimeError, match=r"write other\.data\.copy_\(p\.data\)"):
            target(batch())


STATE_USES = {
    "clear": lambda optimizer: optimizer.state.clear(),
    "replace": lambda optimizer: setattr(optimizer, "state", {}),
    "assign": lambda optimizer: [state.update(step=torch.zeros(())) for state in optimizer.state.values()],
    "zero": lambda optimizer: [state["exp_avg"].zero_() for state in optimizer.state.values()],
    "deepcopy": copy.deepcopy,
    "pickle": pickle.dumps,
}


@on(TWO)
@pytest.mark.parametrize("use", STATE_USES)
def test_a_use_of_optimizer_state_is_refused_by_the_next_step(job, use):
    def use_and_step():
        STATE_USES[use](twins.optimizer)
        twins.optimizer.step()

    twins = Twins(lambda: mlp(1)).train(steps=1)
    with pytest.raises(shardkeep.Error, match=r"optimizer\.state of 0\.0\.weight"):
        use_and_step()


@on(TWO)
def test_a_grad_scaler_is_refused_by_name(job):
    twins, scaler = Twins(), torch.amp.GradScaler("cpu")
    scaler.scale(twins.model(batch()).sum()).backward()
    with pytest.raises(shardkeep.Error, match=r"GradScaler.*shardkeep\.backward"):
        scaler.step(twins.optimizer)


@on(TWO)
def test_a_graph_from_before_the_step_is_refused_as_in_plain_pytorch(job):
    twins = Twins()
    stale = twins.model(batch()).sum()
    twins.train(steps=1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@on(TWO)
def test_an_option_that_is_switched_on_later_is_refused_at_the_step(job):
    twins = Twins()
    regress(twins.model)
    twins.optimizer.param_groups[0]["amsgrad"] = True
    with pytest.raises(shardkeep.Error, match="amsgrad"):
        twins.optimizer.step()


@on(TWO)
def test_a_metric_must_be_one_number(job):
    with pytest.raises(shardkeep.Error, match="'loss' must be a single number"):
        shardkeep.log(loss=batch())

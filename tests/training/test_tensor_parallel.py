"""Models that are split along a `model` axis, beside the unsplit model in one process."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from jobs import SLICED, on
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.tensor import DTensor, distribute_module
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.testing import assert_close
from twins import WIDTH, adamw, batch, once

import shardkeep


def block():
    torch.manual_seed(0)
    return nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256), nn.Tanh(), nn.Linear(256, WIDTH))


def split(model):
    return parallelize_module(
        model, shardkeep.device_mesh()["model"], {"1": ColwiseParallel(), "3": RowwiseParallel()}
    )


def whole(state):
    return {
        name: value.full_tensor() if isinstance(value, DTensor) else value for name, value in state.items()
    }


def loss(model, rank, step):
    torch.manual_seed(10 * step + rank)
    return (model(batch()) - batch()).square().mean()


def train(model, optimizer, plain, plain_optimizer, steps=3):
    for step in range(steps):
        (sum(loss(plain, rank, step) for rank in range(2)) / 2).backward()
        loss(model, shardkeep.data_rank(), step).backward()
        gradients = [{name: p.grad for name, p in each.named_parameters()} for each in (model, plain)]
        assert_close(whole(gradients[0]), gradients[1])
        expected = nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
        assert_close(shardkeep.clip_grad_norm_(model.parameters(), 0.1), expected)
        # PyTorch's own takes no mix of plain tensors and DTensors.
        norms = [nn.utils.clip_grad_norm_(each[1:].parameters(), 0.05) for each in (model, plain)]
        assert_close(norms[0].full_tensor(), norms[1])
        for each in (optimizer, plain_optimizer):
            each.step()
            each.zero_grad()
    assert_close(whole(model.state_dict()), plain.state_dict())


@on(SLICED)
def test_parallelize_module_equals_the_unsplit_model_and_saves_whole(job, folder):
    model, plain = split(block()), block()
    optimizers = adamw(model), adamw(plain)
    shardkeep.shard(model, optimizers[0]).to("cpu")
    train(model, optimizers[0], plain, optimizers[1])
    assert_close(whole(copy.deepcopy(model).state_dict()), plain.state_dict())
    shardkeep.save(model, folder / "saved")
    dist.barrier()
    assert_close(load_file(folder / "saved/model.safetensors"), dict(plain.state_dict()))

    dcp.save(dict(zip("mo", get_state_dict(model, optimizers[0]), strict=True)), checkpoint_id=folder / "dcp")
    model = split(block())
    shardkeep.shard(model, optimizer := adamw(model))
    dcp.load(
        state := dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder / "dcp"
    )
    set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
    train(model, optimizer, plain, optimizers[1], steps=1)


@on(SLICED)
def test_a_split_model_may_be_compiled(job):
    model, plain = split(block()), block()
    optimizers = adamw(model), adamw(plain)
    shardkeep.shard(model, optimizers[0]).compile(backend="aot_eager", fullgraph=True)
    train(model, optimizers[0], plain, optimizers[1], steps=2)


@on(SLICED)
def test_each_slice_takes_its_part_of_streamed_or_drawn_weights(job, folder):
    def rule(module):
        for parameter in module.parameters(recurse=False):
            nn.init.normal_(parameter)

    plain = block()
    torch.manual_seed(0)
    plain.apply(rule)
    once(lambda: (folder.mkdir(), save_file(plain.state_dict(), folder / "model.safetensors")))
    for source in ({"weights": folder}, {"init": rule}):
        with shardkeep.empty_weights():
            model = block()
        split(model)
        torch.manual_seed(0)
        assert_close(whole(shardkeep.shard(model, **source).state_dict()), plain.state_dict(), rtol=0, atol=0)


@on(SLICED)
def test_a_gradient_that_each_slice_has_a_share_of_is_summed(job):
    plain, mesh = block()[0], shardkeep.device_mesh()["model"]
    model = parallelize_module(block()[0], mesh, SequenceParallel(sequence_dim=0, use_local_output=True))
    shardkeep.shard(model, adamw(model))
    inputs = batch()
    plain(inputs).exp().sum().backward()
    model(inputs.chunk(2)[mesh.get_local_rank()]).exp().sum().backward()
    expected = nn.utils.clip_grad_norm_(plain.parameters(), 1)
    assert_close(shardkeep.clip_grad_norm_(model.parameters(), 1), expected)


@on(SLICED)
def test_a_custom_optimizer_works_on_parts_only_if_it_treats_each_element_alone(job):
    model, plain = split(block()), block()
    optimizers = [torch.optim.RMSprop(each.parameters(), 1e-3, eps=1e-3) for each in (model, plain)]
    shardkeep.shard(model, optimizers[0])
    train(model, optimizers[0], plain, optimizers[1], steps=2)

    model = split(block())
    shardkeep.shard(model, optimizer := torch.optim.Adafactor(model.parameters()))
    loss(model, 0, 0).backward()
    with pytest.raises(shardkeep.Error, match=r"Adafactor needs all of \d\.(weight|bias)"):
        optimizer.step()


@on(SLICED)
def test_replicated_parameters_of_hand_written_slices_count_once(job):
    index = shardkeep.device_mesh().get_local_rank("model")
    for replicated in (["shared"], lambda model: [model["shared"]]):
        model = nn.ParameterDict({"own": torch.zeros(1), "shared": torch.zeros(1)})
        shardkeep.shard(
            model, adamw(model), replicated=replicated(model) if callable(replicated) else replicated
        )
        (model["own"] * (3, 4)[index] + model["shared"] * 12).backward()
        assert shardkeep.clip_grad_norm_(model.parameters(), 1) == pytest.approx(13)
    with pytest.raises(shardkeep.Error, match="replicated= has 'typo', which is no parameter"):
        shardkeep.shard(block(), replicated=["typo"])


@on(SLICED)
def test_a_dtensor_along_a_data_axis_is_refused(job):
    model = distribute_module(block(), shardkeep.device_mesh()["shard"])
    with pytest.raises(shardkeep.Error, match="whose ranks take different data"):
        shardkeep.shard(model)

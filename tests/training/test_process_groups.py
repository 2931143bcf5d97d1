"""The rank grid."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from jobs import ALONE, EVERY_LAYOUT, FOUR, HYBRID, ON_DISK, REPLICAS, SLICED, THREE_OWNERS, TWO, on
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close
from twins import WIDTH, Twins, adamw, batch, join_group, mlp, settled_stats

import shardkeep

MESHES = {
    ALONE: {"data": 1},
    FOUR: {"data": 4},
    HYBRID: {"replicate": 2, "shard": 2},
    SLICED: {"shard": 2, "model": 2},
}


@on(*MESHES)
def test_the_device_mesh_is_the_process_groups(job):
    mesh = shardkeep.device_mesh()
    assert dict(zip(mesh.mesh_dim_names, mesh.shape, strict=True)) == MESHES[job]
    assert (shardkeep.rank(), shardkeep.world_size()) == (dist.get_rank(), job.world_size)
    slices = MESHES[job].get("model", 1)
    assert shardkeep.data_world_size() == job.world_size // slices
    assert shardkeep.data_rank() == shardkeep.rank() // slices


@on(*EVERY_LAYOUT)
def test_state_is_split_along_the_shard_axis_only(job):
    shards = {TWO: 2, THREE_OWNERS: 3, FOUR: 4, HYBRID: 2, REPLICAS: 1, ON_DISK: 2}[job]
    before = settled_stats()["state_bytes"]
    Twins(lambda: nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(48)))).train(steps=1)
    share = (shardkeep.stats()["state_bytes"] - before) / (48 * WIDTH * WIDTH * 16)
    assert share == pytest.approx(1 / shards)


class SumSlices(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        total = x.clone()
        dist.all_reduce(total, group=shardkeep.device_mesh().get_group("model"))
        return total

    @staticmethod
    def backward(ctx, gradient):
        return gradient


@on(SLICED)
def test_a_tensor_parallel_mlp_equals_the_unsplit_one(job, folder):
    def half(model):
        up, down = model
        return [up.detach().chunk(2)[index].clone(), down.detach().chunk(2, dim=1)[index].clone()]

    def loss(model, rank, step, combine=lambda x: x):
        torch.manual_seed(10 * step + rank)
        return (combine(F.linear(F.linear(batch(), model[0]).relu(), model[1])) - batch()).square().mean()

    index = shardkeep.device_mesh().get_local_rank("model")
    torch.manual_seed(0)
    whole = nn.ParameterList([torch.randn(256, WIDTH) / 4, torch.randn(WIDTH, 256) / 16])
    part = nn.ParameterList(half(whole))
    optimizers = adamw(whole), adamw(part)
    shardkeep.shard(part, optimizers[1])
    for step in range(4):
        (sum(loss(whole, rank, step) for rank in range(2)) / 2).backward()
        loss(part, shardkeep.data_rank(), step, SumSlices.apply).backward()
        expected = nn.utils.clip_grad_norm_(whole.parameters(), 0.1)
        assert_close(shardkeep.clip_grad_norm_(part.parameters(), 0.1), expected)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    shardkeep.save(part, folder)
    dist.barrier()
    assert_close(list(load_file(folder / f"slice-{index}/model.safetensors").values()), half(whole))


@on(SLICED)
def test_slices_hold_different_models_and_skip_steps_together(job):
    is_last = shardkeep.device_mesh().get_local_rank("model") == 1
    twins = Twins(lambda: mlp(3 if is_last else 9)).train()
    (twins.model(batch()).sum() * (float("nan") if is_last else 1.0)).backward()
    twins.optimizer.step()
    twins.check()


@on(TWO)
def test_save_writes_safetensors_from_rank_0_alone(job, folder):
    join_group()
    twins = Twins(lambda: nn.Sequential(mlp(), nn.BatchNorm1d(WIDTH)))
    shardkeep.save(twins.model, folder / str(shardkeep.rank()))
    dist.barrier()
    assert [path.name for path in folder.iterdir()] == ["0"]
    assert_close(load_file(folder / "0/model.safetensors"), dict(twins.plain.state_dict()), rtol=0, atol=0)

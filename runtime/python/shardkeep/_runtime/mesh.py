"""The job's rank grid, for the user's own `torch.distributed` calls."""

import functools

import torch.distributed as dist
from torch._C._distributed_c10d import HashStore
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from .device import device
from .job import identity


@functools.cache
def device_mesh() -> DeviceMesh:
    """The job's `processGroups`. Call it on every rank; it starts `torch.distributed` if need be."""
    if not dist.is_initialized():
        backend = "gloo" if device().type == "cpu" else "cpu:gloo,cuda:nccl"
        if identity().world_size == 1:
            dist.init_process_group(backend, store=HashStore(), rank=0, world_size=1)
        else:
            dist.init_process_group(backend)
    names, sizes = zip(*identity().axes, strict=True)
    return init_device_mesh(device().type, sizes, mesh_dim_names=names)

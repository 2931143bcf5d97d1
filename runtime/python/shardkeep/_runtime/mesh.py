"""The job's rank grid, for the user's own `torch.distributed` calls."""

import functools

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from .. import _torch
from .._session import session
from .device import device


@functools.cache
def device_mesh() -> DeviceMesh:
    """The job's `processGroups`. Call it on every rank; it starts `torch.distributed` if need be."""
    if not dist.is_initialized():
        backend = "gloo" if device().type == "cpu" else "cpu:gloo,cuda:nccl"
        if session.identity.world_size == 1:
            dist.init_process_group(backend, store=_torch.HashStore(), rank=0, world_size=1)
        else:
            dist.init_process_group(backend)
    names, sizes = zip(*session.identity.axes, strict=True)
    return init_device_mesh(device().type, sizes, mesh_dim_names=names)

"""Parameters that are DTensors along `model` axes. Each slice's sidecars keep that slice's part."""

import functools
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from .. import _torch
from .._native import Error
from .._runtime.regions import Region
from .._runtime.stored import Stored
from .._session import session
from .gradients import ShardedParameter
from .weight import Weight, refuse_write


class ShardedDTensor(ShardedParameter, DTensor):
    """Its local tensor is a `Weight`."""

    @classmethod
    def like(cls, parameter: DTensor, stored: Stored) -> "ShardedDTensor":
        local = Weight.wrap(Region(stored, stored.layout))
        sharded = _torch.as_dtensor_subclass(cls, _placed(parameter, local))
        sharded._stored, sharded._layout, stored.is_dtensor = stored, stored.layout, True
        return sharded

    @classmethod
    @_torch.outside_graphs
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op is _torch.CAN_ASSIGN_DATA:
            return True
        args, kwargs = _torch.tree_map_only(
            cls, lambda p: _torch.as_dtensor_subclass(DTensor, p), (args, kwargs)
        )
        return op(*args, **(kwargs or {}))

    @property
    def data(self) -> torch.Tensor:
        return self._public(_torch.local_tensor(self).data)

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if not _torch.is_dtensor(value):
            refuse_write(self, "assigning to .data")
        _torch.local_tensor(self).data = _torch.local_tensor(value)

    def _public(self, own: torch.Tensor) -> torch.Tensor:
        return _placed(self, own)

    def _own(self, value: torch.Tensor) -> torch.Tensor:
        return own_part(self, value)

    def _plain(self) -> torch.Tensor:
        return nn.Parameter(self._public(self._original()), self.requires_grad or self._awaits_optimizer)


def _placed(like: DTensor, own: torch.Tensor) -> DTensor:
    mesh, placements = like.device_mesh, like.placements
    return DTensor.from_local(own, mesh, placements, run_check=False, shape=like.shape, stride=like.stride())


def own_part(like: DTensor, value: torch.Tensor) -> torch.Tensor:
    """Of a DTensor with any placements, or of a whole plain tensor."""
    mesh = like.device_mesh
    if not isinstance(value, DTensor):
        value = DTensor.from_local(value, mesh, [Replicate()] * mesh.ndim, run_check=False)
    if value.placements != like.placements:
        value = value.redistribute(mesh, like.placements)
    return _torch.local_tensor(value)


@functools.cache
def check_mesh(mesh: DeviceMesh) -> None:
    """Every rank of the mesh must call it."""
    own = torch.full([1] * mesh.ndim, session.identity.data_rank)
    ranks = DTensor.from_local(own, mesh, [Shard(at) for at in range(mesh.ndim)], run_check=False)
    if len(ranks.full_tensor().unique()) > 1:
        raise Error(
            f"the model has DTensors on {mesh}, whose ranks take different data, but shardkeep splits along "
            "those itself; remove fully_shard, and parallelize only along an axis of processGroups that has "
            "role: model, as in shardkeep.device_mesh()['model']"
        )


def is_replica(tensor: DTensor) -> bool:
    """Whether a slice before this one has the same part."""
    places = zip(tensor.placements, tensor.device_mesh.get_coordinate() or (), strict=True)
    return any(placement.is_replicate() and at > 0 for placement, at in places)

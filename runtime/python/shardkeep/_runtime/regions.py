"""Some or all of the elements of a parameter, as tensors on the sidecar's memory."""

import torch

from .. import _torch
from .device import device, mapped_slab, tensor_on
from .stored import Stored

Block = tuple[int, int]
"""A slab, and the first byte of a chunk or of a gradient buffer there."""


class Region:
    """It keeps what each operator on these elements would otherwise work out again."""

    __slots__ = ("_transposed", "chunk", "geometry", "last", "layout", "stored")

    def __init__(self, stored: Stored, layout: torch.Tensor) -> None:
        self.stored, self.chunk, self.layout = stored, stored.chunk, layout
        self.geometry = _torch.geometry(layout, layout.dtype, device())
        self.last: tuple[Block, torch.Tensor] | None = None
        """The argument and the result of the latest `on`."""
        self._transposed: Region | None = None

    def transposed(self) -> "Region":
        if self._transposed is None:
            self._transposed = Region(self.stored, self.layout.t().detach())
        return self._transposed

    def on(self, block: Block) -> torch.Tensor:
        """For an operator that keeps nothing of it, since it does not keep the block pinned."""
        last = self.last
        if last is None or last[0] != block:
            with torch.inference_mode(False):
                last = self.last = block, tensor_on(storage_on(self.stored, block), self.layout)
        return last[1]


def storage_on(stored: Stored, block: Block) -> torch.UntypedStorage:
    """Of the parameter alone, so that offsets are what they would be without `shard`."""
    slab = mapped_slab(block[0], torch.uint8)
    return _torch.storage_at(
        slab.data_ptr() + block[1] + stored.first_byte, slab.device, stored.layout.nbytes
    )

"""What a trainer knows of a parameter that is in the sidecars."""

from dataclasses import dataclass, field

import torch

from .lifetime import Lifetime, refuse_lost

DTYPE_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
"""The types that the sidecars know. They keep the bytes of any other as frozen fp32 words."""

WORD_BYTES = 4


@dataclass(eq=False)
class Stored:
    """A parameter as the sidecar knows it."""

    id: int
    shard_call: int
    """Which call of `shard` it came with."""
    name: str
    chunk: int
    offset: int
    """Its first element within the chunk, in the chunk's type."""
    layout: torch.Tensor
    """A meta tensor with its shape, strides and working type."""
    is_trained: bool
    """Whether it was trainable when it was sharded, or has had a gradient since."""
    is_restored: bool
    """Whether the sidecars had its value already, from before a restart."""
    is_narrowed: bool
    """Whether the job's precision has changed its type."""
    lifetime: Lifetime
    is_dtensor: bool = False
    is_replica: bool = False
    """Whether another slice of the model has it too, and counts it in the norm."""
    first_byte: int = field(init=False)
    """Within the chunk."""

    def __post_init__(self) -> None:
        self.first_byte = self.offset * (WORD_BYTES if self.is_raw else self.layout.itemsize)

    @property
    def is_raw(self) -> bool:
        return self.layout.dtype not in DTYPE_NAMES

    def check_readable(self) -> None:
        if self.lifetime.registration.is_lost:
            refuse_lost(self.name)

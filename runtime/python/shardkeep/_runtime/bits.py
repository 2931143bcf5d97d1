"""Takes 16-bit floats to fp32 and back with every bit, as the sidecar's kernels do.

PyTorch makes all NaNs alike, and so would change packed weights that only look like NaNs.
"""

import torch

_MANTISSA_BITS = {torch.bfloat16: 7, torch.float16: 10}


def widen(source: torch.Tensor, target: torch.Tensor) -> None:
    """`target.copy_(source)`, where `target` is fp32 and on the host."""
    target.copy_(source)
    if (width := _MANTISSA_BITS.get(source.dtype)) and target.sum().isnan():
        nans = target.isnan()
        words = source.view(torch.int16).cpu()[nans].int()
        # The sign has been extended, and the exponent is all ones.
        target.view(torch.int32)[nans] = words << (23 - width) | 0x7F800000


def narrow(source: torch.Tensor, target: torch.Tensor) -> None:
    """`target.copy_(source)`, where `source` is fp32 and both are on the host."""
    target.copy_(source)
    if (width := _MANTISSA_BITS.get(target.dtype)) and source.sum().isnan():
        nans = source.isnan()
        words, mask = source.view(torch.int32)[nans], (1 << width) - 1
        payloads = words >> (23 - width) & mask
        # With no payload it would be an infinity.
        payloads[payloads == 0] = 1 << (width - 1)
        target.view(torch.int16)[nans] = (words >> 31 << 15 | 0x7FFF & ~mask | payloads).short()


def as_integers(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize])


def have_same_bits(one: torch.Tensor, other: torch.Tensor) -> bool:
    return torch.equal(as_integers(one), as_integers(other))

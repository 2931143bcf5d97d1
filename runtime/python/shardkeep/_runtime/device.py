"""All that differs between the CPU and a GPU, on this side of the native client."""

import functools

import torch

from .. import _torch
from .._native import Error
from .._session import session

HOST = torch.device("cpu")


@functools.cache
def device() -> torch.device:
    """Where this trainer's tensors belong. A GPU also becomes the current one."""
    gpu = session.identity.gpu
    if gpu is None:
        return HOST
    if not torch.cuda.is_available():
        raise Error(
            f"the job has device: cuda, but PyTorch {torch.__version__} finds no GPU; use a CUDA build"
        )
    torch.cuda.set_device(gpu)
    return torch.device("cuda", gpu)


def stream() -> int:
    """The stream in which the last operator queued its kernels."""
    gpu = session.identity.gpu
    return 0 if gpu is None else _torch.raw_stream(gpu)


def is_capturing() -> bool:
    """Whether that stream is being recorded into a CUDA graph."""
    return session.identity.gpu is not None and torch.cuda.is_current_stream_capturing()


def synchronize() -> None:
    if session.identity.gpu is not None:
        torch.cuda.synchronize(device())


def tensor_on(storage: torch.UntypedStorage, layout: torch.Tensor) -> torch.Tensor:
    tensor = torch.empty(0, dtype=layout.dtype, device=storage.device)
    return tensor.set_(storage, layout.storage_offset(), layout.shape, layout.stride())


def on_host(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Waits for the GPU once, however many of them are on it."""
    copies = [tensor.detach().to(HOST, non_blocking=True) for tensor in tensors]
    for gpu in {tensor.device for tensor in tensors if tensor.is_cuda}:
        torch.cuda.current_stream(gpu).synchronize()
    return copies


def slab_tensor(slab: int, dtype: torch.dtype) -> torch.Tensor:
    """The sidecar's memory itself. The client keeps it mapped."""
    address, size, is_on_gpu = session.client.map(slab)
    where = device() if is_on_gpu else HOST
    storage = _torch.storage_at(address, where, size)
    # It outlives the mode in which it is first asked for.
    with torch.inference_mode(False):
        return torch.empty(0, dtype=dtype, device=where).set_(storage, 0, (size // dtype.itemsize,), (1,))


mapped_slab = functools.cache(slab_tensor)
"""For the slabs that last as long as the sidecar."""

"""A drop-in for `accelerate.Accelerator`.

`_sharding` takes the place of DDP and the GradScaler, and the Trainer uses it too. `_accelerator` adds what a
script's own loop needs in order to resume.
"""

from ._accelerator import Accelerator

__all__ = ["Accelerator"]

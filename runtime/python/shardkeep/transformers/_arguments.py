"""Fits TrainingArguments to the job, and refuses those that conflict with it."""

import tempfile
from pathlib import Path

from accelerate.utils import gather_object
from transformers import TrainingArguments
from transformers.training_args import OptimizerNames

from .._frameworks import settings
from .._io import files
from .._native import Error
from .._runtime.device import device
from .._session import session

_CONFLICTS = {
    "deepspeed": "shardkeep does the sharding; remove it, and see the job's chunks and offload",
    "fsdp": "shardkeep does the sharding; remove it, and see the job's chunks and offload",
    "parallelism_config": "the job's processGroups arrange the ranks; remove it",
    "auto_find_batch_size": "a rank cannot start over alone; set per_device_train_batch_size",
    "bf16_full_eval": "sharded weights cannot be cast; give the job precision: bf16",
    "fp16_full_eval": "sharded weights cannot be cast; give the job precision: fp16",
    "save_on_each_node": "only rank 0 saves; put output_dir on a volume that all pods share",
    "enable_jit_checkpoint": "the sidecars are the ones to save on SIGTERM; give the job a checkpoint",
    "ignore_data_skip": "a restart goes on from its place in the data; remove it",
}


def check(args: TrainingArguments) -> None:
    for name, reason in _CONFLICTS.items():
        if getattr(args, name, None):
            raise Error(f"the training argument {name} is not supported: {reason}")
    if not args.dataloader_in_order:
        raise Error(
            "with dataloader_in_order=False a restart could not tell which batches are left; remove it"
        )
    files.local(str(args.output_dir))
    settings.check_axes("the Trainer")
    for name in ("fp16", "bf16"):
        settings.check_precision(f"{name}=True", name if getattr(args, name) else None)


def check_optimizer(args: TrainingArguments) -> None:
    if (name := OptimizerNames(args.optim).value).endswith(("_layerwise", "lomo")):
        raise Error(f"optim={name!r} steps during backward, before gradients are summed; use another")


def join_job(args: TrainingArguments) -> None:
    """Makes the arguments' device and ranks those of the job."""
    job = session.identity
    if args.device.type == device().type == "cpu" and not args.use_cpu:
        # Unless it is told to use the CPU, accelerate takes each rank for the only one.
        if args.world_size != job.world_size and _has_used_world_size(args):
            raise Error(
                f"{type(args).__name__} has worked out its batch sizes for one rank; set use_cpu=True"
            )
        args.use_cpu, args.dataloader_pin_memory = True, False
        del args._setup_devices
    if not settings.is_job_device(args.device):
        raise Error(
            f"the training arguments choose {args.device}, but the job gives this rank {device()}; "
            "set use_cpu=True exactly if the job does not have device: cuda"
        )
    if (args.process_index, args.world_size) != (job.rank, job.world_size):
        raise Error(
            f"accelerate takes rank {job.rank} of {job.world_size} for rank {args.process_index} of "
            f"{args.world_size}; remove use_configured_state from accelerator_config"
        )


def _has_used_world_size(args: TrainingArguments) -> bool:
    added = [vars(kind) for kind in type(args).__mro__ if kind not in TrainingArguments.__mro__]
    return any(
        "world_size" in own["__post_init__"].__code__.co_names for own in added if "__post_init__" in own
    )


def check_output_is_shared(args: TrainingArguments) -> None:
    """Every rank must call it."""
    folder = Path(str(args.output_dir))
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=folder) as probe:
        first, *_ = gather_object([Path(probe.name).name])
        is_shared = all(gather_object([(folder / first).exists()]))
    if not is_shared:
        raise Error(
            f"load_best_model_at_end needs every rank to see what rank 0 writes to {folder}; "
            "put output_dir on a volume that all pods share"
        )

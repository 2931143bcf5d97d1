"""One rank on a Llama that computes next to nothing, so that its main thread's time is the host's cost."""

import itertools
import json
import os
import statistics
import sys
import time
from pathlib import Path

import torch
import transformers
from bench_trainer import CONTENDERS, blocks, make_optimizers, usual_step

from shardkeep import resumable

WARMUP, REPEATS = 4, 15


def plain(model, _dtype, recipe):
    return usual_step(
        model, model, make_optimizers(model, recipe, fused=True), torch.nn.utils.clip_grad_norm_
    )


def milliseconds(work, loop=iter):
    """From one start to the next, so that the end of an iteration counts."""
    starts = []
    for _ in loop(range(WARMUP + REPEATS + 1)):
        starts.append(time.thread_time())
        work()
    return 1000 * statistics.median(end - start for start, end in itertools.pairwise(starts[WARMUP:]))


def main(contender, folder, *modes):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "vocab_size": 256}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**sizes, num_hidden_layers=32, use_cache=False)
    )
    train = (CONTENDERS | {"plain": plain})[contender](model, torch.float32, "adamw")
    batch, result = torch.randint(256, (1, 8)), {}
    for mode in modes:
        for block in blocks(model) if mode == "compiled" else ():
            block.compile()
        result[f"step, {mode}"] = milliseconds(
            lambda: train(batch), resumable if contender == "shardkeep" else iter
        )
        with torch.no_grad():
            result[f"forward, {mode}"] = milliseconds(lambda: model(batch))
    Path(folder, f"{os.environ['RANK']}.json").write_text(json.dumps(result))
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])

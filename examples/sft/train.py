"""Fine-tunes SmolLM2 with LoRA, through TRL. The two marked lines are all that differs from TRL's own."""

import argparse
import os

import torch
from datasets import load_dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

from shardkeep.transformers import adapt  # shardkeep

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
parser.add_argument("--data", default="trl-lib/tldr", help="a data set on the Hub, or a JSON Lines file")
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--out", default="out")
args = parser.parse_args()

if os.path.isfile(args.data):
    data = load_dataset("json", data_files=args.data, split="train")
else:
    data = load_dataset(args.data, split="train")

has_gpu = torch.cuda.is_available()
config = SFTConfig(
    args.out,
    max_steps=args.steps,
    per_device_train_batch_size=4,
    learning_rate=5e-4,
    max_length=512,
    logging_steps=1,
    use_cpu=not has_gpu,
    bf16=has_gpu,
)
adapters = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
trainer = adapt(SFTTrainer)(args.model, config, train_dataset=data, peft_config=adapters)  # shardkeep
trainer.train()
trainer.save_model()

"""Fine-tunes GPT-2 on a text file. Apart from the lines that name shardkeep, it is plain PyTorch."""

import argparse
import pydoc_data.topics
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardkeep

SEQUENCES_PER_RANK = 2
TOKENS_PER_SEQUENCE = 128


def read_text(path: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise argparse.ArgumentTypeError(f"{path} is not UTF-8 at byte {error.start}: convert it") from error
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot read {path}: {error.strerror}") from error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", metavar="NAME_OR_DIR", default="distilbert/distilgpt2")
    parser.add_argument("--text", metavar="FILE", type=read_text, help="UTF-8; default: Python's own manual")
    parser.add_argument("--steps", metavar="N", type=int, default=20)
    parser.add_argument("--out", metavar="DIR", help="where to save the model and its tokenizer")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")

    text = "\n".join(pydoc_data.topics.topics.values()) if args.text is None else args.text
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < 2:
        parser.error("the text is too short to learn from: give at least two words")

    model = AutoModelForCausalLM.from_pretrained(args.model)
    model.train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    shardkeep.shard(model, optimizer)

    # Every rank draws the same random windows of the text, and trains on its own share of them.
    torch.manual_seed(0)
    windows = tokens.unfold(0, min(TOKENS_PER_SEQUENCE, model.config.max_position_embeddings, len(tokens)), 1)
    draws = torch.randint(len(windows), (args.steps, shardkeep.data_world_size(), SEQUENCES_PER_RANK))

    for step in shardkeep.resumable(range(args.steps)):
        batch = windows[draws[step, shardkeep.data_rank()]].to(shardkeep.device())
        loss = model(batch, labels=batch).loss
        loss.backward()
        shardkeep.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        shardkeep.log(loss=loss)
        if shardkeep.rank() == 0:
            print(f"step {step + 1}/{args.steps} loss {loss.item():.4f}")

    if args.out:
        shardkeep.save(model, args.out)
        if shardkeep.rank() == 0:
            tokenizer.save_pretrained(args.out)
            print(f"saved to {args.out}")


if __name__ == "__main__":
    main()

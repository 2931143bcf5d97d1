"""The example, end to end, on a tiny model that is made here."""

import argparse
import re
import runpy

import pytest
import torch
from cli_harness import PARKED, ROOT, python, wait_until
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    GPT2Config,
    GPT2LMHeadModel,
    PreTrainedTokenizerFast,
)

EXAMPLE = ROOT / "examples/gpt2"
TEXT = "Café “au lait”\nis served here.\n"


@pytest.fixture(scope="module")
def read_text():
    return runpy.run_path(str(EXAMPLE / "train.py"))["read_text"]


def make_tiny_model(folder):
    vocabulary = {letter: index for index, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "n_positions": 64, "n_embd": 64, "n_layer": 2, "n_head": 2}
    GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).save_pretrained(folder)


def test_the_example_saves_a_model_that_has_learnt_the_text(sandbox):
    make_tiny_model(sandbox.folder / "tiny")
    (sandbox.folder / "my text.txt").write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    trainer = ["python", EXAMPLE / "train.py", "--model", "tiny", "--text", "my text.txt", "--out", "out"]
    command = sandbox.start("run", "-f", EXAMPLE / "job.yaml", "--", *trainer, "--steps", "30").exits(0)

    assert re.findall(r"^\[rank 0] step (\d+)/30 loss \d", command.stdout, re.M) == [
        str(n) for n in range(1, 31)
    ]
    assert "the job is complete at step 30, loss=" in command.stderr
    tokens = AutoTokenizer.from_pretrained(sandbox.folder / "out")(TEXT, return_tensors="pt").input_ids
    before, after = (AutoModelForCausalLM.from_pretrained(sandbox.folder / name) for name in ("tiny", "out"))
    assert after(tokens, labels=tokens).loss < before(tokens, labels=tokens).loss - 0.2


def test_progress_shows_while_the_job_runs(sandbox):
    command = sandbox.start("run", *python("import shardkeep; shardkeep.log(accuracy=0.5)" + PARKED))
    sandbox.wait_for_ranks(1)
    wait_until(lambda: "shardkeep: step 0, accuracy=0.5" in command.stderr, "the metric is shown")
    sandbox.release()
    command.exits(0)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_utf8_reads_the_same_however_it_was_saved(read_text, tmp_path, encoding, newline):
    (tmp_path / "text").write_text(TEXT, encoding=encoding, newline=newline)
    assert read_text(tmp_path / "text") == TEXT


def test_a_missing_file_or_another_encoding_is_refused(read_text, tmp_path):
    with pytest.raises(argparse.ArgumentTypeError, match="cannot read"):
        read_text(tmp_path / "text")
    for data in (TEXT.encode("utf-16"), TEXT.encode("cp1252"), b"\x1f\x8b\x08\0"):
        (tmp_path / "text").write_bytes(data)
        with pytest.raises(argparse.ArgumentTypeError, match="not UTF-8"):
            read_text(tmp_path / "text")

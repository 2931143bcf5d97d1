"""Loads the model of OUT/model from its copy in a bucket, and saves over that."""

import os

import pytest
import torch
from transformers import GPT2LMHeadModel

import shardkeep

URL = "s3://bucket/gpt2"
plain = GPT2LMHeadModel.from_pretrained(f"{os.environ['OUT']}/model")


def load(url, **options):
    with shardkeep.empty_weights():
        model = GPT2LMHeadModel(plain.config)
    shardkeep.shard(model, weights=url, **options)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert model.generation_config.max_length == 7
    return model


for url, says in [
    (f"{URL}x", f"{URL}x is missing"),
    (f"{URL}/model.safetensors", f"{URL}/model.safetensors is missing"),
    (f"{URL}/config.json", "is not an index"),
    ("s3://bucket", "s3://bucket has neither"),
    ("s3://absent/gpt2", "NoSuchBucket"),
    ("s3://", "s3://BUCKET/PREFIX"),
]:
    with pytest.raises(shardkeep.Error, match=says):
        load(url)
with pytest.raises(shardkeep.Error, match="is in a bucket"):
    load(URL, revision="v1")

load(f"{URL}/model.safetensors.index.json")
shardkeep.save(load(f"{URL}/"), URL)
load(f"{URL}/model.safetensors")
load(URL)

"""Checkpoints, `save()` and `weights=` in buckets, on real servers."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
from recovery_harness import run, shardkeep

sys.path.insert(0, str(Path(__file__).parents[1] / "stores"))

import store_servers
from devtools import shell, tools
from store_relay import Relay

# Its weights, and each rank's state, take several parts of an upload and several requests of a read.
LARGE = """
import os, torch, shardkeep
model = torch.nn.Linear(1500, 1500)
optimizer = torch.optim.AdamW(model.parameters())
shardkeep.shard(model, optimizer)
for _ in shardkeep.resumable(range(3)):
    model(torch.ones(1500)).square().sum().backward()
    optimizer.step()
state = [model.state_dict(), optimizer.state_dict()["state"]]
torch.save(state, f"{os.environ['OUT']}/{shardkeep.rank()}.pt")
"""
AND_BACK = """
shardkeep.save(model, os.environ["MODEL"])
copy = shardkeep.shard(torch.nn.Linear(1500, 1500), weights=os.environ["MODEL"])
torch.testing.assert_close(copy.state_dict(), state[0], rtol=0, atol=0)
"""


def serving(server, folder, **options):
    try:
        with server(folder, **options) as running:
            yield running
    except tools.NoInstaller as why:
        pytest.skip(str(why))


@pytest.fixture(scope="module")
def seaweedfs(tmp_path_factory):
    yield from serving(store_servers.seaweedfs, tmp_path_factory.mktemp("seaweedfs"))


@pytest.fixture(scope="module")
def unguarded(tmp_path_factory):
    yield from serving(store_servers.seaweedfs, tmp_path_factory.mktemp("seaweedfs"), is_open=True)


@pytest.fixture
def azurite(tmp_path_factory):
    yield from serving(store_servers.azurite, tmp_path_factory.mktemp("azurite"))


@pytest.mark.parametrize(("scheme", "server"), [("s3", "seaweedfs"), ("gs", "unguarded"), ("az", "azurite")])
def test_a_job_writes_prunes_resumes_saves_and_loads(tmp_path, request, scheme, server):
    server, bucket = request.getfixturevalue(server), f"{scheme}://bucket"
    variables = server.s3() if scheme == "s3" else server.gcs() if scheme == "gs" else server
    variables |= {"MODEL": f"{bucket}/a model"}
    settings = ["chunks={size: auto, cacheSize: auto}", f"checkpoint={{uri: {bucket}/a job, everySteps: 1}}"]
    trained = run(tmp_path, *settings, script=["-c", LARGE], **variables).results
    report = shardkeep("inspect", f"{bucket}/a job", **variables)
    assert (report.count("is sound"), report.count("never finished")) == (2, 0)
    resumed = run(tmp_path, "replicas=1", *settings, script=["-c", LARGE + AND_BACK], **variables)
    torch.testing.assert_close(resumed.says("resuming at step 3").results[0], trained[0], rtol=0, atol=0)


def test_a_transformers_model_is_found_in_a_bucket_as_in_a_folder(tmp_path, unguarded):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=8, n_head=2, vocab_size=16, n_positions=8))
    model.generation_config.max_length = 7
    model.save_pretrained(tmp_path / "model", max_shard_size=2000)
    for file in (tmp_path / "model").iterdir():
        shell.run(*store_servers.CURL, "--upload-file", file, f"{unguarded.url}/bucket/gpt2/{file.name}")
    assert "model-00002-of" in unguarded.ask("bucket?prefix=gpt2")
    run(tmp_path, "replicas=1", script=[Path(__file__).with_name("in_a_bucket.py")], **unguarded.s3())
    assert "model-00002-of" not in unguarded.ask("bucket?prefix=gpt2")


def test_the_parts_of_a_killed_upload_are_removed(tmp_path, seaweedfs):
    def kill_the_writer():
        try:
            shell.wait_until("an upload", lambda: ".unfinished/" in seaweedfs.ask("bucket?prefix=killed"))
            assert "<UploadId>" in seaweedfs.ask("bucket?uploads=")
            for child in psutil.Process().children(recursive=True):
                if "sidecar" in child.cmdline():
                    return child.kill()
        finally:
            relay.rate = None

    with Relay(seaweedfs.address, rate=200_000) as relay, ThreadPoolExecutor() as pool:
        killed = pool.submit(kill_the_writer)
        settings = ["replicas=1", "chunks={size: auto, cacheSize: auto}", "checkpoint.uri=s3://bucket/killed"]
        result = run(tmp_path, *settings, script=["-c", LARGE], **seaweedfs.s3(relay.url))
        killed.result()
    result.says("starts over")
    assert "<UploadId>" not in seaweedfs.ask("bucket?uploads=")
    assert ".unfinished/step" not in seaweedfs.ask("bucket?prefix=killed")


def test_a_store_that_is_down_is_named_and_waited_for(seaweedfs, tmp_path):
    with Relay(seaweedfs.address) as relay, ThreadPoolExecutor() as pool:
        relay.is_down, tries, join = True, [], relay.join
        relay.join = lambda client: (tries.append(time.monotonic()), join(client))
        asked = pool.submit(shardkeep, "inspect", "s3://bucket/none", code=2, **seaweedfs.s3(relay.url))
        shell.wait_until("retries", lambda: asked.done() or (len(tries) > 5 and tries[-2] > tries[1] + 3))
        relay.is_down = False
        assert "the store s3://bucket/none is down" in asked.result()
        assert "has no checkpoint" in asked.result()


def test_a_private_ca_is_trusted_only_once_it_is_named(tmp_path, seaweedfs):
    ca, identity = store_servers.certify(tmp_path, "IP:127.0.0.1")
    with Relay(seaweedfs.address, identity=identity) as relay:

        def inspect(code, **variables):
            return shardkeep("inspect", "s3://bucket/none", code=code, **seaweedfs.s3(relay.url), **variables)

        assert "for a private CA, set SSL_CERT_FILE" in inspect(1)
        assert "cannot read AWS_CA_BUNDLE" in inspect(1, AWS_CA_BUNDLE=str(tmp_path / "typo"))
        for name in ["SSL_CERT_FILE", "AWS_CA_BUNDLE"]:
            assert "has no checkpoint" in inspect(2, **{name: str(ca)})


def test_a_store_that_cannot_be_listed_fails_the_job_before_it_starts_over(tmp_path, seaweedfs):
    variables = seaweedfs.s3() | {"AWS_SECRET_ACCESS_KEY": "wrong"}
    result = run(tmp_path, "checkpoint.uri=s3://bucket/job", code=1, **variables)
    result.says("CheckpointFailed: cannot list s3://bucket/job", "403", "SignatureDoesNotMatch: ")
    assert "<Error>" not in result.output


def test_a_url_with_a_slash_too_few_or_too_many_is_told_so(seaweedfs):
    for url, says in [("s3:/bucket/x", "give s3://bucket/x,"), ("s3://bucket/x//y", "two slashes in a row")]:
        assert says in shardkeep("inspect", url, code=1, **seaweedfs.s3())

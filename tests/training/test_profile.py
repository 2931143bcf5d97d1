"""Profiles: what they record, where they file it, and that they change nothing."""

import contextlib
import itertools
import json
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from jobs import ALONE, HYBRID, ON_DISK, SHARDKEEP, THREE_OWNERS, TWO, on
from torch import nn
from torch.distributed import all_reduce
from torch.utils.checkpoint import checkpoint
from twins import WIDTH, adamw, batch, join_group, mlp, regress

import shardkeep

pytestmark = pytest.mark.skipif(torch.__version__ < (2, 16), reason="profile() needs PyTorch 2.16")


def sharded(build=mlp):
    torch.manual_seed(0)
    model = build()
    optimizer = adamw(model)
    return shardkeep.shard(model, optimizer), optimizer


def train(model, optimizer, steps=2, work=regress):
    for _ in range(steps):
        work(model)
        shardkeep.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def recording(folder):
    return json.loads((folder / f"rank-{shardkeep.rank()}.json").read_text())


def counts(folder):
    return {name: section["count"] for name, section in recording(folder)["blocks"].items()}


def spans(folder, lane):
    return [span for span in recording(folder)["spans"] if span["lane"] == lane]


def meet():
    join_group()
    dist.barrier()


def report(folder):
    return subprocess.run([SHARDKEEP, "report", folder], capture_output=True, text=True)


def named_layers():
    return nn.Sequential(*(shardkeep.section(layer, "layer") for layer in mlp()))


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config(vocab_size=32, n_positions=8, n_embd=16, n_layer=3, n_head=2))


def mixtral():
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 3}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    return MixtralForCausalLM(MixtralConfig(**sizes, **heads, num_local_experts=2))


def predict(model):
    tokens = torch.randint(32, (2, 8))
    model(tokens, labels=tokens).loss.backward()


@on(TWO)
@pytest.mark.parametrize("build", [gpt2, mixtral])
def test_a_transformer_has_its_sections_found_and_trains_to_the_same_bits(job, folder, build):
    weights = []
    for context in (contextlib.nullcontext(), shardkeep.profile(folder)):
        model, optimizer = sharded(build)
        torch.manual_seed(shardkeep.rank())
        with context:
            train(model, optimizer, work=predict)
        weights.append(model.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    sections = dict.fromkeys(("attention", "attention_grad", "mlp", "mlp_grad"), 6)
    assert counts(folder) == {**sections, "other": 2, "other_grad": 2, "outside": 1}


@on(TWO, THREE_OWNERS, HYBRID, ON_DISK)
def test_the_runtimes_calls_are_filed_under_the_sections_that_need_them(job, folder):
    def build():
        # Each weight fills a chunk.
        return nn.Sequential(*(shardkeep.section(nn.Linear(32, 32, bias=False), name) for name in "abcd"))

    model, optimizer = sharded(build)
    with shardkeep.profile(folder):
        train(model, optimizer, 3, lambda model: model(torch.randn(4, 32)).sum().backward())
    calls = spans(folder, "exchange")
    chunks = {p._stored.chunk: name for p, name in zip(model.parameters(), "abcd", strict=True)}
    filed = [call for call in calls if call["block"] and call["chunk"] is not None]
    assert all(call["block"][0] == chunks[call["chunk"]] for call in filed)
    reduces = [call for call in filed if call["name"].startswith("reduce")]
    assert [call["block"] for call in reduces] == ["d_grad", "c_grad", "b_grad", "a_grad"] * 3
    gathers = [call for call in filed if call not in reduces]
    assert {call["block"] for call in gathers} >= set("abcd")
    assert all(call["traffic"]["outputs"] == [[1024]] for call in gathers)
    if job is THREE_OWNERS:
        assert {call["name"] for call in reduces} == {"reduce"}
    else:
        shapes = {"inputs": [[1024]], "outputs": [[512]], "dtype": "float32", "bytes": 4096}
        assert reduces[0]["traffic"] == {**shapes, "group_size": 2, "async": True}
    assert any(call["name"] == "all_reduce" for call in calls) == (job is HYBRID)
    assert {span["name"] for span in spans(folder, "disk")} == (
        {"read", "write"} if job is ON_DISK else set()
    )
    assert "update" in {span["name"] for span in spans(folder, "kernel")}


class SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        all_reduce(x := x.clone())
        return x

    @staticmethod
    def backward(ctx, gradient):
        dist.all_gather([torch.empty_like(gradient) for _ in range(2)], gradient, async_op=True).wait()
        return gradient


class Mixer(nn.Linear):
    def forward(self, x):
        return SumOverRanks.apply(super().forward(x))


@on(TWO)
def test_the_users_calls_are_filed_forward_and_backward_apart(job, folder):
    join_group()
    layers = (shardkeep.section(Mixer(WIDTH, WIDTH), "mixer") for _ in range(3))
    model, optimizer = sharded(lambda: nn.Sequential(*layers))
    with shardkeep.profile(folder):
        train(model, optimizer)
    sections, shape = recording(folder)["blocks"], [4, WIDTH]
    common = {"inputs": [shape], "dtype": "float32", "group_size": 2}
    for name, kind, traffic in [
        ("mixer", "all_reduce", {"outputs": [shape], "bytes": 256, "async": False}),
        ("mixer_grad", "all_gather", {"outputs": [shape, shape], "bytes": 512, "async": True}),
    ]:
        [call] = [call for call in sections[name]["calls"] if call["lane"] == "distributed"]
        assert (sections[name]["count"], call["name"], call["traffic"]) == (6, kind, common | traffic)
    assert [call["block"] for call in spans(folder, "distributed")] == (
        ["mixer"] * 3 + ["mixer_grad"] * 3
    ) * 2


@on(TWO)
def test_calls_last_until_they_are_done_even_in_a_group_made_meanwhile(job, folder):
    meet()
    is_late, tensor = shardkeep.rank() == 1, torch.ones(3, dtype=torch.int64)
    with shardkeep.profile(folder):
        group = dist.new_group()
        time.sleep(0.2 * is_late)
        dist.send(tensor, 0, group) if is_late else dist.recv(tensor, 1, group)
        time.sleep(0.2 * is_late)
        dist.all_reduce(tensor, group=group, async_op=True).wait()
        (dist.irecv(tensor, 0) if is_late else dist.isend(tensor, 1)).wait()
    calls = spans(folder, "distributed")
    first, last = ("send", "recv") if is_late else ("recv", "send")
    expected = [(first, False), ("all_reduce", True), (last, True)]
    assert [(call["name"], call["traffic"]["async"]) for call in calls] == expected
    assert is_late or all(call["end"] - call["start"] > 0.05e9 for call in calls[:2])


@on(TWO)
def test_a_rank_that_is_stuck_in_a_collective_is_still_seen_to_be(job, folder):
    from shardkeep._runtime.watchdog import _collectives_at

    meet()
    seen, main = [], threading.get_ident()
    look = threading.Timer(0.2, lambda: seen.extend(_collectives_at(sys._current_frames()[main])))
    with shardkeep.profile(folder):
        look.start() if shardkeep.rank() == 0 else time.sleep(0.6)
        dist.barrier()
    assert shardkeep.rank() == 1 or seen[0][0] == "barrier"


@on(TWO)
def test_the_report_names_the_slow_rank_and_the_timeline_has_every_rank(job, folder):
    model, optimizer = sharded(named_layers)
    model[2][1].register_forward_hook(lambda *_: time.sleep(0.25 * shardkeep.rank()))
    meet()
    with shardkeep.profile(folder):
        train(model, optimizer)
    meet()
    events = json.loads((folder / "timeline.json").read_text())["traceEvents"]
    assert {e["args"]["name"] for e in events if e["name"] == "process_name"} == {"rank 0", "rank 1"}
    slices = [event for event in events if event["ph"] == "X"]
    tracks = {e["args"]["name"] for e in events if e["name"] == "thread_name"}
    assert tracks == {"trainer: compute", "trainer: waits", "sidecar: collectives", "sidecar: kernels"}
    assert "layer" in {event["args"].get("section") for event in slices}
    assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(slices) if a["tid"] == b["tid"])
    text = report(folder).stdout
    assert "Rank 1 is slow" in text
    assert "above all in layer." in text


@on(TWO)
def test_one_rank_may_profile_alone(job, folder):
    model, optimizer = sharded()
    # A new optimizer's first step joins the iteration of the last test's.
    train(model, optimizer, 1)
    with shardkeep.profile(folder) if shardkeep.rank() == 1 else contextlib.nullcontext():
        train(model, optimizer)
    meet()
    assert "Ranks: 1 of 2. Steps: 2." in report(folder).stdout


@on(ALONE)
def test_the_model_file_has_the_tensors_and_the_order_of_one_pass(job, folder):
    def build():
        model = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))
        model[0].requires_grad_(False)
        return model

    def two_passes(model):
        for _ in range(2):
            model[1](model[0](model[2](batch()))).sum().backward()

    model, optimizer = sharded(build)
    with shardkeep.profile(folder):
        train(model, optimizer, 3, two_passes)
    saved = json.loads((folder / "model.json").read_text())
    # Earlier tests have sharded models too.
    first = len(saved["tensors"]) - 3
    expected = [{"name": f"{n}.weight", "shape": [WIDTH, WIDTH], "trainable": n > 0} for n in range(3)]
    assert saved["tensors"][first:] == expected
    assert [index - first for index in saved["order"]] == [2, 0, 1, 0]


@on(ALONE)
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_recomputed_section_counts_twice(job, folder, is_reentrant):
    def work(model):
        checkpoint(model, batch().requires_grad_(), use_reentrant=is_reentrant).sum().backward()

    model, optimizer = sharded(named_layers)
    with shardkeep.profile(folder):
        train(model, optimizer, 1, work)
    assert (counts(folder)["layer"], counts(folder)["layer_grad"]) == (16, 8)
    assert {span["block"] for span in spans(folder, "wait") if span["name"] == "step"} == {"outside"}


@on(TWO)
def test_a_helper_threads_call_is_recorded_but_is_no_wait_of_the_trainers(job, folder):
    join_group()
    with shardkeep.profile(folder):
        helper = threading.Thread(target=all_reduce, args=[torch.ones(1)])
        helper.start()
        helper.join()
    assert [span["name"] for span in spans(folder, "distributed")] == ["all_reduce"]
    assert "torch.distributed" not in {span["name"] for span in spans(folder, "wait")}


@on(ALONE)
@pytest.mark.filterwarnings("ignore:Using `torch.compile")
def test_a_compiled_module_keeps_its_one_graph(job, folder):
    compiled = shardkeep.section(torch.compile(named_layers(), backend="eager", fullgraph=True), "compiled")
    with shardkeep.profile(folder):
        regress(compiled)
    assert (counts(folder)["compiled"], counts(folder)["compiled_grad"]) == (1, 1)


@on(ALONE)
def test_an_error_ends_the_profile_and_leaves_nothing_switched_on(job, folder):
    def hooks():
        module = nn.modules.module
        return (
            dict(module._global_forward_pre_hooks),
            dict(module._global_forward_hooks),
            vars(dist.Work)["wait"],
        )

    (model, optimizer), before = sharded(named_layers), hooks()
    with pytest.raises(RuntimeError, match="shapes"), shardkeep.profile(folder):
        model(torch.ones(1, 3))
    assert counts(folder)["layer"] == 1
    assert hooks() == before
    train(model, optimizer)
    assert not any(part["spans"] for part in json.loads(shardkeep._session.session.client.take_recorded()))


@on(ALONE)
def test_misuse_is_named(job, folder):
    with (
        shardkeep.profile(folder),
        pytest.raises(shardkeep.Error, match="already"),
        shardkeep.profile(folder),
    ):
        pass
    for path, message in [(folder / "model.json", "cannot write a profile"), (None, "path of a folder")]:
        with pytest.raises(shardkeep.Error, match=message), shardkeep.profile(path):
            pytest.fail("it must fail before the work, not after")
    for arguments in [("mlp", mlp()), (mlp(), ""), (mlp(), 3), (mlp(), "mlp_grad")]:
        with pytest.raises(shardkeep.Error, match="section"):
            shardkeep.section(*arguments)
    result = report(folder / "none")
    assert (result.returncode, result.stdout) == (2, "")
    assert "cannot read the folder" in result.stderr


def test_block_is_another_name_for_section():
    assert shardkeep.block is shardkeep.section

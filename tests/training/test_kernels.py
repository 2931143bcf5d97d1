"""Kernels that take a weight's address, with a cache in which every block changes hands."""

import ctypes
import importlib
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy
import pytest
import torch
from jobs import ALONE, TWO, on
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from twins import WIDTH, Twins, batch, mlp, once

import shardkeep
from shardkeep._runtime import addresses


def at(address, shape):
    memory = (ctypes.c_float * torch.Size(shape).numel()).from_address(address)
    return torch.frombuffer(memory, dtype=torch.float32).view(shape)


def is_readable(address):
    lines = (line.split() for line in Path("/proc/self/maps").read_text().splitlines())
    spans = (([int(end, 16) for end in span.split("-")], rights) for span, rights, *_ in lines)
    return any(start <= address < end and rights[0] == "r" for (start, end), rights in spans)


def scaled_by(kernel):
    """A model whose layers multiply by a row of a weight, with `kernel(out, x, row)` forward and backward."""

    def run(x, row):
        kernel(out := torch.empty(x.shape), x.contiguous(), row)
        return out

    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return run(x, weight[1])

        @staticmethod
        def backward(ctx, gradient):
            x, weight = ctx.saved_tensors
            rows = torch.zeros(weight.shape)
            rows[1] = (gradient * x).sum(0)
            return run(gradient, weight.data[1]), rows

    # Libraries keep this from long before shard().
    scale = Scale.apply

    def layer(module, x):
        return scale(module(x), module[0].weight) * 4

    def work(model, rank, step):
        x = batch()
        for module in model:
            # With 2.6, the plain twin would lose its hooks in such a checkpoint.
            is_checkpointed = step % 2 and torch.__version__ >= (2, 7)
            x = checkpoint(layer, module, x, use_reentrant=False) if is_checkpointed else layer(module, x)
        x.square().mean().backward()

    return work


KERNELS = {
    "ctypes": lambda out, x, row: torch.mul(x, at(row.data_ptr(), row.shape), out=out),
    "dlpack": lambda out, x, row: torch.mul(x, torch.from_dlpack(row.detach()), out=out),
}


@on(TWO)
@pytest.mark.parametrize("kernel", KERNELS)
def test_a_function_takes_a_weight_through(job, kernel):
    Twins(lambda: mlp(12)).train(scaled_by(KERNELS[kernel]))


@on(TWO)
def test_a_triton_kernel_takes_a_weight_in_a_function_and_outside(job, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.delitem(sys.modules, "triton")
    triton = importlib.import_module("triton")
    monkeypatch.setitem(globals(), "tl", tl := importlib.import_module("triton.language"))

    @triton.jit
    def multiply(out, x, row, width: tl.constexpr):
        columns = tl.arange(0, width)
        places = tl.program_id(0) * width + columns
        tl.store(out + places, tl.load(x + places) * tl.load(row + columns))

    def kernel(out, x, row):
        multiply[(len(x),)](out, x, row, WIDTH)

    twins = Twins().train(scaled_by(kernel), steps=2)
    kernel(out := torch.empty(4, WIDTH), x := batch(), twins.model[3][0].weight[2])
    assert_close(out, x * twins.plain[3][0].weight[2])
    twins.train(steps=1)


@on(TWO)
def test_a_cpp_extension_takes_a_weight_in_a_function_and_in_a_module(job, folder, monkeypatch):
    def build():
        home = Path(torch.__file__).parent
        flags = [
            f"-I{home}/include",
            f"-I{home}/include/torch/csrc/api/include",
            f"-I{sysconfig.get_path('include')}",
        ]
        flags += [f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}", f"-L{home}/lib"]
        folder.mkdir()
        source = [Path(__file__).with_name("scale.cpp"), "-o", folder / "scale.so", "-ltorch_python"]
        subprocess.run(["c++", "-std=c++20", "-shared", "-fPIC", *flags, *source], check=True)

    once(build)
    monkeypatch.syspath_prepend(folder)
    extension = importlib.import_module("scale")
    Twins().train(scaled_by(extension.scale))

    class Direct(nn.Linear):
        def forward(self, x):
            extension.scale(out := torch.empty(x.shape), x, self.weight[0])
            return out

    class Trained(nn.Linear):
        def forward(self, x):
            return extension.scaled(extension.scaled(super().forward(x), self.weight[0]), self.bias) + x

    Twins(lambda: nn.Sequential(*(Trained(WIDTH, WIDTH) for _ in range(12)))).train()

    twins, x = Twins(lambda: nn.Sequential(*(Direct(WIDTH, WIDTH) for _ in range(12)))), batch()
    assert_close(twins.model(x), twins.plain(x), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match=r"call a C\+\+ extension from a Python torch\.autograd\.Function"):
        extension.scale(x, x, twins.model[0].bias)


@on(TWO)
def test_an_address_means_one_weight_and_never_has_old_values(job):
    twins = Twins(lambda: mlp(12))
    pairs = list(zip(twins.model.parameters(), twins.plain.parameters(), strict=True))
    kept = [ours.data_ptr() for ours, _ in pairs]
    assert len(set(kept)) == len(pairs)
    twins.backward()
    for address, (ours, theirs) in zip(kept, pairs, strict=True):
        assert_close(at(address, theirs.shape), theirs.detach())
        assert ours[1].data_ptr() - address == theirs[1].data_ptr() - theirs.data_ptr()
    twins.step()
    assert not any(map(is_readable, kept))
    assert [ours.data_ptr() for ours, _ in pairs] == kept
    assert_close(at(kept[0], (WIDTH, WIDTH)), pairs[0][1].detach())


EXPIRED = """
import ctypes, os, resource, signal, torch, shardkeep
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
shardkeep.shard(model, optimizer)
kept = [p.data_ptr() for p in model.parameters()]
model(torch.ones(4)).sum().backward()
optimizer.step()
for other_fault in lambda: ctypes.string_at(8, 1), lambda: signal.raise_signal(signal.SIGSEGV):
    if not os.fork():
        other_fault()
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.wait()[1]) == -signal.SIGSEGV
ctypes.string_at(kept[1] + 4, 4)
"""


def test_an_expired_address_stops_the_script_with_the_name_of_its_weight_and_other_faults_stay_as_they_are():
    result = ALONE.run([sys.executable, "-c", EXPIRED])
    assert result.returncode == -signal.SIGSEGV, result.stdout
    assert (
        result.stdout.count("a kernel used") == result.stdout.count("address of bias that has expired") == 1
    )


@on(TWO)
def test_a_function_may_keep_an_address_from_step_to_step(job):
    def kernel(out, x, row):
        if row._stored not in kept:
            kept[row._stored] = row.data_ptr()
        torch.mul(x, at(kept[row._stored], row.shape), out=out)

    kept, twins = {}, Twins()
    ours, theirs = scaled_by(kernel), scaled_by(KERNELS["ctypes"])
    twins.train(lambda model, *args: (ours if model is twins.model else theirs)(model, *args))


@on(TWO)
def test_the_copies_behind_addresses_are_bounded_and_a_comparison_makes_none(job, monkeypatch):
    monkeypatch.setattr(addresses, "MOST_BYTES", 5 * WIDTH * WIDTH * 4)
    weights = [layer[0].weight for layer in Twins(lambda: mlp(12)).model]
    is_tied = weights[0].data_ptr() == weights[1].data_ptr()
    assert (is_tied, is_readable(addresses.reserved(weights[0]._stored))) == (False, False)
    is_missing = is_readable(weights[0].data_ptr()) == 0
    assert not is_missing
    assert list(map(is_readable, [weight.data_ptr() for weight in weights])) == [False] * 7 + [True] * 5


@on(TWO)
def test_an_array_from_dlpack_follows_steps_and_edits(job):
    twins = Twins()
    ours, theirs = (numpy.from_dlpack(model[2][0].weight.detach()) for model in (twins.model, twins.plain))
    twins.train()
    assert_close(ours, theirs)
    for model in (twins.model, twins.plain):
        model[2][0].weight.data.mul_(2)
    assert_close(ours, theirs)


WRITES = {
    "address": lambda weight: at(weight.data_ptr(), weight.shape).neg_(),
    "dlpack": lambda weight: torch.from_dlpack(weight.detach()).neg_(),
}


@on(TWO)
@pytest.mark.parametrize("write", WRITES)
def test_a_write_through_an_address_stops_the_next_step_and_changes_nothing(job, write):
    twins = Twins()
    WRITES[write](twins.model[1][0].weight)
    twins.backward()
    with pytest.raises(shardkeep.Error, match=r"a kernel wrote to the address of 1\.0\.weight"):
        twins.optimizer.step()
    twins.step()
    twins.check()


@on(TWO)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", [nn.Linear, nn.LSTM, nn.RMSNorm, nn.LayerNorm])
def test_an_operator_keeps_its_fused_kernel(job, mode, kind):
    def operators(model):
        with mode(), torch.profiler.profile() as profile:
            model(batch())
        return {event.name for event in profile.events()}

    twins = Twins(lambda: kind(WIDTH) if "Norm" in kind.__name__ else kind(WIDTH, WIDTH))
    assert operators(twins.plain) <= operators(twins.model)

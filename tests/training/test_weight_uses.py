"""The ways in which models and loops use a weight."""

import copy
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from jobs import ALONE, EVERY_LAYOUT, TWO, on
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from twins import WIDTH, Twins, batch, mlp, regress

import shardkeep


class MatMul(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.t()

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight, gradient.t() @ x


def weights(model):
    return [layer[0].weight for layer in model]


def linear_outside_its_module(model):
    return F.linear(model(batch()), weights(model)[0])


def custom_function(model):
    x = batch()
    for weight in weights(model):
        x = MatMul.apply(x, weight).tanh()
    return x


def views_taken_early(model):
    views = [weight.t()[:, 2:].unsqueeze(0).expand(2, -1, -1) for weight in weights(model)]
    hidden = model(batch())
    return sum(hidden @ view for view in views)


def all_chunks_in_one_operator(model):
    return batch() @ torch.stack(weights(model)).sum(0)


def a_penalty_on_every_parameter(model):
    return model(batch()) + 0.01 * sum(p.norm() for p in model.parameters())


def two_forwards(model):
    return model(batch()) - model(model(batch()))


def a_gradient_penalty(model):
    x = batch().requires_grad_()
    return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0] * 30


def a_weight_that_is_the_output(model):
    return weights(model)[3]


def a_spectral_filter(model):
    spectrum = torch.view_as_complex(weights(model)[1].view(-1, 2))[: WIDTH // 2 + 1]
    return model(torch.fft.irfft(torch.fft.rfft(model[0](batch())) * spectrum))


def conjugate_views(model):
    matrix = torch.view_as_complex(weights(model)[1].view(WIDTH, -1, 2))
    x = model[0](batch())
    return (x.cfloat() @ matrix @ matrix.mH).imag + (x @ matrix.conj().imag).sum()


def under_autocast(model):
    with torch.autocast("cpu", torch.bfloat16):
        return model[:1](batch()).float()


def gathered_weights(model):
    with shardkeep.gathered(*weights(model)) as tensors:
        addresses = [tensor.data_ptr() for tensor in tensors]
        x = model(batch())
        assert all(addresses)
        assert addresses == [tensor.data_ptr() for tensor in tensors]
        return x @ tensors[0] @ tensors[-1]


@on(TWO)
@pytest.mark.parametrize(
    "forward",
    [
        linear_outside_its_module,
        custom_function,
        views_taken_early,
        all_chunks_in_one_operator,
        a_penalty_on_every_parameter,
        two_forwards,
        a_gradient_penalty,
        a_weight_that_is_the_output,
        a_spectral_filter,
        conjugate_views,
        under_autocast,
        gathered_weights,
    ],
)
def test_a_forward_pass_with(job, forward):
    Twins(lambda: mlp(12)).train(lambda model, *_: forward(model).square().mean().backward())


@on(ALONE, *EVERY_LAYOUT)
def test_four_accumulated_micro_batches_clip_to_the_plain_norm(job):
    twins = Twins(lambda: mlp(16))
    for max_norm in (0.01, 100.0, 0.01):
        twins.backward(lambda model, *_: [regress(model) for _ in range(4)])
        assert 0.01 < twins.clip(max_norm) < 100
        twins.step()
    twins.check()


@on(*EVERY_LAYOUT)
def test_gradients_accumulate_after_a_clip(job):
    twins = Twins()
    twins.backward()
    twins.clip(0.01)
    twins.train(steps=1, max_norm=0.02)


@on(TWO)
def test_a_zeroed_gradient_still_decays_its_weight_and_an_unused_one_does_not(job):
    twins = Twins().train(steps=1)
    for max_norm in (None, 0.1):
        twins.backward(lambda model, rank, step: regress(model[: 2 + rank]))
        for model in (twins.model, twins.plain):
            for weight in weights(model)[1:]:
                if weight.grad is not None:
                    weight.grad.zero_()
            weights(model)[1].grad = None
        if max_norm:
            twins.clip(max_norm)
        twins.step()
    twins.check()


@on(TWO)
def test_hooks_from_before_shard_run_until_they_are_removed(job):
    def build():
        model = mlp()
        handles.append(weights(model)[0].register_hook(lambda gradient: gradient * 3))
        handles.append(weights(model)[0].register_post_accumulate_grad_hook(seen.append))
        return model

    handles, seen = [], []
    twins = Twins(build).train(steps=1)
    for handle in handles:
        handle.remove()
    twins.train()
    assert sum(p is weights(twins.model)[0] for p in seen) == 1


@on(TWO)
def test_two_backward_passes_through_one_graph(job):
    def work(model, rank, step):
        output = model(batch())
        output.sum().backward(retain_graph=True)
        output.square().sum().backward()

    Twins().train(work)


@on(*EVERY_LAYOUT)
@pytest.mark.parametrize("set_to_none", [True, False])
def test_zero_grad_discards_what_has_accumulated(job, set_to_none):
    twins = Twins()
    for owners in ((twins.model, twins.plain), (twins.optimizer, twins.plain_optimizer)):
        twins.backward()
        for owner in owners:
            owner.zero_grad(set_to_none)
        twins.train(steps=1)


@on(TWO)
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_of_a_layer_that_is_used_twice(job, reentrant):
    def work(model, rank, step):
        x = batch().requires_grad_()
        for layer in [*model, model[2]]:
            x = checkpoint(layer, x, use_reentrant=reentrant)
        x.square().mean().backward()

    Twins().train(work)


@on(TWO)
def test_a_transformer_encoder_layer_in_train_and_eval(job):
    twins = Twins(lambda: nn.TransformerEncoderLayer(WIDTH, 2, 64, batch_first=True))
    twins.train(lambda model, *_: (model(torch.randn(2, 5, WIDTH)) * batch(5)).mean().backward())
    x = torch.randn(2, 5, WIDTH)
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            assert_close(twins.model.eval()(x), twins.plain.eval()(x), rtol=1e-4, atol=1e-4)


def channels_last():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.PReLU()).to(
        memory_format=torch.channels_last
    )


class OddParameters(nn.Module):
    def __init__(self):
        super().__init__()
        self.scalar = nn.Parameter(torch.randn(()))
        self.transposed = nn.Parameter(torch.randn(3, WIDTH).t())
        self.with_gaps = nn.Parameter(torch.randn(6)[::2])
        self.empty = nn.Parameter(torch.empty(0))
        self.order = nn.Parameter(torch.randperm(3), requires_grad=False)

    def forward(self, x):
        return (self.scalar * x @ self.transposed + self.with_gaps)[:, self.order] * torch.arange(3)


MODULES = {
    "lstm": (lambda: nn.LSTM(WIDTH, 8, 2, bidirectional=True), batch),
    "gru": (lambda: nn.GRU(WIDTH, 8), batch),
    "channels-last": (channels_last, lambda: torch.randn(2, 3, 6, 6)),
    "weight-norm": (lambda: parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)), batch),
    "old-weight-norm": (lambda: nn.utils.weight_norm(nn.Linear(WIDTH, WIDTH)), batch),
    "pruned": (lambda: prune.l1_unstructured(nn.Linear(WIDTH, WIDTH), "weight", 0.5), batch),
    "odd-parameters": (OddParameters, batch),
    "embedding-bag": (lambda: nn.EmbeddingBag(500, 8, padding_idx=0), lambda: torch.randint(9, (4, 3))),
}


@on(TWO)
@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
@pytest.mark.parametrize("name", MODULES)
def test_a_module(job, name):
    def work(model, rank, step):
        output = model(draw())
        (output[0] if isinstance(output, tuple) else output).sin().mean().backward()

    build, draw = MODULES[name]
    Twins(build).train(work)


@on(ALONE)
def test_threads_may_take_turns_at_backward_but_not_overlap(job):
    def in_another_thread(model, *_):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(torch.enable_grad()(regress), model).result()

    twins = Twins().train(lambda model, *_: [regress(model), in_another_thread(model), regress(model)])
    hidden = twins.model[:4](batch())
    hidden.register_hook(lambda _: in_another_thread(twins.model))
    with pytest.raises(shardkeep.Error, match="two threads run backward"):
        twins.model[4:](hidden).sum().backward()
    twins.optimizer.zero_grad()


@on(TWO)
def test_copies_of_a_sharded_model_are_plain(job):
    twins = Twins().train(steps=1)
    for plain in (copy.deepcopy(twins.model), pickle.loads(pickle.dumps(twins.model))):
        assert {type(p) for p in plain.parameters()} == {nn.Parameter}
        assert_close(plain.state_dict(), twins.model.state_dict())
        regress(plain)
    twins.train(steps=1)


@on(TWO)
def test_a_copy_of_a_model_with_no_optimizer_is_frozen_only_where_the_user_froze_it(job):
    model = mlp(2)
    model[0].requires_grad_(False)
    copied = copy.deepcopy(shardkeep.shard(model))
    assert [p.requires_grad for p in copied.parameters()] == [False, False, True, True]


STATE_DICT_WRITES = {
    "copy": lambda twins: twins.model.state_dict()["1.0.weight"].copy_(batch(WIDTH)),
    "data": lambda twins: twins.model.state_dict()["1.0.weight"].data[3].neg_(),
    "kept": lambda twins: setattr(twins, "kept", twins.model.state_dict()["1.0.weight"].mul_(2)),
    "moment": lambda twins: twins.optimizer.state_dict()["state"][2]["exp_avg"].zero_(),
}


@on(TWO)
@pytest.mark.parametrize("write", STATE_DICT_WRITES)
def test_a_write_to_a_state_dict_stops_the_next_step(job, write):
    twins = Twins().train(steps=1)
    STATE_DICT_WRITES[write](twins)
    twins.backward()
    with pytest.raises(shardkeep.Error, match=r"1\.0\.weight in a state_dict\(\) changed only a copy"):
        twins.optimizer.step()
    twins.step()
    twins.check()


@on(TWO)
def test_a_write_through_data_to_a_copy_that_is_kept_stops_a_later_step_or_a_save(job, folder):
    twins = Twins(lambda: mlp(1))
    kept = twins.model.state_dict()
    twins.train(steps=2)
    kept["0.0.weight"].data.mul_(2)
    with pytest.raises(shardkeep.Error, match=r"0\.0\.weight in a state_dict"):
        twins.train(steps=2)
    twins.optimizer.zero_grad()
    if shardkeep.rank() == 0:
        kept["0.0.bias"].numpy()[0] += 1
        with pytest.raises(shardkeep.Error, match=r"0\.0\.bias in a state_dict"):
            shardkeep.save(twins.model, folder)


@on(TWO)
@pytest.mark.filterwarnings("error")
def test_a_state_dict_that_is_edited_and_loaded_does_not_warn_and_is_not_kept(job):
    twins = Twins().train(steps=1)
    for model, optimizer in ((twins.model, twins.optimizer), (twins.plain, twins.plain_optimizer)):
        model.load_state_dict({name: value.mul_(0.5).double() for name, value in model.state_dict().items()})
        state = optimizer.state_dict()
        state["state"][0]["exp_avg"].zero_()
        optimizer.load_state_dict(state)
    twins.train(steps=1)
    memory = weakref.ref(twins.model.state_dict()["0.0.weight"].untyped_storage())
    assert memory() is None


def conjugate_views_of(weight):
    return torch.view_as_complex(weight.view(-1, 2)).conj().imag * 1


@on(TWO)
def test_reading_a_weight_gives_its_value(job):
    twins = Twins()
    ours, theirs = weights(twins.model)[1], weights(twins.plain)[1]
    assert ours.tolist() == theirs.tolist()
    assert (ours.detach().numpy() == theirs.detach().numpy()).all()
    assert ours[2, 3].item() == theirs[2, 3].item()
    assert torch.equal(ours.data.cpu().float().reshape(-1), theirs.flatten())
    assert "0.weight" in repr(ours)
    with torch.inference_mode():
        assert_close(conjugate_views_of(ours), conjugate_views_of(theirs))

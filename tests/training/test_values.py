"""Values that sharding and the job's precision must leave as plain PyTorch has them."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
import transformers
from jobs import BF16, FP16, TWO, on
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from twins import WIDTH, Twins, adamw, batch, join_group, mlp, once, regress

import shardkeep

DTYPES = {TWO: torch.float32, BF16: torch.bfloat16, FP16: torch.float16}


def frozen(value):
    return nn.Parameter(value.clone(), requires_grad=False)


@on(*DTYPES)
@pytest.mark.parametrize("container", DTYPES.values(), ids=str)
def test_packed_weights_keep_every_bit(job, container):
    def assert_has(bits):
        copied = copy.deepcopy(model).packed
        for value in (model.packed.detach(), model.state_dict()["packed"], copied):
            assert torch.equal(value.view(torch.int16), bits)

    bits = torch.arange(-(2**15), 2**15).to(torch.int16)
    model = mlp(1)
    model.packed = frozen((bits * (shardkeep.rank() == 0)).view(container))
    shardkeep.shard(model, adamw(model))
    assert_has(bits)
    model.load_state_dict(model.state_dict() | {"packed": bits.flip(0).view(container)})
    assert_has(bits.flip(0))


@on(BF16)
def test_bits_that_look_like_numbers_are_kept_if_marked_and_else_refused(job):
    model = nn.ParameterDict({name: frozen(torch.full((4,), 1.001)) for name in ("marked", "plain")})
    model["marked"].quant_state = None
    shardkeep.shard(model)
    assert torch.equal(model["marked"].view(torch.uint8), torch.full((4,), 1.001).view(torch.uint8))
    with pytest.raises(shardkeep.Error, match="the bits of plain"):
        model["plain"].view(torch.uint8)


def t5():
    return transformers.T5Model(transformers.T5Config(vocab_size=9, d_model=8, d_kv=4, d_ff=8, num_layers=1))


def ernie():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "moe_intermediate_size": 8, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    experts = {"moe_num_experts": 8, "moe_k": 2, "moe_layer_start_index": 0}
    model = transformers.Ernie4_5_MoeModel(
        transformers.Ernie4_5_MoeConfig(vocab_size=9, **sizes, **heads, **experts)
    )
    model.layers[0].mlp.gate.moe_statics.e_score_correction_bias.data.copy_(7 + 0.004 * torch.arange(8))
    return model


@on(BF16, FP16)
@pytest.mark.parametrize("build", [t5, ernie])
def test_what_from_pretrained_keeps_in_fp32_stays_so(job, build, folder):
    torch.manual_seed(0)
    model = build()
    once(lambda: model.save_pretrained(folder))
    expected = dict(type(model).from_pretrained(folder, dtype=DTYPES[job]).named_parameters())
    shardkeep.shard(nn.ModuleList([model]), adamw(model))
    assert_close({name: p.clone() for name, p in model.named_parameters()}, expected, rtol=0, atol=0)


class Diffusion(nn.Module):
    """Uses its fp32 inputs in each way: alone, with its own weights, with a child's, and with activations."""

    def __init__(self):
        super().__init__()
        self.frequencies = nn.Parameter(2.0 ** -torch.arange(WIDTH), requires_grad=False)
        self.mix, self.norm = nn.Parameter(torch.eye(WIDTH)), nn.LayerNorm(WIDTH)
        self.body, self.recurrent = mlp(1), nn.GRU(WIDTH, WIDTH)
        self.attention = nn.MultiheadAttention(WIDTH, 2)

    def forward(self, time, graph):
        self.features = (time[:, None] * self.frequencies).sin() + (time[:, None] @ time[None]).cos()[:, :1]
        hidden = graph["edges"] @ self.body(self.features @ self.mix)
        total = torch.zeros_like(self.features).index_add_(0, torch.tensor([2, 0, 0]), hidden)
        total = self.norm(total + F.linear(self.features, self.body[0][0].weight))
        total = self.recurrent(total)[0] + self.attention(total, hidden, hidden)[0]
        return F.mse_loss(total, self.features) / 64


CALLS = {
    "directly": lambda model: model,
    "recomputed": lambda model: lambda *args: checkpoint(model, *args, use_reentrant=False),
    "compiled": lambda model: torch.compile(model, backend="eager"),
}


@on(BF16)
@pytest.mark.parametrize("call", CALLS)
def test_an_fp32_input_is_rounded_only_where_it_meets_the_narrow_type(job, call):
    twins = Twins(Diffusion, lambda model: torch.optim.SGD(model.parameters(), 1.0))
    inputs, start = (
        (torch.tensor([997.0, 998.0, 999.0]), {"edges": torch.ones(3, 3).tril()}),
        twins.model.state_dict(),
    )
    twins.plain(*inputs).backward()
    CALLS[call](twins.model)(*inputs).backward()
    assert torch.equal(twins.model.features, twins.plain.features)
    twins.step()
    ours, theirs = (
        torch.cat([(value - start[name]).flatten() for name, value in model.state_dict().items()])
        for model in (twins.model, twins.plain)
    )
    assert (ours - theirs).norm() < 0.03 * theirs.norm()


@on(BF16)
def test_casting_ends_with_the_forward_pass_even_if_that_raises(job):
    model = shardkeep.shard(mlp(2))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model(torch.ones(3))
    with pytest.raises(RuntimeError, match="same dtype"):
        batch() @ batch(WIDTH).bfloat16()


def users_hook(module, args):
    pass


@on(TWO, BF16)
def test_copies_and_pickles_have_the_users_hooks_and_none_of_ours(job):
    def hooks(model):
        return [{k: len(v) for k, v in vars(m).items() if "hooks" in k} for m in model.modules()]

    model = nn.Sequential(mlp(1), nn.GRU(WIDTH, 4), nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)))
    removed = model[0].register_forward_pre_hook(users_hook)
    model[0][0][0].register_forward_pre_hook(users_hook)
    expected = copy.deepcopy(model)
    expected[0]._forward_pre_hooks.clear()
    shardkeep.shard(model, adamw(model))
    removed.remove()
    assert hooks(copy.deepcopy(model)) == hooks(expected)
    pickled = pickle.dumps(model[:2])
    assert b"shardkeep" not in pickled
    assert hooks(pickle.loads(pickled)) == hooks(expected[:2])


@on(TWO)
@pytest.mark.parametrize("owner", ["optimizer", "model"])
def test_gradients_that_are_zeroed_after_a_step_still_decay_their_weights(job, owner):
    twins = Twins()
    # The last layer is never used, and so never has a gradient to zero.
    for depth in (6, 2, 2, 4):
        twins.backward(lambda model, rank, step, depth=depth: regress(model[: depth + rank]))
        for model, optimizer in ((twins.plain, twins.plain_optimizer), (twins.model, twins.optimizer)):
            optimizer.step()
            (model if owner == "model" else optimizer).zero_grad(set_to_none=False)
    twins.check().train(lambda model, *_: regress(model[:1]), steps=2)


@on(TWO)
def test_an_optimizer_that_is_empty_because_shard_froze_the_model_is_refused(job):
    model = shardkeep.shard(mlp(1))
    optimizer = torch.optim.AdamW([{"params": [p for p in model.parameters() if p.requires_grad]}])
    with pytest.raises(shardkeep.Error, match=r"has no parameters.*was given no optimizer"):
        optimizer.step()


@on(TWO)
def test_ddp_is_refused_around_a_sharded_model_and_inside_one(job):
    join_group()
    twins = Twins()
    with pytest.raises(shardkeep.Error, match="DistributedDataParallel cannot wrap"):
        DistributedDataParallel(twins.model)
    twins.train(steps=1)
    wrapped = DistributedDataParallel(mlp(1))
    with pytest.raises(shardkeep.Error, match="takes the place of DistributedDataParallel"):
        shardkeep.shard(nn.Sequential(wrapped))
    with pytest.raises(shardkeep.Error, match="DistributedDataParallel"):
        shardkeep.shard(wrapped.module)


@on(TWO)
def test_a_part_under_ddp_and_a_ranks_own_tensor_train_beside_a_sharded_model(job):
    join_group()
    twins, head = Twins(), DistributedDataParallel(nn.Linear(WIDTH, 1, bias=False))
    start, own = head.module.weight.detach().clone(), torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.SGD([*head.parameters(), own], lr=1)
    (head(torch.ones(WIDTH)) + own).mul(1 + 2 * shardkeep.rank()).backward()
    optimizer.step()
    twins.train(steps=1)
    assert_close(head.module.weight.detach(), start - 2)
    assert own.item() == -1 - 2 * shardkeep.rank()


@on(FP16)
def test_each_thread_has_its_own_loss_scaling(job):
    def in_another_thread(work):
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(torch.enable_grad()(work)).exception()

    def meanwhile(_):
        errors.append(in_another_thread(lambda: other.model(batch()).sum().backward()))
        errors.append(in_another_thread(lambda: shardkeep.backward(other.model(batch()).float().mean() / 64)))

    twins, other, errors = Twins(lambda: mlp(2)), Twins(lambda: mlp(1)), []
    hidden = checkpoint(twins.model[0], batch().requires_grad_(), use_reentrant=True)
    hidden.register_hook(meanwhile)
    shardkeep.backward(twins.model[1](hidden).float().mean() / 64)
    assert "call shardkeep.backward" in str(errors[0])
    assert errors[1] is None
    for each in (twins, other):
        each.optimizer.zero_grad()


@on(TWO)
def test_an_operator_with_a_kernel_for_the_device_keeps_it(job):
    with torch.library._scoped_library("values", "DEF") as library:
        for name, key in (("here", "CPU"), ("elsewhere", "CUDA")):
            library.define(f"{name}(Tensor x) -> Tensor")
            library.impl(name, lambda x: x + 1, "CompositeImplicitAutograd")
            library.impl(name, lambda x: x + 2, key)
        twins = Twins(lambda: mlp(1))
        for operator in (torch.ops.values.here, torch.ops.values.elsewhere):
            with torch.inference_mode():
                assert torch.equal(operator(twins.model[0][0].weight), operator(twins.plain[0][0].weight))

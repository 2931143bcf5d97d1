"""What shardkeep needs of PyTorch's private names. A failure here names what a new one has changed."""

import ast
import functools
import inspect
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.utils import prune
from torch.utils.data import DataLoader

from shardkeep import _torch

HOME = Path(_torch.__file__)
MEND = f"PyTorch {torch.__version__} has changed this; mend {HOME.name}"
PRIVATE = re.compile(r"_[^_]\w*")
PATCHED_ARGUMENTS = {"average": ["self", "model"], "new_parameter": ["cls", "data", "requires_grad"]}


@functools.cache
def torchs_names():
    """The attributes of one object of each kind that `_torch` looks into."""
    layer = prune.identity(nn.Linear(1, 1), "weight")
    optimizer = torch.optim.SGD(layer.parameters())
    scheduler = torch.optim.lr_scheduler.ChainedScheduler([torch.optim.lr_scheduler.ConstantLR(optimizer)])
    optimizer.step()
    objects = [torch, torch._C, torch.autograd, torch.autograd.Variable, torch.ops.aten.add.Tensor]
    objects += [layer, *_torch.forward_pre_hooks(layer), layer.bias, nn.GRU(1, 1), optimizer, scheduler]
    objects += [DataLoader([0]), iter(DataLoader([0])), dist.distributed_c10d, dist.ProcessGroup]
    objects += [
        torch._C._distributed_c10d,
        DTensor,
        torch._C._autograd,
        torch.amp,
        torch.overrides,
        torch._dynamo,
    ]
    objects += [torch.autograd.Function._backward_cls, torch._dynamo.utils]
    return {name for each in objects for name in dir(each)}


def private_attributes(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and PRIVATE.fullmatch(node.attr):
            yield node.attr, ast.unparse(node)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            name = getattr(node.args[1], "value", None)
            if isinstance(name, str) and PRIVATE.fullmatch(name):
                yield name, ast.unparse(node)


def test_every_private_name_is_still_there():
    used = private_attributes(ast.parse(HOME.read_text()))
    absent = {text for name, text in used if name not in torchs_names() and not hasattr(torch.ops.aten, name)}
    # Builds with no CUDA lack the first, and the second is Python's.
    absent -= {"torch._C._cuda_getCurrentRawStream", "sys._getframe"}
    if torch.__version__ < (2, 8):
        later = ("_top_saved_tensors_default_hooks", "_set_storage_data_ptr_access_error_msg")
        absent = {text for text in absent if not any(name in text for name in later)}
    assert not absent, MEND


@pytest.mark.parametrize("name", _torch.PATCHED)
def test_a_patch_finds_its_function_and_is_undone(name):
    owner, attribute = _torch.PATCHED[name]
    if name == "new_group" and torch.__version__ < (2, 16):
        pytest.skip("only a profile patches it")
    assert attribute in vars(owner), MEND
    original = vars(owner)[attribute]
    if name in PATCHED_ARGUMENTS:
        assert list(inspect.signature(getattr(owner, attribute)).parameters) == PATCHED_ARGUMENTS[name], MEND
    with _torch.patch(name, lambda _: "patched"):
        assert getattr(owner, attribute) == "patched"
    assert vars(owner)[attribute] is original


def test_a_tensor_with_no_memory_gets_every_operator_and_can_pass_for_a_parameter():
    class Spy(_torch.Wrapper, _torch.CountsAsParameter):
        @classmethod
        def __torch_dispatch__(cls, op, *_, **__):
            raise LookupError(op)

    layout = torch.empty(10).as_strided((2, 3), (1, 2), 4)
    spy = Spy.without_memory(_torch.geometry(layout, torch.float16, torch.device("cpu")))
    assert (spy.dtype, spy.device.type) == (torch.float16, "cpu"), MEND
    assert (spy.stride(), spy.storage_offset(), isinstance(spy, nn.Parameter)) == ((1, 2), 4, True), MEND
    with pytest.raises(LookupError, match=r"aten\.sin"):
        spy.sin()
    with pytest.raises(RuntimeError):
        spy.data_ptr()


def test_memory_and_operators_are_described_as_before():
    tensor, aten = torch.zeros(2), _torch.aten
    same = torch.empty(0).set_(_torch.storage_at(tensor.data_ptr(), tensor.device, tensor.nbytes))
    assert same.fill_(3).tolist() == tensor.tolist(), MEND
    assert (_torch.is_alias_of(tensor[1:], tensor), _torch.is_alias_of(same, tensor)) == (True, False), MEND
    assert (_torch.version(tensor), _torch.version(tensor.add_(1))) == (0, 1), MEND
    assert _torch.is_composite(aten.reshape.default, torch.device("cpu")), MEND
    assert not _torch.is_composite(aten.mm.default, torch.device("cpu")), MEND
    assert _torch.schema(aten.add_.Tensor).arguments[0].alias_info.is_write, MEND


def test_autograd_says_where_it_is():
    weight, seen = torch.ones(1, requires_grad=True), []

    def look(*_):
        seen.append((_torch.backward_id(), _torch.current_node().name(), _torch.accumulates_everywhere()))
        _torch.after_backward(lambda: seen.append("over"))

    for run in (torch.Tensor.backward, lambda loss: torch.autograd.grad(loss, weight)):
        loss = weight.sin()
        loss.grad_fn.register_prehook(look)
        run(loss)
    task = seen[0][0]
    assert seen == [(task, "SinBackward0", True), "over", (task + 1, "SinBackward0", False), "over"], MEND
    assert not _torch.is_in_backward(), MEND
    assert _torch.get_gradient(weight) is weight.grad, MEND


def test_hooks_can_be_moved_to_another_tensor():
    old, new, seen = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True), []
    old.register_hook(lambda _: seen.append("before"))
    old.register_post_accumulate_grad_hook(lambda _: seen.append("after"))
    _torch.set_gradient_hooks(new, _torch.gradient_hooks(old))
    new.sum().backward()
    assert seen == ["before", "after"], MEND


def test_modules_and_schedulers_keep_their_parts_where_they_did():
    module = nn.GRU(1, 1)
    module.register_buffer("cache", torch.ones(1), persistent=False)
    assert list(_torch.own_parameters(module)) == list(module.state_dict()), MEND
    assert (list(_torch.own_buffers(module)), _torch.is_persistent(module, "cache")) == (["cache"], False), (
        MEND
    )
    restore = _torch.drop_flat_weights(module)
    torch.utils.swap_tensors(module.weight_ih_l0, nn.Parameter(torch.ones(3, 1)))
    restore()
    assert module(torch.ones(1, 1))[0].shape == (1, 1), MEND


def test_no_other_module_uses_a_private_name_of_pytorch_or_patches_it():
    trees = {path: ast.parse(path.read_text()) for path in HOME.parent.rglob("*.py") if path != HOME}
    nodes = [node for tree in trees.values() for node in ast.walk(tree)]
    ours = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    ours |= {
        node.attr for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"
    }
    strays = [
        f"{path.name}: {text}"
        for path, tree in trees.items()
        for name, text in private_attributes(tree)
        if name in torchs_names() - ours and not text.startswith(("os.", "sys."))
    ]
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            is_stray = re.match(r"(from|import) torch\b.*[ .]_[^_]", ast.unparse(node))
        else:
            is_patch = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            is_patch |= isinstance(node, ast.Call) and ast.unparse(node.func) == "setattr"
            is_stray = is_patch and re.match(r"(setattr\()?(torch|nn|dist|c10d)\b", ast.unparse(node))
        strays += [ast.unparse(node)] if is_stray else []
    assert not strays, f"move these into {HOME.name}"

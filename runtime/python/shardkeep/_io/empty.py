"""Builds a model without its weights."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from .. import _torch

CONSTANT = "_shardkeep_constant"
"""An attribute of an empty parameter that its constructor has only filled with this number."""

_FILLS = {"zeros": 0, "zeros_like": 0, "ones": 1, "ones_like": 1}
_NEW_LIKE = {f"{kind}_like" for kind in ("empty", "zeros", "ones", "full", "rand", "randn", "randint")}
_NEW_LIKE |= {f"new_{kind}" for kind in ("empty", "zeros", "ones", "full", "tensor")}
_LEADS_TO_WRITE = (torch.Tensor.is_meta.__get__, torch.Tensor.data.__set__, torch.Tensor.__setitem__)  # type: ignore[attr-defined]


@contextlib.contextmanager
def empty_weights() -> Iterator[None]:
    """Modules that are built inside have parameters with no memory, for `shard` to fill.

    Buffers are real, because many are computed and are in no checkpoint. So is a parameter from outside.
    """
    made: set[int] = set()
    mode = _AsIfReal()

    # Nothing about a parameter says when it was made. One from before cannot have any of these ids.
    def record(construct: Any, kind: type, data: Any = None, *args: Any, **kwargs: Any) -> Any:
        constant = getattr(data, CONSTANT, None)
        parameter = construct(kind, data, *args, **kwargs)
        made.add(id(parameter))
        vars(parameter).update({} if constant is None else {CONSTANT: constant})
        return parameter

    def empty(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        if type(parameter) is nn.Parameter and id(parameter) in made:
            attributes = dict(vars(parameter))
            if not parameter.is_meta:
                mode.devices[id(parameter)] = parameter.device
                hollow = nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)
                # In place, so that a parameter that is given to two modules stays one.
                torch.utils.swap_tensors(parameter, hollow)
            vars(parameter).update(attributes)

    with (
        _torch.patch("new_parameter", lambda new: staticmethod(functools.partial(record, new))),
        register_module_parameter_registration_hook(empty),
        mode,
    ):
        yield


class _AsIfReal(TorchFunctionMode):
    """What a constructor makes on the device of an empty parameter is made where that would have been."""

    def __init__(self) -> None:
        self.devices: dict[int, torch.device] = {}

    def _device_of(self, value: Any) -> torch.device | None:
        return self.devices.get(id(value)) if type(value) is nn.Parameter and value.is_meta else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        device = self._device_of(args[0]) if args else None
        if device and func == torch.Tensor.device.__get__:
            return device
        if device and name in _NEW_LIKE:
            kwargs = {**kwargs, "device": kwargs.get("device") or device}
        elif name in ("to", "type_as") and args[0].is_meta:
            return args[0].to(func(torch.empty(0, dtype=args[0].dtype), *args[1:], **kwargs).dtype)
        elif name in ("to", "type_as") and args[1:] and (other := self._device_of(args[1])):
            return args[0].to(other, args[1].dtype)
        result = func(*args, **kwargs)
        if name in _FILLS:
            vars(result)[CONSTANT] = _FILLS[name]
        elif name not in _NEW_LIKE and (isinstance(result, torch.Tensor) or func in _LEADS_TO_WRITE):
            for tensor in _torch.tree_leaves((args, kwargs)):
                vars(tensor).pop(CONSTANT, None) if isinstance(tensor, torch.Tensor) else None
        return result

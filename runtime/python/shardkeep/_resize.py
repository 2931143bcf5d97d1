"""Lets transformers resize sharded embeddings."""

import functools
from typing import Any

import torch

from ._io import pretrained
from ._optim import optimizer as _optimizer
from ._params import parameter
from ._params.gradients import ShardedParameter
from ._register import attach, register
from ._session import session


@functools.cache
def allow_resizing() -> None:
    """A sharded tensor keeps its shape. So transformers resizes plain tables, which are then sharded anew."""
    resize = pretrained.base_class().resize_token_embeddings

    @functools.wraps(resize)
    def resize_token_embeddings(self: Any, *args: Any, **kwargs: Any) -> Any:
        old = _tables(self)
        sharded = {p for p in old if isinstance(p, ShardedParameter)}
        if not sharded or not any(
            (*args[:2], *(kwargs.get(n) for n in ("new_num_tokens", "pad_to_multiple_of")))
        ):
            return resize(self, *args, **kwargs)
        holders = _optimizer.release(sharded)
        owners = [module for module in session.modules if not sharded.isdisjoint(module.parameters())]
        for table in sharded:
            parameter.restore(table)
        try:
            return resize(self, *args, **kwargs)
        finally:
            # A head that is not tied is a new parameter, which the optimizer would not train.
            new = dict(zip(old, _tables(self), strict=False))
            for group in (group for one in holders for group in one.param_groups):
                group["params"][:] = [new.get(p, p) for p in group["params"]]
            owner, wanted = owners[0] if owners else self, set(new.values())
            tensors = {name: p for name, p in owner.named_parameters() if p in wanted}
            register(
                owner,
                {n: p for n, p in tensors.items() if not isinstance(p, ShardedParameter)},
                {},
                {},
                holders,
            )
            attach(owner, holders)

    pretrained.base_class().resize_token_embeddings = resize_token_embeddings


def _tables(model: Any) -> list[torch.Tensor]:
    ends = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
    return [p for end in ends for p in end.parameters()]

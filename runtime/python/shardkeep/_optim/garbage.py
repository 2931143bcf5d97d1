"""Forgets the models that Python has collected."""

from .._params import gradients
from .._resume import state
from .._runtime import leases, lifetime
from .._session import session


def release() -> None:
    """The sidecars free each of them once every rank has called this."""
    leases.end()
    numbers = set()
    for registration in lifetime.report_garbage():
        gradients.forget(registration)
        numbers |= registration.models
    if numbers:
        # A module that is alive was described again as it got other parameters.
        drop_recipes(numbers - {model.number for model in session.models if model.module() is not None})


def drop_recipes(models: set[int]) -> None:
    """`shardkeep export` cannot write these models, since checkpoints lack their weights."""
    for number in models:
        state.set_recipe(number, None)

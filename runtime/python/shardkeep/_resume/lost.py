"""Stops a job that cannot go on exactly."""

import operator
from typing import Any, NoReturn

from .._session import session

_OPERATORS = [name.strip("_") for name in vars(operator) if name.strip("_") in operator.__all__]
_OTHER_USES = "getattr setattr call iter next len bool int float format enter array reduce_ex"
_REFLECTED = "radd rsub rmul rtruediv rmatmul"


def stop(why: str) -> NoReturn:
    """Fails the job after a checkpoint, and with no restart, since each would end the same way."""
    session.client.fail(
        "CannotResume", f"the job cannot go on exactly from step {session.client.clock()[0]}: {why}"
    )


class Lost:
    """Stands for a value that a restart could not put back. The job goes on unless the script uses it."""

    why: str

    def __init__(self, why: str) -> None:
        vars(self)["why"] = why

    def __repr__(self) -> str:
        return f"<lost in a restart: {self.why}>"

    def _stop(self, *_: Any, **__: Any) -> NoReturn:
        stop(self.why)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        operands = [*args, *(kwargs or {}).values()]
        operands += [item for operand in operands if type(operand) in (list, tuple) for item in operand]
        stop(next(operand.why for operand in operands if type(operand) is cls))


for _name in (*_OPERATORS, "and", "or", *_OTHER_USES.split(), *_REFLECTED.split()):
    setattr(Lost, f"__{_name}__", Lost._stop)

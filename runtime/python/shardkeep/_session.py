"""The one owner of all that shardkeep remembers in a trainer. Other modules keep only caches."""

import atexit
import functools
import itertools
import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from ._launcher import Launcher
from ._native import SOCKET_VARIABLE, Client, Error, Identity

# The `shardkeep` command imports this module, and must not wait for PyTorch.
if TYPE_CHECKING:
    from torch import nn
    from torch.optim import Optimizer

T = TypeVar("T")

# How torchrun, MPI and Slurm say how many processes they have started. The first that is set counts.
_PROCESS_COUNTS = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")


@dataclass(eq=False)
class Model:
    """A module that was given to `shard`. Nothing here keeps it alive."""

    number: int
    module: "weakref.ref[nn.Module]"
    owners: "weakref.WeakValueDictionary[str, nn.Module]" = field(default_factory=weakref.WeakValueDictionary)
    """Its modules that have buffers, by the prefix of their names. They may outlive it."""
    constants: dict[str, tuple[int, int]] = field(default_factory=dict)


class Session:
    """What several sub-packages share is an attribute. The rest is `session[Kind]`."""

    def __init__(self) -> None:
        self._models: list[Model] = []
        self.recipes: list[dict[str, Any] | None] = []
        """By a model's number, what `shardkeep export` needs to know of it."""
        self.optimizers: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        """Those that are alive, each with its number. No number is given twice."""
        self.optimizer_numbers = itertools.count()
        self.shard_calls = 0
        self.registrations = 0
        """The calls that the sidecars have numbered, which include one that failed halfway."""
        self.tensor_ids = itertools.count()
        self.metric_names: set[str] = set()
        self.window_lock = threading.Lock()
        self.profile_lock = threading.Lock()
        self.on_use: Callable[[list[Any]], None] | None = None
        """During a profile, is given the `Stored` of each operator's weights once they are there."""
        self._launcher = Launcher()
        self.has_read_weights = False
        """Whether the script has seen sharded values since the loop's state was last noted."""
        self.has_written = False
        """Whether it has written to the job's state since the last step outside all passes."""
        self.before_read: Callable[[], None] | None = None
        """Is called before a whole copy of sharded values is handed out."""
        self.put_aside: Callable[[Any], Any] | None = None
        """While a `state_dict()` is made only to be written, is given each copy and says what to hand out."""
        self._parts: dict[type, Any] = {}

    def __getitem__(self, kind: type[T]) -> T:
        """The state of one subject, made at first use. Its class stays beside the code that changes it."""
        try:
            part: T = self._parts[kind]
        except KeyError:
            part = self._parts.setdefault(kind, kind())
        return part

    def forget(self, kind: type) -> None:
        self._parts.pop(kind, None)

    @property
    def models(self) -> list[Model]:
        """Those of which anything is alive."""
        self._models = [model for model in self._models if model.module() is not None or model.owners]
        return self._models

    @property
    def modules(self) -> list["nn.Module"]:
        """Those that were given to `shard`, and are alive."""
        return [module for model in self.models if (module := model.module()) is not None]

    def model_of(self, module: "nn.Module") -> Model:
        """The record of `module`, which is made at the first call."""
        model = next((model for model in self.models if model.module() is module), None)
        if model is None:
            self._models.append(model := Model(len(self.recipes), weakref.ref(module)))
            self.recipes.append(None)
        return model

    @property
    def has_sidecar(self) -> bool:
        """Without one, nothing outlives this process."""
        return _sidecar()[0] is not None

    @functools.cached_property
    def identity(self) -> Identity:
        identity = Identity(*_sidecar())
        told = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
        # Only torchrun sets this variable.
        is_nested = self.has_sidecar and "TORCHELASTIC_ERROR_FILE" in os.environ
        if is_nested and told != (str(identity.rank), str(identity.world_size)):
            raise Error(
                f"this is rank {identity.rank} of {identity.world_size}, but a torchrun or accelerate launch "
                f"inside the command has made it rank {told[0]} of {told[1]}; start the script there with "
                "plain python, or make that tool the job's command itself"
            )
        return identity

    @functools.cached_property
    def client(self) -> Client:
        connected = Client(*_sidecar())
        os.register_at_fork(after_in_child=connected.note_fork)
        atexit.register(connected.leave)
        if self.has_sidecar:
            self._launcher.register_trainer()
        return connected

    @functools.cached_property
    def is_replaying(self) -> bool:
        """Whether a restarted script has yet to reach the step that the job goes on from."""
        return self.has_sidecar and bool(self.client.recall())


def _sidecar() -> tuple[str | None, int]:
    """The socket and the local rank. With no socket, this process runs a private runtime."""
    if socket := os.environ.get(SOCKET_VARIABLE):
        return socket, int(os.environ["LOCAL_RANK"])
    name = next((name for name in _PROCESS_COUNTS if os.environ.get(name)), None)
    if name and os.environ[name] != "1":
        raise Error(
            f"{name} is {os.environ[name]} but there is no sidecar, so each process would train alone; start "
            "the script with `shardkeep run` or in a TrainingJob, not with torchrun, srun or mpirun. If one "
            "process is meant to train alone, set WORLD_SIZE=1"
        )
    return None, 0


session = Session()

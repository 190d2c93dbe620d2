"""Which workers are admitted, and what each is told."""

import hashlib
import secrets
from dataclasses import dataclass
from itertools import count

from paramserver.core.modes import Mode, Pushes
from paramserver.protocol import limits
from paramserver.protocol.manifest import model_difference
from paramserver.protocol.messages import Goodbye, Hello, Payload, TensorSpec, Welcome
from paramserver.protocol.release import PYTHON
from paramserver.protocol.text import printable
from paramserver.protocol.transport import shared_memory


def name_of(hello: Hello) -> str:
    return printable(hello.name, limits.NAME_LENGTH)


@dataclass
class Admission:
    manifest: list[TensorSpec] | None
    """None under `parallel`, whose workers have no model of their own."""
    mode: Mode
    seed: int
    timeout: float
    clip_norm: float | None = None
    shared_weights: Payload | None = None

    def __post_init__(self) -> None:
        self._owners: dict[int, bytes] = {}
        self._new_ids = count()
        self.run = secrets.token_bytes(16)

    def welcome(self, hello: Hello, connected: int) -> Welcome | Goodbye | str:
        """The welcome, or the reason to refuse."""
        # A process that holds an earlier run's code must not count as one of this run's workers, even for a moment.
        if hello.python and hello.run not in (b"", self.run):
            return Goodbye()
        if connected >= limits.WORKERS:
            return f"the run already has {limits.WORKERS} workers, which is the limit."
        if reason := self._mismatch(hello):
            return reason
        shares_memory = _shares_memory(hello)
        if self.shared_weights and not shares_memory:
            return (
                "hogwild updates weights in shared memory, so its workers must run on the server's machine, as the "
                "same user and in the same container. Start the server with --mode async to use other machines."
            )
        worker = self._id_for(hello)
        seed = int.from_bytes(hashlib.sha256(f"{self.seed} {worker}".encode()).digest()[:4]) >> 1
        return Welcome(
            worker, seed, self.mode.name, self.timeout, shares_memory, self.clip_norm, self.shared_weights, self.run
        )

    def _mismatch(self, hello: Hello) -> str | None:
        if self.manifest is None:
            if hello.python is None:
                return (
                    "this server's script uses parallel(), so its workers need no script. Start this one with the "
                    "command that the server printed: paramserver worker --server HOST --trust KEY"
                )
            if hello.python != PYTHON:
                return (
                    f"it has Python {printable(hello.python, 16)} and the server has Python {PYTHON}, and code does "
                    f"not travel between them. Install paramserver there under Python {PYTHON}."
                )
            return None
        if hello.python:
            return (
                "this server's script uses join(), so each worker runs a copy of that script. Start this one with the "
                "command that the server printed: paramserver worker --server HOST --token TOKEN SCRIPT"
            )
        if difference := model_difference(self.manifest, hello.manifest, "on the worker", "on the server"):
            return f"{printable(difference)}. Copy the same script to both machines, and give it the same arguments."
        if self.mode.pushes is not Pushes.GRADIENTS and not hello.has_optimizer:
            return (
                f"in {self.mode.name} mode a worker takes steps of its own. Pass its optimizer: "
                "Worker(model, optimizer)."
            )
        return None

    def _id_for(self, hello: Hello) -> int:
        """A worker that returns keeps its id, across a restart of the server too, unless another has taken it."""
        if hello.worker is not None and self._owners.setdefault(hello.worker, hello.process) == hello.process:
            return hello.worker
        worker = next(worker for worker in self._new_ids if worker not in self._owners)
        self._owners[worker] = hello.process
        return worker


def _shares_memory(hello: Hello) -> bool:
    if not hello.segment or not hello.network or hello.network != shared_memory.network():
        return False
    try:
        shared_memory.Segment.attach(hello.segment)
    except shared_memory.SegmentGone:
        return False
    return True

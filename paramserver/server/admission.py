"""Workers as the server's I/O thread knows them, and the terms on which one is admitted."""

import hashlib
from collections import deque
from dataclasses import dataclass, field
from itertools import count

from paramserver.protocol import limits
from paramserver.protocol.manifest import model_difference
from paramserver.protocol.messages import Hello, Payload, TensorSpec, Welcome
from paramserver.protocol.text import printable
from paramserver.protocol.transport import shared_memory
from paramserver.protocol.transport.transfers import Channel


@dataclass(eq=False)
class Peer:
    """One connection of one worker."""

    route: bytes
    id: int
    name: str
    process: bytes
    machine: str
    channel: Channel
    heard: float
    spoke: float
    silent: bool = False
    unreachable: bool = False
    gone: bool = False
    lease: int | None = None
    """The one it may answer."""
    bytes_up: int = 0
    bytes_down: int = 0
    rates: deque[float] = field(default_factory=lambda: deque(maxlen=4))
    """Bytes a second in its latest downloads."""
    rate: float | None = None

    def __str__(self) -> str:
        return f'Worker {self.id} ("{self.name}")'

    def measured(self, rate: float) -> None:
        self.rates.append(rate)
        # Sharing the server's link with another download only ever makes a link look slower than it is.
        self.rate = max(self.rates)


def name_of(hello: Hello) -> str:
    return printable(hello.name, limits.NAME_LENGTH)


@dataclass
class Admission:
    manifest: list[TensorSpec]
    mode: str
    seed: int
    timeout: float
    clip_norm: float | None
    needs_optimizer: bool
    shared_weights: Payload | None = None

    def __post_init__(self) -> None:
        self._owners: dict[int, bytes] = {}
        self._new_ids = count()

    def welcome(self, hello: Hello, connected: int) -> Welcome | str:
        """The welcome, or the reason to refuse."""
        if connected >= limits.WORKERS:
            return f"the run already has {limits.WORKERS} workers, which is the limit."
        if difference := model_difference(self.manifest, hello.manifest, "on the worker", "on the server"):
            return f"{printable(difference)}. Copy the same script to both machines, and give it the same arguments."
        if self.needs_optimizer and not hello.has_optimizer:
            return f"in {self.mode} mode a worker takes steps of its own. Pass its optimizer: Worker(model, optimizer)."
        shares_memory = _shares_memory(hello)
        if self.shared_weights and not shares_memory:
            return (
                "hogwild updates weights in shared memory, so its workers must run on the server's machine, as the "
                "same user and in the same container. Start the server with --mode async to use other machines."
            )
        worker = self._id_for(hello)
        seed = int.from_bytes(hashlib.sha256(f"{self.seed} {worker}".encode()).digest()[:4]) >> 1
        return Welcome(worker, seed, self.mode, self.timeout, shares_memory, self.clip_norm, self.shared_weights)

    def _id_for(self, hello: Hello) -> int:
        """A worker that returns keeps its id, across a restart of the server too, unless another has taken it."""
        if hello.worker is not None and self._owners.setdefault(hello.worker, hello.process) == hello.process:
            return hello.worker
        worker = next(worker for worker in self._new_ids if worker not in self._owners)
        self._owners[worker] = hello.process
        return worker


def _shares_memory(hello: Hello) -> bool:
    if not hello.probe or not hello.network or hello.network != shared_memory.network():
        return False
    try:
        shared_memory.Segment.attach(hello.probe)
    except shared_memory.SegmentGone:
        return False
    return True

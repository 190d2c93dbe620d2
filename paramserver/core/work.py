"""The words of the core: the work of a loop, tasks, and the leases on them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto

from paramserver.core.cutting import TurnLoss

WorkerId = int

SERVER: WorkerId = -1
"""Where the server computes too, it is one of the machines."""


class Kind(StrEnum):
    BATCHES = "batches"
    """A DataLoader. Offsets are samples, in the epoch's order."""
    ITEMS = "items"
    """A sequence. Offsets are its items, and each goes whole to one worker."""
    STEPS = "steps"
    """No dataset."""
    OWN = "own"
    """Each worker reads its own data, until all have run out."""


@dataclass(frozen=True)
class Work:
    """One call of `batches` or `steps`.

    It is counted in the steps that one process would take, and schedules advance once for each.
    """

    kind: Kind
    size: int = 0
    """How many offsets there are to deal out."""
    batch_ends: Sequence[int] = ()
    """For BATCHES, the offset after each global batch."""
    limit: int | None = None
    """The most steps to do."""

    @property
    def portable(self) -> bool:
        """Whether any worker can compute any task."""
        return self.kind in (Kind.BATCHES, Kind.ITEMS)


@dataclass(frozen=True)
class LedgerState:
    """What of a loop is in the weights."""

    steps: int
    remaining: tuple[range, ...]


@dataclass(frozen=True)
class Failure:
    worker: WorkerId
    reason: str
    crash: bool = False
    misuse: bool = False


class TaskState(Enum):
    OPEN = auto()
    ANSWERED = auto()
    """A push for it is to go into the next update. It opens again if the rest of that push never arrives."""
    APPLIED = auto()
    WITHDRAWN = auto()


@dataclass(eq=False)
class Task:
    """A fixed piece of work. However many workers hold a lease on it, one answer counts."""

    turns: tuple[range, ...]
    """The offsets for each of the worker's steps. Without a dataset they number the steps."""
    steps: tuple[int, ...] = ()
    """The step whose learning rate each turn uses."""
    leases: list["Lease"] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    state: TaskState = TaskState.OPEN
    round: Sequence["Task"] = field(default=(), repr=False)
    """In `sync`, the shares of its batch, if there are several."""
    followed: Sequence[TurnLoss] = ()
    """What its answer said of its loss."""
    allowance: float | None = None
    """The seconds that it may take, if it is a trial or the server is waiting for it."""

    @property
    def closed(self) -> bool:
        return self.state is not TaskState.OPEN

    @property
    def size(self) -> int:
        return sum(map(len, self.turns))


@dataclass(eq=False)
class Lease:
    id: int
    worker: WorkerId
    task: Task
    suspect: bool = False
    """Another worker has failed on the task, or is late with it."""
    version: int | None = None
    """The version of the weights sent with it; None while it waits for its turn on the link."""
    granted_at: float = 0.0
    since: float = 0.0
    """When its download, its computing or its upload began, whichever is under way."""
    due: float | None = None
    """When it becomes late."""
    stuck_at: float | None = None
    slowed: bool = False
    """It became late while its bytes were moving, and stays so."""
    delivered_at: float | None = None
    started: bool = False
    uploading: bool = False
    cancelled: bool = False

    def overdue(self, now: float) -> bool:
        return self.due is not None and now > self.due

    @property
    def moving(self) -> bool:
        return self.delivered_at is None or self.uploading

    @property
    def answerable(self) -> bool:
        """Whether the task could be to blame if this worker died.

        A quick crash can swallow the worker's word that it started, so the first worker needs none. Later ones do:
        when several machines die together, each may be leased the others' tasks before its own death is known.
        """
        computing = self.version is not None and not self.uploading
        return computing and not self.task.closed and (self.started or not self.suspect)


@dataclass(frozen=True)
class Rules:
    """The settings that decisions depend on."""

    min_workers: int = 1
    max_staleness: int | None = None
    local_steps: int = 1
    even: bool = False
    """The run should repeat exactly."""
    timeout: float = 15.0

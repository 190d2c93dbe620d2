"""What the core is told, and what it answers."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from paramserver.core.cutting import Cutting, TurnLoss
from paramserver.core.ledger import Ledger
from paramserver.core.work import Failure, Lease, Task, WorkerId


@dataclass(frozen=True)
class Opened:
    """The server's script entered `batches` or `steps`."""

    ledger: Ledger
    cutting: Cutting = field(default_factory=Cutting)


@dataclass(frozen=True)
class Offered:
    """The server's script has tasks for certain workers."""

    tasks: Sequence[Task]


@dataclass(frozen=True)
class Awaited:
    """The server has done its own share beside these tasks, in `own` seconds, and waits for them."""

    tasks: Sequence[Task]
    own: float
    waited: float = 0.0
    """Seconds that it has spent on their exchanges besides."""
    exchanging: bool = False
    """It has got only as far as an exchange."""


@dataclass(frozen=True)
class Resumed:
    """That exchange is over, so these tasks may be waiting for the server."""

    tasks: Sequence[Task]


@dataclass(frozen=True)
class Withdrawn:
    """Whatever comes for these tasks must not count."""

    tasks: Sequence[Task]


@dataclass(frozen=True)
class Tick:
    """Time has passed."""


@dataclass(frozen=True)
class Joined:
    worker: WorkerId
    remote: bool = True
    """Whether its weights cross the server's link, and so wait their turn."""


@dataclass(frozen=True)
class AtLoop:
    """The worker's script reached the open loop, and wants to know `lookahead` tasks in advance."""

    worker: WorkerId
    lookahead: int = 1


@dataclass(frozen=True)
class Lost:
    worker: WorkerId
    failure: Failure | None = None
    """Set where the task it was computing may be to blame."""


@dataclass(frozen=True)
class Silent:
    """Nothing has come from the worker for a moment. It may yet return."""

    worker: WorkerId


@dataclass(frozen=True)
class Heard:
    worker: WorkerId


@dataclass(frozen=True)
class LinkFree:
    """It is this worker's turn on the link."""

    worker: WorkerId


@dataclass(frozen=True)
class Delivered:
    """The lease's weights have reached the worker."""

    worker: WorkerId
    lease: int


@dataclass(frozen=True)
class Began:
    worker: WorkerId
    lease: int


@dataclass(frozen=True)
class Exchanged:
    """The worker's share has come to an exchange."""

    worker: WorkerId


@dataclass(frozen=True)
class Uploading:
    worker: WorkerId
    lease: int


@dataclass(frozen=True)
class Pushed:
    """A valid push has arrived, and is staged."""

    worker: WorkerId
    lease: int
    weight: float
    busy: float = 0.0
    """Seconds that the worker spent on it."""
    transfer: float = 0.0
    """Seconds that its bytes need on the worker's own link, both ways."""
    turns: int | None = None
    """How many it took, if the worker's own data ran out before the last."""
    complete: bool = True
    """False if some of its gradients are still on their way through other workers."""
    followed: Sequence[TurnLoss] = ()


@dataclass(frozen=True)
class Completed:
    """The rest of a push has arrived."""

    worker: WorkerId
    lease: int


@dataclass(frozen=True)
class Rejected:
    """A push has arrived that must not be applied."""

    worker: WorkerId
    lease: int
    reason: str


@dataclass(frozen=True)
class HandedBack:
    worker: WorkerId
    lease: int
    exhausted: bool = False
    """The worker has run out of its own data."""
    busy: float = 0.0
    samples: int = 0
    """How much of a cancelled lease it had computed in `busy` seconds."""
    transfer: float = 0.0
    """As in Pushed, had it pushed."""


Event = (
    Opened
    | Offered
    | Awaited
    | Resumed
    | Withdrawn
    | Tick
    | Joined
    | AtLoop
    | Lost
    | Silent
    | Heard
    | LinkFree
    | Delivered
    | Began
    | Exchanged
    | Uploading
    | Pushed
    | Completed
    | Rejected
    | HandedBack
)


@dataclass(frozen=True)
class Grant:
    """Send the lease with the current weights. Report Delivered when they have arrived."""

    lease: Lease
    upcoming: tuple[Task, ...]


@dataclass(frozen=True)
class AwaitLink:
    """Report LinkFree when this worker's weights could start."""

    worker: WorkerId


@dataclass(frozen=True)
class Cancel:
    """Tell the worker that its answer is no longer needed."""

    lease: Lease


@dataclass(frozen=True)
class TakeOver:
    """The server has to compute this task itself."""

    task: Task


@dataclass(frozen=True)
class Commit:
    """Add this lease's staged push to the next update."""

    lease: Lease
    staleness: int


@dataclass(frozen=True)
class Discard:
    """Drop this lease's staged push."""

    lease: int


@dataclass(frozen=True)
class Update:
    """Apply every push committed since the last update, and advance schedules by `steps`."""

    steps: int
    look_ahead: bool
    """Other workers are computing on older weights, so the next pushes will arrive stale."""


@dataclass(frozen=True)
class Redo:
    """Drop every push committed since the last update. That batch is computed again, whole."""

    whole_because: str | None
    """Set if the loop's later batches will be whole too."""


@dataclass(frozen=True)
class Finish:
    """The loop is done."""


@dataclass(frozen=True)
class Halt:
    """Stop the run: the work itself is at fault."""

    task: Task | None
    failures: tuple[Failure, ...]


@dataclass(frozen=True)
class Dismiss:
    worker: WorkerId
    reason: str


@dataclass(frozen=True)
class LeftOut:
    """The worker would only delay the step. It will be tried again."""

    worker: WorkerId
    seconds: float
    without: float
    """What a call or a round takes with it, and without."""
    samples: int
    """Its share in that. With 0 it was not tried, since its bytes alone take `seconds`."""
    computing: float
    link: float
    """Seconds for that share."""
    rate: float | None = None
    together: bool = False
    """No one worker is to blame, and the times are those with all of them and with none."""


@dataclass(frozen=True)
class Stuck:
    """The run goes on without a worker that is alive, until it answers or comes to the loop."""

    worker: WorkerId
    seconds: float
    dropped: bool = False
    """Nobody else could compute its turn, so the update goes without."""


@dataclass(frozen=True)
class Disputed:
    """The task is held back, to see whether the workers that were lost on it come back."""

    task: Task


@dataclass(frozen=True)
class Stalled:
    """There has been no update for unusually long."""

    seconds: float


Notice = LeftOut | Stuck | Disputed | Stalled
"""For the user. Nothing needs doing."""

Instruction = (
    Grant | AwaitLink | Cancel | TakeOver | Commit | Discard | Update | Redo | Finish | Halt | Dismiss | Notice
)

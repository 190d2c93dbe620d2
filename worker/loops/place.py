"""A `join` worker's decisions, with no I/O: events in, instructions out.

Its rules:
- It holds at most one lease, and answers each exactly once: with a push, or by handing it back.
- It loads every lease's weights, even of one that it hands back, since the server counts them as delivered.
- It computes only a lease of the loop that its script is in, on the present connection, that is still wanted.
"""

from dataclasses import dataclass
from enum import Enum, auto

from paramserver.protocol import messages
from paramserver.protocol.errors import ServerStopped
from paramserver.protocol.text import printable


class RunOver(Exception):
    """The server has finished."""


class Event(Enum):
    """Besides these, the server's messages are events, and so is an exception that ends the worker's part."""

    WEIGHTS_ARRIVED = auto()
    TURN_WANTED = auto()
    """The script is at the top of its loop."""
    LOOP_WANTED = auto()
    """The script waits for a loop to open."""
    COMPUTED = auto()
    """The lease has no turn left."""


class Instruction(Enum):
    ENTER_LOOP = auto()
    EXIT_LOOP = auto()
    LOAD = auto()
    BEGIN = auto()
    GIVE_TURN = auto()
    PUSH = auto()
    HAND_BACK = auto()
    WAIT = auto()
    STOP = auto()
    """Raise `over`."""


class Phase(Enum):
    IDLE = auto()
    DOWNLOADING = auto()
    OFFERED = auto()
    CONFIRMING = auto()
    """It waits for the server to echo Started."""
    COMPUTING = auto()


@dataclass
class WorkerState:
    version: int = 0
    opened: messages.LoopOpened | None = None
    """The loop that the server is serving now."""
    closed: messages.Position | None = None
    """The loop that it last finished."""
    entered: messages.LoopOpened | None = None
    """The loop that the script is in."""
    phase: Phase = Phase.IDLE
    lease: messages.Compute | None = None
    """The latest."""
    cancelled: bool = False
    over: BaseException | None = None

    def handle(self, event: Event | messages.Message | BaseException) -> list[Instruction]:
        match event:
            case Event.TURN_WANTED:
                return self._turn_wanted()
            case Event.LOOP_WANTED:
                return self._between_leases(in_loop=False)
            case Event.COMPUTED:
                self.phase = Phase.IDLE
                return [Instruction.HAND_BACK if self.cancelled or self.over else Instruction.PUSH]
            case Event.WEIGHTS_ARRIVED if self.phase is Phase.DOWNLOADING:
                self.phase = Phase.OFFERED
            case messages.Message():
                self._hear(event)
            case BaseException():
                self.over = self.over or event
        return []

    def _hear(self, message: messages.Message) -> None:
        match message:
            case messages.Welcome():
                self.opened, self.closed, self.cancelled = None, None, True
                if self.phase in (Phase.DOWNLOADING, Phase.OFFERED):
                    self.phase = Phase.IDLE
            case messages.LoopOpened(version=version):
                self.opened, self.version = message, version
            case messages.LoopClosed(position, version):
                self.opened, self.closed, self.version = None, position, version
            case messages.Compute():
                self.lease, self.phase, self.cancelled = message, Phase.DOWNLOADING, False
            case messages.Cancel(lease) if self.lease and self.lease.lease == lease:
                self.cancelled = True
            case messages.Started() if self.phase is Phase.CONFIRMING:
                self.phase = Phase.COMPUTING
            case messages.Goodbye(error):
                self.handle(ServerStopped(f"The server stopped: {printable(error)}") if error else RunOver())

    def _turn_wanted(self) -> list[Instruction]:
        if self.phase in (Phase.CONFIRMING, Phase.COMPUTING):
            if self.cancelled or self.over:
                self.phase = Phase.IDLE
                return [Instruction.HAND_BACK]
            return [Instruction.GIVE_TURN if self.phase is Phase.COMPUTING else Instruction.WAIT]
        if self.opened and not self.entered:
            self.entered = self.opened
            return [Instruction.ENTER_LOOP]
        if self.opened is not self.entered or not self.opened:
            self.entered = None
            return [Instruction.EXIT_LOOP]
        return self._between_leases(in_loop=True)

    def _between_leases(self, *, in_loop: bool) -> list[Instruction]:
        if self.over:
            return [Instruction.STOP]
        if self.phase is not Phase.OFFERED or not self.lease:
            return [Instruction.WAIT]
        if self.cancelled or not (in_loop and self.opened and self.lease.position == self.opened.position):
            self.phase = Phase.IDLE
            return [Instruction.LOAD, Instruction.HAND_BACK]
        self.phase, self.version = Phase.CONFIRMING if self.lease.suspect else Phase.COMPUTING, self.lease.version
        return [Instruction.LOAD, Instruction.BEGIN]

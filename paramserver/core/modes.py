"""Each mode is one row. All else asks the row, and never tests a mode's name."""

from enum import Enum, auto
from typing import NamedTuple

from paramserver.core.policies.asynchronous import AsyncPolicy
from paramserver.core.policies.hogwild import HogwildPolicy
from paramserver.core.policies.local import LocalPolicy
from paramserver.core.policies.policy import Policy
from paramserver.core.policies.sync import SyncPolicy


class Pushes(Enum):
    """What a worker sends, which decides its routine and the server's update rule."""

    GRADIENTS = auto()
    MOVES = auto()
    """How far its own steps took the weights."""
    NOTHING = auto()
    """It steps the weights in shared memory."""


class Mode(NamedTuple):
    name: str
    policy: type[Policy]
    pushes: Pushes
    option: str | None = None
    """The setting that only this mode has."""

    @property
    def adds_up(self) -> bool:
        """Whether a round's gradients together are those of one batch."""
        return self.pushes is Pushes.GRADIENTS and self.policy.rounds

    @property
    def stale(self) -> bool:
        """Whether a gradient may be applied to newer weights than it was computed on."""
        return self.pushes is Pushes.GRADIENTS and not self.policy.rounds


MODES = {
    mode.name: mode
    for mode in (
        Mode("sync", SyncPolicy, Pushes.GRADIENTS),
        Mode("async", AsyncPolicy, Pushes.GRADIENTS, "max_staleness"),
        Mode("local", LocalPolicy, Pushes.MOVES, "local_steps"),
        Mode("hogwild", HogwildPolicy, Pushes.NOTHING),
    )
}

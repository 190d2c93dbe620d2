"""Each mode is one row: who works and when to step, how the server steps, and what a worker does."""

from typing import NamedTuple

from paramserver.core.policies.base import Policy
from paramserver.core.policies.hogwild import Deals
from paramserver.core.policies.local import LocalRounds
from paramserver.core.policies.rounds import Rounds
from paramserver.core.policies.stream import Stream
from paramserver.server.updates import LookAheadStep, NoStep, OuterStep, Step
from paramserver.worker.routines import LocalSteps, Routine, SharedSteps


class Mode(NamedTuple):
    policy: type[Policy]
    step: type[Step]
    routine: type[Routine]


MODES = {
    "sync": Mode(Rounds, Step, Routine),
    "async": Mode(Stream, LookAheadStep, Routine),
    "local": Mode(LocalRounds, OuterStep, LocalSteps),
    "hogwild": Mode(Deals, NoStep, SharedSteps),
}

"""Each mode is one row: who works and when to step, how the server steps, and what a worker does."""

from typing import NamedTuple

from paramserver.core.policies.asynchronous import AsyncPolicy
from paramserver.core.policies.base import Policy
from paramserver.core.policies.hogwild import HogwildPolicy
from paramserver.core.policies.local import LocalPolicy
from paramserver.core.policies.sync import SyncPolicy
from paramserver.server.updates import LookAheadRule, OuterRule, SharedMemoryRule, UpdateRule
from paramserver.worker.routines import LocalSteps, Routine, SharedSteps


class Mode(NamedTuple):
    policy: type[Policy]
    step: type[UpdateRule]
    routine: type[Routine]


MODES = {
    "sync": Mode(SyncPolicy, UpdateRule, Routine),
    "async": Mode(AsyncPolicy, LookAheadRule, Routine),
    "local": Mode(LocalPolicy, OuterRule, LocalSteps),
    "hogwild": Mode(HogwildPolicy, SharedMemoryRule, SharedSteps),
}

"""Sends a target's weights before a call needs them: when its optimizer has stepped, or beside a call that stays."""

import time
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from paramserver.core.work import Task, WorkerId
from paramserver.shares.program import Program

PAUSE = 100
"""Steps. A script that edits its weights after each step would have them sent twice."""


class _Sent(NamedTuple):
    period: int
    at: float
    seconds: float
    task: Task
    keys: Collection[int]


class Ahead:
    """What was sent to whom. The next call looks at every tensor again, so none of this can make a result wrong."""

    def __init__(self, period_of: Callable[[int], int]) -> None:
        """`period_of` counts how often a target's gradients have been used."""
        self._period_of = period_of
        self._used: dict[int, tuple[Program, set[WorkerId]]] = {}
        """By target, the workers that were given its calls since the latest step."""
        self._sent: dict[tuple[int, WorkerId], _Sent] = {}
        self._pauses: dict[int, int] = {}
        self.waited: dict[int, float] = {}
        """By target, the script's seconds for sending them, until a call has been charged."""

    def uses(self, program: Program, workers: Iterable[WorkerId]) -> None:
        if workers := {*workers, *self._used.get(program.target, (None, ()))[1]}:
            self._used[program.target] = program, workers

    def after_step(self, stepped: Sequence[Tensor]) -> list[tuple[Program, set[WorkerId]]]:
        """Who should get the weights of the targets that have these parameters. Any thread may ask."""
        found, wanted = [], set(map(id, stepped))
        for target, (program, _) in list(self._used.items()):
            if not wanted.isdisjoint(map(id, program.differentiable.values())) and (
                used := self._used.pop(target, None)
            ):
                self._pauses[target] = self._pauses.get(target, 0) - 1
                found += [used] * (self._pauses[target] < 0)
        return found

    def sent(self, target: int, worker: WorkerId, seconds: float, task: Task, keys: Collection[int]) -> None:
        period = self._period_of(target)
        if (earlier := self._sent.get((target, worker))) and earlier.period == period and not earlier.task.size:
            if not set(keys).isdisjoint(earlier.keys):
                self._pauses[target] = PAUSE
            seconds += self.seconds(target, worker)
        self._sent[target, worker] = _Sent(period, time.perf_counter(), seconds, task, keys)

    def seconds(self, target: int, worker: WorkerId) -> float:
        """Until what is on its way will have arrived."""
        sent = self._sent.get((target, worker))
        return max(0.0, sent.at + sent.seconds - time.perf_counter()) if sent and not sent.task.closed else 0.0

    def pending(self, target: int, worker: WorkerId) -> float:
        """The part of this period's weights that has yet to reach the worker."""
        if not (sent := self._sent.get((target, worker))) or sent.period != self._period_of(target):
            return 1.0
        return self.seconds(target, worker) / sent.seconds if sent.seconds else 0.0

    def forget(self, target: int | None = None, worker: WorkerId | None = None) -> None:
        if target is not None:
            for table in (self._used, self._pauses, self.waited):
                table.pop(target, None)
        self._sent = {key: sent for key, sent in self._sent.items() if key[0] != target and key[1] != worker}

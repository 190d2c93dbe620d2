"""Accounts for every offset of one loop.

Each is in exactly one place: the pool, an outstanding task, or the weights.
"""

from bisect import bisect_right
from collections.abc import Iterable, Sequence

from paramserver.core.work import Kind, LedgerState, Task, TaskState, Work


def merged(spans: Iterable[range]) -> list[range]:
    result: list[range] = []
    for span in sorted(spans, key=lambda span: span.start):
        if result and result[-1].stop == span.start:
            result[-1] = range(result[-1].start, span.stop)
        elif span:
            result.append(span)
    return result


class Ledger:
    def __init__(self, work: Work, state: LedgerState | None = None) -> None:
        state = state or LedgerState(0, (range(work.size),))
        self.work = work
        self.steps = state.steps
        self.pool = merged(state.remaining)
        self.outstanding: dict[Task, None] = {}
        self.applied = work.size - self.pooled

    @property
    def pooled(self) -> int:
        return sum(map(len, self.pool))

    @property
    def steps_left(self) -> float:
        return float("inf") if self.work.limit is None else self.work.limit - self.steps

    @property
    def finished(self) -> bool:
        if self.outstanding:
            return False
        return self.steps_left <= 0 or (self.work.portable and not self.pool)

    def batch_at(self, offset: int) -> int:
        """The batch that holds `offset`, which is also how many batches that many offsets are worth."""
        return bisect_right(self.work.batch_ends, offset)

    def next_batch(self) -> tuple[int, int]:
        """The size of the batch at the head of the pool, and how much of it `take` could give."""
        head, ends = self.pool[0], self.work.batch_ends
        batch = self.batch_at(head.start)
        return ends[batch] - (ends[batch - 1] if batch else 0), min(ends[batch], head.stop) - head.start

    def take(self, count: int) -> range:
        """Cut offsets from the head of the pool. They must go into a task at once."""
        head = self.pool[0]
        self.pool[:1] = [head[count:]] if count < len(head) else []
        return head[:count]

    def issue(self, turns: Sequence[range], steps: Sequence[int]) -> Task:
        task = Task(tuple(turns), tuple(steps))
        self.outstanding[task] = None
        return task

    def withdraw(self, tasks: Iterable[Task]) -> None:
        """Undo `issue`."""
        spans: list[range] = []
        for task in tasks:
            task.state = TaskState.WITHDRAWN
            del self.outstanding[task]
            spans += task.turns
        if self.work.portable and spans:
            self.pool = merged(self.pool + spans)

    def apply(self, tasks: Sequence[Task]) -> int:
        """Record that these tasks are in the weights, and return the steps that this completes."""
        for task in tasks:
            task.state = TaskState.APPLIED
            del self.outstanding[task]
        if self.work.portable:
            self.applied += sum(task.size for task in tasks)
        if self.work.kind is Kind.BATCHES:
            steps = self.batch_at(self.applied) - self.steps
        else:
            steps = max(len(task.turns) for task in tasks)
        self.steps += steps
        return steps

    def state(self) -> LedgerState:
        issued = [turn for task in self.outstanding for turn in task.turns] if self.work.portable else []
        return LedgerState(self.steps, tuple(merged(self.pool + issued)))

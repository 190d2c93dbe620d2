"""`async`: a worker gets its next task as soon as it answers, and the server steps on a batch's worth."""

from collections import defaultdict, deque

from paramserver.core.ledger import Ledger
from paramserver.core.planner import Demand, Planner
from paramserver.core.policies.policy import SMALLEST_SHARE, Policy
from paramserver.core.roster import Member, Roster
from paramserver.core.scheduler import Assignments
from paramserver.core.work import Kind, Rules, Task, WorkerId

_GRAINS = 64


class AsyncPolicy(Policy):
    plans_ahead = True

    def __init__(self, ledger: Ledger, roster: Roster, rules: Rules, planner: Planner) -> None:
        super().__init__(ledger, roster, rules, planner)
        self._reserved: defaultdict[WorkerId, deque[Task]] = defaultdict(deque)
        self._answered_size = 0
        self._fractions: dict[WorkerId, float] = {}

    def assign(self, version: int, now: float) -> Assignments:
        yield from self.reassign(now)
        # Past this point a full update is only waiting for a slow worker, and more tasks would swell it.
        if self._update_full():
            return
        while self.roster.idle:
            member = next(iter(self.roster.idle.values()))
            queue = self._reserved[member.id]
            wanted = 1 + (member.lookahead if self.plans_ahead and self.ledger.work.portable else 0)
            while len(queue) < wanted and (task := self.cut(member)):
                queue.append(task)
            if not queue:
                queue = max(self._reserved.values(), key=len)
            if not queue:
                return
            yield member, queue.popleft()

    def update_due(self, version: int, now: float) -> bool:
        return self._update_full() and not self._would_outdate_a_push(version, now)

    def _update_full(self) -> bool:
        ledger = self.ledger
        if ledger.work.kind is not Kind.BATCHES or not self.answered:
            return bool(self.answered)
        return ledger.batch_at(ledger.applied + self._answered_size) > ledger.steps

    def _would_outdate_a_push(self, version: int, now: float) -> bool:
        """Whether one more update would make a healthy worker's push too stale. Waiting keeps it from starving."""
        return self.rules.max_staleness is not None and any(
            (lease := member.lease)
            and lease.version is not None
            and not lease.task.closed
            and version - lease.version == self.rules.max_staleness
            and not member.late(now)
            for member in self.roster
        )

    def admits(self, staleness: int) -> bool:
        return self.rules.max_staleness is None or staleness <= self.rules.max_staleness

    def accept(self, task: Task) -> None:
        super().accept(task)
        self._answered_size += task.size

    def reopen(self, task: Task) -> None:
        super().reopen(task)
        self._answered_size -= task.size

    def apply(self) -> int:
        self._answered_size = 0
        self._fractions = {}
        return super().apply()

    def duplicates(self, member: Member) -> bool:
        # While there is other work, nobody is waiting for a worker that is merely slow.
        return self.ledger.work.portable and bool(
            member.silent or member.stuck or self.roster.idle or not self.ledger.pool
        )

    def upcoming(self, member: Member) -> tuple[Task, ...]:
        return tuple(self._reserved[member.id])

    def release(self, member: Member) -> None:
        self.ledger.withdraw(self._reserved.pop(member.id, ()))

    def cut(self, member: Member) -> Task | None:
        ledger = self.ledger
        if ledger.work.portable and not ledger.pool:
            return None
        if ledger.work.kind is Kind.BATCHES:
            batch, left = ledger.next_batch()
            size = max(SMALLEST_SHARE, round(batch * self._fraction(member, batch)))
            crumb = left - size < max(SMALLEST_SHARE, size / 4)
            return ledger.issue([ledger.take(left if crumb else size)], [ledger.steps])
        if len(ledger.outstanding) >= ledger.steps_left:
            return None
        step = ledger.steps + len(ledger.outstanding)
        return ledger.issue([ledger.take(1) if ledger.work.portable else range(step, step + 1)], [ledger.steps])

    def _fraction(self, member: Member, batch: int) -> float:
        if member.id not in self._fractions:
            workers = [each.id for each in self.roster.available()]
            # Fine enough that every worker has a part, however small the batch.
            demand = Demand(_GRAINS * len(workers), 1, batch / (_GRAINS * len(workers)))
            shares = self.planner.split(demand, workers, even=self.rules.even)
            self._fractions = {worker: grains / demand.samples for worker, grains in shares.items()}
        return self._fractions[member.id]

"""`sync`: each update waits for a whole round, in which every worker has one task."""

from collections import deque
from collections.abc import Collection

from paramserver.core import splitting
from paramserver.core.ledger import Ledger
from paramserver.core.planner import TRIAL_TIME, Demand, Planner, Route
from paramserver.core.policies.policy import SMALLEST_SHARE, Policy
from paramserver.core.roster import Member, Roster
from paramserver.core.scheduler import Assignments
from paramserver.core.work import Kind, Rules, Task, WorkerId

Round = dict[WorkerId, Task]

_JITTER = 0.01


class SyncPolicy(Policy):
    rounds = plans_ahead = True

    def __init__(self, ledger: Ledger, roster: Roster, rules: Rules, planner: Planner) -> None:
        super().__init__(ledger, roster, rules, planner)
        self._unanswered: set[Task] = set()
        self._reserved: Round = {}
        """This round's tasks that wait for their worker to be idle."""
        self._startable: deque[Member] = deque()
        self._planned: deque[Round] = deque()
        self._planned_for: tuple[set[WorkerId], ...] = ()
        self._shares: splitting.Shares = {}
        self._allowance: float | None = None
        self.trials: Collection[WorkerId] = ()

    def assign(self, version: int, now: float) -> Assignments:
        if not self._unanswered and not self.answered and self.roster.idle:
            self._open_round(now)
        while self._startable:
            member = self._startable.popleft()
            if member.id in self.roster.idle and member.id in self._reserved:
                yield member, self._reserved.pop(member.id)
        yield from self.reassign(now)

    def update_due(self, version: int, now: float) -> bool:
        return bool(self.answered) and not self._unanswered

    def upcoming(self, member: Member) -> tuple[Task, ...]:
        return tuple(tasks[member.id] for tasks in self._planned if member.id in tasks)[: member.lookahead]

    def freed(self, member: Member) -> None:
        self._startable.append(member)

    def release(self, member: Member) -> None:
        if task := self._reserved.pop(member.id, None):
            self.abandon(task)

    def accept(self, task: Task) -> None:
        super().accept(task)
        self._unanswered.remove(task)

    def reopen(self, task: Task) -> None:
        super().reopen(task)
        self._unanswered.add(task)

    def abandon(self, task: Task) -> None:
        super().abandon(task)
        if task.closed:
            self._unanswered.remove(task)

    def _open_round(self, now: float) -> None:
        members = self._choose_members(now)
        if (ids := ({member.id for member in members}, set(self.trials))) != self._planned_for:
            self.ledger.withdraw(task for tasks in self._planned for task in tasks.values())
            self._planned.clear()
            self._planned_for = ids
        if not members:
            return
        ahead = max(member.lookahead for member in members) if self.plans_ahead and self.ledger.work.portable else 0
        while len(self._planned) < min(1 + ahead, self.ledger.steps_left) and (
            self.ledger.pool or not self.ledger.work.portable
        ):
            self._planned.append(self.cut_round(members, self.ledger.steps + len(self._planned)))
        if self._planned:
            self._reserved = self._planned.popleft()
            self._unanswered = set(self._reserved.values())
            for worker in self._reserved.keys() & self.trials:
                self._reserved[worker].allowance = self._allowance
            # Quick links first, so that a slow one holds up nobody's weights.
            self._startable = deque(sorted(members, key=lambda member: (member.id in self.trials, self._delay(member))))

    def _delay(self, member: Member) -> float:
        return estimate.delay if (estimate := self.estimate(member)) else 0.0

    def _choose_members(self, now: float) -> list[Member]:
        present = {member.id: member for member in self.roster.available() if not member.late(now)}
        # In other loops each worker adds an item to the update, so leaving one out would change the result.
        if self.ledger.work.kind is not Kind.BATCHES or not present:
            return list(present.values())
        if self.rules.even:
            self._shares = dict.fromkeys(sorted(present), 1)
        else:
            plan = self.planner.plan(Demand(self.round_size(), SMALLEST_SHARE), dict.fromkeys(present, Route()), now)
            self._shares, self.trials = plan.shares, plan.trials
            self._allowance = plan.expected and TRIAL_TIME * plan.expected + _JITTER
        return [present[worker] for worker in self._shares]

    def round_size(self) -> int:
        """In samples."""
        return self.ledger.work.batch_ends[0]

    def cut_round(self, members: list[Member], step: int) -> Round:
        ledger = self.ledger
        if not ledger.work.portable:
            return {member.id: ledger.issue([range(step, step + 1)], [step]) for member in members}
        if ledger.work.kind is Kind.ITEMS:
            return {member.id: ledger.issue([ledger.take(1)], [step]) for member in members if ledger.pool}
        _, total = ledger.next_batch()
        # An epoch's last batch may have too few samples for all.
        members = sorted(members, key=lambda member: -self._shares[member.id])[: max(1, total // SMALLEST_SHARE)]
        members.sort(key=lambda member: member.id)
        sizes = splitting.whole_parts(
            total, [self._shares[member.id] for member in members], min(total, SMALLEST_SHARE)
        )
        return {
            member.id: ledger.issue([ledger.take(size)], [step]) for member, size in zip(members, sizes, strict=True)
        }

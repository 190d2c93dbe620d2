"""`sync`: each update waits for a whole round, in which every worker has one task."""

from collections import deque
from collections.abc import Collection, Sequence

from paramserver.core import splitting
from paramserver.core.deadlines import LATENESS_SLACK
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
        self._planned_for: tuple[object, ...] = ()
        self._shares: splitting.Shares = {}
        self._allowance: float | None = None
        self.trials: Collection[WorkerId] = ()
        self._round: Sequence[Task] = ()
        """The shares of the batch that is under way, if there are several."""
        self._disturbed = False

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
        self._disturbed = True
        if task.closed:
            self._unanswered.remove(task)

    def spoiled(self, *, settled: bool) -> Sequence[Task]:
        if self._round and self._disturbed and self.cutting.exchanges:
            return self._round
        if not self._round or self._unanswered or not settled:
            return ()
        tasks, self._round = self._round, ()
        turns = [turn for task in tasks for turn in task.followed]
        if self.cutting.accepts(turns, can_be_uneven=len(turns) == len(tasks)):
            return ()
        self._round = tasks
        return tasks

    def redo(self) -> None:
        tasks, self._round = self._round, ()
        self.ledger.withdraw(tasks)
        whole = self.ledger.issue([self.ledger.take(sum(task.size for task in tasks))], tasks[0].steps)
        self.answered, self._reserved, self._unanswered, self.unassigned = [], {}, {whole}, {whole: None}
        self._planned_for = ()

    def _open_round(self, now: float) -> None:
        members = self._choose_members(now)
        if (ids := ({member.id for member in members}, set(self.trials), self.cutting.uneven)) != self._planned_for:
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
            self._round, self._disturbed = next(iter(self._reserved.values())).round, False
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
        whole = self.cutting.whole_because is not None
        if self.rules.even:
            self._shares = dict.fromkeys(sorted(present)[: 1 if whole else None], 1)
        else:
            demand = Demand(self.round_size(), self.round_size() if whole else SMALLEST_SHARE)
            plan = self.planner.plan(demand, dict.fromkeys(present, Route()), now)
            self._shares, self.trials = plan.shares, plan.trials
            self._allowance = plan.expected and TRIAL_TIME * plan.expected + _JITTER
            # To give up on an exchange costs the whole batch again.
            if self._allowance and self.cutting.exchanges:
                self._allowance = len(plan.shares) * self._allowance + LATENESS_SLACK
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
        if self.cutting.uneven and len(set(sizes)) == 1 < len(sizes):
            sizes = [sizes[0] + 1, sizes[1] - 1] if len(sizes) == 2 else [*sizes[:-2], 2 * sizes[0]]
        tasks = {each.id: ledger.issue([ledger.take(size)], [step]) for each, size in zip(members, sizes, strict=False)}
        for task in tasks.values() if len(tasks) > 1 else ():
            task.round = list(tasks.values())
        return tasks

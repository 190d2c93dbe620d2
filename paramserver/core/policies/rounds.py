"""`sync`: each update waits for a whole round, in which every worker has one share."""

from collections import deque

from paramserver.core import pace
from paramserver.core.events import LeftOut
from paramserver.core.ledger import Ledger
from paramserver.core.policies.base import Assignments, Policy
from paramserver.core.roster import Member, Roster
from paramserver.core.work import Kind, Rules, Share, WorkerId

Round = dict[WorkerId, Share]

SHORTEST_REST = 5.0
REST_PER_SECOND_LOST = 20
"""Trying a slow worker again may cost one slow step. Resting it this much longer keeps that under 5% of the run."""


class Rounds(Policy):
    plans_ahead = True

    def __init__(self, ledger: Ledger, roster: Roster, rules: Rules) -> None:
        super().__init__(ledger, roster, rules)
        self._unanswered: set[Share] = set()
        self._reserved: Round = {}
        """This round's shares that wait for their worker to be idle."""
        self._startable: deque[Member] = deque()
        self._planned: deque[Round] = deque()
        self._planned_for: set[WorkerId] = set()

    def assign(self, version: int, now: float) -> Assignments:
        if not self._unanswered and not self.answered and self.roster.idle:
            self._open_round(now)
        while self._startable:
            member = self._startable.popleft()
            if member.id in self.roster.idle and member.id in self._reserved:
                yield member, self._reserved.pop(member.id)
        yield from self.adopt_orphans(now)

    def update_due(self, version: int, now: float) -> bool:
        return bool(self.answered) and not self._unanswered

    def upcoming(self, member: Member) -> tuple[Share, ...]:
        return tuple(shares[member.id] for shares in self._planned if member.id in shares)[: member.lookahead]

    def freed(self, member: Member) -> None:
        self._startable.append(member)

    def release(self, member: Member) -> None:
        if share := self._reserved.pop(member.id, None):
            self.abandon(share)

    def accept(self, share: Share) -> None:
        super().accept(share)
        self._unanswered.remove(share)

    def abandon(self, share: Share) -> None:
        super().abandon(share)
        if share.closed:
            self._unanswered.remove(share)

    def _open_round(self, now: float) -> None:
        crew = self._choose_crew(now)
        if (ids := {member.id for member in crew}) != self._planned_for:
            self.ledger.withdraw(share for shares in self._planned for share in shares.values())
            self._planned.clear()
            self._planned_for = ids
        if not crew:
            return
        ahead = max(member.lookahead for member in crew) if self.plans_ahead and self.ledger.work.portable else 0
        while len(self._planned) < min(1 + ahead, self.ledger.beats_left) and (
            self.ledger.pool or not self.ledger.work.portable
        ):
            self._planned.append(self.cut_round(crew, self.ledger.beats + len(self._planned)))
        if self._planned:
            self._reserved = self._planned.popleft()
            self._unanswered = set(self._reserved.values())
            # Quick links first, so that a slow one holds up nobody's weights.
            self._startable = deque(sorted(crew, key=lambda member: member.pace.transfer))

    def _choose_crew(self, now: float) -> list[Member]:
        present = [member for member in self.roster.available() if not member.late(now)]
        if self.ledger.work.kind is not Kind.BATCHES or not self.plans_ahead:
            return present
        for member in present:
            if member.left_out_until is not None and now >= member.left_out_until:
                member.left_out_until, member.on_trial, member.pace = None, True, pace.Pace()
        self._leave_out_slow([member for member in present if member.left_out_until is None], now)
        return [member for member in present if member.left_out_until is None] or present

    def _leave_out_slow(self, members: list[Member], now: float) -> None:
        # A first share includes warming up, so it takes more to judge a worker that was never left out.
        judged = [member for member in members if member.pace.measurements >= (1 if member.on_trial else 3)]
        if len(judged) < 2:
            return
        best = pace.finish_time(self.ledger.work.batch_ends[0], [member.pace for member in judged])
        slow = [member for member in judged if pace.only_delays(member.pace, best)]
        for member in slow if len(slow) < len(judged) else []:
            rest = REST_PER_SECOND_LOST * member.pace.seconds(pace.SMALLEST_SHARE)
            member.left_out_until = now + max(SHORTEST_REST, rest)
            if not member.on_trial:
                self.notices.append(LeftOut(member.id))

    def cut_round(self, crew: list[Member], beat: int) -> Round:
        ledger = self.ledger
        if not ledger.work.portable:
            return {member.id: ledger.issue([range(beat, beat + 1)], [beat]) for member in crew}
        if ledger.work.kind is Kind.ITEMS:
            return {member.id: ledger.issue([ledger.take(1)], [beat]) for member in crew if ledger.pool}
        _, total = ledger.next_batch()
        needed = max(1, total // pace.SMALLEST_SHARE)
        if needed < len(crew):
            crew = sorted(crew, key=lambda member: member.pace.seconds(pace.SMALLEST_SHARE))[:needed]
        parts = pace.proportions(total, [member.pace for member in crew])
        if len(crew) > 1:
            untried = [member.on_trial and not member.pace.measurements for member in crew]
            parts = [pace.JITTER if cautious else part for part, cautious in zip(parts, untried, strict=True)]
        sizes = pace.whole_parts(total, parts, min(total, pace.SMALLEST_SHARE))
        return {member.id: ledger.issue([ledger.take(size)], [beat]) for member, size in zip(crew, sizes, strict=True)}

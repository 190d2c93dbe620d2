"""`local`: rounds in which each worker takes many steps of its own, and faster ones more."""

from itertools import islice

from paramserver.core import speed
from paramserver.core.policies.sync import Round, SyncPolicy
from paramserver.core.roster import Member
from paramserver.core.work import Kind


class LocalPolicy(SyncPolicy):
    # A round is long, so it should be cut from the newest speeds, and a worker loads ahead within it.
    plans_ahead = False

    def round_size(self) -> int:
        return self.rules.local_steps * super().round_size()

    def cut_round(self, members: list[Member], first: int) -> Round:
        ledger = self.ledger
        counts = steps_for(members, int(min(self.rules.local_steps, ledger.steps_left)), self._turn_size(len(members)))
        if not self.rules.by_cost:
            counts = [max(counts)] * len(counts)
        counts = [1 if member.on_trial else count for member, count in zip(members, counts, strict=True)]
        if not ledger.work.portable:
            turns = [range(first + step, first + step + 1) for count in counts for step in range(count)]
        else:
            turns = self._take_turns(sum(counts), len(members))
            if len(turns) != sum(counts):
                members, counts = members[: len(turns)], counts[: len(turns)]
                counts = speed.whole_parts(len(turns), counts, 1)
        if ledger.work.kind is Kind.BATCHES:
            steps = ledger.batch_at(ledger.applied + sum(map(len, turns))) - first
        else:
            steps = max(counts)
        queue = iter(turns)
        return {
            member.id: ledger.issue(
                list(islice(queue, count)), [first + step * steps // count for step in range(count)]
            )
            for member, count in zip(members, counts, strict=True)
        }

    def _turn_size(self, workers: int) -> float:
        return self.ledger.next_batch()[0] / workers if self.ledger.work.kind is Kind.BATCHES else 1

    def _take_turns(self, wanted: int, workers: int) -> list[range]:
        """Up to `wanted` turns, each one item or an even share of one batch."""
        ledger = self.ledger
        turns: list[range] = []
        while ledger.pool and len(turns) < wanted:
            size = 1
            if ledger.work.kind is Kind.BATCHES:
                batch, left = ledger.next_batch()
                usual = max(speed.SMALLEST_SHARE, batch / workers)
                size = left // max(1, min(round(left / usual), left // speed.SMALLEST_SHARE))
            turns.append(ledger.take(size))
        return turns


def steps_for(members: list[Member], most: int, turn_size: float) -> list[int]:
    """How many steps each worker fits into the time that the fastest needs for `most`."""
    deadline = min(
        (member.speed.seconds(most * turn_size) for member in members if member.speed.measurements), default=0
    )
    return [
        max(1, min(most, round((deadline - member.speed.transfer) / (member.speed.per_sample * turn_size))))
        if member.speed.measurements
        else most
        for member in members
    ]

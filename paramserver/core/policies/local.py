"""`local`: rounds in which each worker takes many steps of its own, and faster ones more."""

from itertools import islice

from paramserver.core.cost import ExpectedTime
from paramserver.core.policies.policy import SMALLEST_SHARE
from paramserver.core.policies.sync import Round, SyncPolicy
from paramserver.core.roster import Member
from paramserver.core.splitting import whole_parts
from paramserver.core.work import Kind


class LocalPolicy(SyncPolicy):
    # A round is long, so it should be cut from the newest speeds, and a worker loads ahead within it.
    plans_ahead = False

    def round_size(self) -> int:
        return self.rules.local_steps * super().round_size()

    def cut_round(self, members: list[Member], first: int) -> Round:
        ledger = self.ledger
        estimates = list(map(self.estimate, members))
        counts = steps_for(
            estimates, int(min(self.rules.local_steps, ledger.steps_left)), self._turn_size(len(members))
        )
        if self.rules.even:
            counts = [max(counts)] * len(counts)
        counts = [1 if member.id in self.trials else count for member, count in zip(members, counts, strict=True)]
        if not ledger.work.portable:
            turns = [range(first + step, first + step + 1) for count in counts for step in range(count)]
        else:
            turns = self._take_turns(sum(counts), len(members))
            if len(turns) != sum(counts):
                members, counts = members[: len(turns)], counts[: len(turns)]
                counts = whole_parts(len(turns), counts, 1)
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
                usual = max(SMALLEST_SHARE, batch / workers)
                size = left // max(1, min(round(left / usual), left // SMALLEST_SHARE))
            turns.append(ledger.take(size))
        return turns


def steps_for(estimates: list[ExpectedTime | None], most: int, turn_size: float) -> list[int]:
    """How many steps each worker fits into the time that the fastest needs for `most`."""
    deadline = min((each.seconds(most * turn_size) for each in estimates if each), default=0)
    return [
        max(1, min(most, round((deadline - each.seconds(0)) / (each.pace * turn_size)))) if each else most
        for each in estimates
    ]

"""`local`: rounds in which each worker takes many steps of its own, and faster ones more."""

from itertools import islice

from paramserver.core import pace
from paramserver.core.policies.rounds import Round, Rounds
from paramserver.core.roster import Member
from paramserver.core.work import Kind


class LocalRounds(Rounds):
    # A round is long, so it should be cut from the newest speeds, and a worker loads ahead within it.
    plans_ahead = False

    def cut_round(self, crew: list[Member], beat: int) -> Round:
        ledger = self.ledger
        counts = steps_for(crew, int(min(self.rules.local_steps, ledger.beats_left)), self._turn_size(len(crew)))
        if not ledger.work.portable:
            turns = [range(beat + step, beat + step + 1) for count in counts for step in range(count)]
        else:
            turns = self._take_turns(sum(counts), len(crew))
            if len(turns) != sum(counts):
                crew, counts = crew[: len(turns)], counts[: len(turns)]
                counts = pace.whole_parts(len(turns), counts, 1)
        if ledger.work.kind is Kind.BATCHES:
            beats = ledger.batch_at(ledger.applied + sum(map(len, turns))) - beat
        else:
            beats = max(counts)
        queue = iter(turns)
        return {
            member.id: ledger.issue(list(islice(queue, count)), [beat + step * beats // count for step in range(count)])
            for member, count in zip(crew, counts, strict=True)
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
                usual = max(pace.SMALLEST_SHARE, batch / workers)
                size = left // max(1, min(round(left / usual), left // pace.SMALLEST_SHARE))
            turns.append(ledger.take(size))
        return turns


def steps_for(crew: list[Member], most: int, turn_size: float) -> list[int]:
    """How many steps each worker fits into the time that the fastest needs for `most`."""
    deadline = min((member.pace.seconds(most * turn_size) for member in crew if member.pace.measurements), default=0)
    return [
        max(1, min(most, round((deadline - member.pace.transfer) / (member.pace.per_position * turn_size))))
        if member.pace.measurements
        else most
        for member in crew
    ]

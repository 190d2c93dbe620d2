"""`hogwild`: workers step the shared weights themselves, so the server only deals out whole batches."""

from paramserver.core.policies.stream import Stream
from paramserver.core.roster import Member
from paramserver.core.work import Kind, Share

LEASE_SECONDS = 1.0
"""Long enough that the few milliseconds between leases cost under 1%, short enough that progress keeps up."""

MOST_TURNS = 64


class Deals(Stream):
    plans_ahead = False

    def _update_full(self) -> bool:
        return bool(self.answered)

    def versions_in(self, shares: list[Share]) -> int:
        return sum(len(share.turns) for share in shares)

    def duplicates(self, member: Member) -> bool:
        # Both copies would reach the weights, so lateness alone is not reason enough.
        return self.ledger.work.portable and member.silent

    def cut(self, member: Member) -> Share | None:
        ledger = self.ledger
        batches = ledger.work.kind is Kind.BATCHES
        dealt = sum(len(share.turns) for share in ledger.outstanding)
        left = ledger.beats_left if batches else ledger.beats_left - dealt
        turn_size = ledger.next_batch()[0] if batches and ledger.pool else 1
        if ledger.work.portable:
            left = min(left, ledger.pooled / turn_size)
        if left <= 0:
            return None
        affordable = LEASE_SECONDS / (member.pace.per_position * turn_size) if member.pace.measurements else 1
        # Leases shrink towards the end, so that all workers finish together.
        count = max(1, int(min(affordable, MOST_TURNS, left / (2 * len(self.roster)))))
        first = ledger.beats + dealt
        if not ledger.work.portable:
            turns = [range(beat, beat + 1) for beat in range(first, first + count)]
        else:
            turns = [ledger.take(ledger.next_batch()[1] if batches else 1) for _ in range(count) if ledger.pool]
        beats = [ledger.batch_at(turn.start) if batches else first + step for step, turn in enumerate(turns)]
        return ledger.issue(turns, beats)

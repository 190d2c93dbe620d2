"""`hogwild`: workers step the shared weights themselves, so the server only deals out whole batches."""

from paramserver.core.policies.asynchronous import AsyncPolicy
from paramserver.core.roster import Member
from paramserver.core.work import Kind, Task

LEASE_SECONDS = 1.0
"""Long enough that the few milliseconds between leases cost under 1%, short enough that progress keeps up."""

MOST_TURNS = 64


class HogwildPolicy(AsyncPolicy):
    plans_ahead = False

    def _update_full(self) -> bool:
        return bool(self.answered)

    def versions_in(self, tasks: list[Task]) -> int:
        return sum(len(task.turns) for task in tasks)

    def duplicates(self, member: Member) -> bool:
        # Both copies would reach the weights, so lateness alone is not reason enough.
        return self.ledger.work.portable and (member.silent or member.stuck)

    def cut(self, member: Member) -> Task | None:
        ledger = self.ledger
        batches = ledger.work.kind is Kind.BATCHES
        dealt = sum(len(task.turns) for task in ledger.outstanding)
        left = ledger.steps_left if batches else ledger.steps_left - dealt
        turn_size = ledger.next_batch()[0] if batches and ledger.pool else 1
        if ledger.work.portable:
            left = min(left, ledger.pooled / turn_size)
        if left <= 0:
            return None
        affordable = LEASE_SECONDS / (member.history.per_sample * turn_size) if member.history else 1
        # Leases shrink towards the end, so that all workers finish together.
        count = max(1, int(min(affordable, MOST_TURNS, left / (2 * len(self.roster)))))
        first = ledger.steps + dealt
        if not ledger.work.portable:
            turns = [range(step, step + 1) for step in range(first, first + count)]
        else:
            turns = [ledger.take(ledger.next_batch()[1] if batches else 1) for _ in range(count) if ledger.pool]
        steps = [ledger.batch_at(turn.start) if batches else first + step for step, turn in enumerate(turns)]
        return ledger.issue(turns, steps)

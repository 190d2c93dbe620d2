"""Accounts for every position of one loop.

Each is in exactly one place: the pool, an outstanding share, or the weights.
"""

from bisect import bisect_right
from collections.abc import Iterable, Sequence

from paramserver.core.work import Kind, Progress, Share, Work


def merged(spans: Iterable[range]) -> list[range]:
    result: list[range] = []
    for span in sorted(spans, key=lambda span: span.start):
        if result and result[-1].stop == span.start:
            result[-1] = range(result[-1].start, span.stop)
        elif span:
            result.append(span)
    return result


class Ledger:
    def __init__(self, work: Work, progress: Progress | None = None) -> None:
        progress = progress or Progress(0, (range(work.size),))
        self.work = work
        self.beats = progress.beats
        self.pool = merged(progress.remaining)
        self.outstanding: dict[Share, None] = {}
        self.applied = work.size - self.pooled

    @property
    def pooled(self) -> int:
        return sum(map(len, self.pool))

    @property
    def beats_left(self) -> float:
        return float("inf") if self.work.limit is None else self.work.limit - self.beats

    @property
    def finished(self) -> bool:
        if self.outstanding:
            return False
        return self.beats_left <= 0 or (self.work.portable and not self.pool)

    def batch_at(self, position: int) -> int:
        """The batch that holds `position`, which is also how many batches that many positions are worth."""
        return bisect_right(self.work.batch_ends, position)

    def next_batch(self) -> tuple[int, int]:
        """The size of the batch at the head of the pool, and how much of it `take` could give."""
        head, ends = self.pool[0], self.work.batch_ends
        batch = self.batch_at(head.start)
        return ends[batch] - (ends[batch - 1] if batch else 0), min(ends[batch], head.stop) - head.start

    def take(self, count: int) -> range:
        """Cut positions from the head of the pool. They must go into a share at once."""
        head = self.pool[0]
        self.pool[:1] = [head[count:]] if count < len(head) else []
        return head[:count]

    def issue(self, turns: Sequence[range], beats: Sequence[int]) -> Share:
        share = Share(tuple(turns), tuple(beats))
        self.outstanding[share] = None
        return share

    def withdraw(self, shares: Iterable[Share]) -> None:
        """Undo `issue`."""
        spans: list[range] = []
        for share in shares:
            share.closed = True
            del self.outstanding[share]
            spans += share.turns
        if self.work.portable and spans:
            self.pool = merged(self.pool + spans)

    def apply(self, shares: Sequence[Share]) -> int:
        """Record that these shares are in the weights, and return the beats that this completes."""
        for share in shares:
            del self.outstanding[share]
        if self.work.portable:
            self.applied += sum(share.size for share in shares)
        if self.work.kind is Kind.BATCHES:
            beats = self.batch_at(self.applied) - self.beats
        else:
            beats = max(len(share.turns) for share in shares)
        self.beats += beats
        return beats

    def progress(self) -> Progress:
        issued = [turn for share in self.outstanding for turn in share.turns] if self.work.portable else []
        return Progress(self.beats, tuple(merged(self.pool + issued)))

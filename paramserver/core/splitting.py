"""The sizes of a parallel call's shares, given what each machine's forward and backward cost."""

from collections import deque
from collections.abc import Mapping, Sequence
from itertools import product
from statistics import median
from typing import NamedTuple

from paramserver.core import speed
from paramserver.core.speed import REMEMBERED, Speed
from paramserver.core.work import WorkerId

SERVER = -1

_MOVES = 4


class HalfSpeed(Speed):
    """Of forward or of backward. Computing hides transfers, so a share that ends before them is no quicker."""

    def __init__(self) -> None:
        super().__init__()
        self._floors: deque[float] = deque([0.0], maxlen=REMEMBERED)

    def timed(self, samples: int, busy: float, exposed: float, wire: float) -> None:
        """`exposed` is the time beyond `busy`, and `wire` what the bytes alone take on the machine's link."""
        overlapped = exposed < 0.95 * wire
        floor = min(wire, busy + exposed) if overlapped else 0.0
        if not self.measurements:
            self._floors.clear()
        self._floors.append(floor)
        self.record(samples, busy, busy + exposed - max(busy, floor), exposed)

    def seconds(self, samples: float) -> float:
        return self.transfer + max(median(self._floors), self.per_sample * samples)


class Cost:
    """One machine's timings."""

    def __init__(self) -> None:
        self.forward, self.backward = HalfSpeed(), HalfSpeed()
        self.rests_until: float | None = None

    def seconds(self, samples: int) -> float:
        return self.forward.seconds(samples) + self.backward.seconds(samples)

    def whole(self) -> Speed:
        """While computing takes longer than the transfers."""
        total = Speed()
        total.per_sample = self.forward.per_sample + self.backward.per_sample
        total.transfer = self.forward.transfer + self.backward.transfer
        return total


class Split(NamedTuple):
    own: int
    workers: dict[WorkerId, int]


def even_split(samples: int, least: int, workers: Sequence[WorkerId]) -> Split:
    used = workers[: max(0, samples // least - 1)]
    each, extra = divmod(samples, len(used) + 1)
    return Split(each + (extra > 0), {worker: each + (extra > place) for place, worker in enumerate(used, 1)})


def seconds(split: Split, costs: Mapping[WorkerId, Cost]) -> float:
    """Backward starts only when every forward has ended, so each half takes as long as its slowest machine."""
    shares = [(costs[SERVER], split.own), *((costs[worker], size) for worker, size in split.workers.items())]
    forward = max(cost.forward.seconds(size) for cost, size in shares)
    return forward + max(cost.backward.seconds(size) for cost, size in shares)


def quickest(samples: int, least: int, costs: Mapping[WorkerId, Cost]) -> Split:
    """At least `least` samples for each. Only the server needs no transfer, so its share is searched for."""
    workers = {worker: cost.whole() for worker, cost in costs.items() if worker != SERVER}
    if not workers:
        return Split(samples, {})
    own = _balanced(samples, least, {SERVER: costs[SERVER].whole(), **workers})[SERVER]
    found: dict[int, tuple[float, Split]] = {}

    def time_with(own: int) -> float:
        if not least <= own <= samples - least * len(workers):
            return float("inf")
        if own not in found:
            split = Split(own, _balanced(samples - own, least, workers))
            found[own] = seconds(split, costs), split
        return found[own][0]

    step = max(1, samples // 8)
    while step:
        best = min((own, own - step, own + step), key=time_with)
        own, step = best, step // 2 if best == own else step
    # Rounding makes the times of near shares uneven, so the best few are all worth a closer look.
    polished = (_polished(found[own][1], least, costs) for own in sorted(found, key=time_with)[:3])
    return min(polished, key=lambda split: seconds(split, costs))


def _polished(split: Split, least: int, costs: Mapping[WorkerId, Cost]) -> Split:
    """With few samples each, one of them matters. Move one from the slowest of a half, while that helps."""
    for _ in range(_MOVES):
        sizes, moved = {SERVER: split.own, **split.workers}, []
        givers = {
            max(sizes, key=lambda each: costs[each].forward.seconds(sizes[each])),
            max(sizes, key=lambda each: costs[each].backward.seconds(sizes[each])),
        }
        takers = sorted(sizes, key=lambda each: costs[each].seconds(sizes[each] + 1))[:2]
        for giver, taker in product(givers, takers):
            if giver != taker and sizes[giver] > least:
                after = sizes | {giver: sizes[giver] - 1, taker: sizes[taker] + 1}
                moved.append(Split(after.pop(SERVER), after))
        if (best := min([split, *moved], key=lambda each: seconds(each, costs))) is split:
            break
        split = best
    return split


def _balanced(samples: int, least: int, speeds: Mapping[WorkerId, Speed]) -> dict[WorkerId, int]:
    """Whole shares that end as nearly together as they can."""
    finish = speed.finish_time(samples, list(speeds.values()))
    sizes = {each: max(least, int((finish - cost.transfer) / cost.per_sample)) for each, cost in speeds.items()}
    while (left := samples - sum(sizes.values())) > 0:
        ends = {each: speeds[each].seconds(size + 1) for each, size in sizes.items()}
        # Those whose next sample ends before anyone's second can all have one at once.
        limit = min(speeds[each].seconds(size + 2) for each, size in sizes.items())
        for each in sorted((each for each in ends if ends[each] <= limit), key=ends.__getitem__)[:left]:
            sizes[each] += 1
    for _ in range(sum(sizes.values()) - samples):
        sizes[max(sizes, key=lambda each: (sizes[each] > least, speeds[each].seconds(sizes[each])))] -= 1
    return sizes

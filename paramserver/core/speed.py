"""How fast each worker is, and how to split a batch so that all finish together."""

from collections import deque
from collections.abc import Sequence
from statistics import median

SMALLEST_SHARE = 2
"""BatchNorm cannot train on one sample."""

REMEMBERED = 5
"""The median of five shrugs off a hiccup, and follows a real change within three steps."""

JITTER = 0.002
"""Seconds that are not worth unbalancing shares for."""


class Speed:
    """One worker's recent timings."""

    def __init__(self) -> None:
        self._recent: deque[tuple[float, float, float, float]] = deque(maxlen=REMEMBERED)
        self.per_sample = self.worst_per_sample = 0.0
        self.transfer = 0.0
        self.worst_delay = 0.0
        """The longest recent gap between finishing a share and its push arriving."""
        self.worst_overhead = 0.0
        """The most that a recent lease took beyond its computing, with its download and its waits for the link."""

    @property
    def measurements(self) -> int:
        return len(self._recent)

    def record(self, samples: int, busy: float, transfer: float, delay: float, overhead: float = 0.0) -> None:
        self._recent.append((max(busy, 1e-9) / samples, transfer, delay, overhead))
        per_sample, transfers, delays, overheads = zip(*self._recent, strict=True)
        self.per_sample, self.transfer, self.worst_delay = median(per_sample), median(transfers), max(delays)
        self.worst_per_sample, self.worst_overhead = max(per_sample), max(overheads)

    def slow_down(self, transfer: float) -> None:
        """Believe this at once. Waiting for the median to follow would cost more slow steps."""
        self._recent = deque(((each[0], transfer, *each[2:]) for each in self._recent), maxlen=REMEMBERED)
        self.transfer = transfer

    def seconds(self, samples: float) -> float:
        return self.transfer + self.per_sample * samples


def finish_time(total: int, speeds: Sequence[Speed]) -> float:
    """The soonest that these workers could finish `total` samples between them."""
    rate = head_start = 0.0
    finish = float("inf")
    for speed in sorted(speeds, key=lambda speed: speed.transfer):
        if speed.transfer >= finish:
            break
        rate += 1 / speed.per_sample
        head_start += speed.transfer / speed.per_sample
        finish = (total + head_start) / rate
    return finish


def proportions(total: int, speeds: Sequence[Speed]) -> list[float]:
    """Each worker's part of `total`: as even as it can be without delaying the step.

    Even shares keep tensor shapes steady and BatchNorm's statistics alike, so a small gain does not buy uneven ones.
    """
    even = total / len(speeds)
    measured = [speed for speed in speeds if speed.measurements]
    if not measured:
        return [even] * len(speeds)
    slowest = max(measured, key=lambda speed: speed.per_sample)
    speeds = [speed if speed.measurements else slowest for speed in speeds]
    best = finish_time(total, speeds)
    if max(speed.seconds(even) for speed in speeds) <= 1.1 * best + JITTER:
        return [even] * len(speeds)
    room = [max(0.0, (best + JITTER - speed.transfer) / speed.per_sample) for speed in speeds]
    parts = [0.0] * len(speeds)
    left = float(total)
    for rank, index in enumerate(sorted(range(len(speeds)), key=room.__getitem__)):
        parts[index] = min(room[index], left / (len(speeds) - rank))
        left -= parts[index]
    return parts


def whole_parts(total: int, parts: Sequence[float], least: int) -> list[int]:
    """Whole numbers of at least `least` that sum to `total`, close to the proportions of `parts`."""
    scale = total / sum(parts)
    extras = [max(0.0, part * scale - least) for part in parts]
    if not any(extras):
        extras = [1.0] * len(parts)
    spare, all_extras = total - least * len(parts), sum(extras)
    sizes, running, given = [], 0.0, 0
    for extra in extras:
        running += extra
        size = round(spare * running / all_extras) - given
        given += size
        sizes.append(least + size)
    return sizes

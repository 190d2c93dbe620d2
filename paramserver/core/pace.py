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


class Pace:
    """One worker's recent timings."""

    def __init__(self) -> None:
        self._recent: deque[tuple[float, float, float]] = deque(maxlen=REMEMBERED)
        self.per_position = 0.0
        self.transfer = 0.0
        self.worst_delay = 0.0
        """The longest recent gap between finishing a share and its push arriving."""

    @property
    def measurements(self) -> int:
        return len(self._recent)

    def record(self, positions: int, busy: float, transfer: float, delay: float) -> None:
        self._recent.append((max(busy, 1e-9) / positions, transfer, delay))
        per_position, transfers, delays = zip(*self._recent, strict=True)
        self.per_position, self.transfer, self.worst_delay = median(per_position), median(transfers), max(delays)

    def seconds(self, positions: float) -> float:
        return self.transfer + self.per_position * positions


def finish_time(total: int, paces: Sequence[Pace]) -> float:
    """The soonest that these workers could finish `total` positions between them."""
    speed = head_start = 0.0
    finish = float("inf")
    for pace in sorted(paces, key=lambda pace: pace.transfer):
        if pace.transfer >= finish:
            break
        speed += 1 / pace.per_position
        head_start += pace.transfer / pace.per_position
        finish = (total + head_start) / speed
    return finish


def proportions(total: int, paces: Sequence[Pace]) -> list[float]:
    """Each worker's part of `total`: as even as it can be without delaying the step.

    Even shares keep tensor shapes steady and BatchNorm's statistics alike, so a small gain does not buy uneven ones.
    """
    even = total / len(paces)
    measured = [pace for pace in paces if pace.measurements]
    if not measured:
        return [even] * len(paces)
    slowest = max(measured, key=lambda pace: pace.per_position)
    paces = [pace if pace.measurements else slowest for pace in paces]
    best = finish_time(total, paces)
    if max(pace.seconds(even) for pace in paces) <= 1.1 * best + JITTER:
        return [even] * len(paces)
    room = [max(0.0, (best + JITTER - pace.transfer) / pace.per_position) for pace in paces]
    parts = [0.0] * len(paces)
    left = float(total)
    for rank, index in enumerate(sorted(range(len(paces)), key=room.__getitem__)):
        parts[index] = min(room[index], left / (len(paces) - rank))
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


def only_delays(pace: Pace, best: float) -> bool:
    """Whether even the smallest share would hold up a step that could take `best` seconds."""
    return pace.seconds(SMALLEST_SHARE) > 1.5 * best + 0.05

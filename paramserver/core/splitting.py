"""The sizes of the shares that end soonest, given what each machine is expected to take."""

from collections.abc import Mapping, Sequence
from itertools import product
from statistics import NormalDist

from paramserver.core.cost import ExpectedTime, last_to_end
from paramserver.core.work import WorkerId

Shares = dict[WorkerId, int]
"""Samples by machine, in the batch's order."""

Estimates = Mapping[WorkerId, Sequence[ExpectedTime]]
"""By machine and phase. Their sizes are in samples."""

_MOVES = 4
_quantile = NormalDist().inv_cdf


def even(samples: int, least: int, machines: Sequence[WorkerId]) -> Shares:
    """For as many of the machines as can have `least`."""
    used = machines[: max(1, samples // least)]
    each, extra = divmod(samples, len(used))
    return {machine: each + (extra > place) for place, machine in enumerate(used)}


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


def seconds(shares: Shares, estimates: Estimates) -> float:
    """A phase starts only when every machine has ended the one before."""
    phases = zip(*(estimates[machine] for machine in shares), strict=True)
    return sum(_seconds_of_phase(phase, list(shares.values())) for phase in phases)


def _seconds_of_phase(estimates: Sequence[ExpectedTime], sizes: Sequence[int]) -> float:
    """The calls that move weights or gradients are the same for all workers."""
    often = max((each.often for each in estimates if each.wire), default=1.0)
    if often == 1:
        return last_to_end(list(zip(estimates, sizes, strict=True)))
    return sum(
        part * last_to_end([(each._replace(often=moves), size) for each, size in zip(estimates, sizes, strict=True)])
        for moves, part in ((1.0, often), (0.0, 1 - often))
    )


def quickest(samples: int, least: int, estimates: Estimates) -> Shares:
    """At least `least` samples for each. The first machine may be the server, so its share is searched for."""
    first, *others = estimates
    if not others:
        return {first: samples}
    lines = _lines(estimates)
    own = _balanced(samples, least, lines)[first]
    del lines[first]
    found: dict[int, tuple[float, Shares]] = {}

    def time_with(own: int) -> float:
        if not least <= own <= samples - least * len(others):
            return float("inf")
        if own not in found:
            shares = {first: own} | _balanced(samples - own, least, lines)
            found[own] = seconds(shares, estimates), shares
        return found[own][0]

    step = max(1, samples // (4 * len(estimates)))
    while step:
        best = min((own, own - step, own + step), key=time_with)
        own, step = best, step // 2 if best == own else step
    return _polished(found[own][1], least, estimates) if len(others) > 1 else found[own][1]


def _lines(estimates: Estimates) -> dict[WorkerId, tuple[float, float]]:
    """Each machine's time as a start and a slope, with a margin for its swings.

    A machine should end last about as often as its part of the speed. So a slow one gets less than its mean suggests.
    """
    slopes = {machine: sum(each.pace + each.carried for each in phases) for machine, phases in estimates.items()}
    speed, lines = sum(1 / slope for slope in slopes.values()), {}
    for machine, phases in estimates.items():
        part = min(0.99, max(0.001, 1 / slopes[machine] / speed))
        margin = max(0.5, 1 + 0.7 * _quantile(1 - part) * max(each.swing for each in phases))
        start = sum(margin * each.fixed + max(0.0, each.delay) for each in phases)
        lines[machine] = start, margin * slopes[machine]
    return lines


def _balanced(samples: int, least: int, lines: Mapping[WorkerId, tuple[float, float]]) -> Shares:
    """Whole shares that end as nearly together as they can."""
    rate = head_start = 0.0
    finish = float("inf")
    for start, slope in sorted(lines.values()):
        if start < finish:
            rate, head_start = rate + 1 / slope, head_start + start / slope
            finish = (samples + head_start) / rate
    sizes = {machine: max(least, int((finish - start) / slope)) for machine, (start, slope) in lines.items()}

    def end(machine: WorkerId, more: int) -> float:
        return lines[machine][0] + lines[machine][1] * (sizes[machine] + more)

    while (left := samples - sum(sizes.values())) > 0:
        # Those whose next sample ends before anyone's second can all have one at once.
        limit = min(end(machine, 2) for machine in sizes)
        for machine in sorted((each for each in sizes if end(each, 1) <= limit), key=lambda each: end(each, 1))[:left]:
            sizes[machine] += 1
    for _ in range(-left):
        sizes[max(sizes, key=lambda each: (sizes[each] > least, end(each, 0)))] -= 1
    return sizes


def _polished(shares: Shares, least: int, estimates: Estimates) -> Shares:
    """With few samples each, one of them matters. Move one from the slowest of a phase, while that helps."""
    for _ in range(_MOVES):
        ends = {machine: [each.seconds(size) for each in estimates[machine]] for machine, size in shares.items()}
        givers = {max(zip(phase, shares, strict=True))[1] for phase in zip(*ends.values(), strict=True)}
        longer = {each: sum(phase.seconds(size + 1) for phase in estimates[each]) for each, size in shares.items()}
        moved = [
            shares | {giver: shares[giver] - 1, taker: shares[taker] + 1}
            for giver, taker in product(givers, sorted(longer, key=longer.__getitem__)[:2])
            if giver != taker and shares[giver] > least
        ]
        if (best := min([shares, *moved], key=lambda each: seconds(each, estimates))) is shares:
            break
        shares = best
    return shares

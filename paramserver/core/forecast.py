"""What a call would take if it were spread, before any worker has been timed on it. It uses the planner's model."""

import math
from typing import NamedTuple

from paramserver.core import dealer, splitting
from paramserver.core.cost import HANDLING, ExpectedTime
from paramserver.core.planner import UNSEEN, Demand, Route, wires

FOLLOWING = 1e-4
"""Seconds that a share spends on following and watching, for each module that it calls."""

SHARING_OUT = 3e-3
"""Seconds for cutting, sending and joining one phase of a call, however small."""

EXCHANGE = 1e-3
"""Seconds for one exchange beside its round trip, in which the shares also wait for the slowest."""

HASHING = 1.2e-10
"""Seconds a byte to find out whether a tensor has changed."""

TOUCHING = 2e-10
"""Seconds a byte of weights that any share takes, to read them or to write their gradients."""

CODING = 1.5e-9
"""Seconds a byte of weights to compress or to restore them, or their gradients."""

IN_MEMORY = 1 / 3
"""Of HANDLING, for a worker that shares memory with the server."""

LOCKSTEP, MANY_EXCHANGES = 0.4, 10
"""The part of a transfer that computing cannot hide, where so many exchanges queue behind it."""

PACKED = 0.88
"""What is left of exact weights and gradients, once they are packed for a link that limits."""


class Network(NamedTuple):
    """Some workers that are all alike."""

    workers: int
    rate: float | None
    """Bytes a second. None for workers on the server's machine."""
    round_trip: float = 3e-4
    cores: int = 1
    """Of the server. With several, moving bytes takes little from computing."""
    speed: float = 1.0
    """Of a worker, against the server."""
    compresses: bool = False


class CallCost(NamedTuple):
    """One call of a module on the server alone. All that is not seconds or a count is bytes."""

    samples: int
    forward: float
    backward: float
    modules: int = 1
    exchanges: int = 0
    """In forward. Backward has as many."""
    held: float = 0.0
    trained: float = 0.0
    compressed: float = 0.0
    """What is trained, under the strongest codec."""
    inputs: float = 0.0
    outputs: float = 0.0
    gradients: float = 0.0
    """Of those inputs and outputs."""
    calls: float = 1.0
    """Between two updates of the weights."""
    fixed: float = 1.0
    growing: float = 1.0
    """Where shares were timed: these two parts of their time, against what the model makes of the rest."""

    @property
    def alone(self) -> float:
        return self.forward + self.backward

    def scaled(self, factor: int) -> "CallCost":
        """For a batch that is so many times as large."""
        forward, backward = (fixed + factor * growing for fixed, growing in _phases(self, following=False))
        sizes = {name: factor * getattr(self, name) for name in ("samples", "inputs", "outputs", "gradients")}
        return self._replace(forward=forward, backward=backward, **sizes)

    def fitted(self, halves: float, smallest: tuple[float, float]) -> "CallCost":
        """To the time of half the batch, and to the size and the time of a small share, as parts of the whole's."""
        size, seconds = smallest
        half = (self.samples // 2) / self.samples
        growing = min(max((halves - seconds) / (half - size), 0.0), 1.1) if size < half else min(1.0, halves / half)
        # On a GPU, or with many cores, a share may take as long as the batch.
        growing = max(0.01, min(growing, halves / half) * (halves < 1))
        phases = _phases(self._replace(fixed=1.0, growing=1.0))
        fixed = (halves - growing * half) * self.alone / sum(each[0] for each in phases)
        return self._replace(fixed=fixed, growing=growing * self.alone / sum(each[1] for each in phases))


def _phases(work: CallCost, *, following: bool = True) -> list[tuple[float, float]]:
    """For forward and backward, the seconds that any share takes, and those that grow with it, for the whole batch."""
    touching = [min(work.forward / 2, TOUCHING * work.held), min(work.backward / 2, 2 * TOUCHING * work.trained)]
    growing = [seconds - fixed for seconds, fixed in zip((work.forward, work.backward), touching, strict=True)]
    if not following:
        growing = [min(1.0, work.growing) * each for each in growing]
        return [(work.forward - growing[0], growing[0]), (work.backward - growing[1], growing[1])]
    touching[0] += FOLLOWING * work.modules
    return [(work.fixed * fixed, work.growing * each) for fixed, each in zip(touching, growing, strict=True)]


def _transfers(work: CallCost, network: Network) -> list[tuple[float, float]]:
    """The ways to move the weights, or a push: the seconds on the link, and those of a processor at each end."""
    if not network.rate:
        return [(0.0, IN_MEMORY * HANDLING * work.trained)]

    def seconds(size: float, *, chained: bool) -> float:
        routes = dict.fromkeys(range(network.workers), Route(network.rate, size, size, chained))
        # However quick the link, one thread encrypts.
        return max(wires(Demand(work.samples, 1), routes)[0][0], HANDLING * size)

    ways = [(seconds(PACKED * work.trained, chained=True), HANDLING * work.trained / network.cores)]
    if network.compresses:
        ways.append((seconds(work.compressed, chained=False), CODING * work.trained / math.sqrt(network.cores)))
    return ways


def _cut(work: CallCost, network: Network, wire: float, handling: float) -> float:
    """The workers count as one machine, since they are alike and share the server's link."""
    workers, often = network.workers, min(1.0, 1 / work.calls)
    a_byte = (1 / network.rate + HANDLING if network.rate else IN_MEMORY * HANDLING) / work.samples
    waits = network.round_trip + work.exchanges * (network.round_trip + EXCHANGE)
    unhidden = LOCKSTEP * wire * min(1.0, work.exchanges / MANY_EXCHANGES)
    own, theirs, swing = [], [], ExpectedTime(0, 0).swing * math.sqrt(1 + math.log(workers))
    for phase, (fixed, growing) in enumerate(_phases(work)[: 1 + bool(work.backward)]):
        size = work.gradients if phase else work.inputs + work.outputs
        pace, carried = growing / work.samples, a_byte * size
        moving = often * handling * bool(work.backward)
        hashing = HASHING * work.held / network.cores * (not phase)
        serving = HANDLING * size * workers / (1 + workers) / network.cores
        own.append(ExpectedTime(fixed + moving + hashing + serving, pace))
        fixed, pace = fixed / network.speed + moving, pace / network.speed / workers
        theirs.append(ExpectedTime(fixed, pace, swing, 0.0, carried, (wire - unhidden) * bool(work.backward), often))
    estimates = {0: own, 1: theirs}
    seconds = splitting.seconds(splitting.quickest(work.samples, 1, estimates), estimates)
    return seconds + len(own) * (waits + SHARING_OUT + often * unhidden * bool(work.backward))


def cut_seconds(work: CallCost, network: Network) -> float:
    """With as many of the workers as help. It may be more than the server takes alone."""
    most = min(network.workers, work.samples - 1)
    counts = {most, *(count for count in (1, 3) if count < most)} if most > 0 else ()
    networks = [network._replace(workers=count) for count in counts]
    found = (_cut(work, each, *way) for each in networks for way in _transfers(work, each))
    return UNSEEN * min(found, default=math.inf)


def dealt_seconds(work: CallCost, network: Network) -> float:
    """For a call that is not cut, where machines take whole calls in turn."""
    if (calls := int(work.calls)) < 2 or not work.backward:
        return math.inf
    forward, found = work.forward + FOLLOWING * work.modules, []
    travel = network.round_trip + (work.inputs + work.outputs + work.gradients) / (network.rate or math.inf)
    sending = SHARING_OUT + HASHING * work.held / network.cores
    for wire, handling in _transfers(work, network._replace(workers=1)):
        theirs = dealer.Times(forward / network.speed + travel, work.backward / network.speed, wire, wire)
        own = dealer.Times(forward, work.backward)
        deal = dealer.deal(calls, own, sending, dict.fromkeys(range(1, 1 + network.workers), theirs))
        found.append((deal.end() + 2 * handling) / calls)
    return UNSEEN * min(found)

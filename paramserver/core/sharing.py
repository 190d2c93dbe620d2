"""How one kind of parallel call is shared out: by each machine's true cost, and not at all if that is quicker.

A machine's cost is its time to compute, and whatever of its transfers that does not hide. A model of those costs
cannot see everything, so whole steps are timed too, with and without workers, and the quicker way is kept.
"""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from statistics import median

from paramserver.core import splitting
from paramserver.core.speed import REMEMBERED
from paramserver.core.splitting import SERVER, Cost, Split, even_split
from paramserver.core.work import WorkerId

STEADY = 1.01
"""Shares change only for more than this gain, since steady shapes keep kernels and compiled graphs."""

JUDGED_AFTER = 3
"""Measurements. The first may include warming up."""

RETRY_AFTER = 100
"""What lost time is tried again after this many times as long, which keeps trying to 1% of the run."""

SHORTEST_REST = 5.0

FREE_TRIAL = 0.3
"""Seconds that timing the server alone may lose at any point."""

DOUBTFUL = 1.5
"""A predicted speedup below this is timed at once, which loses at most four steps.

Transfers slow the server's own computing, so its share's speed makes one machine look slower than it is.
"""

TIMED_CALLS = 6
WORTH_SPREADING = 1.02

WORTH_LEAVING_OUT = 1.04
"""Workers that share a link's limit all end at about the same time, and noise must not choose among them."""

SMALL_SHARE = 1 / 8
"""Of the mean share."""

CHOICE_LASTS = 0.1
"""Seconds for each machine. Choosing shares takes time too, so quick steps do not each choose anew."""

_UNTIMED = Cost()
_UNTIMED.forward.per_sample = 1.0


def rest_seconds(loss: float) -> float:
    """Until something is tried again whose trial loses `loss` seconds."""
    return max(SHORTEST_REST, RETRY_AFTER * loss)


def measurements_needed(loss: float, without: float) -> int:
    """To leave out a worker that adds `loss` to a step. One that is far off need not be measured again to be sure."""
    return JUDGED_AFTER if loss < 3 * without else 1


def _only_crowds_the_link(
    worker: WorkerId, samples: int, least: int, costs: Mapping[WorkerId, Cost], step: float
) -> bool:
    """Its transfers leave it time for next to nothing. They also delay the other workers, which no cost shows."""
    # Its first steps go direct even where a chain is about to form.
    if len(costs) < 3 or costs[worker].forward.measurements < REMEMBERED or costs[worker].whole().transfer < step / 2:
        return False
    return splitting.quickest(samples, least, costs).workers[worker] <= SMALL_SHARE * samples / len(costs)


class Sharing:
    def __init__(self) -> None:
        self.costs: defaultdict[WorkerId, Cost] = defaultdict(Cost)
        self.split = Split(0, {})
        """The latest."""
        self.alone_is_quicker = False
        self._periods: dict[bool, deque[float]] = {way: deque(maxlen=TIMED_CALLS) for way in (False, True)}
        """Seconds a sample from one call to the next, without workers and with."""
        self._called_at: float | None = None
        self._switched_at = self._calls = 0.0
        self._trial: int | None = None
        """The calls left in a trial of the way that seemed slower."""
        self._offered: set[WorkerId] = set()
        self._choices: dict[tuple[int, ...], tuple[Split, float]] = {}
        """The latest, by what was asked, with the time until which it lasts."""

    @property
    def samples(self) -> int:
        return self.split.own + sum(self.split.workers.values())

    @property
    def timing_alone(self) -> bool:
        return self._trial is not None and not self.alone_is_quicker

    def period(self, *, spread: bool) -> float | None:
        """Seconds a sample. Pairs of calls are summed, since a step may call its target twice."""
        periods = list(self._periods[spread])
        pairs = [(first + second) / 2 for first, second in zip(periods[::2], periods[1::2], strict=False)]
        return median(pairs) if len(periods) == TIMED_CALLS else None

    def speedup(self) -> float | None:
        """Against the server alone: as timed, or else as its share's speed suggests."""
        if not self.split.workers or not self._periods[True]:
            return None
        spread = self.period(spread=True) or self._periods[True][-1]
        return (self.period(spread=False) or self._alone_by_model(spread)) / spread

    def _alone_by_model(self, spread: float) -> float:
        own = self.costs[SERVER].whole().per_sample
        return max(0.0, spread - self._finish(self.split) / self.samples) + own

    def called(self, split: Split, now: float) -> Split:
        if self._called_at is None:
            self._switched_at = now
        # The first call of either way includes catching up, or warming up.
        elif self._calls:
            self._periods[bool(self.split.workers)].append(max(now - self._called_at, 1e-9) / self.samples)
        same = self._called_at is not None and bool(split.workers) == bool(self.split.workers)
        self._calls, self._called_at, self.split = self._calls + 1 if same else 0, now, split
        return split

    def plan(self, samples: int, least: int, workers: Sequence[WorkerId], now: float) -> Split:
        if set(workers) - self._offered:
            self._offered |= set(workers)
            self._periods[True].clear()
            self.alone_is_quicker, self._trial = False, None
        spread = workers and self._spreads(samples, now)
        return self.called(self._by_cost(samples, least, workers, now) if spread else Split(samples, {}), now)

    def _spreads(self, samples: int, now: float) -> bool:
        alone, spread = self.period(spread=False), self.period(spread=True)
        if self._trial is not None:
            self._trial -= 1
            if self._trial > 0 and not self._hopeless():
                return self.alone_is_quicker
            self._trial, self._switched_at = None, now
        if self._hopeless() or (alone and spread):
            self.alone_is_quicker = self._hopeless() or (alone or 0) < WORTH_SPREADING * (spread or 0)
        self.alone_is_quicker &= bool(self._periods[True])
        if not (spread or self.alone_is_quicker):
            return True
        spread = spread or min(self._periods[True])
        expected = alone or self._alone_by_model(spread)
        loss = abs(expected - spread) * samples * (TIMED_CALLS + 1)
        at_once = not alone and (loss <= FREE_TRIAL or expected < DOUBTFUL * spread)
        if at_once or now - self._switched_at >= rest_seconds(loss):
            self._periods[self.alone_is_quicker].clear()
            self._trial = TIMED_CALLS + 2
            return self.alone_is_quicker
        return not self.alone_is_quicker

    def _hopeless(self) -> bool:
        """Whether spreading is so much slower that two calls show it."""
        alone, spread = self.period(spread=False), self._periods[True]
        return bool(alone and len(spread) >= 2 and min(spread) > 2 * alone)

    def _cost(self, machine: WorkerId) -> Cost:
        """One that has not been timed is taken to be like the server."""
        timed = (self.costs[each] for each in (machine, SERVER) if self.costs[each].forward.measurements)
        return next(timed, _UNTIMED)

    def _finish(self, split: Split) -> float:
        return splitting.seconds(split, {each: self._cost(each) for each in (SERVER, *split.workers)})

    def _by_cost(self, samples: int, least: int, workers: Sequence[WorkerId], now: float) -> Split:
        asked = samples, least, *workers
        split, until = self._choices.get(asked, (self.split, now))
        if now >= until or self._calls < TIMED_CALLS:
            split = self._choose(samples, least, workers, now)
            self._choices = {asked: (split, now + CHOICE_LASTS * (1 + len(workers)))}
        return split

    def _choose(self, samples: int, least: int, workers: Sequence[WorkerId], now: float) -> Split:
        for worker in workers:
            if (until := self.costs[worker].rests_until) is not None and now >= until:
                self.costs[worker] = Cost()
        costs = {each: self._cost(each) for each in (SERVER, *workers) if self.costs[each].rests_until is None}
        for worst in sorted(costs.keys() - {SERVER}, key=lambda worker: (-costs[worker].seconds(least), -worker)):
            if len(costs) * least <= samples:
                others = {each: cost for each, cost in costs.items() if each != worst}
                without = self._finish(splitting.quickest(samples, least, others))
                loss = costs[worst].seconds(least) - without
                needed = measurements_needed(loss, without)
                if _only_crowds_the_link(worst, samples, least, costs, without):
                    loss = max(loss, REMEMBERED * costs[worst].whole().transfer)
                    # The steps timed so far were held up by it.
                    self._periods[True].clear()
                if loss + without < WORTH_LEAVING_OUT * without or self.costs[worst].forward.measurements < needed:
                    break
                self.costs[worst].rests_until = now + rest_seconds(loss)
            del costs[worst]
        best = splitting.quickest(samples, least, costs)
        for steady in (self.split, even_split(samples, least, list(best.workers))):
            fits = list(steady.workers) == list(best.workers) and steady.own + sum(steady.workers.values()) == samples
            if fits and min([steady.own, *steady.workers.values()]) >= least:  # noqa: SIM102
                if self._finish(steady) <= STEADY * self._finish(best):
                    return steady
        return best

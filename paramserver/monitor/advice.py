"""Says what limits the run, and what would help by how much, once the measurements have agreed twice."""

import logging
import time
from collections.abc import Callable
from typing import NamedTuple

from paramserver.core.cost import exchange_seconds
from paramserver.core.modes import MODES, Pushes
from paramserver.core.outlook import LARGER
from paramserver.monitor.console import UNLISTED
from paramserver.monitor.formatting import duration
from paramserver.monitor.status import RECENT_SECONDS, RECENT_UPDATES, Monitor, UpdateTiming
from paramserver.server.compression import NONE, Compression, Shapes, UpdateCost
from paramserver.settings import Settings

log = logging.getLogger("paramserver")

LIMITING = 0.4
"""The part of a step from which something other than computing is worth a word."""

MOSTLY_IDLE = 0.5
"""Even a share that takes no computing keeps its worker busy for over a third of the step."""

WORTHWHILE = 1.3
"""The least gain for which a change is suggested."""


Measure = Callable[[Shapes, float], UpdateCost | None]


class Advice(NamedTuple):
    limit: str
    text: str


class LinkTime(NamedTuple):
    """Seconds that an exchange spends on its bytes."""

    now: float
    compressed: float | None
    """With what `--compress auto` would choose, unless a codec is in use."""


def advise(timing: UpdateTiming, mode: str | None, link: LinkTime | None, steps_in_loop: int | None) -> Advice | None:
    """`link` is None where no weights cross a network, or that is not what takes the time.

    `mode` is None under `parallel`, whose engine says itself what would make a worker useful.
    """
    parts = timing.split()
    step = sum(parts.values())
    busy = parts["computing"] + parts["loading"]
    if mode and link and link.now >= parts["network"] / 3:
        return _on_network(timing, mode, link, steps_in_loop)
    if parts["loading"] >= LIMITING * step:
        what = "loading data" if mode else "the script's own, between an update and the next call, as in loading data"
        return Advice(
            "loading",
            f"{parts['loading'] / step:.0%} of each step is {what}. Give the DataLoader num_workers, or prepare "
            f"the samples beforehand: up to {_times(step / max(step - parts['loading'], step / 100))} faster.",
        )
    gain = LARGER * step / (step + (LARGER - 1) * busy)
    if parts["server"] >= LIMITING * step:
        return Advice(
            "server",
            f"{parts['server'] / step:.0%} of each step is the server's update. Try fused=True in the optimizer, or "
            f"serve from the fastest machine. A batch {LARGER} times as large {_more(gain)}.",
        )
    if mode and busy <= MOSTLY_IDLE * step and MODES[mode].pushes is not Pushes.NOTHING:
        # An unknown part of a small share's time is setting it up. The gain lies between all of it growing and none.
        gain = (gain * LARGER) ** 0.5
        return Advice(
            "batch",
            f"Only {busy / step:.0%} of each {duration(step)} step is computing: the shares are too small to be worth "
            f"their messages. A batch {LARGER} times as large {_more(gain)}.",
        )
    return None


def _on_network(timing: UpdateTiming, mode: str, link: LinkTime, steps_in_loop: int | None) -> Advice | None:
    parts = timing.split()
    step, network = sum(parts.values()), parts["network"]
    options = []
    if link.compressed is not None:
        # What the bytes do not explain is latency, which no codec removes.
        options.append(("`--compress auto`", step - min(network, link.now) + link.compressed))
    if MODES[mode].pushes is Pushes.MOVES:
        options.append((f"{LARGER} times the `--local-steps`", step - network + network / LARGER))
    else:
        # The loop's end forces an exchange.
        steps = min(Settings.local_steps, steps_in_loop or Settings.local_steps)
        options.append((f"`--mode local`, which would exchange every {steps} steps,", step - network + network / steps))
    gains = [f"{name} should be about {_times(step / new)} faster" for name, new in options if step >= WORTHWHILE * new]
    if not gains:
        return None
    text = f"{network / step:.0%} of each step is network; {', and '.join(gains)}."
    alone = timing.work / timing.steps + parts["server"]
    if step >= WORTHWHILE * alone:
        text += f" As it is, one machine alone would be about {_times(step / alone)} faster."
    return Advice("network", text)


def _more(gain: float) -> str:
    return f"should do about {_times(gain)} as many samples a second"


def _times(gain: float) -> str:
    return f"{gain:.{0 if gain >= 3 else 1}f} times"


class Advisor:
    def __init__(self, monitor: Monitor) -> None:
        self.given: dict[str, str] = {}
        self.current: str | None = None
        """With the latest figures, for as long as it holds."""
        self._monitor = monitor
        self._suspect: str | None = None
        self._looked_at, self._updates = time.perf_counter(), 0

    def consider(self, conditions: Measure | None) -> None:
        monitor, now = self._monitor, time.perf_counter()
        if now - self._looked_at < RECENT_SECONDS or monitor.updates - self._updates < RECENT_UPDATES:
            return
        self._looked_at, self._updates = now, monitor.updates
        timing = monitor.recent()
        steps = monitor.loop_progress()[1]
        advice = None
        if timing and conditions:
            advice = advise(timing, monitor.mode.name, self._link(timing, steps, conditions), steps)
        elif timing and monitor.workers:
            advice = advise(timing, None, None, None)
        if advice and advice.limit == self._suspect and advice.limit not in self.given:
            self.given[advice.limit] = advice.text
            log.info("%s", advice.text, extra=UNLISTED)
        self.current = advice.text if advice and advice.limit in self.given else None
        self._suspect = advice.limit if advice else None

    def _link(self, timing: UpdateTiming, steps_in_loop: int | None, measure: Measure) -> LinkTime | None:
        monitor, parts = self._monitor, timing.split()
        if parts["network"] < LIMITING * sum(parts.values()):
            return None
        if not (conditions := measure(monitor.shapes, 0.0)):
            return None
        steps = min(monitor.steps_per_exchange, steps_in_loop or monitor.steps_per_exchange)
        size = monitor.exchange_bytes()
        exact = monitor.compression.name == NONE
        now = conditions.exact_seconds() if exact else exchange_seconds(size, size, conditions.links)
        if not exact or monitor.compression.automatic:
            return LinkTime(now / steps, None)
        seconds = monitor.compression.predict(conditions)
        return LinkTime(now / steps, (seconds[Compression.best(seconds)] - conditions.compute) / steps)

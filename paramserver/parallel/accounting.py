"""What the monitor is told of a parallel script: its calls, its updates, and how much of the work is spread."""

import gc
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from paramserver.core.planner import Planner
from paramserver.launch.hosting import Host
from paramserver.monitor.status import RECENT_SECONDS, Timing, UpdateRecord

RECENT_CALLS = 8
"""Figures are of the latest calls that cover both this many and RECENT_SECONDS."""

_TARGETS = 64
_REASONS = 12
"""Of one target. A reason can quote an error, which may differ on every call."""


class _Call(NamedTuple):
    began: float
    ended: float
    samples: int
    spread: int


class Accounting:
    """The script's loop is its own, so updates are inferred from its optimizers' steps.

    Optimizers that step one after another, with no call between, make one update. In a script that has no optimizer,
    each call with gradients is one.
    """

    def __init__(self, host: Host, stepped: Callable[[Optimizer], None]) -> None:
        self._host, self.monitor, self._tell = host, host.monitor, stepped
        self.steps = 0
        """Of all optimizers."""
        self._planner: Planner | None = None
        """That of the latest call with gradients, or else of any."""
        self._calls: defaultdict[str, Counter[str | None]] = defaultdict(Counter)
        self._recent: deque[_Call] = deque(maxlen=256)
        self._own = self._training_calls = self._since_update = 0
        self._speedup: tuple[float, bool] | None = None
        self.in_join = False
        """A `join` reports the updates meanwhile."""
        self._by_hand = False
        self._call_began = self._idle_since = self._server = self._waited = 0.0
        self._updated_at: float | None = None
        self._loading: float | None = None
        """Seconds from the latest step to the next call. None until that call."""
        self._stepping: dict[int, float] = {}
        self._stepped: set[int] = set()
        """The optimizers that the latest update is made of, by id."""
        self._hooks = [
            register_optimizer_step_pre_hook(self._before_step),
            register_optimizer_step_post_hook(self._after_step),
        ]
        self.monitor.parallel = self.figures

    def calling(self) -> None:
        if self._by_hand and self._since_update:
            self._update()
        self._call_began = time.perf_counter()
        if self._loading is None:
            self._loading = self._call_began - self._idle_since
        self._stepped.clear()
        self.monitor.calling()

    def called(
        self,
        name: str,
        samples: int,
        *,
        training: bool,
        whole_because: str | None,
        spread: int = 0,
        planner: Planner | None = None,
    ) -> None:
        """`spread` counts the samples that workers computed."""
        if name in self._calls or len(self._calls) < _TARGETS:
            counts = self._calls[name]
            listed = whole_because is None or whole_because in counts or len(counts) <= _REASONS
            counts[whole_because if listed else "of other reasons"] += 1
        self._recent.append(_Call(self._call_began, time.perf_counter(), samples, spread))
        self._own += samples - spread
        if training:
            self._training_calls += 1
            # Not at the first, which may only be giving a lazy module its shapes.
            if self._training_calls == 2 and self._updated_at is None and not any_optimizer():
                self._by_hand = True
                self._update()
            self._since_update += samples
        if planner and (training or not self._training_calls):
            self._planner = planner if planner.own_pace or not self._planner else self._planner
            if planner.speedup:
                self._speedup = planner.speedup, planner.gain.comparisons > 0
        self.monitor.called()
        self._tick()

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        self._stepping[id(optimizer)] = time.perf_counter()

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        # A subclass that calls its parent's `step` comes here twice.
        if (began := self._stepping.pop(id(optimizer), None)) is None:
            return
        self._idle_since, self._by_hand, self.steps = time.perf_counter(), False, self.steps + 1
        self._host.trace.add("optimizer", began, self._idle_since)
        self._tell(optimizer)
        # With a closure, the step's own time cannot be told from that of backward.
        if began > self._call_began:
            self._server += self._idle_since - began
        if not self._stepped or id(optimizer) in self._stepped:
            self._stepped.clear()
            self._update()
        self._stepped.add(id(optimizer))

    def _update(self) -> None:
        if self._host.reporter and not self.in_join:
            self.updated(self.monitor.version + 1, None, self._since_update, {})

    def updated(self, version: int, epoch: int | None, samples: int, values: Mapping[str, float]) -> None:
        now, timing = time.perf_counter(), None
        if self._updated_at is not None:
            seconds = now - self._updated_at
            busy = max(0.0, seconds - self._server - (self.monitor.waited - self._waited))
            timing = Timing(
                seconds, 1, samples, busy, 0.0 if self._by_hand else self._loading or 0.0, self._server, busy
            )
        self._updated_at = self._idle_since = now
        self._since_update, self._server, self._waited, self._loading = 0, 0.0, self.monitor.waited, None
        self.monitor.stepped(UpdateRecord(version, epoch, samples, values, time.time()), timing)
        self._tick()

    def _tick(self) -> None:
        if reporter := self._host.reporter:
            reporter.tick()

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        if self._by_hand and self._since_update:
            self._update()

    def figures(self) -> dict[str, Any]:
        """It may be called on any thread."""
        calls = list(self._recent.copy())
        recent = [call for call in calls[:-RECENT_CALLS] if call.ended > calls[-1].ended - RECENT_SECONDS]
        recent += calls[-RECENT_CALLS:]
        latest = ([call for call in recent if call.spread] or recent)[-1:]
        samples, spread = sum(call.samples for call in recent), sum(call.spread for call in recent)
        seconds = recent[-1].ended - recent[0].began if recent else 0.0
        per_sample = self._planner and self._planner.own_pace
        speedup, timed = (spread and self._speedup) or (None, False)
        targets = [(name, dict(counts)) for name, counts in self._calls.copy().items()]
        return {
            "spread": spread / samples if samples else None,
            "speedup": speedup,
            "speedup_timed": timed,
            "samples_per_second": samples / seconds if seconds else None,
            "server": {
                "share": sum(call.samples - call.spread for call in latest),
                "samples": self._own,
                "samples_per_second": 1 / per_sample if per_sample else None,
            },
            "targets": [{"name": name, "spread": each.pop(None, 0), "whole": each} for name, each in targets],
        }


def any_optimizer() -> bool:
    """torch has a hook for an optimizer's step, and none for its making."""
    return any(issubclass(kind, Optimizer) for kind in set(map(type, gc.get_objects())))

"""What the monitor is told of a parallel script: its calls, its updates, and how much of the work is spread."""

import contextlib
import gc
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from paramserver.core.planner import Planner
from paramserver.launch.hosting import Host
from paramserver.monitor.speedup import Speedup
from paramserver.monitor.status import RECENT_SECONDS, UpdateRecord, UpdateTiming

RECENT_CALLS = 8
"""Figures are of the latest calls that cover both this many and RECENT_SECONDS."""

_TARGETS = 64
_REASONS = 12
"""Of one target. A reason can quote an error, which may differ on every call."""

_WATCHED = 4
"""Parameters at each end of an optimizer's, of which the smallest is looked at for NaN. That soon reaches them all."""


class Spreading(NamedTuple):
    """Of one target, lately."""

    parts: Sequence[str] = ()
    """Those that are spread, unless the whole is."""
    fraction: float = 1.0
    """Of its time, that they take."""
    best_change: str | None = None


class _Call(NamedTuple):
    name: str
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
        self.speedup = Speedup()
        self.spreading: dict[str, Spreading] = {}
        self._step: Counter[str] = Counter()
        """The samples of each target, since the latest step that `speedup` was given."""
        self._step_began: float | None = None
        self._step_was_spread, self._optimizer, self._sending = False, 0, 0.0
        self._watched: list[Tensor] = []
        self._watched_at, self._nan_weights = 0.0, False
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
        self.monitor.parallel, self.monitor.best_change = self.figures, self._best_change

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
        loading: bool = False,
    ) -> None:
        """`spread` counts the samples that workers computed. Beside one that is `loading`, the server is slower."""
        if name in self._calls or len(self._calls) < _TARGETS:
            counts = self._calls[name]
            listed = whole_because is None or whole_because in counts or len(counts) <= _REASONS
            counts[whole_because if listed else "of other reasons"] += 1
        self._recent.append(_Call(name, self._call_began, time.perf_counter(), samples, spread))
        self._own += samples - spread
        self._step[name] += samples
        self._step_was_spread |= spread > 0
        self._step_began = None if loading else self._step_began
        if not (training or self._training_calls):
            self._time_step()
        if training:
            self._training_calls += 1
            # Not at the first, which may only be giving a lazy module its shapes.
            if self._training_calls == 2 and self._updated_at is None and not any_optimizer():
                self._by_hand = True
                self._update()
            self._since_update += samples
        if planner and (training or not self._training_calls):
            self._planner = planner if planner.own_pace or not self._planner else self._planner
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
        self._sending, self._optimizer = self._sending + time.perf_counter() - self._idle_since, id(optimizer)
        self._watch(optimizer)
        # With a closure, the step's own time cannot be told from that of backward.
        if began > self._call_began:
            self._server += self._idle_since - began
        if not self._stepped or id(optimizer) in self._stepped:
            self._stepped.clear()
            self._update()
        self._stepped.add(id(optimizer))

    def _watch(self, optimizer: Optimizer) -> None:
        first, last = optimizer.param_groups[0]["params"], optimizer.param_groups[-1]["params"]
        ends = ([each for each in end if each.requires_grad] for end in (first[:_WATCHED], last[-_WATCHED:]))
        self._watched = [min(end, key=Tensor.numel).detach() for end in ends if end]
        if self._idle_since - self._watched_at >= RECENT_SECONDS:
            self._look_at_weights()

    def _look_at_weights(self) -> None:
        self._watched_at = time.perf_counter()
        # After a device's assert, or with a kind of tensor that has no such operation, nothing can be told.
        with contextlib.suppress(RuntimeError, TypeError):
            self._nan_weights = any(each.isnan().any() for each in self._watched)

    def _time_step(self) -> None:
        now, spread = time.perf_counter(), self._step_was_spread
        if self._step_began is not None:
            # Without workers, no weights would be sent ahead.
            seconds = now - self._step_began - (0.0 if spread else self._sending)
            self.speedup.add((self._optimizer, *self._step.items()), seconds, spread=spread)
        self._step.clear()
        self._step_began, self._step_was_spread, self._sending = now, False, 0.0

    def _update(self) -> None:
        if self._host.reporter and not self.in_join:
            self.updated(self.monitor.version + 1, None, self._since_update, {})

    def updated(self, version: int, epoch: int | None, samples: int, values: Mapping[str, float]) -> None:
        now, timing = time.perf_counter(), None
        if self._updated_at is not None:
            seconds = now - self._updated_at
            busy = max(0.0, seconds - self._server - (self.monitor.waited - self._waited))
            timing = UpdateTiming(
                seconds, 1, samples, busy, 0.0 if self._by_hand else self._loading or 0.0, self._server, busy
            )
        self._updated_at = self._idle_since = now
        self._time_step()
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
        self._look_at_weights()
        self._watched = []

    def _recent_calls(self) -> list[_Call]:
        calls = list(self._recent.copy())
        recent = [call for call in calls[:-RECENT_CALLS] if call.ended > calls[-1].ended - RECENT_SECONDS]
        return recent + calls[-RECENT_CALLS:]

    def _best_change(self) -> str | None:
        seconds: defaultdict[str, float] = defaultdict(float)
        for call in self._recent_calls():
            seconds[call.name] += call.ended - call.began
        longest = self.spreading.get(max(seconds, key=seconds.__getitem__, default=""))
        return longest.best_change if longest else None

    def _target(self, name: str, counts: dict[str | None, int]) -> dict[str, Any]:
        parts, fraction, _ = self.spreading.get(name, Spreading())
        return {"name": name, "spread": counts.pop(None, 0), "whole": counts, "parts": [*parts], "fraction": fraction}

    def figures(self) -> dict[str, Any]:
        """It may be called on any thread."""
        recent = self._recent_calls()
        latest = ([call for call in recent if call.spread] or recent)[-1:]
        samples, spread = sum(call.samples for call in recent), sum(call.spread for call in recent)
        seconds = recent[-1].ended - recent[0].began if recent else 0.0
        per_sample = self._planner and self._planner.own_pace
        speedup = self.speedup.times() if spread else None
        return {
            "spread": spread / samples if samples else None,
            "speedup": speedup,
            "speedup_timed": speedup is not None,
            "nan_weights": self._nan_weights,
            "samples_per_second": samples / seconds if seconds else None,
            "server": {
                "share": sum(call.samples - call.spread for call in latest),
                "samples": self._own,
                "samples_per_second": 1 / per_sample if per_sample else None,
            },
            "targets": [self._target(name, dict(counts)) for name, counts in self._calls.copy().items()],
        }


def any_optimizer() -> bool:
    """torch has a hook for an optimizer's step, and none for its making."""
    return any(issubclass(kind, Optimizer) for kind in set(map(type, gc.get_objects())))

"""How much of a parallel script's work is spread, for the status and the page."""

import time
from collections import Counter, defaultdict, deque
from typing import Any

from paramserver.core.sharing import Sharing
from paramserver.core.splitting import SERVER
from paramserver.monitor.status import Monitor
from paramserver.protocol.tensors.average import Totals

RECENT_CALLS = 64
_TARGETS = 64


class Tally:
    """An update here is a step of any of the script's optimizers."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._sharing: Sharing | None = None
        self._training = Sharing()
        self._calls: defaultdict[str, Counter[str | None]] = defaultdict(Counter)
        self._recent: deque[tuple[int, int]] = deque(maxlen=RECENT_CALLS)
        """For each call, its samples and the workers' part of them."""
        self._own = self._since_update = 0
        self._speedup: float | None = None
        self._stepping_since = 0.0
        monitor.parallel = self.figures

    def planned(self, sharing: Sharing) -> None:
        self._sharing = sharing

    def called(self, name: str, samples: int, *, training: bool, whole_because: str | None) -> None:
        sharing, self._sharing = self._sharing, None
        spread = sum(sharing.split.workers.values()) if sharing and whole_because is None else 0
        if name in self._calls or len(self._calls) < _TARGETS:
            self._calls[name][whole_because] += 1
        self._recent.append((samples, spread))
        self._own += samples - spread
        self._monitor.state = "training"
        if training:
            self._since_update += samples
            self._training = sharing or self._training

    def stepping(self) -> None:
        self._stepping_since = time.perf_counter()

    def stepped(self, totals: Totals) -> None:
        samples, self._since_update = self._since_update, 0
        self._speedup = self._training.speedup()
        self._monitor.updated(totals, samples, 1, self._monitor.shapes, self._stepping_since)

    def figures(self) -> dict[str, Any]:
        """It may be called on any thread."""
        recent, cost = self._recent.copy(), self._training.costs.get(SERVER)
        per_sample = cost.whole().per_sample if cost else 0.0
        targets = [(name, dict(calls)) for name, calls in self._calls.copy().items()]
        return {
            "spread": sum(spread for _, spread in recent) / max(1, sum(samples for samples, _ in recent)),
            "speedup": self._speedup,
            "server": {
                "share": recent[-1][0] - recent[-1][1] if recent else 0,
                "samples": self._own,
                "samples_per_second": 1 / per_sample if per_sample else None,
            },
            "targets": [{"name": name, "spread": calls.pop(None, 0), "whole": calls} for name, calls in targets],
        }

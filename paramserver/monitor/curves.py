"""The loss and the metrics over a whole run, in bounded memory."""

import math
import threading
from collections.abc import Mapping

from paramserver.protocol import limits

POINTS = 400
"""For each curve. Beyond that, neighbouring points are averaged in pairs."""


class _Curve:
    def __init__(self) -> None:
        self.width = 1
        self.bins: dict[int, tuple[int, int, float]] = {}
        """The count of updates, and the sums of their versions and values."""

    def add(self, version: int, value: float) -> None:
        self._merge(version // self.width, 1, version, value)
        while len(self.bins) > POINTS:
            narrow, self.bins, self.width = self.bins, {}, 2 * self.width
            for key, sums in narrow.items():
                self._merge(key // 2, *sums)

    def _merge(self, key: int, count: int, versions: int, values: float) -> None:
        old = self.bins.get(key, (0, 0, 0.0))
        self.bins[key] = old[0] + count, old[1] + versions, old[2] + values


class Curves:
    def __init__(self) -> None:
        self._curves: dict[str, _Curve] = {}
        self._lock = threading.Lock()

    def add(self, version: int, values: Mapping[str, float]) -> None:
        with self._lock:
            for name, value in values.items():
                if name not in self._curves and len(self._curves) <= limits.METRICS:
                    self._curves[name] = _Curve()
                if name in self._curves and math.isfinite(value):
                    self._curves[name].add(version, value)

    def points(self) -> list[tuple[str, list[tuple[int, float]]]]:
        """Each curve's name, with its versions and mean values."""
        with self._lock:
            copies = [(name, list(curve.bins.values())) for name, curve in self._curves.items()]
        return [(name, [(versions // n, values / n) for n, versions, values in bins]) for name, bins in copies]

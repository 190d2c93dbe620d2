"""Time stamps taken during a run, and the figures drawn from them."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from statistics import median
from typing import Any, NamedTuple

import psutil
from torch import Tensor, nn

from benchmarks.job import Job
from benchmarks.lan import INTERFACE
from benchmarks.launch import Launch
from benchmarks.report import Failed

WINDOWS = 3


class Mark(NamedTuple):
    """The end of a step, or of an exchange where one exchange covers many steps."""

    steps: int
    seconds: float
    sent: int = 0
    received: int = 0


class Point(NamedTuple):
    steps: int
    seconds: float
    score: float


class Recorder:
    """Lives in the process that holds the weights. It copies them as it goes and evaluates them after the run."""

    def __init__(self, job: Job, model: nn.Module, launch: Launch) -> None:
        self.job, self.model, self.launch = job, model, launch
        self.marks: list[Mark] = []
        self.snapshots: dict[int, dict[str, Tensor]] = {}  # By their mark's place in `marks`.
        self.last_update: int | None = None
        self.started_at = launch.progress.started_at = time.monotonic()

    def mark(self, steps: int, update: int | None = None) -> None:
        """Note that `steps` are done. Calls that name the same update make one mark."""
        now, progress = time.monotonic(), self.launch.progress
        if not self.marks:
            progress.first_step, progress.first_step_at = steps, now
        progress.steps = steps
        if steps % self.job.mark_every and steps < self.job.steps:
            return
        if update is not None and update == self.last_update:
            self.marks[-1] = self.marks[-1]._replace(steps=steps)
        else:
            self.marks.append(Mark(steps, now - self.started_at, *self._traffic()))
        self.last_update = update
        if self.job.snapshot_every and steps % self.job.snapshot_every == 0 and steps < self.job.steps:
            weights = {name: tensor.clone() for name, tensor in self.model.state_dict().items()}
            self.snapshots[len(self.marks) - 1] = weights

    def rewind(self, steps: int) -> None:
        """Forget the marks after `steps`. To tell a worker its coming rates, the server steps the schedule ahead."""
        self.marks = [mark for mark in self.marks if mark.steps <= steps]
        self.snapshots = {place: weights for place, weights in self.snapshots.items() if place < len(self.marks)}
        self.last_update = None

    def finish(self, **details: Any) -> dict[str, Any]:
        last = self.marks[-1]
        final = Point(last.steps, last.seconds, self.job.workload.evaluate(self.model))
        curve = []
        for place, weights in self.snapshots.items():
            mark = self.marks[place]
            self.model.load_state_dict(weights)
            curve.append(Point(mark.steps, mark.seconds, self.job.workload.evaluate(self.model)))
        return {"marks": self.marks, "curve": [*curve, final], "details": {"started_at": self.started_at, **details}}

    def _traffic(self) -> tuple[int, int]:
        if not self.launch.lan:
            return 0, 0
        counters = psutil.net_io_counters(pernic=True, nowrap=False)[INTERFACE]
        return counters.bytes_sent, counters.bytes_recv


@dataclass(frozen=True)
class Outcome:
    times_ms: list[float]  # Milliseconds a step, in each window or repeat.
    bytes_up: float  # A step, on one worker's link.
    bytes_down: float
    curve: list[Point]
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def ms(self) -> float:
        return median(self.times_ms)

    @property
    def score(self) -> float:
        return self.curve[-1].score

    @property
    def time(self) -> str:
        digits = 1 if self.ms < 100 else 0
        return f"{self.ms:.{digits}f} ms ({min(self.times_ms):.{digits}f} to {max(self.times_ms):.{digits}f})"


def windows_ms(marks: Sequence[Mark]) -> list[float]:
    """Milliseconds a step in consecutive windows. Each is a mean, so that occasional slow steps count."""
    count = min(WINDOWS, len(marks) - 1)
    edges = [marks[(len(marks) - 1) * window // count] for window in range(count + 1)]
    return [1000 * (end.seconds - start.seconds) / (end.steps - start.steps) for start, end in pairwise(edges)]


def summarise(job: Job, recorded: dict[str, Any]) -> Outcome:
    marks = [Mark(*mark) for mark in recorded["marks"]]
    if marks[-1].steps != job.steps:
        raise Failed(f"The run ended after {marks[-1].steps} of its {job.steps} steps.")
    timed = [mark for mark in marks if mark.steps >= job.warmup]
    # A run may end on a short round, which pays for a whole exchange however few steps it holds.
    if len(timed) > 2 and timed[-1].steps - timed[-2].steps < 0.8 * (timed[-2].steps - timed[-3].steps):
        timed.pop()
    if len(timed) < 2:
        raise Failed(f"No update is left to time after {job.warmup} steps of warm-up.")
    first, last = timed[0], timed[-1]
    steps = last.steps - first.steps
    sent, received = (last.sent - first.sent) / steps, (last.received - first.received) / steps
    return Outcome(windows_ms(timed), sent, received, [Point(*p) for p in recorded["curve"]], recorded["details"])


def interleaved(repeats: int, *contenders: Callable[[], Outcome]) -> list[Outcome]:
    """Launch the contenders in turn, so that a drift in the machine's speed reaches them all."""
    rounds = [[contender() for contender in contenders] for _ in range(repeats)]
    merged = []
    for runs in zip(*rounds, strict=True):
        typical = sorted(runs, key=lambda run: run.score)[len(runs) // 2]
        merged.append(replace(typical, times_ms=[run.ms for run in runs]))
    return merged


def scores(*outcomes: Outcome) -> str:
    return " / ".join(f"{outcome.score:.2f}" for outcome in outcomes) + f" after {outcomes[0].curve[-1].steps} steps"


def byte_count(count: float) -> str:
    return f"{count / 1e6:.2f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"

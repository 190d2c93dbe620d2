"""Time stamps taken during a run, and the figures drawn from them."""

import os
import time
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import psutil
from torch import Tensor, nn

from benchmarks import paced
from benchmarks.bench import Failed
from benchmarks.job import Job
from benchmarks.launch import Launch
from benchmarks.results import Figures, ms
from testbed.lan import INTERFACE

WINDOWS = 3


class Mark(NamedTuple):
    """The end of a step, or of an exchange where one exchange covers many steps."""

    steps: int
    seconds: float
    cpu: float = 0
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
        if self.job.swing:
            with open(self.launch.folder / paced.STEPS_FILE, "ab") as file:
                file.truncate(steps)
        if steps % self.job.mark_every and steps < self.job.steps:
            return
        if update is not None and update == self.last_update:
            self.marks[-1] = self.marks[-1]._replace(steps=steps)
        else:
            self.marks.append(Mark(steps, now - self.started_at, time.process_time(), *self._traffic()))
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
        """Scores come from a plain model, so that evaluating is neither spread nor paced."""
        os.environ[paced.SLOWNESS] = "0"
        plain, curve = self.job.workload.model(), []
        for place, weights in (self.snapshots | {len(self.marks) - 1: self.model.state_dict()}).items():
            mark = self.marks[place]
            plain.load_state_dict(weights)
            curve.append(Point(mark.steps, mark.seconds, self.job.workload.evaluate(plain)))
        return {"marks": self.marks, "curve": curve, "details": details}

    def _traffic(self) -> tuple[int, int]:
        if not self.launch.lan:
            return 0, 0
        counters = psutil.net_io_counters(pernic=True, nowrap=False)[INTERFACE]
        return counters.bytes_sent, counters.bytes_recv


def windows_ms(marks: Sequence[Mark], clock: str = "seconds") -> list[float]:
    """Milliseconds a step in consecutive windows. Each is a mean, so that occasional slow steps count."""
    count = min(WINDOWS, len(marks) - 1)
    edges = [marks[(len(marks) - 1) * window // count] for window in range(count + 1)]
    return [1000 * (getattr(b, clock) - getattr(a, clock)) / (b.steps - a.steps) for a, b in pairwise(edges)]


def summarise(job: Job, recorded: dict[str, Any]) -> Figures:
    """Bytes and processor time are those of the first host and of the process that holds the weights."""
    marks = [Mark(*mark) for mark in recorded["marks"]]
    if marks[-1].steps != job.steps:
        raise Failed(f"The run ended after {marks[-1].steps} of its {job.steps} steps.")
    timed = [mark for mark in marks if mark.steps >= job.warmup]
    # A run may end on a short round, which pays for a whole exchange however few steps it holds.
    if len(timed) > 2 and timed[-1].steps - timed[-2].steps < 0.8 * (timed[-2].steps - timed[-3].steps):
        timed.pop()
    if len(timed) < 2:
        raise Failed(f"No update is left to time after {job.warmup} steps of warm-up.")
    first, last, curve = timed[0], timed[-1], [Point(*point) for point in recorded["curve"]]
    figures = {
        "ms": windows_ms(timed),
        "cpu_ms": windows_ms(timed, "cpu"),
        "steps": job.steps,
        "score": curve[-1].score,
    }
    if job.mbit is not None:
        steps = last.steps - first.steps
        figures |= {"sent": (last.sent - first.sent) // steps, "received": (last.received - first.received) // steps}
    if job.snapshot_every:
        # Start-up is left out: the first mark is put where the usual pace would have reached it.
        start = marks[0].seconds - marks[0].steps * ms(figures) / 1000
        figures["curve"] = [(point.seconds - start, point.score) for point in curve]
    return figures | recorded["details"]

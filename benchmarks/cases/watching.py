"""What watching a run costs.

Two runs differ by more than that cost, so one run alternates. In every other block of steps the server keeps its
figures, writes metrics and TensorBoard events, draws the bar in a terminal and answers the page. In the rest it does
none of it.
"""

import contextlib
import http.client
import importlib
import os
import pty
import time
from collections.abc import Callable
from functools import partial
from statistics import mean, median, stdev
from typing import Any

from benchmarks.bench import Bench, Failed
from benchmarks.cluster import Script, cluster, free_port
from benchmarks.job import Job
from benchmarks.results import Figures
from benchmarks.timing import Mark
from benchmarks.workloads import REFERENCE
from paramserver.monitor.reporter import Reporter
from paramserver.monitor.status import Monitor

BLOCK = 20


def _watched(steps: int) -> bool:
    return steps // BLOCK % 2 == 0


def _in_watched_blocks(method: Callable[..., None], monitor_of: Callable[[Any], Monitor]) -> Callable[..., None]:
    def gated(self: Any, *arguments: Any) -> None:
        if _watched(monitor_of(self).version):
            method(self, *arguments)

    return gated


def _alternate(terminal: int) -> None:
    """The processes are forked, so they inherit these changes."""
    construct = Reporter.__init__

    def in_terminal(*arguments: Any) -> None:
        os.environ["TERM"] = "xterm"
        os.dup2(terminal, 2)
        construct(*arguments)

    for owner, name, changed in (
        (Reporter, "__init__", in_terminal),
        (Reporter, "tick", _in_watched_blocks(Reporter.tick, lambda reporter: reporter._monitor)),
        (Monitor, "accepted", _in_watched_blocks(Monitor.accepted, lambda monitor: monitor)),
        (Monitor, "updated", _in_watched_blocks(Monitor.updated, lambda monitor: monitor)),
    ):
        setattr(owner, name, changed)


def _alternating(count: int) -> Figures:
    importlib.import_module("torch.utils.tensorboard")
    screen, terminal = pty.openpty()
    os.set_blocking(screen, False)
    _alternate(terminal)
    job, port = Job(REFERENCE, BLOCK * count, BLOCK), free_port()
    drawn, asked, asked_at = b"", 0, 0.0
    with cluster(job, Script({"page": port, "tensorboard": True}, join=True)) as running:

        def watch() -> bool:
            nonlocal drawn, asked, asked_at
            with contextlib.suppress(BlockingIOError):
                drawn += os.read(screen, 1 << 16)
            steps = running.launch.progress.steps
            if 0 < steps < job.steps - BLOCK and _watched(steps) and time.monotonic() - asked_at >= 1:
                with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=10)) as page:
                    page.request("GET", "/state.json")
                    page.getresponse().read()
                asked, asked_at = asked + 1, time.monotonic()
            return steps >= job.steps

        running.start_workers()
        running.launch.wait_until(watch, poll_seconds=0.1)
        ends = {mark.steps: mark.seconds for mark in map(Mark._make, running.recorded()["marks"])}
    if not (asked and b"samples/s" in drawn):
        raise Failed("The page was not asked, or the bar was not drawn, so there is nothing to report.")
    blocks = {block: (ends[(block + 1) * BLOCK] - ends[block * BLOCK]) / BLOCK for block in range(1, count)}
    # Against the mean of both neighbours, so that a drift in the machine's speed cancels.
    costs = [2 * blocks[block] / (blocks[block - 1] + blocks[block + 1]) - 1 for block in range(2, count - 1, 2)]
    unwatched = median(seconds for block, seconds in blocks.items() if block % 2)
    return {"ms": [1000 * unwatched], "added": mean(costs), "error": stdev(costs) / len(costs) ** 0.5}


def watching(bench: Bench) -> None:
    bench.measure({"join": partial(_alternating, bench.size(63, 7))})

"""How far the run is: a bar in a terminal, and an occasional line of the log anywhere else."""

import logging
import math
import os
import sys
import time
from collections.abc import Mapping
from typing import Any

from tqdm import tqdm

from paramserver.monitor import formatting, terminal
from paramserver.monitor.console import UNLISTED

log = logging.getLogger("paramserver")

REDRAW = 0.25
FIRST_LINE = 10.0
LINE_EVERY = 30.0

_SHORTEST_BAR = 16


class ProgressBar:
    def __init__(self) -> None:
        wanted = log.isEnabledFor(logging.INFO)
        self._in_terminal = wanted and terminal.make_room_for_bar()
        self._next: float | None = None if wanted else math.inf

    def due(self) -> bool:
        """Whether to call `show`. The time to the first line runs from the first call."""
        now = time.perf_counter()
        if self._next is None:
            self._next = now + (0 if self._in_terminal else FIRST_LINE)
        return now >= self._next

    def show(self, facts: list[str], done: float | None = None) -> None:
        self._next = time.perf_counter() + (REDRAW if self._in_terminal else LINE_EVERY)
        if not self._in_terminal:
            log.info("%s", ", ".join(facts if done is None else [f"{done:.0%}", *facts]), extra=UNLISTED)
            return
        try:
            width = (os.get_terminal_size(sys.stderr.fileno()).columns or 80) - 1
        except OSError:
            return
        terminal.draw_bar(bar(facts, done, width, unicode=sys.stderr.encoding.lower().startswith("utf")))

    def hide(self) -> None:
        if self._in_terminal:
            terminal.draw_bar("")


def bar(facts: list[str], done: float | None, width: int, *, unicode: bool) -> str:
    """A line that wrapped could not be erased, so it is never wider than `width`."""
    text = ", ".join(facts)
    if done is None:
        return text[:width]
    room = min(40, width - len(text) - 1)
    if room < _SHORTEST_BAR:
        return f"{done:4.0%} {text}"[:width]
    meter = tqdm.format_meter(done, 1, 0, ncols=room, ascii=not unicode, bar_format="{percentage:3.0f}%|{bar}|")
    return f"{meter} {text}"


def facts(status: Mapping[str, Any], workers: int, loss_label: str = "loss") -> list[str]:
    where = f"step {status['step']:,}" + (f"/{status['steps']:,}" if status["steps"] else "")
    if status["epochs"]:
        where = f"epoch {status['epoch'] + 1}/{status['epochs']}"
    elif (parallel := status.get("parallel")) and not status["step"]:
        calls = sum(each["spread"] + sum(each["whole"].values()) for each in parallel["targets"])
        where = f"update {status['version']:,}" if status["version"] else formatting.counted(calls, "call")
    found = [where]
    for loss in (status["latest_loss"], status.get("logged", {}).get("loss")):
        if loss is not None and math.isfinite(loss):
            found.append(f"{loss_label} {loss:.4g}")
            break
    if status["state"] == "waiting":
        return [*found, "waiting for workers"]
    if stalled := status.get("stalled"):
        return [*found, f"no update for {formatting.duration(stalled['seconds'])}"]
    if status["samples_per_second"]:
        found.append(f"{formatting.rate(status['samples_per_second'])} samples/s")
    found.append(formatting.counted(workers, "worker"))
    if workers and (spread := status.get("parallel", {}).get("spread")) is not None:
        found[-1] += f" with {spread:.0%} of the work"
    if status["seconds_left"] is not None:
        left = status["seconds_left"]
        found.append(f"{math.ceil(left)} s left" if left < 10 else f"{formatting.duration(left)} left")
    return found

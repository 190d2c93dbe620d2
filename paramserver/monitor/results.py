"""What a run has reached, from the end of its metrics.jsonl."""

from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from paramserver.monitor import lines
from paramserver.monitor.curves import label
from paramserver.monitor.lines import Line

AVERAGED = 100
"""One batch's loss is too noisy to compare. So it is the mean of the last tenth of the updates, up to this many."""


class Tail(NamedTuple):
    lines: list[Line]
    """Last first."""
    began: float | None
    """The time of the first line."""
    stamp: str
    """Changes when the file does."""
    problem: str | None = None

    @property
    def version(self) -> int:
        return self.lines[0].version if self.lines else 0

    def results(self, logged: Mapping[str, float | None]) -> dict[str, float | None]:
        """None stands for a figure that is not finite. `logged` is the record's, which may be a moment behind."""
        for line in reversed(self.lines):
            logged = {**logged, **line.logged} if line.logged else logged
        values: dict[str, list[float | None]] = {}
        recent = [line for line in self.lines if line.version >= self.version * 0.9]
        for line in recent:
            own = {} if line.own_loss is None else {"loss": line.loss}
            for name, value in (own | line.metrics).items():
                values.setdefault(name, []).append(value)
        means = {name: _mean(each) for name, each in values.items()}
        # Under `parallel` the training loss is the logged one, and is as noisy.
        losses = [line.logged["loss"] for line in recent if line.logged and "loss" in line.logged]
        if losses and "loss" not in means:
            logged = {**logged, "loss": _mean(losses)}
        first: dict[str, float | None] = {"loss": None} if "loss" in means or "loss" in logged else {}
        return first | {label(name, means): value for name, value in logged.items()} | means


def _mean(values: list[float | None]) -> float | None:
    return None if None in values else sum(filter(None, values)) / len(values)


def stamp(path: Path) -> str:
    try:
        found = path.stat()
    except OSError:
        return ""
    return f"{found.st_size}-{found.st_mtime_ns}"


def tail(directory: Path) -> Tail:
    path = directory / lines.NAME
    now = stamp(path)
    try:
        with path.open("rb") as file:
            first = lines.parse(file.readline(lines.LONGEST))
            last = [line for _, _, line in islice(lines.backwards(file), AVERAGED)]
    except FileNotFoundError:
        return Tail([], None, now)
    except OSError as error:
        return Tail([], None, now, f"{path} cannot be read ({error.strerror}).")
    problem = None
    if not all(last[1:]):
        problem = f"{path} has lines that are not a run's. They are left out."
    elif not all(last):
        problem = f"The last line of {path} is cut off. It is left out."
    return Tail(list(filter(None, last)), first.time if first else None, now, problem)

"""What a run has reached, from the end of its metrics.jsonl."""

from collections.abc import Mapping, Sequence
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

from paramserver.monitor import lines
from paramserver.monitor.curves import label
from paramserver.monitor.lines import Line

AVERAGED = 100
"""One batch's loss is too noisy to compare. So it is the mean of the last tenth of the updates, up to this many."""

OFTEN = 5
"""A figure that was logged this often in those updates is taken to be one batch's, as the loss is."""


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
        recent = self._recent()
        for line in recent:
            own = {} if line.own_loss is None else {"loss": line.loss}
            for name, value in (own | line.metrics).items():
                values.setdefault(name, []).append(value)
        means = {name: _mean(each) for name, each in values.items()}
        logged = {**logged, **self.logged_means()}
        first: dict[str, float | None] = {"loss": None} if "loss" in means or "loss" in logged else {}
        return first | {label(name, means): value for name, value in logged.items()} | means

    def _recent(self) -> list[Line]:
        return [line for line in self.lines if line.version >= self.version * 0.9]

    def logged_means(self) -> dict[str, float | None]:
        """Of the figures that are as noisy as the loss. One that only rises or falls, as a learning rate, is not."""
        recent, history, means = self._recent(), _logged(self.lines), {}
        for name, values in _logged(recent).items():
            is_loss = name == "loss" and all(line.own_loss is None for line in recent)
            if is_loss or (len(values) >= min(OFTEN, len(recent)) and None not in values and _wavers(history[name])):
                means[name] = _mean(values)
        return means


def _logged(group: Sequence[Line]) -> dict[str, list[float | None]]:
    found: dict[str, list[float | None]] = {}
    for line in group:
        for name, value in (line.logged or {}).items():
            found.setdefault(name, []).append(value)
    return found


def _wavers(logged: Sequence[float | None]) -> bool:
    values = [value for value in logged if value is not None]
    return len({before < after for before, after in pairwise(values) if before != after}) > 1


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

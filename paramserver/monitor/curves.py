"""Every figure over a whole run, in bounded memory.

metrics.jsonl is cut into spans of equally many lines. A span keeps each figure's mean and extremes, so no spike is
lost, and neighbours merge as the run grows. The run saves its spans, which spares a reader all but the file's end. They
are only a cache: each names the line that it ends on, and counts only while that line is there.
"""

import contextlib
import threading
import zlib
from collections.abc import Callable, Collection, Sequence
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from paramserver.monitor import lines
from paramserver.monitor.lines import Line

POINTS = 400
"""The most spans."""

NAMES = 512
"""Figures beyond these stay in the file, and get no curve."""

SUMMARY = "metrics.summary"

QUICK = 1 << 19
"""Bytes of lines that are read in a few milliseconds."""

_FORMAT = 1


class Point(msgspec.Struct, array_like=True, gc=False):
    """The finite values of one figure in one span."""

    count: int
    mean: float
    low: float
    low_at: int
    high: float
    high_at: int
    first: int
    last: int
    first_time: float
    last_time: float

    @classmethod
    def of(cls, group: Sequence[Line], values: list[Any]) -> "Point | None":
        if None in values:
            group = [line for line, value in zip(group, values, strict=True) if value is not None]
            values = [value for value in values if value is not None]
        if not values:
            return None
        low, high, first, last = min(values), max(values), group[0], group[-1]
        extremes = low, group[values.index(low)].version, high, group[values.index(high)].version
        mean = min(high, max(low, sum(values) / len(values)))
        return cls(len(values), mean, *extremes, first.version, last.version, first.time, last.time)

    def then(self, later: "Point") -> "Point":
        count = self.count + later.count
        mean = self.mean * (self.count / count) + later.mean * (later.count / count)
        lower, higher = later if later.low < self.low else self, later if later.high > self.high else self
        extremes = lower.low, lower.low_at, higher.high, higher.high_at
        return Point(count, mean, *extremes, self.first, later.last, self.first_time, later.last_time)


Place = tuple[int | None, int, float]
"""A line's epoch, version and time."""


class Interval(msgspec.Struct, array_like=True, gc=False):
    count: int
    stepped: dict[str, Point]
    """The loss, and the keywords of `run.step`."""
    logged: dict[str, Point]
    latest: dict[str, tuple[int, float | None]]
    """The version and value of each logged figure, finite or not."""
    last: Place
    epoch_end: Place | None
    """The first that shows in this span."""
    end: int = 0
    seal: tuple[int, int] = (0, 0)
    """The length and the checksum of the line before `end`."""

    def then(self, later: "Interval") -> "Interval":
        def joined(ours: dict[str, Point], theirs: dict[str, Point]) -> dict[str, Point]:
            return ours | {name: ours[name].then(point) if name in ours else point for name, point in theirs.items()}

        figures = joined(self.stepped, later.stepped), joined(self.logged, later.logged), self.latest | later.latest
        epoch_end = self.epoch_end or later.epoch_end
        return Interval(self.count + later.count, *figures, later.last, epoch_end, later.end, later.seal)


class _Summary(msgspec.Struct):
    format: int
    width: int
    spans: list[Interval]


def label(logged: str, stepped: Collection[str]) -> str:
    """What a logged figure is called beside those of `run.step`."""
    return f"{logged} (logged)" if logged in stepped else logged


class Curves:
    """Any thread may use it. A file that cannot be read counts as empty."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._lock = threading.Lock()
        self._spans: list[Interval] = []
        self._width = 1
        with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
            saved = msgspec.msgpack.decode((directory / SUMMARY).read_bytes(), type=_Summary)
            if saved.format == _FORMAT and saved.width > 0:
                self._spans, self._width = saved.spans, saved.width
        self._names = {name for span in self._spans for name in (*span.stepped, *span.latest)}
        self._saved = self._read = self._spans[-1].end if self._spans else 0

    def advance(self) -> bool:
        """Read a little more of the file. False once there is no more."""
        with self._lock, contextlib.suppress(OSError), (self._directory / lines.NAME).open("rb") as file:
            return self._advance(file, _last_line(file)[0])
        return False

    def catch_up(self) -> None:
        while self.advance():
            pass

    def _advance(self, file: BinaryIO, end: int) -> bool:
        """`end` is where the last line starts. That one can still gain logged figures."""
        self._drop_rewritten(file, end)
        start = file.seek(self._read)
        block = file.read(max(0, min(QUICK, end - start)))
        texts = block.split(b"\n")
        # With no newline in a whole block, it is all damage.
        beyond = start + len(block) - (len(texts[-1]) if texts[1:] else 0)
        texts.pop()
        done = 0
        while done < len(texts):
            room = self._width - self._spans[-1].count if self._spans else 0
            group = texts[done : done + (room if room > 0 else self._width)]
            done, start = done + len(group), start + sum(map(len, group)) + len(group)
            if sound := list(filter(None, map(lines.parse, group))):
                span = self._span(sound, self._spans)
                span.end, span.seal = start, (len(group[-1]) + 1, zlib.crc32(group[-1] + b"\n"))
                self._spans.append(self._spans.pop().then(span) if room > 0 else span)
            if len(self._spans) >= POINTS and self._spans[-1].count >= self._width:
                pairs = zip(self._spans[::2], self._spans[1::2], strict=False)
                self._spans[: len(self._spans) // 2 * 2] = [first.then(second) for first, second in pairs]
                self._width *= 2
        self._read = beyond
        return bool(block) and beyond < end

    def _drop_rewritten(self, file: BinaryIO, end: int) -> None:
        """A resumed run drops the lines after its checkpoint, and writes others in their place."""
        count = len(self._spans)
        while self._spans:
            span = self._spans[-1]
            file.seek(max(0, span.end - span.seal[0]))
            if span.end <= end and zlib.crc32(file.read(span.seal[0])) == span.seal[1]:
                break
            self._spans.pop()
        if len(self._spans) < count or self._read > end:
            self._read = self._spans[-1].end if self._spans else 0
            self._saved = min(self._saved, self._read)
            self._width = max((span.count for span in self._spans), default=1)

    def _span(self, group: Sequence[Line], earlier: Sequence[Interval]) -> Interval:
        logging = [line for line in group if line.logged]
        latest = {name: (line.version, value) for line in logging for name, value in (line.logged or {}).items()}
        latest = {name: latest[name] for name in self._admitted(latest)}
        logged = {name: Point.of(logging, [(line.logged or {}).get(name) for line in logging]) for name in latest}
        losses = [line.own_loss for line in group] if logging else [line.loss for line in group]
        stepped = {"loss": Point.of(group, losses)}
        for name in self._admitted({name: None for line in group for name in line.metrics}):
            stepped[name] = Point.of(group, [line.metrics.get(name) for line in group])
        ends = (_place(line) for line, following in pairwise(group) if line.epoch != following.epoch)
        epoch_end = earlier[-1].last if earlier and earlier[-1].last[0] != group[0].epoch else None
        if not epoch_end and group[0].epoch != group[-1].epoch:
            epoch_end = next(ends)
        return Interval(len(group), _present(stepped), _present(logged), latest, _place(group[-1]), epoch_end)

    def _admitted(self, names: Collection[str]) -> list[str]:
        self._names.update(islice((name for name in names if name not in self._names), NAMES - len(self._names)))
        return [name for name in names if name in self._names]

    def save(self, least: int = QUICK) -> None:
        """Only if that spares a reader `least` bytes. The run alone calls this."""
        self.catch_up()
        with self._lock, contextlib.suppress(OSError):
            if self._read - self._saved >= least:
                partial = self._directory / f"{SUMMARY}.new"
                partial.write_bytes(msgspec.msgpack.encode(_Summary(_FORMAT, self._width, self._spans)))
                partial.replace(self._directory / SUMMARY)
                self._saved = self._read

    def _all(self) -> tuple[list[Interval], bool]:
        """The spans up to the last line, and whether a sample stands in for a part that is yet to be read."""
        with self._lock, contextlib.suppress(OSError), (self._directory / lines.NAME).open("rb") as file:
            end, last = _last_line(file)
            self._drop_rewritten(file, end)
            sampled = end - self._read > QUICK
            if not sampled:
                self._advance(file, end)
            spans = list(self._spans)
            rest = lines.sample(file, self._read, end, POINTS * (end - self._read) // end + 1) if sampled else []
            for line in (*rest, last) if last else rest:
                spans.append(self._span([line], spans))
            return spans, sampled
        return [], False

    def latest_logged(self) -> dict[str, tuple[int, float | None]]:
        self.catch_up()
        return {name: latest for span in self._all()[0] for name, latest in span.latest.items()}

    def describe(self, elapsed: Callable[[float], float]) -> dict[str, Any]:
        """For the page. `elapsed` turns a line's time into seconds of the run."""
        spans, sampled = self._all()
        stepped: dict[str, list[Point]] = {}
        logged: dict[str, list[Point]] = {}
        for span in spans:
            for curves, points in ((stepped, span.stepped), (logged, span.logged)):
                for name, point in points.items():
                    curves.setdefault(name, []).append(point)

        def row(point: Point) -> list[float]:
            seconds = round((elapsed(point.first_time) + elapsed(point.last_time)) / 2, 3)
            if point.count == 1:
                return [point.first, seconds, point.mean]
            spread = [point.first, point.last, point.low, point.low_at, point.high, point.high_at]
            return [(point.first + point.last) // 2, seconds, point.mean, *spread]

        named = [(name, False, points) for name, points in stepped.items()]
        named += [(label(name, stepped), True, points) for name, points in logged.items()]
        ends = [span.epoch_end for span in spans if span.epoch_end and not sampled]
        return {
            "sampled": sampled,
            "epochs": [(epoch, version, elapsed(time)) for epoch, version, time in ends if epoch is not None],
            "curves": [
                {"name": name, "logged": kind, "points": list(map(row, points))} for name, kind, points in named
            ],
        }


def _place(line: Line) -> Place:
    return line.epoch, line.version, line.time


def _present(points: dict[str, Point | None]) -> dict[str, Point]:
    return {name: point for name, point in points.items() if point}


def _last_line(file: BinaryIO) -> tuple[int, Line | None]:
    """Where the last sound line starts. Behind much damage there counts as none."""
    found = ((start, line) for start, _, line in islice(lines.backwards(file), 100) if line)
    return next(found, (lines.size(file), None))

"""One line of JSON for each update, in the run directory, and TensorBoard's events if they are asked for."""

import contextlib
import importlib.util
import io
import logging
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from paramserver.monitor import lines
from paramserver.monitor.curves import label
from paramserver.monitor.formatting import to_json
from paramserver.monitor.lines import Line
from paramserver.protocol.errors import UsageError

log = logging.getLogger("paramserver")

BOARD = "tensorboard"

_DRAW_EVERY = 1.0
"""Seconds. TensorBoard's writer has a thread, and waking it for each update costs more than the events do."""


def check(*, tensorboard: bool) -> None:
    if tensorboard and not importlib.util.find_spec("tensorboard"):
        raise UsageError("--tensorboard needs the tensorboard package. Run: pip install tensorboard")


class Metrics:
    """An update's line is written before any checkpoint that holds it, so a resumed run leaves no gap.

    Readers count on one line for each version, so figures that are logged later are added to the last line in place.
    """

    def __init__(self, directory: Path, version: int, tensorboard: bool) -> None:
        """Lines after `version` are dropped: those updates were lost, and will be made again."""
        self.path = directory / lines.NAME
        self.last: Line | None = None
        self._start = 0
        """Where the last line starts."""
        self._written = b""
        """The last line as the file has it."""
        self._file: io.FileIO | None = None
        self._changed = self._warned = False
        self._board: Any = None
        self._undrawn: list[tuple[int, float, Mapping[str, float], bool]] = []
        self._stepped: set[str] = set()
        self._board_from = version + 1 if tensorboard else None
        with contextlib.suppress(OSError), self.path.open("r+b") as file:
            for start, end, line in lines.backwards(file):
                if line and line.version <= version:
                    self._start, self.last = file.seek(start), line
                    self._written = file.read(end - start)
                    break
            file.truncate(self._start + len(self._written))

    def write(self, version: int, epoch: int | None, samples: int, values: Mapping[str, float], when: float) -> None:
        """A line with no loss waits for the next line or for `flush`, since the script may be about to log one."""
        metrics: dict[str, float | None] = {name: value for name, value in values.items() if name != "loss"}
        self._begin(Line(version, epoch, round(when, 3), samples, values.get("loss"), metrics))
        self._queue(version, when, values, logged=False)
        if "loss" in values:
            self.flush()

    def log(self, version: int, figures: Mapping[str, float]) -> None:
        now, line = time.time(), self.last
        if not line or line.version != version:
            line = Line(version, line.epoch if line else 0, round(now, 3), 0, None, {})
            self._begin(line)
        if "loss" in figures and (line.loss is None or line.own_loss is None):
            line.loss = figures["loss"] if math.isfinite(figures["loss"]) else None
        line.logged, self._changed = {**(line.logged or {}), **figures}, True
        self._queue(version, now, figures, logged=True)
        if self._written:
            self.flush()

    def _begin(self, line: Line) -> None:
        self.flush()
        self._start += len(self._written)
        self.last, self._written, self._changed = line, b"", True

    def _queue(self, version: int, when: float, values: Mapping[str, float], *, logged: bool) -> None:
        if self._board_from is not None:
            self._undrawn.append((version, when, values, logged))

    def flush(self) -> None:
        try:
            if self.last and self._changed:
                fields = msgspec.structs.asdict(self.last)
                if not self.last.logged:
                    del fields["logged"]
                self._put(f"{to_json(fields)}\n".encode())
                self._changed = False
            if self._undrawn and abs(time.time() - self._undrawn[0][1]) >= _DRAW_EVERY:
                self._draw()
        except OSError as error:
            if not self._warned:
                log.warning("Cannot write metrics to %s (%s). Training goes on.", self.path.parent, error.strerror)
            self._warned = True

    def _put(self, text: bytes) -> None:
        if self._file is None:
            self.path.touch()
            self._file = self.path.open("r+b", buffering=0)
        # Someone may have emptied the file to make room.
        if (size := self._file.seek(0, io.SEEK_END)) != self._start + len(self._written):
            self._start, self._written = size, b""
        try:
            self._file.seek(self._start)
            # A full disk takes what fits, and refuses only the next write.
            done = 0
            while done < len(text):
                done += self._file.write(text[done:])
        except OSError:
            self._file.truncate(self._start + len(self._written))
            self._file.seek(self._start)
            self._file.write(self._written)
            raise
        if len(text) < len(self._written):
            self._file.truncate()
        self._written = text

    def _draw(self) -> None:
        undrawn, self._undrawn = self._undrawn, []
        self._stepped.update(name for _, _, values, logged in undrawn if not logged for name in values)
        try:
            if not self._board:
                from torch.utils.tensorboard import SummaryWriter

                folder = str(self.path.with_name(BOARD))
                self._board = SummaryWriter(folder, purge_step=self._board_from, max_queue=1000, flush_secs=5)
            for version, when, values, logged in undrawn:
                for name, value in values.items():
                    self._board.add_scalar(label(name, self._stepped) if logged else name, value, version, when)
        except OSError:
            # Its writer does not recover from a failure.
            self._board = self._board_from = None
            raise

    def close(self) -> None:
        self.flush()
        with contextlib.suppress(OSError):
            if self._file:
                self._file.close()
            if self._undrawn:
                self._draw()
            if self._board:
                self._board.close()

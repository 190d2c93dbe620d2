"""One line of JSON for each update, in the run directory, and TensorBoard's events if they are asked for."""

import contextlib
import importlib.util
import json
import logging
import mmap
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from paramserver.monitor.formatting import to_json
from paramserver.monitor.status import Update
from paramserver.protocol.errors import UsageError
from paramserver.protocol.tensors.average import LOSS

log = logging.getLogger("paramserver")

_DRAW_EVERY = 1.0
"""Seconds. TensorBoard's writer has a thread, and waking it for each update costs more than the events do."""


class Metrics:
    """Each line is written before any checkpoint that holds its update, so a resumed run leaves no gap."""

    def __init__(self, directory: Path, version: int, tensorboard: bool) -> None:
        """Lines after `version` are dropped: those updates were lost, and will be made again."""
        if tensorboard and not importlib.util.find_spec("tensorboard"):
            raise UsageError("--tensorboard needs the tensorboard package. Run: pip install tensorboard")
        self.path = directory / "metrics.jsonl"
        self._file: int | None = None
        self._size = 0
        self._warned = False
        self._board: Any = None
        self._undrawn: list[tuple[int, float, dict[str, float]]] = []
        self._board_from = version + 1 if tensorboard else None
        with contextlib.suppress(OSError, ValueError), self._mapped() as lines:
            self._size = _end_of_version(lines, version)
        with contextlib.suppress(OSError):
            os.truncate(self.path, self._size)

    @contextlib.contextmanager
    def _mapped(self) -> Iterator[mmap.mmap]:
        with self.path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as lines:
            yield lines

    def earlier(self, most: int) -> list[tuple[int, dict[str, float]]]:
        """Evenly spaced versions from before a resume, with their values. A long file is not read whole."""
        found: dict[int, dict[str, float]] = {}
        with contextlib.suppress(OSError, ValueError), self._mapped() as lines:
            for part in range(most):
                lines.seek(lines.rfind(b"\n", 0, len(lines) * part // most) + 1)
                with contextlib.suppress(ValueError, LookupError, TypeError):
                    line = json.loads(lines.readline())
                    values = {LOSS: line[LOSS], **line["metrics"]}
                    found[int(line["version"])] = {name: v for name, v in values.items() if isinstance(v, float)}
        return list(found.items())

    def write(self, update: Update) -> None:
        loss, metrics, now = update.totals.loss, update.totals.metrics, time.time()
        line = {"version": update.version, "epoch": update.epoch, "time": round(now, 3)}
        line |= {"samples": update.samples, LOSS: loss}
        try:
            self._append(f"{to_json({**line, 'metrics': metrics})}\n".encode())
            if self._board_from is not None:
                self._undrawn.append((update.version, now, {LOSS: loss, **metrics}))
                if abs(now - self._undrawn[0][1]) >= _DRAW_EVERY:
                    self._draw()
        except OSError as error:
            if not self._warned:
                log.warning(
                    "Cannot write metrics to %s (%s). Training goes on. Make room.", self.path.parent, error.strerror
                )
            self._warned = True

    def _append(self, line: bytes) -> None:
        if self._file is None:
            self._file = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        try:
            # A full disk takes what fits, and refuses only the next write.
            written = 0
            while written < len(line):
                written += os.write(self._file, line[written:])
        except OSError:
            if written:
                os.ftruncate(self._file, self._size)
            raise
        self._size += len(line)

    def _draw(self) -> None:
        undrawn, self._undrawn = self._undrawn, []
        try:
            if not self._board:
                from torch.utils.tensorboard import SummaryWriter

                folder = str(self.path.with_name("tensorboard"))
                self._board = SummaryWriter(folder, purge_step=self._board_from, max_queue=1000, flush_secs=5)
            for version, when, values in undrawn:
                for name, value in values.items():
                    self._board.add_scalar(name, value, version, when)
        except OSError:
            # Its writer does not recover from a failure.
            self._board = self._board_from = None
            raise

    def close(self) -> None:
        with contextlib.suppress(OSError):
            if self._file is not None:
                os.close(self._file)
            if self._undrawn:
                self._draw()
            if self._board:
                self._board.close()


def _end_of_version(lines: mmap.mmap, version: int) -> int:
    """Where the last whole line with at most this version ends."""
    end = lines.rfind(b"\n", 0) + 1
    while end:
        start = lines.rfind(b"\n", 0, end - 1) + 1
        with contextlib.suppress(ValueError, LookupError, TypeError):
            if json.loads(lines[start:end])["version"] <= version:
                break
        end = start
    return end

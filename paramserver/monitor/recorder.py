"""Writes what a run leaves to be read later: its metrics, their summary and its record."""

import contextlib
import logging
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from paramserver.monitor import figures, record, results
from paramserver.monitor.curves import Curves
from paramserver.monitor.metrics import Metrics
from paramserver.monitor.record import Ending, Event, Record
from paramserver.monitor.redaction import HIDDEN, Redactor
from paramserver.protocol import system
from paramserver.protocol.errors import UsageError
from paramserver.protocol.text import printable
from paramserver.settings import Settings

log = logging.getLogger("paramserver")

EVENTS = 200
STARTS = 100
"""The latest of each are kept."""

_SUMMARIZE_EVERY = 10.0
_PLACEHOLDERS = {"--token": "TOKEN", "--trust": "KEY"}


class Recorder:
    """It adds no file before `start`, so a run that cannot begin leaves none."""

    def __init__(self, directory: Path, version: int, settings: Settings) -> None:
        self.directory, self._settings = directory, settings
        self.version = version
        self.status: Callable[[], dict[str, Any] | None] = lambda: None
        self.collect: Callable[[], None] = lambda: None
        """Passes on the updates that `update` has not had yet."""
        self.lock = threading.RLock()
        try:
            self._earlier, self._damage = record.read(directory), None
        except record.DamagedRecord as damage:
            self._earlier, self._damage = None, damage
        self._metrics = Metrics(directory, version, settings.tensorboard)
        self.curves = Curves(directory)
        self.logged = {name: value for name, (_, value) in self.curves.latest_logged().items()}
        self._events = deque(self._earlier.events if self._earlier else [], maxlen=EVENTS)
        self._starts = self._earlier.starts[1 - STARTS :] if self._earlier else []
        self._worker_command: str | None = None
        self._warned = False
        self._closing = threading.Event()
        self._thread: threading.Thread | None = None
        self._lines: deque[tuple[float, bool, str]] = deque(maxlen=EVENTS)
        """Of the log, and not yet among the events. The secrets to hide are known only from `start`."""
        again = " again" if self._earlier or version else ""
        self._event(f"Started{again}" + (f", at update {version:,}." if again else "."))
        # A filter sees each line as a handler would, without counting as the program's own logging set-up.
        log.addFilter(self._note)

    def start(self, secrets: Iterable[str] = (), worker_command: Sequence[str] = ()) -> None:
        commands = [sys.orig_argv, sys.argv, worker_command]
        self._redactor = Redactor([*secrets, self._settings.token or ""], commands)
        if worker_command:
            self._worker_command = system.command_line(self._redactor.command(worker_command))
            for flag, word in _PLACEHOLDERS.items():
                for given in (f'{flag} "{HIDDEN}"', f'"{flag}={HIDDEN}"'):
                    self._worker_command = self._worker_command.replace(given, f"{flag} {word}", 1)
        if self._earlier and not self._starts[-1].ending:
            self._starts[-1].ending = Ending("killed", "It ended without a word.", self._earlier.written)
        self._starts.append(record.this_start(self.version, self._seconds_so_far(), self._settings, self._redactor))
        if self._damage:
            with contextlib.suppress(OSError):
                aside = (self.directory / record.NAME).replace(self.directory / f"{record.NAME}.damaged")
                log.warning("%s It is now %s, and a new record begins.", self._damage, aside.name)
        figures.takers.append(self._log)
        self._write()
        self._thread = threading.Thread(target=self._keep_current, name="paramserver-record", daemon=True)
        self._thread.start()

    def _seconds_so_far(self) -> float:
        if not (last := self._metrics.last):
            return 0.0
        if self._earlier:
            return self._earlier.elapsed(last.time)
        return last.time - (results.tail(self.directory).began or last.time)

    def _note(self, line: logging.LogRecord) -> bool:
        if not hasattr(line, "unlisted"):
            self._event(line.getMessage(), warning=line.levelno >= logging.WARNING)
        return True

    def _event(self, text: str, *, warning: bool = False) -> None:
        self._lines.append((time.time(), warning, text))

    def _current_events(self) -> list[Event]:
        with self.lock:
            while self._lines:
                when, warning, text = self._lines.popleft()
                self._events.append(Event(record.moment(when), warning, printable(self._redactor.text(text))))
            return list(self._events)

    def update(self, version: int, epoch: int | None, samples: int, values: Mapping[str, float], when: float) -> None:
        with self.lock:
            self.version = version
            self._metrics.write(version, epoch, samples, values, when)

    def _log(self, values: dict[str, float]) -> None:
        with self.lock:
            if len(logged := self.logged | values) > figures.NAMES:
                raise UsageError(
                    f"A run can log {figures.NAMES} names, and {list(logged)[-1]!r} is one too many. "
                    "Log the same names each time, with no step or epoch in them."
                )
            self.collect()
            self.logged = logged
            self._metrics.log(self.version, values)

    def flush(self) -> None:
        with self.lock:
            self.collect()
            self._metrics.flush()

    def record(self, tail: results.Tail) -> Record:
        """As of now. Any thread may ask."""
        status, start = self.status(), self._starts[-1]
        workers = [*status["departed"], *status["workers"]] if status else []
        listed = [{key: worker[key] for key in ("id", "name", "remote", "samples")} for worker in workers]
        return Record(
            format=record.FORMAT,
            written=record.moment(),
            results=tail.results(self.logged),
            starts=[*self._starts[:-1], msgspec.structs.replace(start, workers=listed)],
            events=self._current_events(),
            logged=self.logged,
            status=status and self._redacted(status),
            worker_command=self._worker_command,
        )

    def _redacted(self, value: Any) -> Any:
        """Its sentences quote what workers raised. Single words are keys and names, which readers depend on."""
        if isinstance(value, dict):
            return {self._redacted(key): self._redacted(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(self._redacted, value))
        return self._redactor.text(value) if isinstance(value, str) and " " in value else value

    def _write(self, *, last: bool = False) -> None:
        try:
            record.write(self.directory, self.record(results.tail(self.directory)), last=last)
        except OSError as error:
            # The next try is a moment away, and on Windows a reader is enough to make one fail.
            if last:
                log.warning("Cannot write %s (%s).", self.directory / record.NAME, error.strerror)

    def _keep_current(self) -> None:
        summarized, version = time.perf_counter(), None
        while not self._closing.wait(record.WRITE_EVERY):
            with self.lock:
                self.collect()
                # While updates keep coming, each writes the line before it.
                if version == self.version:
                    self._metrics.flush()
                version = self.version
            self._write()
            if time.perf_counter() - summarized >= _SUMMARIZE_EVERY:
                self.curves.save()
                summarized = time.perf_counter()

    def close(self, error: BaseException | None) -> None:
        """`error` is what ended the script, if it did not finish."""
        log.removeFilter(self._note)
        if self._thread:
            with contextlib.suppress(ValueError):
                figures.takers.remove(self._log)
            self._closing.set()
            self._thread.join()
        self.flush()
        self._metrics.close()
        if self._thread:
            ending = self._starts[-1].ending = record.ending_for(error, self._redactor)
            self._event(f"{ending.state.title()}. {ending.reason}", warning=ending.state != "finished")
            self._write(last=True)
            self.curves.save()

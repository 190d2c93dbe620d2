"""Writes what a run leaves to be read later: its metrics, their summary and its record."""

import contextlib
import logging
import math
import shutil
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from paramserver.monitor import earlier, endings, figures, journal, metrics, record, results
from paramserver.monitor.curves import Curves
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

    def __init__(
        self, directory: Path, version: int, settings: Settings, *, resumable: bool = True, since: int | None = None
    ) -> None:
        """At `version` 0 it is a new run, whatever the directory holds. `since` is a mark in the journal."""
        metrics.check(tensorboard=settings.tensorboard)
        self.directory, self._settings = directory, settings
        self.version, self._resumable, self._resumed = version, resumable, version > 0
        self.status: Callable[[], dict[str, Any] | None] = lambda: None
        self.collect: Callable[[], None] = lambda: None
        """Passes on the updates that `update` has not had yet."""
        self.waits: Callable[[], list[tuple[float, float]]] = list
        self.lock = threading.RLock()
        self._heard = journal.mark() if since is None else since
        self._read_earlier()
        self._aside = earlier.make_room(directory, version, resumable=resumable)
        self._read_earlier()
        self._found_board = (directory / metrics.BOARD).exists()
        self._metrics = metrics.Metrics(directory, version, settings.tensorboard)
        self.curves = Curves(directory)
        self.logged = {name: value for name, (_, value) in self.curves.latest_logged().items()}
        self._events = deque(self._earlier.events if self._earlier else [], maxlen=EVENTS)
        self._starts = self._earlier.starts[1 - STARTS :] if self._earlier else []
        self._worker_command: str | None = None
        self._warned = False
        self._closing = threading.Event()
        self._thread: threading.Thread | None = None
        self._script = endings.ScriptFrame()

    def _read_earlier(self) -> None:
        """The directory is this process's now, so a start that has no ending was killed."""
        self._earlier: Record | None = None
        self._damage: record.DamagedRecord | None = None
        try:
            self._earlier = record.read(self.directory)
        except record.DamagedRecord as damage:
            self._damage = damage
        if self._earlier and not self._earlier.starts[-1].ending:
            self._earlier = self._earlier.killed()
            with contextlib.suppress(OSError):
                record.write(self.directory, self._earlier)

    def start(self, secrets: Iterable[str] = (), worker_command: Sequence[str] = ()) -> None:
        commands = [sys.orig_argv, sys.argv, worker_command]
        self._redactor = Redactor([*secrets, self._settings.token or ""], commands)
        if worker_command:
            self._worker_command = system.command_line(self._redactor.command(worker_command))
            for flag, word in _PLACEHOLDERS.items():
                for given in (f'{flag} "{HIDDEN}"', f'"{flag}={HIDDEN}"'):
                    self._worker_command = self._worker_command.replace(given, f"{flag} {word}", 1)
        self._starts.append(record.this_start(self.version, self._seconds_so_far(), self._settings, self._redactor))
        began = min([time.time(), *(line.time for line in journal.since(self._heard))])
        self._event(f"Started again, at update {self.version:,}." if self.version else "Started.", when=began)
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

    def _event(self, text: str, *, warning: bool = False, when: float | None = None) -> None:
        self._events.append(Event(record.moment(when), warning, printable(self._redactor.text(text))))

    def _current_events(self) -> list[Event]:
        with self.lock:
            for line in [] if self._starts[-1].ending else journal.since(self._heard):
                self._heard = max(self._heard, line.number)
                self._event(line.text, warning=line.warning, when=line.time)
            return list(self._events)

    def update(self, version: int, epoch: int | None, samples: int, values: Mapping[str, float], when: float) -> None:
        with self.lock:
            self.version = version
            self._metrics.write(version, epoch, samples, values, when)
        self.tell_of_earlier()

    def tell_of_earlier(self) -> None:
        """Not before it is certain that this start will not resume that run after all."""
        aside, self._aside = self._aside, None
        if aside and not self._resumed:
            log.info("This start resumes nothing, so it is a new run. The figures of the one before are in %s.", aside)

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
        if not (self._warned or math.isfinite(values.get("loss", 0.0))):
            self._warned = True
            log.warning("The loss that the script logged at update %d is %s.", self.version, values["loss"])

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
            starts=[*self._starts[:-1], msgspec.structs.replace(start, workers=listed, waits=self.waits())],
            events=self._current_events(),
            logged=self.logged,
            status=status and self._redacted(status),
            worker_command=self._worker_command,
            resumable=self._resumable,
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

    def _stop(self) -> None:
        if self._thread:
            with contextlib.suppress(ValueError):
                figures.takers.remove(self._log)
            self._closing.set()
            self._thread.join()
        self.flush()
        self._metrics.close()

    def withdraw(self) -> bool:
        """In place of `close`, if it has made no update and has no checkpoint: leave the directory as it was found."""
        self.flush()
        if self.version or self._resumable:
            return False
        self._stop()
        with contextlib.suppress(OSError):
            for name in earlier.FILES:
                (self.directory / name).unlink(missing_ok=True)
        if not self._found_board:
            shutil.rmtree(self.directory / metrics.BOARD, ignore_errors=True)
        if self._aside:
            earlier.bring_back(self._aside)
        return True

    def close(self, error: BaseException | None) -> None:
        """`error` is what ended the script, if it did not finish."""
        self._stop()
        if not self._thread:
            return
        self.tell_of_earlier()
        state, reason = endings.of(error, self._script)
        if diverged := self.record(results.tail(self.directory)).not_finite():
            state, reason = "failed" if state in ("finished", "exited") else state, f"{diverged} {reason}"
        self._starts[-1].ending = Ending(state, printable(self._redactor.text(reason)), record.moment())
        self._event(f"{state.title()}. {reason}", warning=state not in ("finished", "exited"))
        self._write(last=True)
        self.curves.save()

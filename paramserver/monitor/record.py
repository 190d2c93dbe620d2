"""The file in which a run directory describes itself. docs/monitoring.md lists its keys."""

import dataclasses
import math
import os
import platform
import socket
import sys
import time
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec

from paramserver.monitor import endings
from paramserver.monitor.redaction import Redactor, names_a_secret
from paramserver.protocol import system
from paramserver.protocol.errors import Error
from paramserver.protocol.release import RELEASE
from paramserver.protocol.text import printable
from paramserver.settings import Settings

NAME = "run-record.json"

FORMAT = 2
"""Of the run directory. Format 1 has no record."""

WRITE_EVERY = 2.0
"""Seconds. A record that has no ending and is much older than this is of a run that has died."""


class DamagedRecord(Error):
    pass


class Ending(msgspec.Struct):
    state: str
    """finished, failed, stopped, killed or exited."""
    reason: str
    time: datetime


class Event(msgspec.Struct):
    time: datetime
    warning: bool
    text: str


class Start(msgspec.Struct):
    """One process's time as the run's server."""

    time: datetime
    version: int
    seconds_before: float
    """What the run had taken to reach that version."""
    command: list[str]
    script: str
    arguments: list[str]
    folder: str
    settings: dict[str, Any]
    versions: dict[str, str]
    host: str
    process: int
    workers: list[dict[str, Any]] = []
    waits: list[tuple[float, float]] = []
    """From when to when it could not train."""
    ending: Ending | None = None


class Record(msgspec.Struct):
    format: int
    written: datetime
    results: dict[str, float | None]
    starts: list[Start]
    events: list[Event]
    logged: dict[str, float | None]
    status: dict[str, Any] | None
    worker_command: str | None
    resumable: bool = True
    """False for a run whose script has not called `join`, and which has no checkpoint of ours."""

    def elapsed(self, when: float) -> float:
        """Seconds of the run at this time, without those for which it was down or waited, or that it had to repeat."""
        # A line's time is rounded to a millisecond.
        start = ([start for start in self.starts if start.time.timestamp() <= when + 1e-3] or self.starts[:1])[-1]
        began = start.time.timestamp()
        waited = sum(max(0.0, min(until, when) - max(since, began)) for since, until in start.waits)
        return max(0.0, start.seconds_before + when - began - waited)

    def killed(self) -> "Record":
        """With the ending that its process had no time to write."""
        start = msgspec.structs.replace(self.starts[-1], ending=Ending("killed", endings.KILLED, self.written))
        event = Event(self.written, True, f"Killed. {endings.KILLED}")
        return msgspec.structs.replace(self, starts=[*self.starts[:-1], start], events=[*self.events, event])

    def not_finite(self) -> str | None:
        return why_diverged({} if "loss (logged)" in self.results else self.logged, self.status or {})


def why_diverged(logged: Mapping[str, float | None], status: Mapping[str, Any]) -> str | None:
    """A sentence, if training has. Under `join` that raises, but `parallel` leaves it to the script."""
    if (loss := logged.get("loss", 0.0)) is None or not math.isfinite(loss):
        return "The loss is NaN or Inf."
    return "The weights are NaN." if status.get("parallel", {}).get("nan_weights") else None


class _Header(msgspec.Struct):
    format: int


def moment(when: float | None = None) -> datetime:
    return datetime.fromtimestamp(round(time.time() if when is None else when, 3)).astimezone()


def read(directory: Path) -> Record | None:
    """None if there is none. An Error says why one cannot be used."""
    path = directory / NAME
    try:
        text = path.read_bytes()
        if (written_as := msgspec.json.decode(text, type=_Header).format) > FORMAT:
            raise Error(f"{path} is in format {written_as}, from a later paramserver than this. Upgrade to use it.")
        record = msgspec.json.decode(text, type=Record)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise DamagedRecord(f"{path} cannot be read ({error.strerror}).") from None
    except (ValueError, msgspec.DecodeError) as error:
        raise DamagedRecord(f"{path} is damaged ({printable(str(error), 200)}).") from None
    if not record.starts:
        raise DamagedRecord(f"{path} is damaged (it lists no start).")
    return record


def write(directory: Path, record: Record, *, last: bool = False) -> None:
    partial = directory / f"{NAME}.new"
    try:
        with partial.open("wb") as file:
            file.write(msgspec.json.format(msgspec.json.encode(record, enc_hook=str)) + b"\n")
            if last:
                file.flush()
                system.sync_file(file.fileno())
        system.replace(partial, directory / NAME)
    finally:
        partial.unlink(missing_ok=True)


def this_start(version: int, seconds_before: float, settings: Settings, redactor: Redactor) -> Start:
    def plain(value: Any) -> Any:
        return value if value is None or isinstance(value, int | float) else redactor.command([str(value)])[0]

    names = [field.name for field in dataclasses.fields(settings) if not names_a_secret(field.name)]
    versions = {"paramserver": RELEASE, "python": platform.python_version(), "system": platform.platform()}
    if torch := sys.modules.get("torch"):
        versions["torch"] = str(torch.__version__)
    script, *arguments = redactor.command(sys.argv or [""])
    return Start(
        time=moment(),
        version=version,
        seconds_before=round(seconds_before, 3),
        command=redactor.command(sys.orig_argv),
        script=script,
        arguments=arguments,
        folder=plain(Path.cwd()),
        settings={name: plain(getattr(settings, name)) for name in names},
        versions=versions,
        host=socket.gethostname(),
        process=os.getpid(),
    )

"""The file in which a run directory describes itself. docs/monitoring.md lists its keys."""

import dataclasses
import os
import platform
import signal
import socket
import sys
import time
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec

from paramserver.monitor import console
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
    """finished, failed, stopped or killed."""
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

    def elapsed(self, when: float) -> float:
        """Seconds of the run at this time, without those for which it was down or that it had to repeat."""
        # A line's time is rounded to a millisecond.
        begun = [start for start in self.starts if start.time.timestamp() <= when + 1e-3] or self.starts[:1]
        return max(0.0, begun[-1].seconds_before + when - begun[-1].time.timestamp())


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


def ending_for(error: BaseException | None, redactor: Redactor) -> Ending:
    match error:
        case None | SystemExit(code=None | 0):
            state, reason = "finished", "The script ran to its end."
        case KeyboardInterrupt():
            state, reason = "stopped", "It was interrupted."
        case SystemExit(code=int(code)) if code - 128 in set(signal.Signals):
            state, reason = "stopped", f"It was told to stop, by {signal.Signals(code - 128).name}."
        case SystemExit(code=int(code)):
            state, reason = "failed", f"The script exited with status {code}."
        case Error() | SystemExit():
            state, reason = "failed", str(error)
        case _:
            what = f"{type(error).__name__}: {error}".removesuffix(": ")
            state, reason = "failed", f"{console.users_line(error)}{what}"
    return Ending(state, printable(redactor.text(reason)), moment())

"""The state of a run in a word, with its reason and the next step."""

import socket
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from paramserver.monitor import endings
from paramserver.monitor.formatting import counted, duration
from paramserver.monitor.record import WRITE_EVERY, Record, why_diverged
from paramserver.protocol import system

ENDED = ("finished", "failed", "stopped", "killed", "exited", "unknown")


class RunState(NamedTuple):
    name: str
    reason: str = ""
    next_step: str = ""


def of_status(status: Mapping[str, Any]) -> RunState:
    return _going_on(status, why_diverged(status.get("logged", {}) if "parallel" in status else {}, status))


def _going_on(status: Mapping[str, Any] | None, diverged: str | None) -> RunState:
    state = _activity(status)
    if diverged and state.name in ("training", "script"):
        return RunState("diverged", diverged, "Unless it recovers, stop it, and try a lower learning rate.")
    return state


def _activity(status: Mapping[str, Any] | None) -> RunState:
    """A run that trains alone has no status."""
    if not status:
        return RunState("training")
    if stalled := status.get("stalled"):
        reason = f"There has been no update for {duration(stalled['seconds'])}."
        holders = [worker for worker in status["workers"] if worker["id"] in stalled["workers"]]
        if not holders:
            return RunState("stalled", f"{reason} No worker holds a share.", "Look at the server's output.")
        names = ", ".join(f'worker {worker["id"]} ("{worker["name"]}")' for worker in holders)
        step = "Look at the output there. If a worker is stuck, stop it: another machine will take its share."
        return RunState("stalled", f"{reason} The run waits for an answer from {names}.", step)
    if status["state"] == "waiting":
        count = len(status["workers"])
        if not count:
            return RunState("waiting", "No worker is connected.")
        more = "more, by --min-workers" if "parallel" in status else "more that have reached the loop"
        return RunState("waiting", f"It has {counted(count, 'worker')}, but needs {more}.")
    if status["state"] == "script" and "parallel" in status:
        when = "lately" if status["parallel"]["targets"] else "yet"
        return RunState("script", f"The script has made no parallel call {when}, so there is no work to share.")
    return RunState(status["state"])


def of_record(record: Record | None, directory: Path, *, ours: bool = False) -> RunState:
    """`ours` says that the run is this process."""
    if not record:
        return RunState("unknown", "It has no record of how it went. Release 0.1.0 kept none.")
    start, age = record.starts[-1], time.time() - record.written.timestamp()
    diverged = record.not_finite()
    if start.ending and start.ending.state == "finished":
        # Release 0.2.0 recorded such a run as finished.
        if diverged:
            return RunState("failed", f"{diverged} {start.ending.reason}")
        return RunState("finished", start.ending.reason)
    if start.ending:
        return RunState(start.ending.state, start.ending.reason, _resuming(directory, record))
    going = _going_on(record.status, diverged)
    # A container may share the host's name and not its processes, so a record that is fresh counts for more.
    if ours or age < 1.5 * WRITE_EVERY:
        return going
    if start.host == socket.gethostname() and not _alive(start.process, start.time.timestamp()):
        return RunState("killed", endings.KILLED, _resuming(directory, record))
    if age < 10 * WRITE_EVERY:
        return going
    reason = f"It has written nothing for {duration(age)}, and did not say that it ended."
    return RunState("unreachable", reason, f"See whether process {start.process} on {start.host} is still running.")


def _alive(process: int, by: float) -> bool:
    """A process that began after the run did has only inherited its number."""
    try:
        found = psutil.Process(process)
        return found.create_time() <= by + 2 and found.status() != psutil.STATUS_ZOMBIE
    except (psutil.Error, ValueError):
        return False


def _resuming(directory: Path, record: Record) -> str:
    if not (record.resumable and any(directory.glob("checkpoint*.pt"))):
        return ""
    if not record.starts[-1].settings.get("role"):
        return f"To resume, start again with run_dir={str(directory.absolute())!r}"
    return f"To resume, start again with the same options and --run-dir {system.command_line([directory.absolute()])}"

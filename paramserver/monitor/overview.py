"""Runs as the page and the table of `paramserver show` present them."""

import re
import zlib
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from paramserver.monitor.curves import Curves
from paramserver.monitor.record import Record, Start
from paramserver.monitor.results import Tail
from paramserver.monitor.states import RunState
from paramserver.protocol import system
from paramserver.settings import flag

_INCIDENTAL = {"role", "run_dir", "bind", "page", "server", "name", "tensorboard", "checkpoint_every"}
"""Settings that say nothing of what was tried."""

_OPTION = re.compile(r"--?[^\W\d]")


class Shown(NamedTuple):
    """One run at one moment."""

    directory: Path
    name: str
    record: Record | None
    tail: Tail
    state: RunState

    @property
    def id(self) -> str:
        """The same after a restart."""
        return f"{zlib.crc32(bytes(self.directory.absolute())):08x}"

    def elapsed(self, when: float) -> float:
        return self.record.elapsed(when) if self.record else max(0.0, when - (self.tail.began or when))

    def row(self) -> dict[str, Any]:
        record, tail = self.record, self.tail
        times = [line.time for line in tail.lines[:1]] + ([record.written.timestamp()] if record else [])
        return {
            "id": self.id,
            "name": self.name,
            "state": self.state.name,
            "reason": self.state.reason,
            "began": record.starts[0].time.timestamp() if record else tail.began,
            "seconds": self.elapsed(max(times)) if times else None,
            "version": tail.version,
            # Pairs, since JavaScript puts an object's numeric keys first.
            "results": list(tail.results(record.logged if record else {}).items()),
            "stamp": tail.stamp,
        }

    def details(self) -> dict[str, Any]:
        record = self.record
        if record and self.state.name == "killed" and not record.starts[-1].ending:
            record = record.killed()
        start = record.starts[-1] if record else None
        return {
            "id": self.id,
            "directory": str(self.directory),
            "next_step": self.state.next_step,
            "command": start and system.command_line(start.command),
            "host": start and start.host,
            "versions": start and start.versions,
            "status": record and record.status,
            "worker_command": record and record.worker_command,
            "logged": list(record.logged.items()) if record else [],
            "averaged": list(self.tail.logged_means()),
            "events": events(record) if record else [],
        }

    def curves(self, curves: Curves) -> dict[str, Any]:
        restarts = [(start.version, start.seconds_before) for start in self.trainings() if start.version]
        return curves.describe(self.elapsed) | {"stamp": self.tail.stamp, "restarts": restarts}

    def trainings(self) -> list[Start]:
        """The starts whose updates are in the run, or else the latest."""
        starts, until, kept = self.record.starts if self.record else [], self.tail.version, []
        for start in reversed(starts):
            if start.version < until:
                kept.append(start)
            until = min(until, start.version)
        return kept[::-1] or starts[-1:]


def events(record: Record) -> list[dict[str, Any]]:
    return [{"time": event.time.timestamp(), "warning": event.warning, "text": event.text} for event in record.events]


def arguments(start: Start) -> dict[str, str]:
    """The script's arguments by name, as far as that can be told without its parser."""
    found: dict[str, list[str]] = {"script": [start.script]}
    option = None
    for word in start.arguments:
        name, equals, value = word.partition("=")
        if _OPTION.match(word):
            found.setdefault(name, []).extend([value] if equals else [])
            option = None if equals else name
        elif option and not (equals and found[option]):
            found[option].append(word)
        elif equals and name:
            found.setdefault(name, []).append(value)
        else:
            found.setdefault("arguments", []).append(word)
    return {name: " ".join(values) if values else "yes" for name, values in found.items()}


def _tried(runs: Sequence[Sequence[Start]]) -> list[dict[str, str] | None]:
    """Each run's arguments and settings. One that changed when the run was resumed has each of its values."""
    taken = {name for starts in runs for start in starts for name in arguments(start)}

    def of_start(start: Start) -> dict[str, str]:
        # A script may have an option with the name of one of ours.
        return arguments(start) | {
            f"paramserver {flag(name)}" if flag(name) in taken else flag(name): str(value)
            for name, value in start.settings.items()
            if name not in _INCIDENTAL and value is not None
        }

    def of_run(starts: Sequence[dict[str, str]]) -> dict[str, str]:
        names = dict.fromkeys(name for start in starts for name in start)
        return {name: ", then ".join(v for v, _ in groupby(start.get(name, "-") for start in starts)) for name in names}

    return [of_run(list(map(of_start, starts))) or None for starts in runs]


def overview(runs: Sequence[Shown], opened: str | None = None, problems: Sequence[str] = ()) -> dict[str, Any]:
    """`opened` is the id of the run whose details are wanted. Of the arguments, only those that differ are kept."""
    rows = [run.row() for run in runs]
    tried = _tried([run.trainings() for run in runs])
    known = list(filter(None, tried))
    names = dict.fromkeys(name for each in known for name in each)
    differing = [name for name in names if len({each.get(name) for each in known}) > 1]
    for row, each in zip(rows, tried, strict=True):
        row["arguments"] = each and [each.get(name) for name in differing]
    chosen = next((run for run in runs if run.id == opened or len(runs) == 1), None)
    return {
        "runs": rows,
        "figures": list(dict.fromkeys(name for row in rows for name, _ in row["results"])),
        "arguments": differing,
        "details": chosen and chosen.details(),
        "problems": list(problems),
    }

"""What a case reports, and how it is printed and kept."""

import json
import os
import platform
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar, cast

T = TypeVar("T")


class Skipped(Exception):
    """This machine cannot run the case."""


class Failed(Exception):
    """A process of the case died or stopped making progress."""


@dataclass(frozen=True)
class Row:
    """One line of a suite's main table. `met` is None where there is no target."""

    case: str
    ours: str = ""
    peer: str = ""
    ratio: str = ""
    target: str = ""
    met: bool | None = None
    accuracy: str = ""

    def cells(self) -> list[str]:
        verdict = {True: "met", False: "**missed**", None: ""}[self.met]
        return [self.case, self.ours, self.peer, self.ratio, self.target, verdict, self.accuracy]


def memory_row(case: str, peak_bytes: float, weight_bytes: int) -> Row:
    """For a server that steps with Adam, whose two moments are each as large as the weights."""
    state_bytes = 3 * weight_bytes
    copies = (peak_bytes - state_bytes) / weight_bytes
    state = f"weights and optimizer state: {state_bytes / 1e6:,.0f} MB"
    return Row(case, f"{peak_bytes / 1e6:,.0f} MB", state, f"{copies:.1f} more copies", "at most 6", copies <= 6)


HEADINGS = ["Case", "Ours", "Peer", "Ratio", "Target", "Result", "Accuracy, ours / peer"]


@dataclass(frozen=True)
class Table:
    """Further figures, printed under the main table."""

    title: str
    headings: list[str]
    rows: list[list[str]]
    notes: str = ""

    def markdown(self) -> str:
        parts = [f"### {self.title}", "\n".join([_head(self.headings), *map(_line, self.rows)]), self.notes]
        return "\n\n".join(filter(None, parts))


class Bench:
    """One run of one suite. Its cases share their measurements, so that a peer is timed once."""

    def __init__(self, folder: Path, quick: bool) -> None:
        self.folder = folder
        self.quick = quick
        self.measurements: dict[str, Any] = {}
        self._failures: dict[str, Failed] = {}

    def size(self, full: T, quick: T) -> T:
        return quick if self.quick else full

    def once(self, name: str, measure: Callable[[], T]) -> T:
        if name in self._failures:
            raise self._failures[name]
        if name not in self.measurements:
            try:
                self.measurements[name] = measure()
            except Failed as failure:
                self._failures[name] = Failed(f"{name}: {failure}")
                raise self._failures[name] from None
        return cast(T, self.measurements[name])


Case = Callable[[Bench], Iterator[Row | Table]]


def _line(cells: Iterable[str]) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _head(headings: list[str]) -> str:
    return f"{_line(headings)}\n|{'---|' * len(headings)}"


def _machine() -> str:
    cores = len(os.sched_getaffinity(0))
    return f"{platform.machine()}, {cores} cores, Python {platform.python_version()}, torch {version('torch')}"


def run_suite(name: str, cases: Mapping[str, Case], bench: Bench) -> bool:
    """Print each row as it is measured, and write a file after each case. Return whether no case failed."""
    bench.folder.mkdir(parents=True, exist_ok=True)
    caveat = " A quick run only checks that the cases work: its figures mean nothing." if bench.quick else ""
    print(f"\n## {name}\n\n{_machine()}.{caveat}\n\n{_head(HEADINGS)}", flush=True)
    tables: list[Table] = []
    errors: list[str] = []
    suite_started = time.monotonic()
    for case_name, case in cases.items():
        started = time.monotonic()
        reported: list[Row | Table] = []
        error = None
        try:
            for item in case(bench):
                reported.append(item)
                if isinstance(item, Table):
                    tables.append(item)
                else:
                    print(_line(item.cells()), flush=True)
        except Skipped as reason:
            error = f"skipped: {reason}"
            print(_line(Row(case_name, error).cells()), flush=True)
        except Exception as failure:
            error = str(failure) if isinstance(failure, Failed) else traceback.format_exc()
            errors.append(f"{name} {case_name} failed. {error}")
            print(_line(Row(case_name, "**failed**: see below").cells()), flush=True)
        record = {
            "machine": _machine(),
            "seconds": time.monotonic() - started,
            "error": error,
            "reported": reported,
            "measurements": bench.measurements,
        }
        (bench.folder / f"{case_name}.json").write_text(json.dumps(record, indent=1, default=asdict))
    for table in tables:
        print(f"\n{table.markdown()}")
    print(f"\nThe suite took {time.monotonic() - suite_started:.0f} s.", flush=True)
    for message in errors:
        print(f"\n{message}", file=sys.stderr)
    return not errors

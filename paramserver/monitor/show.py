"""`paramserver show`. It imports no torch, and writes nothing into a run directory."""

import contextlib
import os
import queue
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from paramserver.monitor import earlier, formatting, lines, record, results, states
from paramserver.monitor.curves import Curves
from paramserver.monitor.overview import Shown, overview
from paramserver.monitor.page import open_page
from paramserver.protocol.errors import Error
from paramserver.protocol.text import printable
from paramserver.protocol.transport.addresses import Address

PAGE = Address("127.0.0.1", 8556)
"""Beside the live page's port, which the next run will want."""

CURVES = 64
"""Runs whose curves are held at once."""

_RUNS = Path("runs")
_SIGNS = (record.NAME, lines.NAME, "checkpoint.pt", "token")
_FRESH = 0.5


def _is_run(folder: Path) -> bool:
    return any(os.path.isfile(folder / name) for name in _SIGNS)


def _find(given: Path, problems: list[str]) -> Iterator[Path]:
    """A run directory, a file in one, or a folder of them."""
    if os.path.isfile(given) and _is_run(given.parent):
        given = given.parent
    if _is_run(given):
        yield from (*earlier.folders(given), given)
        return
    try:
        inside = sorted(given.iterdir())
    except OSError as error:
        problems.append(f"{given} is no run directory ({error.strerror}).")
        return
    if not any(map(_is_run, inside)):
        problems.append(_no_run(given, inside))
        return
    for folder in filter(os.path.isdir, inside):
        if _is_run(folder):
            yield from (*earlier.folders(folder), folder)
        else:
            problems.append(_no_run(folder, os.listdir(folder) if os.access(folder, os.R_OK) else None))


def _name(folder: Path) -> str:
    return f"{folder.parent.name}/{folder.name}" if earlier.number(folder) else folder.name


def _no_run(folder: Path, contents: Sequence[object] | None) -> str:
    if contents is None:
        return f"{folder} cannot be read by this user."
    return f"{folder} is no run directory: it " + (
        f"has no {record.NAME} or {lines.NAME}." if contents else "is empty."
    )


class _Directory:
    """Read again only when its files have changed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._stamp: str | None = None
        self._tail = results.tail(path)

    def look(self, name: str, problems: list[str]) -> Shown:
        if self._tail.stamp != results.stamp(self.path / lines.NAME):
            self._tail = results.tail(self.path)
        if self._stamp != (stamp := results.stamp(self.path / record.NAME)):
            try:
                self._record, self._problem = record.read(self.path), None
            except Error as error:
                self._record, self._problem = None, str(error)
            self._stamp = stamp
        state = (
            states.RunState("unknown", self._problem) if self._problem else states.of_record(self._record, self.path)
        )
        # The last line of a run that is going on may be half written just now.
        problems += filter(None, (self._problem, self._tail.problem if state.name in states.ENDED else None))
        return Shown(self.path, name, self._record, self._tail, state)


class Runs:
    """The runs under some paths, with those that appear there later."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = paths
        self._directories: dict[Path, _Directory] = {}
        self._lock = threading.Lock()
        self._looked_at = -_FRESH
        self._curves = lru_cache(CURVES)(Curves)
        self.unread: queue.Queue[Path] = queue.Queue()
        """Runs of which the page has only a sample so far."""
        self._queued: set[Path] = set()

    def look(self) -> tuple[list[Shown], list[str]]:
        with self._lock:
            if time.perf_counter() - self._looked_at >= _FRESH:
                problems: list[str] = []
                found = {path.resolve(): path for given in self._paths for path in _find(given, problems)}
                self._directories = {key: self._directories.get(key) or _Directory(found[key]) for key in found}
                names = list(map(_name, found))
                runs = [
                    each.look(printable(name if names.count(name) == 1 else str(each.path)), problems)
                    for name, each in zip(names, self._directories.values(), strict=True)
                ]
                self._seen = runs, [printable(problem) for problem in dict.fromkeys(problems)]
                self._looked_at = time.perf_counter()
            return self._seen

    def overview(self, opened: str | None) -> dict[str, Any]:
        runs, problems = self.look()
        return overview(runs, opened, problems)

    def curves(self, wanted: str | None) -> dict[str, Any] | None:
        if not (run := next((run for run in self.look()[0] if run.id == wanted), None)):
            return None
        described = run.curves(self._curves(run.directory))
        if described["sampled"] and run.directory not in self._queued:
            self._queued.add(run.directory)
            self.unread.put(run.directory)
        return described

    def read_whole(self, directory: Path) -> None:
        self._curves(directory).catch_up()
        self._queued.discard(directory)


def table(shown: Mapping[str, Any]) -> list[str]:
    rows = [["run", "state", "updates", "time", *shown["figures"], *shown["arguments"]]]
    for run in shown["runs"]:
        found = dict(run["results"])
        figures = [formatting.figure(found[name]) if name in found else "-" for name in shown["figures"]]
        given = ["?"] * len(shown["arguments"]) if run["arguments"] is None else run["arguments"]
        seconds = formatting.duration(run["seconds"]) if run["seconds"] else "-"
        rows.append([run["name"], run["state"], f"{run['version']:,}", seconds, *figures, *(a or "-" for a in given)])
    cells = [[printable(cell, 80) for cell in row] for row in rows]
    said = [run for run in shown["runs"] if run["state"] not in ("finished", "unknown") and run["reason"]]
    reasons = [printable(f"{run['name']}: {run['reason']}") for run in said]
    return formatting.columns(cells, right=range(2, 4 + len(shown["figures"]))) + (["", *reasons] if reasons else [])


def show(given: Sequence[str], page: Address | Literal[False] | None) -> None:
    """With no word on `page`, it is served only from a terminal."""
    runs = Runs([Path(text if os.path.exists(text) else text.strip()).expanduser() for text in given] or [_RUNS])
    shown = runs.overview(None)
    if not shown["runs"]:
        hint = "Name a run directory, or a folder that holds some: paramserver show RUN_DIR"
        raise Error(f"There is no run to show. {' '.join(shown['problems'])} {hint}")
    formatting.show("\n".join(table(shown)))
    for problem in shown["problems"]:
        print(f"paramserver: {problem}", file=sys.stderr)
    if page is False or (page is None and not sys.stdout.isatty()):
        return
    if not (served := open_page(page or PAGE, {"runs.json": runs.overview, "curves.json": runs.curves})):
        raise Error("The page could not be opened.")
    try:
        print(f"\nThe page is at {served.url} until you press Ctrl-C.", flush=True)
        while True:
            # Windows does not interrupt a wait that has no end.
            with contextlib.suppress(queue.Empty):
                runs.read_whole(runs.unread.get(timeout=0.5))
    except KeyboardInterrupt:
        pass
    finally:
        served.close()

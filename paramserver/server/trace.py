"""`--trace`: every machine's timeline, in the JSON trace format that Perfetto opens."""

import contextlib
import json
import logging
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any, TextIO

from paramserver.protocol.messages import Span
from paramserver.protocol.text import printable
from paramserver.server.peer import Peer

log = logging.getLogger("paramserver")

MOST_EVENTS = 1_000_000
"""About 100 MB, which a browser still opens."""

_SIDE_BY_SIDE = ("link", "download")
"""Lanes whose spans may overlap. Within one row, the format only lets them nest."""

_CLOCK_DRIFT = 1e-4
"""The most that two machines' clocks part in a second."""


class Trace:
    """Any thread may add to it. Until it is opened, that does nothing."""

    def __init__(self) -> None:
        self.on = False
        self._file: TextIO | None = None
        self._lock = threading.Lock()
        self._spans: deque[tuple[Peer | None, str, str, float, float, dict[str, Any]]] = deque()

    def open(self, directory: Path) -> None:
        names = ("trace.json" if number == 1 else f"trace-{number}.json" for number in count(1))
        path = next(directory / name for name in names if not (directory / name).exists())
        self._lanes: dict[tuple[int, str], int] = {}
        self._ends: dict[tuple[int, str], float] = {}
        self._clocks: dict[Peer, tuple[float, float, float]] = {}
        self._began, self._written = time.perf_counter(), 0
        with self._ending_on_error():
            self._file, self.on = path.open("w", encoding="utf-8"), True
            log.info("Trace: %s. Open it at https://ui.perfetto.dev", path)

    def add(
        self, name: str, began: float, ended: float, lane: str = "script", on: Peer | None = None, **args: Any
    ) -> None:
        if self.on:
            self._spans.append((on, lane, name, began, ended, args))

    @contextlib.contextmanager
    def span(self, name: str, lane: str = "script", **args: Any) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        finally:
            self.add(name, began, time.perf_counter(), lane, **args)

    def add_worker(self, peer: Peer, spans: Sequence[Span], sent: float, heard: float) -> None:
        """The lease whose messages took least time tells how the worker's clock stands to the server's."""
        if not (self.on and spans):
            return
        whole = spans[0]
        doubt = (heard - sent - whole.seconds) / 2
        least, at, offset = self._clocks.get(peer, (float("inf"), heard, 0.0))
        if doubt <= least + _CLOCK_DRIFT * (heard - at):
            offset = sent + doubt - whole.began
            self._clocks[peer] = doubt, heard, offset
        for span in spans[1:]:
            self.add(printable(span.name), span.began + offset, span.began + offset + span.seconds, "computing", peer)
        self.add("lease travels", sent, max(sent, whole.began + offset), "link", peer)
        self.add("answer travels", min(heard, whole.began + offset + whole.seconds), heard, "link", peer)

    def flush(self) -> None:
        with self._lock, self._ending_on_error():
            while self._file and self._spans:
                peer, lane, name, began, ended, args = self._spans.popleft()
                machine = peer.id + 2 if peer else 1
                if lane in _SIDE_BY_SIDE:
                    rows = (lane if number == 1 else f"{lane} {number}" for number in count(1))
                    lane = next(row for row in rows if self._ends.get((machine, row), began) <= began)
                    self._ends[machine, lane] = ended
                where = {"pid": machine, "tid": self._lanes.get((machine, lane))}
                if where["tid"] is None:
                    where["tid"] = self._lanes[machine, lane] = len(self._lanes) + 10_000
                    self._write({"ph": "M", "name": "process_name", **where, "args": {"name": str(peer or "Server")}})
                    self._write({"ph": "M", "name": "thread_name", **where, "args": {"name": lane}})
                times = {"ts": round((began - self._began) * 1e6), "dur": round((ended - began) * 1e6)}
                self._write({"ph": "X", "name": name, **where, **times, "args": args})
                if self.on and self._written >= MOST_EVENTS:
                    log.info("The trace has %s events, which is its limit, and ends here.", f"{MOST_EVENTS:,}")
                    self.on = False
            if self._file:
                self._file.flush()

    def _write(self, event: dict[str, Any]) -> None:
        """The format lets the closing bracket be missing, so the trace of a killed server opens too."""
        assert self._file
        self._file.write((",\n" if self._written else "[") + json.dumps(event))
        self._written += 1

    def close(self) -> None:
        self.on = False
        self.flush()
        with self._lock, self._ending_on_error():
            if file := self._file:
                self._file = None
                with file:
                    file.write("]\n" if self._written else "[]\n")

    @contextlib.contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._file, self.on = None, False
            log.warning("The trace cannot be written, and ends here: %s. The run goes on.", error)

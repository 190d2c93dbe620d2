"""Everything that shows a server's run, behind the few calls that the server's script makes."""

import logging
from collections import deque
from operator import itemgetter
from pathlib import Path
from typing import Any

from paramserver.monitor import progress
from paramserver.monitor.advice import Advisor, Measure
from paramserver.monitor.console import UNLISTED
from paramserver.monitor.curves import POINTS, Curves
from paramserver.monitor.metrics import Metrics
from paramserver.monitor.page import Page, open_page
from paramserver.monitor.status import Monitor
from paramserver.protocol.tensors.average import LOSS
from paramserver.protocol.text import printable
from paramserver.protocol.transport.addresses import Address
from paramserver.settings import Settings

log = logging.getLogger("paramserver")

EVENTS = 50


class Reporter:
    def __init__(self, monitor: Monitor, directory: Path, version: int, settings: Settings) -> None:
        self._monitor, self._name = monitor, directory.name
        self._metrics = Metrics(directory, version, settings.tensorboard)
        self._advisor = Advisor(monitor)
        self._progress = progress.ProgressBar()
        self._events: deque[dict[str, Any]] = deque(maxlen=EVENTS)
        self._curves = Curves()
        for earlier in self._metrics.earlier(POINTS):
            self._curves.add(*earlier)
        self._page: Page | None = None
        # A filter sees each line as a handler would, without counting as the program's own logging set-up.
        log.addFilter(self._note)

    def _note(self, record: logging.LogRecord) -> bool:
        if not hasattr(record, "unlisted"):
            event = {"time": record.created, "warning": record.levelno >= logging.WARNING}
            self._events.append(event | {"text": printable(record.getMessage())})
        return True

    def open_page(self, bind: Address) -> None:
        self._page = open_page(bind, self._page_state)
        if self._page:
            log.info("Live page: %s", self._page.url, extra=UNLISTED)

    def status(self) -> dict[str, Any]:
        return self._monitor.snapshot() | {"advice": list(self._advisor.given.copy().values())}

    def _page_state(self) -> dict[str, Any]:
        return self.status() | {"name": self._name, "curves": self._curves.points(), "events": [*self._events.copy()]}

    def tick(self, conditions: Measure) -> None:
        """Called while a loop is served, after the workers have been given their next shares."""
        if self._monitor.fresh:
            self._record()
            self._advisor.consider(conditions)
        if self._monitor.state == "training" and self._progress.due():
            figures = self._monitor.progress()
            self._progress.show(progress.facts(figures, len(self._monitor.workers)), figures["done"])

    def _record(self) -> None:
        updates, self._monitor.fresh = self._monitor.fresh, []
        for update in updates:
            self._metrics.write(update)
            if self._page:
                self._curves.add(update.version, {LOSS: update.totals.loss, **update.totals.metrics})

    def pause(self) -> None:
        """The script is about to get the terminal back."""
        self._monitor.state = "script"
        self._progress.hide()

    def close(self) -> None:
        log.removeFilter(self._note)
        self._progress.hide()
        self._record()
        self._metrics.close()
        if self._page:
            self._page.close()
        if self._monitor.mode.stale:
            self._report_staleness()

    def _report_staleness(self) -> None:
        status = self._monitor.snapshot()
        workers = sorted(status["departed"] + status["workers"], key=itemgetter("id"))
        figures = [
            f'worker {each["id"]} ("{each["name"]}") {each["staleness_mean"]:.1f} / {each["staleness_max"]}'
            for each in workers
            if each["pushes"]
        ]
        if figures:
            log.info("Staleness in updates, mean / most: %s.", ", ".join(figures))

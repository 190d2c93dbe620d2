"""Everything that shows a server's run, behind the few calls that the server's script makes."""

import logging
from collections.abc import Iterable, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any

from paramserver.monitor import journal, progress, results, states
from paramserver.monitor.advice import Advisor, Measure
from paramserver.monitor.console import UNLISTED
from paramserver.monitor.overview import Shown, events, overview
from paramserver.monitor.page import Page, open_page
from paramserver.monitor.recorder import Recorder
from paramserver.monitor.status import Monitor
from paramserver.protocol import system
from paramserver.settings import Settings

log = logging.getLogger("paramserver")


class Reporter:
    def __init__(self, monitor: Monitor, directory: Path, version: int, settings: Settings) -> None:
        self._monitor, self._directory, self._bind = monitor, directory, settings.page
        self._recorder = Recorder(directory, version, settings, resumable=monitor.resumable, since=monitor.unrecorded)
        monitor.counted = version
        self._recorder.status, self._recorder.collect = self.status, self._collect
        self._recorder.waits = monitor.waits.listed
        self._advisor = Advisor(monitor)
        self._progress = progress.ProgressBar()
        self._page: Page | None = None
        self._withdrawn = False
        self._announce("Run directory", str(directory))

    def start(self, secrets: Iterable[str] = (), worker_command: Sequence[str] = ()) -> None:
        """Call it once nothing can stop the run from beginning. `secrets` stay out of the record and the page."""
        self._recorder.start(secrets, worker_command)
        routes = {"runs.json": self._overview, "curves.json": self._curves, "state.json": self._state}
        self._page = open_page(self._bind, routes, self._directory) if self._bind else None
        if self._page:
            self._announce("Live page", self._page.url)

    def _announce(self, what: str, where: str) -> None:
        """A `join` after `parallel` may move either, and mostly moves neither."""
        announced = self._monitor.announced
        if announced.get(what) != where:
            log.info("%s: %s%s", what, where, " (in place of the one above)" * (what in announced), extra=UNLISTED)
            announced[what] = where

    def status(self) -> dict[str, Any]:
        status, advice = self._monitor.snapshot(), list(self._advisor.given.copy().values())
        best = self._advisor.current or status["best_change"]
        return status | {"advice": advice, "best_change": best, "logged": self._recorder.logged}

    def _shown(self) -> Shown:
        tail = results.tail(self._directory)
        record = self._recorder.record(tail)
        state = states.of_record(record, self._directory, ours=True)
        return Shown(self._directory, self._directory.name, record, tail, state)

    def _overview(self, _: str | None) -> dict[str, Any]:
        return overview([self._shown()])

    def _curves(self, _: str | None) -> dict[str, Any]:
        self._recorder.curves.catch_up()
        return self._shown().curves(self._recorder.curves)

    def _state(self, _: str | None) -> dict[str, Any]:
        """For programs: the status, with each curve's versions and means."""
        record = self._shown().record
        assert record and record.status
        curves = [(each["name"], list(map(itemgetter(0, 2), each["points"]))) for each in self._curves(None)["curves"]]
        return record.status | {"name": self._directory.name, "curves": curves, "events": events(record)}

    def tick(self, conditions: Measure | None = None) -> None:
        """Called once the workers have been given their next shares, or after a parallel call or update."""
        if self._monitor.fresh:
            self._collect()
        self._advisor.consider(conditions)
        if self._monitor.state == "training" and self._progress.due():
            figures: dict[str, Any] = self._monitor.progress() | {"logged": self._recorder.logged}
            self._progress.show(progress.facts(figures, len(self._monitor.workers)), figures["done"])

    def _collect(self) -> None:
        with self._recorder.lock:
            while self._monitor.fresh:
                self._recorder.update(*self._monitor.fresh.popleft())

    def pause(self) -> None:
        """The script is about to get the terminal back, or to write its last checkpoint."""
        self._monitor.state = "script"
        self._progress.hide()
        self._collect()

    def withdraw(self) -> dict[str, float] | None:
        """Before `close`: take back a record that a `join` may yet replace. Returns what was logged, if it could."""
        self._withdrawn = self._recorder.withdraw()
        if not self._withdrawn:
            return None
        return {name: value for name, value in self._recorder.logged.items() if value is not None}

    def close(self, error: BaseException | None) -> None:
        """`error` is what ended the script, if it did not finish."""
        if self._withdrawn:
            self._progress.hide()
            if self._page:
                self._page.close()
            return
        self.pause()
        try:
            if self._monitor.mode.stale:
                self._report_staleness()
            self._recorder.close(error)
            if self._recorder.version:
                command = system.command_line(["paramserver", "show", self._directory])
                log.info("To see this run's curves and events: %s", command, extra=UNLISTED)
        finally:
            self._monitor.unrecorded = journal.mark()
            self._monitor.announced.clear()
            if self._page:
                self._page.close(lambda: {"overview": self._overview(None), "curves": self._curves(None)})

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

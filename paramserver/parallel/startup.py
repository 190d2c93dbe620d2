"""Gives this process its part when its script first calls `parallel`, and ends a server with the script."""

import atexit
import contextlib
import logging
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from paramserver import settings as options
from paramserver.checkpoint.run_directory import RunDir
from paramserver.core.modes import MODES
from paramserver.launch import context, invitation, ranks
from paramserver.launch.hosting import Host, check_workers
from paramserver.launch.interrupts import Interrupts, Terminated
from paramserver.launch.trust import ServerKey
from paramserver.monitor import console, figures
from paramserver.parallel import applicable
from paramserver.parallel.estimating import Estimate
from paramserver.parallel.workforce import Workforce
from paramserver.protocol import limits
from paramserver.protocol.errors import MISUSE_STATUS, Error, UsageError, WorkersMisuse
from paramserver.protocol.tensors.average import Totals
from paramserver.server.admission import Admission

log = logging.getLogger("paramserver")

_QUIET_WAIT = 2.0
_REMIND_EVERY = 60.0
_OF_ONE_TARGET = {"max_share", "batch_norm"}

current: "ParallelServer | None" = None
left_for_join: dict[str, Any] = {}
"""What a script that runs alone gave `parallel`, and only a `join` after it can use."""

_reports: list[Callable[[], None]] = []
_starting = threading.RLock()
"""Threads that call `parallel` at once share one server."""


def estimate_for(keywords: dict[str, Any]) -> Estimate | None:
    """Under `paramserver estimate`."""
    if not ((started := context.current) and started.command == "estimate"):
        return None
    with _starting:
        compress = (applicable.checked(keywords, started.flags) | started.flags).get("compress", "none")
        started.parallel = started.parallel or Estimate(
            started.argv[0], started.before_ending, compresses=compress != "none"
        )
        return started.parallel  # type: ignore[no-any-return]


def workforce_for(keywords: dict[str, Any]) -> Workforce | None:
    """None if the script runs alone. On a launcher's other ranks it works until the run is over, and exits."""
    with _starting:
        return _workforce_for(keywords)


def _workforce_for(keywords: dict[str, Any]) -> Workforce | None:
    global current
    console.plain_errors()
    started = context.current
    script = applicable.checked(keywords, started.flags if started else {})
    if started and started.run and not current:
        raise UsageError("parallel() was called after join(). Call it before, and pass join() the same model.")
    if current and not started and "role" in script and current.fixed_among(script):
        check_workers(ranks.choose_settings(script, trusted=True), None, trusted=True)
        log.warning("The settings have changed, so the server starts again. What was parallel before now runs alone.")
        current.close(None)
    if current:
        current.adopt(script)
        return current.workforce
    settings = ranks.choose_settings(script, trusted=True)
    if settings.role != "server":
        left_for_join.update(script)
        return None
    current = ParallelServer(settings, context.current)
    return current.workforce


def batch_norm_for(keywords: dict[str, Any]) -> str:
    """Each target has its own setting, unless the command line gives one for all."""
    flags = context.current.flags if context.current else {}
    return str((applicable.checked(keywords, flags) | flags).get("batch_norm", options.Settings.batch_norm))


def at_end(report: Callable[[], None]) -> None:
    if not _reports:
        atexit.register(_report)
    _reports.append(report)


def _report() -> None:
    atexit.unregister(_report)
    while _reports:
        _reports.pop(0)()


class ParallelServer:
    """It listens and keeps a record at once. A `join` may yet take that record back, to resume or to move it."""

    def __init__(self, settings: options.Settings, launch: context.Launch | None) -> None:
        check_workers(settings, launch, trusted=True)
        applicable.warn_of_token(settings)
        self.settings, self._launch = settings, launch
        self._without_join = settings
        """What one `join` sets must not reach the next, which would resume from another model's run_dir."""
        self.version, self.totals = 0, Totals()
        self._directory: RunDir | None = None
        self._joined = self._called = False
        self._logged: dict[str, float] = {}
        """In a record that was taken back."""
        self.unseen_ending: BaseException | None = None
        """Of a `join`, where Python will not show it to an exit handler."""
        key = printed = _key_for(settings, launch)
        if not (launch and launch.command == "run") and invitation.may_be_kept():
            printed = key.for_one_run()
        keys = replace(key.keys, also_admits=printed.keys.worker_public)
        admission = Admission(None, MODES["sync"], 0, settings.timeout)
        with ExitStack() as undo:
            host = self._host = Host(
                settings, launch, self, keys=keys, admission=admission, largest_bucket=limits.CALL_BYTES
            )
            undo.push(lambda kind, error, traceback: host.close(error))
            self.workforce = Workforce(host, even=settings.shares == "even", before_first_call=self._begin)
            undo.callback(self.workforce.close)
            host.invite(
                printed.text, ["--trust", printed.text], trusted=True, note=invitation.ONE_RUN * (printed != key)
            )
            undo.pop_all()
        # So that a signal ends the script by an exception, and the run can say how it ended.
        self._interrupts = Interrupts(active=launch is not None)
        atexit.register(self._close_at_exit)
        if launch:
            launch.parallel = self
        self._record_at_once()

    def _record_at_once(self) -> None:
        self._host.monitor.waits.begin()
        try:
            self.record()
        except Error as error:
            # The working folder need not be writable, if a `join` is going to name another.
            if self._directory or self.settings.run_dir:
                self.close(error)
                raise

    def _changes(self, script: Mapping[str, Any]) -> dict[str, Any]:
        flags = self._launch.flags if self._launch else {}
        given = {name: value for name, value in script.items() if name not in flags}
        return {name: value for name, value in given.items() if value != getattr(self._without_join, name)}

    def fixed_among(self, script: Mapping[str, Any]) -> list[str]:
        """The settings that `script` would change, and that a server which is listening cannot."""
        return sorted(self._changes(script).keys() - applicable.OF_RECORDS - applicable.IGNORED - _OF_ONE_TARGET)

    def _allowed_changes(self, script: Mapping[str, Any]) -> dict[str, Any]:
        for name in self.fixed_among(script):
            raise UsageError(
                f"{name}={script[name]!r} comes too late, since the server started at the first parallel(). "
                "Give it to that call."
            )
        return self._changes(script)

    def adopt(self, script: Mapping[str, Any]) -> None:
        """The settings of a later `parallel`."""
        changes = self._allowed_changes(script)
        self._without_join = replace(self._without_join, **changes)
        if changes.keys() - _OF_ONE_TARGET and not self._joined:
            self.settings = self._without_join
            if self._host.reporter:
                self.record(self._host.monitor.version if self._holds_directory() else 0)

    def _holds_directory(self) -> bool:
        return self._directory is not None and self.settings.run_dir in (None, self._directory.path)

    def directory(self) -> Path:
        """The run directory that the settings name now, which this server holds until it needs another."""
        if not (self._directory and self._holds_directory()):
            earlier, self._directory = self._directory, RunDir(self.settings.run_dir)
            if earlier:
                earlier.close(unused=self._end_record())
        return self._directory.path

    def _end_record(self) -> bool:
        """Returns whether it was taken back."""
        logged = self._host.reporter.withdraw() if self._host.reporter else None
        self._logged |= logged or {}
        self._host.end_record(None)
        return logged is not None

    def join(self, script: Mapping[str, Any]) -> options.Settings:
        """The settings of a loop that runs here as it does alone. It calls `record` once it knows its version."""
        applicable.refuse_modes(script, self._launch.flags if self._launch else {})
        self.settings = replace(self._without_join, **self._allowed_changes(script))
        if self._joined and self._directory and not self.settings.run_dir:
            # As when a notebook's cell is run again: with no run_dir, nothing is resumed.
            self._host.end_record(None)
            self._directory.close()
            self._directory = None
        self._joined, self.unseen_ending = True, None
        self._interrupts.release()
        return replace(self.settings, run_dir=self.directory())

    def record(self, version: int = 0, *, resumable: bool = False) -> None:
        """Begin the metrics, the record and the page. Only `join` can say that the script resumes a run."""
        directory = self.directory()
        self._end_record()
        self._host.monitor.resumable = resumable
        # A trace has no way back, and nothing to show before the first call.
        self._host.record(directory, version, replace(self.settings, trace=self.settings.trace and self._called))
        logged, self._logged = self._logged, {}
        # What was logged before a checkpoint was loaded is not of its weights.
        if not version:
            figures.log(**logged)

    def _begin(self) -> None:
        self._called = True
        if not self._host.reporter:
            self.record()
        elif self.settings.trace:
            self._host.trace.open(self.directory())
        if not self._joined and self.settings.checkpoint_every != options.Settings.checkpoint_every:
            log.warning(
                "--checkpoint-every has no effect, since parallel() writes no checkpoints. Keep the script's own, or "
                "call join() after parallel()."
            )
        self._await_workers()

    def _await_workers(self) -> None:
        host, needed = self._host, self.settings.min_workers
        if needed is None:
            needed = self.settings.workers if host.closed_to_others else 0
        remind_at = time.perf_counter() + _QUIET_WAIT * (8 if host.children and self.settings.workers else 1)
        while len(host.peers) < needed:
            host.monitor.state = "waiting"
            with host.monitor.awaiting_workers():
                self.workforce.driver.until(lambda: len(host.peers) >= needed, 0.2)
            statuses = host.children.statuses() if host.children else []
            if host.closed_to_others and statuses.count(None) < needed:
                kind = WorkersMisuse if set(statuses) - {None} == {MISUSE_STATUS} else Error
                raise kind(
                    f"{len(statuses) - statuses.count(None)} of the {len(statuses)} workers ended before the run "
                    "began. Their messages are above."
                )
            if time.perf_counter() >= remind_at and len(host.peers) < needed:
                remind_at = time.perf_counter() + _REMIND_EVERY
                log.info("Waiting for workers: %d of %d have joined.", len(host.peers), needed)

    def _close_at_exit(self) -> None:
        # A notebook keeps the last error of any cell, which did not end it.
        raised = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None) or self.unseen_ending
        self.close(raised or (Terminated() if self._interrupts.terminated else None))

    def close(self, error: BaseException | None) -> None:
        global current
        if self.workforce.closed:
            return
        current = None
        atexit.unregister(self._close_at_exit)
        self._interrupts.release()
        if self._directory and not self._host.reporter:
            # A `join` has failed between taking the record back and beginning its own.
            with contextlib.suppress(Error):
                self.record()
        with ExitStack() as steps:
            if self._directory:
                steps.callback(self._directory.close)
            steps.callback(self._host.close, None if isinstance(error, SystemExit) and not error.code else error)
            steps.callback(_report)
            self.workforce.close()


def _key_for(settings: options.Settings, launch: context.Launch | None) -> ServerKey:
    """A launcher that hands its workers the KEY gets one for that run only."""
    if not (launch and launch.command == "run"):
        return ServerKey.of_user()
    if not launch.trust_is_given:
        return ServerKey.new()
    if (key := ServerKey.of_user()).text != settings.trust:
        raise UsageError(
            "PARAMSERVER_TRUST is not the KEY of rank 0's user and machine. Set it on every node to what "
            "`paramserver key` prints there, or unset it."
        )
    return key

"""Makes this process a server when its script first calls `parallel`, and ends that with the script."""

import atexit
import logging
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from paramserver import settings as options
from paramserver.checkpoint.run_directory import RunDir
from paramserver.core.modes import MODES
from paramserver.launch import context
from paramserver.launch.hosting import Host, check_workers
from paramserver.launch.trust import ServerKey
from paramserver.monitor import console
from paramserver.parallel.engine import Engine
from paramserver.parallel.network import NetworkEngine
from paramserver.parallel.workforce import Workforce
from paramserver.protocol import limits
from paramserver.protocol.errors import Error
from paramserver.protocol.tensors.average import Totals
from paramserver.server.admission import Admission

log = logging.getLogger("paramserver")

_QUIET_WAIT = 2.0
_REMIND_EVERY = 60.0

current: "ParallelServer | None" = None
_reports: list[Callable[[], None]] = []


def engine_for(keywords: dict[str, Any]) -> Engine | None:
    """None if the script runs alone."""
    global current
    console.plain_errors()
    script, started = options.from_keywords(keywords), context.current
    if current:
        return current.engine
    defaults = {"workers": 2} if started and started.command == "run" else {}
    settings = options.combine(defaults | script, started.flags if started else {})
    if settings.role != "server":
        return None
    console.show_log()
    current = ParallelServer(settings, started)
    return current.engine


def at_end(report: Callable[[], None]) -> None:
    if not _reports:
        atexit.register(_report)
    _reports.append(report)


def _report() -> None:
    atexit.unregister(_report)
    while _reports:
        _reports.pop(0)()


class ParallelServer:
    def __init__(self, settings: options.Settings, launch: context.Launch | None) -> None:
        check_workers(settings, launch)
        self.version, self.totals = 0, Totals()
        key = ServerKey.of_user() if not (launch and launch.command == "run") else ServerKey.new()
        with ExitStack() as undo:
            self.directory = RunDir(settings.run_dir)
            undo.callback(self.directory.close, unused=True)
            admission = Admission(None, MODES["sync"], 0, settings.timeout)
            host = self._host = Host(
                settings,
                launch,
                self.directory.path,
                self,
                keys=key.keys,
                admission=admission,
                largest_bucket=limits.CALL_BYTES,
            )
            undo.push(lambda kind, error, traceback: host.close(error))
            self.engine = NetworkEngine(host, even=settings.shares == "even", before_first_call=self._await_workers)
            host.invite(key.text, ["--trust", key.text], trusted=True)
            undo.pop_all()
        self._needed = settings.workers if settings.min_workers is None else settings.min_workers
        self._hooks = [
            register_optimizer_step_pre_hook(lambda *_: self.engine.tally.stepping()),
            register_optimizer_step_post_hook(self._stepped),
        ]
        if launch:
            launch.parallel = self
        else:
            atexit.register(self._close_at_exit)

    def _await_workers(self, workforce: Workforce) -> None:
        host, remind_at = self._host, time.perf_counter() + _QUIET_WAIT * (5 if self._host.children else 1)
        while len(host.peers) < self._needed:
            host.monitor.state = "waiting"
            workforce.wait_until(lambda: len(host.peers) >= self._needed, 0.2)
            statuses = host.children.statuses() if host.children else []
            if host.closed_to_others and statuses.count(None) < self._needed:
                raise Error(
                    f"{len(statuses) - statuses.count(None)} of the {len(statuses)} workers ended before the run "
                    "began. Their messages are above."
                )
            if time.perf_counter() >= remind_at:
                remind_at = time.perf_counter() + _REMIND_EVERY
                log.info("Waiting for workers: %d of %d have joined.", len(host.peers), self._needed)

    def _stepped(self, *_: Any) -> None:
        self.version += 1
        self.engine.tally.stepped(self.totals)

    def _close_at_exit(self) -> None:
        self.close(getattr(sys, "last_value", None))

    def close(self, error: BaseException | None) -> None:
        global current
        if self.engine.closed:
            return
        self.engine.closed, current = True, None
        atexit.unregister(self._close_at_exit)
        for hook in self._hooks:
            hook.remove()
        try:
            _report()
            self._host.close(None if isinstance(error, SystemExit) and not error.code else error)
        finally:
            self.directory.close()

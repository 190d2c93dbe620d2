"""`paramserver server` and `run`: each loop of the script is served to the workers."""

import logging
import shlex
import time
from collections.abc import Generator
from contextlib import ExitStack
from typing import Any

import torch

from paramserver.checkpoint.resuming import LoopTracker
from paramserver.checkpoint.run_directory import RunDir
from paramserver.core.work import Rules
from paramserver.launch.context import Launch, ServerInfo
from paramserver.launch.discovery import Announcement
from paramserver.launch.interrupts import Interrupts, Terminated
from paramserver.loops.modes import MODES
from paramserver.loops.roles.base import Role, describe
from paramserver.loops.serving import Serving
from paramserver.monitor.console import UNLISTED
from paramserver.monitor.formatting import to_json
from paramserver.monitor.reporter import Reporter
from paramserver.monitor.status import Monitor
from paramserver.protocol.errors import MISUSE_STATUS, Error, UsageError, WorkersMisuse
from paramserver.protocol.messages import Goodbye, Position
from paramserver.protocol.text import printable
from paramserver.protocol.transport import interfaces
from paramserver.protocol.transport.addresses import Address
from paramserver.protocol.transport.keys import Keys
from paramserver.server.admission import Admission
from paramserver.server.compression import Compression
from paramserver.server.listener import Listener
from paramserver.server.state import TrainingState
from paramserver.settings import Settings
from paramserver.worker.loading import Turn
from paramserver.worker.routines import OwnSteps
from paramserver.worker.sources import Loop
from paramserver.worker.threads import ThreadBudget

log = logging.getLogger("paramserver")

_QUIET_WAIT = 2.0
_REMIND_EVERY = 60.0

_earlier_tokens: dict[Address, str] = {}
"""By where this process's closed servers listened. A notebook's cell that is run again keeps its workers."""


class ServerRole(Role):
    def __init__(self, store: TrainingState, settings: Settings, interrupts: Interrupts, launch: Launch | None) -> None:
        if settings.workers and not launch:
            raise UsageError(
                "`workers` starts copies of a script, so it needs `paramserver run` or `paramserver server`."
            )
        self.figures = store
        self.seed = torch.initial_seed() % 2**31
        self._interrupts, self._launch, self._bind = interrupts, launch, settings.bind
        self._closed_to_others = launch is not None and launch.command == "run"
        self._waiting_since: float | None = None
        self._next_reminder = 0.0
        mode = MODES[settings.mode]
        min_workers = settings.min_workers or settings.workers or 1
        if self._closed_to_others and min_workers > settings.workers:
            raise UsageError(f"`run` starts {settings.workers} workers and needs {min_workers}. Raise --workers.")
        with ExitStack() as undo:
            self._directory = RunDir(settings.run_dir)
            undo.callback(self._directory.close, unused=True)
            self._tracker = LoopTracker(store, self._directory.path, settings.checkpoint_every)
            self._step = mode.step(store)
            undo.callback(self._step.close)
            earlier = None if (self._directory.path / "token").exists() else _earlier_tokens.get(settings.bind)
            self.token = self._directory.token(settings.token or earlier)
            compression = Compression(settings.compress, local=settings.mode == "local")
            self._monitor = Monitor(store, settings.mode, compression, settings.local_steps)
            self._reporter = Reporter(self._monitor, self._directory.path, store.version, settings)
            undo.callback(self._reporter.close)
            admission = Admission(
                store.model.manifest,
                settings.mode,
                # A resumed run must not draw the dropout masks of its first steps again.
                self.seed + store.version,
                settings.timeout,
                store.clip_norm,
                needs_optimizer=issubclass(mode.routine, OwnSteps),
                shared_weights=weights.shared_payload() if (weights := self._step.shared_weights) else None,
            )
            self._listener = Listener(settings.bind, Keys.from_token(self.token), admission, store.model.nbytes)
            undo.callback(self._listener.close, None)
            self._listener.inquiries.figures = lambda: to_json(self.status())
            self.address = self._listener.address
            self._print_worker_command()
            if earlier == self.token:
                log.info("This is a new run with the same token, so workers that are still waiting will join it.")
            if settings.page:
                self._reporter.open_page(settings.page)
            self._announcement = None if self._closed_to_others else Announcement(self.address)
            if self._announcement:
                undo.callback(self._announcement.close)
            info = ServerInfo(settings, self.address, self.token, self._listener.connected)
            self._children = launch and launch.start_workers(info)
            undo.pop_all()
        self._threads = ThreadBudget(settings.threads)
        rules = Rules(min_workers, settings.max_staleness, settings.local_steps)
        self._serving = Serving(
            store, self._listener, self._step, mode.policy, rules, compression, self._monitor, self._threads
        )

    def _print_worker_command(self) -> None:
        log.info("Run directory: %s", self._directory.path, extra=UNLISTED)
        if self._closed_to_others:
            return
        found = interfaces.reachable_at(self.address)
        if self.address.loopback or not found:
            where, found = "Only this machine can reach it. Start each worker with", found or [_loopback(self.address)]
        elif self._step.shared_weights:
            where = "hogwild takes workers on this machine only. Start each with"
        else:
            where = "On each other machine, run"
        script = self._launch.argv if self._launch else ["SCRIPT"]
        token = [f"--token={self.token}"] if self.token.startswith("-") else ["--token", self.token]
        command = shlex.join(["paramserver", "worker", "--server", str(found[0]), *token, *script])
        others = (
            f"\nIf that cannot connect, this machine is also {', '.join(map(str, found[1:]))}." if found[1:] else ""
        )
        log.info("Listening on port %d. %s:\n\n    %s\n%s", self.address.port, where, command, others, extra=UNLISTED)

    def epochs(self, loop: int, total: int | None) -> Generator[int, None, None]:
        return self._monitor.timed(self._tracker.epochs(loop, total), total)

    def turns(self, position: Position, loop: Loop, *, stands_alone: bool) -> Generator[Turn, None, None]:
        open_loop = self._tracker.begin(position, loop)
        if open_loop is None:
            return
        with self._interrupts:
            self._serving.open(open_loop)
        while not self._serving.finished:
            with self._interrupts:
                self._serving.advance()
            if self._serving.halted:
                raise self._serving.halted
            self._reporter.tick(self._serving.conditions)
            self._tracker.between_updates()
            self._mind_the_wait()
        self._reporter.pause()
        self._tracker.end(stands_alone=stands_alone)
        yield from ()

    def _mind_the_wait(self) -> None:
        core = self._serving.core
        if self._serving.finished or (core.roster.members and not core.gathering):
            self._waiting_since, self._monitor.state = None, "training"
            return
        now, self._monitor.state = time.monotonic(), "waiting"
        if self._waiting_since is None:
            starting = self._children and None in self._children.statuses()
            self._waiting_since, self._next_reminder = now, now + (_REMIND_EVERY / 4 if starting else _QUIET_WAIT)
            if not core.gathering:
                self._next_reminder = now
        if self._children and self._listener.inbox.empty():
            self._check_children(self._children.statuses(), len(core.roster), core.workers_needed)
        if now >= self._next_reminder:
            self._next_reminder = now + _REMIND_EVERY
            if not core.roster.members and not core.gathering:
                log.warning("No worker is left. Waiting for one to join; nothing is lost.")
            else:
                ready, joined = len(core.roster.idle), len(core.roster)
                loading = f", and {joined - ready} more have yet to reach the loop" if joined > ready else ""
                log.info("Waiting for workers: %d of %d are ready%s.", ready, core.workers_needed, loading)

    def _check_children(self, statuses: list[int | None], connected: int, needed: int) -> None:
        """Stop if the workers that this server started have ended, and no others can be expected."""
        running = statuses.count(None)
        # One that was killed says nothing against the script, so a server open to others goes on waiting.
        failed = any(status and 0 < status < 128 for status in statuses)
        if running < needed and connected <= running and (self._closed_to_others or (failed and not running)):
            kind = WorkersMisuse if set(statuses) - {None} == {MISUSE_STATUS} else Error
            raise kind(
                f"{len(statuses) - running} of the {len(statuses)} workers ended before the run did. "
                "Their messages are above."
            )

    def status(self) -> dict[str, Any]:
        return self._reporter.status()

    def close(self, error: BaseException | None) -> None:
        goodbye = self._goodbye_for(error)
        _earlier_tokens[self._bind._replace(port=self.address.port)] = self.token
        with ExitStack() as steps:
            steps.callback(self._directory.close)
            steps.callback(self._threads.release)
            if self._children:
                steps.callback(self._children.stop, told=error is None)
            if self._announcement:
                steps.callback(self._announcement.close)
            steps.callback(self._step.close)
            steps.callback(self._tracker.close, finished=error is None, whole=self._interrupts.whole)
            steps.callback(self._reporter.close)
            self._listener.close(goodbye)
        if error and self.figures.version and self._tracker.writer and self._tracker.writer.files.latest.exists():
            path = str(self._directory.path)
            how = f"the same options and --run-dir {shlex.quote(path)}" if self._launch else f"run_dir={path!r}"
            log.info("To resume, start again with %s", how)

    def _goodbye_for(self, error: BaseException | None) -> Goodbye | None:
        if error is None:
            return Goodbye()
        # A scheduler's SIGTERM, or a notebook's interrupt, is usually followed by a restart that workers can wait for.
        if isinstance(error, Terminated) or (isinstance(error, KeyboardInterrupt) and not self._launch):
            return None
        if isinstance(error, KeyboardInterrupt):
            return Goodbye("it was interrupted.")
        return Goodbye(printable(str(error) if isinstance(error, Error) else describe(error)))


def _loopback(address: Address) -> Address:
    return Address("127.0.0.1", address.port)

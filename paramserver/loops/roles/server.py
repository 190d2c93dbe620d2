"""`paramserver server` and `run`: each loop of the script is served to the workers."""

import logging
import time
from collections.abc import Generator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import torch

from paramserver.checkpoint.resuming import LoopTracker
from paramserver.checkpoint.run_directory import RunDir
from paramserver.core.modes import MODES
from paramserver.core.work import Rules
from paramserver.launch import invitation
from paramserver.launch.context import Launch
from paramserver.launch.hosting import Host, check_workers
from paramserver.launch.interrupts import Interrupts
from paramserver.loops.experiment import Experiment
from paramserver.loops.roles.role import Role
from paramserver.loops.serving import Serving
from paramserver.protocol import limits, system
from paramserver.protocol.errors import MISUSE_STATUS, Error, WorkersMisuse
from paramserver.protocol.messages import Position
from paramserver.protocol.transport.addresses import Address
from paramserver.protocol.transport.keys import Keys
from paramserver.server.admission import Admission
from paramserver.server.training_state import TrainingState
from paramserver.server.updates import rule_for
from paramserver.settings import Settings
from paramserver.worker.loops.loading import Turn
from paramserver.worker.loops.sources import Loop

log = logging.getLogger("paramserver")

_QUIET_WAIT = 2.0
_REMIND_EVERY = 60.0

_earlier_tokens: dict[Address, str] = {}
"""By where this process's closed servers listened. A notebook's cell that is run again keeps its workers."""


class ServerRole(Role):
    def __init__(self, store: TrainingState, settings: Settings, interrupts: Interrupts, launch: Launch | None) -> None:
        check_workers(settings, launch)
        self.figures = store
        self.seed = torch.initial_seed() % 2**31
        self._interrupts, self._launch, self._bind = interrupts, launch, settings.bind
        self._waiting_since: float | None = None
        self._next_reminder = 0.0
        mode = MODES[settings.mode]
        with ExitStack() as undo:
            self._directory = RunDir(settings.run_dir)
            undo.callback(self._directory.close, unused=True)
            self._tracker = LoopTracker(store, self._directory.path, settings.checkpoint_every, interrupts)
            self._rule = rule_for(mode, store)
            undo.callback(self._rule.close)
            earlier = None if (self._directory.path / "token").exists() else _earlier_tokens.get(settings.bind)
            self.token = self._directory.token(settings.token or earlier)
            shared = self._rule.shared_weights.shared_payload() if self._rule.shared_weights else None
            # A resumed run must not draw the dropout masks of its first steps again.
            seed = self.seed + store.version
            host = self._host = Host(
                settings,
                launch,
                store,
                keys=Keys.from_token(self.token),
                admission=Admission(store.model.manifest, mode, seed, settings.timeout, store.clip_norm, shared),
                largest_bucket=limits.bucket_bytes(store.model.nbytes),
            )
            undo.push(lambda kind, error, traceback: host.close(error))
            self._monitor, self.address = host.monitor, host.address
            self._reporter = host.record(self._directory.path, store.version, settings)
            self._experiment = Experiment(store, host.listener, launch.argv if launch else None)
            host.listener.schedule.model_bytes = store.model.nbytes
            host.monitor.shapes = [(tuple(store.model[i].shape), store.model[i].dtype) for i in store.trained()]
            token = [f"--token={self.token}"] if self.token.startswith("-") else ["--token", self.token]
            script = [Path(launch.argv[0]).as_posix(), *launch.argv[1:]] if launch else ["SCRIPT"]
            # One that the user chose may admit to their later runs too.
            withheld = bool(settings.token) and invitation.may_be_kept()
            note = "TOKEN is the one that you gave, which stays out of a log that may be kept." * withheld
            host.invite(self.token, [*(["--token", "TOKEN"] if withheld else token), *script], note=note)
            if earlier == self.token:
                log.info("This is a new run with the same token, so workers that are still waiting will join it.")
            undo.pop_all()
        min_workers = settings.min_workers or settings.workers or 1
        even = settings.shares == "even"
        rules = Rules(min_workers, settings.max_staleness, settings.local_steps, even, settings.timeout)
        self._serving = Serving(store, host, self._rule, rules, self._experiment, settings.batch_norm)

    def epochs(self, loop: int, total: int | None) -> Generator[int, None, None]:
        with closing(self._monitor.timed(self._tracker.epochs(loop, total), total)) as epochs:
            for epoch in epochs:
                self._experiment.begin_epoch()
                yield epoch

    def turns(self, position: Position, loop: Loop, *, stands_alone: bool) -> Generator[Turn, None, None]:
        open_loop = self._tracker.begin(position, loop)
        if open_loop is None:
            return
        serving = self._serving
        with serving.driver.borrowed():
            with self._interrupts:
                serving.open(open_loop, loop)
            while not (serving.finished or serving.halted):
                self._host.share_cores(with_workers=True)
                with self._interrupts:
                    serving.driver.advance()
                    serving.publisher.settle()
                if not serving.halted:
                    self._reporter.tick(serving.conditions)
                    self._tracker.between_updates()
                    self._mind_the_wait()
            if serving.halted:
                raise serving.halted
        self._reporter.pause()
        self._tracker.end(stands_alone=stands_alone)
        yield from ()

    def _mind_the_wait(self) -> None:
        core, children = self._serving.loops, self._host.children
        if self._serving.finished or (core.roster.members and not core.gathering):
            self._waiting_since, self._monitor.state = None, "training"
            return
        now, self._monitor.state = time.perf_counter(), "waiting"
        if self._waiting_since is None:
            starting = children and None in children.statuses()
            self._waiting_since, self._next_reminder = now, now + (_REMIND_EVERY / 4 if starting else _QUIET_WAIT)
            if not core.gathering:
                self._next_reminder = now
        if children and self._host.listener.all_read():
            self._check_children(children.statuses(), len(core.roster), core.workers_needed)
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
        if running < needed and connected <= running and (self._host.closed_to_others or (failed and not running)):
            kind = WorkersMisuse if set(statuses) - {None} == {MISUSE_STATUS} else Error
            raise self._serving.error_if_none_returns() or kind(
                f"{len(statuses) - running} of the {len(statuses)} workers ended before the run did. "
                "Their messages are above."
            )

    def status(self) -> dict[str, Any]:
        return self._reporter.status()

    def close(self, error: BaseException | None) -> None:
        _earlier_tokens[self._bind._replace(port=self.address.port)] = self.token
        self._serving.driver.close()
        last_steps = ExitStack()
        last_steps.callback(self._rule.close)
        last_steps.callback(self._tracker.close, finished=error is None, whole=self._interrupts.whole)
        try:
            self._host.close(error, last_steps)
        finally:
            self._directory.close()
        if not error:
            self._experiment.finish()
        if error and self.figures.version:
            say_how_to_resume(self._tracker, self._directory.path, by_command=self._launch is not None)


def say_how_to_resume(tracker: LoopTracker, path: Path, *, by_command: bool) -> None:
    if tracker.writer and tracker.writer.version is not None:
        flag = system.command_line(["--run-dir", path])
        how = f"the same options and {flag}" if by_command else f"run_dir={path.as_posix()!r}"
        log.info("To resume, start again with %s", how)

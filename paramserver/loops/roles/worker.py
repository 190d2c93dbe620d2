"""`paramserver worker`: the script's loops follow the server's, and the script ends when the run does."""

import contextlib
import logging
import random
from collections.abc import Callable, Generator, Iterator

import numpy as np
import torch

from paramserver.checkpoint import frames
from paramserver.launch import context
from paramserver.launch.discovery import Finder
from paramserver.loops.experiment import repeat
from paramserver.loops.roles.role import Role
from paramserver.monitor.progress import ProgressBar
from paramserver.protocol import limits
from paramserver.protocol.errors import Error, UsageError, failure_of_worker
from paramserver.protocol.messages import Goodbye, LoopOpened, Position
from paramserver.protocol.tensors.model import ModelTensors
from paramserver.protocol.tensors.optimizers import Optimizers
from paramserver.protocol.text import printable
from paramserver.protocol.transport.addresses import Address
from paramserver.protocol.transport.keys import Keys
from paramserver.server.training_state import TrainingState
from paramserver.settings import Settings
from paramserver.worker.actions import RunOver
from paramserver.worker.link import ServerLink
from paramserver.worker.loops.experiment.script_files import ScriptFiles, current_line
from paramserver.worker.loops.loading import Feeds, Turn
from paramserver.worker.loops.session import Session
from paramserver.worker.loops.sources import Loop
from paramserver.worker.loops.turn_report import TurnReport
from paramserver.worker.loops.watch.turn import OR_PARALLEL, STOPPING, JoinArguments
from paramserver.worker.threads import ThreadBudget

log = logging.getLogger("paramserver")


def connect(
    model: ModelTensors, optimizers: Optimizers | None, settings: Settings, joined: JoinArguments | None = None
) -> Session:
    server, token = settings.server, settings.token
    if token is None:
        raise Error(
            "A worker needs the run's token. Paste the command that the server printed, with its --token, or set "
            "PARAMSERVER_TOKEN."
        )
    script = ScriptFiles(context.current.argv).script if joined and context.current else None
    link = ServerLink(
        _locator(server, token),
        Keys.from_token(token),
        name=settings.name,
        wait=settings.wait,
        largest=limits.bucket_bytes(model.nbytes),
        manifest=model.manifest,
        has_optimizer=optimizers is not None,
    )
    session = Session(link, ThreadBudget(settings.threads), model, optimizers, joined, script)
    torch.manual_seed(session.seed)
    np.random.seed(session.seed)
    random.seed(session.seed)
    return session


def _locator(server: Address | None, token: str) -> Callable[[], Address]:
    if server:
        return lambda: server
    log.info("Looking for the server on this network.")
    return Finder(Keys.from_token(token)).locate


def goodbye_for(error: BaseException | None) -> Goodbye:
    """What to tell the server. Being stopped from outside says nothing against the share."""
    if isinstance(error, UsageError):
        return Goodbye(printable(str(error)), misuse=True)
    return Goodbye(printable(failure_of_worker(error)) if isinstance(error, Exception) else None)


class WorkerRole(Role):
    is_server = False

    def __init__(self, store: TrainingState, settings: Settings) -> None:
        joined = JoinArguments(store.state, store.schedulers)
        with self._script_ends_with_run():
            self.figures = self._session = connect(store.model, store.optimizers, settings, joined)
        self.seed, self.worker_id = self._session.seed, self._session.worker_id
        self._optimizers = store.optimizers.all
        self._feeds = Feeds(settings.max_share)
        self._progress, self._samples = ProgressBar(), 0
        self._calls = 0
        """Of `batches` and `steps` in this epoch."""

    @contextlib.contextmanager
    def _script_ends_with_run(self) -> Iterator[None]:
        try:
            yield
        except RunOver:
            log.info("The run is over for this worker.")
            self.ended_script = True
            raise SystemExit(0) from None

    def _next_open(self, loop: int) -> LoopOpened:
        while not self._session.opened:
            self._session.listen()
        if self._session.opened.position[0] < loop:
            raise Error(
                "The server is in an earlier loop of the script than this worker, which cannot go back. "
                "Start this worker again."
            )
        return self._session.opened

    def epochs(self, loop: int, total: int | None) -> Generator[int, None, None]:
        previous = None
        groups_before: dict[int, list[int]] = {}
        """For each epoch that added parameter groups, how many each optimizer had at its start."""
        with self._script_ends_with_run():
            while (opened := self._next_open(loop)).position[0] == loop:
                _, epoch, call = opened.position
                self._session.script_state.follow(opened.state.at_epoch_start)
                if epoch == previous and call >= self._calls:
                    raise UsageError(
                        f"In epoch {epoch} the server's script makes {call + 1} calls of batches() or steps(), and "
                        f"this worker's makes {self._calls}. Every machine must make the same calls: move them out "
                        "from under `if run.is_server`, and evaluate with a plain loop over the loader."
                    )
                previous, self._calls = epoch, 0
                # A restarted server may be in an epoch that this worker has run. torch refuses a group added twice.
                for repeated in sorted((each for each in groups_before if each >= epoch), reverse=True):
                    for optimizer, count in zip(self._optimizers, groups_before.pop(repeated), strict=True):
                        del optimizer.param_groups[count:]
                before = self._group_counts()
                yield epoch
                if before != self._group_counts():
                    groups_before[epoch] = before

    def _group_counts(self) -> list[int]:
        return [len(optimizer.param_groups) for optimizer in self._optimizers]

    def turns(self, position: Position, loop: Loop, *, stands_alone: bool) -> Generator[Turn, None, None]:
        session = self._session
        self._calls = position[2] + 1
        with self._script_ends_with_run(), contextlib.ExitStack() as cleanup:
            cleanup.callback(self._progress.hide)
            feed = None
            # Past a loop that stands alone there may be nothing but the script's end, which is for the server only.
            while session.opened or stands_alone or session.closed is None or session.closed < position:
                if not session.opened:
                    session.listen()
                    continue
                if self._next_open(position[0]).position != position:
                    return
                if feed is None:
                    feed = cleanup.enter_context(contextlib.closing(self._feeds.open(loop)))
                while turn := session.pull(loop, feed):
                    try:
                        yield turn
                    except GeneratorExit:
                        self.broke_out = _breaking_out() if frames.left_by_break() else None
                        session.leave(self.broke_out)
                        raise
                    self._show(position[1], turn)

    def _show(self, epoch: int, turn: Turn) -> None:
        self._samples += turn.samples
        if self._progress.due():
            here = f"{self._samples:,} samples on this worker"
            self._progress.show([f"epoch {epoch + 1}", f"version {self._session.version:,}", here])

    def answer(self, report: TurnReport) -> None:
        self._session.answer(report)

    def warn(self, text: str) -> None:
        self._session.warn(text)

    def asked_for_server(self) -> None:
        self._session.watch.asked_for_server()

    def close(self, error: BaseException | None) -> None:
        self._session.close(goodbye_for(error))
        self._feeds.close()
        # The server speaks for the workers that it started.
        if log.isEnabledFor(logging.INFO):
            repeat(self._session.warnings)


def _breaking_out() -> str:
    return (
        f"{current_line()}: A break inside a turn takes that worker out of the run, and stops nothing on the server. "
        f"{STOPPING} {OR_PARALLEL}"
    )

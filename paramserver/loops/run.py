"""`join`, and the `Run` that it returns."""

import atexit
import sys
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import count
from types import TracebackType
from typing import Any, Self

from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from paramserver import settings as options
from paramserver.launch import context, ranks
from paramserver.launch.interrupts import Interrupts, Terminated
from paramserver.loops import checks
from paramserver.loops.roles.alone import Alone
from paramserver.loops.roles.role import Role
from paramserver.loops.roles.server import ServerRole
from paramserver.loops.roles.spread import Spread
from paramserver.loops.roles.worker import WorkerRole
from paramserver.monitor import console
from paramserver.parallel import startup
from paramserver.protocol import system
from paramserver.protocol.errors import Error, UsageError
from paramserver.server.training_state import TrainingState
from paramserver.worker.loops.loading import Turn
from paramserver.worker.loops.sources import Loop, whole_number
from paramserver.worker.loops.turn_report import SKIP, TurnReport
from paramserver.worker.loops.watch.gradient_edits import living, refuse_scaled

_latest = threading.local()


def join(
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer],
    *,
    step_scheduler: LRScheduler | Sequence[LRScheduler] | None = None,
    clip_norm: float | None = None,
    state: dict[str, Any] | None = None,
    **settings: Any,
) -> "Run":
    """Take part in a run: as its server, as a worker, or alone, according to how the script was started.

    The server steps `step_scheduler` with each update and clips the averaged gradient to `clip_norm`. `state` is
    checkpointed, and restored in place. `settings` are the command line's options, which override them.
    """
    script = _script_settings(settings)
    if context.current and context.current.command == "estimate" and not context.current.parallel:
        raise UsageError(
            "`paramserver estimate` is for scripts that call parallel(), and this one calls only join(). Try it with "
            "`paramserver run` instead, whose log says what limits it."
        )
    chosen = startup.current.settings if startup.current else ranks.choose_settings(script)
    earlier: Run | None = getattr(_latest, "run", None)
    # A notebook's cell that is run again must get back the port, the run directory and the optimizer.
    if earlier and (chosen.role or earlier._holds_resources or earlier._store.model.model is model):
        try:
            earlier._close(KeyboardInterrupt() if earlier._loop_open or earlier._epoch_broken else None)
        except Error as error:
            console.log.error("%s", error)
    store = checks.checked_state(model, optimizer, step_scheduler, clip_norm, state)
    run = _latest.run = Run(store, startup.current.join(script) if startup.current else chosen)
    if context.current:
        context.current.run = run
    return run


def choose_settings(keywords: dict[str, Any]) -> options.Settings:
    return ranks.choose_settings(_script_settings(keywords))


def _script_settings(keywords: dict[str, Any]) -> dict[str, Any]:
    console.plain_errors()
    started = context.current
    if started and started.run:
        raise UsageError(
            "join() was called twice. Started by `paramserver` or a launcher, a script is one run: start it once for "
            "each model, or train in stages with several loops of one run."
        )
    script = startup.left_for_join | options.from_keywords(keywords)
    startup.left_for_join.clear()
    return script


class Run:
    """One process's part in a run. Get it from `join`."""

    def __init__(self, store: TrainingState, settings: options.Settings) -> None:
        self._store = store
        self._holds_resources = bool(settings.role or settings.run_dir)
        self._loops = count()
        self._epoch: tuple[int, int, Iterator[int]] | None = None
        self._turn: Turn | None = None
        self._answered = self._loop_open = self._epoch_broken = self._closed = False
        self._stepped = False
        self._optimizer_check, self._skips = checks.OptimizerCheck(store), checks.Skips(store.model)
        with ExitStack() as undo:
            undo.callback(store.optimizers.release)
            self._interrupts = Interrupts(active=self._holds_resources)
            undo.callback(self._interrupts.release)
            self._role: Role
            if settings.role == "server" and startup.current:
                self._role = Spread(store, settings, self._interrupts, startup.current)
            elif settings.role == "server":
                self._role = ServerRole(store, settings, self._interrupts, context.current)
            elif settings.role == "worker":
                self._role = WorkerRole(store, settings)
            else:
                self._role = Alone(store, settings, self._interrupts)
            self._release = undo.pop_all()
        if self._holds_resources:
            atexit.register(self._close_at_exit)

    @property
    def is_server(self) -> bool:
        """True where `model` holds the canonical weights: on the server, and when training alone."""
        if self._turn:
            self._role.asked_for_server()
        return self._role.is_server

    @property
    def worker_id(self) -> int:
        """Counts from 0 in the order of joining. It is 0 on the server too."""
        return self._role.worker_id

    @property
    def seed(self) -> int:
        """A seed for this process's environments, different on each worker."""
        return self._role.seed

    @property
    def version(self) -> int:
        """The number of updates applied so far."""
        return self._role.figures.version

    @property
    def loss(self) -> float:
        """The weighted mean over all workers in the latest `batches` or `steps`; NaN before there is one."""
        return self._role.figures.totals.loss

    @property
    def metrics(self) -> dict[str, float]:
        """As `loss`, for each keyword given to `step`."""
        return self._role.figures.totals.metrics

    def epochs(self, n: int | None) -> Iterator[int]:
        """The epochs up to `n`, or without end, from the one that the run is at."""
        return self._epochs(None if n is None else whole_number("run.epochs()", n, 0))

    def _epochs(self, total: int | None) -> Generator[int, None, None]:
        self._check_may_loop()
        if self._epoch:
            raise UsageError("run.epochs() cannot be inside another run.epochs(). Put the loops one after the other.")
        loop = next(self._loops)
        self._epoch_broken = True
        try:
            with closing(self._role.epochs(loop, total)) as epochs:
                for epoch in epochs:
                    self._epoch = loop, epoch, count()
                    yield epoch
            self._epoch_broken = False
        finally:
            self._epoch = None

    def batches(
        self,
        source: Any,
        *,
        limit: int | None = None,
        max_share: int | None = None,
        own_data: bool = False,
        compare: bool = True,
    ) -> Iterator[Any]:
        """This process's shares of `source`: a DataLoader, a sequence, or with `own_data` any iterable.

        On the server it yields nothing, and returns when the workers have done them all, or `limit` updates.
        `compare=False` is for samples that are meant to differ between machines.
        """
        return self._turns(Loop.of_batches(source, limit, max_share, own_data, compare))

    def steps(self, k: int) -> Iterator[int]:
        """This process's turns in `k` more updates, for a loop with no dataset."""
        return self._turns(Loop.of_steps(k))

    def _turns(self, loop: Loop) -> Generator[Any, None, None]:
        self._check_may_loop()
        position = (self._epoch[0], self._epoch[1], next(self._epoch[2])) if self._epoch else (next(self._loops), 0, 0)
        if self.is_server:
            self._optimizer_check.warn()
        self._loop_open = True
        try:
            with closing(self._role.turns(position, loop, stands_alone=not self._epoch)) as turns:
                for turn in turns:
                    self._turn, self._answered = turn, False
                    yield turn.batch
                    if not self._answered:
                        raise checks.unanswered_turn(self._store.model)
        except BaseException as error:
            # Workers are waiting on this loop, and a notebook lives on after the exception.
            if isinstance(self._role, ServerRole):
                self._close(error)
            raise
        finally:
            self._turn, self._loop_open = None, False

    def _check_may_loop(self) -> None:
        if self._closed:
            raise UsageError("This run is closed. Call join() again to start another, or to resume from its run_dir.")
        if self._loop_open:
            raise UsageError(
                "A loop of the run cannot begin inside run.batches() or run.steps(). Finish that one first."
            )

    def step(self, loss: Tensor | float, *, weight: Tensor | float | None = None, **metrics: Tensor | float) -> None:
        """End this turn, after `backward()`. It takes the place of `optimizer.step()` and `zero_grad()`.

        `loss` is the mean over this share, and `weight` that mean's denominator: by default its sample count.
        """
        turn = self._open_turn()
        if not self._stepped and self._role.is_server:
            refuse_scaled(living(GradScaler))
        self._stepped = True
        self._skips.turns += 1
        self._answer(TurnReport.checked(self._store.model, loss, weight, metrics, turn.samples))

    def skip(self) -> None:
        """End this turn without adding anything to the update."""
        self._open_turn()
        if warning := self._skips.skipped():
            self._role.warn(warning)
        self._answer(SKIP)

    def _open_turn(self) -> Turn:
        if self._turn is None:
            raise UsageError("run.step() and run.skip() belong inside a loop over run.batches(...) or run.steps(...).")
        if self._answered:
            raise UsageError(
                "This turn has had its run.step() already. With several losses, give each its own parameters, then "
                "step once:\n    d_loss.backward(inputs=list(d.parameters()), retain_graph=True)\n"
                "    g_loss.backward(inputs=list(g.parameters()))\n    run.step(d_loss, g_loss=g_loss)"
            )
        return self._turn

    def _answer(self, report: TurnReport) -> None:
        self._answered = True
        self._role.answer(report)

    def _status(self) -> dict[str, Any]:
        return self._role.status()

    def close(self) -> None:
        """End this process's part. The script's end does this too."""
        self._close(None)

    def _close(self, error: BaseException | None) -> None:
        if self._closed:
            return
        self._closed = True
        atexit.unregister(self._close_at_exit)
        if getattr(_latest, "run", None) is self:
            _latest.run = None
        role = self._role
        ran_on = (self._epoch_broken or role.broke_out) and not (role.ended_script or error or sys.exception())
        if context.current and ran_on and not role.is_server:
            console.log.warning(
                "This worker broke out of its last loop and ran the code after it, with weights that are not final. %s",
                role.broke_out or "Put that break under `if run.is_server`.",
            )
        if isinstance(error, SystemExit) and not error.code:
            error = None
        with self._release:
            self._role.close(error)

    def _close_at_exit(self) -> None:
        try:
            self._close(Terminated() if self._interrupts.terminated else getattr(sys, "last_value", None))
        except Error as error:
            console.show_error(error)
            system.fail_at_exit()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._close(error)

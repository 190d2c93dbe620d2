"""`python train.py`: the whole run in this process, with no sockets, and no files unless it has a run_dir."""

import logging
import math
import time
from collections.abc import Generator, Iterator

import torch
from torch.utils.data import DataLoader

from paramserver.checkpoint.resuming import LoopTracker, OpenLoop
from paramserver.checkpoint.run_directory import RunDir
from paramserver.core import cutting
from paramserver.core.ledger import Ledger
from paramserver.core.work import Kind, Task
from paramserver.launch.interrupts import Interrupts
from paramserver.loops import checks
from paramserver.loops.roles.role import Role
from paramserver.monitor.recorder import Recorder
from paramserver.protocol.errors import Error, UsageError
from paramserver.protocol.messages import Position
from paramserver.protocol.tensors import numerics
from paramserver.protocol.tensors.average import LOSS, Average, Totals
from paramserver.server.training_state import TrainingState
from paramserver.server.updates import UpdateRule
from paramserver.settings import Settings
from paramserver.worker.loops.following import TurnFollower, refuse_pieces
from paramserver.worker.loops.loading import Feed, Feeds, Turn
from paramserver.worker.loops.replica import Replica
from paramserver.worker.loops.sources import Loop
from paramserver.worker.loops.turn_report import TurnReport
from paramserver.worker.loops.watch.gradient_edits import GradientWatch
from paramserver.worker.threads import ThreadBudget

log = logging.getLogger("paramserver")


class Alone(Role):
    def __init__(
        self, store: TrainingState, settings: Settings, interrupts: Interrupts, *, owns_directory: bool = True
    ) -> None:
        self.figures = self._store = store
        self.seed = torch.initial_seed() % 2**31
        self._interrupts = interrupts
        self._checkpoints, own = bool(settings.run_dir), settings.run_dir if owns_directory else None
        self._directory = RunDir(own) if own else None
        try:
            self._tracker = LoopTracker(store, settings.run_dir, settings.checkpoint_every, interrupts)
            self._recorder = own and Recorder(own, store.version, settings)
        except BaseException:
            if self._directory:
                self._directory.close(unused=True)
            raise
        self._threads = ThreadBudget(settings.threads)
        self._feeds = Feeds(settings.max_share, recording=bool(settings.run_dir))
        self._rule = UpdateRule(store)
        self._replica = Replica(store.model)
        self._gradients = GradientWatch(store.model)
        self._follower, self._own_statistics = TurnFollower(store.model.model), settings.batch_norm == "share"
        self._pieces: list[cutting.TurnLoss] = []
        self._groups = self._samples = 0
        self._split = False
        self._schedules: list[object] = []
        self._average, self._totals = Average(), Totals()
        self._completes: tuple[OpenLoop, Task] | None = None
        """Set during the last turn of an update."""
        if self._recorder:
            self._recorder.start()

    def epochs(self, loop: int, total: int | None) -> Generator[int, None, None]:
        return self._tracker.epochs(loop, total)

    def turns(self, position: Position, loop: Loop, *, stands_alone: bool) -> Generator[Turn, None, None]:
        tracker = self._tracker
        if not (open_loop := tracker.begin(position, loop)):
            return
        from_loader = open_loop.order.work.portable and isinstance(loop.data, DataLoader)
        feed = self._feeds.open(loop, tracker.variables.processes_of(loop.data) if from_loader else None)
        try:
            self._groups, self._schedules = 0, self._schedule_places()
            yield from self._turns(open_loop, feed)
            tracker.end(stands_alone=stands_alone)
        except BaseException:
            self._interrupts.script_is_back()
            tracker.leave(stands_alone=stands_alone, whole=self._interrupts.whole)
            raise
        finally:
            self._follower.stop()
            self._gradients.unhook()
            feed.close()

    def _turns(self, open_loop: OpenLoop, feed: Feed) -> Generator[Turn, None, None]:
        ledger = open_loop.ledger
        self._replica.drop_gradients()
        self._average, self._totals = Average(), Totals()
        spans = _remaining(Ledger(ledger.work, ledger.state()))
        feed.follow(piece for span in spans for piece in feed.pieces(open_loop.order.at(span)))
        while not ledger.finished:
            with self._interrupts:
                task = _next_task(ledger)
                self._tracker.before_update()
            pieces = feed.pieces(open_loop.order.at(task.turns[0]))
            self._pieces = []
            for keys in pieces:
                if (turn := feed.load(keys)) is None:
                    ledger.withdraw([task])
                    return
                self._completes = (open_loop, task) if keys is pieces[-1] else None
                self._split = len(pieces) > 1
                if self._split:
                    self._gradients.begin_turn()
                    version, own = self._store.version, self._own_statistics
                    self._follower.begin(turn, version, None, own_statistics=own)
                self._samples += turn.samples
                yield turn
            self._interrupts.script_is_back()
            self._tracker.between_updates()

    def answer(self, report: TurnReport) -> None:
        if self._follower.active:
            self._pieces.append(self._follower.end(report.weight))
            refuse_pieces(self._pieces if self._completes else ())
        if warning := self._gradients.end_turn():
            log.warning("%s", warning)
        # Here the loop itself may freeze, unfreeze and add parameters, as in plain PyTorch.
        if self._groups != (groups := len(self._store.optimizers.param_groups)):
            self._groups = groups
            self._replica.trained = {index for group in self._store.optimizers.groups() for index in group}
        gradients = self._replica.take_gradients()
        if report.weight:
            self._average.add(gradients, report.weight)
            self._totals.add(report.values, report.weight)
        if self._completes:
            self._update(*self._completes)

    def _update(self, open_loop: OpenLoop, task: Task) -> None:
        store, weight = self._store, self._average.weight
        means, totals, self._totals = self._average.take(), self._totals, Totals()
        # Bad gradients show in the next loss, so only a checkpoint is worth a pass over them.
        sound = math.isfinite(totals.loss) and (not self._checkpoints or all(map(numerics.finite, means.values())))
        if weight and not sound:
            where = (
                f" on the sample indices {open_loop.order.at(task.turns[0])}" if open_loop.order.work.portable else ""
            )
            raise Error(
                f"NaN or Inf in the loss or its gradient{where}, at version {store.version}. "
                + checks.advice_on_failure(not_finite=True, split=self._split)
            )
        if self._schedules != self._schedule_places():
            raise UsageError("The loop steps the step_scheduler, and so does run.step(). Drop scheduler.step().")
        with self._interrupts:
            steps = open_loop.ledger.apply([task])
            self._tracker.updated()
            # The rest of the turn, such as a moving average, belongs to this update.
            self._interrupts.hold_for_script()
            if weight:
                self._rule.update(means, totals, steps=steps, version=store.version + 1)
                self._record(open_loop.position[1], {LOSS: totals.loss, **totals.metrics})
        self._samples = 0
        self._schedules = self._schedule_places()

    def _record(self, epoch: int, values: dict[str, float]) -> None:
        if self._recorder:
            self._recorder.update(self._store.version, epoch, self._samples, values, time.time())

    def _schedule_places(self) -> list[object]:
        return [getattr(scheduler, "last_epoch", None) for scheduler in self._store.schedulers]

    def close(self, error: BaseException | None) -> None:
        try:
            self._tracker.close(finished=error is None, whole=self._interrupts.whole)
        except BaseException as failure:
            error = error or failure
            raise
        finally:
            if self._recorder:
                self._recorder.close(error)
            self._feeds.close()
            self._threads.release()
            if self._directory:
                self._directory.close()


def _next_task(ledger: Ledger) -> Task:
    if not ledger.work.portable:
        return ledger.issue([range(ledger.steps, ledger.steps + 1)], [ledger.steps])
    return ledger.issue(
        [ledger.take(ledger.next_batch()[1] if ledger.work.kind is Kind.BATCHES else 1)], [ledger.steps]
    )


def _remaining(rehearsal: Ledger) -> Iterator[range]:
    """The spans that `_next_task` will give."""
    while not rehearsal.finished:
        task = _next_task(rehearsal)
        rehearsal.apply([task])
        yield from task.turns

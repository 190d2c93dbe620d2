"""A `join` worker on the script's thread: the script's loop is where a lease's turns are carried out.

It computes only a lease of the loop that its script is in, on the present connection, that is still wanted.
"""

import logging
import math
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from torch import Tensor

from paramserver.core import cutting
from paramserver.protocol import indices, limits, messages
from paramserver.protocol.errors import UsageError
from paramserver.protocol.tensors.average import LOSS, Totals
from paramserver.protocol.tensors.model import ModelTensors
from paramserver.protocol.tensors.optimizers import Optimizers
from paramserver.protocol.text import printable
from paramserver.protocol.transport.memory import Bucket
from paramserver.shares.following.exchange import Summaries
from paramserver.worker.actions import ActionLoop, Job, RunOver
from paramserver.worker.connection import Received
from paramserver.worker.link import ServerLink
from paramserver.worker.loops.experiment import samples
from paramserver.worker.loops.experiment.script_state import StateFollower
from paramserver.worker.loops.following import TurnFollower, refuse_pieces
from paramserver.worker.loops.loading import Feed, Keys, Turn
from paramserver.worker.loops.replica import Replica
from paramserver.worker.loops.routines import Routine, routine_for
from paramserver.worker.loops.sources import Loop
from paramserver.worker.loops.turn_report import TurnReport
from paramserver.worker.loops.watch.turn import JoinArguments, TurnWatch
from paramserver.worker.threads import ThreadBudget

log = logging.getLogger("paramserver")


class _PlannedTurn(NamedTuple):
    keys: Keys
    rates: messages.Hyperparameters
    """To adopt before it."""
    ends_step: bool


@dataclass
class _Turns:
    """Of one lease."""

    left: deque[_PlannedTurn]
    totals: messages.TurnTotals
    action: messages.RunTurns
    values: Totals = field(default_factory=Totals)
    steps: int = 0
    """Of the worker's own optimizer."""
    followed: list[cutting.TurnLoss] = field(default_factory=list)


class Session(ActionLoop[Turn]):
    def __init__(
        self,
        link: ServerLink,
        threads: ThreadBudget,
        model: ModelTensors,
        optimizers: Optimizers | None,
        joined: JoinArguments | None = None,
        script: messages.Script | None = None,
    ) -> None:
        """Returns once the server has welcomed this worker."""
        super().__init__(link, threads)
        self.version, self.totals = 0, Totals()
        self.opened: messages.LoopOpened | None = None
        """The loop that the server is serving now."""
        self.closed: messages.Position | None = None
        """The loop that it last finished."""
        self._entered: messages.LoopOpened | None = None
        """The loop that the script is in."""
        self._replica, self._optimizers = Replica(model), optimizers
        self._routine = Routine(self._replica, optimizers, None)
        self.watch = TurnWatch(model, optimizers, joined, self.warn)
        self._follower = TurnFollower(model.model)
        self.script_state = StateFollower(joined.state if joined else {})
        self.warnings: list[str] = []
        self._script, self._sampling = script, samples.Sampling()
        self._first_item: bytes | None = None
        self._awaits_first_item = self._welcomed = False
        self._held: dict[int, bytes] | None = None
        """Digests from when this worker left its last loop, to tell whether the script has edited weights since."""
        self._ready_on = -1
        """The connection on which it entered its latest loop."""
        self._feed: Feed | None = None
        """Set while the script is at the top of its loop, or in a turn."""
        self._prepared_at = 0.0
        self._weights: list[Bucket] = []
        self._turns: _Turns | None = None
        self._echoed: int | None = None
        self._metric_names: set[str] = set()
        try:
            while not self._welcomed:
                self.listen()
        except BaseException:
            self.close(messages.Goodbye())
            raise

    # What the script asks for

    def listen(self) -> None:
        """Outside a loop: wait for one message from the server, and take note of it."""
        self._feed = None
        self.advance()
        if self.over:
            raise self.over
        self.receive()

    def pull(self, loop: Loop | None, feed: Feed) -> Turn | None:
        """The next turn of the loop that is open, or None once that is no longer so."""
        self._follower.stop()
        self.watch.end_turn()
        self._feed = feed
        while True:
            # Not before it has entered the loop that the script came here for.
            if self._entered:
                self.catch_up()
            elif self.opened:
                self._entered = self.opened
                self._enter_loop(self.opened, loop, feed)
            if not self._turns and (self.opened is not self._entered or not self.opened):
                self._exit_loop()
                return None
            in_turns = self._turns is not None
            if turn := self.advance():
                return turn
            if in_turns and not self._turns:
                continue
            if self.over:
                raise self.over
            self.pusher.settle()
            if self.link.all_read() and not self._turns:
                feed.prepare()
                self._prepared_at = time.perf_counter()
            self.receive()

    def answer(self, report: TurnReport) -> None:
        """End the turn that `pull` began."""
        turns = self._turns
        assert turns
        if problem := limits.too_many_metrics(self._metric_names, report.values):
            raise UsageError(problem)
        if self._follower.active:
            turns.followed.append(self._follower.end(report.weight))
        if len(turns.left) == 1 and turns.action.of_a_batch == "whole":
            refuse_pieces(turns.followed, turns.action.whole_because)
        self.watch.before_step()
        gradients = self._replica.take_gradients()
        if report.weight:
            self._routine.collect(gradients, report.weight)
            turns.values.add(report.values, report.weight)
            turns.totals.weight += report.weight
        del gradients
        if turns.left.popleft().ends_step and self._routine.takes_steps and not self._step(turns):
            turns.values.add({LOSS: math.nan}, 1.0)
            turns.left.clear()
        if not turns.left:
            self.catch_up()
            self.finish()
        self.watch.after_step()

    def leave(self, reason: str | None) -> None:
        """The script has broken out of its loop. If that was an exception, `close` follows in time to report it."""
        self._follower.stop()
        self.watch.close()
        if reason:
            self.link.send(messages.ScriptWarning(reason, leaves=True))
        self.over, self.opened, self.closed, self._entered, self._turns = RunOver(), None, None, None, None
        self.abandon()
        self.link.leave(after=1.0)

    def close(self, goodbye: messages.Goodbye) -> None:
        self._follower.stop()
        self.watch.close()
        self.over = self.over or RunOver()
        self.link.close(goodbye)
        self.threads.release()

    # What the server says

    def hear(self, received: Received) -> bool:
        match message := received.message:
            case messages.Welcome():
                if not self._welcomed:
                    self.worker_id, self.seed, self._welcomed = message.worker, message.seed, True
                self.opened, self.closed, self._weights = None, None, []
                self._connect(message, received.bucket)
            case messages.LoopOpened(version=version):
                self.opened, self.version = message, version
            case messages.LoopClosed(position, version, metrics):
                self.opened, self.closed, self.version, self.totals = None, position, version, Totals(metrics)
            case messages.Started(lease):
                self._echoed = lease
            case messages.ScriptWarning(text):
                self._note(printable(text))
        return True

    def _connect(self, welcome: messages.Welcome, shared_weights: Bucket | None) -> None:
        self._held = None
        if type(self._routine) is not (routine := routine_for(welcome.mode)):
            self._routine = routine(self._replica, self._optimizers, None)
        self._routine.clip_norm = welcome.clip_norm
        self._routine.connect(shared_weights)

    def warn(self, text: str) -> None:
        self._note(text)
        self.link.send(messages.ScriptWarning(text))

    def _note(self, warning: str) -> None:
        if warning not in self.warnings:
            log.warning("%s", warning)
            self.warnings.append(warning)

    # Loops, and their leases

    def _enter_loop(self, opened: messages.LoopOpened, loop: Loop | None, feed: Feed) -> None:
        self._metric_names.clear()
        self.watch.before_loop()
        self.script_state.follow(opened.state.now)
        self._replica.model.check_unchanged()
        self._replica.follow(opened.groups, opened.frozen)
        self._routine.enter_loop(opened.groups)
        self.watch.enter_loop(loop, opened, own_steps=self._routine.takes_steps)
        self._first_item, self._awaits_first_item = None, bool(loop and loop.compare and loop.source.kind == "own")
        digests = None
        if self._held is None or self._held != self._replica.digests(self._held):
            digests = list(self._replica.digests(self._replica.frozen).items())
        ready = messages.Ready(opened.position, loop.source if loop else None, feed.lookahead, digests)
        ready.samples = self._sampling.take(loop, opened) if loop else []
        ready.script = self._script if self._ready_on != self.link.connection else None
        self._ready_on = self.link.connection
        self.link.send(ready)

    def _exit_loop(self) -> None:
        self._entered = None
        self.watch.exit_loop()
        self._routine.exit_loop()
        if self._ready_on == self.link.connection:
            self._held = self._replica.digests(self._routine.held_for_server())
        self.watch.between_loops()

    def like(self, key: int) -> Tensor:
        return self._replica.model[key]

    def load(self, weights: Bucket) -> None:
        self._weights.append(weights)

    def perform(self, action: messages.Action, job: Job) -> Iterator[Turn | None]:
        if not isinstance(action, messages.RunTurns):
            # A token is no reason to take a server's code.
            job.answer.handed_back = True
            return
        # Loading ahead is free only until the weights arrive.
        job.began = self.arrived_at
        totals = job.answer.totals = messages.TurnTotals(loading=max(0.0, self._prepared_at - job.began))
        self._routine.rewind()
        # The server cannot use their shared memory again until they are let go.
        loaded, self._weights = self._replica.load(self._weights), []
        if self._entered:
            self.watch.written(self._routine.held_for_server(), [*loaded, *self._routine.stepped()])
        feed, entered = self._feed, self._entered
        if feed and entered and entered is self.opened and action.position == entered.position and self._wanted(job):
            self._turns = turns = _Turns(self._begin(action, job, feed), totals, action)
            while action.suspect and self._echoed != job.orders.lease and self._wanted(job):
                yield None
            while turns.left and self._wanted(job) and (turn := self._next_turn(turns, feed)):
                yield turn
            self._turns, totals.exhausted = None, self._wanted(job) and not totals.samples
            if self._wanted(job) and totals.samples and not job.answer.alone:
                self._report(job, turns)
                return
        job.answer.handed_back = True

    def _wanted(self, job: Job) -> bool:
        return not (job.cancelled or self.void(job))

    def _begin(self, action: messages.RunTurns, job: Job, feed: Feed) -> deque[_PlannedTurn]:
        self.version = action.version
        self.link.send(messages.Started(job.orders.lease))
        self._replica.drop_gradients()
        self._routine.begin()
        steps, planned = indices.unpack(job.received.bucket), deque[_PlannedTurn]()
        for keys, rates in zip(steps.indices, steps.rates, strict=True):
            parts = feed.pieces(keys)
            planned += [_PlannedTurn(part, [] if at else rates, at == len(parts) - 1) for at, part in enumerate(parts)]
        feed.expect([turn.keys for turn in planned] + [part for keys in steps.upcoming for part in feed.pieces(keys)])
        return planned

    def _next_turn(self, turns: _Turns, feed: Feed) -> Turn | None:
        planned, began = turns.left[0], time.perf_counter()
        assert self.job
        with self.job.span("load data"):
            turn = feed.load(planned.keys)
        turns.totals.loading += time.perf_counter() - began
        if turn is None:
            return None
        turns.totals.samples += turn.samples
        if self._optimizers:
            self._optimizers.adopt(planned.rates)
        if self._awaits_first_item:
            self._first_item, self._awaits_first_item = samples.digest(turn.batch), False
        # A worker that steps on this one turn has the whole gradient of its step.
        self.watch.begin_turn(whole_gradient=self._routine.takes_steps and planned.ends_step)
        action, in_pieces = turns.action, len(turns.left) + len(turns.followed) > 1
        if action.of_a_batch == "share" or (action.of_a_batch and in_pieces):
            gather = None if in_pieces else partial(self._gather, self.job, turns.totals)
            self._follower.begin(turn, action.version, gather, own_statistics=action.own_statistics)
        return turn

    def _gather(self, job: Job, totals: messages.TurnTotals, number: int, own: Summaries) -> tuple[Summaries, int]:
        began = time.perf_counter()
        # A graph from an earlier turn may go backward in this one.
        gathered = self.gather(job, number, own) if job is self.job else (own, 0)
        totals.waited += time.perf_counter() - began
        return gathered

    def _step(self, turns: _Turns) -> bool:
        turns.steps += 1
        sound = self._routine.end_turn()
        self.watch.written(self._routine.held_for_server(), self._routine.stepped())
        return sound

    def _report(self, job: Job, turns: _Turns) -> None:
        totals = turns.totals
        totals.metrics, totals.turns = turns.values.sums, turns.steps if turns.left else None
        totals.first_item, self._first_item = self._first_item, None
        if turns.action.of_a_batch == "share":
            totals.followed = [(each.samples, each.weight, list(each.terms), each.mixes) for each in turns.followed]
        if job.push:
            job.push.weight = totals.weight
        if totals.weight:
            for key, mean in self._routine.result().items():
                assert job.push
                job.push.emit(key, mean)
            job.buffers = self._replica.changed_buffers()

"""A `join` worker on the script's thread: it feeds the state machine what happens, and carries out what it decides."""

import logging
import math
import time
from collections.abc import Callable

import torch

from paramserver.protocol import indices, limits, messages
from paramserver.protocol.errors import UsageError
from paramserver.protocol.tensors import buckets
from paramserver.protocol.tensors.average import LOSS, Totals
from paramserver.protocol.tensors.buckets import SET, Item
from paramserver.protocol.tensors.model import ModelTensors
from paramserver.protocol.tensors.optimizers import Optimizers
from paramserver.protocol.text import printable
from paramserver.protocol.transport.addresses import Address
from paramserver.protocol.transport.keys import Keys
from paramserver.protocol.transport.memory import Bucket
from paramserver.worker.link import ServerLink
from paramserver.worker.loops.experiment import samples
from paramserver.worker.loops.experiment.script_state import StateFollower
from paramserver.worker.loops.job import Job
from paramserver.worker.loops.loading import Feed, Turn
from paramserver.worker.loops.place import Event, Instruction, Phase, RunOver, WorkerState
from paramserver.worker.loops.replica import Replica
from paramserver.worker.loops.routines import Routine, routine_for
from paramserver.worker.loops.sources import Loop
from paramserver.worker.loops.turn_report import TurnReport
from paramserver.worker.loops.watch.turn import JoinArguments, TurnWatch
from paramserver.worker.pushing import Pusher
from paramserver.worker.threads import ThreadBudget

log = logging.getLogger("paramserver")

_SUMMABLE_WEIGHTS = (1e-6, 1e12)
"""A gradient times a weight outside these could leave float32's range, so it goes direct."""


class Session:
    def __init__(
        self,
        model: ModelTensors,
        optimizers: Optimizers | None,
        *,
        locate: Callable[[], Address],
        token: str,
        name: str | None,
        wait: float,
        threads: int | None,
        joined: JoinArguments | None,
        script: messages.Script | None,
    ) -> None:
        """Returns once the server has welcomed this worker."""
        self.state = WorkerState()
        self.totals = Totals()
        self._replica, self._optimizers = Replica(model), optimizers
        self._routine = Routine(self._replica, optimizers, None)
        self.watch = TurnWatch(model, optimizers, joined, self.warn)
        self.script_state = StateFollower(joined.state if joined else {})
        self.warnings: list[str] = []
        self._script, self._sampling = script, samples.Sampling()
        self._first_item: bytes | None = None
        self._awaits_first_item = False
        self._pusher = Pusher()
        self._threads = ThreadBudget(threads)
        self._held: dict[int, bytes] | None = None
        """Digests from when this worker left its last loop, to tell whether the script has edited weights since."""
        self._ready_on = -1
        """The connection on which it entered its latest loop."""
        self._job: Job | None = None
        self._metric_names: set[str] = set()
        self._link = ServerLink(
            locate,
            Keys.from_token(token),
            name=name,
            wait=wait,
            largest=limits.bucket_bytes(model.nbytes),
            manifest=model.manifest,
            has_optimizer=optimizers is not None,
        )
        try:
            while self._link.connection < 0:
                self.listen()
        except BaseException:
            self.close(messages.Goodbye())
            raise

    @property
    def version(self) -> int:
        return self.state.version

    # What the script asks for

    def listen(self) -> None:
        """Outside a loop: wait for one message from the server, and take note of it."""
        for instruction in self.state.handle(Event.LOOP_WANTED):
            self._carry_out(instruction)

    def pull(self, loop: Loop | None, feed: Feed) -> Turn | None:
        """The next turn of the loop that is open, or None once that is no longer so."""
        self.watch.end_turn()
        prepared_at = 0.0
        while True:
            # Not before it has entered the loop that the script came here for.
            if self.state.entered:
                self._catch_up()
            for instruction in self.state.handle(Event.TURN_WANTED):
                match instruction:
                    case Instruction.ENTER_LOOP:
                        self._enter_loop(loop, feed)
                    case Instruction.EXIT_LOOP:
                        self._exit_loop()
                        return None
                    case Instruction.BEGIN:
                        self._begin(feed, prepared_at)
                    case Instruction.GIVE_TURN:
                        if turn := self._next_turn(feed):
                            return turn
                    case Instruction.WAIT:
                        self._pusher.settle()
                        if self._link.all_read() and self.state.phase is not Phase.CONFIRMING:
                            feed.prepare()
                            prepared_at = time.perf_counter()
                        self._receive()
                    case _:
                        self._carry_out(instruction)

    def answer(self, report: TurnReport) -> None:
        """End the turn that `pull` began."""
        job = self._job
        assert job
        if problem := limits.too_many_metrics(self._metric_names, report.values):
            raise UsageError(problem)
        self.watch.before_step()
        gradients = self._replica.take_gradients()
        if report.weight:
            self._routine.collect(gradients, report.weight)
            job.totals.add(report.values, report.weight)
            job.weight += report.weight
        if job.pieces.popleft().ends_step and self._routine.takes_steps and not self._step(job):
            job.totals.add({LOSS: math.nan}, 1.0)
            job.pieces.clear()
        if not job.pieces:
            self._catch_up()
            self._computed()
        self.watch.after_step()

    def leave(self, reason: str | None) -> None:
        """The script has broken out of its loop. If that was an exception, `close` follows in time to report it."""
        self.watch.close()
        if reason:
            self._link.send(messages.ScriptWarning(reason, leaves=True))
        self.state = WorkerState(self.version, over=RunOver())
        self._link.leave(after=1.0)

    def close(self, goodbye: messages.Goodbye) -> None:
        self.watch.close()
        self.state.handle(RunOver())
        self._link.close(goodbye)
        self._threads.release()

    # What the server says

    def _catch_up(self) -> None:
        while not self.state.over and not self._link.all_read():
            self._receive()

    def _receive(self) -> None:
        first = self._link.connection < 0
        received = self._link.receive()
        if isinstance(received, BaseException):
            self.state.handle(received)
            return
        self.state.handle(message := received.message)
        match message:
            case messages.Welcome():
                if first:
                    self.worker_id, self.seed = message.worker, message.seed
                self._connect(message, received.bucket)
            case messages.LoopClosed(metrics=metrics):
                self.totals = Totals(metrics)
            case messages.ScriptWarning(text):
                self._note(printable(text))
            case messages.Compute():
                self._job = Job(message, indices.unpack(received.bucket), received.connection)
                self._link.weights.expect(message.weights)
        if self._job and self.state.phase is Phase.DOWNLOADING:
            self._job.weights += iter(self._link.weights.pop, None)
            if not self._link.weights:
                self._job.arrived = received.time
                self.state.handle(Event.WEIGHTS_ARRIVED)

    def _connect(self, welcome: messages.Welcome, shared_weights: Bucket | None) -> None:
        self._held = None
        # Whether the last push counted is unknown. Forgetting it cannot count a sample twice.
        self._pusher.judged(False)
        if type(self._routine) is not (routine := routine_for(welcome.mode)):
            self._routine = routine(self._replica, self._optimizers, None)
        self._routine.clip_norm = welcome.clip_norm
        self._routine.connect(shared_weights)

    def warn(self, text: str) -> None:
        self._note(text)
        self._link.send(messages.ScriptWarning(text))

    def _note(self, warning: str) -> None:
        if warning not in self.warnings:
            log.warning("%s", warning)
            self.warnings.append(warning)

    # What the state machine decides

    def _carry_out(self, instruction: Instruction) -> None:
        job = self._job
        match instruction:
            case Instruction.WAIT:
                self._receive()
            case Instruction.STOP if self.state.over:
                raise self.state.over
            case Instruction.LOAD if job:
                self._load(job)
            case Instruction.PUSH if job and job.samples:
                self._push(job)
            case Instruction.PUSH if job:
                self._link.send(messages.HandBack(job.lease.lease, exhausted=True))
            case Instruction.HAND_BACK if job:
                message = messages.HandBack(job.lease.lease, busy=job.busy, samples=job.samples)
                self._link.send(message, connection=job.connection)

    def _enter_loop(self, loop: Loop | None, feed: Feed) -> None:
        opened = self.state.entered
        assert opened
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
        ready.script = self._script if self._ready_on != self._link.connection else None
        self._ready_on = self._link.connection
        self._link.send(ready)

    def _exit_loop(self) -> None:
        self.watch.exit_loop()
        self._routine.exit_loop()
        if self._ready_on == self._link.connection:
            self._held = self._replica.digests(self._routine.held_for_server())
        self.watch.between_loops()

    def _load(self, job: Job) -> None:
        self._pusher.judged(job.lease.counted)
        self._routine.rewind()
        loaded = self._replica.load(job.weights)
        # The server cannot use their shared memory again until they are let go.
        job.weights.clear()
        if self.state.entered:
            self.watch.written(self._routine.held_for_server(), [*loaded, *self._routine.stepped()])

    def _begin(self, feed: Feed, prepared_at: float) -> None:
        job = self._job
        assert job
        self._link.send(messages.Started(job.lease.lease))
        self._threads.share_with(job.lease.neighbours)
        self._replica.drop_gradients()
        self._routine.begin()
        job.plan(feed)
        # Loading ahead is free only until the weights arrive.
        job.loading = max(0.0, prepared_at - job.arrived)

    def _next_turn(self, feed: Feed) -> Turn | None:
        job = self._job
        assert job
        piece, began = job.pieces[0], time.perf_counter()
        turn = feed.load(piece.keys)
        job.loading += time.perf_counter() - began
        if turn is None:
            self._computed()
            return None
        job.samples += turn.samples
        if self._optimizers:
            self._optimizers.adopt(piece.rates)
        if self._awaits_first_item:
            self._first_item, self._awaits_first_item = samples.digest(turn.batch), False
        # A worker that steps on this one turn has the whole gradient of its step.
        self.watch.begin_turn(whole_gradient=self._routine.takes_steps and piece.ends_step)
        return turn

    def _step(self, job: Job) -> bool:
        job.steps += 1
        sound = self._routine.end_turn()
        self.watch.written(self._routine.held_for_server(), self._routine.stepped())
        return sound

    def _computed(self) -> None:
        for instruction in self.state.handle(Event.COMPUTED):
            self._carry_out(instruction)

    def _push(self, job: Job) -> None:
        model, lease = self._replica.model, job.lease
        means = {key: mean.to(model[key].dtype) for key, mean in self._routine.result().items()} if job.weight else {}
        push = messages.Push(lease.lease, job.weight, job.samples, job.totals.sums, job.busy, job.loading)
        push.turns = job.steps if job.pieces else None
        push.first_item, self._first_item = self._first_item, None
        if lease.summing:
            push.absent = self._add_to_sum(lease.summing, job, means)
        items = (
            self._pusher.items(means, job.weight, lease.codec) + self._replica.changed_buffers() if job.weight else []
        )
        self._link.send(push, items)

    def _add_to_sum(self, summing: messages.Summing, job: Job, means: dict[int, torch.Tensor]) -> tuple[int, ...]:
        """Take what the chain sums out of `means`, and return what it has no gradient for."""
        model, absent = self._replica.model, []
        summable = _SUMMABLE_WEIGHTS[0] <= job.weight <= _SUMMABLE_WEIGHTS[1]
        for place, keys in enumerate(summing.layout):
            weighted = []
            for key in keys:
                if summable and key in means and not means[key].is_sparse:
                    weighted.append(Item(key, SET, (means.pop(key).mul_(job.weight),)))
                else:
                    weighted.append(Item(key, SET, (model[key].new_zeros(()).expand_as(model[key]),)))
                    absent.append(key)
            self._link.add_to_sum(summing, job.lease.lease, place, buckets.pack(weighted))
        return tuple(absent)

"""A worker's side of the run, on the script's thread: it follows the server from loop to loop, and answers leases."""

import contextlib
import logging
import math
import platform
import queue
import secrets
import time
from collections.abc import Callable, Mapping

import torch

from paramserver.protocol import limits, messages
from paramserver.protocol.errors import ServerStopped
from paramserver.protocol.release import RELEASE
from paramserver.protocol.tensors import buckets
from paramserver.protocol.tensors.average import LOSS, Totals
from paramserver.protocol.tensors.model import ModelTensors
from paramserver.protocol.tensors.optimizers import Optimizers
from paramserver.protocol.text import printable
from paramserver.protocol.transport import shared_memory
from paramserver.protocol.transport.addresses import Address
from paramserver.protocol.transport.keys import Keys
from paramserver.protocol.transport.transfers import Spare
from paramserver.worker.client import Client
from paramserver.worker.connection import Arrival
from paramserver.worker.job import Job
from paramserver.worker.loading import Feed, Turn
from paramserver.worker.pushing import Pusher
from paramserver.worker.replica import Replica
from paramserver.worker.report import Report
from paramserver.worker.routines import Routine
from paramserver.worker.threads import ThreadBudget
from paramserver.worker.watch import GradientWatch, OutsiderWatch, SettingsWatch, WeightWatch

log = logging.getLogger("paramserver")


class RunOver(Exception):
    """The server has finished."""


class Session:
    def __init__(
        self,
        model: ModelTensors,
        optimizers: Optimizers | None,
        routines: Mapping[str, type[Routine]],
        *,
        locate: Callable[[], Address],
        token: str,
        name: str | None,
        wait: float,
        threads: int | None,
    ) -> None:
        """Returns once the server has welcomed this worker."""
        self.version = 0
        self.totals = Totals()
        self.opened: messages.LoopOpened | None = None
        """The loop that the server is serving now."""
        self.closed: messages.Position | None = None
        """The loop that it last finished."""
        self._replica = Replica(model)
        self._optimizers = optimizers
        self._routines = routines
        self._routine = Routine(self._replica, optimizers, None)
        self._weights, self._gradients = WeightWatch(model), GradientWatch(model)
        self._settings, self._outsiders = SettingsWatch(optimizers), OutsiderWatch(model)
        self._pusher = Pusher()
        self._pool: shared_memory.Pool | None = None
        self._threads = ThreadBudget(threads)
        self._connection = -1
        self._entered: messages.LoopOpened | None = None
        self._held: dict[int, bytes] | None = None
        """Digests from when this worker left its last loop, to tell whether the script has edited weights since."""
        self._offered: Arrival | None = None
        self._job: Job | None = None
        self._prepared_at = 0.0
        self._spare = Spare()
        self._pushed: object = None
        self._over: BaseException | None = None
        self._probe: shared_memory.Segment | None = None
        if shared_memory.network():
            with contextlib.suppress(OSError):
                self._probe = shared_memory.Segment.create(0)
        hello = messages.Hello(
            protocol=messages.VERSION,
            release=RELEASE,
            torch=str(torch.__version__),
            name=printable(name or platform.node(), limits.NAME_LENGTH),
            process=secrets.token_bytes(16),
            manifest=model.manifest,
            machine=shared_memory.machine(),
            network=shared_memory.network(),
            probe=self._probe.name if self._probe else None,
            has_optimizer=optimizers is not None,
        )
        self._client = Client(locate, Keys.from_token(token), hello, wait, limits.bucket_bytes(model.nbytes))
        try:
            while self._connection < 0:
                self.listen()
        except BaseException:
            self.close(messages.Goodbye())
            raise

    def listen(self) -> None:
        """Wait for one message from the server, and take note of it."""
        if self._over:
            raise self._over
        if self._offered and not self._current(self._offered):
            self._hand_back(self._offered)
        while True:
            # In slices, since Ctrl-C cannot interrupt a wait on Windows.
            with contextlib.suppress(queue.Empty):
                self._note(self._client.inbox.get(timeout=0.25))
                return

    def _catch_up(self) -> None:
        while not self._over and not self._client.inbox.empty():
            self._note(self._client.inbox.get())

    def _note(self, arrival: Arrival | BaseException) -> None:
        if isinstance(arrival, BaseException):
            self._over = arrival
            return
        match arrival.message:
            case messages.Welcome() as welcome:
                self._connect(arrival, welcome)
            case messages.LoopOpened() as opened:
                self.opened, self.version = opened, opened.version
            case messages.LoopClosed(position, version, metrics):
                self.opened, self.closed, self.version, self.totals = None, position, version, Totals(metrics)
            case messages.Compute():
                self._offered = arrival
            case messages.Cancel(lease) if self._job and self._job.lease.lease == lease:
                self._job.cancelled = True
            case messages.Started() if self._job:
                self._job.unconfirmed = False
            case messages.Goodbye(error):
                self._over = ServerStopped(f"The server stopped: {printable(error)}") if error else RunOver()

    def _connect(self, arrival: Arrival, welcome: messages.Welcome) -> None:
        if self._connection < 0:
            self.worker_id, self.seed = welcome.worker, welcome.seed
        self._connection = arrival.connection
        self.opened = self.closed = self._entered = self._held = self._offered = None
        # Whether the last push counted is unknown. Forgetting it cannot count a sample twice.
        self._pusher.judged(False)
        self._pool = shared_memory.Pool() if welcome.shares_memory else None
        if type(self._routine) is not self._routines[welcome.mode]:
            self._routine = self._routines[welcome.mode](self._replica, self._optimizers, None)
        self._routine.clip_norm = welcome.clip_norm
        self._routine.connect(arrival.bucket)

    def _send(self, message: messages.Message) -> None:
        self._client.send(self._connection, message)

    def _remark(self, text: str | None) -> None:
        if text:
            log.warning("%s", text)
            self._send(messages.ScriptWarning(text))

    def pull(self, source: messages.Source | None, feed: Feed) -> Turn | None:
        """The next turn of the loop that is open, or None once that is no longer so."""
        self._remark(self._settings.check())
        self._remark(self._outsiders.check())
        opened = self._entered or self._enter(source, feed)
        while True:
            self._catch_up()
            if self._job and (turn := self._next_turn(self._job, feed)):
                return turn
            if self.opened is not opened:
                self._exit_loop()
                return None
            if self._offered and self._current(self._offered):
                self._start(self._offered, feed)
                continue
            self._pusher.settle()
            if self._client.inbox.empty():
                feed.prepare()
                self._prepared_at = time.monotonic()
            self.listen()

    def _enter(self, source: messages.Source | None, feed: Feed) -> messages.LoopOpened:
        assert self.opened
        opened = self._entered = self.opened
        self._replica.model.check_unchanged()
        self._replica.follow(opened.groups, opened.frozen)
        self._routine.enter_loop(opened.groups)
        self._outsiders.enter_loop()
        digests = None
        if self._held is None or self._held != self._replica.digests(self._held):
            digests = list(self._replica.digests(self._replica.frozen).items())
        self._send(messages.Ready(opened.position, source, feed.lookahead, digests))
        return opened

    def _exit_loop(self) -> None:
        self._weights.check(last=True)
        self._routine.exit_loop()
        if self._entered:
            self._held = self._replica.digests(self._routine.held_for_server())
        self._entered = None

    def _current(self, arrival: Arrival) -> bool:
        assert isinstance(arrival.message, messages.Compute)
        return bool(self.opened and self.opened is self._entered and arrival.message.position == self.opened.position)

    def _load(self, arrival: Arrival) -> messages.Compute:
        assert isinstance(arrival.message, messages.Compute)
        self._offered = self._pushed = None
        self._pusher.judged(arrival.message.counted)
        self._weights.check()
        self._routine.rewind()
        if arrival.bucket:
            self._replica.load(arrival.bucket)
        if self._entered:
            loaded = [entry.index for entry in arrival.bucket.entries] if arrival.bucket else []
            self._weights.written(self._routine.held_for_server(), [*loaded, *self._routine.stepped()])
        return arrival.message

    def _hand_back(self, arrival: Arrival) -> None:
        # The server counts the weights as delivered, even with a lease that has been overtaken.
        self._send(messages.HandBack(self._load(arrival).lease))

    def _start(self, arrival: Arrival, feed: Feed) -> None:
        lease = self._load(arrival)
        self._send(messages.Started(lease.lease))
        self.version = lease.version
        self._threads.share_with(lease.neighbours)
        self._replica.drop_gradients()
        self._routine.begin()
        job = self._job = Job.plan(lease, arrival.connection, arrival.time, feed)
        # Loading ahead is free only until the lease arrives.
        job.loading = max(0.0, self._prepared_at - arrival.time)
        while job.unconfirmed and job.connection == self._connection:
            self.listen()

    def _void(self, job: Job) -> bool:
        """Drop the job if its answer is no longer wanted."""
        if job.cancelled or self._over or job.connection != self._connection:
            self._job = None
            self._client.send(job.connection, messages.HandBack(job.lease.lease, busy=job.busy, samples=job.samples))
        return self._job is None

    def _next_turn(self, job: Job, feed: Feed) -> Turn | None:
        if self._void(job):
            return None
        piece, began = job.pieces[0], time.monotonic()
        turn = feed.load(piece.keys)
        job.loading += time.monotonic() - began
        if turn is None and job.samples:
            self._push(job)
        elif turn is None:
            self._job = None
            self._send(messages.HandBack(job.lease.lease, exhausted=True))
        else:
            job.samples += turn.samples
            if self._optimizers:
                self._optimizers.adopt(piece.rates)
            self._settings.adopted()
            self._outsiders.begin_turn()
            # A worker that steps on this one turn has the whole gradient of its step.
            if not (self._routine.takes_steps and piece.ends_step):
                self._gradients.begin_turn()
        return turn

    def answer(self, report: Report) -> None:
        """End the turn that `pull` began."""
        job = self._job
        assert job
        self._remark(self._gradients.end_turn())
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
            if not self._void(job):
                self._push(job)

    def _step(self, job: Job) -> bool:
        job.steps += 1
        self._weights.check()
        sound = self._routine.end_turn()
        self._weights.written(self._routine.held_for_server(), self._routine.stepped())
        return sound

    def _push(self, job: Job) -> None:
        self._job = None
        items = []
        if job.weight:
            model = self._replica.model
            means = {index: mean.to(model[index].dtype) for index, mean in self._routine.result().items()}
            items = self._pusher.items(means, job.weight, job.lease.codec) + self._replica.changed_buffers()
        bucket = buckets.pack(items, self._pool, self._spare)
        push = messages.Push(job.lease.lease, job.weight, job.samples, job.totals.sums, job.busy, job.loading)
        if job.pieces:
            push.turns = job.steps
        self._client.send(job.connection, push, bucket)
        # The server reads shared memory in place, until it sends the next lease.
        self._pushed = bucket if bucket.segment else None

    def leave(self) -> None:
        """The script has broken out of its loop. If that was an exception, `close` follows in time to report it."""
        self._over, self.opened, self.closed = RunOver(), None, None
        self._client.leave(messages.Goodbye(), after=1.0)

    def close(self, goodbye: messages.Goodbye) -> None:
        self._over = self._over or RunOver()
        self._client.close(goodbye)
        self._threads.release()
        self._gradients.unhook()

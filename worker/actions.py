"""The one action loop: a worker carries out its leases in order, under `parallel` and `join` alike.

Its rules:
- It answers each lease exactly once, unless the connection ends first.
- It loads every lease's weights, whatever becomes of the rest, since the server counts them as delivered.
  Those of a lease that brings nothing else may still be arriving when it gives way to the next.
- It pushes nothing for a lease that is handed back or has failed.
"""

import contextlib
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from torch import Tensor

from paramserver.protocol import limits, messages
from paramserver.protocol.errors import ProtocolError, ServerStopped
from paramserver.protocol.tensors.buckets import Item
from paramserver.protocol.text import printable
from paramserver.protocol.transport.memory import Bucket
from paramserver.shares.following import exchange
from paramserver.shares.following.exchange import Summaries
from paramserver.worker.connection import Received
from paramserver.worker.gradients import GradientPush
from paramserver.worker.link import ServerLink
from paramserver.worker.pushing import Pusher
from paramserver.worker.threads import ThreadBudget

T = TypeVar("T")


class RunOver(Exception):
    """The server has finished."""


class _Void(BaseException):
    """The lease's connection has ended. It is no Exception, so that a target cannot swallow it."""


@dataclass(eq=False)
class Job:
    """A lease, while it is carried out."""

    orders: messages.Orders
    received: Received
    answer: messages.Answer
    began: float = 0.0
    """When its computing did, moved on by each wait since."""
    cancelled: bool = False
    push: GradientPush | None = None
    buffers: Sequence[Item] = ()
    """They go with the push."""
    result: Bucket | None = None
    exchanges: deque[messages.Exchange] = field(default_factory=deque)
    spans: list[messages.Span] = field(default_factory=list)

    @property
    def brings_only_weights(self) -> bool:
        return all(isinstance(action, messages.Sync) for action in self.orders.actions)

    @contextlib.contextmanager
    def span(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        finally:
            if self.orders.traced and len(self.spans) < limits.SPANS - 1:
                self.spans.append(messages.Span(name, began, time.perf_counter() - began))


class ActionLoop(ABC, Generic[T]):
    """An action may hand the thread to the script by yielding a T. None means that a message has to come first."""

    def __init__(self, link: ServerLink, threads: ThreadBudget) -> None:
        self.link, self.threads, self.pusher = link, threads, Pusher()
        self.over: BaseException | None = None
        """What has ended this worker's part in the run."""
        self.job: Job | None = None
        self.arrived_at = 0.0
        """When the latest lease or weights did."""
        self._queue: deque[Job | messages.Message] = deque()
        self._working: Generator[T | None, None, None] | None = None
        self.arriving: set[int] = set()
        """Tensors that an action must wait for before it reads them."""

    @abstractmethod
    def hear(self, received: Received) -> bool:
        """Take any other message at once, or return False to have it `take`n after the leases before it."""

    def take(self, message: messages.Message) -> None:
        pass

    @abstractmethod
    def load(self, weights: Bucket) -> None: ...

    @abstractmethod
    def perform(self, action: messages.Action, job: Job) -> Iterator[T | None]:
        """Any action but Sync and Push."""

    @abstractmethod
    def like(self, key: int) -> Tensor:
        """With the shape and dtype of this gradient."""

    def failed(self, job: Job, error: BaseException) -> None:
        """Put it in the answer, or raise it."""
        raise error

    def receive(self) -> None:
        """Wait for one message."""
        received = self.link.receive()
        if isinstance(received, BaseException):
            self.over = self.over or received
            return
        match message := received.message:
            case messages.Orders():
                self._queue.append(Job(message, received, messages.Answer(message.lease)))
                self.arrived_at = received.time
            case messages.Weights():
                self.arrived_at = received.time
            case messages.Cancel(lease):
                for job in self._jobs(lease):
                    job.cancelled = True
            case messages.Exchange(lease):
                for job in self._jobs(lease):
                    job.exchanges.append(message)
            case messages.Goodbye(error):
                stop = ServerStopped(f"The server stopped: {printable(error)}") if error else RunOver()
                self.over = self.over or stop
            case messages.Welcome():
                # Whether the last push counted is unknown. Forgetting it cannot count a sample twice.
                self.pusher.judged(False)
                self._queue.clear()
                self.arriving.clear()
                self.hear(received)
            case _ if not self.hear(received):
                self._queue.append(message)

    def _jobs(self, lease: int) -> list[Job]:
        return [job for job in (self.job, *self._queue) if isinstance(job, Job) and job.orders.lease == lease]

    def gather(self, job: Job, number: int, own: Summaries) -> tuple[Summaries, int]:
        """Once the exchanges have failed, the share goes on by itself, so that its answer still shows its speed."""
        if not job.answer.alone:
            self.link.send(messages.Exchange(job.orders.lease, number, [exchange.encoded(own)]), urgent=True)
            began = time.perf_counter()
            with job.span("exchange"):
                while not (job.exchanges or job.cancelled or self.void(job)):
                    self.receive()
            job.began += time.perf_counter() - began
            if job.exchanges and (theirs := job.exchanges.popleft()).parts and theirs.number == number:
                with contextlib.suppress(ProtocolError):
                    return exchange.decoded(theirs.parts, own)
            job.answer.alone = True
        return own, 0

    def catch_up(self) -> None:
        while not self.over and not self.link.all_read():
            self.receive()

    def advance(self) -> T | None:
        """Work until an action yields, or nothing is left to do."""
        while self._working or (self._queue and not self.over):
            if self._working:
                with contextlib.suppress(StopIteration):
                    return next(self._working)
                self.abandon()
            else:
                self.begin()
        return None

    def begin(self) -> None:
        """Make the next lease the present one, having taken the messages before it."""
        self.take_messages()
        if self._queue and isinstance(first := self._queue.popleft(), Job):
            self.job, self._working = first, self._work(first)

    def step(self) -> bool:
        """Go on with the present lease, and begin no other. False if it has ended."""
        with contextlib.suppress(StopIteration):
            next(self._working or iter(()))
            return True
        self.abandon()
        return False

    def next_job(self) -> Job | None:
        return next((each for each in self._queue if isinstance(each, Job)), None)

    def take_messages(self) -> None:
        """Those that no lease comes before."""
        while self._queue and not isinstance(first := self._queue[0], Job):
            self._queue.popleft()
            self.take(first)

    def finish(self) -> None:
        """Go on with the present lease, whose action has nothing more to yield, and begin no other."""
        if self._working:
            next(self._working, None)
            self.abandon()

    def abandon(self) -> None:
        """Let go of the present lease, answered or not."""
        self._working = self.job = None

    def void(self, job: Job) -> bool:
        return self.over is not None or job.received.connection != self.link.connection

    def _work(self, job: Job) -> Generator[T | None, None, None]:
        orders, answer, job.began = job.orders, job.answer, time.perf_counter()
        self.threads.share_with(orders.neighbours)
        for push in (action for action in orders.actions if isinstance(action, messages.Push)):
            self.pusher.judged(push.counted)
            job.push = GradientPush(self.link, orders.lease, push, self.like, self.pusher)
        with contextlib.suppress(_Void):
            try:
                for action in orders.actions:
                    if not answer.handed_back:
                        with job.span(_NAMES.get(type(action)) or type(action).__name__.lower()):
                            yield from self._carry_out(action, job)
            except (Exception, SystemExit) as error:
                job.result = None
                self.failed(job, error)
            if not job.brings_only_weights:
                self.load_all(job)
            now = time.perf_counter()
            answer.busy, answer.buckets = max(0.0, now - job.began), job.push.buckets if job.push else 0
            if orders.traced:
                answer.spans = [messages.Span("lease", job.received.time, now - job.received.time), *job.spans]
            if job.received.connection == self.link.connection:
                self.link.send(answer, job.result)

    def _carry_out(self, action: messages.Action, job: Job) -> Iterator[T | None]:
        match action:
            case messages.Sync(weights, arriving):
                if not self.arriving.isdisjoint(arriving):
                    self.load_all(job)
                self.link.weights.expect(weights)
                self.arriving.update(arriving)
                while self.link.weights and not (arriving and (not job.brings_only_weights or self.next_job())):
                    if not self._load_one(job):
                        yield None
                job.began = time.perf_counter()
            case messages.Push():
                assert job.push
                job.push.finish(job.buffers)
                job.answer.absent = tuple(job.push.absent)
            case _:
                yield from self.perform(action, job)

    def _load_one(self, job: Job) -> Bucket | None:
        if self.void(job):
            raise _Void
        if bucket := self.link.weights.pop():
            self.load(bucket)
            self.arriving.difference_update(entry.index for entry in bucket.entries)
        return bucket

    def load_next(self, job: Job) -> list[int]:
        """Wait for the next bucket of weights, and return the keys that it wrote."""
        began = time.perf_counter()
        with job.span("wait for weights"):
            while (bucket := self._load_one(job)) is None:
                if not self.link.weights:
                    raise ProtocolError("fewer weights than it announced")
                self.receive()
        job.began += time.perf_counter() - began
        return [entry.index for entry in bucket.entries]

    def load_all(self, job: Job) -> None:
        while self.link.weights and not self.void(job):
            self.load_next(job)


_NAMES: dict[type, str] = {messages.Sync: "get weights", messages.RunTurns: "turns", messages.Load: "make room"}

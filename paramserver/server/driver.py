"""The one driver: it feeds the engine what workers say, and carries out what the engine decides.

It runs on a thread of its own, so it hears workers, sums their pushes and sends weights whatever the script is doing,
and no exception in the script can break into it. The script reaches it by `post`, `ask` and `until`.
"""

import contextlib
import threading
import time
from _thread import LockType
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch

from paramserver.core import events as ev
from paramserver.core.engine import Engine
from paramserver.core.holdings import Holdings
from paramserver.core.work import Lease
from paramserver.protocol import messages
from paramserver.protocol.errors import Error, ProtocolError
from paramserver.protocol.transport.memory import Bucket
from paramserver.protocol.transport.transfers import INLINE
from paramserver.server import link_schedule
from paramserver.server.chain_sum import ChainSum
from paramserver.server.chains import Chain, ChainEnded
from paramserver.server.listener import FromPeer, Listener
from paramserver.server.peer import Peer
from paramserver.server.publisher import WeightBucket
from paramserver.server.reduction import Reduction
from paramserver.server.relay import Relay
from paramserver.server.routes import Routes
from paramserver.server.trace import Trace

T = TypeVar("T")

TICK = 0.05
_SLICE = 0.25
"""Of a wait of the script's, since Ctrl-C cannot interrupt one on Windows."""


class Brief(NamedTuple):
    """What a front wants of one lease. The driver puts a Sync before its actions, and a Push after them."""

    actions: list[messages.AnyAction]
    bucket: Bucket | None = None
    weights: Sequence[WeightBucket] = ()
    arriving: tuple[int, ...] = ()
    reduction: Reduction | None = None
    """Where its gradients go."""
    layout: Sequence[list[int]] = ()
    """Of a direct push."""
    chains: bool = False
    """Whether it may go along a chain with the leases that are granted beside it."""
    first_copy: bool = False
    relay: tuple[Relay, int] | None = None
    """For its exchanges, with its place there."""


@dataclass(eq=False)
class OpenLease:
    """A lease, from its grant until its answer is committed or dropped."""

    lease: Lease
    peer: Peer
    reduction: Reduction | None
    answer: messages.Answer | None = None
    bucket: Bucket | None = None
    """The answer's."""
    buckets: int = 0
    pushed_bytes: int = 0
    error: ProtocolError | None = None
    told: bool = False


class Front(ABC):
    """What `parallel` and `join` each add. The driver calls it, on whichever thread drives."""

    @abstractmethod
    def brief(self, grant: ev.Grant, peer: Peer) -> Brief: ...

    @abstractmethod
    def answered(self, pending: OpenLease, answer: messages.Answer, *, complete: bool) -> ev.Event:
        """What to tell the engine of an answer whose direct gradients are all staged, or have failed."""

    @abstractmethod
    def rejected(self, pending: OpenLease, error: ProtocolError) -> ev.Rejected:
        """Its gradients must not be applied."""

    @abstractmethod
    def committed(self, pending: OpenLease, staleness: int) -> None: ...

    @abstractmethod
    def hear(self, received: FromPeer) -> None:
        """Whatever is no part of an answer: before the engine hears it, but for a loss."""

    @abstractmethod
    def instruct(self, instruction: ev.Instruction) -> None:
        """Those that are not about a lease's way to the worker and back."""

    def granted(self) -> None:  # noqa: B027
        """The leases are on their way, so there is time for what they need not wait for."""


class Driver:
    def __init__(
        self,
        engine: Engine[Any],
        front: Front,
        listener: Listener,
        holdings: Holdings,
        trace: Trace,
        neighbours: Callable[[str], int],
    ) -> None:
        self.routes = Routes(listener)
        self._engine, self._front, self._listener, self._holdings = engine, front, listener, holdings
        self._trace, self._neighbours = trace, neighbours
        self._peers: dict[int, Peer] = {}
        self._pending: dict[int, OpenLease] = {}
        self._summing: Reduction | None = None
        """The one whose sum is on the chain."""
        self._events: deque[ev.Event] = deque()
        self._telling = self._closed = self._sent = False
        self._jobs: deque[Callable[[], None]] = deque()
        self._waits: list[tuple[Callable[[], bool], LockType]] = []
        self._tick_at = 0.0
        self._failure: BaseException | None = None
        self._thread = threading.Thread(target=self._run, name="paramserver-engine", daemon=True)

    # For the script

    def start(self) -> None:
        self._thread.start()

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    def post(self, job: Callable[[], None], *, urgent: bool = True) -> None:
        """Also from a finalizer. Jobs run in order, once all that has come from workers is heard."""
        self._jobs.append(job)
        if urgent:
            self._listener.wake()

    def ask(self, job: Callable[[], T]) -> T:
        """Returns once what the job sends has left, so that the script's next work does not hold it up."""
        results: list[T] = []
        done = _signal()

        def run() -> None:
            results.append(job())
            self._listener.after_sending(done.release) if self._sent else done.release()

        self.post(run)
        try:
            self._wait(done)
        finally:
            # The job may be reading weights that the script would go on to change.
            if not results and self._thread.is_alive():
                done.acquire(timeout=5)
        return results[0]

    def until(self, condition: Callable[[], bool], seconds: float = float("inf")) -> None:
        """The driver tests the condition after everything that happens."""
        end, done = time.perf_counter() + seconds, _signal()
        self.post(lambda: self._waits.append((lambda: condition() or time.perf_counter() >= end, done)))
        self._wait(done)

    def _wait(self, done: LockType) -> None:
        while not done.acquire(timeout=_SLICE):
            if not self._thread.is_alive():
                raise self._failure or Error("The server has been closed.")

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """Within it the caller drives, with `advance`: an update must run on the script's thread, with its modes.

        After an exception nobody does, since an update may be half made.
        """
        parked, returned = _signal(), _signal()

        def park() -> None:
            parked.release()
            returned.acquire()

        try:
            self.post(park)
            self._wait(parked)
            yield
        except BaseException:
            self._closed = True
            raise
        finally:
            returned.release()

    def finish(self) -> None:
        """Close, once the jobs so far are done."""
        if self._thread.is_alive():
            self.ask(lambda: None)
        self.close()

    def close(self) -> None:
        self._closed = True
        self._listener.wake()
        if self._thread.is_alive():
            self._thread.join(5)

    # For whoever drives

    def _run(self) -> None:
        try:
            with torch.no_grad():
                while not self._closed:
                    self.advance()
        except BaseException as error:
            self._failure = error

    def advance(self) -> None:
        """Deal with the next thing that happens, or wait a moment for it."""
        if received := self._listener.receive(0.0 if self._jobs else self._tick_at - time.perf_counter()):
            self._hear(received)
        # Only with nothing unread, since what is unread may be the answer that looks late.
        while self._jobs and self._listener.all_read():
            self._sent = False
            self._jobs.popleft()()
            if self._closed:
                return
        if (now := time.perf_counter()) >= self._tick_at and self._listener.all_read():
            if self._summing and self._summing.sum:
                self._summing.sum.check(now)
            self.tell(ev.Tick())
            self._tick_at = now + TICK
            self.mind_deadlines([each.lease for each in self._pending.values()])
            self._trace.flush()
        for wait in [wait for wait in self._waits if wait[0]()]:
            self._waits.remove(wait)
            wait[1].release()

    def mind_deadlines(self, leases: Sequence[Lease]) -> None:
        """A trial's may be far nearer than the next tick."""
        now = time.perf_counter()
        self._tick_at = min([self._tick_at, *(each.due for each in leases if each.due and each.due > now)])
        if any(lease.overdue(now) and not lease.task.closed and lease.task.allowance for lease in leases):
            self._tick_at = min(self._tick_at, now + TICK / 25)

    def tell(self, event: ev.Event) -> None:
        """Tell the engine, and carry out all that follows."""
        self._events.append(event)
        if self._telling:
            return
        self._telling = True
        while self._events:
            instructions = self._engine.handle(self._events.popleft(), time.perf_counter())
            grants = [each for each in instructions if isinstance(each, ev.Grant)]
            for instruction in instructions:
                if not isinstance(instruction, ev.Grant):
                    self._carry_out(instruction)
                elif instruction is grants[0]:
                    # Together, since that is how they can share a chain.
                    self._grant(grants)
        self._telling = False

    def _hear(self, received: FromPeer) -> None:
        peer = received.peer
        match received.what:
            case messages.Answer() | messages.Gradients() as part:
                if pending := self._pending.get(part.lease):
                    self._take(pending, part, received)
            case ev.Lost() as lost:
                self.tell(lost)
                for lease in [lease for lease, pending in self._pending.items() if pending.peer is peer]:
                    self._drop(lease)
                del self._peers[peer.id]
                self._holdings.lost(peer.id)
                self._front.hear(received)
            case ChainEnded(chain):
                if (total := self._summing and self._summing.sum) and total.chain.id == chain:
                    total.fall_back()
                self._front.hear(received)
            case messages.Message():
                self._front.hear(received)
            case event:
                if isinstance(event, ev.Delivered) and (pending := self._pending.get(event.lease)):
                    how = {"bytes": peer.download_bytes, "mbit": round((peer.rate or 0) * 8e-6), "packed": peer.packs}
                    self._trace.add("weights travel", pending.lease.granted_at, received.time, "download", peer, **how)
                elif isinstance(event, ev.Joined):
                    self._peers[peer.id] = peer
                    self._front.hear(received)
                elif isinstance(event, ev.Silent):
                    self._front.hear(received)
                self.tell(event)
        if (reduction := self._summing) and reduction.sum:
            for lease in reduction.sum.commit(reduction.places):
                self.tell(ev.Completed(self._pending[lease].peer.id, lease))

    def _take(self, pending: OpenLease, part: messages.Answer | messages.Gradients, received: FromPeer) -> None:
        lease, reduction = pending.lease, pending.reduction
        if isinstance(part, messages.Answer):
            pending.answer, pending.bucket = part, received.bucket
        else:
            pending.buckets += part.bucket is None
            pending.pushed_bytes += len(received.bucket.data) if received.bucket and part.bucket is None else 0
            try:
                if reduction and not pending.error and (pending.told or not lease.task.closed):
                    with self._trace.span("add gradients", "engine"):
                        reduction.take(part, received.bucket)
            except ProtocolError as error:
                pending.error = error
                assert reduction
                reduction.discard(lease.id)
                if pending.told:
                    self.tell(self._front.rejected(pending, error))
        if (answer := pending.answer) and not pending.told and pending.buckets >= answer.buckets:
            self._trace.add_worker(pending.peer, answer.spans, lease.granted_at, received.time)
            self._answered(pending, answer, received.time)

    def _answered(self, pending: OpenLease, answer: messages.Answer, now: float) -> None:
        lease, reduction, pending.told = pending.lease, pending.reduction, True
        total = reduction.sum if reduction and reduction.summed(lease.id) else None
        pending.pushed_bytes += total.size if total else 0
        try:
            if pending.error:
                raise pending.error
            event = self._front.answered(pending, answer, complete=not total)
        except ProtocolError as error:
            event = self._front.rejected(pending, error)
        if not isinstance(event, ev.Pushed):
            self._drop(lease.id)
        elif total:
            total.answered(lease.id, answer.absent, now)
        self.tell(event)

    def _drop(self, lease: int) -> None:
        """Nothing of it counts from here on. Its answer is still awaited, if that is yet to come."""
        if (pending := self._pending.get(lease)) and pending.reduction:
            pending.reduction.discard(lease)
            pending.reduction = None
        if pending and (pending.told or pending.peer.gone):
            del self._pending[lease]

    def _carry_out(self, instruction: ev.Instruction) -> None:
        match instruction:
            case ev.AwaitLink(worker):
                self._listener.await_link(self._peers[worker])
            case ev.Commit(lease, staleness):
                pending = self._pending.pop(lease.id)
                if pending.reduction:
                    self._holdings.of[lease.worker].counted = True
                    pending.peer.answers += 1
                self._front.committed(pending, staleness)
            case ev.Discard(lease_id):
                self._drop(lease_id)
            case ev.TakeOver(task):
                for lease in task.leases:
                    self._drop(lease.id)
            case ev.Cancel(lease):
                self._listener.send(self._peers[lease.worker], messages.Cancel(lease.id))
            case _:
                self._front.instruct(instruction)

    def _grant(self, grants: list[ev.Grant]) -> None:
        began, self._sent = time.perf_counter(), True
        peers = {self._peers[grant.lease.worker]: grant for grant in grants}
        leases = {peer: grant.lease for peer, grant in peers.items()}
        briefs = {peer: self._front.brief(grant, peer) for peer, grant in peers.items()}
        delivery = self.routes.weights(self._chain_for(leases, briefs), {peer: b.weights for peer, b in briefs.items()})
        for peer, brief in briefs.items():
            lease, holding, actions = leases[peer], self._holdings.of[peer.id], list(brief.actions)
            if brief.weights:
                actions.insert(0, messages.Sync(delivery.listed(peer), brief.arriving))
            if reduction := brief.reduction:
                summing = reduction.sum.request if reduction.sum and reduction.summed(lease.id) else None
                layout = [] if summing else list(brief.layout)
                actions.append(messages.Push(reduction.codec, holding.counted, summing, layout))
                reduction.places[lease.id], holding.counted = lease.task.turns[0].start, False
            self._pending[lease.id] = OpenLease(lease, peer, reduction)
            orders = messages.Orders(lease.id, actions, self._neighbours(peer.machine), self._trace.on)
            if brief.relay:
                peer.relays[lease.id] = brief.relay
            self._listener.send(peer, orders, brief.bucket)
            if brief.relay:
                self._listener.after_sending(partial(self._attach, peer, lease.id, *brief.relay))
            if delivery.link_bytes(peer) <= INLINE:
                self._events.append(ev.Delivered(peer.id, lease.id))
        delivery.send({peer: lease.id for peer, lease in leases.items() if briefs[peer].weights or peer.remote})
        self._front.granted()
        self.mind_deadlines(list(leases.values()))
        self._trace.add("send leases", began, time.perf_counter(), "engine", leases=len(leases))

    def _attach(self, peer: Peer, lease: int, relay: Relay, place: int) -> None:
        """Once the lease has left, so that nothing for it comes before it."""
        relay.attach(place, lambda *exchange: self._listener.send_at_once(peer, messages.Exchange(lease, *exchange)))

    def _chain_for(self, leases: dict[Peer, Lease], briefs: dict[Peer, Brief]) -> Chain | None:
        """The chain that these leases use, with a sum begun on it if they push."""
        brief = next(iter(briefs.values()))
        reduction, under_way = brief.reduction, self._summing.sum if self._summing else None
        if under_way and reduction is self._summing:
            # A sum cannot wait for a worker whose share another is taking over.
            if under_way.pending & {each.id for lease in leases.values() for each in lease.task.leases}:
                under_way.fall_back(slow=True)
            return None
        if not brief.chains or (under_way and under_way.pending):
            return None
        if not reduction:
            size = max(link_schedule.link_bytes(peer, each.weights) for peer, each in briefs.items())
        else:
            size = sum(
                reduction.aggregator.expected[key].like.nbytes for each in reduction.chain_layout for key in each
            )
        chain = self.routes.chain_for(list(leases), size, of_newcomers=brief.first_copy)
        # The server sums from the last share to the first, and only a chain of the last shares gives the same bits.
        if chain and self._engine.scheduler.rules.even and list(chain.members) != list(leases)[-len(chain.members) :]:
            return None
        if chain and reduction:
            members = [leases[peer].id for peer in chain.members]
            reduction.sum = ChainSum(self._listener, reduction.aggregator, chain, reduction.chain_layout, members)
            self._summing = reduction
        return chain


def _signal() -> LockType:
    """One thread releases it for another. Unlike an Event, it has no state that an exception could leave half set."""
    lock = threading.Lock()
    lock.acquire()
    return lock

"""Serves one loop on the script's thread: feeds the core what happens, and carries out what it decides."""

import logging
import queue
import secrets
import time
from collections import Counter, deque
from dataclasses import dataclass, field
from statistics import median

from paramserver.checkpoint.resuming import OpenLoop
from paramserver.core import events as ev
from paramserver.core.coordinator import Coordinator
from paramserver.core.policies.base import Policy
from paramserver.core.work import Failure, Rules, Task
from paramserver.monitor.status import Monitor
from paramserver.protocol import messages
from paramserver.protocol.errors import Error, ProtocolError, WorkersMisuse
from paramserver.protocol.manifest import source_difference
from paramserver.protocol.tensors.average import Totals
from paramserver.protocol.text import printable
from paramserver.protocol.transport import shared_memory
from paramserver.protocol.transport.transfers import INLINE, Bucket
from paramserver.server import aggregator
from paramserver.server.admission import Peer
from paramserver.server.compression import Compression, Conditions, Shapes
from paramserver.server.listener import Listener, News
from paramserver.server.publisher import Holding, Publisher
from paramserver.server.state import TrainingState
from paramserver.server.updates import UpdateRule
from paramserver.worker.threads import ThreadBudget

log = logging.getLogger("paramserver")

TICK = 0.05

_MEASURABLE = 32 << 10
"""A smaller bucket's time says more about latency than about the link's rate."""


@dataclass
class Seat:
    """The script's thread's record of one worker."""

    peer: Peer
    holding: Holding = field(default_factory=Holding)
    reading: Bucket | None = None
    """Kept until the worker has copied it, so that its shared memory is not reused before."""
    granted_at: float = 0.0
    granted_bytes: int = 0
    counted: bool = False
    """Whether its answer to its latest lease was accepted."""
    suspect: bool = False
    small_rates: deque[float] = field(default_factory=lambda: deque(maxlen=4))

    @property
    def rate(self) -> float | None:
        return self.peer.rate or max(self.small_rates, default=None)


class Serving:
    def __init__(
        self,
        store: TrainingState,
        listener: Listener,
        step: UpdateRule,
        policy: type[Policy],
        rules: Rules,
        compression: Compression,
        monitor: Monitor,
        threads: ThreadBudget,
    ) -> None:
        self.core = Coordinator(policy, rules, version=store.version, first_lease=secrets.randbits(30) << 32)
        self.publisher = Publisher(store, step)
        self._store, self._listener, self._step = store, listener, step
        self._compression, self._monitor, self._threads = compression, monitor, threads
        self._seats: dict[int, Seat] = {}
        self._machines: Counter[str] = Counter()
        self._machine = shared_memory.machine()
        self._pending = aggregator.Pending()
        self._arrived: aggregator.Contribution | None = None
        self._follow_ups: deque[ev.Event] = deque()
        self._ticked = self._stepping = 0.0
        self._busy: deque[float] = deque(maxlen=8)
        self._remarks: deque[str] = deque(maxlen=8)
        self.halted: Error | None = None
        """Why the run cannot go on."""

    @property
    def finished(self) -> bool:
        return self.core.policy is None

    def open(self, open_loop: OpenLoop) -> None:
        store, position, source = self._store, open_loop.position, open_loop.source
        self._position, self._source, self._order, self.ledger = position, source, open_loop.order, open_loop.ledger
        self._trained = self._step.movable()
        self._monitor.opened(position[1], open_loop.ledger)
        self.publisher.resume()
        self._use_codec()
        self._listener.announce(
            messages.LoopOpened(position, source, store.optimizers.groups(), store.frozen(), store.version)
        )
        self._tell(ev.Opened(self.ledger))

    def advance(self) -> None:
        """Deal with the next thing that happens, or wait a moment for it."""
        try:
            news = self._listener.inbox.get(timeout=TICK)
        except queue.Empty:
            pass
        else:
            if isinstance(news, BaseException):
                raise news
            self._hear(news)
        # Only with nothing unread, since what is unread may be the answer that looks late.
        if time.monotonic() - self._ticked >= TICK and self._listener.inbox.empty():
            self._ticked = time.monotonic()
            self._tell(ev.Tick())

    def _hear(self, news: News) -> None:
        peer = news.peer
        match news.what:
            case ev.Joined() as joined:
                self._seats[peer.id] = Seat(peer)
                self._count_neighbours(peer, 1)
                self._monitor.joined(peer)
                self._tell(joined)
            case ev.Lost() as lost:
                self._tell(lost)
                del self._seats[peer.id]
                self._count_neighbours(peer, -1)
                self._monitor.lost(peer)
            case messages.Ready() as ready:
                self._ready(self._seats[peer.id], ready)
            case messages.Started(lease):
                self._started(self._seats[peer.id], lease)
                self._tell(ev.Started(peer.id, lease))
            case messages.Push() as push:
                self._take(self._seats[peer.id], push, news.bucket)
            case messages.HandBack(lease, exhausted, busy, samples):
                self._seats[peer.id].reading = None
                self._tell(ev.HandedBack(peer.id, lease, exhausted, busy, samples))
            case messages.ScriptWarning(text):
                if text not in self._remarks:
                    log.warning("%s: %s", peer, printable(text))
                    self._remarks.append(text)
            case messages.Message():
                pass
            case event:
                self._tell(event)

    def _count_neighbours(self, peer: Peer, change: int) -> None:
        self._machines[peer.machine] += change
        self._machines = +self._machines
        self._threads.share_with(self._neighbours(self._machine))

    def _neighbours(self, machine: str) -> int:
        """The server counts only where it steps while its workers compute."""
        return self._machines[machine] + (machine == self._machine and self._step.overlaps_workers)

    def _ready(self, seat: Seat, ready: messages.Ready) -> None:
        if ready.digests is not None:
            seat.holding = Holding(digests=dict(ready.digests))
        if ready.position != self._position:
            return
        if ready.source and (
            problem := source_difference(self._source, ready.source, "on the worker", "on the server")
        ):
            self._listener.dismiss(seat.peer, f"{problem}. Give both machines the same script and the same data.")
        else:
            self._tell(ev.Ready(seat.peer.id, ready.lookahead))

    def _started(self, seat: Seat, lease: int) -> None:
        if seat.suspect:
            self._listener.send(seat.peer, messages.Started(lease))
        seat.reading = None
        if _MEASURABLE <= seat.granted_bytes <= INLINE:
            seat.small_rates.append(seat.granted_bytes / (time.monotonic() - seat.granted_at))

    def _take(self, seat: Seat, push: messages.Push, bucket: Bucket | None) -> None:
        peer = seat.peer
        size = len(bucket.data) if bucket else 0
        if size > INLINE:
            self._listener.consumed(peer)
        try:
            self._arrived = aggregator.read(push, bucket, self._store.model, self._trained)
        except ProtocolError as error:
            reason = printable(str(error))
            log.warning("A push from %s was refused: %s.", str(peer).replace("Worker", "worker", 1), reason)
            event: ev.Event = ev.Rejected(peer.id, push.lease, reason)
        else:
            rate = None if peer.channel.shares_memory else seat.rate
            transfer = (seat.granted_bytes + size) / rate if rate else 0.0
            event = ev.Pushed(peer.id, push.lease, push.weight, push.busy, transfer, push.turns)
        self._tell(event)
        self._arrived = None

    def _tell(self, event: ev.Event) -> None:
        """Tell the core, and carry out all that follows."""
        waiting = deque(self.core.handle(event, time.monotonic()))
        while waiting or self._follow_ups:
            if not waiting:
                waiting += self.core.handle(self._follow_ups.popleft(), time.monotonic())
                continue
            match waiting.popleft():
                case ev.Grant() as grant:
                    self._grant(grant)
                case ev.Accept(lease, staleness):
                    self._accept(self._seats[lease.worker], staleness)
                case ev.Update(steps, look_ahead):
                    self._update(steps, look_ahead)
                case ev.Cancel(lease):
                    self._listener.send(self._seats[lease.worker].peer, messages.Cancel(lease.id))
                case ev.Dismiss(worker, reason):
                    self._listener.dismiss(
                        self._seats[worker].peer, reason + ". Check that machine's data and hardware."
                    )
                case ev.LeftOut(worker):
                    log.info("%s is too slow to help, and is left out for a while.", self._seats[worker].peer)
                case ev.Finish():
                    self.publisher.pause()
                    self._listener.announce(
                        messages.LoopClosed(self._position, self._store.version, self._store.totals.sums)
                    )
                case ev.Halt(share, failures):
                    self.halted = self._explain(share, failures)
        self.publisher.settle()

    def _grant(self, grant: ev.Grant) -> None:
        lease, seat = grant.lease, self._seats[grant.lease.worker]
        peer, scheme = seat.peer, self._compression.scheme
        self._pending.average.release(peer)
        bucket = self.publisher.bucket_for(seat.holding, shares_memory=peer.channel.shares_memory)
        message = messages.Compute(
            lease.id,
            self._position,
            self._store.version,
            turns=[self._order.at(turn) for turn in lease.task.turns],
            upcoming=[self._order.at(share.turns[0]) for share in grant.upcoming],
            rates=self._store.rates_ahead([step - self.ledger.steps for step in lease.task.steps]),
            neighbours=self._neighbours(peer.machine),
            suspect=lease.suspect,
            codec=scheme.up if scheme else None,
            counted=seat.counted,
        )
        self._listener.send(peer, message, bucket)
        in_place = bool(bucket.segment and peer.channel.shares_memory)
        seat.reading = bucket if in_place else None
        seat.granted_at, seat.granted_bytes = time.monotonic(), 0 if in_place else len(bucket.data)
        seat.counted, seat.suspect = False, lease.suspect
        if seat.granted_bytes <= INLINE:
            self._follow_ups.append(ev.Delivered(peer.id, lease.id))

    def _accept(self, seat: Seat, staleness: int) -> None:
        assert self._arrived
        self._pending.add(self._arrived, seat.peer)
        self._busy.append(self._arrived.push.busy)
        self._monitor.accepted(seat.peer, self._arrived.push, staleness, seat.granted_at)
        self._arrived, seat.counted = None, True

    def _update(self, steps: int, look_ahead: bool) -> None:
        store, pending = self._store, self._pending
        if pending.average.weight:
            means = pending.average.take()
            shapes = [(tuple(mean.shape), store.model[i].dtype) for i, mean in means.items() if not mean.is_sparse]
            # Before the update, so that its own weights already go out compressed.
            if self._compression.time_to_choose():
                self._compression.choose(self.conditions(shapes, self._stepping))
                self._use_codec()
            began = time.monotonic()
            self.publisher.prepare(means)
            changes = dict.fromkeys(pending.apply_buffers(store.model)) | self._step.apply(means, look_ahead)
            del means
            self._stepping = time.monotonic() - began
            self.publisher.publish(changes)
            store.advance_schedules(steps)
            store.version = self.core.version
            store.totals.merge(pending.totals.sums)
            self._monitor.updated(pending, steps, shapes, began)
        pending.totals, pending.samples = Totals(), 0

    def conditions(self, shapes: Shapes, stepping: float) -> Conditions | None:
        rates = [seat.rate for seat in self._seats.values() if seat.rate and not seat.peer.channel.shares_memory]
        if not rates or not shapes:
            return None
        link = max(self._listener.downloads.capacity or 0.0, *rates)
        return Conditions(shapes, median(self._busy) + stepping, len(rates), link, min(rates))

    def _use_codec(self) -> None:
        scheme = self._compression.scheme
        self.publisher.compress(scheme.down if scheme else None)

    def _explain(self, share: Task | None, failures: tuple[Failure, ...]) -> Error:
        if all(failure.misuse for failure in failures):
            return WorkersMisuse(failures[0].reason)
        what = "The loop fails wherever it runs"
        if share and self._order.work.portable:
            keys = [key for turn in share.turns for key in self._order.at(turn)]
            shown = printable(str(keys[:1000]), 10_000) + (f" and {len(keys) - 1000} more" if keys[1000:] else "")
            what = f"The share with the sample indices {shown} fails wherever it runs"
        reasons = "".join(f"\n  worker {failure.worker}: {failure.reason}" for failure in dict.fromkeys(failures))
        return Error(
            f"{what}, at version {self._store.version}:{reasons}\nLook at the data, the script and the learning rate."
        )

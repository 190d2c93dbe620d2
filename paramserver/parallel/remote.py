"""The workers' shares of one call: sending each half, waiting for it within a deadline, and timing it."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial

from torch import Tensor

from paramserver.core.calls import Half
from paramserver.core.cost import exchange_seconds
from paramserver.core.deadlines import EVEN_SLACK, LATENESS_SLACK
from paramserver.core.sharing import Sharing
from paramserver.core.speed import REMEMBERED, Speed
from paramserver.core.splitting import SERVER, Cost, HalfSpeed
from paramserver.core.work import Lease, WorkerId
from paramserver.parallel.engine import Pushes, RemoteCall, Unanswered
from paramserver.parallel.exchange import Exchange
from paramserver.parallel.replicas import bucket_bytes
from paramserver.parallel.workforce import Workforce
from paramserver.protocol import messages
from paramserver.protocol.tensors import buckets, bundle
from paramserver.protocol.tensors.bundle import Bundle
from paramserver.protocol.transport.memory import Bucket
from paramserver.protocol.transport.shared_memory import Pool
from paramserver.server import link_schedule
from paramserver.server.aggregator import Expected
from paramserver.server.chain_sum import ChainSum, layout_for
from paramserver.server.chains import Chain
from paramserver.server.peer import Peer
from paramserver.shares.program import Program

FIRST_SHARE = 20.0
"""Seconds, beyond a multiple of the server's own time, for a share that there is no timing of. It may compile."""

NOT_FINITE_IN_A_ROW = 40
"""More than a GradScaler needs to find its scale."""


class EngineState:
    """What outlives a call."""

    def __init__(self, workforce: Workforce) -> None:
        self.workforce = workforce
        self.pool = Pool()
        self.not_finite: dict[WorkerId, int] = {}
        self._lock = threading.RLock()
        self._whole = True

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """An exception, as from a signal's handler, may break in between noting that weights are sent and sending them.

        A script can go on after one, and then nothing that was noted of the workers can be relied on.
        """
        with self._lock:
            was_whole, self._whole = self._whole, False
            if not was_whole:
                self.workforce.start_over()
            yield
            self._whole = True


class NetworkCall(RemoteCall):
    def __init__(self, state: EngineState, program: Program, sharing: Sharing | None, *, backward: bool) -> None:
        """A trial has no `sharing`."""
        self._state, self._workforce, self._host = state, state.workforce, state.workforce.host
        self._program, self._sharing, self._keeps = program, sharing, backward
        self._own = sharing.split.own if sharing else 0
        self._sizes = dict(sharing.split.workers) if sharing else {}
        self._scheme = self._host.compression.scheme if sharing else None
        self._peers: dict[WorkerId, Peer] = {}
        self._forward = Half()
        self._exchange: Exchange | None = None
        self._asked: list[WorkerId] = []
        self._began = self._sent = self._packed = 0.0
        self._publication = 0
        self._presumed: dict[int, Tensor] = {}
        """Taken to be unchanged, as a frozen model's are. Reading them through waits until the workers are busy."""
        self._stale = False
        self._requests: Mapping[WorkerId, Bundle] = {}
        self._busy: dict[WorkerId, float] = {}

    # Forward

    def forward(self, requests: Mapping[WorkerId, Bundle]) -> None:
        workforce, replicas, program = self._workforce, self._workforce.replicas, self._program
        self._asked, self._requests = list(requests), requests
        self._sizes = {worker: self._sizes.get(worker, 1) for worker in requests}
        self._exchange = workforce.begin(self._sizes, {})
        self._forward = half = self._exchange.half
        self._peers = {worker: self._host.peers[worker] for worker in half.leases}
        if not half.leases:
            return
        codec = self._host.compression.scheme
        # Compression may cost training a little, but must not change what an evaluation reports.
        exact, presumed = not (self._sharing and self._keeps), self._presumed if self._sharing else None
        keys = replicas.publish(program, codec.down if codec else None, exact=exact, presumed=presumed)
        self._publication = replicas.publications
        lacking = {peer: replicas.publisher.lacking(peer.id, keys) for peer in self._peers.values()}
        if any(key in self._presumed for each in lacking.values() for key in each):
            self._confirm()
        needed = {peer: replicas.weights_for(peer, keys) for peer in self._peers.values()}
        size = max(link_schedule.link_bytes(peer, weights) for peer, weights in needed.items())
        delivery = workforce.routes.weights(self._chain(size), needed)
        for worker, peer in self._peers.items():
            replicas.send_code(peer, program)
            overlaps = (
                link_schedule.OVERLAP and peer.remote and len(needed[peer]) > 1 and self._sharing and not self._scheme
            )
            order = messages.Forward(
                half.leases[worker].id,
                program.target,
                delivery.listed(peer),
                self._host.neighbours(peer.machine),
                self._keeps,
                arriving=tuple(lacking[peer]) if overlaps else (),
            )
            self._send(peer, half.leases[worker], order, requests[worker], lambda cost: cost.forward)
        delivery.send({peer: half.leases[worker].id for worker, peer in self._peers.items()})
        replicas.publisher.settle()
        self._began, self._sent = time.perf_counter(), size
        self._packed = min(peer.link_bytes(0, size)[1] for peer in self._peers.values())

    def outputs(self) -> dict[WorkerId, Bundle | Unanswered]:
        with self._state.changing():
            self._confirm()
            exchange = self._wait(lambda cost: cost.forward)
            while self._stale:
                self._stale, self._busy = False, {}
                self.free()
                self.forward(self._requests)
                self._confirm()
                exchange = self._wait(lambda cost: cost.forward, own_share=False)
            self._requests = {}
            if not self._keeps:
                self._report(exchange)
            return {worker: exchange.reply(worker) for worker in self._asked}

    def _confirm(self) -> None:
        presumed, self._presumed = self._presumed, {}
        self._stale |= not self._workforce.replicas.changes.confirm(presumed)

    # Backward

    def overwritten(self) -> set[int]:
        replicas = self._workforce.replicas
        keys = self._program.tensors if replicas.publications > self._publication else ()
        return {key for key in keys if replicas.changed_in.get(key, 0) > self._publication}

    def backward(self, seeds: Mapping[WorkerId, Bundle]) -> None:
        with self._state.changing():
            workforce, program = self._workforce, self._program
            workforce.catch_up()
            expected = {key: Expected(program.name, like) for key, like in program.differentiable.items()}
            self._asked = list(seeds)
            sizes = {worker: size for worker, size in self._sizes.items() if worker in seeds}
            exchange = self._exchange = workforce.begin(sizes, expected, after=self._forward)
            order = workforce.replicas.gradient_order
            dense = {} if self._scheme else {key: expected[key].like for key in order if key in expected}
            self._sent = sum(like.nbytes for like in (dense or program.differentiable).values())
            self._packed = min((peer.link_bytes(self._sent, 0)[0] for peer in self._peers.values()), default=0.0)
            layout = layout_for(dense, bucket_bytes(self._sent))
            if layout and (chain := self._chain(self._sent)):
                leases = [exchange.half.leases[member.id].id for member in chain.members]
                exchange.sum = ChainSum(workforce.listener, exchange.aggregator, chain, layout, leases)
            for worker, lease in exchange.half.leases.items():
                peer, member = self._peers[worker], exchange.half.members[worker]
                message = messages.Backward(lease.id, self._forward.leases[worker].id, overlap=link_schedule.OVERLAP)
                message.codec, message.counted, member.counted = self._scheme and self._scheme.up, member.counted, False
                if exchange.sum and lease.id in exchange.sum.pending:
                    message.summing = exchange.sum.request
                else:
                    message.layout = layout if peer.remote else layout_for(dense)
                self._send(peer, lease, message, seeds[worker], lambda cost: cost.backward)
            self._began = time.perf_counter()

    def gradients(self) -> Pushes:
        with self._state.changing():
            exchange, like = self._wait(lambda cost: cost.backward), self._program.differentiable
            self._workforce.replicas.gradient_order |= exchange.dense
            for lease in exchange.half.applied:
                exchange.half.members[lease.worker].counted = True
            self._note_not_finite(exchange)
            self._report(exchange)
            sums = {key: total.to(like[key].dtype) for key, total in exchange.aggregator.take().items()}
            replies = {worker: exchange.reply(worker) for worker in self._asked}
            unanswered = [worker for worker, reply in replies.items() if isinstance(reply, Unanswered)]
            return Pushes(sums, replies, {worker: exchange.counted[worker] for worker in unanswered})

    def _note_not_finite(self, exchange: Exchange) -> None:
        counts, program = self._state.not_finite, self._program
        for worker in exchange.half.leases:
            counts[worker] = counts.get(worker, 0) + 1 if worker in exchange.not_finite else 0
            if counts[worker] >= NOT_FINITE_IN_A_ROW:
                reason = f"its last {NOT_FINITE_IN_A_ROW} gradients held NaN or Inf."
                self._workforce.set_aside(self._peers[worker], program.target, program.name, reason)

    def free(self) -> None:
        leases, self._forward = self._forward.leases, Half()
        if self._keeps:
            for worker, lease in leases.items():
                self._workforce.listener.send(self._peers[worker], messages.Free([lease.id]))

    # Both halves

    def _chain(self, size: float) -> Chain | None:
        assert self._exchange
        if not self._sharing or self._scheme:
            return None
        peers = [self._peers[worker] for worker in self._exchange.half.leases]
        chain = self._workforce.routes.chain_for(peers, int(size))
        # The server sums from the last share to the first, and only a chain of the last shares gives the same bits.
        return None if chain and self._workforce.even and list(chain.members) != peers[-len(chain.members) :] else chain

    def _send(
        self, peer: Peer, lease: Lease, order: messages.Message, sent: Bundle, half: Callable[[Cost], Speed]
    ) -> None:
        bucket: Bucket = buckets.pack(bundle.to_items(sent), None if peer.remote else self._state.pool)
        if self._sharing:
            self._workforce.on_answer[peer] = partial(_time_if_late, lease, half(self._sharing.costs[peer.id]))
        self._workforce.listener.send(peer, order, bucket)

    def _wait(self, half: Callable[[Cost], HalfSpeed], *, own_share: bool = True) -> Exchange:
        """`own_share` says that the server has computed its share since this half began."""
        exchange, sharing = self._exchange, self._sharing
        assert exchange
        own = time.perf_counter() - self._began
        for lease in exchange.half.awaited:
            lease.due = self._began + self._allowance(lease, half, own)
        self._workforce.wait_until(lambda: not exchange.half.awaited)
        self._exchange = None
        if sharing and exchange.half.leases:
            if own_share:
                half(sharing.costs[SERVER]).timed(self._own, own, 0.0, 0.0)
            chained = {member.id for member in exchange.sum.chain.members} if exchange.sum else set()
            # A sum is whole only after its slowest member's answer, and that wait is no cost of the others.
            last = max((exchange.answered_at.get(worker, 0.0) for worker in chained), default=0.0)
            for lease in exchange.half.applied:
                worker, busy = lease.worker, exchange.busy(lease.worker)
                waited = last - exchange.answered_at[worker] if worker in chained else 0.0
                exposed = (
                    max(0.0, exchange.whole_at[worker] - waited - self._began - busy)
                    if link_schedule.TRUE_COST
                    else 0.0
                )
                peer = self._peers[worker]
                wire = self._packed / peer.rate if link_schedule.OVERLAP and peer.remote and peer.rate else 0.0
                half(sharing.costs[worker]).timed(lease.task.size, busy, exposed, wire)
                self._busy[worker] = self._busy.get(worker, 0.0) + busy
        return exchange

    def _allowance(self, lease: Lease, half: Callable[[Cost], Speed], own: float) -> float:
        remote = [peer for peer in self._peers.values() if peer.remote and peer.rate]
        transfers = exchange_seconds(self._sent, 0, self._workforce.routes.links(remote)) if remote else 0.0
        theirs = self._sharing and half(self._sharing.costs[lease.worker])
        if not self._sharing or not theirs or not theirs.measurements:
            return 4 * own * lease.task.size / max(1, self._own) + 2 * transfers + FIRST_SHARE
        # A batch that took the server longer than usual, as one of long sequences does, takes the workers longer too.
        harder = max(1.0, own / max(1e-9, half(self._sharing.costs[SERVER]).seconds(self._own)))
        expected = harder * theirs.per_sample * lease.task.size + max(theirs.worst_delay, transfers)
        return max(own, 2 * expected) + (EVEN_SLACK if self._workforce.even else LATENESS_SLACK)

    def _report(self, exchange: Exchange) -> None:
        busy, self._busy = self._busy, {}
        for lease in exchange.half.applied if self._sharing else ():
            if not self._peers[lease.worker].gone:
                self._host.monitor.accepted(lease.worker, lease.task.size, busy[lease.worker], 0.0, 0, lease.granted_at)


def _time_if_late(lease: Lease, speed: Speed, answer: messages.Answer, now: float) -> None:
    """An answer that comes too late still tells how slow the worker is."""
    if lease.due is not None and now > lease.due and answer.error is None:
        exposed = max(0.0, now - lease.granted_at - answer.busy)
        # The median of its recent timings must follow at once, or the next steps would wait for it too.
        for _ in range(REMEMBERED // 2 + 1):
            speed.record(lease.task.size, answer.busy, exposed, 0.0)

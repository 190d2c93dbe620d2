"""Serves one loop on the script's thread: feeds the core what happens, and carries out what it decides."""

import logging
import math
import secrets
import time
from collections import deque
from dataclasses import replace
from statistics import median

from paramserver.checkpoint.resuming import OpenLoop
from paramserver.core import events as ev
from paramserver.core.coordinator import Coordinator
from paramserver.core.cost import Links, exchange_seconds
from paramserver.core.work import Lease, Rules
from paramserver.launch.hosting import Host
from paramserver.loops.experiment import Experiment
from paramserver.loops.notices import Notices
from paramserver.loops.publishing import ModelPublisher
from paramserver.protocol import indices, limits, messages
from paramserver.protocol.errors import Error, ProtocolError, WorkersMisuse
from paramserver.protocol.tensors.average import LOSS, Totals
from paramserver.protocol.text import printable
from paramserver.protocol.transport.memory import Bucket
from paramserver.protocol.transport.transfers import INLINE
from paramserver.server import link_schedule
from paramserver.server.aggregator import Aggregator, Expected
from paramserver.server.chain_sum import ChainSum, layout_for
from paramserver.server.chains import Chain, ChainEnded
from paramserver.server.compression import Shapes, UpdateCost
from paramserver.server.listener import FromPeer
from paramserver.server.peer import Peer
from paramserver.server.routes import Routes
from paramserver.server.training_state import TrainingState
from paramserver.server.updates import UpdateRule
from paramserver.worker.loops.sources import Loop

log = logging.getLogger("paramserver")

TICK = 0.05


class Serving:
    def __init__(
        self, store: TrainingState, host: Host, rule: UpdateRule, rules: Rules, experiment: Experiment
    ) -> None:
        rules = self._rules = replace(rules, true_cost=link_schedule.TRUE_COST)
        self.core = Coordinator(host.mode.policy, rules, version=store.version, first_lease=secrets.randbits(30) << 32)
        self.publisher = ModelPublisher(store, rule)
        self.halted: Error | None = None
        """Why the run cannot go on."""
        self._store, self._host, self._rule = store, host, rule
        self._listener, self._monitor, self._compression = host.listener, host.monitor, host.compression
        self._routes = Routes(host.listener)
        self._aggregator = Aggregator(mean=True, ordered=rules.even)
        # A chain rounds otherwise than a mean of direct pushes, and when it forms depends on timing.
        self._may_chain = host.mode.policy.rounds and not rules.even
        self._sum: ChainSum | None = None
        self._sum_members: dict[int, int] = {}
        """By lease, its worker."""
        self._dense: set[int] = set()
        """The tensors that have had a dense gradient, which are what a chain sums."""
        self._reports: dict[int, messages.Push] = {}
        """By lease, of the pushes that are staged."""
        self._push_bytes = 0
        self._totals, self._samples = Totals(), 0
        self._follow_ups: deque[ev.Event] = deque()
        self._ticked = self._stepping = 0.0
        self._busy: deque[float] = deque(maxlen=8)
        self._experiment = experiment

    @property
    def finished(self) -> bool:
        return self.core.policy is None

    def open(self, open_loop: OpenLoop, loop: Loop) -> None:
        store, position, source = self._store, open_loop.position, open_loop.source
        self._position, self._order, self.ledger = position, open_loop.order, open_loop.ledger
        self._notices = Notices(self._host, self.core.roster, self._order, self._rules.timeout, self._step_bytes)
        self._metric_names = set(store.totals.sums)
        movable = self._rule.movable()
        self._dense &= movable
        self._aggregator.expected = {
            index: Expected(spec.name, store.model[index], spec.buffer, index in movable)
            for index, spec in enumerate(store.model.manifest)
        }
        self._monitor.opened(position[1], open_loop.ledger)
        self.publisher.resume()
        self._use_codec()
        compared = self._experiment.open(open_loop, loop, store.version)
        self._listener.announce(
            messages.LoopOpened(position, source, store.optimizers.groups(), store.frozen(), store.version, *compared)
        )
        self._tell(ev.Opened(self.ledger))

    def advance(self) -> None:
        """Deal with the next thing that happens, or wait a moment for it."""
        if received := self._listener.receive(TICK):
            self._hear(received)
            for lease in self._sum.commit() if self._sum else ():
                self._tell(ev.Completed(self._sum_members[lease], lease))
        # Only with nothing unread, since what is unread may be the answer that looks late.
        if time.perf_counter() - self._ticked >= TICK and self._listener.all_read():
            self._ticked = time.perf_counter()
            if self._sum:
                self._sum.check(self._ticked)
            self._tell(ev.Tick())

    def error_if_none_returns(self) -> Error | None:
        """For when it is known that the workers that were lost have ended."""
        halt = self.core.verdict_if_none_returns()
        return self._notices.error_for(halt, self._store.version) if halt else None

    # What workers say

    def _hear(self, received: FromPeer) -> None:
        peer = received.peer
        match received.what:
            case ev.Joined() as joined:
                self._host.joined(peer, server_computes=self._rule.overlaps_workers)
                self._tell(joined)
            case ev.Lost() as lost:
                self._tell(lost)
                self.publisher.lacks(peer.id)
                self._host.lost(peer, server_computes=self._rule.overlaps_workers)
                misuse = self._experiment.lost(peer, lost.failure, others=bool(self._host.peers))
                self.halted = self.halted or misuse
            case messages.Ready() as ready:
                self._ready(peer, ready)
            case messages.Push() as push:
                self._experiment.first_item(peer, push.first_item)
                self._stage(peer, push, received.bucket)
            case messages.Gradients() as part:
                self._stage_part(peer, part, received.bucket)
            case messages.HandBack(lease, exhausted, busy, samples):
                self._discard(lease)
                transfer = self._transfer(peer, self._push_bytes)
                self._tell(ev.HandedBack(peer.id, lease, exhausted, busy, samples, transfer))
            case messages.ScriptWarning() as warning:
                self._experiment.hear(peer, warning)
            case ChainEnded(chain):
                if self._sum and self._sum.chain.id == chain:
                    self._sum.fall_back()
            case messages.Message():
                pass
            case event:
                self._tell(event)

    def _ready(self, peer: Peer, ready: messages.Ready) -> None:
        self._experiment.compare_scripts(peer, ready.script)
        if ready.digests is not None:
            self.publisher.declared(peer.id, ready.digests)
        if ready.position != self._position:
            return
        if problem := self._experiment.refusal(peer, ready):
            self._listener.dismiss(peer, problem)
        else:
            self._tell(ev.AtLoop(peer.id, ready.lookahead))

    def _stage(self, peer: Peer, push: messages.Push, bucket: Bucket | None) -> None:
        if problem := limits.too_many_metrics(self._metric_names, push.metrics):
            self.halted = WorkersMisuse(problem)
            return
        try:
            self._dense.update(self._aggregator.stage(push.lease, bucket))
            if not all(map(math.isfinite, push.metrics.get(LOSS, ()))):
                raise ProtocolError("NaN or Inf in the loss or its gradient")
        except ProtocolError as error:
            self._reject(peer, push.lease, error)
            return
        self._reports[push.lease] = push
        size, complete = len(bucket.data) if bucket else 0, True
        if self._sum and push.lease in self._sum.pending:
            size, complete = size + self._sum.size, False
            self._sum.answered(push.lease, push.absent, time.perf_counter())
        self._push_bytes, transfer = size or self._push_bytes, self._transfer(peer, size)
        self._tell(ev.Pushed(peer.id, push.lease, push.weight, push.busy, transfer, push.turns, complete))

    def _transfer(self, peer: Peer, up: int) -> float:
        """The seconds that a step's bytes need on this worker's link."""
        if not (peer.remote and peer.rate):
            return 0.0
        member, down = self.core.roster.members[peer.id], peer.download_bytes
        # A first download also brings what never changes, or all that was missed.
        if member.on_trial or not member.speed.measurements:
            down = min(down, up)
        return exchange_seconds(*peer.link_bytes(up, down), Links(1, peer.rate, peer.rate))

    def _step_bytes(self, peer: Peer) -> float:
        return sum(peer.link_bytes(self._push_bytes, peer.download_bytes))

    def _stage_part(self, peer: Peer, part: messages.Gradients, bucket: Bucket | None) -> None:
        try:
            if self._sum:
                self._sum.take(part, bucket)
        except ProtocolError as error:
            self._reject(peer, part.lease, error)

    def _reject(self, peer: Peer, lease: int, error: ProtocolError) -> None:
        reason = printable(str(error))
        log.warning("A push from %s was refused: %s.", str(peer).replace("Worker", "worker", 1), reason)
        self._discard(lease)
        self._tell(ev.Rejected(peer.id, lease, reason))

    # What the core decides

    def _tell(self, event: ev.Event) -> None:
        """Tell the core, and carry out all that follows."""
        self._follow_ups.append(event)
        while self._follow_ups:
            instructions = self.core.handle(self._follow_ups.popleft(), time.perf_counter())
            grants = [each for each in instructions if isinstance(each, ev.Grant)]
            for instruction in instructions:
                # A round's leases go out together, since that is how they can share a chain.
                self._grant(grants) if grants and instruction is grants[0] else self._carry_out(instruction)
        self.publisher.settle()

    def _carry_out(self, instruction: ev.Instruction) -> None:
        peers = self._host.peers
        match instruction:
            case ev.AwaitLink(worker):
                self._listener.await_link(peers[worker])
            case ev.Commit(lease, staleness):
                self._commit(lease, staleness)
            case ev.Discard(lease_id):
                self._discard(lease_id)
            case ev.Update(steps, look_ahead):
                self._update(steps, look_ahead)
            case ev.Recall(lease):
                self._listener.send(peers[lease.worker], messages.Cancel(lease.id))
            case ev.Dismiss(worker, reason):
                self._listener.dismiss(peers[worker], reason + ". Check that machine's data and hardware.")
            case ev.LeftOut() | ev.Stuck() | ev.Disputed() | ev.Stalled():
                self._notices.give(instruction)
            case ev.Finish():
                self.publisher.pause()
                self._listener.announce(
                    messages.LoopClosed(self._position, self._store.version, self._store.totals.sums)
                )
            case ev.Halt():
                self.halted = self._notices.error_for(instruction, self._store.version)

    def _grant(self, grants: list[ev.Grant]) -> None:
        peers = {self._host.peers[grant.lease.worker]: grant for grant in grants}
        leases = {peer: grant.lease.id for peer, grant in peers.items()}
        chain = self._begin_sum(leases, replaces={each.id for grant in grants for each in grant.lease.task.leases})
        needed = {
            peer: self.publisher.weights_for(peer.id, shares_memory=not peer.remote, packs=peer.packs) for peer in peers
        }
        delivery, scheme = self._routes.weights(chain, needed), self._compression.scheme
        for peer, grant in peers.items():
            lease = grant.lease
            message = messages.Compute(
                lease.id,
                self._position,
                self._store.version,
                neighbours=self._host.neighbours(peer.machine),
                suspect=lease.suspect,
                codec=scheme.up if scheme else None,
                counted=grant.counted,
                weights=delivery.listed(peer),
                summing=self._sum.request if self._sum and lease.id in self._sum.pending else None,
            )
            self._listener.send(peer, message, self._turns(grant))
            if delivery.link_bytes(peer) <= INLINE:
                self._follow_ups.append(ev.Delivered(peer.id, lease.id))
        delivery.send(leases)

    def _turns(self, grant: ev.Grant) -> Bucket:
        task, compact = grant.lease.task, self._order.compact
        rates = self._store.rates_ahead([step - self.ledger.steps for step in task.steps])
        return indices.pack(list(map(compact, task.turns)), [compact(each.turns[0]) for each in grant.upcoming], rates)

    def _begin_sum(self, leases: dict[Peer, int], *, replaces: set[int]) -> Chain | None:
        if self._sum:
            # A sum cannot wait for a worker whose share another is taking over.
            if replaces & self._sum.pending:
                self._sum.fall_back(slow=True)
            return None
        if not self._may_chain or self._compression.scheme or len(leases) < 2:
            return None
        dense = {index: self._store.model[index] for index in sorted(self._dense)}
        layout = layout_for(dense)
        chain = self._routes.chain_for(list(leases), sum(dense[key].nbytes for keys in layout for key in keys))
        if chain:
            self._sum_members = {leases[peer]: peer.id for peer in chain.members}
            self._sum = ChainSum(self._listener, self._aggregator, chain, layout, list(self._sum_members))
        return chain

    def _commit(self, lease: Lease, staleness: int) -> None:
        push = self._reports.pop(lease.id)
        self._aggregator.commit(lease.id, weight=push.weight, place=lease.task.turns[0].start)
        self._samples += push.samples
        self._totals.merge(push.metrics if push.weight else {})
        self._busy.append(push.busy)
        self._monitor.workers[lease.worker].unused = None
        self._monitor.accepted(lease.worker, push.samples, push.busy, push.loading, staleness, lease.granted_at)

    def _discard(self, lease: int) -> None:
        self._reports.pop(lease, None)
        self._aggregator.discard(lease)
        if self._sum:
            self._sum.give_up(lease)

    def _update(self, steps: int, look_ahead: bool) -> None:
        store, aggregator = self._store, self._aggregator
        totals, samples, self._totals, self._samples = self._totals, self._samples, Totals(), 0
        if self._sum:
            self._sum.close()
            self._sum = None
        weight, means = aggregator.weight, aggregator.take()
        if not weight:
            return
        shapes = [(tuple(mean.shape), store.model[i].dtype) for i, mean in means.items() if not mean.is_sparse]
        # Before the update, so that its own weights already go out compressed.
        if self._compression.time_to_choose():
            self._compression.choose(self.conditions(shapes, self._stepping))
            self._use_codec()
        began = time.perf_counter()
        self.publisher.before_update(means)
        changes = dict.fromkeys(aggregator.buffers.apply(store.model))
        changes |= self._rule.update(means, totals, steps=steps, version=self.core.version, look_ahead=look_ahead)
        del means
        self._stepping = time.perf_counter() - began
        self.publisher.after_update(changes)
        self._monitor.updated(totals, samples, steps, shapes, began)

    def conditions(self, shapes: Shapes, stepping: float) -> UpdateCost | None:
        return self._routes.conditions(self._host.peers.values(), shapes, median(self._busy) + stepping)

    def _use_codec(self) -> None:
        scheme = self._compression.scheme
        self.publisher.use_codec(scheme.down if scheme else None)

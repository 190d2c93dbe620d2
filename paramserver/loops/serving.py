"""The front of `join`: it gives the driver each loop's leases, and makes the updates that the engine decides on."""

import logging
import math
import secrets
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from statistics import median

from paramserver.checkpoint.resuming import OpenLoop
from paramserver.core import events as ev
from paramserver.core.cutting import Cutting, Term, TurnLoss
from paramserver.core.engine import Engine
from paramserver.core.loops import Loops
from paramserver.core.work import Kind, Lease, Rules, Task
from paramserver.launch.hosting import Host
from paramserver.loops.experiment import Experiment
from paramserver.loops.notices import Notices
from paramserver.loops.publishing import ModelPublisher
from paramserver.protocol import indices, limits, messages
from paramserver.protocol.errors import Error, ProtocolError, WorkersMisuse
from paramserver.protocol.tensors.average import LOSS, Totals
from paramserver.protocol.text import printable
from paramserver.server.aggregator import Aggregator, Expected
from paramserver.server.buffers import BufferMerge
from paramserver.server.chain_sum import layout_for
from paramserver.server.compression import Shapes, UpdateCost
from paramserver.server.driver import Brief, Driver, Front, OpenLease
from paramserver.server.listener import FromPeer
from paramserver.server.peer import Peer
from paramserver.server.reduction import Reduction
from paramserver.server.relay import Relay
from paramserver.server.training_state import TrainingState
from paramserver.server.updates import UpdateRule
from paramserver.worker.loops.collating import needs_whole_batches
from paramserver.worker.loops.sources import Loop

log = logging.getLogger("paramserver")


class Serving(Front):
    def __init__(
        self, store: TrainingState, host: Host, rule: UpdateRule, rules: Rules, experiment: Experiment, batch_norm: str
    ) -> None:
        self.loops = Loops(host.mode.policy, rules, version=store.version)
        self.publisher = ModelPublisher(store, rule)
        self.halted: Error | None = None
        """Why the run cannot go on."""
        self._store, self._host, self._rule, self._experiment = store, host, rule, experiment
        self._listener, self._monitor, self._compression = host.listener, host.monitor, host.compression
        self._aggregator = Aggregator(mean=True, ordered=rules.even)
        self._reduction: Reduction | None = None
        """Of the next update."""
        self._dense: set[int] = set()
        """The tensors that have had a dense gradient, which are what a chain sums."""
        self._position: messages.Position | None = None
        self._own_statistics = batch_norm == "share"
        self._cuttings: defaultdict[tuple[int, int], Cutting] = defaultdict(Cutting)
        """By the loop's place in the script, whatever the epoch."""
        self._relay: tuple[Sequence[Task], Relay] | None = None
        self._seats: dict[int, tuple[Relay, int]] = {}
        """In the latest relay, by lease."""
        self._push_bytes = 0
        self._totals, self._samples = Totals(), 0
        self._stepping = 0.0
        self._busy: deque[float] = deque(maxlen=8)
        host.server_computes = rule.overlaps_workers
        engine = Engine(self.loops, first_lease=secrets.randbits(30) << 32)
        self.driver = Driver(engine, self, host.listener, self.publisher.holdings, host.trace, host.neighbours)
        self.driver.start()

    @property
    def finished(self) -> bool:
        return self.loops.policy is None

    def open(self, open_loop: OpenLoop, loop: Loop) -> None:
        store, position, source = self._store, open_loop.position, open_loop.source
        self._position, self._order, self.ledger = position, open_loop.order, open_loop.ledger
        self._notices = Notices(self._host, self.loops.roster, self._order, self.loops.rules.timeout, self._step_bytes)
        self._collates = needs_whole_batches(loop.data)
        self._metric_names = set(store.totals.sums)
        movable = self._rule.movable()
        self._dense, self._reduction = self._dense & movable, None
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
        self._cutting = self._cuttings[position[0], position[2]]
        self.driver.tell(ev.Opened(self.ledger, self._cutting))

    def error_if_none_returns(self) -> Error | None:
        """For when it is known that the workers that were lost have ended."""
        halt = self.loops.verdict_if_none_returns()
        return self._notices.error_for(halt, self._store.version) if halt else None

    # What workers say

    def hear(self, received: FromPeer) -> None:
        peer = received.peer
        match received.what:
            case ev.Joined():
                self._host.joined(peer)
            case ev.Lost(failure=failure):
                self._host.lost(peer)
                misuse = self._experiment.lost(peer, failure, others=bool(self._host.peers))
                self.halted = self.halted or misuse
            case messages.Ready() as ready:
                self._ready(peer, ready)
            case messages.ScriptWarning() as warning:
                self._experiment.hear(peer, warning)
            case messages.Exchange() if not self._cutting.exchanges:
                self.driver.tell(ev.Exchanged(peer.id))

    def _ready(self, peer: Peer, ready: messages.Ready) -> None:
        self._experiment.compare_scripts(peer, ready.script)
        if ready.digests is not None:
            self.publisher.declared(peer.id, ready.digests)
        if ready.position != self._position or self.finished:
            return
        if problem := self._experiment.refusal(peer, ready):
            self._listener.dismiss(peer, problem)
        else:
            self.driver.tell(ev.AtLoop(peer.id, ready.lookahead))

    def answered(self, pending: OpenLease, answer: messages.Answer, *, complete: bool) -> ev.Event:
        peer, totals = pending.peer, answer.totals or messages.TurnTotals()
        self._push_bytes = pending.pushed_bytes or self._push_bytes
        if answer.handed_back:
            transfer = self._transfer(peer, self._push_bytes)
            return ev.HandedBack(peer.id, answer.lease, totals.exhausted, answer.busy, totals.samples, transfer)
        self._experiment.first_item(peer, totals.first_item)
        if problem := limits.too_many_metrics(self._metric_names, totals.metrics):
            self.halted = WorkersMisuse(problem)
            return ev.HandedBack(peer.id, answer.lease)
        if not all(map(math.isfinite, totals.metrics.get(LOSS, ()))):
            raise ProtocolError("NaN or Inf in the loss or its gradient")
        transfer = self._transfer(peer, pending.pushed_bytes)
        held = 0.0
        if seat := self._seats.get(answer.lease):
            held = seat[0].held[seat[1]]
            transfer += max(0.0, totals.waited - held)
        self._monitor.answered(peer.id, pending.lease.granted_at, answer.busy, held)
        followed = [
            TurnLoss(
                samples, weight, [Term(printable(term[0]), *term[1:]) for term in terms], mixes and printable(mixes)
            )
            for samples, weight, terms, mixes in totals.followed
        ]
        return ev.Pushed(peer.id, answer.lease, totals.weight, answer.busy, transfer, totals.turns, complete, followed)

    def _transfer(self, peer: Peer, up: int) -> float:
        """The seconds that a step's bytes need on this worker's link."""
        # A first download also brings what never changes, or all that was missed.
        down = min(peer.download_bytes, up) if self.loops.planner.record(peer.id).on_trial else peer.download_bytes
        return self.driver.routes.seconds(peer, sum(peer.link_bytes(up, down)), [peer])

    def _step_bytes(self, peer: Peer) -> float:
        return sum(peer.link_bytes(self._push_bytes, min(peer.download_bytes, 2 * self._push_bytes)))

    def rejected(self, pending: OpenLease, error: ProtocolError) -> ev.Rejected:
        reason = printable(str(error))
        log.warning("A push from %s was refused: %s.", str(pending.peer).replace("Worker", "worker", 1), reason)
        return ev.Rejected(pending.peer.id, pending.lease.id, reason)

    # What the engine decides

    def instruct(self, instruction: ev.Instruction) -> None:
        match instruction:
            case ev.Update(steps, look_ahead):
                with self._host.trace.span("update"):
                    self._update(steps, look_ahead)
            case ev.Redo(whole_because):
                self._redo(whole_because)
            case ev.Dismiss(worker, reason):
                self._listener.dismiss(self._host.peers[worker], reason + ". Check that machine's data and hardware.")
            case ev.LeftOut() | ev.Stuck() | ev.Disputed() | ev.Stalled():
                self._notices.give(instruction)
            case ev.Finish() if self._position:
                self.publisher.pause()
                self._listener.announce(
                    messages.LoopClosed(self._position, self._store.version, self._store.totals.sums)
                )
            case ev.Halt():
                self.halted = self._notices.error_for(instruction, self._store.version)

    def brief(self, grant: ev.Grant, peer: Peer) -> Brief:
        assert self._position
        task, scheme = grant.lease.task, self._compression.scheme
        # A chain rounds otherwise than a mean of direct pushes, and when it forms depends on timing.
        chains = self._host.mode.policy.rounds and not self.loops.rules.even and not scheme
        if not self._reduction:
            dense = {index: self._store.model[index] for index in sorted(self._dense)} if chains else {}
            self._reduction = Reduction(self._aggregator, scheme.up if scheme else None, layout_for(dense))
        rates = self._store.rates_ahead([step - self.ledger.steps for step in task.steps])
        turns = messages.RunTurns(self._position, self._store.version, grant.lease.suspect)
        if self._host.mode.adds_up and self.ledger.work.kind is Kind.BATCHES:
            turns.of_a_batch, turns.own_statistics = "share" if task.round else "whole", self._own_statistics
            turns.whole_because = self._cutting.whole_because
        return Brief(
            [turns],
            indices.pack(self._indices(task), [self._indices(each)[0] for each in grant.upcoming], rates),
            self.publisher.weights_for(peer.id, shares_memory=not peer.remote, packs=self._listener.chains.packs(peer)),
            reduction=self._reduction,
            chains=chains,
            relay=self._seat(grant.lease) if task.round else None,
        )

    def _indices(self, task: Task) -> list[indices.Indices]:
        if not (task.round and self._collates):
            return list(map(self._order.compact, task.turns))
        start, [share] = task.round[0].turns[0].start, task.turns
        batch = self._order.at(range(start, task.round[-1].turns[0].stop))
        return [indices.ShareIndices(batch, share.start - start, share.stop - start)]

    def _seat(self, lease: Lease) -> tuple[Relay, int]:
        tasks = lease.task.round
        if not self._relay or self._relay[0][0] is not tasks[0]:
            self._relay, self._seats = (tasks, Relay(len(tasks))), {}
        seat = self._relay[1], tasks.index(lease.task)
        # A second worker on one share cannot go back to the exchanges that the first has been through.
        if seat in self._seats.values():
            seat = Relay(2), 0
            seat[0].end(1)
        self._seats[lease.id] = seat
        return seat

    def _redo(self, whole_because: str | None) -> None:
        self._end_round()
        self._aggregator.take()
        self._aggregator.buffers = BufferMerge()
        if self._relay:
            self._relay[1].fail()
        if whole_because:
            log.warning("The batches of this loop go whole to one worker from here on, because %s.", whole_because)

    def _end_round(self) -> None:
        self._totals, self._samples = Totals(), 0
        if self._reduction and self._reduction.sum:
            self._reduction.sum.close()
        self._reduction = None

    def committed(self, pending: OpenLease, staleness: int) -> None:
        lease, answer = pending.lease, pending.answer
        assert answer and pending.reduction
        totals = answer.totals or messages.TurnTotals()
        self._aggregator.commit(lease.id, weight=totals.weight, place=lease.task.turns[0].start)
        self._dense.update(pending.reduction.dense)
        self._samples += totals.samples
        self._totals.merge(totals.metrics if totals.weight else {})
        self._busy.append(answer.busy)
        if not self.loops.planner.record(lease.worker).why:
            self._monitor.workers[lease.worker].unused = None
        self._monitor.accepted(lease.worker, totals.samples, answer.busy, totals.loading, staleness, lease.granted_at)

    def _update(self, steps: int, look_ahead: bool) -> None:
        store, aggregator = self._store, self._aggregator
        totals, samples = self._totals, self._samples
        self._end_round()
        weight, means = aggregator.weight, aggregator.take()
        if not weight:
            return
        shapes = [(tuple(mean.shape), store.model[i].dtype) for i, mean in means.items() if not mean.is_sparse]
        # Before the update, so that its own weights already go out compressed.
        if self._compression.time_to_choose():
            codec = self._compression.name
            self._compression.choose(self.conditions(shapes, self._stepping))
            self._use_codec()
            if codec != self._compression.name:
                self.loops.planner.end_rests()
        began = time.perf_counter()
        self.publisher.before_update(means)
        changes = dict.fromkeys(aggregator.buffers.apply(store.model))
        changes |= self._rule.update(means, totals, steps=steps, version=self.loops.version, look_ahead=look_ahead)
        del means
        self._stepping = time.perf_counter() - began
        self.publisher.after_update(changes)
        self._monitor.updated(totals, samples, steps, shapes, began)

    def conditions(self, shapes: Shapes, stepping: float) -> UpdateCost | None:
        return self.driver.routes.conditions(self._host.peers.values(), shapes, median(self._busy) + stepping)

    def _use_codec(self) -> None:
        scheme = self._compression.scheme
        self.publisher.use_codec(scheme.down if scheme else None)

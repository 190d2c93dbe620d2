"""The front of `parallel`, on the driver's thread: it loads targets, plans calls, and notes what workers answer."""

import logging
import math
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary

from paramserver.core import events as ev
from paramserver.core.calls import Calls, CallTask
from paramserver.core.engine import Engine
from paramserver.core.holdings import HeldTarget, Standing
from paramserver.core.planner import Demand, Plan, Planner, Route
from paramserver.core.work import Rules, TaskState, WorkerId
from paramserver.launch.hosting import Host
from paramserver.monitor import unused
from paramserver.monitor.formatting import counted, duration
from paramserver.parallel.ahead import Ahead
from paramserver.parallel.loading import Loader, Then
from paramserver.parallel.replicas import Replicas
from paramserver.protocol import messages
from paramserver.protocol.codecs import coding
from paramserver.protocol.errors import ProtocolError
from paramserver.protocol.tensors import bundle
from paramserver.protocol.tensors.bundle import Bundle
from paramserver.protocol.text import printable
from paramserver.server import link_schedule
from paramserver.server.aggregator import NotFinitePush
from paramserver.server.chains import ChainEnded
from paramserver.server.driver import Brief, Driver, Front, OpenLease
from paramserver.server.listener import FromPeer
from paramserver.server.peer import Peer
from paramserver.server.relay import Relay
from paramserver.shares.program import Program

log = logging.getLogger("paramserver")

HIDING = 1 / 6
"""Of a share's time, what weights can take unnoticed: half of its forward."""

FAR_SOONER = 2.0
"""Times as quick as the run, from which a worker's machine had better run the script itself."""

NOT_FINITE_IN_A_ROW = 40
"""More than a GradScaler needs to find its scale."""


@dataclass(eq=False, kw_only=True)
class Assignment(CallTask):
    """A task with what its lease is to carry, and what came back."""

    program: Program
    brief: Callable[["Assignment", Peer], Brief] | None
    then: Then | None = None
    """For one that is no share: what follows its answer."""
    wants_more: Callable[[WorkerId], None] | None = None
    beside: Sequence[Peer] = ()
    """The workers that move as many bytes at the same time."""
    peer: Peer | None = None
    lease: int = -1
    granted_at: float = 0.0
    piece: int = 0
    """The samples that its worker holds at once."""
    relay: tuple[Relay, int] | None = None
    reply: Bundle | None = None
    busy: float = 0.0
    error: str | None = None
    """What the worker raised. To be lost or late says nothing against it."""


class Dispatcher(Front):
    def __init__(self, host: Host, period_of: Callable[[int], int], *, even: bool) -> None:
        self.host, self.calls = host, Calls(Rules(even=even, timeout=host.timeout))
        self.replicas = Replicas(host.listener, host.peers)
        self.holdings, self.ahead = self.replicas.holdings, Ahead(period_of)
        self.driver = Driver(Engine(self.calls), self, host.listener, self.holdings, host.trace, host.neighbours)
        self._loader = Loader(host, self.replicas, self._errands, self.driver.post)
        self._planners: WeakKeyDictionary[Planner, float] = WeakKeyDictionary()
        """With the rate at which each one's transfers hide behind its computing."""
        self._not_finite: dict[Peer, int] = {}
        self._advised: set[str] = set()
        self._told: dict[Peer, dict[bool, Planner | None]] = {}
        """By whether calls train: whose "no share" the log has given, and None once it has taken that back."""

    def held(self, worker: WorkerId, target: int) -> HeldTarget | None:
        """Any thread may ask."""
        return holding.targets.get(target) if (holding := self.holdings.of.get(worker)) else None

    def offer(self, tasks: Sequence[Assignment]) -> None:
        self.driver.tell(ev.Offered(tasks))

    # Loading

    def load(self, program: Program) -> None:
        """Onto the workers that lack it, beside the script: imports and a first copy may take many steps' time."""
        # Two first copies of one tensor would write over each other.
        new = [
            peer
            for peer in self.host.peers.values()
            if program.target not in (targets := self.holdings.of[peer.id].targets)
            and all(each.standing is not Standing.LOADING for each in targets.values())
        ]
        if new:
            scheme = self.host.compression.scheme
            self.replicas.publish(program, scheme.down if scheme else None)
        for peer in new:
            self._loader.begin(peer, program)

    def send_code(self, peer: Peer, program: Program) -> None:
        self._errands([peer], program, self.replicas.code(peer, program), _nothing)

    def _errands(self, peers: Sequence[Peer], program: Program, brief: Brief, then: Then) -> None:
        self.offer(
            [Assignment((), worker=peer.id, program=program, brief=lambda *_: brief, then=then) for peer in peers]
        )

    def set_aside(self, worker: WorkerId, program: Program, reason: str) -> None:
        """Give it no more of this target, and tell the user and the worker why."""
        if (held := self.held(worker, program.target)) and held.standing is not Standing.SET_ASIDE:
            peer, held.standing, reason = self.host.peers[worker], Standing.SET_ASIDE, printable(reason)
            log.warning("%s is set aside for %s: %s", peer, program.name, reason)
            self.host.monitor.workers[worker].unused = reason
            self.replicas.unload(peer, program.target, reason)
            self.driver.post(partial(self._loader.reconsider, peer))

    def forget(self, target: int) -> None:
        self.ahead.forget(target=target)
        self.replicas.forget(target)

    # Weights

    def weights(self, task: Assignment, peer: Peer, keys: list[int]) -> Brief:
        """For a lease that brings a worker up to date with the latest publication."""
        program, lacking = task.program, self.holdings.lacking(peer.id, keys)
        weights = self.replicas.weights_for(peer, keys)
        size = peer.link_bytes(0, link_schedule.link_bytes(peer, weights))[1]
        seconds = self.driver.routes.seconds(peer, size, task.beside)
        task.wire = seconds + self.ahead.seconds(program.target, peer.id)
        if weights and (task.planned or not task.size):
            self.ahead.sent(program.target, peer.id, seconds, task, lacking)
        arriving = tuple(lacking) if self.replicas.overlaps(program, weights, seconds) else ()
        return Brief([], weights=weights, arriving=arriving, chains=not self.host.compression.scheme)

    def send_ahead(self, program: Program, workers: Collection[WorkerId], *, measuring: bool = False) -> None:
        """A worker's next share can queue behind them, unless they are for `measuring` its link."""
        scheme, now = self.host.compression.scheme, time.perf_counter()
        peers = self._in_order((peer for peer in self.host.peers.values() if peer.id in workers), program, now)
        if not peers:
            return
        keys = self.replicas.publish(program, scheme.down if scheme else None, presumed={})
        for peer in peers:
            if not self.replicas.has_code(peer, program):
                self.send_code(peer, program)
        how = {"program": program, "then": _nothing, "beside": peers, "background": None if measuring else 0.0}
        brief = lambda task, peer: self.weights(task, peer, keys)  # noqa: E731
        self.offer([Assignment((), worker=peer.id, brief=brief, **how) for peer in peers])  # type: ignore[arg-type]

    # Planning

    def plan(
        self, planner: Planner, program: Program, demand: Demand, peers: Collection[Peer], *, trains: bool
    ) -> Plan:
        limits = self.limits(program, [peer.id for peer in peers])
        demand = demand._replace(in_pieces=False) if limits else demand
        plan = self._plan(planner, program, demand, peers, trains=trains)
        plan = plan.within(limits) if limits and demand.indivisible and plan.workers else plan
        plan.alone = planner.alone_seconds(demand) if planner.knows_alone else 0.0
        if trains:
            self.ahead.uses(program, [*plan.workers, *plan.ahead])
        if unsent := [worker for worker in plan.ahead if self.ahead.pending(program.target, worker) == 1]:
            self.send_ahead(program, unsent)
        plan.prepaid = self.ahead.waited.pop(program.target, 0.0)
        plan.beside_weights = bool(plan.ahead or plan.prepaid)
        if plan.probes:
            self.send_ahead(program, plan.probes, measuring=True)
        return plan

    def limits(self, program: Program, workers: Iterable[WorkerId]) -> dict[WorkerId, int]:
        """Of the samples that each may compute at once. Any thread may ask."""
        return {worker: held.most for worker in workers if (held := self.held(worker, program.target)) and held.most}

    def _plan(
        self, planner: Planner, program: Program, demand: Demand, peers: Collection[Peer], *, trains: bool
    ) -> Plan:
        now, compression = time.perf_counter(), self.host.compression
        self._planners.setdefault(planner, 0.0)
        peers = self._in_order(peers, program, now)
        if trains:
            self._choose_codec(planner, program, demand)
        if self.calls.rules.even:
            return planner.even(demand, [peer.id for peer in peers])
        down, up = self.usual_bytes(program, demand.calls, trains=trains)
        if planner.knows_alone:
            hiding = HIDING * planner.alone_seconds(demand) / (1 + len(peers))
            self._planners[planner] = len(peers) * max(down, up) / hiding
        routes = {peer.id: Route(pending=0.0, backlog=self.calls.backlog(peer.id, now)) for peer in peers}
        ample_rate = max(self._planners.values()) or math.inf
        for peer in (peer for peer in peers if peer.remote and peer.rate):
            peer.ample_rate = ample_rate
            chained = not compression.scheme and self.driver.routes.would_chain(peer, max(down, up))
            gradients, weights = (up, down) if compression.scheme else peer.link_bytes(up, down)
            pending = self.ahead.pending(program.target, peer.id)
            routes[peer.id] = Route(peer.rate, weights, gradients, chained, pending, routes[peer.id].backlog)
        plan = planner.plan(demand._replace(capacity=self.host.listener.schedule.capacity), routes, now)
        if trains:
            self._advise_moving(planner, program, demand, peers)
        self._explain(planner, plan, trains=trains)
        return plan

    def _in_order(self, peers: Iterable[Peer], program: Program, now: float) -> list[Peer]:
        """Those that are usable, in an order that does not depend on who joined first."""
        return sorted((peer for peer in peers if self.usable(peer, program, now)), key=lambda p: (p.name, p.id))

    def usable(self, peer: Peer, program: Program, now: float) -> bool:
        held = None if peer.gone else self.held(peer.id, program.target)
        return held is not None and held.standing is Standing.LOADED and self.calls.usable(peer.id, now)

    def usual_bytes(self, program: Program, calls: int = 1, *, trains: bool) -> tuple[float, float]:
        """Of the weights that follow an update, and of a push."""
        scheme, trained = self.host.compression.scheme if trains else None, program.differentiable
        changing, pushing = self.replicas.changing(program, calls), self.replicas.pushing(program)
        if not scheme:
            return sum(program.tensors[key].nbytes for key in changing), pushing.size * trains
        likes = [(tuple(trained[key].shape), trained[key].dtype) for key in trained]
        up, down = (sum(coding.wire_bytes(spec, *like) for like in likes) for spec in scheme)
        return down + sum(program.tensors[key].nbytes for key in changing if key not in trained), up

    def _choose_codec(self, planner: Planner, program: Program, demand: Demand) -> None:
        host, codec = self.host, self.host.compression.name
        if not host.monitor.shapes or host.compression.automatic:
            host.monitor.shapes = [(tuple(like.shape), like.dtype) for like in program.differentiable.values()]
        measured = any(peer.rate or not peer.remote for peer in host.peers.values())
        if host.compression.automatic and measured and planner.knows_alone and host.compression.time_to_choose():
            compute = demand.calls * planner.alone_seconds(demand) / (1 + len(host.peers))
            host.compression.choose(self.driver.routes.conditions(host.peers.values(), host.monitor.shapes, compute))
        for each in self._planners if host.compression.name != codec else ():
            each.end_rests()

    def _advise_moving(self, planner: Planner, program: Program, demand: Demand, peers: Iterable[Peer]) -> None:
        untried = {why.worker for why in planner.notices if not why.samples}
        for peer in (peer for peer in peers if peer.remote and peer.machine not in self._advised):
            sooner = planner.sooner_on(peer.id, demand)
            has_the_gpu = peer.id in untried and peer.device != "cpu" and not program.accelerators
            if (sooner or 0.0) >= FAR_SOONER or has_the_gpu:
                self._advised.add(peer.machine)
                log.info("%s", unused.better_server(str(peer), sooner))

    def _explain(self, planner: Planner, plan: Plan, *, trains: bool) -> None:
        records = self.host.monitor.workers
        for why in planner.notices:
            peer = self.host.peers[why.worker]
            records[peer.id].unused = reason = unused.explain(why, "call", self.host.compression)
            if trains not in (told := self._told.setdefault(peer, {})):
                told[trains] = planner
                log.info(unused.NO_SHARE if trains else unused.NO_SHARE_OF_EVALUATION, peer, reason)
        planner.notices.clear()
        for worker in plan.workers:
            if not planner.record(worker).why:
                records[worker].unused = None
                if (told := self._told.get(peer := self.host.peers[worker], {})).get(trains) is planner:
                    told[trains] = None
                    log.info("%s helps now, and gets shares again.", peer)

    # What the driver asks

    def brief(self, grant: ev.Grant, peer: Peer) -> Brief:
        task = grant.lease.task
        assert isinstance(task, Assignment) and task.brief
        task.peer, task.lease, task.granted_at = peer, grant.lease.id, grant.lease.granted_at
        task.piece = min(task.size, self.limits(task.program, [peer.id]).get(peer.id, task.size))
        brief, task.brief = task.brief(task, peer)._replace(relay=task.relay), None
        task.carried = self._carried(task, peer, len(brief.bucket.data) if brief.bucket else 0)
        return brief

    def _carried(self, task: Assignment, peer: Peer, size: int) -> float:
        return self.driver.routes.seconds(peer, size, task.beside, direct=True)

    def granted(self) -> None:
        # At once, since a worker takes buckets in the order of their ids. The rest waits until they are on their way.
        self.replicas.publisher.forget_buckets()
        self.driver.post(self.replicas.publisher.release)

    def answered(self, pending: OpenLease, answer: messages.Answer, *, complete: bool) -> ev.Event:
        task, peer = pending.lease.task, pending.peer
        assert isinstance(task, Assignment)
        if task.relay:
            task.held = task.relay[0].held[task.relay[1]]
        if answer.error is not None:
            excused = answer.too_large and self._halve_pieces(task, peer)
            # Of a share, only a replay shows whose fault it is. One that was taken over has had that.
            if task.then or (task.closed and answer.too_large and not excused):
                self.set_aside(peer.id, task.program, answer.error)
            if not task.closed:
                task.error = None if excused else printable(answer.error)
                return ev.Rejected(peer.id, answer.lease, printable(answer.error))
        elif task.then:
            self.driver.post(partial(_unless_gone, task.then, peer, answer))
        elif not task.closed:
            task.reply, task.busy = bundle.from_bucket(pending.bucket), answer.busy
        if task.size:
            self.host.monitor.answered(peer.id, task.granted_at, answer.busy, task.held)
        task.carried += self._carried(task, peer, len(pending.bucket.data) if pending.bucket else 0)
        return ev.Pushed(peer.id, answer.lease, 1.0, answer.busy, complete=complete)

    def _halve_pieces(self, task: Assignment, peer: Peer) -> bool:
        """False if they cannot be smaller."""
        if not (held := self.held(peer.id, task.program.target)):
            return False
        if not task.planned:
            # The push of a sum that a backward has taken with it.
            return bool(task.after and held.most)
        if task.piece < 2:
            return False
        if task.piece // 2 < (held.most or task.piece):
            held.most = task.piece // 2
            log.info("%s ran out of memory, and now computes %s at a time.", peer, counted(held.most, "sample"))
        return True

    def rejected(self, pending: OpenLease, error: ProtocolError) -> ev.Rejected:
        task, peer = pending.lease.task, pending.peer
        assert isinstance(task, Assignment)
        if not isinstance(error, NotFinitePush):
            task.error = printable(f"it sent {error}")
        elif (count := self._not_finite.get(peer, 0) + 1) < NOT_FINITE_IN_A_ROW:
            self._not_finite[peer] = count
        else:
            self.set_aside(peer.id, task.program, f"its last {NOT_FINITE_IN_A_ROW} gradients held NaN or Inf.")
        return ev.Rejected(peer.id, pending.lease.id, str(error))

    def committed(self, pending: OpenLease, staleness: int) -> None:
        if pending.reduction:
            self._not_finite.pop(pending.peer, None)
        if isinstance(task := pending.lease.task, Assignment) and task.background is not None:
            self.report([task])
        if isinstance(task, Assignment) and (wants_more := task.wants_more):
            task.wants_more = None
            wants_more(task.worker)

    def report(self, tasks: Iterable[Assignment]) -> None:
        """Tell the monitor of the shares that are done."""
        for task in tasks:
            if task.planned and task.state is not TaskState.WITHDRAWN and task.peer and not task.peer.gone:
                busy = task.busy + (task.after.busy if isinstance(task.after, Assignment) else 0.0)
                self.host.monitor.accepted(task.worker, task.size, busy, 0.0, 0, task.granted_at)

    def hear(self, received: FromPeer) -> None:
        peer = received.peer
        match received.what:
            case ev.Joined():
                self.host.joined(peer)
            case ev.Silent():
                self._loader.reconsider(peer)
            case ev.Lost():
                self.host.lost(peer)
                self._loader.reconsider(peer)
                self._not_finite.pop(peer, None)
                self._told.pop(peer, None)
                self.ahead.forget(worker=peer.id)
                for planner in self._planners:
                    planner.records.pop(peer.id, None)
            case messages.ScriptWarning(text):
                log.warning("%s %s", peer, printable(text))
            case ChainEnded():
                self.calls.allow_for_direct_transfers()

    def instruct(self, instruction: ev.Instruction) -> None:
        if isinstance(instruction, ev.Stuck) and (lease := self.calls.roster.members[instruction.worker].lease):
            log.warning(
                "%s has been %s for %s, and gets no share until it is done. If it is stuck, look at its output, and "
                "start it again.",
                self.host.peers[instruction.worker],
                "computing one share" if lease.task.size else "loading the target",
                duration(instruction.seconds),
            )


def _nothing(*_: object) -> None:
    pass


def _unless_gone(then: Then, peer: Peer, answer: messages.Answer) -> None:
    if not peer.gone:
        then(peer, answer)

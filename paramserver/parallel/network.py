"""The engine of a server: which workers get a share of each call, and why the others do not."""

import logging
import time
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Mapping
from functools import partial

import torch

from paramserver.core.cost import Links, exchange_seconds
from paramserver.core.deadlines import EVEN_SLACK
from paramserver.core.sharing import Sharing, rest_seconds
from paramserver.core.splitting import SERVER, even_split
from paramserver.launch.hosting import Host
from paramserver.monitor import unused
from paramserver.monitor.formatting import duration
from paramserver.parallel.accounting import Accounting
from paramserver.parallel.engine import Engine, Plan, RemoteCall, WorkerId
from paramserver.parallel.remote import EngineState, NetworkCall
from paramserver.parallel.replicas import Replica, Standing
from paramserver.parallel.workforce import Workforce
from paramserver.protocol import messages
from paramserver.protocol.codecs import coding
from paramserver.protocol.tensors.bundle import Bundle
from paramserver.server import link_schedule
from paramserver.server.compression import Shapes, UpdateCost
from paramserver.server.peer import Peer
from paramserver.shares.program import Program

log = logging.getLogger("paramserver")

BEST_PACKING = 0.6
"""A link is judged by what it could do at best, since a worker that is tried is then judged by what it does."""

LOADING = 600.0
"""Seconds that even shares wait for a worker to import a target's packages and receive its weights."""

KINDS = 64
"""Of one target, whose timings are kept."""


class NetworkEngine(Engine):
    def __init__(self, host: Host, *, even: bool, before_first_call: Callable[[Workforce], None]) -> None:
        self.even, self.closed = even, False
        self.accounting = Accounting(host)
        self._host = host
        self._workforce = Workforce(host, even=even)
        self._state = EngineState(self._workforce)
        self._before_first_call: Callable[[Workforce], None] | None = before_first_call
        self._sharings: defaultdict[int, dict[Hashable, Sharing]] = defaultdict(dict)
        self._sharing = Sharing()
        """That of the latest plan."""
        self._calls_at: defaultdict[int, deque[float]] = defaultdict(lambda: deque(maxlen=5))
        """By target, when its latest calls with gradients were."""
        self._told: set[tuple[WorkerId, str]] = set()

    def has_workers(self) -> bool:
        if self.closed:
            return False
        with self._state.changing():
            if first := self._before_first_call:
                self._before_first_call = None
                first(self._workforce)
            self.accounting.calling()
            self._workforce.catch_up()
            return bool(self._host.peers)

    def _with(self, program: Program, standing: Standing) -> list[Peer]:
        """In an order that does not depend on who joined first."""
        replicas = self._workforce.replicas.of[program.target]
        peers = [
            peer for peer, replica in replicas.items() if replica.standing is standing and self._workforce.idle(peer)
        ]
        return sorted(peers, key=lambda peer: (peer.name, peer.id))

    def untried(self, program: Program) -> list[WorkerId]:
        with self._state.changing():
            workforce, replicas = self._workforce, self._workforce.replicas.of[program.target]
            workforce.catch_up()
            if self.even:
                workforce.wait_until(lambda: not self._finishing_unwanted_work(), EVEN_SLACK)
            now = time.perf_counter()
            for peer, replica in list(replicas.items()):
                due = replica.reload_at is not None and now >= replica.reload_at
                if due and replica.standing is not Standing.SET_ASIDE and workforce.idle(peer):
                    del replicas[peer]
            if new := [peer for peer in self._host.peers.values() if peer not in replicas and workforce.idle(peer)]:
                self._load(program, new)
            if self.even and new:
                workforce.wait_until(
                    lambda: all(each.standing is not Standing.LOADING for each in replicas.values()), LOADING
                )
            return [peer.id for peer in self._with(program, Standing.UNTRIED) if self._link_allows(peer, program)]

    def _finishing_unwanted_work(self) -> bool:
        """After an exception between the two ends of a call."""
        now = time.perf_counter()
        leases = [member.lease for member in self._workforce.calls.roster if member.lease and not member.silent]
        return any(lease.due is None and now < lease.granted_at + EVEN_SLACK for lease in leases)

    def _load(self, program: Program, peers: list[Peer]) -> None:
        """In the background: imports and a first copy of the weights may take many steps' time."""
        workforce, scheme = self._workforce, self._host.compression.scheme
        keys = workforce.replicas.publish(program, scheme.down if scheme else None)
        for peer in peers:
            lease = workforce.calls.lease(workforce.calls.roster.members[peer.id], 0, time.perf_counter())
            weights = workforce.replicas.weights_for(peer, keys)
            workforce.replicas.send_code(peer, program, lease.id, weights)
            workforce.on_answer[peer] = partial(
                self._loaded, peer, program, workforce.replicas.of[program.target][peer]
            )
            workforce.listener.publish(peer, lease.id, weights)

    def _loaded(self, peer: Peer, program: Program, replica: Replica, answer: messages.Answer, _: float) -> None:
        if answer.error is None:
            replica.standing = Standing.UNTRIED
        else:
            self._workforce.set_aside(peer, program.target, program.name, answer.error)

    def approve(self, worker: WorkerId, program: Program) -> None:
        with self._state.changing():
            peer, replicas = self._host.peers.get(worker), self._workforce.replicas.of[program.target]
            if peer in replicas and replicas[peer].standing is Standing.UNTRIED:
                replicas[peer].standing = Standing.APPROVED

    def set_aside(self, worker: WorkerId, program: Program, reason: str) -> None:
        with self._state.changing():
            if peer := self._host.peers.get(worker):
                self._workforce.set_aside(peer, program.target, program.name, reason)

    def plan(self, program: Program, kind: Hashable, samples: int, least: int) -> Plan:
        with self._state.changing():
            self._workforce.catch_up()
            now, kinds = time.perf_counter() - self.untimed_seconds, self._sharings[program.target]
            sharing = self._sharing = kinds[kind] = kinds.pop(kind) if kind in kinds else Sharing()
            if len(kinds) > KINDS:
                del kinds[next(iter(kinds))]
            if torch.is_grad_enabled() and program.differentiable:
                self._calls_at[program.target].append(now)
                self._choose_codec(program)
            approved = self._with(program, Standing.APPROVED)
            usable = [peer for peer in approved if self._link_allows(peer, program)]
            workers = [peer.id for peer in usable]
            if self.even or not link_schedule.TRUE_COST:
                split = sharing.called(even_split(samples, least, workers), now)
            else:
                split = sharing.plan(samples, least, workers, now)
            for peer in usable:
                self._explain_share(peer, sharing)
            self._host.share_cores(with_workers=bool(split.workers))
            self.accounting.planned(sharing)
            return Plan(split.own, split.workers, None if split.workers else self._why_alone(program, samples, least))

    def _why_alone(self, program: Program, samples: int, least: int) -> str:
        standings = {replica.standing for replica in self._workforce.replicas.of[program.target].values()}
        if samples < 2 * least:
            return "the batch is too small to share"
        if standings == {Standing.SET_ASIDE}:
            return "every worker is set aside"
        slow = any(self._host.monitor.workers[worker].unused for worker in self._host.peers)
        return "no worker would shorten the step" if slow or self._sharing.timing_alone else "no worker was ready"

    def _step_seconds(self, program: Program) -> float | None:
        times = self._calls_at[program.target]
        if len(times) > 1:
            return (times[-1] - times[0]) / (len(times) - 1)
        return time.perf_counter() - self.untimed_seconds - times[0] if times else None

    def _link_allows(self, peer: Peer, program: Program) -> bool:
        """Weights come before forward and gradients after it, so no step is shorter than their time on the link."""
        step = self._step_seconds(program) if torch.is_grad_enabled() and link_schedule.TRUE_COST else None
        if self.even or step is None or not (peer.remote and peer.rates and peer.rate):
            return True
        shapes, scheme = _shapes(program), self._host.compression.scheme
        if scheme:
            up, down = (float(sum(coding.wire_bytes(spec, *each) for each in shapes)) for spec in scheme)
        else:
            up = down = sum(like.nbytes for like in program.differentiable.values()) * (
                BEST_PACKING if peer.packs else 1
            )
        seconds = exchange_seconds(up, down, Links(1, peer.rate, peer.rate))
        replica = self._workforce.replicas.of[program.target][peer]
        # Among other workers it need not beat the step that they make, only come near it.
        if seconds <= (1.5 if self._sharing.split.workers else 0.9) * step:
            replica.reload_at = None
            return True
        replica.reload_at = replica.reload_at or time.perf_counter() + rest_seconds(seconds)
        self._unused(peer, "link", unused.slow_link(seconds, peer.rate, step, self._host.compression))
        return False

    def _explain_share(self, peer: Peer, sharing: Sharing) -> None:
        cost = sharing.costs[peer.id]
        alone, spread = sharing.period(spread=False), sharing.period(spread=True)
        if sharing.alone_is_quicker and alone:
            with_workers = f"{duration(spread * sharing.samples)}" if spread else "over twice that"
            self._unused(
                peer,
                "alone",
                f"a step takes {duration(alone * sharing.samples)} on the server alone, and {with_workers} with "
                "workers. They would help with a larger batch, or with cores or a machine of their own.",
            )
        elif cost.rests_until is not None:
            whole = cost.whole()
            self._unused(peer, "slow", unused.slow_machine(whole.per_sample, whole.transfer))
        elif peer.id in sharing.split.workers:
            self._host.monitor.workers[peer.id].unused = None

    def _unused(self, peer: Peer, cause: str, text: str) -> None:
        self._host.monitor.workers[peer.id].unused = text
        if (peer.id, cause) not in self._told:
            self._told.add((peer.id, cause))
            log.info(unused.NO_SHARE, peer, text)

    def _choose_codec(self, program: Program) -> None:
        compression, step = self._host.compression, self._step_seconds(program)
        self._host.monitor.shapes = self._host.monitor.shapes or _shapes(program)
        if not (
            compression.automatic and step and any(peer.rate or not peer.remote for peer in self._host.peers.values())
        ):
            return
        if compression.time_to_choose():
            own = self._sharing.costs[SERVER].whole().per_sample * self._sharing.samples or step
            compression.choose(self.conditions(_shapes(program), own / (1 + len(self._host.peers))))

    def conditions(self, shapes: Shapes, compute: float) -> UpdateCost | None:
        return self._workforce.routes.conditions(self._host.peers.values(), shapes, compute)

    def start(
        self, program: Program, requests: Mapping[WorkerId, Bundle], *, backward: bool, trial: bool = False
    ) -> RemoteCall:
        with self._state.changing():
            call = NetworkCall(self._state, program, None if trial else self._sharing, backward=backward)
            call.forward(requests)
            return call

    def record(self, name: str, samples: int, *, seconds: float, training: bool, whole_because: str | None) -> None:
        if not self.closed:
            self.accounting.called(name, samples, training=training, whole_because=whole_because)

    def forget(self, target: int) -> None:
        self._workforce.later.append(partial(self._forget, target))

    def _forget(self, target: int) -> None:
        self._workforce.replicas.forget(target)
        self._sharings.pop(target, None)
        self._calls_at.pop(target, None)


def _shapes(program: Program) -> Shapes:
    return [(tuple(like.shape), like.dtype) for like in program.differentiable.values()]

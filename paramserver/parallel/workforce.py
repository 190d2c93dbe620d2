"""The workers, as a parallel script's thread reaches them. All that changes the engine runs on the driver's thread."""

import os
import statistics
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from paramserver.core.forecast import Network
from paramserver.core.holdings import Standing
from paramserver.core.planner import Demand, Plan, Planner
from paramserver.core.work import WorkerId
from paramserver.launch.hosting import Host
from paramserver.parallel.accounting import Accounting
from paramserver.parallel.accumulation import Accumulation
from paramserver.parallel.dispatcher import Dispatcher
from paramserver.parallel.remote import More, RemoteCall
from paramserver.parallel.stopwatch import Stopwatch
from paramserver.protocol.tensors import devices
from paramserver.protocol.tensors.bundle import Bundle
from paramserver.protocol.transport.shared_memory import Pool
from paramserver.server.peer import Peer
from paramserver.shares.program import Program

LOADING = 600.0
"""Seconds that even shares wait for a worker to import a target's packages and receive its weights."""

NO_GAIN = "no worker would shorten the step"
NOT_READY = "no worker was ready"
NO_WORKER = "there was no worker"

FIRST_STEPS = 3
_USUAL_RATE = 117e6
"""Bytes a second on 1 Gbit, for a link that has yet to be measured."""


class Workforce:
    def __init__(self, host: Host, *, even: bool, before_first_call: Callable[[], None] | None = None) -> None:
        self.even, self.trace = even, host.trace
        self.accounting = Accounting(host, self._stepped)
        self.accumulation = Accumulation(self._remote, self.set_aside)
        self._host, self._before_first_call = host, before_first_call
        self._dispatcher, self._pool = (
            Dispatcher(host, lambda target: self.accumulation.periods[target].number, even=even),
            Pool(),
        )
        self.driver = self._dispatcher.driver
        self._calls: weakref.WeakSet[RemoteCall] = weakref.WeakSet()
        self._process: int | None = os.getpid()
        """None once it is closed. A forked child, such as a loader's process, has no driver either."""
        self._beginning = threading.RLock()
        self._at_first_steps: list[tuple[int, weakref.WeakMethod[Any]]] = []
        host.server_computes = True
        self.driver.start()

    @property
    def closed(self) -> bool:
        return self._process != os.getpid()

    def close(self) -> None:
        self._process = None
        self.accounting.close()
        self.driver.finish()

    @property
    def has_peers(self) -> bool:
        return not self.closed and bool(self._host.peers)

    def has_workers(self) -> bool:
        """Quick. While it is false, nothing need be pickled or checked."""
        if self.closed:
            return False
        with self._beginning:
            if first := self._before_first_call:
                self._before_first_call = None
                first()
        self.accounting.calling()
        if not self._host.peers:
            self._host.share_cores(with_workers=False)
        return bool(self._host.peers)

    def network(self) -> Network:
        """Quick. As if all workers were like the middling one."""
        peers = list(self._host.peers.values())
        rates = [peer.rate or _USUAL_RATE for peer in peers if peer.remote]
        rate = statistics.median(rates) if 2 * len(rates) >= len(peers) > 0 else None
        compresses = self.compresses or self._host.compression.automatic
        return Network(max(1, len(peers)), rate, cores=torch.get_num_threads(), compresses=compresses)

    def uses(self, modules: Callable[[], Iterable[str]]) -> None:
        """Of installed packages, so that workers can get those ready."""
        if not self._host.closed_to_others:
            self._host.supplies.uses(modules())

    def at_first_steps(self, method: Callable[..., None]) -> None:
        """It is given the optimizer after each of the next few steps, and told which is the `last`."""
        self._at_first_steps.append((self.accounting.steps + FIRST_STEPS, weakref.WeakMethod(method)))

    def why_nobody(self, target: int, planner: Planner) -> str | None:
        """Quick. The reason, if no worker could be loaded, tried or given a share now."""
        dispatcher, now, reasons = self._dispatcher, time.perf_counter(), set()
        for worker in list(self._host.peers):
            if not (held := dispatcher.held(worker, target)):
                return None
            if held.standing is Standing.SET_ASIDE:
                continue
            if planner.resting(worker, now):
                reasons.add(NO_GAIN)
            elif self.even or (held.standing is Standing.LOADED and dispatcher.calls.usable(worker, now)):
                return None
            else:
                reasons.add(NOT_READY)
        self._host.share_cores(with_workers=False)
        return max(reasons, default="every worker is set aside")

    def loaded(self, program: Program) -> list[Peer]:
        """The workers that hold this target, and could take a lease. The others are sent it."""
        dispatcher = self._dispatcher

        def standings() -> set[Standing | None]:
            holders = (dispatcher.held(worker, program.target) for worker in list(self._host.peers))
            return {held.standing if held else None for held in holders}

        if None in standings():
            self.driver.ask(partial(dispatcher.load, program))
        if self.even and Standing.LOADING in standings():
            with self._host.monitor.awaiting_workers():
                self.driver.until(lambda: Standing.LOADING not in standings(), LOADING)
        now = time.perf_counter()
        return [peer for peer in list(self._host.peers.values()) if dispatcher.usable(peer, program, now)]

    def plan(
        self, planner: Planner, program: Program, demand: Demand, peers: Collection[Peer], *, trains: bool
    ) -> Plan:
        """For these workers, whose first answers have passed."""
        plan = self.driver.ask(partial(self._dispatcher.plan, planner, program, demand, peers, trains=trains))
        self._host.share_cores(with_workers=bool(plan.workers or plan.in_turn))
        if trains and demand.left == 1 and self.accumulation.holds(program.target):
            self.accumulation.push(program.target, but=plan.workers)
        return plan

    def limits(self, program: Program, workers: Collection[WorkerId]) -> dict[WorkerId, int]:
        return self._dispatcher.limits(program, workers)

    def demand(self, target: int, demand: Demand) -> Demand:
        """With the place of a call with gradients among those that accumulate."""
        period = self.accumulation.periods[target]
        calls, behind = max(period.usual, period.backwards + 1), self.accumulation.is_behind
        return demand._replace(calls=calls, done=period.backwards, left=period.left, behind=behind)

    def _stepped(self, optimizer: Optimizer) -> None:
        if self.closed:
            return
        self.accumulation.end_periods(stepped=True)
        for until, reference in list(self._at_first_steps):
            if last := self.accounting.steps >= until:
                self._at_first_steps = [each for each in self._at_first_steps if each[1] is not reference]
            if method := reference():
                method(optimizer, last=last)
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        for program, workers in self._dispatcher.ahead.after_step(parameters):
            # A backward that is yet to come would find other weights there.
            if not self.holds_activations(program.target):
                devices.synchronize(program.accelerators)
                began = time.perf_counter()
                self.driver.ask(partial(self._dispatcher.send_ahead, program, workers))
                self.trace.add("send weights", began, ended := time.perf_counter())
                self._dispatcher.ahead.waited[program.target] = ended - began

    @property
    def compresses(self) -> bool:
        return self._host.compression.scheme is not None

    def fingerprints(self, program: Program) -> Callable[[], dict[int, bytes]]:
        """By the id of each tensor, as the latest call to workers found it."""
        fingerprint = self._dispatcher.replicas.changes.fingerprint
        return lambda: {id(each): found for key, each in program.tensors.items() if (found := fingerprint(key))}

    def _remote(self, program: Program) -> RemoteCall | None:
        return None if self.closed else RemoteCall(self._dispatcher, self._pool, program, None, keeps=False)

    def start(
        self,
        program: Program,
        requests: Mapping[WorkerId, Bundle],
        stopwatch: Stopwatch | None,
        more: More | None = None,
        *,
        backward: bool,
    ) -> RemoteCall:
        call = RemoteCall(self._dispatcher, self._pool, program, stopwatch, keeps=backward)
        self._calls.add(call)
        try:
            call.forward(requests, more)
        except BaseException:
            call.free()
            raise
        return call

    def holds_activations(self, target: int) -> bool:
        return any(call.holds_activations_of(target) for call in self._calls)

    def set_aside(self, worker: WorkerId, program: Program, reason: str) -> None:
        self.driver.ask(partial(self._dispatcher.set_aside, worker, program, reason))

    def note(self, job: Callable[[], None]) -> None:
        """Something for the planner, which need not know before its next plan."""
        self.driver.post(job, urgent=False)

    def forget(self, target: int) -> None:
        """The target has been collected. It may come from a finalizer, on any thread."""
        self.driver.post(partial(self._dispatcher.forget, target))

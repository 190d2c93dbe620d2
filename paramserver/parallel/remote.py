"""The workers' shares of one call, as the script sees them. Each method returns within a deadline, whatever they do."""

import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import NamedTuple

import msgspec
from torch import Tensor

from paramserver.core import events as ev
from paramserver.core.work import TaskState, WorkerId
from paramserver.parallel.dispatcher import Assignment, Dispatcher
from paramserver.parallel.meeting import Interrupted, Meeting
from paramserver.parallel.stopwatch import Stopwatch
from paramserver.protocol import messages
from paramserver.protocol.tensors import buckets, bundle, devices
from paramserver.protocol.tensors.bundle import Bundle
from paramserver.protocol.transport.memory import Bucket
from paramserver.protocol.transport.shared_memory import Pool
from paramserver.server.aggregator import Aggregator
from paramserver.server.driver import Brief
from paramserver.server.peer import Peer
from paramserver.server.reduction import Reduction
from paramserver.shares.answers import Places
from paramserver.shares.doubt import Unready
from paramserver.shares.following.exchange import Summaries
from paramserver.shares.program import Program

FORWARD, BACKWARD = range(2)


More = Callable[[WorkerId], tuple[int, Bundle | None] | None]
"""Gives the size and the request of a further piece, if there is one for this worker."""


class Unanswered(NamedTuple):
    """The server has to compute this share itself."""

    error: str | None = None
    """What the worker raised. None if it was lost or late, which says nothing against it."""


class Pushed(NamedTuple):
    sums: dict[int, Tensor]
    """Summed over the workers, by key, each like its tensor and the caller's to keep. Some may be sparse."""
    replies: dict[WorkerId, Bundle | Unanswered]
    """A share whose gradient is not finite counts as unanswered."""
    counted: dict[WorkerId, set[int]]
    """For each unanswered share, the keys whose gradient is in `sums` already. A replay must add only the others."""
    sound: bool
    """No exchange has failed."""


class HeldSum(NamedTuple):
    """Of gradients, on a worker."""

    number: int
    tasks: list[Assignment]
    """The backwards in it. The next is appended."""
    seconds: float
    """That the server would take to compute them again."""


class RemoteCall:
    def __init__(
        self, dispatcher: Dispatcher, pool: Pool, program: Program, stopwatch: Stopwatch | None, *, keeps: bool
    ) -> None:
        """`keeps` says that backward may follow. A first answer has no `stopwatch`, and is never compressed."""
        self._dispatcher, self._driver, self._replicas = dispatcher, dispatcher.driver, dispatcher.replicas
        self._host, self._pool, self._program = dispatcher.host, pool, program
        self._stopwatch, self._planned, self._keeps = stopwatch, stopwatch.planned if stopwatch else None, keeps
        self._requests: dict[WorkerId, Bucket] = {}
        self._asked: list[WorkerId] = []
        """It outlasts the requests, since after an exception in the script the outputs may be asked for again."""
        self._forward: dict[WorkerId, Assignment] = {}
        self._tasks: dict[WorkerId, Assignment] = {}
        """Of the latest phase."""
        self._more: More | None = None
        self._further: list[Assignment] = []
        self._own: float | None = None
        """The seconds of the server's share of forward, once it waits."""
        self._reduction: Reduction | None = None
        self._meeting = Meeting(dispatcher, 0)
        self._forward_rounds: list[Summaries] = []
        self._publication = 0
        self._freed = False
        self._stale = False
        """A tensor that was taken to be unchanged was not, so the workers have computed on its old values."""

    def forward(self, requests: Mapping[WorkerId, Bundle], more: More | None = None) -> None:
        """Send each its share, with the weights that it lacks."""
        self._requests, self._asked, self._more = self._packed(requests), list(requests), more
        self._start(self._offer_forward, len(requests))

    def _packed(self, bundles: Mapping[WorkerId, Bundle]) -> dict[WorkerId, Bucket]:
        local = {worker for worker, peer in self._host.peers.copy().items() if not peer.remote}
        return {w: buckets.pack(bundle.to_items(b), self._pool if w in local else None) for w, b in bundles.items()}

    def _start(self, offer: Callable[[], None], workers: int) -> None:
        self._meeting = Meeting(self._dispatcher, workers)
        with self._host.trace.span("send"):
            devices.synchronize(self._program.accelerators)
            self._driver.ask(offer)
        self._meeting.began = time.perf_counter()

    def gather(self, number: int, own: Summaries) -> tuple[Summaries, int]:
        """For the server's share, in the phase that is under way."""
        return self._meeting.gather(number, own)

    def _offer(
        self,
        phase: int,
        briefs: Mapping[WorkerId, Callable[[Assignment, Peer], Brief]],
        sums: Mapping[WorkerId, HeldSum] = {},
        *,
        awaited: bool = True,
    ) -> None:
        planned = self._planned if self._planned and phase < self._planned[0].phases else None
        beside = [self._host.peers[worker] for worker in briefs if worker in self._host.peers]
        self._tasks, place = {}, 0
        for seat, (worker, brief) in enumerate(briefs.items(), 1):
            size = self._planned[1].shares[worker] if self._planned else 1
            held = sums.get(worker)
            self._tasks[worker] = task = Assignment(
                (range(place, place := place + size),),
                worker=worker,
                after=self._forward.get(worker) or (held and held.tasks[-1]) if phase else None,
                earlier=held.seconds if held else 0.0,
                planned=planned,
                phase=phase,
                program=self._program,
                brief=brief,
                beside=beside,
                relay=(self._meeting.relay, seat) if self._planned else None,
                wants_more=self._offer_more if self._more and not phase else None,
            )
            task.background = None if awaited else task.expected() if self._planned else 0.0
        self._meeting.tasks = list(self._tasks.values())
        self._dispatcher.offer(list(self._tasks.values()))
        for task in self._tasks.values():
            task.brief = None

    def _offer_forward(self) -> None:
        replicas, program, scheme = self._replicas, self._program, self._host.compression.scheme
        # A frozen model's tensors are taken to be unchanged. Reading them through waits until the workers are busy.
        presumed: dict[int, Tensor] | None = {} if self._planned else None
        # Compression may cost training a little, but must not change what an evaluation reports.
        exact = not (self._planned and self._keeps)
        keys = replicas.publish(program, scheme.down if scheme else None, exact=exact, presumed=presumed)
        self._publication, now = replicas.publications, time.perf_counter()
        peers = [peer for worker in self._requests if (peer := self._host.peers.get(worker))]
        lacking = {
            p.id: replicas.holdings.lacking(p.id, keys) for p in peers if self._dispatcher.usable(p, program, now)
        }
        if presumed and any(not presumed.keys().isdisjoint(each) for each in lacking.values()):
            self._confirm(presumed)
        elif presumed:
            self._driver.post(partial(self._confirm, presumed))
        for peer in peers:
            if peer.id in lacking and not replicas.has_code(peer, program):
                self._dispatcher.send_code(peer, program)

        def brief(task: Assignment, peer: Peer) -> Brief:
            weights, forward = self._dispatcher.weights(task, peer, keys), messages.Forward(program.target, self._keeps)
            weights = weights if self._planned else weights._replace(arriving=(), chains=False)
            return weights._replace(actions=[forward], bucket=self._requests[peer.id])

        self._offer(FORWARD, dict.fromkeys(lacking, brief))
        self._forward = self._tasks

    def _offer_more(self, worker: WorkerId) -> None:
        if self._stale or not (self._more and (piece := self._more(worker))):
            return
        (size, request), forward = piece, messages.Forward(self._program.target, self._keeps)
        task = Assignment((range(size),), worker=worker, planned=self._planned, program=self._program, brief=None)
        task.after, task.further, task.wants_more = self._forward[worker], True, self._offer_more
        self._further.append(task)
        if request is None:
            task.state = TaskState.WITHDRAWN
            return
        brief = Brief([forward], self._packed({worker: request})[worker])
        task.brief = lambda *_: brief
        self._dispatcher.offer([task])
        if self._own is not None:
            self._driver.tell(ev.Awaited([task], self._own, 0.0))

    def _confirm(self, presumed: dict[int, Tensor]) -> None:
        with self._host.trace.span("hash resting tensors", "engine"):
            self._stale |= not self._replicas.changes.confirm(presumed)

    @property
    def answered(self) -> bool:
        tasks = [*self._tasks.values(), *self._further]
        return all(task.state in (TaskState.APPLIED, TaskState.WITHDRAWN) for task in tasks)

    def outputs(self) -> dict[WorkerId, Bundle | Unanswered]:
        """Call it straight after computing the server's share, since that is how the server's speed is measured."""
        own = self._own_share(FORWARD)
        self._wait(own)
        while self._stale and not (self._more or any(self._meeting.relay.offers)):
            self._stale = False
            self._driver.ask(self._free)
            self._start(self._offer_forward, len(self._requests))
            self._wait(own)
        if self._stale:
            raise Unready("a weight or buffer changed that had stood still")
        if self._meeting.relay.failed:
            raise Interrupted
        self._requests, self._forward_rounds, self._more = {}, self._meeting.rounds, None
        if not self._keeps:
            self._report()
        return {worker: self._reply(self._tasks.get(worker)) for worker in self._asked}

    def further_outputs(self) -> list[Bundle | Unanswered]:
        """After `outputs`, in the order in which they were asked for."""
        return list(map(self._reply, self._further))

    def _own_share(self, phase: int) -> float:
        devices.synchronize(self._program.accelerators)
        meeting, now = self._meeting, time.perf_counter()
        own = now - meeting.began - meeting.waited
        if self._stopwatch:
            self._host.trace.add("backward" if phase else "forward", meeting.began, now)
            self._stopwatch.own[phase:] = [own]
        return own

    def _wait(self, own: float) -> None:
        tasks, meeting = list(self._tasks.values()), self._meeting
        meeting.relay.end(0)

        def awaited() -> None:
            self._own = own
            tasks.extend(task for task in self._further if not task.closed)
            self._driver.tell(ev.Awaited(tasks, own, meeting.waited))
            self._driver.mind_deadlines([lease for task in tasks for lease in task.leases])

        with self._host.monitor.awaiting_workers(), self._host.trace.span("wait for workers"):
            self._driver.post(awaited, urgent=False)
            self._driver.until(lambda: self.answered)

    def failures(self) -> tuple[dict[WorkerId, Bundle | Unanswered], bool]:
        """After an exchange broke off: the answers that there are, and whether every worker is alive and in time."""
        tasks, relay = self._tasks, self._meeting.relay
        ended = [worker for worker, task in tasks.items() if task.relay and task.relay[1] in relay.ended]
        self._driver.until(lambda: all(tasks[worker].closed for worker in ended), 1.0)
        replies = {worker: self._reply(task) for worker, task in tasks.items() if task.closed}
        # A doubt or an error of a worker that went on alone may come from just that.
        replies = {worker: reply for worker, reply in replies.items() if worker in ended or reply == Unanswered()}
        present = len(tasks) == len(relay.offers) - 1 and all(isinstance(each, Bundle) for each in replies.values())
        if self._planned:
            planner, plan = self._planned
            self._driver.post(partial(planner.broke_off, plan, time.perf_counter() - self._meeting.began))
        return replies, present and not relay.garbled

    def give_up(self) -> None:
        """On the workers' backward."""
        if self._stopwatch:
            self._stopwatch.taken_over = True
        self._driver.ask(self._free)

    def _reply(self, task: Assignment | None) -> Bundle | Unanswered:
        if not task:
            reply: Bundle | Unanswered = Unanswered()
        else:
            reply, task.reply = (
                task.reply if task.reply and task.state is TaskState.APPLIED else Unanswered(task.error),
                None,
            )
        if self._stopwatch and isinstance(reply, Unanswered):
            self._stopwatch.taken_over = True
        return reply

    def _report(self) -> None:
        tasks = [*self._tasks.values(), *(() if self._keeps else self._further)]
        self._driver.post(partial(self._dispatcher.report, tasks), urgent=False)

    def exchanged(self) -> list[Summaries]:
        """In forward, and in the latest backward."""
        return [*self._forward_rounds, *self._meeting.rounds]

    def peers(self, workers: Iterable[WorkerId]) -> dict[WorkerId, Peer]:
        """The connections that hold their activations."""
        return {worker: peer for worker in workers if (peer := self._forward[worker].peer)}

    def overwritten(self) -> set[int]:
        """The keys of the program's tensors for which a later call has given workers other values."""
        replicas = self._replicas
        keys = self._program.tensors if replicas.publications > self._publication else ()
        return {key for key in keys if replicas.changed_in.get(key, 0) > self._publication}

    def backward(
        self,
        seeds: Mapping[WorkerId, Bundle],
        sums: Mapping[WorkerId, HeldSum],
        *,
        pushes: bool,
        awaited: bool,
        weights_changed: bool = False,
        replayable: bool = True,
    ) -> None:
        """With `retain_graph` it may come more than once. Workers get weights that have changed, as torch would."""
        packed = self._packed(seeds)

        def offer() -> None:
            brief = self._brief_of_backward(packed, sums, pushes, weights_changed)
            self._offer(BACKWARD, dict.fromkeys(seeds, brief), sums, awaited=awaited)
            for worker, task in self._tasks.items():
                task.replayable = replayable
                sums[worker].tasks.append(task) if worker in sums else None

        self._start(offer, len(seeds))

    def push(self, sums: Mapping[WorkerId, HeldSum]) -> None:
        """Of what earlier calls have left with the workers."""
        nothing = Bundle(msgspec.msgpack.encode(Places([])), [])
        self.backward(dict.fromkeys(sums, nothing), sums, pushes=True, awaited=False)

    def drop(self, peer: Peer, held: HeldSum) -> None:
        self._driver.post(partial(self._host.listener.send, peer, messages.Free([], sums=[held.number])))

    def _brief_of_backward(
        self, seeds: Mapping[WorkerId, Bucket], sums: Mapping[WorkerId, HeldSum], pushes: bool, weights_changed: bool
    ) -> Callable[[Assignment, Peer], Brief]:
        program, scheme = self._program, self._host.compression.scheme
        keys = self._replicas.publish(program, scheme.down if scheme else None) if weights_changed else []
        pushing = self._replicas.pushing(program)
        aggregator = Aggregator(mean=False, ordered=self._dispatcher.calls.rules.even)
        aggregator.expected, layout = pushing.expected, [] if scheme else pushing.layout
        reduction = self._reduction = Reduction(aggregator, scheme.up if scheme else None, layout, early=True)
        pushed = self._dispatcher.usual_bytes(program, trains=True)[1] if scheme else pushing.size

        def brief(task: Assignment, peer: Peer) -> Brief:
            forward, held = self._forward.get(peer.id), sums.get(peer.id)
            further = (each.lease for each in self._further if each.worker == peer.id)
            backward = messages.Backward([forward.lease, *further] if forward else [])
            if held:
                backward.sum, backward.terms = held.number, len(held.tasks)
            if not pushes:
                return Brief([backward], seeds[peer.id])
            task.wire = self._driver.routes.seconds(peer, peer.link_bytes(pushed, 0)[0], task.beside)
            own_layout = pushing.layout if peer.remote else pushing.local_layout
            weights = self._replicas.weights_for(peer, keys) if keys else []
            chains = pushing.known and not scheme and not keys
            return Brief([backward], seeds[peer.id], weights, reduction=reduction, layout=own_layout, chains=chains)

        return brief

    def leave(self) -> None:
        """In place of `gradients`, for a backward that nobody waits for."""
        self._own_share(BACKWARD)
        self._meeting.relay.end(0)
        self._tasks, self._reduction = {}, None

    def gradients(self) -> Pushed:
        """Call it straight after the server's own backward."""
        self._wait(self._own_share(BACKWARD))
        reduction, self._reduction, like = self._reduction, None, self._program.differentiable
        assert reduction
        self._driver.post(partial(self._replicas.gradient_order.update, reduction.dense), urgent=False)
        self._report()
        devices.synchronize(self._program.accelerators)
        sums = reduction.aggregator.take()
        sums |= {key: total.to(like[key].dtype) for key, total in sums.items() if total.dtype != like[key].dtype}
        replies = {worker: self._reply(task) for worker, task in self._tasks.items()}
        unanswered = [worker for worker, reply in replies.items() if isinstance(reply, Unanswered)]
        counted = {worker: reduction.counted[self._tasks[worker].lease] for worker in unanswered}
        return Pushed(sums, replies, counted, not self._meeting.relay.failed)

    def holds_activations_of(self, target: int) -> bool:
        return self._keeps and not self._freed and self._program.target == target

    def free(self) -> None:
        """Let the workers drop their activations. It may come from a finalizer, on any thread, and more than once."""
        self._freed = True
        self._driver.post(self._free)

    def _free(self) -> None:
        tasks, forward, self._forward, self._reduction = self._tasks, self._forward, {}, None
        further, self._further, self._more = self._further, [], None
        self._driver.tell(ev.Withdrawn([*tasks.values(), *further]))
        self._meeting.relay.end(0)
        if any(self._meeting.relay.offers) and any(task.leases for task in tasks.values()):
            self._meeting.relay.fail()
        for task in tasks.values():
            if task.relay and task.relay[1] in task.relay[0].garbled and task.peer and not task.peer.gone:
                self._dispatcher.set_aside(task.worker, self._program, "it sent summaries that cannot be read")
        for task in (*forward.values(), *further) if self._keeps else ():
            if task.peer:
                self._host.listener.send(task.peer, messages.Free([task.lease]))

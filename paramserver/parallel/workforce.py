"""The workers as a parallel script's thread knows them: it hears them only while it is inside a call."""

import logging
import time
from collections import deque
from collections.abc import Callable, Mapping

from paramserver.core import events as ev
from paramserver.core.calls import Calls, Half
from paramserver.core.deadlines import EVEN_SLACK
from paramserver.core.work import WorkerId
from paramserver.launch.hosting import Host
from paramserver.monitor.formatting import duration
from paramserver.parallel.exchange import Exchange
from paramserver.parallel.replicas import Replicas, Standing
from paramserver.protocol import messages
from paramserver.protocol.text import printable
from paramserver.server.aggregator import Expected
from paramserver.server.chains import ChainEnded
from paramserver.server.listener import FromPeer
from paramserver.server.peer import Peer
from paramserver.server.routes import Routes

log = logging.getLogger("paramserver")

TICK = 0.02

OnAnswer = Callable[[messages.Answer, float], None]


class Workforce:
    def __init__(self, host: Host, *, even: bool) -> None:
        self.host, self.listener, self.even = host, host.listener, even
        self.calls = Calls()
        self.replicas = Replicas(host.listener)
        self.routes = Routes(host.listener)
        self.exchange = Exchange(self.calls, self.calls.half, {}, ordered=even)
        self.on_answer: dict[Peer, OnAnswer] = {}
        """For the lease that each worker holds, also if that is given up."""
        self.later: deque[Callable[[], None]] = deque()
        """From finalizers, which may run on any thread and in the middle of anything."""

    def idle(self, peer: Peer) -> bool:
        return peer.id in self.calls.roster.idle

    def begin(
        self, sizes: dict[WorkerId, int], expected: Mapping[int, Expected], after: Half | None = None
    ) -> Exchange:
        if self.exchange.sum:
            self.exchange.sum.close()
        half = self.calls.begin(sizes, time.perf_counter(), after=after)
        self.exchange = Exchange(self.calls, half, expected, ordered=self.even)
        return self.exchange

    def start_over(self) -> None:
        """Have every worker connect again. A new connection holds nothing, and owes nothing."""
        connected = self.listener.connected()
        self.listener.expire_all("is to connect again, since a call was broken off")
        self.begin({}, {})
        self.calls, self.replicas, self.on_answer = Calls(), Replicas(self.listener), {}
        for peer in list(self.host.peers.values()):
            self.host.lost(peer, server_computes=True)
        if self.even:
            self.wait_until(lambda: sum(not peer.gone for peer in self.host.peers.values()) >= connected, EVEN_SLACK)

    def catch_up(self) -> None:
        while self.later:
            self.later.popleft()()
        while received := self.listener.receive(0):
            self._hear(received)
        self._name_the_stuck()

    def wait_until(self, done: Callable[[], bool], seconds: float = float("inf")) -> None:
        end = time.perf_counter() + seconds
        with self.host.monitor.awaiting_workers():
            while not done() and time.perf_counter() < end:
                if received := self.listener.receive(TICK):
                    self._hear(received)
                # Only with nothing unread, since what is unread may be the answer that looks late.
                if self.listener.all_read():
                    if self.exchange.sum:
                        self.exchange.sum.check(time.perf_counter())
                    self._tell(ev.Tick())
                    self._name_the_stuck()

    def _name_the_stuck(self) -> None:
        now = time.perf_counter()
        for lease in self.calls.newly_stuck(now, self.host.timeout):
            log.warning(
                "%s has been %s for %s, and gets no share until it is done. If it is stuck, look at its output, and "
                "start it again.",
                self.host.peers[lease.worker],
                "computing one share" if lease.task.size else "loading the target",
                duration(now - lease.granted_at),
            )

    def _tell(self, event: ev.Event) -> None:
        for lease in self.calls.handle(event, time.perf_counter()):
            self.exchange.give_up(lease)

    def _hear(self, received: FromPeer) -> None:
        peer = received.peer
        match received.what:
            case ev.Joined() as joined:
                self.host.joined(peer, server_computes=True)
                self._tell(joined)
            case _ if self.host.peers.get(peer.id) is not peer:
                # From before `start_over`.
                pass
            case ev.Lost() as lost:
                self._tell(lost)
                self.replicas.lost(peer)
                self.on_answer.pop(peer, None)
                self.host.lost(peer, server_computes=True)
            case ev.Silent() | ev.Heard() as event:
                self._tell(event)
            case messages.Answer() as answer:
                self._tell(ev.Pushed(peer.id, answer.lease, 1.0, answer.busy))
                if on_answer := self.on_answer.pop(peer, None):
                    on_answer(answer, received.time)
                self.exchange.take(received, answer)
            case messages.Gradients() as gradients:
                self.exchange.take(received, gradients)
            case ChainEnded(chain):
                if self.exchange.sum and self.exchange.sum.chain.id == chain:
                    self.exchange.sum.fall_back()
                self._allow_for_direct_transfers()

    def _allow_for_direct_transfers(self) -> None:
        awaited = self.calls.half.awaited
        peers = [self.host.peers[lease.worker] for lease in awaited]
        size = self.exchange.sum.size if self.exchange.sum else max((peer.download_bytes for peer in peers), default=0)
        if capacity := self.listener.schedule.capacity:
            for lease in awaited:
                if lease.due is not None:
                    lease.due += 2 * len(peers) * size / capacity

    def set_aside(self, peer: Peer, target: int, name: str, reason: str) -> None:
        if (replica := self.replicas.of[target].get(peer)) and replica.standing is not Standing.SET_ASIDE:
            replica.standing, replica.program, reason = Standing.SET_ASIDE, None, printable(reason)
            log.warning("%s is set aside for %s: %s", peer, name, reason)
            self.host.monitor.workers[peer.id].unused = reason
            self.listener.send(peer, messages.Unload(target, reason))

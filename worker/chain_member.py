"""A worker's place in a chain, on its I/O thread: it passes weights on, and sums gradients on their way back.

Workers send each other tensors and nothing else. Whatever goes wrong between them, the worker only tells the server,
which ends the chain.
"""

import contextlib
import socket
import time
from collections.abc import Callable, Collection, Iterator
from functools import partial

import zmq

from paramserver.protocol import messages
from paramserver.protocol.errors import ProtocolError
from paramserver.protocol.transport import sockets
from paramserver.protocol.transport.addresses import Address, bind_address
from paramserver.protocol.transport.keys import Keys
from paramserver.protocol.transport.memory import Bucket
from paramserver.protocol.transport.transfers import Channel, Incoming
from paramserver.worker.partial_sum import PartialSum

SILENCE = 0.8
"""Seconds without a word from a neighbour. The server notices sooner where the neighbour itself is gone."""

_GREET_EVERY = 0.05


class _Neighbour:
    def __init__(self, link: sockets.Socket, route: bytes | None, largest: int, now: float) -> None:
        self.route = route
        self.channel = Channel(self._emit, largest, admits_all=True, peer_admits_all=True)
        self.heard, self.spoke = now, 0.0
        self._link = link

    def _emit(self, message: messages.Message, data: bytes | memoryview | None) -> None:
        self.spoke = time.perf_counter()
        sockets.send(self._link, self.route, message, data)


class ChainMember:
    def __init__(
        self,
        context: sockets.Context,
        poller: zmq.Poller,
        server: Channel,
        address: Address,
        largest: int,
        deliver: Callable[[Incoming], None],
    ) -> None:
        self._context, self._poller, self._server, self._address = context, poller, server, address
        self._largest, self._deliver = largest, deliver
        self._keys: Keys | None = None
        self._listening: tuple[sockets.Socket, sockets.Socket] | None = None
        self._dialled: tuple[sockets.Socket, sockets.Socket] | None = None
        self._link: messages.Link | None = None
        self._linked = self._failed = False
        self._parent: _Neighbour | None = None
        self._child: _Neighbour | None = None
        self._passed_on: set[Incoming] = set()
        self._sum: PartialSum | None = None
        self._advanced = 0.0

    def hear(self, message: messages.Message, now: float) -> None:
        """From the server."""
        match message:
            case messages.Listen(secrets):
                self._keys = Keys.from_secrets(*secrets)
                self._server.send(messages.Listening(self._listen(self._keys)))
            case messages.Link(chain=chain, parent=parent) if self._keys:
                self._unlink()
                self._link, self._linked = message, parent is None
                if parent:
                    self._dialled = sockets.dial(self._context, Address(parent.host, parent.port), self._keys)
                    self._poller.register(self._dialled[0], zmq.POLLIN)
                    self._parent = _Neighbour(self._dialled[0], None, self._largest, now)
                else:
                    self._server.send(messages.Linked(chain))
            case messages.Unlink(sum=again):
                kept = self._sum
                self._unlink()
                if kept and kept.id == again:
                    for place, bucket in kept.own.items():
                        self._server.send(messages.Gradients(kept.lease, place), bucket)

    def _listen(self, keys: Keys) -> messages.Endpoint | None:
        """Only on the interface that leads to the server."""
        try:
            if not self._listening:
                family = socket.AF_INET6 if ":" in self._address.host else socket.AF_INET
                with socket.socket(family, socket.SOCK_DGRAM) as probe:
                    probe.connect(self._address)
                    self._listening = sockets.listen(self._context, Address(probe.getsockname()[0], 0), keys)
                for each in self._listening:
                    self._poller.register(each, zmq.POLLIN)
        except (OSError, zmq.ZMQError):
            return None
        return messages.Endpoint(*bind_address(self._listening[0].get_string(zmq.LAST_ENDPOINT)))

    def _unlink(self) -> None:
        if self._dialled:
            self._poller.unregister(self._dialled[0])
            sockets.hang_up(*self._dialled)
        self._link = self._dialled = self._parent = self._child = self._sum = None
        self._linked = self._failed = False
        self._passed_on.clear()
        self._server.abort_unfilled()

    def close(self) -> None:
        if self._dialled:
            sockets.hang_up(*self._dialled)
        for each in self._listening or ():
            each.close()

    @contextlib.contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except (ProtocolError, zmq.ZMQError):
            # Before that, the server's deadline tells it which neighbour could not be reached.
            if self._link and self._linked and not self._failed:
                self._failed = True
                self._server.send(messages.Unlink(self._link.chain))

    def advance(self, readable: Collection[object], now: float) -> None:
        if not self._listening or not self._keys:
            return
        router, admissions = self._listening
        absent, self._advanced = now - self._advanced > SILENCE / 2, now
        if admissions in readable:
            sockets.answer_admission(admissions, self._keys)
        with self._reporting_failure():
            for route, *frames in sockets.waiting(router) if router in readable else ():
                self._from_child(router, route.bytes, *sockets.read(frames), now)
            if self._dialled and self._parent and self._dialled[0] in readable:
                for frames in sockets.waiting(self._dialled[0]):
                    self._from_parent(self._parent, *sockets.read(frames), now)
            for neighbour in filter(None, (self._parent, self._child)):
                self._keep_alive(neighbour, now, absent)

    def _keep_alive(self, neighbour: _Neighbour, now: float, absent: bool) -> None:
        """`absent` says that this thread was not running, so the silence was its own."""
        assert self._link
        neighbour.channel.packs, neighbour.channel.large = self._server.packs, self._server.large
        if absent:
            neighbour.heard = now
        if neighbour is self._parent and not self._linked:
            if now - neighbour.spoke >= _GREET_EVERY:
                neighbour.channel.send(messages.Link(self._link.chain, self._link.place))
        elif now - neighbour.heard > SILENCE:
            raise ProtocolError("nothing")
        elif now - neighbour.spoke >= sockets.HEARTBEAT:
            neighbour.channel.send(messages.Heartbeat())

    def _from_child(
        self, router: sockets.Socket, route: bytes, message: messages.Message, data: memoryview | None, now: float
    ) -> None:
        link, child = self._link, self._child
        if link and not child and message == messages.Link(link.chain, link.place + 1):
            self._child = _Neighbour(router, route, self._largest, now)
            self._child.channel.send(message)
        elif child and child.route == route:
            child.heard = now
            incoming = child.channel.receive(message, data)
            if incoming and incoming.bucket and isinstance(part := incoming.message, messages.Gradients):
                if part.sum is None or part.bucket is None:
                    raise ProtocolError("gradients that are no part of a sum")
                if total := self._partial_sum(part.sum):
                    total.theirs[part.bucket] = incoming.bucket
                    self._add(total, part.bucket)

    def _from_parent(self, parent: _Neighbour, message: messages.Message, data: memoryview | None, now: float) -> None:
        assert self._link
        parent.heard = now
        incoming = parent.channel.receive(message, data)
        if isinstance(message, messages.Link) and not self._linked:
            self._linked = True
            self._server.send(messages.Linked(self._link.chain))
        elif incoming and isinstance(incoming.message, messages.Weights):
            # Only a bucket that names a chain is checked against the server's digest.
            if incoming.message.chain != self._link.chain:
                raise ProtocolError("weights of another chain")
            self.pass_on(incoming)
            if incoming.complete:
                self._deliver(incoming)

    def pass_on(self, incoming: Incoming) -> None:
        """Called with each piece of anything from the server's side."""
        link, message, bucket = self._link, incoming.message, incoming.bucket
        if not (link and bucket and isinstance(message, messages.Weights) and message.chain == link.chain):
            return
        if link.last and incoming.complete:
            self._server.send(messages.Linked(link.chain))
        if not self._child:
            return
        with self._reporting_failure():
            if incoming in self._passed_on:
                self._child.channel.pump()
            else:
                bucket.packed = {}
                self._passed_on.add(incoming)
                self._child.channel.send(message, bucket)
        if incoming.complete:
            self._passed_on.discard(incoming)

    def contribute(self, summing: messages.Summing, lease: int, place: int, bucket: Bucket) -> None:
        if not (self._link and self._link.chain == summing.chain and (total := self._partial_sum(summing.id))):
            self._server.send(messages.Gradients(lease, place), bucket)
            return
        total.lease, total.own[place] = lease, bucket
        with self._reporting_failure():
            self._add(total, place)

    def _partial_sum(self, id: int) -> PartialSum | None:
        assert self._link
        if not self._sum or self._sum.id < id:
            self._sum = PartialSum(id, last=self._link.last, send=partial(self._send_sum, id))
        return self._sum if self._sum.id == id else None

    def _towards_server(self) -> Channel:
        return self._parent.channel if self._parent else self._server

    def _add(self, total: PartialSum, place: int) -> None:
        total.advance(place)
        self._towards_server().pump()

    def _send_sum(self, id: int, place: int, bucket: Bucket) -> None:
        assert self._sum
        self._towards_server().send(messages.Gradients(self._sum.lease, place, id), bucket)

"""One connection to the server, as the worker's I/O thread serves it."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import zmq
from zmq.utils.monitor import recv_monitor_message

from paramserver.protocol import limits, messages
from paramserver.protocol.errors import Error, failure_of_worker, out_of_memory
from paramserver.protocol.messages import Expired, Goodbye, Heartbeat, Message, Welcome
from paramserver.protocol.text import printable
from paramserver.protocol.transport import sockets
from paramserver.protocol.transport.addresses import Address
from paramserver.protocol.transport.mailbox import Mailbox
from paramserver.protocol.transport.memory import Bucket
from paramserver.protocol.transport.transfers import Channel, Incoming
from paramserver.worker.chain_member import ChainMember

log = logging.getLogger("paramserver")

WELCOME_TIMEOUT = 10.0
_ABSENT = 0.5


class Received(NamedTuple):
    connection: int
    message: Message
    bucket: Bucket | None
    time: float


class Errand(NamedTuple):
    connection: int
    carry_out: Callable[["Connection"], None]
    done: threading.Event | None


class Mailboxes:
    """All that passes between the script's thread and the I/O thread."""

    def __init__(self) -> None:
        self.inbox: queue.Queue[Received | BaseException] = queue.Queue()
        self.outbox: Mailbox[Errand | None] = Mailbox()
        self.goodbye = Goodbye()
        self.leave_at = float("inf")

    @property
    def leaving(self) -> bool:
        return time.perf_counter() >= self.leave_at


class Connection:
    def __init__(
        self, mail: Mailboxes, connection: int, dealer: sockets.Socket, address: Address, largest: int
    ) -> None:
        self.welcome: Welcome | None = None
        self.cut_off_in_handshake = False
        """As by a server with other keys, which ZeroMQ refuses at once however busy the script is."""
        self.handshake_timed_out = False
        self._mail, self._connection, self._dealer, self._address = mail, connection, dealer, address
        self.channel = Channel(self._emit, max(largest, limits.CALL_BYTES), admits_all=True, peer_admits_all=False)
        self._poller = zmq.Poller()
        self._in_order: dict[Incoming, None] = {}
        self.chain = ChainMember(dealer.context, self._poller, self.channel, address, largest, self._deliver)
        self._heard = self._spoke = time.perf_counter()

    def _emit(self, message: Message, data: bytes | memoryview | None) -> None:
        sockets.send(self._dealer, None, message, data)
        self._spoke = time.perf_counter()

    def run(self, monitor: sockets.Socket) -> bool:
        """Until the connection ends. True if the worker's part in the run is over."""
        try:
            return self._run(monitor)
        except (MemoryError, OSError) as error:
            if not out_of_memory(error):
                raise
            # A transfer with nowhere to go cannot be skipped, so this connection is at its end.
            self.channel.close()
            self._mail.goodbye = Goodbye(reason := failure_of_worker(error))
            self._say_goodbye()
            raise Error(f"This worker has left the run: {reason}.") from None
        finally:
            self.chain.close()
            self.channel.close()

    def _run(self, monitor: sockets.Socket) -> bool:
        mail, poller = self._mail, self._poller
        for source in (self._dealer, monitor, mail.outbox):
            poller.register(source, zmq.POLLIN)
        shook_hands, began = False, time.perf_counter()
        looked = began
        while True:
            readable = dict(poller.poll(int(sockets.HEARTBEAT * 500)))
            # Before the monitor, so that a Goodbye is not mistaken for a lost server.
            for frames in sockets.waiting(self._dealer) if readable.keys() & {self._dealer, monitor} else ():
                message, data = sockets.read(frames)
                if isinstance(message, Expired):
                    return False
                if self._take(message, data):
                    return True
            if monitor in readable:
                if recv_monitor_message(monitor)["event"] != zmq.EVENT_HANDSHAKE_SUCCEEDED:
                    slow = time.perf_counter() - began > sockets.HANDSHAKE / 2
                    self.cut_off_in_handshake = not shook_hands and not slow
                    self.handshake_timed_out = not shook_hands and slow
                    return False
                shook_hands = True
            for order in mail.outbox.drain():
                if order and order.connection == self._connection:
                    order.carry_out(self)
                    if order.done:
                        order.done.set()
            now = time.perf_counter()
            # The script kept this thread from running, so the silence was its own.
            if now - looked > _ABSENT:
                self._heard = now
            looked = now
            self.chain.advance(readable.keys(), now)
            # A push that is on its way is finished work, and worth a moment.
            if mail.leaving and (not self.channel.outgoing or now > mail.leave_at + sockets.GOODBYE_TIMEOUT / 2):
                self._say_goodbye()
                return True
            if now - self._heard > (self.welcome.timeout if self.welcome else WELCOME_TIMEOUT):
                return False
            if self.welcome and now - self._spoke >= sockets.HEARTBEAT:
                self.channel.send_releases()
                self._emit(Heartbeat(), None)

    def _take(self, message: Message, data: memoryview | None) -> bool:
        self._heard = time.perf_counter()
        incoming = self.channel.receive(message, data)
        match message:
            case Heartbeat():
                pass
            case messages.Pack(on, large):
                self.channel.packs, self.channel.large = on, large
            case messages.Listen() | messages.Link() | messages.Unlink():
                self.chain.hear(message, self._heard)
            case messages.Refusal(reason):
                raise Error(f"The server at {self._address} refused this worker: {printable(reason)}")
            case Welcome():
                self.welcome, self.channel.shares_memory = message, message.shares_memory
                log.info("Joined the run at %s as worker %d.", self._address, message.worker)
                self._deliver(Incoming(message, self.channel.open_shared(message.weights) if message.weights else None))
            case Goodbye():
                self._deliver(Incoming(message))
            case _ if incoming and isinstance(incoming.message, messages.Weights):
                self.chain.pass_on(incoming)
                if incoming.complete:
                    self._deliver(incoming)
            case _ if incoming:
                # A small message must not overtake one whose bucket is still arriving.
                self._in_order.setdefault(incoming)
                while self._in_order and (first := next(iter(self._in_order))).complete:
                    del self._in_order[first]
                    self._deliver(first)
        return isinstance(message, Goodbye)

    def _deliver(self, incoming: Incoming) -> None:
        self._mail.inbox.put(Received(self._connection, incoming.message, incoming.bucket, time.perf_counter()))

    def _say_goodbye(self) -> None:
        if not self.welcome:
            return
        self._emit(self._mail.goodbye, None)
        deadline = time.perf_counter() + sockets.GOODBYE_TIMEOUT / 2
        while self._dealer.poll(max(0, int((deadline - time.perf_counter()) * 1000))):
            if isinstance(sockets.read(self._dealer.recv_multipart(copy=False))[0], Expired | Goodbye):
                return

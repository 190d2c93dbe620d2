"""One connection to the server, as the worker's I/O thread serves it."""

import logging
import queue
import threading
import time
from typing import NamedTuple

import zmq
from zmq.utils.monitor import recv_monitor_message

from paramserver.protocol.errors import Error
from paramserver.protocol.messages import Chunk, Credit, Expired, Goodbye, Heartbeat, Message, Offer, Refusal, Welcome
from paramserver.protocol.text import printable
from paramserver.protocol.transport import sockets
from paramserver.protocol.transport.addresses import Address
from paramserver.protocol.transport.transfers import Bucket, Channel

log = logging.getLogger("paramserver")

WELCOME_TIMEOUT = 10.0


class Arrival(NamedTuple):
    connection: int
    message: Message
    bucket: Bucket | None
    time: float


class Departure(NamedTuple):
    connection: int
    message: Message
    bucket: Bucket | None
    gone: threading.Event | None


class Post:
    """All that passes between the script's thread and the I/O thread."""

    def __init__(self) -> None:
        self.inbox: queue.SimpleQueue[Arrival | BaseException] = queue.SimpleQueue()
        self.outbox: sockets.Mailbox[Departure | None] = sockets.Mailbox()
        self.goodbye = Goodbye()
        self.leave_at = float("inf")

    @property
    def leaving(self) -> bool:
        return time.monotonic() >= self.leave_at


class Connection:
    def __init__(self, post: Post, connection: int, dealer: sockets.Socket, address: Address, largest: int) -> None:
        self.welcome: Welcome | None = None
        self.cut_off_in_handshake = False
        self._post, self._connection, self._dealer, self._address = post, connection, dealer, address
        self._channel = Channel(self._emit, largest)
        self._heard = self._spoke = time.monotonic()

    def _emit(self, message: Message, data: memoryview | None) -> None:
        self._dealer.send_multipart(sockets.frames(message, data), zmq.DONTWAIT)
        self._spoke = time.monotonic()

    def run(self, monitor: sockets.Socket) -> bool:
        """Until the connection ends. True if the worker's part in the run is over."""
        post = self._post
        poller = zmq.Poller()
        for source in (self._dealer, monitor, post.outbox):
            poller.register(source, zmq.POLLIN)
        shook_hands = False
        while True:
            readable = dict(poller.poll(int(sockets.HEARTBEAT * 500)))
            # Before the monitor, so that a Goodbye is not mistaken for a lost server.
            for frames in sockets.waiting(self._dealer):
                message, data = sockets.read(frames)
                if isinstance(message, Expired):
                    return False
                if self._take(message, data):
                    return True
            if monitor in readable:
                if recv_monitor_message(monitor)["event"] != zmq.EVENT_HANDSHAKE_SUCCEEDED:
                    self.cut_off_in_handshake = not shook_hands
                    return False
                shook_hands = True
            for departure in post.outbox.drain():
                if departure and departure.connection == self._connection:
                    self._channel.send(departure.message, departure.bucket)
                    if departure.gone:
                        departure.gone.set()
            now = time.monotonic()
            # A push that is on its way is finished work, and worth a moment.
            if post.leaving and (not self._channel.outgoing or now > post.leave_at + sockets.GOODBYE_TIMEOUT / 2):
                self._say_goodbye()
                return True
            if now - self._heard > (self.welcome.timeout if self.welcome else WELCOME_TIMEOUT):
                return False
            if self.welcome and now - self._spoke >= sockets.HEARTBEAT:
                self._emit(Heartbeat(), None)

    def _take(self, message: Message, data: memoryview | None) -> bool:
        self._heard = time.monotonic()
        bucket = self._channel.receive(message, data)
        match message:
            case Heartbeat() | Chunk() | Credit():
                return False
            case Offer():
                self._channel.admit()
                return False
            case Refusal(reason):
                raise Error(f"The server at {self._address} refused this worker: {printable(reason)}")
            case Welcome():
                self.welcome, self._channel.shares_memory = message, message.shares_memory
                bucket = self._channel.open(message.weights, None) if message.weights else None
                log.info("Joined the run at %s as worker %d.", self._address, message.worker)
        self._post.inbox.put(Arrival(self._connection, message, bucket, self._heard))
        return isinstance(message, Goodbye)

    def _say_goodbye(self) -> None:
        if not self.welcome:
            return
        self._emit(self._post.goodbye, None)
        deadline = time.monotonic() + sockets.GOODBYE_TIMEOUT / 2
        while self._dealer.poll(max(0, int((deadline - time.monotonic()) * 1000))):
            if isinstance(sockets.read(self._dealer.recv_multipart(copy=False))[0], Expired | Goodbye):
                return

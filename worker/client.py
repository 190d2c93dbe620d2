"""The worker's I/O thread: it connects, reconnects and shows life, whatever the script is busy with."""

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import msgspec
import zmq
from zmq.utils.monitor import recv_monitor_message

from paramserver.protocol import link, wire
from paramserver.protocol.address import Address
from paramserver.protocol.errors import Error, ProtocolError
from paramserver.protocol.keys import Keys
from paramserver.protocol.knock import Answer, knock
from paramserver.protocol.messages import (
    Chunk,
    Credit,
    Expired,
    Goodbye,
    Heartbeat,
    Hello,
    Message,
    Offer,
    Refusal,
    Welcome,
)
from paramserver.protocol.shared import SegmentGone
from paramserver.protocol.text import printable
from paramserver.protocol.transfer import Channel, Parcel

log = logging.getLogger("paramserver")

RETRY = 0.2
_HEAD_START = 0.005
KNOCK_TIMEOUT = 2.0
WELCOME_TIMEOUT = 10.0
UNKNOWN_NAME_PATIENCE = 5.0
"""A name that does not resolve is nearly always misspelt, so it does not get the whole of `wait`."""

HANDSHAKES_TO_BLAME_TOKEN = 3
"""A server that is just stopping also breaks off a handshake, but not three in a row."""


class Arrival(NamedTuple):
    connection: int
    message: Message
    parcel: Parcel | None
    time: float


class _Departure(NamedTuple):
    connection: int
    message: Message
    parcel: Parcel | None
    gone: threading.Event | None


class Client:
    def __init__(self, locate: Callable[[], Address], keys: Keys, hello: Hello, wait: float, largest: int) -> None:
        """`locate` is asked before each attempt, since a server that restarts may be somewhere else."""
        self.inbox: queue.SimpleQueue[Arrival | BaseException] = queue.SimpleQueue()
        self.connection = 0
        """Counts connections. What belongs to an earlier one is void."""
        self._locate, self._keys, self._hello, self._wait, self._largest = locate, keys, hello, wait, largest
        self._outbox: link.Mailbox[_Departure | None] = link.Mailbox()
        self._goodbye = Goodbye()
        self._leave_at = float("inf")
        self._broken_handshakes = 0
        self._thread = threading.Thread(target=self._run, name="paramserver-io", daemon=True)
        self._thread.start()

    def send(self, connection: int, message: Message, parcel: Parcel | None = None) -> None:
        gone = threading.Event() if parcel else None
        self._outbox.post(_Departure(connection, message, parcel, gone))
        # The script goes on to load data, and would keep the interpreter from the I/O thread while the server waits.
        if gone:
            gone.wait(_HEAD_START)

    def leave(self, error: str | None = None, *, after: float = 0.0) -> None:
        self._goodbye, self._leave_at = Goodbye(error), time.monotonic() + after
        self._outbox.post(None)

    def close(self, error: str | None) -> None:
        self.leave(error)
        self._thread.join(link.FAREWELL + 0.5)

    @property
    def _leaving(self) -> bool:
        return time.monotonic() >= self._leave_at

    def _run(self) -> None:
        try:
            with link.Context() as context:
                self._stay_connected(context)
        except BaseException as error:
            self.inbox.put(error)
        finally:
            self._outbox.close()

    def _stay_connected(self, context: link.Context) -> None:
        absent_since, told = time.monotonic(), False
        while not self._leaving:
            before, patience = self.connection, self._wait
            try:
                address = self._locate()
            except LookupError as error:
                trouble = str(error)
            else:
                found = knock(address, KNOCK_TIMEOUT)
                if found.answer is Answer.ENCRYPTED_ZMQ and self._converse(context, found.address):
                    return
                trouble = found.explain(address)
                if not self.connection and found.answer in (Answer.UNKNOWN_NAME, Answer.FOREIGN):
                    patience = min(patience, UNKNOWN_NAME_PATIENCE)
                if self._broken_handshakes >= HANDSHAKES_TO_BLAME_TOKEN:
                    raise Error(
                        f"The server at {address} does not accept this token. Copy the command that it printed, or "
                        "the token file in its run directory."
                    )
            if self.connection != before:
                log.warning("Lost the server. Trying again for up to %g s.", self._wait)
                absent_since, told = time.monotonic(), True
                continue
            if not self._broken_handshakes:
                if time.monotonic() - absent_since >= patience:
                    raise Error(f"Gave up on the server after {patience:g} s: {trouble}.")
                if not told:
                    log.info("Waiting up to %g s for the server: %s.", patience, trouble)
                    told = True
            time.sleep(RETRY)

    def _converse(self, context: link.Context, address: Address) -> bool:
        """Serve one connection. True if the worker's part in the run is over."""
        dealer, monitor = link.dial(context, address, self._keys)
        self._broken_handshakes, broken = 0, self._broken_handshakes
        conversation = _Conversation(self, dealer, address)
        try:
            # If the handshake has failed already, the monitor says so.
            with contextlib.suppress(zmq.Again):
                dealer.send(wire.encode(self._hello))
            return conversation.run(monitor)
        except SegmentGone:
            return False
        except zmq.Again:
            return False
        except ProtocolError as error:
            raise Error(
                f"The server at {address} sent {error}. Install the same paramserver on both machines."
            ) from None
        finally:
            if conversation.cut_off_in_handshake:
                self._broken_handshakes = broken + 1
            if conversation.welcome:
                self.connection += 1
                self._hello = msgspec.structs.replace(self._hello, worker=conversation.welcome.worker)
            link.hang_up(dealer, monitor)


class _Conversation:
    def __init__(self, client: Client, dealer: link.Socket, address: Address) -> None:
        self.welcome: Welcome | None = None
        self.cut_off_in_handshake = False
        self._client, self._dealer, self._address = client, dealer, address
        self._channel = Channel(self._emit, client._largest)
        self._heard = self._spoke = time.monotonic()

    def _emit(self, message: Message, data: memoryview | None) -> None:
        self._dealer.send_multipart(link.frames(message, data), zmq.DONTWAIT)
        self._spoke = time.monotonic()

    def run(self, monitor: link.Socket) -> bool:
        client = self._client
        poller = zmq.Poller()
        for source in (self._dealer, monitor, client._outbox):
            poller.register(source, zmq.POLLIN)
        shook_hands = False
        while True:
            readable = dict(poller.poll(int(link.HEARTBEAT * 500)))
            # Before the monitor, so that a Goodbye is not mistaken for a lost server.
            for frames in link.waiting(self._dealer):
                message, data = link.read(frames)
                if isinstance(message, Expired):
                    return False
                if self._take(message, data):
                    return True
            if monitor in readable:
                if recv_monitor_message(monitor)["event"] != zmq.EVENT_HANDSHAKE_SUCCEEDED:
                    self.cut_off_in_handshake = not shook_hands
                    return False
                shook_hands = True
            for departure in client._outbox.drain():
                if departure and departure.connection == client.connection:
                    self._channel.send(departure.message, departure.parcel)
                    if departure.gone:
                        departure.gone.set()
            now = time.monotonic()
            # A push that is on its way is finished work, and worth a moment.
            if client._leaving and (not self._channel.outgoing or now > client._leave_at + link.FAREWELL / 2):
                self._say_goodbye()
                return True
            if now - self._heard > (self.welcome.timeout if self.welcome else WELCOME_TIMEOUT):
                return False
            if self.welcome and now - self._spoke >= link.HEARTBEAT:
                self._emit(Heartbeat(), None)

    def _take(self, message: Message, data: memoryview | None) -> bool:
        self._heard = time.monotonic()
        parcel = self._channel.receive(message, data)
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
                parcel = self._channel.open(message.weights, None) if message.weights else None
                log.info("Joined the run at %s as worker %d.", self._address, message.worker)
        self._client.inbox.put(Arrival(self._client.connection, message, parcel, self._heard))
        return isinstance(message, Goodbye)

    def _say_goodbye(self) -> None:
        if not self.welcome:
            return
        self._emit(self._client._goodbye, None)
        deadline = time.monotonic() + link.FAREWELL / 2
        while self._dealer.poll(max(0, int((deadline - time.monotonic()) * 1000))):
            if isinstance(link.read(self._dealer.recv_multipart(copy=False))[0], Expired | Goodbye):
                return

"""The server's I/O thread: the socket, admission, transfers and liveness. It never touches the model."""

import errno
import logging
import queue
import socket
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import zmq

from paramserver.core import events as ev
from paramserver.core.work import Failure
from paramserver.protocol import limits, messages, wire
from paramserver.protocol.errors import Error, ProtocolError
from paramserver.protocol.release import RELEASE
from paramserver.protocol.text import printable
from paramserver.protocol.transport import sockets
from paramserver.protocol.transport.addresses import Address, bind_address
from paramserver.protocol.transport.keys import Keys
from paramserver.protocol.transport.shared_memory import SegmentGone
from paramserver.protocol.transport.transfers import Bucket, Channel
from paramserver.server.admission import Admission, Peer, name_of
from paramserver.server.inquiries import Inquiries
from paramserver.server.link import Downloads, Uploads

log = logging.getLogger("paramserver")

SILENCE = 0.6
"""Seconds without a word, three heartbeats' worth, after which others take over a worker's share."""

_TICK = 0.05


class News(NamedTuple):
    """For the script's thread, in the order it happened."""

    peer: Peer
    what: ev.Event | messages.Message
    bucket: Bucket | None = None


class Listener:
    def __init__(self, bind: Address, keys: Keys, admission: Admission, model_bytes: int) -> None:
        self.inbox: queue.SimpleQueue[News | BaseException] = queue.SimpleQueue()
        self.downloads = Downloads()
        self.inquiries = Inquiries()
        self._uploads = Uploads(model_bytes)
        self._keys, self._admission, self._largest = keys, admission, limits.bucket_bytes(model_bytes)
        self._peers: dict[bytes, Peer] = {}
        self._announcement: messages.Message | None = None
        self._goodbye: messages.Message | None = None
        self._stop_at = float("inf")
        self._last_failure: str | None = None
        self._context = sockets.Context()
        try:
            # ZeroMQ binds to addresses and interfaces, not to host names.
            ip = bind if bind.ip else Address(socket.gethostbyname(bind.host), bind.port)
            self._router, self._admissions = sockets.listen(self._context, ip, keys)
        except (zmq.ZMQError, socket.gaierror) as error:
            self._context.destroy(0)
            raise Error(_cannot_bind(bind, error)) from None
        self.address = Address(ip.host, bind_address(self._router.get_string(zmq.LAST_ENDPOINT)).port)
        self._orders: sockets.Mailbox[Callable[[], None]] = sockets.Mailbox()
        self._thread = threading.Thread(target=self._run, name="paramserver-io", daemon=True)
        self._thread.start()

    # These are called from the script's thread.

    def send(self, peer: Peer, message: messages.Message, bucket: Bucket | None = None) -> None:
        self._orders.post(partial(self._send, peer, message, bucket))

    def announce(self, message: messages.Message) -> None:
        """Send this to every worker, and to each that joins before the next announcement."""
        self._orders.post(partial(self._announce, message))

    def dismiss(self, peer: Peer, reason: str) -> None:
        self._orders.post(partial(self._refuse_member, peer, reason))

    def connected(self) -> int:
        return len(self._peers)

    def consumed(self, peer: Peer) -> None:
        """The worker's push no longer needs its staging memory."""
        self._orders.post(partial(self._uploads.forget, peer))

    def close(self, goodbye: messages.Goodbye | None) -> None:
        """Without a goodbye, workers wait for the server to come back."""
        self._orders.post(partial(self._stop, goodbye))
        self._thread.join(sockets.GOODBYE_TIMEOUT + 3)

    # The rest runs on the I/O thread.

    def _run(self) -> None:
        poller = zmq.Poller()
        for source in (self._router, self._admissions, self._orders):
            poller.register(source, zmq.POLLIN)
        checked = time.monotonic()
        try:
            while time.monotonic() < self._stop_at and (self._peers or not self._goodbye):
                readable = dict(poller.poll(int(_TICK * 1000)))
                if self._admissions in readable:
                    sockets.answer_admission(self._admissions, self._keys)
                for order in self._orders.drain():
                    order()
                for route, *frames in sockets.waiting(self._router):
                    self._receive(route.bytes, frames)
                now = time.monotonic()
                self._direct_traffic(now)
                if now - checked >= _TICK:
                    self._check_liveness(now, absent=now - checked > SILENCE / 2)
                    checked = now
        except BaseException as error:
            self.inbox.put(error)
        finally:
            self._context.destroy(0)
            self._orders.close()

    def _stop(self, goodbye: messages.Goodbye | None) -> None:
        self._goodbye = goodbye
        self._stop_at = time.monotonic() + (sockets.GOODBYE_TIMEOUT if goodbye else 0)
        if goodbye:
            self._announce(goodbye)

    def _announce(self, message: messages.Message) -> None:
        self._announcement = message
        for peer in list(self._peers.values()):
            self._send(peer, message)

    def _send(self, peer: Peer, message: messages.Message, bucket: Bucket | None = None) -> None:
        if peer.gone:
            return
        peer.channel.send(message, bucket)
        if isinstance(message, messages.Compute):
            peer.lease = message.lease
            if bucket and peer.channel.outgoing:
                self.downloads.begin(peer, len(bucket.data), time.monotonic())

    def _transmit(self, route: bytes, message: messages.Message, data: memoryview | None = None) -> None:
        frames = sockets.frames(message, data)
        peer = self._peers.get(route)
        try:
            self._router.send_multipart([route, *frames], zmq.DONTWAIT)
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EHOSTUNREACH, zmq.EAGAIN):
                raise
            if peer:
                # Its last words may still be waiting to be read.
                peer.unreachable = True
        if peer:
            peer.spoke = time.monotonic()
            peer.bytes_down += sum(map(len, frames))

    def _receive(self, route: bytes, frames: list[zmq.Frame]) -> None:
        peer = self._peers.get(route)
        try:
            message, data = sockets.read(frames)
            if peer:
                peer.bytes_up += sum(map(len, frames))
                self._hear(peer, message, data)
            elif isinstance(message, messages.Hello):
                self._greet(route, message)
            elif isinstance(message, messages.Inquiry | messages.Probe):
                self._transmit(route, *self.inquiries.answer(route, message, data))
            elif not isinstance(message, messages.Chunk):
                self._transmit(route, messages.Expired())
        except SegmentGone:
            if peer:
                peer.unreachable = True
        except wire.OtherProtocol as error:
            self._refuse(route, "A worker", f"{error} (paramserver {RELEASE}). Install the same release on both.")
        except ProtocolError as error:
            reason = f"it sent {printable(str(error))}."
            self._refuse_member(peer, reason) if peer else self._refuse(route, "A peer", reason)

    def _greet(self, route: bytes, hello: messages.Hello) -> None:
        for earlier in [peer for peer in self._peers.values() if peer.process == hello.process]:
            self._drop(earlier, "lost its connection")
        welcome = self._admission.welcome(hello, len(self._peers))
        if isinstance(welcome, str):
            self._refuse(route, f'Worker "{name_of(hello)}"', welcome)
            return
        channel = Channel(partial(self._transmit, route), self._largest)
        channel.shares_memory = welcome.shares_memory
        now = time.monotonic()
        peer = Peer(route, welcome.worker, name_of(hello), hello.process, hello.machine, channel, now, now)
        self._peers[route] = peer
        self._send(peer, welcome)
        if self._announcement:
            self._send(peer, self._announcement)
        log.info("%s %s (%d connected).", peer, "joined" if hello.worker is None else "is back", len(self._peers))
        self.inbox.put(News(peer, ev.Joined(peer.id, remote=not welcome.shares_memory)))

    def _hear(self, peer: Peer, message: messages.Message, data: memoryview | None) -> None:
        now = peer.heard = time.monotonic()
        if peer.silent:
            peer.silent = False
            self.inbox.put(News(peer, ev.Heard(peer.id)))
        if isinstance(message, messages.Offer | messages.Push | messages.HandBack) and peer.lease is None:
            raise ProtocolError("an answer to no lease")
        bucket = peer.channel.receive(message, data)
        match message:
            case messages.Heartbeat():
                pass
            case messages.Credit():
                if self.downloads.progress(peer, now) and peer.lease is not None:
                    self.inbox.put(News(peer, ev.Delivered(peer.id, peer.lease)))
            case messages.Offer(size=size):
                self._uploads.offered(peer, size)
                self.inbox.put(News(peer, ev.Uploading(peer.id)))
            case messages.Chunk():
                self._uploads.progress(peer, now)
            case messages.Push(lease=lease) | messages.HandBack(lease=lease):
                if lease != peer.lease or peer.channel.incoming or peer.channel.outgoing:
                    raise ProtocolError("an answer out of turn")
                peer.lease = None
                self._uploads.arrived(peer)
                self.inbox.put(News(peer, message, bucket))
            case messages.Ready() | messages.Started() | messages.ScriptWarning():
                self.inbox.put(News(peer, message))
            case messages.Goodbye(error=None):
                self._drop(peer, "left", level=logging.INFO)
            case messages.Goodbye(error=str(error), misuse=misuse):
                reason = printable(error)
                how = f"with {'a mistake in the script: ' if misuse else ''}{reason.removesuffix('.')}"
                if reason == self._last_failure:
                    how = "in the same way"
                self._last_failure = reason
                self._drop(peer, f"failed {how}", Failure(peer.id, reason, misuse=misuse))
            case _:
                raise ProtocolError(f"a {type(message).__name__} message, which is not a worker's to send")

    def _direct_traffic(self, now: float) -> None:
        for peer in self.downloads.turns_over(now):
            self.inbox.put(News(peer, ev.LinkFree(peer.id)))
        while admitted := self._uploads.admissible(now):
            admitted.channel.admit()

    def _check_liveness(self, now: float, *, absent: bool) -> None:
        """`absent` says that this thread was not running, so the silence was its own."""
        timeout = self._admission.timeout
        for peer in list(self._peers.values()):
            if absent and not peer.silent:
                peer.heard = now
            if peer.unreachable and now - peer.heard > _TICK:
                self._drop(peer, "lost its connection", Failure(peer.id, "it crashed, or was killed", crash=True))
            elif now - peer.heard > timeout or (not absent and self._uploads.stuck(peer, now, timeout)):
                self._drop(peer, f"was silent for {timeout:g} s, and is given up")
            elif now - peer.heard > SILENCE and not peer.silent:
                peer.silent = True
                self.inbox.put(News(peer, ev.Silent(peer.id)))
            elif now - peer.spoke >= (_TICK if self._goodbye else sockets.HEARTBEAT):
                self._send(peer, messages.Heartbeat())

    def _refuse(self, route: bytes, who: str, reason: str) -> None:
        log.warning("%s was refused: %s", who, reason)
        self._transmit(route, messages.Refusal(reason))

    def _refuse_member(self, peer: Peer, reason: str) -> None:
        if not peer.gone:
            self._transmit(peer.route, messages.Refusal(reason))
            self._drop(peer, f"was refused: {reason.removesuffix('.')}")

    def _drop(self, peer: Peer, what: str, failure: Failure | None = None, level: int = logging.WARNING) -> None:
        peer.gone = True
        del self._peers[peer.route]
        self._transmit(peer.route, messages.Expired())
        self.downloads.forget(peer)
        self._uploads.forget(peer)
        peer.channel.close()
        if not self._goodbye:
            log.log(level, "%s %s (%d connected).", peer, what, len(self._peers))
        self.inbox.put(News(peer, ev.Lost(peer.id, failure)))


def _cannot_bind(address: Address, error: zmq.ZMQError | OSError) -> str:
    if error.errno == errno.EADDRINUSE:
        return (
            f"Port {address.port} is in use, perhaps by another paramserver. Stop that, or choose another port: "
            f"--bind {Address(address.host, address.port + 1)}"
        )
    if error.errno == errno.EACCES:
        return f"This user may not listen on port {address.port}. Choose one above 1023, such as --bind :5555"
    return (
        f"Cannot listen on {address}, which is not an address of this machine ({error.strerror}). "
        f"Use --bind :{address.port} for all of its interfaces."
    )

"""The server's I/O thread: the socket, admission, transfers and liveness. It never touches the model."""

import contextlib
import errno
import logging
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import zmq

from paramserver.core import events as ev
from paramserver.core.work import Failure
from paramserver.protocol import messages, system, wire
from paramserver.protocol.errors import Error, ProtocolError
from paramserver.protocol.release import RELEASE
from paramserver.protocol.text import printable
from paramserver.protocol.transport import sockets
from paramserver.protocol.transport.addresses import Address, bind_address
from paramserver.protocol.transport.keys import Keys
from paramserver.protocol.transport.mailbox import Mailbox
from paramserver.protocol.transport.memory import Bucket
from paramserver.protocol.transport.shared_memory import SegmentGone
from paramserver.protocol.transport.transfers import Channel, Incoming
from paramserver.server.admission import Admission, name_of
from paramserver.server.chains import Chain, ChainEnded, Chains
from paramserver.server.inquiries import Inquiries, Question
from paramserver.server.link_schedule import LinkSchedule
from paramserver.server.peer import Peer
from paramserver.server.publisher import WeightBucket
from paramserver.server.silences import SILENCE, Silences
from paramserver.server.supplies import Supplies

log = logging.getLogger("paramserver")

_TICK = 0.05

_FROM_WORKERS = (
    messages.Heartbeat
    | messages.Chunk
    | messages.Credit
    | messages.Abort
    | messages.Release
    | messages.Listening
    | messages.Linked
    | messages.Unlink
    | messages.Ready
    | messages.Started
    | messages.Exchange
    | messages.ScriptWarning
    | messages.Goodbye
)


class PortInUse(Error):
    pass


class FromPeer(NamedTuple):
    """For the driver, in the order it happened."""

    peer: Peer
    what: ev.Event | messages.Message | ChainEnded
    time: float
    bucket: Bucket | None = None
    taken: Callable[[], None] | None = None
    """Frees its place in the staging memory."""


class Inbox:
    def __init__(self) -> None:
        self._inbox: deque[FromPeer | BaseException] = deque()
        self._bell = threading.Lock()
        """Released to end a wait. A queue's own locks can be left held by a signal's handler."""

    def put(self, item: FromPeer | BaseException) -> None:
        self._inbox.append(item)
        self.wake()

    def receive(self, timeout: float) -> FromPeer | None:
        """None after the timeout, or after `wake`."""
        if not self._inbox:
            self._bell.acquire(timeout=max(0.0, timeout))
        item = self._inbox.popleft() if self._inbox else None
        if isinstance(item, BaseException):
            raise item
        if item and item.taken:
            item.taken()
        return item

    def all_read(self) -> bool:
        return not self._inbox

    def wake(self) -> None:
        with contextlib.suppress(RuntimeError):
            self._bell.release()


class Listener(Inbox):
    def __init__(
        self, bind: Address, keys: Keys, admission: Admission, largest_bucket: int, supplies: Supplies | None
    ) -> None:
        super().__init__()
        self.schedule = LinkSchedule(self._tell)
        self.chains = Chains(self.schedule, self._tell)
        self.inquiries = Inquiries(supplies)
        self._keys, self._admission, self._largest = keys, admission, largest_bucket
        self._peers: dict[bytes, Peer] = {}
        self._silences: dict[bytes, Silences] = {}
        """By process, since they outlast a connection."""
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
            raise (PortInUse if error.errno == zmq.EADDRINUSE else Error)(_cannot_bind(bind, error)) from None
        self.address = Address(ip.host, bind_address(self._router.get_string(zmq.LAST_ENDPOINT)).port)
        system.ports_kept_from_forks.add(self.address.port)
        self._orders: Mailbox[Callable[[], None]] = Mailbox()
        self._thread = threading.Thread(target=self._run, name="paramserver-io", daemon=True)
        self._thread.start()

    # Any thread may call these.

    def after_sending(self, then: Callable[[], None]) -> None:
        self._orders.post(then)

    def send(self, peer: Peer, message: messages.Message, bucket: Bucket | None = None) -> None:
        self._orders.post(partial(self._send, peer, message, bucket))

    def send_at_once(self, peer: Peer, message: messages.Message) -> None:
        """For one that may overtake what other threads have posted."""
        self._send(peer, message) if threading.current_thread() is self._thread else self.send(peer, message)

    def await_link(self, peer: Peer) -> None:
        self._orders.post(lambda: None if peer.gone else self.schedule.ask(peer))

    def publish(self, peer: Peer, lease: int, weights: Sequence[WeightBucket]) -> None:
        self._orders.post(
            lambda: None if peer.gone else self.schedule.download(peer, lease, weights, None, time.perf_counter())
        )

    def forward(self, chain: Chain, leases: dict[Peer, int], weights: Sequence[WeightBucket]) -> None:
        self._orders.post(lambda: self.chains.forward(chain, leases, weights, time.perf_counter()))

    def form_chain(self, members: tuple[Peer, ...]) -> None:
        self._orders.post(lambda: self.chains.form(members, time.perf_counter()))

    def summing(self, chain: Chain, sum: int | None) -> None:
        self._orders.post(partial(self.chains.summing, chain, sum))

    def end_chain(self, chain: Chain, *, slow: bool) -> None:
        self._orders.post(lambda: self.chains.end(time.perf_counter(), slow=slow, only=chain.id))

    def announce(self, message: messages.Message) -> None:
        """Send this to every worker, and to each that joins before the next announcement."""
        self._orders.post(partial(self._announce, message))

    def dismiss(self, peer: Peer, reason: str) -> None:
        self._orders.post(partial(self._refuse_member, peer, reason))

    def connected(self) -> int:
        return len(self._peers)

    def connections(self) -> list[Peer]:
        return list(self._peers.copy().values())

    def close(self, goodbye: messages.Goodbye | None) -> None:
        """Without a goodbye, workers wait for the server to come back."""
        self._orders.post(partial(self._stop, goodbye))
        self._thread.join(sockets.GOODBYE_TIMEOUT + 3)

    # The rest runs on the I/O thread.

    def _run(self) -> None:
        poller = zmq.Poller()
        for source in (self._router, self._admissions, self._orders):
            poller.register(source, zmq.POLLIN)
        checked = time.perf_counter()
        try:
            while time.perf_counter() < self._stop_at and (self._peers or not self._goodbye):
                readable = dict(poller.poll(int(_TICK * 1000)))
                if self._admissions in readable:
                    sockets.answer_admission(self._admissions, self._keys)
                for order in self._orders.drain():
                    order()
                for route, *frames in sockets.waiting(self._router):
                    self._receive(route.bytes, frames)
                now = time.perf_counter()
                self.schedule.advance(now)
                if now - checked >= _TICK:
                    self._check_liveness(now, absent=now - checked > SILENCE / 2)
                    self.chains.check(now)
                    if self.inquiries.supplies:
                        self.inquiries.supplies.forget_lapsed(now)
                    checked = now
        except BaseException as error:
            self.put(error)
        finally:
            system.ports_kept_from_forks.discard(self.address.port)
            self._context.destroy(0)
            self._orders.close()

    def _tell(self, peer: Peer, what: ev.Event | messages.Message | ChainEnded) -> None:
        self.put(FromPeer(peer, what, time.perf_counter()))

    def _stop(self, goodbye: messages.Goodbye | None) -> None:
        self._goodbye = goodbye
        self._stop_at = time.perf_counter() + (sockets.GOODBYE_TIMEOUT if goodbye else 0)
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
        if isinstance(message, messages.Orders):
            peer.leased(message.lease)
            if any(isinstance(action, messages.RunTurns) and action.suspect for action in message.actions):
                peer.suspect = message.lease

    def _transmit(self, route: bytes, message: messages.Message, data: bytes | memoryview | None = None) -> None:
        peer, sent = self._peers.get(route), 0
        try:
            sent = sockets.send(self._router, route, message, data)
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EHOSTUNREACH, zmq.EAGAIN):
                raise
            if peer:
                # Its last words may still be waiting to be read.
                peer.unreachable = True
        if peer:
            peer.spoke = time.perf_counter()
            peer.bytes_down += sent

    def _receive(self, route: bytes, frames: list[zmq.Frame]) -> None:
        peer = self._peers.get(route)
        try:
            message, data = sockets.read(frames)
            if peer:
                peer.bytes_up += sum(map(len, frames))
                self._hear(peer, message, data)
            elif isinstance(message, messages.Hello):
                self._greet(route, message, str(frames[0].get("Peer-Address")).removeprefix("::ffff:"))
            elif isinstance(message, Question):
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

    def _greet(self, route: bytes, hello: messages.Hello, host: str) -> None:
        for earlier in [peer for peer in self._peers.values() if peer.process == hello.process]:
            self._drop(earlier, "lost its connection")
        welcome = self._admission.welcome(hello, len(self._peers))
        if isinstance(welcome, str):
            self._refuse(route, f'Worker "{name_of(hello)}"', welcome)
            return
        if isinstance(welcome, messages.Goodbye):
            self._transmit(route, welcome)
            return
        channel = Channel(partial(self._transmit, route), self._largest, admits_all=False, peer_admits_all=True)
        channel.shares_memory = welcome.shares_memory
        now = time.perf_counter()
        peer = Peer(route, welcome.worker, name_of(hello), hello.process, hello.machine, host, channel, now, now)
        peer.device, peer.standby, peer.caches = printable(hello.device), hello.standby, hello.caches
        self._peers[route] = peer
        silences = self._silences.setdefault(hello.process, Silences(self._admission.timeout))
        back = f"is back, with a timeout of {silences.timeout:.0f} s" if silences.came_back(now) else "is back"
        self._send(peer, welcome)
        if self._announcement:
            self._send(peer, self._announcement)
        log.info("%s %s (%d connected).", peer, "joined" if hello.worker is None else back, len(self._peers))
        self._tell(peer, ev.Joined(peer.id, peer.remote))

    def _hear(self, peer: Peer, message: messages.Message, data: memoryview | None) -> None:
        now = peer.heard = time.perf_counter()
        self._silences[peer.process].heard(now)
        if peer.silent:
            peer.silent = False
            self._tell(peer, ev.Heard(peer.id))
        if isinstance(message, messages.Answer | messages.Gradients):
            unanswered = peer.leases.get(message.lease)
            if unanswered is None or (isinstance(message, messages.Answer) and not unanswered):
                raise ProtocolError("an answer to no lease")
            if isinstance(message, messages.Answer):
                peer.leases[message.lease] = False
        elif not isinstance(message, _FROM_WORKERS):
            raise ProtocolError(f"a {type(message).__name__} message, which is not a worker's to send")
        peer.relay(message)
        incoming = peer.channel.receive(message, data)
        match message:
            case messages.Credit():
                self.schedule.credited(peer, now)
            case messages.Chunk() | messages.Answer() | messages.Gradients():
                assert incoming
                self._take(peer, incoming, now)
            case messages.Abort() if incoming:
                self.schedule.uploading(peer, incoming, now)
                self.schedule.consumed(incoming)
            case messages.Listening() | messages.Linked() | messages.Unlink():
                self.chains.hear(peer, message, now)
            case messages.Ready() | messages.ScriptWarning() | messages.Exchange(number=1):
                self._tell(peer, message)
            case messages.Started(lease):
                self._tell(peer, ev.Began(peer.id, lease))
                if lease == peer.suspect:
                    self._send(peer, message)
            case messages.Goodbye(error=None):
                self._drop(peer, "left", level=logging.INFO)
            case messages.Goodbye(error=str(error), misuse=misuse):
                reason = printable(error)
                how = f"with {'a mistake in the script: ' if misuse else ''}{reason.removesuffix('.')}"
                if reason == self._last_failure:
                    how = "in the same way"
                self._last_failure = reason
                self._drop(peer, f"failed {how}", Failure(peer.id, reason, misuse=misuse))

    def _take(self, peer: Peer, incoming: Incoming, now: float) -> None:
        message, bucket = incoming.message, incoming.bucket
        self.schedule.uploading(peer, incoming, now)
        if incoming.offer and isinstance(message, messages.Gradients) and message.bucket is None:
            self._tell(peer, ev.Uploading(peer.id, message.lease))
        if incoming.complete:
            taken = partial(self._orders.post, partial(self.schedule.consumed, incoming))
            self.put(FromPeer(peer, message, now, bucket, taken if self.schedule.staged(incoming) else None))

    def _check_liveness(self, now: float, *, absent: bool) -> None:
        """`absent` says that this thread was not running, so the silence was its own."""
        for peer in list(self._peers.values()):
            silences = self._silences[peer.process]
            timeout = silences.timeout
            if absent and not peer.silent:
                peer.heard = now
            if peer.unreachable and now - peer.heard > _TICK:
                self._drop(
                    peer, "lost its connection", Failure(peer.id, "it crashed, was killed or cut off", crash=True)
                )
            elif now - peer.heard > timeout or (not absent and self.schedule.stuck(peer, now, timeout)):
                silences.given_up(now - timeout)
                self._drop(peer, f"was silent for {round(timeout, 1):g} s, and is given up")
            elif silences.too_long(now - peer.heard, now) and not peer.silent:
                peer.silent = True
                self.chains.trouble(peer, now)
                self._tell(peer, ev.Silent(peer.id))
            elif now - peer.spoke >= (_TICK if self._goodbye else sockets.HEARTBEAT):
                peer.channel.send_releases()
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
        peer.end_relays()
        del self._peers[peer.route]
        self._transmit(peer.route, messages.Expired())
        self.schedule.forget(peer)
        self.chains.trouble(peer, time.perf_counter())
        peer.channel.close()
        if not self._goodbye:
            log.log(level, "%s %s (%d connected).", peer, what, len(self._peers))
        self._tell(peer, ev.Lost(peer.id, failure))


def _cannot_bind(address: Address, error: zmq.ZMQError | OSError) -> str:
    # On Windows, ZeroMQ's numbers for network errors are not Python's.
    if error.errno == zmq.EADDRINUSE:
        return (
            f"Port {address.port} is in use, perhaps by another paramserver. Stop that, or choose another port: "
            + system.command_line(["--bind", str(Address(address.host, address.port + 1))])
        )
    if error.errno == errno.EACCES:
        # Windows also reserves ranges of high ports.
        other = 5555 if address.port < 1024 else 20000 + address.port % 1000 + 1
        return f"This user may not listen on port {address.port}. Choose another above 1023, such as --bind :{other}"
    return (
        f"Cannot listen on {address}, which is not an address of this machine ({error.strerror}). "
        f"Use --bind :{address.port} for all of its interfaces."
    )

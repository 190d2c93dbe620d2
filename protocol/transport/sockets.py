"""The two ends of the encrypted connection."""

from collections.abc import Iterator, Sequence
from typing import Any

import zmq
import zmq.backend
from zmq.utils import z85

from paramserver.protocol import limits, wire
from paramserver.protocol.errors import ProtocolError
from paramserver.protocol.messages import Message
from paramserver.protocol.transport.addresses import Address
from paramserver.protocol.transport.keys import Keys
from paramserver.protocol.transport.probe import PARALLEL_ID

Socket = zmq.Socket[bytes]
Context = zmq.Context[Socket]

HEARTBEAT = 0.2
"""Seconds between signs of life. ZeroMQ's own heartbeats stay off: with a full queue they abort the process."""

GOODBYE_TIMEOUT = 1.0
"""Seconds to wait for the answer to a Goodbye. Closing sooner could reset the connection with it unread."""

HANDSHAKE = 5.0
"""Seconds. A server admits a peer only when its script lets go of Python's lock, which may take longer."""

_CURVE_OVERHEAD = 64

# pyzmq's Python layer and its enums cost more than the rest of a chunk's handling, so messages take the layer below.
_backend: Any = zmq.backend.Socket
_send, _receive, _get = _backend.send, _backend.recv, _backend.get
_LAST, _MORE = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE)
_EVENTS, _READABLE = zmq.EVENTS, int(zmq.POLLIN)


def _socket(context: Context, kind: int, address: Address) -> Socket:
    link = context.socket(kind)
    link.linger = 0
    link.ipv6 = ":" in address.host
    link.maxmsgsize = limits.HEADER_BYTES + _CURVE_OVERHEAD
    # Credit bounds the bytes in flight. A limit on messages would only drop some.
    link.sndhwm = 0
    link.rcvhwm = 64
    link.handshake_ivl = int(HANDSHAKE * 1000)
    return link


def listen(context: Context, address: Address, keys: Keys) -> tuple[Socket, Socket]:
    """The server's socket, and one on which ZeroMQ asks whether to admit a peer (see `answer_admission`)."""
    admissions = context.socket(zmq.REP)
    admissions.linger = 0
    admissions.bind("inproc://zeromq.zap.01")
    router = _socket(context, zmq.ROUTER, address)
    router.router_mandatory = True
    router.backlog = limits.WORKERS
    router.curve_server = True
    router.curve_secretkey = keys.server_secret
    router.zap_domain = b"paramserver"
    if keys.trusted:
        router.routing_id = PARALLEL_ID
    router.bind(f"tcp://{address}")
    return router, admissions


def answer_admission(admissions: Socket, keys: Keys) -> None:
    version, request, *_, key = admissions.recv_multipart()
    admitted = z85.encode(key) in (keys.worker_public, keys.also_admits)
    admissions.send_multipart([version, request, b"200" if admitted else b"400", b"", b"", b""])


def dial(context: Context, address: Address, keys: Keys) -> tuple[Socket, Socket]:
    """A worker's socket, and a monitor that speaks when its connection ends.

    It never reconnects: one socket is one connection, so nothing queued for an old server reaches a new one.
    """
    dealer = _socket(context, zmq.DEALER, address)
    dealer.reconnect_ivl = -1
    # Once the connection has ended, a send would otherwise wait for ever.
    dealer.sndtimeo = 0
    dealer.curve_serverkey = keys.server_public
    dealer.curve_publickey = keys.worker_public
    dealer.curve_secretkey = keys.worker_secret
    monitor = dealer.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED | zmq.EVENT_HANDSHAKE_SUCCEEDED)
    monitor.linger = 0
    dealer.connect(f"tcp://{address}")
    return dealer, monitor


def hang_up(dealer: Socket, monitor: Socket) -> None:
    dealer.disable_monitor()
    monitor.close()
    dealer.close()


def send(link: Socket, route: bytes | None, message: Message, data: bytes | memoryview | None = None) -> int:
    """Never blocks. Returns the bytes sent."""
    header = wire.encode(message)
    if route is not None:
        _send(link, route, _MORE)
    _send(link, header, _LAST if data is None else _MORE)
    if data is None:
        return len(header)
    _send(link, data, _LAST)
    return len(header) + len(data)


def read(received: Sequence[zmq.Frame]) -> tuple[Message, memoryview | None]:
    if not 1 <= len(received) <= 2:
        raise ProtocolError(f"a message of {len(received)} frames")
    return wire.decode(received[0].bytes), received[1].buffer if len(received) == 2 else None


def waiting(link: Socket, most: int = 256) -> Iterator[list[zmq.Frame]]:
    """The messages that have arrived, but not so many that a flood could keep the thread from its other work."""
    for _ in range(most):
        if not _get(link, _EVENTS) & _READABLE:
            return
        frames = [_receive(link, _LAST, False)]
        while frames[-1].more:
            frames.append(_receive(link, _LAST, False))
        yield frames

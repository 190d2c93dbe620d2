"""Finds out what is at an address with plain TCP. ZeroMQ retries in silence, so it cannot tell."""

import socket
from enum import Enum, auto
from typing import NamedTuple

from paramserver.protocol import system
from paramserver.protocol.transport.addresses import Address

_GREETING = b"\xff" + bytes(8) + b"\x7f\x03"
"""The opening of a ZMTP 3 greeting. The other side answers with the whole of its own, which names its security."""

PARALLEL_ID = b"parallel"
"""The routing id of a `parallel` server. ZeroMQ greets with its length, so a peer that is refused can be told why."""

UNKNOWN_NAME_PATIENCE = 5.0
"""A name that does not resolve is nearly always misspelt, so it does not get the whole of `wait`."""


class PortState(Enum):
    """From the least to the most promising."""

    UNKNOWN_NAME = auto()
    NO_ROUTE = auto()
    SILENT = auto()
    REFUSED = auto()
    MUTE = auto()
    """The port accepts and says nothing, as a forwarded port does while nothing is behind it."""
    FOREIGN = auto()
    ENCRYPTED_ZMQ = auto()


class PortProbe(NamedTuple):
    answer: PortState
    address: Address
    """With the name resolved."""

    def explain(self, asked: Address) -> str:
        bound = "" if asked.loopback else " and that it is not bound to 127.0.0.1, as `paramserver run` is"
        return {
            PortState.UNKNOWN_NAME: f"no machine is called {asked.host}. Check the spelling, or use its IP address",
            PortState.NO_ROUTE: f"there is no route to {asked.host}. Check the address, and that both are on one "
            f"network{system.network_permission()}",
            PortState.SILENT: f"{asked} does not answer. Check the address, and let port {asked.port} through the "
            "server's firewall",
            PortState.REFUSED: f"nothing listens at {asked}. Start the server, or check the port{bound}",
            PortState.MUTE: f"{asked} accepts connections but says nothing. Check the port, and that the server is up",
            PortState.FOREIGN: f"the program at {asked} is not a paramserver. Check the port",
            PortState.ENCRYPTED_ZMQ: f"{asked} answers but does not finish the handshake. Check that the server is not "
            "suspended or busy",
        }[self.answer]


def probe_port(address: Address, timeout: float) -> PortProbe:
    """Try each address that the name has, and return the best answer."""
    try:
        found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError):
        return PortProbe(PortState.UNKNOWN_NAME, address)
    probes = []
    for host in dict.fromkeys(str(info[4][0]) for info in found):
        resolved = Address(host, address.port)
        probes.append(PortProbe(_answer(resolved, timeout), resolved))
        if probes[-1].answer is PortState.ENCRYPTED_ZMQ:
            break
    return max(probes, key=lambda probe_port: probe_port.answer.value)


def greets_as_parallel(address: Address, timeout: float = 2.0) -> bool | None:
    """None if it does not greet. Anyone can claim it, so it serves only to word a message."""
    try:
        with socket.create_connection(address, timeout) as connection, connection.makefile("rb") as stream:
            signature = stream.read(10)
    except OSError:
        return None
    return signature[8] == len(PARALLEL_ID) + 1 if len(signature) == 10 else None


def _answer(address: Address, timeout: float) -> PortState:
    try:
        connection = socket.create_connection(address, max(timeout, system.seconds_to_be_refused()))
    except ConnectionRefusedError:
        return PortState.REFUSED
    except TimeoutError:
        return PortState.SILENT
    except OSError:
        return PortState.NO_ROUTE
    reply = b""
    with connection:
        try:
            # Dialling an unused port of this machine can connect the socket to itself.
            if connection.getsockname() == connection.getpeername():
                return PortState.REFUSED
            connection.settimeout(timeout)
            connection.sendall(_GREETING)
            while len(reply) < 17 and (more := connection.recv(64)):
                reply += more
        except OSError:
            pass
    if reply[:1] not in (b"", b"\xff"):
        return PortState.FOREIGN
    if len(reply) < 17:
        return PortState.MUTE
    return PortState.ENCRYPTED_ZMQ if reply[12:17] == b"CURVE" else PortState.FOREIGN

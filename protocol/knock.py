"""Finds out what is at an address with plain TCP. ZeroMQ retries in silence, so it cannot tell."""

import socket
from enum import Enum, auto
from typing import NamedTuple

from paramserver.protocol.address import Address

_GREETING = b"\xff" + bytes(8) + b"\x7f\x03"
"""The opening of a ZMTP 3 greeting. The other side answers with the whole of its own, which names its security."""


class Answer(Enum):
    """From the least to the most promising."""

    UNKNOWN_NAME = auto()
    NO_ROUTE = auto()
    SILENT = auto()
    REFUSED = auto()
    MUTE = auto()
    """The port accepts and says nothing, as a forwarded port does while nothing is behind it."""
    FOREIGN = auto()
    ENCRYPTED_ZMQ = auto()


class Knock(NamedTuple):
    answer: Answer
    address: Address
    """With the name resolved."""

    def explain(self, asked: Address) -> str:
        return {
            Answer.UNKNOWN_NAME: f"no machine is called {asked.host}. Check the spelling, or use its IP address",
            Answer.NO_ROUTE: f"there is no route to {asked.host}. Check the address, and that both are on one network",
            Answer.SILENT: f"{asked} does not answer. Check the address, and let port {asked.port} through the "
            "server's firewall",
            Answer.REFUSED: f"nothing listens at {asked}. Start the server, check the port, and check that it is not "
            "bound to 127.0.0.1, as `paramserver run` is",
            Answer.MUTE: f"{asked} accepts connections but says nothing. Check the port, and that the server is up",
            Answer.FOREIGN: f"the program at {asked} is not a paramserver. Check the port",
            Answer.ENCRYPTED_ZMQ: f"{asked} answers but does not finish the handshake. Check that the server is not "
            "suspended",
        }[self.answer]


def knock(address: Address, timeout: float) -> Knock:
    """Try each address that the name has, and return the best answer."""
    try:
        found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError):
        return Knock(Answer.UNKNOWN_NAME, address)
    knocks = []
    for host in dict.fromkeys(str(info[4][0]) for info in found):
        resolved = Address(host, address.port)
        knocks.append(Knock(_answer(resolved, timeout), resolved))
        if knocks[-1].answer is Answer.ENCRYPTED_ZMQ:
            break
    return max(knocks, key=lambda knock: knock.answer.value)


def _answer(address: Address, timeout: float) -> Answer:
    try:
        connection = socket.create_connection(address, timeout)
    except ConnectionRefusedError:
        return Answer.REFUSED
    except TimeoutError:
        return Answer.SILENT
    except OSError:
        return Answer.NO_ROUTE
    reply = b""
    with connection:
        # Dialling an unused port of this machine can connect the socket to itself.
        if connection.getsockname() == connection.getpeername():
            return Answer.REFUSED
        try:
            connection.sendall(_GREETING)
            while len(reply) < 17 and (more := connection.recv(64)):
                reply += more
        except OSError:
            pass
    if reply[:1] not in (b"", b"\xff"):
        return Answer.FOREIGN
    if len(reply) < 17:
        return Answer.MUTE
    return Answer.ENCRYPTED_ZMQ if reply[12:17] == b"CURVE" else Answer.FOREIGN

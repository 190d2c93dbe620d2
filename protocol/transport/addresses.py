"""Addresses as people type them."""

import ipaddress
import re
from typing import NamedTuple

from paramserver.protocol.errors import UsageError

DEFAULT_PORT = 5555
USUAL_PORTS = range(DEFAULT_PORT, DEFAULT_PORT + 8)
"""A `parallel` server takes the first that is free, and a worker that is given one of them looks at all."""
_FORM = re.compile(r"(?:tcp://)?(?:\[(?P<bracketed>[^\]]+)\]|(?P<host>[\w.*-]*))(?::(?P<port>[0-9]+))?/?")


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def ip(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
        """None for a name."""
        try:
            return ipaddress.ip_address(self.host)
        except ValueError:
            return None

    @property
    def wildcard(self) -> bool:
        return self.ip is not None and self.ip.is_unspecified

    @property
    def loopback(self) -> bool:
        return self.host == "localhost" or (self.ip is not None and self.ip.is_loopback)


def bind_address(text: str) -> Address:
    """Where to listen. A bare port means every interface, and port 0 any free port."""
    return _parse(f":{text}" if text.strip().isdecimal() else text)


def server_address(text: str) -> Address:
    address = _parse(text)
    if address.wildcard:
        raise UsageError(
            f"{text.strip()!r} means 'every interface' to a server, and a worker cannot connect to it. "
            "Give the server's own address, from the command that it printed."
        )
    if address.port == 0 or (address.ip is None and address.host.replace(".", "").isdecimal()):
        raise _not_an_address(text)
    return address


def _parse(text: str) -> Address:
    cleaned = re.sub(r"\s*:\s*", ":", text.strip().lower())
    if ":" in cleaned and Address(cleaned, DEFAULT_PORT).ip:
        return Address(cleaned, DEFAULT_PORT)
    form = _FORM.fullmatch(cleaned)
    if not form or not cleaned:
        raise _not_an_address(text)
    host = form["bracketed"] or form["host"]
    address = Address("0.0.0.0" if host in ("", "*") else host, int(form["port"] or DEFAULT_PORT))
    if address.port > 65535 or (form["bracketed"] and address.ip is None):
        raise _not_an_address(text)
    return address


def _not_an_address(text: str) -> UsageError:
    return UsageError(
        f"{text.strip()!r} is not an address. Write HOST or HOST:PORT, such as 192.168.1.20:5555, "
        "with a port from 1 to 65535."
    )

"""The KEY with which a worker trusts a server's code: the server's public key, and a secret for admission."""

import base64
import hashlib
import secrets
from dataclasses import dataclass, field

import zmq
from zmq.utils import z85

from paramserver.protocol.transport.keys import Keys


def _worker_secret(admission: bytes) -> bytes:
    return hashlib.sha256(admission).digest()


@dataclass(frozen=True)
class ServerKey:
    private: bytes = field(repr=False)
    admission: bytes = field(repr=False)

    @classmethod
    def new(cls) -> "ServerKey":
        return cls(secrets.token_bytes(32), secrets.token_bytes(18))

    @classmethod
    def of_user(cls) -> "ServerKey":
        return cls.new()

    @property
    def keys(self) -> Keys:
        return Keys.from_secrets(self.private, _worker_secret(self.admission))

    @property
    def text(self) -> str:
        return base64.b32encode(z85.decode(self.keys.server_public) + self.admission).decode().lower()


def worker_keys(text: str) -> Keys:
    """Without the server's secret, so that their holder cannot pose as the server."""
    raw = base64.b32decode(text, casefold=True)
    secret = z85.encode(_worker_secret(raw[32:]))
    return Keys(b"", z85.encode(raw[:32]), secret, zmq.curve_public(secret))

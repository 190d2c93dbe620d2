"""CURVE keys from the run's token."""

import hashlib
import secrets
import unicodedata
from dataclasses import dataclass, field

import zmq
from zmq.utils import z85

from paramserver.protocol.errors import Error, UsageError
from paramserver.protocol.transport.addresses import Address

HANDSHAKES_FOR_WRONG_TOKEN = 3
"""A server that is just stopping also breaks off a handshake, but not this many in a row."""

_QUOTES = "\"'`\u2018\u2019\u201a\u201c\u201d\u201e\u00ab\u00bb"


class WrongToken(Error):
    @classmethod
    def at(cls, address: Address) -> "WrongToken":
        return cls(
            f"The server at {address} does not accept this token. Copy the command that it printed, or the token "
            "file in its run directory."
        )


def new_token() -> str:
    return secrets.token_hex(16)


def clean_token(token: str) -> str:
    """The token as it was meant, whatever a keyboard or a clipboard added to it."""
    if not (folded := _folded(token)):
        raise UsageError("The token is empty. Give the one that the server printed, or any text of your own.")
    # Cf holds the byte order mark, the zero-width space and their like. A token of nothing else is still a token.
    visible = "".join(each for each in folded if unicodedata.category(each) != "Cf")
    return _folded(visible).strip(_QUOTES) or folded


def _folded(text: str) -> str:
    return "".join(unicodedata.normalize("NFKC", text).casefold().split())


@dataclass(frozen=True)
class Keys:
    server_secret: bytes = field(repr=False)
    server_public: bytes = field(repr=False)
    worker_secret: bytes = field(repr=False)
    worker_public: bytes = field(repr=False)

    @classmethod
    def from_token(cls, token: str) -> "Keys":
        if not zmq.has("curve"):
            raise Error(
                "This pyzmq was built without encryption. Install its wheel: pip install -U --only-binary :all: pyzmq"
            )
        # A captured handshake lets guesses be checked offline, so each guess is made expensive.
        derived = hashlib.scrypt(clean_token(token).encode(), salt=b"paramserver 1", n=2**14, r=8, p=1, dklen=64)
        return cls.from_secrets(derived[:32], derived[32:])

    @classmethod
    def from_secrets(cls, server_secret: bytes, worker_secret: bytes) -> "Keys":
        """Each is 32 bytes."""
        server, worker = z85.encode(server_secret), z85.encode(worker_secret)
        return cls(server, zmq.curve_public(server), worker, zmq.curve_public(worker))

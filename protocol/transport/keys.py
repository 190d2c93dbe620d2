"""CURVE keys from the run's token under `join`, and from the server's KEY under `parallel`."""

import base64
import hashlib
import re
import secrets
import unicodedata
from dataclasses import dataclass, field

import zmq
from zmq.utils import z85

from paramserver.protocol.errors import Error, UsageError
from paramserver.protocol.transport.addresses import Address
from paramserver.protocol.transport.probe import greets_as_parallel

HANDSHAKES_FOR_WRONG_TOKEN = 3
"""A server that is just stopping also breaks off a handshake, but not this many in a row."""

_QUOTES = "\"'`\u2018\u2019\u201a\u201c\u201d\u201e\u00ab\u00bb"


ADMISSION_BYTES = 16
_CHECK_BYTES = 2
_KEY_LENGTH = (32 + ADMISSION_BYTES + _CHECK_BYTES) * 8 // 5


class WrongToken(Error):
    """Or a wrong KEY."""

    def __init__(self, address: Address, cause: str, remedy: str) -> None:
        super().__init__(f"The server at {address} {cause}. {remedy}")
        self.brief = f"the one at {address} {cause}"


class OtherKind(WrongToken):
    """A token for a server that takes a KEY, or the reverse."""


def why_refused(address: Address, keys: "Keys") -> Error:
    """After handshakes have failed. It asks the server which kind it is."""
    command = f"paramserver worker --server {address}"
    match keys.trusted, greets_as_parallel(address):
        case _, None:
            return Error(f"The server at {address} broke off the handshake, and has gone. Start it again.")
        case True, False:
            cause = "runs a script that uses join(), so it takes a token and no KEY"
            remedy = f"Its workers run a copy of that script, as it printed: {command} --token TOKEN SCRIPT"
            return OtherKind(address, cause, remedy)
        case False, True:
            cause = "runs a script that uses parallel(), so it takes a KEY and no token"
            return OtherKind(address, cause, f"Its workers need no script. Use what it printed: {command} --trust KEY")
        case True, True:
            remedy = (
                "It is another server's, has been replaced, or was for one run only. Use the KEY that "
                "`paramserver key` prints there."
            )
            return WrongToken(address, "does not accept this KEY", remedy)
    remedy = "Copy the command that it printed, or the token file in its run directory."
    return WrongToken(address, "does not accept this token", remedy)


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


def key_text(server_public: bytes, admission: bytes) -> str:
    """KEY. Its checksum tells one that was cut or mistyped from one that the server does not know."""
    body = z85.decode(server_public) + admission
    return base64.b32encode(body + hashlib.sha256(body).digest()[:_CHECK_BYTES]).decode().lower()


def clean_key(text: str) -> str:
    """KEY as it was meant. No message quotes it, since it holds a secret."""
    key = _folded(text) and clean_token(text).removeprefix("--trust").strip(f"=.,;{_QUOTES}")
    if re.fullmatch(f"[a-z2-7]{{{_KEY_LENGTH}}}", key):
        if key == key_text(*_parts(key)):
            return key
        fault = "it has a mistyped character"
    elif len(key) == _KEY_LENGTH:
        fault = "it has a character other than a to z and 2 to 7"
    else:
        fault = f"it has {len(key)} characters, and a KEY has {_KEY_LENGTH}"
    raise UsageError(
        f"What --trust or PARAMSERVER_TRUST gives is not a KEY: {fault}. Copy all of what `paramserver key` prints on "
        "the server. A token goes with --token and a script."
    )


def _parts(key: str) -> tuple[bytes, bytes]:
    raw = base64.b32decode(key, casefold=True)
    return z85.encode(raw[:32]), raw[32:-_CHECK_BYTES]


def _key_pair(secret: bytes) -> tuple[bytes, bytes]:
    if not zmq.has("curve"):
        raise Error(
            "This pyzmq was built without encryption. Install its wheel: pip install -U --only-binary :all: pyzmq"
        )
    return z85.encode(secret), zmq.curve_public(z85.encode(secret))


@dataclass(frozen=True)
class Keys:
    server_secret: bytes = field(repr=False)
    server_public: bytes = field(repr=False)
    worker_secret: bytes = field(repr=False)
    worker_public: bytes = field(repr=False)
    trusted: bool = False
    """Whether the server's secret is its alone, so that a worker may run its code."""
    also_admits: bytes = field(default=b"", repr=False)
    """The public key of the workers that have a KEY for this run only."""

    @classmethod
    def from_token(cls, token: str) -> "Keys":
        # A captured handshake lets guesses be checked offline, so each guess is made expensive.
        derived = hashlib.scrypt(clean_token(token).encode(), salt=b"paramserver 1", n=2**14, r=8, p=1, dklen=64)
        return cls.from_secrets(derived[:32], derived[32:])

    @classmethod
    def from_secrets(cls, server_secret: bytes, worker_secret: bytes) -> "Keys":
        """Each is 32 bytes."""
        return cls(*_key_pair(server_secret), *_key_pair(worker_secret))

    @classmethod
    def from_private_key(cls, private: bytes, admission: bytes) -> "Keys":
        return cls(*_key_pair(private), *_key_pair(hashlib.sha256(admission).digest()), trusted=True)

    @classmethod
    def from_key(cls, key: str) -> "Keys":
        """Without the server's secret, so that their holder cannot pose as the server."""
        server_public, admission = _parts(clean_key(key))
        return cls(b"", server_public, *_key_pair(hashlib.sha256(admission).digest()), trusted=True)

    @property
    def word(self) -> str:
        """What the user calls them."""
        return "KEY" if self.trusted else "token"

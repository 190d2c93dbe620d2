"""Turns messages into msgpack and back. Any bytes decode to a valid message or raise ProtocolError."""

import contextlib
import itertools
from typing import Literal

import msgpack
import msgspec

from paramserver.protocol import limits
from paramserver.protocol.errors import Error, ProtocolError
from paramserver.protocol.messages import VERSION, AnyMessage, Hello, Message


class _AnyHello(msgspec.Struct):
    """What a Hello has in every protocol."""

    type: Literal["hello"]
    protocol: int


_messages: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(AnyMessage)
_hellos = msgspec.msgpack.Decoder(_AnyHello)

_HARMLESS = 64
"""Bytes that cannot build much, whatever they declare. Most headers, those of chunks and credit, are no longer."""

_UNTYPED = b"loopopened"
"""The tag of the one message with a field typed Any. msgspec would take tuples as keys there, and thousands with the
same hash cost seconds."""


class OtherProtocol(ProtocolError):
    def __init__(self, version: int) -> None:
        super().__init__(f"it speaks protocol {version} and the server speaks protocol {VERSION}")


def encode(message: Message) -> bytes:
    header: bytes = msgpack.packb(msgspec.to_builtins(message, builtin_types=(bytes,)))
    # ZeroMQ would drop the connection without a word, and the retry would do the same.
    if len(header) > limits.HEADER_BYTES:
        raise Error(
            f"A {type(message).__name__} message of {len(header):,} bytes is over the limit of "
            f"{limits.HEADER_BYTES:,}. Give the model fewer tensors, or shorter names for them."
        )
    return header


def decode(header: bytes) -> Message:
    if len(header) > limits.HEADER_BYTES:
        raise ProtocolError(f"a header of {len(header):,} bytes is over the limit of {limits.HEADER_BYTES:,}")
    try:
        if len(header) > _HARMLESS:
            _screen(header)
        try:
            message = _messages.decode(header)
        except msgspec.ValidationError:
            with contextlib.suppress(msgspec.ValidationError):
                _check_protocol(_hellos.decode(header))
            raise
    except (msgpack.StackError, RecursionError):
        raise ProtocolError("a header nested deeper than any message") from None
    except (ValueError, OverflowError, msgpack.UnpackException, msgspec.DecodeError) as error:
        raise ProtocolError(f"a malformed message ({str(error) or type(error).__name__})") from None
    if isinstance(message, Hello):
        _check_protocol(message)
    return message


def _check_protocol(hello: Hello | _AnyHello) -> None:
    if hello.protocol != VERSION:
        raise OtherProtocol(hello.protocol)


def _screen(header: bytes) -> None:
    """Bound what msgspec will spend on a header, since it has no limits of its own."""
    # Skipping builds nothing. It proves that every declared length is backed by bytes before any is allocated, and it
    # stops at 1,024 levels, where msgspec would overflow the stack of a script that has raised the recursion limit.
    walker = msgpack.Unpacker(max_buffer_size=len(header) + 1)
    walker.feed(header)
    walker.skip()
    # Each list, map and item takes a byte, so a short header is within the limits on those.
    if len(header) <= limits.CONTAINERS and _UNTYPED not in header:
        return
    built = itertools.count(1)

    def count(_: object) -> None:
        if next(built) > limits.CONTAINERS:
            raise ProtocolError(f"a header with more than the limit of {limits.CONTAINERS:,} lists and maps")

    most = limits.LIST_ITEMS
    msgpack.unpackb(header, list_hook=count, object_hook=count, max_array_len=most, max_map_len=most, max_ext_len=0)

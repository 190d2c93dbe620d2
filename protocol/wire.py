"""Turns messages into msgpack and back. Any bytes decode to a valid message or raise ProtocolError."""

from collections.abc import Sized
from typing import Any, TypeVar

import msgpack
import msgspec

from paramserver.protocol import limits
from paramserver.protocol.errors import Error, ProtocolError
from paramserver.protocol.messages import VERSION, AnyMessage, Message

Container = TypeVar("Container", bound=Sized)

_Header = msgspec.defstruct("_Header", [("message", AnyMessage)])
"""msgspec compiles the union once for a struct's field, but on every call for the bare union."""

_HARMLESS = 64
"""Bytes that cannot build much, whatever they declare. Most headers, those of chunks and credit, are no longer."""


class OtherProtocol(ProtocolError):
    def __init__(self, version: object) -> None:
        super().__init__(f"it speaks protocol {version!r:.20} and the server speaks protocol {VERSION}")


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
        fields = _unpack(header)
        if isinstance(fields, dict) and fields.get("type") == "hello" and fields.get("protocol") != VERSION:
            raise OtherProtocol(fields.get("protocol"))
        checked: Any = msgspec.convert({"message": fields}, _Header, builtin_types=(bytes,))
    except (ValueError, msgpack.UnpackException, msgspec.ValidationError) as error:
        raise ProtocolError(f"a malformed message ({error or type(error).__name__})") from None
    message: Message = checked.message
    return message


def _unpack(header: bytes) -> Any:
    if len(header) <= _HARMLESS:
        return msgpack.unpackb(header, max_ext_len=0)
    # Skipping builds nothing, and proves that every declared length is backed by bytes before any is allocated.
    walker = msgpack.Unpacker(max_buffer_size=len(header) + 1)
    walker.feed(header)
    walker.skip()
    depths: dict[int, int] = {}
    built = 0

    def check(container: Container) -> Container:
        nonlocal built
        built += 1
        children: Any = container.values() if isinstance(container, dict) else container
        depth = 1 + max((depths[id(child)] for child in children if isinstance(child, list | dict)), default=0)
        if depth > limits.NESTING:
            raise ProtocolError(f"a header nested deeper than the limit of {limits.NESTING}")
        if built > limits.CONTAINERS:
            raise ProtocolError(f"a header with more than the limit of {limits.CONTAINERS:,} lists and maps")
        depths[id(container)] = depth
        return container

    return msgpack.unpackb(
        header,
        list_hook=check,
        object_hook=check,
        max_array_len=limits.LIST_ITEMS,
        max_map_len=limits.LIST_ITEMS,
        max_ext_len=0,
    )

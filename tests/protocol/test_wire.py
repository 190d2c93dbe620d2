"""Any bytes give a valid message or a protocol error, in bounded time and memory."""

import contextlib
import struct
import sys
import tracemalloc
import typing

import msgpack
import msgspec
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from paramserver.protocol import limits, wire
from paramserver.protocol import messages as m
from paramserver.protocol.errors import Error, ProtocolError
from paramserver.protocol.tensors import buckets
from paramserver.protocol.tensors.buckets import SET, Item
from paramserver.protocol.text import printable
from paramserver.protocol.transport.keys import Keys
from paramserver.protocol.transport.transfers import Channel
from tests.protocol.properties import seeded

PAYLOAD = m.Payload([m.ManifestEntry(0, SET, (m.DenseArray("float32", (2, 3)),))], 64)
SAMPLES = [
    m.Hello(m.VERSION, "0.1.0", "2.13.0", "pc", b"x" * 16, [m.TensorSpec("w", "float32", (2, 3), False)]),
    m.Welcome(1, 2, "sync", 15.0, False),
    m.Orders(5, [m.Sync([(1, None)]), m.RunTurns((0, 1, 0), 7), m.Push()], payload=PAYLOAD),
    m.Answer(5, 0.1, totals=m.TurnTotals(2.0, 2, {"loss": (1.0, 2.0)}), payload=PAYLOAD),
    m.Ready((0, 0, 0), m.Source("batches", 10), 1, [(0, b"digest")]),
    m.Exchange(5, 3, [b"own summaries"]),
    m.Exchange(5, ~3, [b"the server's", b"", b"another worker's"]),
    m.Exchange(5, 0, []),
    m.Answer(5, 0.1, alone=True),
    m.Chunk(1, 0),
    m.Goodbye("why"),
]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text() | st.binary(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=5), inner, max_size=4),
    max_leaves=12,
)


def decodes_or_refuses(header):
    with contextlib.suppress(ProtocolError):
        assert isinstance(wire.decode(header), m.Message)


@pytest.mark.parametrize("message", SAMPLES)
def test_messages_survive_the_wire(message):
    assert wire.decode(wire.encode(message)) == message


@seeded
@given(st.binary(max_size=200))
def test_any_bytes(header):
    decodes_or_refuses(header)


@seeded
@given(st.sampled_from(SAMPLES), st.data())
def test_a_real_message_with_bytes_changed_or_cut(message, data):
    header = bytearray(wire.encode(message))
    for _ in range(data.draw(st.integers(1, 3))):
        header[data.draw(st.integers(0, len(header) - 1))] = data.draw(st.integers(0, 255))
    decodes_or_refuses(bytes(header))
    with pytest.raises(ProtocolError):
        wire.decode(wire.encode(message)[: data.draw(st.integers(0, len(header) - 1))])


@seeded
@given(st.sampled_from(SAMPLES), VALUES, st.data())
def test_a_real_message_with_any_value_in_a_field(message, value, data):
    fields = msgpack.unpackb(wire.encode(message))
    fields[data.draw(st.sampled_from(sorted(fields)))] = value
    decodes_or_refuses(msgpack.packb(fields))


def array(length):
    return b"\xdd" + struct.pack(">I", length)


def with_field(message, name, packed):
    fields = msgpack.unpackb(wire.encode(message))
    fields.pop(name, None)
    return msgpack.packb(fields | {name: None})[:-1] + packed


OPENED = m.LoopOpened((0, 0, 0), m.Source("batches"), [], [], 0)
PLACES = {
    "alone": lambda packed: packed,
    "typed": lambda packed: with_field(OPENED, "groups", packed),
    "untyped": lambda packed: with_field(OPENED, "samples", packed),
    "unknown": lambda packed: with_field(m.Heartbeat(), "new", packed),
}
COSTLY = {
    "deep": b"\x91" * 100_000 + b"\x00",
    "nested lengths": array(100_000) * 1000 + bytes(100_000),
    "many maps": array(400_000) + b"\x80" * 400_000,
    "many lists": array(8) + (array(400_000) + b"\x90" * 400_000) * 8,
    "long list": array(3_000_000) + bytes(3_000_000),
    "huge list": array(2**32 - 1),
    "huge bytes": b"\xc6\xff\xff\xff\xff",
    "huge header": bytes(limits.HEADER_BYTES + 1),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("kind", COSTLY)
def test_costly_headers_are_refused_in_bounded_memory(kind, place):
    header = PLACES[place](COSTLY[kind])
    tracemalloc.start()
    with pytest.raises(ProtocolError):
        wire.decode(header)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 64 << 20


@pytest.mark.parametrize("place", PLACES)
def test_no_depth_overflows_the_stack_whatever_the_recursion_limit(place):
    for depth in range(900, 1100):
        decodes_or_refuses(PLACES[place](b"\x91" * depth + b"\x00"))
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(10**8)
    try:
        with pytest.raises(ProtocolError, match="nested deeper"):
            wire.decode(PLACES[place](b"\x91" * 4_000_000 + b"\x00"))
    finally:
        sys.setrecursionlimit(before)


@pytest.mark.parametrize("value", [{(-1, -2): 0}, msgpack.ExtType(1, b"x")])
def test_an_untyped_field_takes_only_plain_values(value):
    with pytest.raises(ProtocolError):
        wire.decode(PLACES["untyped"](msgpack.packb([value])))


def test_the_decoder_knows_every_message_with_an_untyped_field():
    untyped = [kind for kind in typing.get_args(m.AnyMessage) if "AnyType" in repr(msgspec.inspect.type_info(kind))]
    assert [kind.__struct_config__.tag.encode() for kind in untyped] == [wire._UNTYPED]


def test_a_usual_header_is_built_only_once(monkeypatch):
    monkeypatch.delattr(msgpack, "unpackb")
    message = m.Weights(0, payload=m.Payload(PAYLOAD.entries * 2000, 64))
    assert wire.decode(wire.encode(message)) == message


def test_an_unknown_field_is_skipped():
    assert wire.decode(PLACES["unknown"](msgpack.packb({"any": [1, b"2"]}))) == m.Heartbeat()


@pytest.mark.parametrize(
    "rest",
    [
        {},
        {"release": "", "torch": "", "name": "", "process": b"", "manifest": []},
        {"manifest": {1: msgpack.ExtType(1, b"x")}},
    ],
)
def test_a_hello_of_another_protocol_is_recognised_whatever_else_it_holds(rest):
    with pytest.raises(wire.OtherProtocol, match="speaks protocol 99 "):
        wire.decode(msgpack.packb(rest | {"protocol": 99, "type": "hello"}))


@pytest.mark.parametrize("fields", [{"type": "hello", "protocol": m.VERSION}, {"type": "status", "protocol": 99}])
def test_no_other_fault_is_taken_for_another_protocol(fields):
    with pytest.raises(ProtocolError, match="malformed"):
        wire.decode(msgpack.packb(fields))


def test_the_largest_manifest_allowed_fits_and_one_more_tensor_does_not():
    def hello(count):
        specs = [
            m.TensorSpec(f"model.layers.{n}.attention.query.weight", "float32", (8, 8), False) for n in range(count)
        ]
        return wire.encode(m.Hello(m.VERSION, "", "", "", b"", specs))

    assert len(wire.decode(hello(limits.TENSORS)).manifest) == limits.TENSORS
    with pytest.raises(ProtocolError):
        wire.decode(hello(limits.TENSORS + 1))


def test_the_largest_exchange_fits_in_a_header():
    parts = [b"", *[bytes(limits.EXCHANGE_BYTES // limits.WORKERS)] * limits.WORKERS]
    assert wire.decode(wire.encode(m.Exchange(2**63 - 1, -(2**31), parts))).parts == parts


@pytest.mark.parametrize(
    ("field", "value"),
    [("lease", -1), ("number", 2**40), ("parts", b"x"), ("parts", [1]), ("parts", [b""] * (limits.WORKERS + 2))],
)
def test_a_malformed_exchange_is_refused(field, value):
    with pytest.raises(ProtocolError):
        wire.decode(with_field(m.Exchange(5, 3, [b"x"]), field, msgpack.packb(value)))


def test_an_oversized_message_is_an_error_before_it_is_sent():
    with pytest.raises(Error, match="over the limit"):
        wire.encode(m.Free([2**40] * 500_000))


def test_fixed_bytes_decode_to_the_same_tensors_on_any_machine():
    header = bytes.fromhex(
        "84a474797065a6616e73776572a56c6561736507a6746f74616c7383a6776569676874cb4000000000000000a773616d706c657302"
        "a76d65747269637381a46c6f737392cb3ff8000000000000cb4000000000000000a77061796c6f616482a7656e7472696573939300"
        "a37365749192a7666c6f617433329202029301a37365749192a862666c6f6174313691029302a37365749192a5696e74363490a473"
        "697a65ccc0"
    )
    parts = ["0000803f000000c00000003f00004040", "803f20c0", "0100000000002000"]
    data = b"".join(bytes.fromhex(part).ljust(64, b"\0") for part in parts)
    expected = [
        torch.tensor([[1.0, -2.0], [0.5, 3.0]], dtype=torch.float32),
        torch.tensor([1.0, -2.5], dtype=torch.bfloat16),
        torch.tensor(2**53 + 1),
    ]
    push = wire.decode(header)
    assert (push.lease, push.totals.weight, push.totals.metrics) == (7, 2.0, {"loss": (1.5, 2.0)})
    items = buckets.unpack(
        Channel(None, 1000, admits_all=True, peer_admits_all=True).receive(push, memoryview(data)).bucket
    )
    torch.testing.assert_close([item.parts[0] for item in items], expected, rtol=0, atol=0)
    assert bytes(buckets.pack([Item(index, SET, (value,)) for index, value in enumerate(expected)]).data) == data


def test_keys_come_from_the_token_alone_however_it_was_pasted():
    assert Keys.from_token(" Abc 123\r\n") == Keys.from_token("abc123") != Keys.from_token("abc124")


@seeded
@given(st.text())
def test_a_peers_text_cannot_carry_terminal_codes(text):
    shown = printable(f"\x1b[2J{text}\x9b\u202e\r\n", 80)
    assert shown.isprintable()
    assert len(shown) <= 80

"""A transfer delivers only the bytes that were sent, within its credit."""

import contextlib
from collections import deque

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from paramserver.protocol import messages as m
from paramserver.protocol import wire
from paramserver.protocol.errors import ProtocolError
from paramserver.protocol.tensors import buckets
from paramserver.protocol.tensors.buckets import SET, Item
from paramserver.protocol.transport.transfers import CHUNK, INLINE, WINDOW, Channel
from tests.protocol.properties import seeded


class Wire:
    """Two channels joined in memory."""

    def __init__(self):
        self.forth, self.back = deque(), deque()
        self.sender = Channel(lambda message, data: self.forth.append((message, data)), 1 << 30)
        self.receiver = Channel(lambda message, data: self.back.append((message, data)), 1 << 30)

    def pump(self):
        delivered = None
        while self.forth or self.back:
            assert sum(len(data or b"") for _, data in self.forth) <= WINDOW + CHUNK
            while self.forth:
                message, data = self.forth.popleft()
                delivered = self.receiver.receive(wire.decode(wire.encode(message)), data) or delivered
                if isinstance(message, m.Offer):
                    self.receiver.admit()
            while self.back:
                self.sender.receive(*self.back.popleft())
        return delivered


PUSH = m.Push(1, 1.0, 1, {}, 0.0, 0.0)


@pytest.mark.parametrize("size", [0, 64, INLINE, INLINE + 64, WINDOW, 3 * WINDOW + 64])
def test_a_bucket_of_any_size_arrives_within_its_credit(size):
    sent, link = torch.randint(0, 256, (size,), dtype=torch.uint8), Wire()
    link.sender.send(PUSH, buckets.pack([Item(0, SET, (sent,))]))
    assert torch.equal(buckets.unpack(link.pump())[0].parts[0], sent)
    assert link.sender.outgoing is link.receiver.incoming is None


def test_a_transfer_with_a_chunk_missing_delivers_nothing():
    channel = Channel(lambda *_: None, 1 << 20)
    channel.receive(m.Offer(0, 128), None)
    channel.admit()
    channel.receive(m.Chunk(0, 0), memoryview(bytes(64)))
    with pytest.raises(ProtocolError):
        channel.receive(m.Push(1, 1.0, 1, {}, 0.0, 0.0, m.Payload([], 128, transfer=0)), None)


@seeded
@given(
    st.lists(
        st.tuples(
            st.builds(m.Offer, st.integers(0, 1), st.sampled_from([0, 64, 128, 2**62]))
            | st.builds(m.Chunk, st.integers(0, 1), st.sampled_from([0, 64, 128]))
            | st.builds(m.Credit, st.integers(0, 1), st.sampled_from([0, 2**62]))
            | st.builds(m.Payload, st.just([]), st.sampled_from([0, 64, 128]), st.sampled_from([None, 0, 1])).map(
                lambda payload: m.Push(1, 1.0, 1, {}, 0.0, 0.0, payload)
            ),
            st.sampled_from([None, b"", b"\1" * 64, b"\1" * 200]),
        ),
        max_size=6,
    )
)
def test_any_sequence_of_transfer_messages_delivers_only_bytes_that_were_sent(sequence):
    channel = Channel(lambda *_: None, 1 << 20)
    with contextlib.suppress(ProtocolError):
        for message, frame in sequence:
            if bucket := channel.receive(message, frame if frame is None else memoryview(frame)):
                assert bytes(bucket.data) == b"\1" * message.payload.size
            if isinstance(message, m.Offer):
                channel.admit()

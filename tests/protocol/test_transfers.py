"""A transfer delivers only the bytes that were sent, within its credit."""

import contextlib
import sys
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
from paramserver.protocol.transport.shared_memory import Pool
from paramserver.protocol.transport.transfers import CHUNK, INLINE, LARGE_CHUNK, WINDOW, Channel
from tests.protocol.properties import seeded


def channel(emit=lambda *_: None, *, server=False):
    return Channel(emit, 1 << 30, admits_all=not server, peer_admits_all=server)


class Wire:
    """A worker's channel and the server's, joined in memory."""

    def __init__(self, packs=False, large=False):
        self.up, self.down = deque(), deque()
        self.worker = channel(lambda *sent: self.up.append(sent))
        self.server = channel(lambda *sent: self.down.append(sent), server=True)
        self.worker.packs = self.server.packs = packs
        self.worker.large = self.server.large = large
        self.most = 2 * WINDOW + LARGE_CHUNK if large else WINDOW + CHUNK

    def pump(self):
        """The messages that arrive whole, with their buckets."""
        arrived = []
        while self.up or self.down:
            for queue, receiver in ((self.up, self.server), (self.down, self.worker)):
                assert sum(len(data) for message, data in queue if isinstance(message, m.Chunk)) <= self.most
                while queue:
                    message, data = queue.popleft()
                    incoming = receiver.receive(
                        wire.decode(wire.encode(message)), None if data is None else memoryview(data)
                    )
                    if incoming and incoming.offer:
                        receiver.admit(incoming)
                    if incoming and incoming.complete:
                        arrived.append(incoming)
        return arrived


def bucket_of(tensor, pool=None):
    return buckets.pack([Item(0, SET, (tensor,))], pool)


def content(incoming):
    return buckets.unpack(incoming.bucket)[0].parts[0]


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("packs", [False, True])
def test_buckets_of_any_size_arrive_within_their_credit_several_at_once_and_both_ways(packs, large):
    link = Wire(packs, large)
    sent = [torch.randn(size // 4) for size in (0, 64, INLINE, INLINE + 64, WINDOW, 3 * WINDOW + 64) * 2]
    for number, tensor in enumerate(sent):
        (link.worker if number < 6 else link.server).send(m.Weights(number), bucket_of(tensor))
    arrived = {incoming.message.bucket: content(incoming) for incoming in link.pump()}
    assert all(torch.equal(arrived[number], tensor) for number, tensor in enumerate(sent))
    assert not any((link.worker.outgoing, link.worker.incoming, link.server.outgoing, link.server.incoming))
    assert (link.server.packed_in.of(1) < 0.9) == packs


@pytest.mark.parametrize("large", [False, True])
def test_a_bucket_goes_as_far_as_it_is_filled_and_may_be_aborted(large):
    link, sent = Wire(large=large), torch.randn(CHUNK)
    whole, abandoned = bucket_of(sent), bucket_of(sent)
    for bucket in (whole, abandoned):
        bucket.missing = CHUNK
        link.worker.send(m.Gradients(1), bucket)
    assert not link.pump()
    assert [incoming.bucket.filled for incoming in link.server.incoming.values()] == [3 * CHUNK] * 2
    whole.missing = 0
    link.worker.abort_unfilled()
    (arrived,) = link.pump()
    assert torch.equal(content(arrived), sent) and not link.server.incoming


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shares memory")
def test_shared_memory_is_not_written_again_while_any_tensor_of_it_lives():
    link, pool = Wire(), Pool()
    link.worker.shares_memory = link.server.shares_memory = True

    def push(value):
        link.server.send_releases()
        link.pump()
        link.worker.send(m.Gradients(1), bucket_of(torch.full((1 << 14,), value), pool))
        (incoming,) = link.pump()
        return content(incoming), incoming.bucket.segment.name

    kept, first = push(1.0)
    second = push(2.0)[1]
    assert push(3.0)[1] == second != first
    assert kept.eq(1).all()


@seeded
@given(
    st.lists(
        st.tuples(
            st.builds(m.Chunk, st.integers(0, 1), st.sampled_from([0, 64, 128]), st.booleans())
            | st.builds(m.Credit, st.integers(0, 1), st.sampled_from([0, 2**62]))
            | st.builds(m.Abort, st.integers(0, 1))
            | st.builds(
                m.Payload, st.just([]), st.sampled_from([0, 64, 128, 2**62]), st.sampled_from([None, 0, 1])
            ).map(lambda payload: m.Gradients(1, payload=payload)),
            st.sampled_from([None, b"", b"\1" * 64, b"\1" * 200]),
        ),
        max_size=6,
    )
)
def test_any_sequence_of_transfer_messages_delivers_only_bytes_that_were_sent(sequence):
    receiver = channel()
    with contextlib.suppress(ProtocolError):
        for message, frame in sequence:
            incoming = receiver.receive(message, frame if frame is None else memoryview(frame))
            if incoming and incoming.complete:
                assert bytes(incoming.bucket.data) == b"\1" * incoming.message.payload.size

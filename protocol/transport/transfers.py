"""Moves buckets across one connection, several at once and both ways. It does no I/O of its own.

A small bucket rides in its message's second frame. A large one follows its message in chunks, against credit, as far
as it is filled. Between processes on one machine the message only names a segment of shared memory.
"""

import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

import msgspec
import numpy as np

from paramserver.protocol import limits
from paramserver.protocol.errors import ProtocolError
from paramserver.protocol.messages import Abort, Carrier, Chunk, Credit, Message, Orders, Payload, Release, SegmentName
from paramserver.protocol.tensors import packing
from paramserver.protocol.transport.memory import Bucket, allocate
from paramserver.protocol.transport.shared_memory import Segment

CHUNK = 128 << 10
"""Small enough that one arrives every few tenths of a second on a 5 Mbit link, which shows that the sender lives."""

LARGE_CHUNK = 4 * CHUNK
"""For a fast link, where handling so many small ones would take much of a core."""

WINDOW = 12 * CHUNK
"""Bytes in flight on one connection, and twice that in large chunks. It fills 1 Gbit at 12 ms of round trip."""

CREDIT_EVERY = 4 * CHUNK

INLINE = 256 << 10
"""Buckets up to this size need no credit."""

_SMALLEST_PACKED = 16 << 10
_SEGMENTS_KEPT_OPEN = 8

Emit = Callable[[Message, bytes | memoryview | None], None]


@dataclass(eq=False)
class Outgoing:
    id: int
    bucket: Bucket
    admitted: bool
    sent: int = 0
    received: int = 0


@dataclass(eq=False)
class Incoming:
    """A message, and as much of its bucket as has arrived."""

    message: Message
    bucket: Bucket | None = None
    offer: Payload | None = None
    """Set until it is admitted."""

    @property
    def complete(self) -> bool:
        return not self.offer and not (self.bucket and self.bucket.missing)


class Shrinkage:
    """The fraction of their size that recent chunks had on the link."""

    def __init__(self) -> None:
        self._packed = self._raw = 1.0

    def record(self, packed: int, raw: int) -> None:
        self._packed, self._raw = 0.98 * self._packed + packed, 0.98 * self._raw + raw

    def of(self, size: float) -> float:
        return size * self._packed / self._raw


class Channel:
    def __init__(self, emit: Emit, largest_bucket: int, *, admits_all: bool, peer_admits_all: bool) -> None:
        """The server rations its memory, so it admits each large bucket with `admit`. A worker admits all."""
        self.shares_memory = False
        self.packs = self.large = False
        self.outgoing: dict[int, Outgoing] = {}
        self.incoming: dict[int, Incoming] = {}
        self.delivered = 0
        """Bytes that the peer has confirmed, counted as they crossed the link."""
        self.packed_out, self.packed_in = Shrinkage(), Shrinkage()
        self._emit, self._largest_bucket = emit, largest_bucket
        self._admits_all, self._peer_admits_all = admits_all, peer_admits_all
        self._ids = count()
        self._unconfirmed: dict[tuple[int, int], int] = {}
        self._segments: dict[SegmentName, Segment] = {}
        self._lent: dict[int, Bucket] = {}
        """Shared memory that the peer may still be reading."""
        self._released: deque[int] = deque()

    def send(self, message: Message, bucket: Bucket | None = None, *, confirmed: bool = False) -> None:
        """A `confirmed` bucket stays in `outgoing` until it has arrived, even if it is small."""
        if bucket is None:
            self._emit(message, None)
            return
        assert isinstance(message, Carrier)
        size, frame = len(bucket.data), None
        payload = Payload(bucket.entries, size, elements=bucket.elements, released=self._take_released())
        if bucket.segment and self.shares_memory:
            payload.transfer, payload.segment = next(self._ids), bucket.segment.name
            self._lent[payload.transfer] = bucket
        elif size <= INLINE and not bucket.missing:
            frame, payload.packed = self._piece(bucket, 0, size)
            if confirmed:
                payload.transfer = next(self._ids)
                self.outgoing[payload.transfer] = Outgoing(payload.transfer, bucket, admitted=True, sent=size)
                self._unconfirmed[payload.transfer, 0] = len(frame)
        else:
            payload.transfer = next(self._ids)
            self.outgoing[payload.transfer] = Outgoing(payload.transfer, bucket, self._peer_admits_all)
            # A share can begin before the weights that were sent ahead of it are all there.
            if isinstance(message, Orders):
                self.outgoing = {payload.transfer: self.outgoing[payload.transfer]} | self.outgoing
        self._emit(msgspec.structs.replace(message, payload=payload), frame)
        self.pump()

    def pump(self) -> None:
        """Send what credit allows, in order. Call it when more of a bucket has been filled."""
        room = WINDOW * (1 + self.large) - sum(each.sent - each.received for each in self.outgoing.values())
        for each in self.outgoing.values():
            bucket = each.bucket
            while each.admitted and each.sent < (end := min(len(bucket.data), each.sent + CHUNK)) <= bucket.filled:
                if room <= 0:
                    return
                large = self.large and (further := min(len(bucket.data), each.sent + LARGE_CHUNK)) <= bucket.filled
                end = further if large else end
                piece, packed = self._piece(bucket, each.sent, end)
                self._emit(Chunk(each.id, each.sent, packed, large), piece)
                self._unconfirmed[each.id, each.sent] = len(piece)
                self.packed_out.record(len(piece), end - each.sent)
                room, each.sent = room - (end - each.sent), end

    def _piece(self, bucket: Bucket, start: int, end: int) -> tuple[bytes | memoryview, bool]:
        raw = bucket.data[start:end]
        if not self.packs or len(raw) < _SMALLEST_PACKED:
            return raw, False
        known = {} if bucket.packed is None else bucket.packed
        if (start, end) not in known:
            known[start, end] = packing.pack(raw, bucket.elements)
        packed = known[start, end]
        return (raw, False) if packed is None else (packed, True)

    def abort_unfilled(self) -> None:
        """Give up the buckets that nothing will fill any more."""
        for each in [each for each in self.outgoing.values() if each.bucket.missing]:
            del self.outgoing[each.id]
            self._emit(Abort(each.id), None)
        self._unconfirmed = {key: size for key, size in self._unconfirmed.items() if key[0] in self.outgoing}
        self.pump()

    def send_releases(self) -> None:
        if self._released:
            self._emit(Release(self._take_released()), None)

    def _take_released(self) -> tuple[int, ...]:
        return tuple(self._released.popleft() for _ in range(min(len(self._released), limits.TRANSFERS)))

    def close(self) -> None:
        """Let go of all memory now, without waiting for the garbage collector."""
        for table in (self.outgoing, self.incoming, self._segments, self._lent):
            table.clear()

    def admit(self, incoming: Incoming) -> None:
        """Set memory aside for an offered bucket, and let it begin."""
        offer, incoming.offer = incoming.offer, None
        assert offer and offer.transfer is not None
        incoming.bucket = Bucket(offer.entries, allocate(offer.size), elements=offer.elements, missing=offer.size)
        if not self._admits_all:
            self._emit(Credit(offer.transfer, 0), None)

    def receive(self, message: Message, frame: memoryview | None) -> Incoming | None:
        """Take any message. A large bucket's is returned again with each chunk, until it is complete or aborted."""
        match message:
            case Chunk():
                return self._take_chunk(message, frame)
            case Credit():
                self._spend(message)
            case Abort(transfer):
                return self.incoming.pop(transfer, None)
            case Release(transfers):
                self._release(transfers)
            case Carrier(payload=Payload() as payload):
                self._release(payload.released)
                if payload.size > self._largest_bucket:
                    raise ProtocolError(
                        f"{payload.size:,} bytes of tensors, over this model's limit of {self._largest_bucket:,}"
                    )
                if payload.segment:
                    return Incoming(message, self.open_shared(payload))
                if frame is None:
                    return self._take_offer(message, payload)
                if payload.transfer is not None:
                    self._emit(Credit(payload.transfer, payload.size), None)
                return Incoming(message, _read(payload, frame))
            case _:
                return Incoming(message)
        return None

    def _release(self, transfers: tuple[int, ...]) -> None:
        for transfer in transfers:
            self._lent.pop(transfer, None)

    def open_shared(self, payload: Payload) -> Bucket:
        if not self.shares_memory or not (name := payload.segment):
            raise ProtocolError("shared memory from another machine")
        segment = self._segments.pop(name) if name in self._segments else Segment.attach(name)
        self._segments[name] = segment
        if len(self._segments) > _SEGMENTS_KEPT_OPEN:
            del self._segments[next(iter(self._segments))]
        if payload.size > len(segment.data):
            raise _undelivered(payload)
        # Every view and tensor of this memory keeps the array alive, so the sender waits for the last of them.
        array = np.frombuffer(segment.data, np.uint8, payload.size)
        if payload.transfer is not None:
            weakref.finalize(array, self._released.append, payload.transfer).atexit = False
        return Bucket(payload.entries, array.data, segment)

    def _take_offer(self, message: Message, payload: Payload) -> Incoming:
        if payload.transfer is None or not payload.size:
            raise _undelivered(payload)
        if payload.transfer in self.incoming or len(self.incoming) >= limits.TRANSFERS:
            raise ProtocolError("a repeated transfer, or too many at once")
        incoming = self.incoming[payload.transfer] = Incoming(message, offer=payload)
        if self._admits_all:
            self.admit(incoming)
        return incoming

    def _take_chunk(self, chunk: Chunk, frame: memoryview | None) -> Incoming:
        incoming = self.incoming.get(chunk.transfer)
        if not incoming or not (bucket := incoming.bucket) or chunk.offset != bucket.filled:
            raise ProtocolError("a chunk out of turn")
        slot = bucket.data[chunk.offset : chunk.offset + (LARGE_CHUNK if chunk.large else CHUNK)]
        if not frame or not (chunk.packed or len(frame) == len(slot)):
            raise ProtocolError("a chunk that does not fit its transfer")
        if chunk.packed:
            packing.unpack(frame, bucket.elements, slot)
        else:
            slot[:] = frame
        if bucket.packed is not None and chunk.packed:
            bucket.packed[chunk.offset, chunk.offset + len(slot)] = frame
        self.packed_in.record(len(frame), len(slot))
        bucket.missing -= len(slot)
        if not bucket.missing:
            del self.incoming[chunk.transfer]
        if not bucket.missing or bucket.filled // CREDIT_EVERY > chunk.offset // CREDIT_EVERY:
            self._emit(Credit(chunk.transfer, bucket.filled), None)
        return incoming

    def _spend(self, credit: Credit) -> None:
        if not (outgoing := self.outgoing.get(credit.transfer)):
            return
        size = len(outgoing.bucket.data)
        if not outgoing.received <= credit.received <= outgoing.sent:
            raise ProtocolError("credit for bytes that were not sent")
        for offset in range(outgoing.received, credit.received, CHUNK):
            self.delivered += self._unconfirmed.pop((outgoing.id, offset), 0)
        outgoing.admitted, outgoing.received = True, credit.received
        if outgoing.received == size:
            del self.outgoing[outgoing.id]
        self.pump()


def _read(payload: Payload, frame: memoryview) -> Bucket:
    if payload.size > INLINE or not (payload.packed or len(frame) == payload.size):
        raise _undelivered(payload)
    # ZeroMQ's own buffers may sit at any address.
    data = allocate(payload.size)
    if payload.packed:
        packing.unpack(frame, payload.elements, data)
    else:
        data[:] = frame
    return Bucket(payload.entries, data, elements=payload.elements)


def _undelivered(payload: Payload) -> ProtocolError:
    return ProtocolError(f"a message that declares {payload.size:,} bytes of tensors and does not deliver them")

"""Moves a message's tensors across one connection, whichever way suits their size. It does no I/O of its own.

Small buckets ride in the message's second frame. Large ones are offered, sent in chunks against credit, and
committed by the message itself, so a transfer that is cut off delivers nothing. Between processes on one machine
the message only names a segment of shared memory.
"""

import contextlib
import mmap
import sys
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

import msgspec
import numpy as np

from paramserver.protocol.errors import ProtocolError
from paramserver.protocol.messages import Chunk, Compute, Credit, Entry, Message, Offer, Payload, Push, SegmentName
from paramserver.protocol.transport.shared_memory import Segment

ALIGNMENT = 64
CHUNK = 128 << 10
"""Small enough that one arrives every few tenths of a second on a 5 Mbit link, which shows that the sender lives."""

WINDOW = 1 << 20
"""Bytes in flight on one connection. It fills 1 Gbit at 8 ms of round trip."""

INLINE = 256 << 10
"""Buckets up to this size save the round trip of asking for credit."""

_SEGMENTS_KEPT_OPEN = 2


def aligned_bytes(size: int) -> memoryview:
    """Large buffers are mapped on their own, because the heap would keep their memory after they are freed."""
    if size > WINDOW:
        return memoryview(_mapped(size))
    raw = np.empty(size + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + size].data


def _mapped(size: int) -> mmap.mmap:
    if sys.platform != "linux":
        return mmap.mmap(-1, size)
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    # Touching a model's worth of small pages takes longer than copying it. A kernel may lack huge ones.
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


@dataclass(eq=False)
class Bucket:
    """Tensors laid end to end. Nobody writes to it once it is packed."""

    entries: list[Entry]
    data: memoryview
    segment: Segment | None = None

    def shared_payload(self) -> Payload:
        assert self.segment
        return Payload(self.entries, len(self.data), segment=self.segment.name)


class Spare:
    """Keeps the buffer of the last bucket that was let go, for the next of its size. Fresh pages are slow to touch."""

    def __init__(self) -> None:
        self._buffers: deque[memoryview] = deque(maxlen=1)

    def bucket(self, entries: list[Entry], size: int) -> Bucket:
        data = self._buffers.pop() if self._buffers else None
        bucket = Bucket(entries, data if data is not None and len(data) == size else aligned_bytes(size))
        weakref.finalize(bucket, self._buffers.append, bucket.data)
        return bucket


@dataclass
class Outgoing:
    id: int
    message: Compute | Push
    bucket: Bucket
    sent: int = 0
    received: int = 0
    committed: bool = False


@dataclass
class Incoming:
    id: int
    size: int
    data: memoryview | None = None
    """None until it is admitted."""
    received: int = 0


class Channel:
    """Both directions of one connection, with at most one transfer under way in each."""

    def __init__(self, emit: Callable[[Message, memoryview | None], None], largest_bucket: int) -> None:
        self.shares_memory = False
        self.outgoing: Outgoing | None = None
        self.incoming: Incoming | None = None
        self._emit = emit
        self._largest_bucket = largest_bucket
        self._ids = count()
        self._segments: dict[SegmentName, Segment] = {}

    def send(self, message: Message, bucket: Bucket | None = None) -> None:
        if bucket is None:
            self._emit(message, None)
            return
        assert isinstance(message, Compute | Push)
        size = len(bucket.data)
        if bucket.segment and self.shares_memory:
            self._emit(msgspec.structs.replace(message, payload=bucket.shared_payload()), None)
        elif size <= INLINE:
            self._emit(msgspec.structs.replace(message, payload=Payload(bucket.entries, size)), bucket.data)
        else:
            self.outgoing = Outgoing(next(self._ids), message, bucket)
            self._emit(Offer(self.outgoing.id, size), None)

    def close(self) -> None:
        """Let go of all memory now, without waiting for the garbage collector."""
        self.outgoing = self.incoming = None
        self._segments.clear()

    def admit(self) -> None:
        """Set memory aside for the offered transfer, and let it begin."""
        assert self.incoming
        self.incoming.data = aligned_bytes(self.incoming.size)
        self._emit(Credit(self.incoming.id, 0), None)

    def receive(self, message: Message, frame: memoryview | None) -> Bucket | None:
        """Take note of any message, and return the bucket that it delivers."""
        match message:
            case Offer(transfer, size):
                if self.incoming:
                    raise ProtocolError("a second transfer before the first was committed")
                self.incoming = Incoming(transfer, self._checked(size))
            case Chunk():
                self._take_chunk(message, frame)
            case Credit():
                self._spend(message)
            case Compute(payload=Payload() as payload) | Push(payload=Payload() as payload):
                return self.open(payload, frame)
        return None

    def open(self, payload: Payload, frame: memoryview | None) -> Bucket:
        size = self._checked(payload.size)
        if payload.segment:
            segment = self._attach(payload.segment)
            data: memoryview | None = segment.data[:size]
        elif payload.transfer is not None:
            incoming, self.incoming = self.incoming, None
            whole = incoming and incoming.id == payload.transfer and incoming.received == incoming.size
            segment, data = None, incoming.data if incoming and whole else None
        elif frame is not None:
            # ZeroMQ's own buffers may sit at any address.
            segment, data = None, aligned_bytes(len(frame))
            data[:] = frame
        else:
            segment, data = None, None
        if data is None or len(data) != size:
            raise ProtocolError(f"a message that declares {size:,} bytes of tensors and does not deliver them")
        return Bucket(payload.entries, data, segment)

    def _checked(self, size: int) -> int:
        if size > self._largest_bucket:
            raise ProtocolError(f"{size:,} bytes of tensors, over this model's limit of {self._largest_bucket:,}")
        return size

    def _attach(self, name: SegmentName) -> Segment:
        if not self.shares_memory:
            raise ProtocolError("shared memory from another machine")
        self._segments[name] = self._segments.pop(name) if name in self._segments else Segment.attach(name)
        if len(self._segments) > _SEGMENTS_KEPT_OPEN:
            del self._segments[next(iter(self._segments))]
        return self._segments[name]

    def _take_chunk(self, chunk: Chunk, frame: memoryview | None) -> None:
        incoming = self.incoming
        if not incoming or incoming.data is None or (chunk.transfer, chunk.offset) != (incoming.id, incoming.received):
            raise ProtocolError("a chunk out of turn")
        if not frame or chunk.offset + len(frame) > incoming.size:
            raise ProtocolError("a chunk that does not fit its transfer")
        incoming.received += len(frame)
        incoming.data[chunk.offset : incoming.received] = frame
        self._emit(Credit(incoming.id, incoming.received), None)

    def _spend(self, credit: Credit) -> None:
        outgoing = self.outgoing
        if not outgoing or credit.transfer != outgoing.id:
            return
        if not outgoing.received <= credit.received <= outgoing.sent:
            raise ProtocolError("credit for bytes that were not sent")
        outgoing.received = credit.received
        data = outgoing.bucket.data
        while outgoing.sent < min(len(data), outgoing.received + WINDOW):
            piece = data[outgoing.sent : outgoing.sent + CHUNK]
            self._emit(Chunk(outgoing.id, outgoing.sent), piece)
            outgoing.sent += len(piece)
        if outgoing.sent == len(data) and not outgoing.committed:
            outgoing.committed = True
            payload = Payload(outgoing.bucket.entries, len(data), transfer=outgoing.id)
            self._emit(msgspec.structs.replace(outgoing.message, payload=payload), None)
        if outgoing.received == len(data):
            self.outgoing = None

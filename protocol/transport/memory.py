"""The memory that tensors travel in."""

import contextlib
import mmap
import sys
import weakref
from collections import deque
from dataclasses import dataclass

import numpy as np
import xxhash

from paramserver.protocol.messages import Elements, ManifestEntry, Payload
from paramserver.protocol.transport.shared_memory import Segment

ALIGNMENT = 64

_MAPPED = 256 << 10
_REUSED = 96
"""Mappings kept for the next bucket of their size, since fresh pages are slower to touch than to copy."""

_free: deque[mmap.mmap] = deque(maxlen=_REUSED)


@dataclass(eq=False)
class Bucket:
    """Tensors laid end to end. Bytes that are filled never change while anyone may send them."""

    entries: list[ManifestEntry]
    data: memoryview
    segment: Segment | None = None
    elements: Elements = "b1"
    missing: int = 0
    """Bytes at the end that are yet to arrive, or to be summed."""
    packed: dict[tuple[int, int], bytes | memoryview | None] | None = None
    """By start and end, for a bucket that goes to several workers or is passed on, so that it is packed once."""

    @property
    def filled(self) -> int:
        return len(self.data) - self.missing

    def digest(self) -> bytes:
        """Of the layout too. It shows accidents, and is no defence against forgery."""
        return xxhash.xxh3_128_digest(self.data, xxhash.xxh3_64_intdigest(repr(self.entries).encode()))

    def shared_payload(self) -> Payload:
        assert self.segment
        return Payload(self.entries, len(self.data), segment=self.segment.name)


def allocate(size: int) -> memoryview:
    """Aligned bytes. Large ones are mapped on their own, because the heap would keep them after they are freed."""
    if size <= _MAPPED:
        raw = np.empty(size + ALIGNMENT, np.uint8)
        start = -raw.ctypes.data % ALIGNMENT
        return raw[start : start + size].data
    mapping = _reuse(size) or _map(size)
    # Every view and tensor of this memory keeps the array alive, so nothing can still read it once that has gone.
    array = np.frombuffer(mapping, np.uint8)
    weakref.finalize(array, _free.append, mapping).atexit = False
    return array.data


def _reuse(size: int) -> mmap.mmap | None:
    kept = list(_free)
    for mapping in reversed(kept):
        # Another thread may take it first.
        with contextlib.suppress(ValueError):
            if len(mapping) == size:
                _free.remove(mapping)
                return mapping
    # Sizes that keep changing must not add up, so new memory displaces as much of the old.
    with contextlib.suppress(IndexError):
        while size > 0:
            size -= len(_free.popleft())
    return None


def _map(size: int) -> mmap.mmap:
    if sys.platform != "linux":
        return mmap.mmap(-1, size)
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    # Touching a model's worth of small pages takes longer than copying it. A kernel may lack huge ones.
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory

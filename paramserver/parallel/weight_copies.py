"""Copies of a target's weights, for replays after the script has gone on. Calls share one while nothing changes."""

import functools
import sys
from collections.abc import Mapping
from typing import NamedTuple

import psutil
from torch import Tensor

from paramserver.protocol.tensors import numerics
from paramserver.shares import compute
from paramserver.shares.held import Held
from paramserver.shares.watch import Saved

FROZEN = 64 << 20
"""Bytes. Where there are more than these that need no gradient, such a tensor is copied only once it has changed."""

PART_OF_MEMORY = 1 / 10


class Copy(NamedTuple):
    saved: Saved
    digest: bytes

    @property
    def tensor(self) -> Tensor:
        return self.saved.tensor

    def if_changed(self) -> Saved | None:
        return self.saved if numerics.digest(self.tensor) != self.digest else None


@functools.cache
def _room() -> float:
    return float(PART_OF_MEMORY * psutil.virtual_memory().total)


class WeightCopies:
    def __init__(self) -> None:
        self._latest: dict[int, Copy] = {}
        self._first: dict[int, tuple[int, bytes | None]] = {}
        """The version and digest with which each frozen tensor was first seen."""

    @staticmethod
    def affordable(held: Held) -> bool:
        return held.trained_bytes <= _room()

    def take(self, held: Held, digests: Mapping[int, bytes]) -> tuple[list[Copy], int]:
        """With the bytes that it adds to a copy which is still in use. `digests` has those that are known, by id."""
        buffers = set(map(id, held.machine.buffers().values()))
        tensors = [each for each in held.tensors if id(each) not in buffers]
        few = sum(each.nbytes for each in tensors) - held.trained_bytes <= FROZEN
        earlier, self._latest, first, self._first, size = self._latest, {}, self._first, {}, 0
        for tensor in tensors if self.affordable(held) else ():
            key, digest = id(tensor), digests.get(id(tensor))
            version, was = self._first[key] = first.get(key, (compute.version(tensor), digest))
            if tensor.requires_grad or few or version != compute.version(tensor) or (was and digest and was != digest):
                digest, copy = digest or numerics.digest(tensor), earlier.pop(key, None)
                if not (
                    copy and copy.digest == digest and copy.tensor is tensor and tensor.is_set_to(copy.saved.memory)
                ):
                    size += tensor.nbytes * bool(copy and sys.getrefcount(copy) > 2)
                    # The old one goes first, so that its memory can be used again.
                    del copy
                    copy = Copy(Saved.of(tensor, "cpu"), digest)
                self._latest[key] = copy
        return list(self._latest.values()), size

"""Copies of a target's weights, for replays after the script has gone on. Calls share one while nothing changes."""

import functools
import sys
import weakref
from collections.abc import Mapping
from typing import NamedTuple

import psutil
from torch import Tensor

from paramserver.parallel import parameter_watch
from paramserver.protocol.tensors import devices, internals
from paramserver.shares import compute
from paramserver.shares.held import Held
from paramserver.shares.watch import Saved

FROZEN = 64 << 20
"""Bytes. Where there are more than these that need no gradient, such a tensor is copied only if it may change."""

PART_OF_MEMORY = 1 / 10


class Copy(NamedTuple):
    saved: Saved
    fingerprint: bytes

    @property
    def tensor(self) -> Tensor:
        return self.saved.tensor

    def if_changed(self) -> Saved | None:
        return self.saved if devices.fingerprint(self.tensor) != self.fingerprint else None


@functools.cache
def _room() -> float:
    return float(PART_OF_MEMORY * psutil.virtual_memory().total)


class Copies(list[Copy]):
    """For one call. A large frozen tensor is added when the script is about to change it."""

    lacking: dict[int, tuple[int, bytes | None]]
    """The version and fingerprint of each, by its id."""
    touched: set[int]


_incomplete: weakref.WeakValueDictionary[int, Copies] = weakref.WeakValueDictionary()


def _before_a_change(tensor: Tensor) -> None:
    if not _incomplete:
        parameter_watch.values.stop(_before_a_change)
    wanting = [(each, state) for each in list(_incomplete.values()) if (state := each.lacking.pop(id(tensor), None))]
    if wanting and sum(copy.tensor.nbytes for copy in wanting[0][0]) + tensor.nbytes <= 2 * _room():
        with internals.no_function_modes():
            copy = Copy(Saved.of(tensor, "cpu"), devices.fingerprint(tensor))
        for copies, (version, fingerprint) in wanting:
            copies.touched.add(id(tensor))
            copies += [copy] * (version == compute.version(tensor) and fingerprint in (None, copy.fingerprint))


class WeightCopies:
    def __init__(self) -> None:
        self._latest: dict[int, Copy] = {}
        self._first: dict[int, tuple[int, bytes | None]] = {}
        """The version and fingerprint with which each frozen tensor was first seen."""
        self._touched: set[int] = set()

    @staticmethod
    def affordable(held: Held) -> bool:
        return held.trained_bytes <= _room()

    def take(self, held: Held, fingerprints: Mapping[int, bytes]) -> tuple[Copies, int]:
        """With the bytes that it adds to a copy which is still in use. The known `fingerprints` come by id."""
        buffers = set(map(id, held.machine.buffers().values()))
        tensors = [each for each in held.tensors if id(each) not in buffers]
        few = sum(each.nbytes for each in tensors) - held.trained_bytes <= FROZEN
        earlier, self._latest, first, self._first, size = self._latest, {}, self._first, {}, 0
        copies = Copies()
        copies.lacking, copies.touched = {}, self._touched
        for tensor in tensors if self.affordable(held) else ():
            key, fingerprint = id(tensor), fingerprints.get(id(tensor))
            version, was = self._first[key] = first.get(key, (compute.version(tensor), fingerprint))
            moves = (
                key in self._touched
                or version != compute.version(tensor)
                or (was and fingerprint and was != fingerprint)
            )
            if not (tensor.requires_grad or few or moves):
                copies.lacking[key] = version, fingerprint
            else:
                fingerprint, copy = fingerprint or devices.fingerprint(tensor), earlier.pop(key, None)
                if not (
                    copy
                    and copy.fingerprint == fingerprint
                    and copy.tensor is tensor
                    and tensor.is_set_to(copy.saved.memory)
                ):
                    size += tensor.nbytes * bool(copy and sys.getrefcount(copy) > 2)
                    # The old one goes first, so that its memory can be used again.
                    del copy
                    copy = Copy(Saved.of(tensor, "cpu"), fingerprint)
                self._latest[key] = copy
        copies += self._latest.values()
        if copies.lacking:
            _incomplete[id(copies)] = copies
            parameter_watch.values.start(_before_a_change)
        return copies, size

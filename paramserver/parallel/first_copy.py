"""A target's first copy, cut from the live tensors while the script goes on, and the digests that may spare it."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import xxhash
from torch import Tensor

from paramserver.parallel.replicas import Replicas
from paramserver.protocol.tensors import buckets, devices, numerics
from paramserver.protocol.tensors.buckets import SLICE, Item
from paramserver.server.peer import Peer
from paramserver.server.publisher import WeightBucket

STEP = 4 << 20
"""Bytes in a bucket. Few are under way at once, so that neither machine holds a second model for a first copy."""


class Digests(NamedTuple):
    """Of one and the same reading of a tensor."""

    fingerprint: bytes
    sha256: bytes

    @classmethod
    def of(cls, view: Tensor) -> "Digests":
        quick, strong = xxhash.xxh3_128(), hashlib.sha256()
        for _, values, _ in _slices(view):
            quick.update(devices.condensed(values))
            strong.update(numerics.bytes_of(values))
        return cls(quick.digest(), strong.digest())


def _slices(view: Tensor) -> Iterator[tuple[int, Tensor, bool]]:
    """Copies, each with its start and whether it is the last."""
    whole = buckets.sliceable(view)
    rows = max(1, STEP // 4 // max(1, whole[:1].nbytes))
    for start in range(0, max(1, len(whole)), rows):
        yield (
            start,
            whole[start : start + rows].clone(memory_format=torch.contiguous_format),
            start + rows >= len(whole),
        )


@dataclass
class _Tensor:
    """The one that is under way."""

    key: int
    receivers: list[Peer]
    slices: Iterator[tuple[int, Tensor, bool]]
    fingerprint: xxhash.xxh3_128 = field(default_factory=xxhash.xxh3_128)


class FirstCopy:
    """For workers that get the same buckets, so that those can be passed on from one to the next."""

    def __init__(self, replicas: Replicas, views: Mapping[int, Tensor]) -> None:
        self.wanted: dict[Peer, dict[int, None]] = {}
        """The keys that each is yet to be sent."""
        self._replicas, self._views = replicas, views
        self._tensor: _Tensor | None = None

    def next_bucket(self) -> tuple[list[Peer], WeightBucket | None]:
        """With its receivers. A tensor counts as held only if it has not changed on its way."""
        items, room, receivers = list[Item](), STEP, list[Peer]()
        while room > 0 and (tensor := self._under_way()) and (not items or tensor.receivers == receivers):
            (start, values, is_last), receivers = next(tensor.slices), tensor.receivers
            tensor.fingerprint.update(devices.condensed(values))
            items.append(Item(tensor.key, SLICE, (torch.tensor(start, device="cpu"), values)))
            room -= values.nbytes
            if is_last:
                self._tensor = None
                for peer in receivers:
                    del self.wanted[peer][tensor.key]
                    self._replicas.holds_if_current(peer, tensor.key, tensor.fingerprint.digest())
        if not items:
            return [], None
        return receivers, self._replicas.publisher.bucket_of(items, shares_memory=not receivers[0].remote)

    def _under_way(self) -> _Tensor | None:
        while keys := min(filter(None, self.wanted.values()), key=len, default=None):
            key = self._tensor.key if self._tensor else next(iter(keys))
            for peer, wanted in self.wanted.items():
                # Another target's share may have brought it, or the script may have dropped it.
                if not self._replicas.never_had(peer, key):
                    wanted.pop(key, None)
            if not (receivers := [peer for peer, wanted in self.wanted.items() if key in wanted]):
                self._tensor = None
                continue
            # To begin it again for a newcomer costs less than to send all of it twice.
            if not self._tensor or not set(receivers) <= set(self._tensor.receivers):
                self._tensor = _Tensor(key, receivers, _slices(self._views[key]))
            self._tensor.receivers = receivers
            return self._tensor
        return None

"""Finds the tensors whose values changed. Their `_version` cannot tell: fused optimizers and `.data` bypass it."""

import ctypes
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from torch import Tensor

from paramserver.protocol.tensors import buckets

_ALWAYS_CHANGES = 8
"""After this many changes in a row, a few bytes that differ are proof enough, and the rest go unread."""

_GLIMPSE = 64


@dataclass
class _Seen:
    glimpse: bytes
    digest: bytes | None
    changes_in_a_row: int = 0


class Changes:
    def __init__(self) -> None:
        self._seen: dict[int, _Seen] = {}

    def since_last(self, tensors: Mapping[int, Tensor]) -> list[int]:
        """It may name a tensor that has not changed, and never misses one that has."""
        changed = []
        for key, tensor in tensors.items():
            glimpse, seen = _glimpse(tensor), self._seen.get(key)
            if seen is None:
                self._seen[key] = _Seen(glimpse, buckets.digest(tensor))
                changed.append(key)
                continue
            differs = glimpse != seen.glimpse
            digest = None if differs and seen.changes_in_a_row >= _ALWAYS_CHANGES else buckets.digest(tensor)
            if differs or digest != seen.digest:
                changed.append(key)
            seen.glimpse, seen.digest, seen.changes_in_a_row = glimpse, digest, differs * (seen.changes_in_a_row + 1)
        return changed

    def forget(self, keys: Iterable[int]) -> None:
        for key in keys:
            self._seen.pop(key, None)


def _glimpse(tensor: Tensor) -> bytes:
    if tensor.is_cpu and tensor.is_contiguous() and tensor.nbytes:
        size = min(_GLIMPSE, tensor.nbytes)
        return ctypes.string_at(tensor.data_ptr() + (tensor.nbytes - size) // 2, size)
    return buckets.digest(tensor.detach()[(slice(0, 2),) * tensor.dim()])

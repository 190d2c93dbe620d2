"""Finds the tensors whose values changed. Their `_version` cannot tell: fused optimizers and `.data` bypass it."""

import ctypes
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from torch import Tensor

from paramserver.protocol.tensors import devices

_ALWAYS_CHANGES = 8
"""After this many changes in a row, a few bytes that differ are proof enough, and the rest go unread."""

_AT_REST = 3
"""After this many looks without a change, a tensor may be read in full after the call has started, not before."""

_EXCERPT = 64
_DATA = 1 << 20


@dataclass
class _Seen:
    excerpt: bytes
    fingerprint: bytes | None
    changes_in_a_row: int = 0
    rests: float = 0
    pauses: bool = False
    """It has stood still after a run of changes, as for an evaluation. Only a fingerprint shows that."""


class Changes:
    def __init__(self) -> None:
        self._seen: dict[int, _Seen] = {}

    def since_last(self, tensors: Mapping[int, Tensor], presumed: dict[int, Tensor] | None = None) -> list[int]:
        """It may name a tensor that has not changed. It misses none that has, but those it puts in `presumed`."""
        changed = []
        for key, tensor in tensors.items():
            excerpt, seen = _excerpt(tensor), self._seen.get(key)
            if seen is None:
                self._seen[key] = _Seen(excerpt, devices.fingerprint(tensor))
                changed.append(key)
                continue
            differs = excerpt != seen.excerpt
            # By then the server's own share may be writing to a buffer, and a trained bias may move by a few bits.
            frozen = type(tensor) is not Tensor and not tensor.requires_grad
            stands = not differs and seen.rests >= _AT_REST and (frozen or tensor.nbytes > _DATA)
            if presumed is not None and stands:
                presumed[key] = tensor
                continue
            fingerprint = (
                None
                if differs and seen.changes_in_a_row >= _ALWAYS_CHANGES and not seen.pauses
                else devices.fingerprint(tensor)
            )
            seen.pauses |= not differs and seen.fingerprint is None
            if differs or fingerprint != seen.fingerprint:
                changed.append(key)
                seen.rests = min(seen.rests, 0)
            else:
                seen.rests += 1
            seen.excerpt, seen.fingerprint, seen.changes_in_a_row = (
                excerpt,
                fingerprint,
                differs * (seen.changes_in_a_row + 1),
            )
        return changed

    def confirm(self, presumed: Mapping[int, Tensor]) -> bool:
        """Whether they are indeed as they were. One that is not will be named next time, and never presumed again."""
        wrong = [
            self._seen[key]
            for key, tensor in presumed.items()
            if devices.fingerprint(tensor) != self._seen[key].fingerprint
        ]
        for seen in wrong:
            seen.fingerprint, seen.rests = None, float("-inf")
        return not wrong

    def fingerprint(self, key: int) -> bytes | None:
        """Of the tensor at the latest look, if it was read in full."""
        return seen.fingerprint if (seen := self._seen.get(key)) else None

    def forget(self, keys: Iterable[int]) -> None:
        for key in keys:
            self._seen.pop(key, None)


def _excerpt(tensor: Tensor) -> bytes:
    if tensor.is_cpu and tensor.is_contiguous() and (nbytes := tensor.nbytes):
        size = _EXCERPT if nbytes > _EXCERPT else nbytes
        return ctypes.string_at(tensor.data_ptr() + (nbytes - size) // 2, size)
    return devices.fingerprint(tensor.detach()[(slice(0, 2),) * tensor.dim()])

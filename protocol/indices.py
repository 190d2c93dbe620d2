"""What a lease is to compute. It travels as the bucket of its message, so that no batch is too large for a header."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from paramserver.protocol.errors import ProtocolError
from paramserver.protocol.messages import Hyperparameters
from paramserver.protocol.transport.memory import Bucket

Indices = range | NDArray[Any] | list[Any]


class ShareIndices(list[Any]):
    """The indices of a part of a batch, which know the rest of it."""

    def __init__(self, batch: list[Any], start: int, stop: int) -> None:
        super().__init__(batch[start:stop])
        self.batch, self.start = batch, start

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ShareIndices) and (self.batch, self.start, len(self)) == (
            other.batch,
            other.start,
            len(other),
        )

    def __ne__(self, other: object) -> bool:
        return not self == other


class Turns(NamedTuple):
    indices: list[list[Any]]
    """For each step that the worker takes, the dataset's."""
    upcoming: list[list[Any]]
    """Those of the shares that it will probably get next."""
    rates: list[Hyperparameters]
    """For each step, what differs from the step before."""


class _Range(Struct, tag="range"):
    start: int
    stop: int


class _Integers(Struct, tag="integers"):
    dtype: Literal["<i4", "<i8"]
    data: bytes


class _Part(Struct, tag="part"):
    batch: list[Any]
    start: int
    stop: int


_Compact = _Range | _Integers | _Part | list[Any]

_decoder = msgspec.msgpack.Decoder(tuple[list[_Compact], list[_Compact], list[Hyperparameters]])


def pack(indices: Sequence[Indices], upcoming: Sequence[Indices], rates: list[Hyperparameters]) -> Bucket:
    data = msgspec.msgpack.encode([list(map(_compact, indices)), list(map(_compact, upcoming)), rates])
    return Bucket([], memoryview(data))


def unpack(bucket: Bucket | None) -> Turns:
    try:
        indices, upcoming, rates = _decoder.decode(bucket.data if bucket else b"")
        return Turns(list(map(_listed, indices)), list(map(_listed, upcoming)), rates)
    except (msgspec.DecodeError, ValueError) as error:
        raise ProtocolError(f"a lease with malformed indices ({error})") from None


def _compact(indices: Indices) -> _Compact:
    if isinstance(indices, range):
        return _Range(indices.start, indices.stop)
    if isinstance(indices, ShareIndices):
        return _Part(indices.batch, indices.start, indices.start + len(indices))
    if isinstance(indices, list):
        return indices
    dtype: Literal["<i4", "<i8"] = "<i4" if indices.itemsize <= 4 else "<i8"
    return _Integers(dtype, indices.astype(dtype, copy=False).tobytes())


def _listed(compact: _Compact) -> list[Any]:
    if isinstance(compact, _Range):
        return list(range(compact.start, compact.stop))
    if isinstance(compact, _Part):
        return ShareIndices(compact.batch, compact.start, compact.stop)
    return compact if isinstance(compact, list) else np.frombuffer(compact.data, compact.dtype).tolist()

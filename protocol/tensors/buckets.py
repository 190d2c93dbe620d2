"""Packs tensors into a bucket and reads them back: little-endian, row-major, each part at a multiple of 64 bytes."""

import math
import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from paramserver.protocol.errors import ProtocolError
from paramserver.protocol.messages import Elements, Entry, Part
from paramserver.protocol.transport.memory import ALIGNMENT, Bucket, allocate
from paramserver.protocol.transport.shared_memory import Pool

_DTYPE_NAMES = (
    "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float8_e4m3fn float8_e5m2 "
    "float16 bfloat16 float32 float64 complex32 complex64 complex128"
)
DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in _DTYPE_NAMES.split()}
NAMES = {dtype: name for name, dtype in DTYPES.items()}

SET = "set"
"""The form of a tensor's new value."""
ROWS = "rows"
"""The form of indices and the values at them: a sparse gradient, or the rows of a weight that changed."""
MASKED = "masked"
"""The form of a buffer's new value, with a mask of the elements that changed."""
BASE = "base"
"""The form of a new value that the worker also keeps aside, for differences to be added to."""
DIFFERENCE = "difference"
"""The form of a new value's bits less those of its base, as integers. It is exact, and packs well."""

INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
"""By size in bytes."""


class Item(NamedTuple):
    tensor: int
    """Its index in the manifest."""
    form: str
    parts: tuple[Tensor, ...]


def _padded(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def pack(items: Sequence[Item], pool: Pool | None = None) -> Bucket:
    """Copy the items into one buffer, which is shared memory if a pool is given and has room."""
    bucket = blank(items, pool)
    for item, slots in zip(items, unpack(bucket), strict=True):
        for part, slot in zip(item.parts, slots.parts, strict=True):
            slot.copy_(part.detach())
    return bucket


def blank(items: Sequence[Item], pool: Pool | None = None) -> Bucket:
    """Room for tensors like these, all of which must be written before it is sent."""
    entries = [
        Entry(item.tensor, item.form, tuple(Part(NAMES[part.dtype], tuple(part.shape)) for part in item.parts))
        for item in items
    ]
    parts = [part for item in items for part in item.parts]
    size = sum(_padded(part.nbytes) for part in parts)
    if pool and (segment := pool.borrow(size)):
        bucket = Bucket(entries, segment.data[:size], segment)
        weakref.finalize(bucket, pool.give_back, segment)
    elif size and any(part.is_cuda for part in parts):
        bucket = Bucket(entries, torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy().data)
    else:
        bucket = Bucket(entries, allocate(size))
    bucket.elements = _elements(items)
    offset = 0
    for part in parts:
        end, offset = offset + part.nbytes, offset + _padded(part.nbytes)
        # Whatever this memory held before must not leave the process.
        bucket.data[end:offset] = bytes(offset - end)
    return bucket


def _elements(items: Sequence[Item]) -> Elements:
    sizes: Counter[str] = Counter(b1=0)
    for item in items:
        for part in item.parts:
            width = part.itemsize // 2 if part.is_complex() else part.itemsize
            floats = width > 1 and (part.is_floating_point() or part.is_complex())
            sizes[f"{'d' if item.form == DIFFERENCE else 'f' if floats else 'b'}{width}"] += part.nbytes
    return cast(Elements, sizes.most_common(1)[0][0])


def grouped(sizes: Mapping[int, int], least: int) -> list[list[int]]:
    """The keys in their order, cut into runs of at least `least` bytes, but for the last."""
    groups: list[list[int]] = []
    filled = least
    for key, size in sizes.items():
        if filled >= least:
            groups.append([])
            filled = 0
        groups[-1].append(key)
        filled += size
    return groups


def unpack(bucket: Bucket) -> list[Item]:
    """Views of the bucket's memory."""
    items, offset = [], 0
    for entry in bucket.entries:
        parts = []
        for part in entry.parts:
            if (dtype := DTYPES.get(part.dtype)) is None:
                raise ProtocolError(f"an unknown dtype, {part.dtype!r:.30}")
            count = math.prod(part.shape)
            end = offset + _padded(count * dtype.itemsize)
            if end > len(bucket.data) or math.prod(filter(None, part.shape)) > 2**48:
                raise ProtocolError(f"a tensor of shape {part.shape} that its bytes do not fill")
            if count:
                parts.append(torch.frombuffer(bucket.data, dtype=dtype, count=count, offset=offset).view(part.shape))
            else:
                parts.append(torch.empty(part.shape, dtype=dtype, device="cpu"))
            offset = end
        items.append(Item(entry.index, entry.form, tuple(parts)))
    if offset != len(bucket.data):
        raise ProtocolError("more bytes than the declared shapes hold")
    return items


def whole(item: Item, like: Tensor) -> Tensor:
    """The value in a SET item, checked against the tensor it is for."""
    if len(item.parts) != 1 or item.parts[0].shape != like.shape or item.parts[0].dtype != like.dtype:
        raise ProtocolError("a tensor whose shape or dtype is not the model's")
    return item.parts[0]


def rows(item: Item, like: Tensor) -> tuple[Tensor, Tensor]:
    """The indices (dimensions by entries) and values in a ROWS item, checked against the tensor they are for."""
    if len(item.parts) == 2:
        indices, values = item.parts
        if (
            indices.dtype == torch.int64
            and indices.dim() == 2
            and 1 <= len(indices) <= like.dim()
            and values.dtype == like.dtype
            and values.shape == (indices.shape[1], *like.shape[len(indices) :])
            and bool(((indices >= 0) & (indices < indices.new_tensor(like.shape[: len(indices)])[:, None])).all())
        ):
            return indices, values
    raise ProtocolError("sparse rows that do not fit their tensor")


def masked(item: Item, like: Tensor) -> tuple[Tensor, Tensor]:
    """The value and the mask in a MASKED item, checked against the tensor they are for."""
    if [(part.shape, part.dtype) for part in item.parts] != [(like.shape, like.dtype), (like.shape, torch.bool)]:
        raise ProtocolError("a masked value whose shape or dtype is not the model's")
    return item.parts[0], item.parts[1].view(torch.uint8) != 0


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)

"""Packs tensors into a bucket and reads them back: little-endian, row-major, each part at a multiple of 64 bytes."""

import ctypes
import functools
import math
import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from paramserver.protocol.errors import ProtocolError
from paramserver.protocol.messages import DenseArray, Elements, ManifestEntry
from paramserver.protocol.tensors import devices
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
FILLED = "filled"
"""The same for the rows of a dense gradient that are not zero, as in a word table's."""
MASKED = "masked"
"""The form of a buffer's new value, with a mask of the elements that changed."""
BASE = "base"
"""The form of a new value that the worker also keeps aside, for differences to be added to."""
DIFFERENCE = "difference"
"""The form of a new value's bits less those of its base, as integers. It is exact, and packs well."""
SLICE = "slice"
"""The form of an offset and the values from there on, so that a large tensor can travel a little at a time."""

INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
"""By size in bytes."""

_SMALL = 256 << 10
_LAYOUTS = 256
"""Those of a step's buckets come again in the next."""

_Likes = tuple[tuple[int, str, tuple[tuple[torch.dtype, torch.Size], ...]], ...]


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
    start, offset = np.frombuffer(bucket.data, np.uint8).ctypes.data, 0
    for part in [part for item in items for part in item.parts]:
        size = part.nbytes
        # For a small tensor, making a view of its place takes far longer than the copy.
        if size < _SMALL and part.is_cpu and part.is_contiguous() and not (part.is_conj() or part.is_neg()):
            ctypes.memmove(start + offset, part.data_ptr(), size)
        else:
            _view(bucket, offset, part.dtype, tuple(part.shape), part.numel()).copy_(part.detach())
        offset += _padded(size)
    return bucket


def blank(items: Sequence[Item], pool: Pool | None = None, source: torch.device | None = None) -> Bucket:
    """Room for tensors like these, all of which must be written before it is sent. They may come from `source`."""
    likes = tuple([(item.tensor, item.form, tuple([(p.dtype, p.shape) for p in item.parts])) for item in items])
    entries, size, elements, gaps = _layout_for(likes)
    if pool and (segment := pool.borrow(size)):
        bucket = Bucket(entries, segment.data[:size], segment)
        weakref.finalize(bucket, pool.give_back, segment)
    elif size and any(devices.stages_in_pinned_memory(source or part.device) for item in items for part in item.parts):
        bucket = Bucket(entries, torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy().data)
    else:
        bucket = Bucket(entries, allocate(size))
    bucket.elements = elements
    # Whatever this memory held before must not leave the process.
    np.frombuffer(bucket.data, np.uint8)[gaps] = 0
    return bucket


@functools.lru_cache(maxsize=_LAYOUTS)
def _layout_for(likes: _Likes) -> tuple[list[ManifestEntry], int, Elements, NDArray[np.int64]]:
    """The entries, the size, and the places of the padding."""
    entries = [
        ManifestEntry(key, form, tuple(DenseArray(NAMES[dtype], tuple(shape)) for dtype, shape in parts))
        for key, form, parts in likes
    ]
    size, gaps = 0, list[int]()
    for nbytes in (dtype.itemsize * shape.numel() for _, _, parts in likes for dtype, shape in parts):
        gaps += range(size + nbytes, size := size + _padded(nbytes))
    return entries, size, _elements(likes), np.array(gaps, np.int64)


def _elements(likes: _Likes) -> Elements:
    sizes: Counter[str] = Counter(b1=0)
    for _, form, parts in likes:
        for dtype, shape in parts:
            width = dtype.itemsize // 2 if dtype.is_complex else dtype.itemsize
            floats = width > 1 and (dtype.is_floating_point or dtype.is_complex)
            sizes[f"{'d' if form == DIFFERENCE else 'f' if floats else 'b'}{width}"] += dtype.itemsize * shape.numel()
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
    items, offset, size = [], 0, len(bucket.data)
    for entry in bucket.entries:
        parts = []
        for part in entry.parts:
            dtype, count, padded = _measured(part)
            if offset + padded > size:
                raise ProtocolError(f"a tensor of shape {part.shape} that its bytes do not fill")
            parts.append(_view(bucket, offset, dtype, part.shape, count))
            offset += padded
        items.append(Item(entry.index, entry.form, tuple(parts)))
    if offset != size:
        raise ProtocolError("more bytes than the declared shapes hold")
    return items


@functools.lru_cache(maxsize=4096)
def _measured(part: DenseArray) -> tuple[torch.dtype, int, int]:
    if (dtype := DTYPES.get(part.dtype)) is None:
        raise ProtocolError(f"an unknown dtype, {part.dtype!r:.30}")
    if math.prod(filter(None, part.shape)) > 2**48:
        raise ProtocolError(f"a tensor of shape {part.shape} that its bytes do not fill")
    return dtype, (count := math.prod(part.shape)), _padded(count * dtype.itemsize)


def _view(bucket: Bucket, offset: int, dtype: torch.dtype, shape: tuple[int, ...], count: int) -> Tensor:
    if not count:
        return torch.empty(shape, dtype=dtype, device="cpu")
    flat = torch.frombuffer(bucket.data, dtype=dtype, count=count, offset=offset)
    return flat if len(shape) == 1 else flat.view(shape)


def as_one(bucket: Bucket) -> Tensor | None:
    """All of it with its padding, if it has one dtype. Call `unpack` first, which checks it."""
    dtypes = {part.dtype for entry in bucket.entries for part in entry.parts}
    return torch.frombuffer(bucket.data, dtype=DTYPES[dtypes.pop()]) if len(dtypes) == 1 and len(bucket.data) else None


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


def filled_rows(gradient: Tensor) -> tuple[Tensor, Tensor] | None:
    """The parts of a FILLED item, if few rows are not zero. A look at some rows rules most gradients out."""
    if gradient.is_sparse or gradient.ndim != 2 or gradient.nbytes < _SMALL:
        return None
    if (gradient[:: max(1, len(gradient) // 32), 0] != 0).float().mean() > 0.25:
        return None
    filled = (torch.linalg.vector_norm(gradient, math.inf, dim=1) != 0).nonzero().flatten()
    return (filled[None], gradient[filled]) if len(filled) <= len(gradient) / 2 else None


def sliceable(tensor: Tensor) -> Tensor:
    """The view whose first dimension a SLICE counts along."""
    return tensor.view(-1) if tensor.is_contiguous() else tensor


def masked(item: Item, like: Tensor) -> tuple[Tensor, Tensor]:
    """The value and the mask in a MASKED item, checked against the tensor they are for."""
    if [(part.shape, part.dtype) for part in item.parts] != [(like.shape, like.dtype), (like.shape, torch.bool)]:
        raise ProtocolError("a masked value whose shape or dtype is not the model's")
    return item.parts[0], item.parts[1].view(torch.uint8) != 0


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    if devices.stages_in_pinned_memory(device) and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)

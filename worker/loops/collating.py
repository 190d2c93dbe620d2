"""A `collate_fn` sees the whole batch, since it may pad to the longest sample or mix samples. A share is cut from that.

That loads the whole batch on every worker, so it stops once the function has shown that it needs no other samples.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from paramserver.protocol.indices import ShareIndices
from paramserver.shares import randomness, trees

_PROOF = 8
"""Batches. After so many, only those are compared whose number is a power of two."""


def needs_whole_batches(data: Any) -> bool:
    return isinstance(data, DataLoader) and data.batch_sampler is not None and data.collate_fn is not default_collate


class Uncut(NamedTuple):
    """A share that was collated by itself, though the whole batch gives its samples other values."""

    batch: Any


class Collator:
    def __init__(self, fetch: Callable[[list[Any]], Any], collate: Callable[[Any], Any]) -> None:
        self._fetch, self._collate = fetch, collate
        self._parts, self._crosses = 0, False
        self._kept: tuple[ShareIndices, Any, Any] | None = None
        """The whole batch's samples and what they were collated to, for the next piece of `max_share`."""

    def __call__(self, part: ShareIndices) -> Any:
        self._parts += 1
        if self._parts > _PROOF and self._parts.bit_count() > 1 and not self._crosses:
            return self._collate(self._fetch(list(part)))
        try:
            samples, whole = self._whole(part)
        except Exception:
            # Only the share that has the bad sample may fail, so that the server can tell which is to blame.
            own = self._collate(self._fetch(list(part)))
            return Uncut(own) if self._crosses else own
        # A dataset's `__getitems__` may have done the stacking.
        if not isinstance(samples, list) or len(samples) != len(part.batch):
            return self._collate(self._fetch(list(part)))

        def collated(start: int, size: int) -> Any:
            return self._collate(_copies(samples[start : start + size]))

        own = collated(part.start, len(part))
        cutting = _Cutting(part, collated)
        rows = cutting.rows(whole, own, ())
        self._crosses |= cutting.differs
        if not cutting.differs:
            return own
        return Uncut(own) if cutting.unclear else rows

    def _whole(self, part: ShareIndices) -> tuple[Any, Any]:
        kept, self._kept = self._kept, None
        if kept and kept[0].batch == part.batch and kept[0].start + len(kept[0]) == part.start:
            _, samples, whole = kept
        else:
            samples = self._fetch(part.batch)
            before = randomness.states(randomness.GLOBALS)
            whole = self._collate(_copies(samples))
            # One that mixes samples at random may not have done so yet.
            self._crosses |= randomness.states(randomness.GLOBALS) != before
        self._kept = part, samples, whole
        return samples, whole


class _Cutting:
    """Finds the share in each part of the whole batch, by what has another size when the share is collated alone."""

    def __init__(self, part: ShareIndices, collated: Callable[[int, int], Any]) -> None:
        self._sizes, self._start, self._collated = (len(part.batch), len(part)), part.start, collated
        self.differs = False
        """From the share that was collated alone."""
        self.unclear = False
        """Something, such as a count, could be meant for the whole batch or for the share."""

    def rows(self, whole: Any, own: Any, keys: tuple[Any, ...]) -> Any:
        start, size = self._start, self._sizes[1]
        if isinstance(whole, Tensor | np.ndarray) and type(own) is type(whole) and own.ndim == whole.ndim:
            if (dim := self._dim(whole, own, keys)) is not None:
                rows = whole[(*[slice(None)] * dim, slice(start, start + size))]
                whole = rows.clone(memory_format=torch.contiguous_format) if isinstance(rows, Tensor) else rows.copy()
                self.differs |= not _same(whole, own)
                return whole
        elif isinstance(whole, list | tuple) and type(own) is type(whole) and (len(whole), len(own)) == self._sizes:
            self.differs |= not _same(whole := whole[start : start + size], own)
            return whole
        elif (parts := trees.children(whole, fields=True)) and (others := trees.children(own, fields=True)):
            if parts.keys() != others.keys():
                self.unclear = True
                return own
            return trees.rebuilt(whole, [self.rows(each, others[key], (*keys, key)) for key, each in parts.items()])
        self.unclear |= not _same(whole, own)
        return own

    def _dim(self, whole: Any, own: Any, keys: tuple[Any, ...]) -> int | None:
        dims = [dim for dim, sizes in enumerate(zip(whole.shape, own.shape, strict=True)) if sizes == self._sizes]
        # A sequence may happen to be as long as the batch is large.
        for size in range(2, min(5, self._sizes[0])):
            if len(dims) > 1:
                other = self._collated(0, size)
                for key in keys:
                    other = (trees.children(other, fields=True) or {})[key]
                dims = [dim for dim in dims if other.shape[dim : dim + 1] == (size,)]
        return dims[0] if len(dims) == 1 else None


def _copies(samples: list[Any]) -> Any:
    """A `collate_fn` may change what it is given. `deepcopy` would copy all of the dataset that a row is a view of."""

    def copy(leaf: Any) -> Any:
        return leaf.clone() if isinstance(leaf, Tensor) else leaf.copy() if isinstance(leaf, np.ndarray) else leaf

    return trees.mapped(samples, copy)


def _same(one: Any, other: Any) -> bool:
    """An object that it cannot look into, such as an image, is taken to be a sample that was passed through."""
    if one is other:
        return True
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return one.shape == other.shape and bool(one.to_dense().isclose(other.to_dense(), 0, 0, equal_nan=True).all())
    if isinstance(one, np.ndarray | np.generic | str | bytes | int | float):
        return np.array_equal(one, other)
    if (parts := trees.children(one, fields=True)) is None:
        return type(one) is type(other)
    others = trees.children(other, fields=True) or {}
    return parts.keys() == others.keys() and all(_same(each, others[key]) for key, each in parts.items())

"""What a tensor has to do with the batch. One with no tag is the same in every share, as a weight is."""

import weakref
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Rows(IntEnum):
    REGULAR = 0
    """Every sample has as many."""
    RAGGED = 1
    """They are in the samples' order, and their number depends on the data, as in `x[mask]`."""
    SHUFFLED = 2
    """Each belongs to one of the share's samples, in an order that the whole batch's would not continue."""


class Positions(NamedTuple):
    """Values that number the rows of the share, as `arange(len(x))` does. They are right only as an index."""

    outer: int = 1
    inner: int = 1
    column: int | None = None
    """In a result of `nonzero`, the one column that holds them."""
    rows: Rows = Rows.REGULAR
    order: tuple[Any, ...] = ()
    """These two are of the rows that they number."""


class Layout(NamedTuple):
    """Where the samples are. A dimension that was flattened with others has `outer` * samples * `inner` entries."""

    dim: int
    outer: int = 1
    inner: int = 1
    rows: Rows = Rows.REGULAR
    positions: Positions | None = None
    order: tuple[Any, ...] = ()
    """Tells apart shuffled rows that would pair up otherwise in the whole batch than they do in a share."""

    @property
    def pointer(self) -> Positions:
        """Of values that number these rows."""
        return Positions(self.outer, self.inner, None, self.rows, self.order)

    def at(self, dim: int) -> "Layout":
        return self if dim == self.dim else self._replace(dim=dim)

    @property
    def in_order(self) -> bool:
        return self.outer == 1 and self.rows is not Rows.SHUFFLED

    def samples(self, tensor: Tensor) -> int:
        return tensor.shape[self.dim] // (self.outer * self.inner)

    def cut(self, tensor: Tensor, start: int, size: int) -> Tensor:
        if self.outer == 1:
            return tensor.narrow(self.dim, start * self.inner, size * self.inner)
        rows = self._apart(tensor).narrow(self.dim + 1, start * self.inner, size * self.inner)
        return rows.flatten(self.dim, self.dim + 1)

    def joined(self, parts: Sequence[Tensor]) -> Tensor:
        if self.outer == 1:
            return torch.cat(list(parts), self.dim)
        return torch.cat([self._apart(part) for part in parts], self.dim + 1).flatten(self.dim, self.dim + 1)

    def split(self, tensor: Tensor, sizes: Sequence[int]) -> list[Tensor]:
        """Undoes `joined`, for parts of these sizes along `dim`."""
        parts = self._apart(tensor).split([size // self.outer for size in sizes], self.dim + 1)
        return [part.flatten(self.dim, self.dim + 1) for part in parts]

    def _apart(self, tensor: Tensor) -> Tensor:
        return torch.unflatten(tensor, self.dim, (self.outer, tensor.shape[self.dim] // self.outer))


class Own(NamedTuple):
    """One sample's, as in a Python loop over the batch. With several, it is a sum of such terms."""

    samples: frozenset[int] = frozenset()
    """Their places in the share. Empty where that cannot be told."""


Tag = Layout | Own | None
UNTAGGED: Any = object()


class Tags:
    """By tensor. It keeps none of them alive, and leaves nothing on them."""

    def __init__(self) -> None:
        self.table: dict[int, tuple[weakref.ref[Tensor], Any]] = {}

    def get(self, tensor: Tensor) -> Any:
        entry = self.table.get(id(tensor))
        return entry[1] if entry is not None and entry[0]() is tensor else UNTAGGED

    def set(self, tensor: Tensor, tag: Any) -> None:
        self.table[id(tensor)] = weakref.ref(tensor), tag

"""The one way from a worker's bytes to an update: staged once all of it is checked, then committed or discarded."""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from paramserver.protocol.codecs import coding
from paramserver.protocol.errors import ProtocolError
from paramserver.protocol.tensors import buckets, numerics
from paramserver.protocol.tensors.average import Average, Product, Sum
from paramserver.protocol.tensors.buckets import FILLED, MASKED, ROWS, SET, Item
from paramserver.protocol.transport.memory import Bucket
from paramserver.server.buffers import BufferChange, BufferMerge, read_change


class NotFinitePush(ProtocolError):
    pass


class Expected(NamedTuple):
    """A tensor that a push may hold."""

    name: str
    like: Tensor
    buffer: bool = False
    wanted: bool = True


@dataclass
class _Staged:
    gradients: dict[int, Tensor | Product] = field(default_factory=dict)
    weighted: dict[int, Tensor | Product] = field(default_factory=dict)
    """Gradients that the worker has multiplied by its weight, to be summed along a chain."""
    buffers: dict[int, BufferChange] = field(default_factory=dict)


class Aggregator:
    def __init__(self, *, mean: bool, ordered: bool) -> None:
        """It takes a weighted `mean`, or a sum. If `ordered`, the result does not depend on who answered first."""
        self.expected: Mapping[int, Expected] = {}
        self.buffers = BufferMerge()
        self.weight = 0.0
        """Of what has been committed."""
        self._total = Average() if mean else Sum()
        self._ordered = ordered
        self._staged: dict[Hashable, _Staged] = {}
        self._deferred: list[tuple[int, _Staged, float]] = []

    def stage(
        self, push: Hashable, bucket: Bucket | None, *, weighted: bool = False, counted: Collection[int] = ()
    ) -> list[int]:
        """Add a bucket to a push, and return its dense gradients' keys in their order.

        Raises ProtocolError, saying what is wrong, unless all of it can be applied. The push is then discarded.
        """
        staged = self._staged.pop(push, None) or _Staged()
        into, dense = staged.weighted if weighted else staged.gradients, []
        items, whole = (buckets.unpack(bucket), buckets.as_one(bucket)) if bucket else ([], None)
        finite = whole is not None and numerics.finite(whole)
        for item in items:
            if (key := item.tensor) not in self.expected or key in into or key in staged.buffers or key in counted:
                raise ProtocolError("an unknown or repeated tensor")
            name, like, buffer, wanted = self.expected[item.tensor]
            value: Tensor | Product
            if buffer and item.form in (SET, MASKED):
                staged.buffers[item.tensor] = read_change(item, like)
                value = staged.buffers[item.tensor].value
            elif wanted and not buffer:
                value = into[item.tensor] = _gradient(item, like)
                dense += [] if item.form in (ROWS, FILLED) else [item.tensor]
            else:
                raise ProtocolError(f"a gradient for {name}, which is not trained")
            # The codec bounds finite factors so that their product is finite too.
            if finite and item.form == SET:
                continue
            parts = item.parts if item.form == FILLED else value[:2] if isinstance(value, Product) else [value]
            if not all(map(numerics.finite, parts)):
                raise NotFinitePush(f"NaN or Inf in {'the buffer' if buffer else 'the gradient of'} {name}")
        self._staged[push] = staged
        return dense

    def discard(self, push: Hashable) -> None:
        self._staged.pop(push, None)

    def commit(self, push: Hashable, *, weight: float = 0.0, place: int = 0, absent: Collection[int] = ()) -> set[int]:
        """Returns the keys of its gradients. `absent` are those for which its weighted zeros stand for no gradient."""
        staged = self._staged.pop(push, None) or _Staged()
        for key in absent:
            staged.weighted.pop(key, None)
        self.weight += weight
        if self._ordered:
            self._deferred.append((place, staged, weight))
        else:
            self._add(staged, weight)
        return staged.gradients.keys() | staged.weighted.keys()

    def _add(self, staged: _Staged, weight: float) -> None:
        if isinstance(self._total, Sum):
            self._total.add(staged.weighted)
            self._total.add(staged.gradients)
            return
        self._total.add_weighted(staged.weighted)
        if weight:
            self._total.add(staged.gradients, weight)
            self.buffers.add(staged.buffers, weight)

    def take(self) -> dict[int, Tensor]:
        """All that was committed, valid until the next commit, and perhaps in a wider dtype."""
        deferred, self._deferred, self.weight = self._deferred, [], 0.0
        # From the last place to the first, as a chain sums.
        for _, staged, weight in sorted(deferred, key=lambda each: -each[0]):
            self._add(staged, weight)
        return self._total.take()


def _gradient(item: Item, like: Tensor) -> Tensor | Product:
    if item.form == ROWS:
        indices, values = buckets.rows(item, like)
        return torch.sparse_coo_tensor(indices, values, like.shape, check_invariants=False).to(like.device)
    if item.form == FILLED:
        indices, values = (buckets.to_device(part, like.device) for part in buckets.rows(item, like))
        return values.new_zeros(like.shape).index_put_(tuple(indices), values)
    if item.form == SET:
        value = buckets.whole(item, like)
        return value if like.is_cpu else buckets.to_device(value, like.device)
    parts = tuple(buckets.to_device(part, like.device) for part in item.parts)
    encoded = coding.Encoded(item.form, parts)
    if factors := coding.factors(encoded, like.shape, like.dtype):
        return Product(*factors, like.shape)
    return coding.decode(encoded, like.shape, like.dtype)

"""Checks each push whole, and only then adds it to the next update."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from paramserver.protocol.codecs import coding
from paramserver.protocol.errors import ProtocolError
from paramserver.protocol.messages import Push
from paramserver.protocol.tensors import buckets
from paramserver.protocol.tensors.average import LOSS, Average, Product, Totals
from paramserver.protocol.tensors.buckets import MASKED, ROWS, SET, Item
from paramserver.protocol.tensors.model import ModelTensors
from paramserver.protocol.transport.transfers import Bucket


class BufferChange(NamedTuple):
    value: Tensor
    """Widened, and zero where it did not change."""
    changed: Tensor
    """A mask, which is one element if all changed."""


@dataclass
class Contribution:
    push: Push
    means: dict[int, Tensor | Product]
    buffers: dict[int, BufferChange]
    borrowed: bool
    """Its memory is the worker's, and is written again with the worker's next push."""


def read(push: Push, bucket: Bucket | None, model: ModelTensors, trained: set[int]) -> Contribution:
    """Raises ProtocolError, saying what is wrong, unless all of it can be applied."""
    means: dict[int, Tensor | Product] = {}
    buffers: dict[int, BufferChange] = {}
    items = buckets.unpack(bucket) if bucket else []
    for item in items:
        if item.tensor >= len(model) or item.tensor in means or item.tensor in buffers:
            raise ProtocolError("an unknown or repeated tensor")
        spec, like = model.manifest[item.tensor], model[item.tensor]
        if spec.buffer and item.form in (SET, MASKED):
            buffers[item.tensor] = _buffer_change(item, like)
            value: Tensor | Product = buffers[item.tensor].value
        elif item.tensor in trained:
            value = means[item.tensor] = _value(item, like)
        else:
            raise ProtocolError(f"a gradient for {spec.name}, which is not trained")
        # The codec bounds finite factors so that their product is finite too.
        if not all(map(buckets.finite, value[:2] if isinstance(value, Product) else [value])):
            raise ProtocolError(f"NaN or Inf in {'the buffer' if spec.buffer else 'the gradient of'} {spec.name}")
    if not all(map(math.isfinite, push.metrics.get(LOSS, ()))):
        raise ProtocolError("NaN or Inf in the loss or its gradient")
    return Contribution(push, means, buffers, bool(bucket and bucket.segment))


def _buffer_change(item: Item, like: Tensor) -> BufferChange:
    if item.form == SET:
        value = buckets.widened(buckets.whole(item, like).to(like.device, copy=True))
        return BufferChange(value, value.new_ones((), dtype=torch.bool))
    value, changed = (part.to(like.device) for part in buckets.masked(item, like))
    return BufferChange(buckets.widened(value).where(changed, 0), changed)


def _value(item: Item, like: Tensor) -> Tensor | Product:
    if item.form == ROWS:
        indices, values = buckets.rows(item, like)
        return torch.sparse_coo_tensor(indices, values, like.shape, check_invariants=False).to(like.device)
    if item.form == SET:
        return buckets.to_device(buckets.whole(item, like), like.device)
    parts = tuple(buckets.to_device(part, like.device) for part in item.parts)
    encoded = coding.Encoded(item.form, parts)
    if factors := coding.factors(encoded, like.shape, like.dtype):
        return Product(*factors, like.shape)
    return coding.decode(encoded, like.shape, like.dtype)


class Pending:
    """The pushes accepted since the last update."""

    def __init__(self) -> None:
        self.average = Average()
        self.totals = Totals()
        self.samples = 0
        self._buffers: dict[int, tuple[Tensor, Tensor]] = {}
        """The merged values, and for each element the weight of the pushes that changed it."""

    def add(self, contribution: Contribution, worker: object) -> None:
        push = contribution.push
        self.samples += push.samples
        if not push.weight:
            return
        self.average.add(contribution.means, push.weight, owner=worker if contribution.borrowed else None)
        self.totals.merge(push.metrics)
        for index, (value, changed) in contribution.buffers.items():
            weights = own = changed.to(value.real.dtype if _averages(value) else torch.float32) * push.weight
            if index in self._buffers:
                merged, earlier = self._buffers[index]
                weights = earlier + own
                if _averages(value):
                    value = merged.lerp_(value, (own / weights).nan_to_num_().to(value.dtype))
                else:
                    value = value.where(value.abs() > merged.abs(), merged)
            self._buffers[index] = value, weights

    def apply_buffers(self, model: ModelTensors) -> list[int]:
        """Each element takes the weighted mean of the workers that changed it, or for integers the largest change."""
        buffers, self._buffers = self._buffers, {}
        for index, (value, weights) in buffers.items():
            buffer = model[index].detach()
            if buckets.counts(buffer):
                buffer.add_(value)
            else:
                buffer.copy_(value.where(weights > 0, buckets.widened(buffer)))
        return list(buffers)


def _averages(value: Tensor) -> bool:
    return value.is_floating_point() or value.is_complex()

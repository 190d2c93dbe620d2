"""Merges the changes that several workers made to a model's buffers."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from paramserver.protocol.tensors import buckets, numerics
from paramserver.protocol.tensors.buckets import SET, Item
from paramserver.protocol.tensors.model import ModelTensors


class BufferChange(NamedTuple):
    value: Tensor
    """Widened, and zero where it did not change."""
    changed: Tensor
    """A mask, which is one element if all changed."""


def read_change(item: Item, like: Tensor) -> BufferChange:
    if item.form == SET:
        value = numerics.widened(buckets.whole(item, like).to(like.device, copy=True))
        return BufferChange(value, value.new_ones((), dtype=torch.bool))
    value, changed = (part.to(like.device) for part in buckets.masked(item, like))
    return BufferChange(numerics.widened(value).where(changed, 0), changed)


class BufferMerge:
    def __init__(self) -> None:
        self._buffers: dict[int, tuple[Tensor, Tensor]] = {}
        """The merged values, and for each element the weight of the pushes that changed it."""

    def add(self, changes: Mapping[int, BufferChange], weight: float) -> None:
        for index, (value, changed) in changes.items():
            weights = own = changed.to(value.real.dtype if _averages(value) else torch.float32) * weight
            if index in self._buffers:
                merged, earlier = self._buffers[index]
                weights = earlier + own
                if _averages(value):
                    value = merged.lerp_(value, (own / weights).nan_to_num_().to(value.dtype))
                else:
                    value = value.where(value.abs() > merged.abs(), merged)
            self._buffers[index] = value, weights

    def apply(self, model: ModelTensors) -> list[int]:
        """Each element takes the weighted mean of the workers that changed it, or for integers the largest change."""
        buffers, self._buffers = self._buffers, {}
        for index, (value, weights) in buffers.items():
            buffer = model[index].detach()
            if numerics.counts(buffer):
                buffer.add_(value)
            else:
                buffer.copy_(value.where(weights > 0, numerics.widened(buffer)))
        return list(buffers)


def _averages(value: Tensor) -> bool:
    return value.is_floating_point() or value.is_complex()

"""Checks each push whole, and only then adds it to the next update."""

import math
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from paramserver.protocol import codecs, tensors
from paramserver.protocol.average import LOSS, Average, Totals
from paramserver.protocol.errors import ProtocolError
from paramserver.protocol.messages import Push
from paramserver.protocol.model import ModelTensors
from paramserver.protocol.tensors import ROWS, SET, Item
from paramserver.protocol.transfer import Parcel


@dataclass
class Contribution:
    push: Push
    means: dict[int, Tensor]
    buffers: dict[int, Tensor]
    borrowed: bool
    """Its memory is the worker's, and is written again with the worker's next push."""


def read(push: Push, parcel: Parcel | None, model: ModelTensors, trained: set[int]) -> Contribution:
    """Raises ProtocolError, saying what is wrong, unless all of it can be applied."""
    means: dict[int, Tensor] = {}
    buffers: dict[int, Tensor] = {}
    items = tensors.unpack(parcel) if parcel else []
    for item in items:
        if item.tensor >= len(model) or item.tensor in means or item.tensor in buffers:
            raise ProtocolError("an unknown or repeated tensor")
        spec, like = model.manifest[item.tensor], model[item.tensor]
        if item.tensor not in trained and not (spec.buffer and item.form == SET):
            raise ProtocolError(f"a gradient for {spec.name}, which is not trained")
        value = _value(item, like)
        if not tensors.finite(value):
            raise ProtocolError(f"NaN or Inf in {'the buffer' if spec.buffer else 'the gradient of'} {spec.name}")
        (buffers if spec.buffer else means)[item.tensor] = value
    if not all(map(math.isfinite, push.metrics.get(LOSS, ()))):
        raise ProtocolError("NaN or Inf in the loss or its gradient")
    in_place = any(item.form in (SET, ROWS, codecs.WHOLE) for item in items)
    return Contribution(push, means, buffers, bool(parcel and parcel.segment and in_place))


def _value(item: Item, like: Tensor) -> Tensor:
    if item.form == ROWS:
        indices, values = tensors.rows(item, like)
        return torch.sparse_coo_tensor(indices, values, like.shape, check_invariants=False).to(like.device)
    if item.form == SET:
        return tensors.to_device(tensors.whole(item, like), like.device)
    parts = tuple(tensors.to_device(part, like.device) for part in item.parts)
    return codecs.decode(codecs.Encoded(item.form, parts), like.shape, like.dtype)


class Pending:
    """The pushes accepted since the last update."""

    def __init__(self) -> None:
        self.average = Average()
        self.totals = Totals()
        self.samples = 0
        self._float_buffers: defaultdict[int, Average] = defaultdict(Average)
        self._other_buffers: dict[int, Tensor] = {}

    def add(self, contribution: Contribution) -> None:
        push = contribution.push
        self.samples += push.samples
        if not push.weight:
            return
        self.average.add(contribution.means, push.weight, borrowed=contribution.borrowed)
        self.totals.merge(push.metrics)
        for index, value in contribution.buffers.items():
            if value.is_floating_point() or value.is_complex():
                self._float_buffers[index].add({index: value.clone()}, push.weight)
            else:
                earlier = self._other_buffers.get(index)
                self._other_buffers[index] = value.clone() if earlier is None else _further(earlier, value)

    def apply_buffers(self, model: ModelTensors) -> list[int]:
        """Floats take the weighted mean of the workers that changed them, and counters the largest change."""
        for index, average in self._float_buffers.items():
            model[index].detach().copy_(average.take()[index])
        for index, value in self._other_buffers.items():
            model[index].add_(value) if tensors.counts(value) else model[index].copy_(value)
        changed = [*self._float_buffers, *self._other_buffers]
        self._float_buffers.clear()
        self._other_buffers.clear()
        return changed


def _further(one: Tensor, other: Tensor) -> Tensor:
    return torch.where(other.abs() > one.abs(), other, one) if tensors.counts(one) else torch.maximum(one, other)

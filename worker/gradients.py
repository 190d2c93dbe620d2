"""Pushes a lease's gradients bucket by bucket, as they come."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from paramserver.protocol import messages
from paramserver.protocol.tensors import buckets, numerics
from paramserver.protocol.tensors.buckets import FILLED, SET, Item
from paramserver.protocol.transport.memory import Bucket
from paramserver.worker.link import ServerLink
from paramserver.worker.pushing import Pusher

_SUMMABLE_WEIGHTS = (1e-6, 1e12)
"""A gradient times a weight outside these could leave float32's range, so it goes direct."""


class GradientPush:
    def __init__(
        self, link: ServerLink, lease: int, order: messages.Push, like: Callable[[int], Tensor], pusher: Pusher
    ) -> None:
        self.weight = 1.0
        """Of the gradients, if they are means. A chain sums them multiplied by it."""
        self.buckets = 0
        """Sent straight to the server."""
        self.absent: list[int] = []
        self._link, self._lease, self._order, self._like, self._pusher = link, lease, order, like, pusher
        self._layout = order.summing.layout if order.summing else order.layout
        self._places = {key: place for place, keys in enumerate(self._layout) for key in keys}
        self._open: dict[int, tuple[Bucket, dict[int, Tensor]]] = {}
        """By place, a bucket and its slots that are still empty."""
        self._sent: set[int] = set()
        self._rest: dict[int, Tensor] = {}
        self._filled: list[Item] = []

    def emit(self, key: int, gradient: Tensor) -> None:
        gradient, place = gradient.detach(), self._places.get(key)
        summable = _SUMMABLE_WEIGHTS[0] <= self.weight <= _SUMMABLE_WEIGHTS[1]
        if place is None or gradient.is_sparse or not summable or self._order.codec:
            self._rest[key] = gradient.to(self._like(key).dtype)
            if place is not None and self._order.codec and all(each in self._rest for each in self._layout[place]):
                self._send_items({each: self._rest.pop(each) for each in self._layout[place]})
            return
        empty = self._bucket(place, gradient.device)[1]
        slot = empty.pop(key).copy_(gradient)
        if self._order.summing and self.weight != 1:
            slot.mul_(self.weight)
        if not empty:
            self._send(place)

    def emit_filled_rows(self, key: int, gradient: Tensor) -> None:
        """Or all of it, where that would save little."""
        if self._link.pool or self._order.codec or not (rows := buckets.filled_rows(gradient)):
            self.emit(key, gradient)
        else:
            self._filled.append(Item(key, FILLED, (rows[0], rows[1].to(self._like(key).dtype))))

    def _bucket(self, place: int, source: torch.device | None = None) -> tuple[Bucket, dict[int, Tensor]]:
        if place not in self._open:
            items = [Item(key, SET, (self._like(key),)) for key in self._layout[place]]
            bucket = buckets.blank(items, self._link.pool, source)
            self._open[place] = bucket, {item.tensor: item.parts[0] for item in buckets.unpack(bucket)}
        return self._open[place]

    def _send(self, place: int) -> None:
        bucket, _ = self._open.pop(place)
        self._sent.add(place)
        if self._order.summing:
            self._link.add_to_sum(self._order.summing, self._lease, place, bucket)
        else:
            self._link.send(messages.Gradients(self._lease), bucket)
            self.buckets += 1

    def finish(self, buffers: Sequence[Item] = ()) -> None:
        for place in [place for place in range(len(self._layout)) if place not in self._sent]:
            if place not in self._open and not self._order.summing:
                continue
            bucket, empty = self._bucket(place)
            if empty and not self._order.summing:
                self._rest |= {
                    item.tensor: item.parts[0] for item in buckets.unpack(bucket) if item.tensor not in empty
                }
                continue
            self.absent += empty
            for slot in empty.values():
                slot.zero_()
            self._send(place)
        self._send_items(self._rest, [*self._filled, *buffers])

    def _send_items(self, gradients: dict[int, Tensor], others: Sequence[Item] = ()) -> None:
        # NaN or Inf must reach the server as it is, and must not stay behind in a codec's residual.
        codec = self._order.codec if self._order.codec and all(map(numerics.finite, gradients.values())) else None
        with torch.no_grad():
            items = [*self._pusher.items(gradients, self.weight, codec), *others] if self.weight else []
        if items:
            self._link.send(messages.Gradients(self._lease), buckets.pack(items, self._link.pool))
            self.buckets += 1

"""The worker's copy of the model: weights in, gradients and changed buffers out."""

from collections.abc import Iterable

import torch
from torch import Tensor

from paramserver.protocol.errors import ProtocolError, UsageError
from paramserver.protocol.tensors import buckets, numerics
from paramserver.protocol.tensors.buckets import MASKED, SET, Item
from paramserver.protocol.tensors.model import ModelTensors
from paramserver.protocol.transport.memory import Bucket
from paramserver.worker.weights import WeightLoader


class Replica:
    def __init__(self, model: ModelTensors) -> None:
        self.model = model
        self._loader = WeightLoader()
        self.trained: set[int] = set()
        """The parameters whose gradients are wanted."""
        self.frozen: list[int] = []
        self._held_back: set[int] = set()
        """Those that an optimizer has, and that are frozen."""
        self._buffers: dict[int, Tensor] = {}
        """As the server last sent them."""

    def follow(self, groups: list[list[int]], frozen: list[int]) -> None:
        """Train what the server trains."""
        frozen_set = set(frozen)
        self.frozen = [index for index in self.model.parameters if index in frozen_set]
        optimized = {index for group in groups for index in group}
        self.trained, self._held_back = optimized - frozen_set, optimized & frozen_set
        for index in self.model.parameters:
            self.model[index].requires_grad_(index not in frozen_set)

    def load(self, weights: Iterable[Bucket]) -> list[int]:
        """Returns the tensors that it wrote."""
        self._rewind_buffers()
        items = [item for bucket in weights for item in buckets.unpack(bucket)]
        for item in items:
            if item.tensor >= len(self.model):
                raise ProtocolError("a tensor that the model does not have")
            target = self.model[item.tensor].detach()
            self._loader.load(item, target)
            if self.model.manifest[item.tensor].buffer:
                self._buffers[item.tensor] = target.clone()
        return [item.tensor for item in items]

    def drop_gradients(self) -> None:
        for index in self.model.parameters:
            self.model[index].grad = None

    def take_gradients(self) -> dict[int, Tensor]:
        """Move the gradients out of the model. The caller may overwrite them."""
        gradients, seen = {}, set()
        for index in self.model.parameters:
            parameter = self.model[index]
            if (gradient := parameter.grad) is None:
                continue
            parameter.grad = None
            if index in self._held_back:
                raise UsageError(
                    f"{self.model.manifest[index].name} was unfrozen inside the loop, and is still frozen on the "
                    "server. Call requires_grad_() between loops, where the server runs it too."
                )
            if index in self.trained:
                gradient = gradient.detach()
                # A gradient that the script assigned itself may be an expanded view, or another parameter's too.
                if not gradient.is_sparse and (gradient.data_ptr() in seen or 0 in gradient.stride()):
                    gradient = gradient.clone(memory_format=torch.contiguous_format)
                seen.add(0 if gradient.is_sparse else gradient.data_ptr())
                gradients[index] = gradient
        return gradients

    def changed_buffers(self) -> list[Item]:
        """Only what changed counts, so that a push cannot undo another's rows of a table, or turn a counter back."""
        items = []
        for index, before, after in self._changed_buffers():
            if numerics.counts(after):
                items.append(Item(index, SET, (after - before,)))
                continue
            new, old = numerics.widened(after), numerics.widened(before)
            changed = (new != old) & ~(new.isnan() & old.isnan())
            items.append(Item(index, SET, (after,)) if changed.all() else Item(index, MASKED, (after, changed)))
        return items

    def _changed_buffers(self) -> list[tuple[int, Tensor, Tensor]]:
        changed = []
        for index, before in self._buffers.items():
            after = self.model[index].detach()
            if after.shape != before.shape or after.dtype != before.dtype:
                raise UsageError(
                    f"The buffer {self.model.manifest[index].name} changed its shape or dtype while training. Run one "
                    "forward pass before join(), or if it is only a cache, register it with persistent=False."
                )
            if not numerics.identical(before, after):
                changed.append((index, before, after))
        return changed

    def _rewind_buffers(self) -> None:
        """The server sends only what changed there, and it may not have used our last push."""
        for _, before, after in self._changed_buffers():
            after.copy_(before)

    def digests(self, indices: Iterable[int]) -> dict[int, bytes]:
        return {index: numerics.digest(self.model[index]) for index in indices}

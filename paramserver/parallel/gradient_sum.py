"""Gradients by tensor, added in the order in which they are given."""

from collections.abc import Sequence

import torch
from torch import Tensor


class GradientSum:
    def __init__(self) -> None:
        self._sums: dict[int, tuple[Tensor, Tensor, bool]] = {}

    def add(self, tensor: Tensor, gradient: Tensor, *, own: bool = False) -> None:
        """Only a gradient that is our `own` is added to in place. One from autograd may be a view of the script's."""
        if not (tensor.is_cpu and gradient.is_cpu):
            gradient = gradient.to(tensor.device)
        if id(tensor) in self._sums:
            _, earlier, own_earlier = self._sums[id(tensor)]
            if earlier.is_sparse or (own and not own_earlier and not gradient.is_sparse):
                earlier, gradient, own_earlier = gradient, earlier, own
            in_place = own_earlier and not earlier.is_sparse and not torch.is_grad_enabled()
            gradient, own = earlier.add_(gradient) if in_place else earlier + gradient, True
        self._sums[id(tensor)] = tensor, gradient, own

    def take(self, tensors: Sequence[Tensor]) -> list[Tensor | None]:
        return [self._sums.pop(key, (None, None))[1] for key in map(id, tensors)]

    def rest(self) -> list[tuple[Tensor, Tensor]]:
        return [each[:2] for each in self._sums.values()]

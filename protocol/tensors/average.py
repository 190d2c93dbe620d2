"""Weighted means of gradients and of metrics, summed as they arrive."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from paramserver.protocol.tensors.numerics import widened

LOSS = "loss"

_RANK_TO_GATHER = 128
"""Multiplying factors out costs a pass over the tensor however thin they are, so several pushes share one."""


class Product(NamedTuple):
    """A tensor given as two thin factors, which go into a mean without being multiplied out on their own."""

    left: Tensor
    right: Tensor
    shape: torch.Size


class Average:
    """A tensor that some contribution lacks counts as zero there. One that all lack stays absent."""

    def __init__(self) -> None:
        self.weight = 0.0
        self._means: dict[int, Tensor] = {}
        self._weights: dict[int, float] = {}
        self._sparse: defaultdict[int, list[tuple[Tensor, float]]] = defaultdict(list)
        self._products: defaultdict[int, list[tuple[Product, float]]] = defaultdict(list)
        self._scratch: dict[int, Tensor] = {}

    def add(self, tensors: Mapping[int, Tensor | Product], weight: float) -> None:
        """Takes over the tensors' memory."""
        self.weight += weight
        self._include(tensors, weight)

    def add_weighted(self, tensors: Mapping[int, Tensor | Product]) -> None:
        """Tensors that are multiplied by their weight already. That weight comes through `add`."""
        self._include(tensors, 1.0)

    def _include(self, tensors: Mapping[int, Tensor | Product], weight: float) -> None:
        for key, tensor in tensors.items():
            if isinstance(tensor, Product):
                self._products[key].append((tensor, weight))
                if sum(len(product.right) for product, _ in self._products[key]) >= _RANK_TO_GATHER:
                    self._multiply_out(key)
            elif tensor.is_sparse:
                self._sparse[key].append((tensor, weight))
            elif key not in self._means:
                self._means[key], self._weights[key] = tensor, weight
            else:
                self._weights[key] += weight
                mean = self._means[key] = widened(self._means[key])
                # A running mean needs no pass at the end to divide it.
                mean.lerp_(tensor.to(mean.dtype), weight / self._weights[key])

    def _multiply_out(self, key: int) -> None:
        gathered = self._products.pop(key)
        earlier = self._weights.get(key, 0.0)
        total = self._weights[key] = earlier + sum(weight for _, weight in gathered)
        left = torch.cat([product.left.t() for product, _ in gathered]).t()
        right = torch.cat([product.right * (weight / total) for product, weight in gathered])
        if key not in self._means:
            self._means[key] = self._scratch_for(key, left, gathered[0][0].shape)
        self._means[key].view(len(left), -1).addmm_(left, right, beta=earlier / total)

    def _scratch_for(self, key: int, like: Tensor, shape: torch.Size) -> Tensor:
        if key not in self._scratch or self._scratch[key].dtype != like.dtype:
            self._scratch[key] = like.new_empty(shape)
        return self._scratch[key]

    def take(self) -> dict[int, Tensor]:
        """The means, valid until the next `add`, and perhaps in a wider dtype. The average starts afresh."""
        for key in list(self._products):
            self._multiply_out(key)
        means = self._means
        for key, mean in means.items():
            if self._weights[key] != self.weight:
                mean.mul_(self._weights[key] / self.weight)
        for key, contributions in self._sparse.items():
            terms = [widened(tensor) * (weight / self.weight) for tensor, weight in contributions]
            total = sum(terms[1:], terms[0]).coalesce()
            means[key] = widened(means[key]).add_(total) if key in means else total
        self.weight, self._means, self._weights, self._sparse = 0.0, {}, {}, defaultdict(list)
        return means


class Sum:
    """Plain additions in the order given, so that a chain of workers and the server get the same bits."""

    def __init__(self) -> None:
        self._sums: dict[int, Tensor] = {}

    def add(self, tensors: Mapping[int, Tensor | Product]) -> None:
        """Takes over the tensors' memory."""
        for key, term in tensors.items():
            tensor = (term.left @ term.right).view(term.shape) if isinstance(term, Product) else term
            if (earlier := self._sums.get(key)) is None:
                self._sums[key] = tensor
            elif earlier.is_sparse:
                self._sums[key] = widened(tensor) + widened(earlier)
            else:
                self._sums[key] = widened(earlier).add_(tensor)

    def pop(self, key: int) -> Tensor:
        return self._sums.pop(key)

    def take(self) -> dict[int, Tensor]:
        """The sums, perhaps in a wider dtype."""
        sums, self._sums = self._sums, {}
        return sums


class Totals:
    """The loss and the metrics. Each is averaged over the shares that reported it."""

    def __init__(self, sums: Mapping[str, tuple[float, float]] | None = None) -> None:
        self.sums: dict[str, tuple[float, float]] = {}
        self.merge(sums or {})

    def add(self, values: Mapping[str, float], weight: float) -> None:
        self.merge({name: (value * weight, weight) for name, value in values.items()})

    def merge(self, sums: Mapping[str, tuple[float, float]]) -> None:
        for name, (total, weight) in sums.items():
            if weight > 0:
                old_total, old_weight = self.sums.get(name, (0.0, 0.0))
                self.sums[name] = (old_total + total, old_weight + weight)

    @property
    def loss(self) -> float:
        total, weight = self.sums.get(LOSS, (float("nan"), 1.0))
        return total / weight

    @property
    def metrics(self) -> dict[str, float]:
        return {name: total / weight for name, (total, weight) in self.sums.items() if name != LOSS}

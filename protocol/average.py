"""Weighted means of gradients and of metrics, summed as they arrive."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from paramserver.protocol.tensors import widened

LOSS = "loss"


class Average:
    """A tensor that some contribution lacks counts as zero there. One that all lack stays absent."""

    def __init__(self) -> None:
        self.weight = 0.0
        self._means: dict[int, Tensor] = {}
        self._weights: dict[int, float] = {}
        self._sparse: defaultdict[int, list[tuple[Tensor, float]]] = defaultdict(list)
        self._scratch: dict[int, Tensor] = {}

    def add(self, tensors: Mapping[int, Tensor], weight: float, *, borrowed: bool = False) -> None:
        """Takes over the tensors' memory, unless it is only `borrowed`."""
        self.weight += weight
        for key, tensor in tensors.items():
            if tensor.is_sparse:
                self._sparse[key].append((tensor.clone() if borrowed else tensor, weight))
            elif key not in self._means:
                self._means[key] = self._copy(key, tensor) if borrowed else tensor
                self._weights[key] = weight
            else:
                self._weights[key] += weight
                mean = self._means[key] = widened(self._means[key])
                # A running mean needs no pass at the end to divide it.
                mean.lerp_(tensor.to(mean.dtype), weight / self._weights[key])

    def _copy(self, key: int, tensor: Tensor) -> Tensor:
        if key not in self._scratch:
            self._scratch[key] = torch.empty_like(tensor)
        return self._scratch[key].copy_(tensor)

    def take(self) -> dict[int, Tensor]:
        """The means, valid until the next `add`, and perhaps in a wider dtype. The average starts afresh."""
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

"""Each pairs a model with its data, its optimizer and its score."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from benchmarks import data, models, paced

MakeOptimizer = Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]


def cross_entropy(model: nn.Module, batch: Sequence[Tensor]) -> Tensor:
    inputs, targets = batch
    return F.cross_entropy(model(inputs).flatten(0, -2), targets.flatten())


@dataclass(frozen=True)
class Workload:
    model: Callable[[], nn.Module]
    train_set: Callable[[], TensorDataset]
    evaluate: Callable[[nn.Module], float]
    optimizer: MakeOptimizer
    batch_size: int  # Of all machines together.
    loss: Callable[[nn.Module, Sequence[Tensor]], Tensor] = cross_entropy
    bucket_cap_mb: float | None = None  # For DDP.

    def weight_bytes(self) -> int:
        with torch.device("meta"):
            return sum(parameter.nbytes for parameter in self.model().parameters())


@torch.no_grad()
def _mean(score: Callable[[Tensor, Tensor], Tensor], inputs: Tensor, targets: Tensor) -> float:
    batches = zip(inputs.split(125), targets.split(125), strict=True)
    return sum(float(score(x, y)) * len(x) for x, y in batches) / len(inputs)


def accuracy(model: nn.Module) -> float:
    model.eval()
    return 100 * _mean(lambda x, y: (model(x).argmax(1) == y).double().mean(), *data.images("t10k").tensors)


def short_loss(model: nn.Module, samples: int = 1000) -> float:
    """In training mode, since a few steps leave BatchNorm's running statistics far from the true ones."""
    return _mean(lambda *batch: cross_entropy(model, batch), *data.images("t10k")[:samples])


def _text_loss(model: nn.Module) -> float:
    model.eval()
    return _mean(lambda *batch: cross_entropy(model, batch), *data.passages("test").tensors)


def adam(rate: float) -> MakeOptimizer:
    return partial(torch.optim.Adam, lr=rate, fused=True)


def sgd(rate: float) -> MakeOptimizer:
    return partial(torch.optim.SGD, lr=rate, momentum=0.9)


@cache
def _indices() -> TensorDataset:
    labels = data.images("train").tensors[1]
    return TensorDataset(torch.arange(len(labels)), labels)


_images = partial(data.images, "train")

REFERENCE = Workload(models.mlp, _images, accuracy, adam(1e-3), 256)
REFERENCE_STEPS = 700
# For runs too short for accuracy to tell anything.
SHORT_REFERENCE = replace(REFERENCE, evaluate=short_loss)
BY_INDEX = replace(
    REFERENCE,
    model=lambda: models.ByIndex(models.mlp(), data.pixels("train")),
    train_set=_indices,
    evaluate=lambda model: accuracy(model.network),
)
CONV = Workload(models.conv, _images, accuracy, adam(2e-3), 128)
TRANSFORMER = Workload(models.LanguageModel, partial(data.passages, "train"), _text_loss, adam(2e-3), 16)


def mlp(width: int) -> Workload:
    return replace(REFERENCE, model=partial(models.mlp, width))


def paced_for(machines: int, seconds: float, width: int = paced.WIDTH) -> Workload:
    """DDP gets a bucket for each layer, so that it overlaps all that it can."""
    model = partial(paced.model, seconds, width)
    return Workload(model, _images, short_loss, adam(3e-4), paced.SHARE * machines, bucket_cap_mb=0.8)

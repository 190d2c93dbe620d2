"""The models and data that the benchmarks train.

The images are Fashion-MNIST, by Xiao, Rasul and Vollgraf at Zalando Research, from Debian's `dataset-fashion-mnist`.
The text is the fortune-mod collection, from Debian's `fortunes`.
"""

import gzip
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import TensorDataset

IMAGES = Path("/usr/share/datasets/fashion-mnist")
TEXT = Path("/usr/share/games/fortunes")
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "paramserver-benchmarks"

PIXEL_MEAN, PIXEL_STD = 72.94, 90.02
VOCABULARY, CONTEXT, WIDTH = 2048, 32, 128


@dataclass(frozen=True)
class Workload:
    """A training job. The learning rate follows a cosine schedule over `steps`."""

    model: Callable[[], nn.Module]
    train_set: Callable[[], TensorDataset]
    loss: Callable[[nn.Module, Sequence[Tensor]], Tensor]
    evaluate: Callable[[nn.Module], float]
    optimizer: Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]
    batch_size: int  # The global batch, for two workers.
    steps: int
    metric: str  # What `evaluate` returns: "accuracy" in percent, or "loss".


def _cached(name: str, build: Callable[[], np.ndarray]) -> Tensor:
    """Every process of a benchmark loads the data, so it is decoded once and then mapped from a file."""
    path = CACHE / f"{name}.npy"
    if not path.exists():
        array = build()
        CACHE.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}.npy")
        np.save(draft, array)
        draft.replace(path)
    return torch.from_numpy(np.load(path, mmap_mode="c"))


def _require(folder: Path, package: str) -> Path:
    if not folder.is_dir():
        raise SystemExit(f"This workload reads {folder}, which is missing. Run: apt-get install {package}")
    return folder


@cache
def _images(split: str) -> TensorDataset:
    def read(name: str, header_bytes: int) -> np.ndarray:
        path = _require(IMAGES, "dataset-fashion-mnist") / f"{split}-{name}-ubyte.gz"
        return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)

    def standardised() -> np.ndarray:
        return (read("images-idx3", 16).reshape(-1, 1, 28, 28).astype(np.float32) - PIXEL_MEAN) / PIXEL_STD

    labels = _cached(f"{split}-labels", lambda: read("labels-idx1", 8).astype(np.int64))
    return TensorDataset(_cached(f"{split}-images", standardised), labels)


def _tokenize() -> np.ndarray:
    """Words and punctuation, numbered by frequency. Token 0 stands for every word outside the vocabulary."""
    paths = sorted(_require(TEXT, "fortunes").glob("*.u8"))
    text = "".join(path.read_text("utf-8", errors="replace") for path in paths)
    words = re.findall(r"[a-z]+|\S", text.lower())
    numbers = {word: number for number, (word, _) in enumerate(Counter(words).most_common(VOCABULARY - 1), 1)}
    return np.array([numbers.get(word, 0) for word in words], np.int64)


@cache
def _passages(split: str) -> TensorDataset:
    """Passages that do not overlap, each with its next tokens. One in twenty is held out."""
    tokens = _cached(f"fortunes-{VOCABULARY}", _tokenize)
    passages = tokens.unfold(0, CONTEXT + 1, CONTEXT + 1)
    held_out = torch.arange(len(passages)) % 20 == 0
    passages = passages[held_out if split == "test" else ~held_out]
    return TensorDataset(passages[:, :-1].contiguous(), passages[:, 1:].contiguous())


def _mlp() -> nn.Module:
    return nn.Sequential(
        nn.Flatten(), nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10)
    )


def _conv() -> nn.Module:
    def halve(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, stride=2, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]

    return nn.Sequential(*halve(1, 16), *halve(16, 32), *halve(32, 128), nn.Flatten(), nn.Linear(128 * 4 * 4, 10))


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, dropout=0.0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY)
        nn.init.normal_(self.tokens.weight, std=0.02)
        nn.init.normal_(self.positions.weight, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.tokens(tokens) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, device=tokens.device)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        logits: Tensor = self.head(self.norm(hidden))
        return logits


def _cross_entropy(model: nn.Module, batch: Sequence[Tensor]) -> Tensor:
    inputs, targets = batch
    return F.cross_entropy(model(inputs).flatten(0, -2), targets.flatten())


def _test_mean(model: nn.Module, test_set: TensorDataset, score: Callable[[Tensor, Tensor], Tensor]) -> float:
    """The mean of `score(inputs, targets)` in evaluation mode. The model is left in the mode it was in."""
    was_training = model.training
    model.eval()
    with torch.no_grad():
        batches = zip(*(tensor.split(125) for tensor in test_set.tensors), strict=True)
        total = sum(float(score(inputs, targets)) * len(inputs) for inputs, targets in batches)
    model.train(was_training)
    return total / len(test_set)


def _test_accuracy(model: nn.Module) -> float:
    return 100 * _test_mean(model, _images("t10k"), lambda x, y: (model(x).argmax(1) == y).double().mean())


def _test_loss(model: nn.Module) -> float:
    return _test_mean(model, _passages("test"), lambda x, y: _cross_entropy(model, (x, y)))


def _adam(rate: float) -> Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]:
    return lambda parameters: torch.optim.Adam(parameters, lr=rate, fused=True)


WORKLOADS = {
    "mlp": Workload(_mlp, lambda: _images("train"), _cross_entropy, _test_accuracy, _adam(1e-3), 256, 700, "accuracy"),
    "conv": Workload(
        _conv, lambda: _images("train"), _cross_entropy, _test_accuracy, _adam(2e-3), 128, 500, "accuracy"
    ),
    "transformer": Workload(
        LanguageModel, lambda: _passages("train"), _cross_entropy, _test_loss, _adam(2e-3), 16, 500, "loss"
    ),
}

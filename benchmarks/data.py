"""The data that the benchmarks train on.

The images are Fashion-MNIST, by Xiao, Rasul and Vollgraf at Zalando Research, from Debian's `dataset-fashion-mnist`.
The text is the fortune-mod collection, from Debian's `fortunes`.
"""

import gzip
import os
import re
from collections import Counter
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from benchmarks.models import CONTEXT, PIXEL_MEAN, PIXEL_STD, VOCABULARY
from testbed import Unavailable

IMAGES = Path("/usr/share/datasets/fashion-mnist")
TEXT = Path("/usr/share/games/fortunes")
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "paramserver-benchmarks"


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
        raise Unavailable(f"needs {folder}, from `apt-get install {package}`")
    return folder


def _read(name: str, header_bytes: int) -> np.ndarray:
    path = _require(IMAGES, "dataset-fashion-mnist") / f"{name}-ubyte.gz"
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)


@cache
def pixels(split: str) -> Tensor:
    return _cached(f"{split}-pixels", lambda: _read(f"{split}-images-idx3", 16).reshape(-1, 1, 28, 28))


@cache
def images(split: str) -> TensorDataset:
    standardised = _cached(
        f"{split}-images", lambda: (pixels(split).numpy().astype(np.float32) - PIXEL_MEAN) / PIXEL_STD
    )
    labels = _cached(f"{split}-labels", lambda: _read(f"{split}-labels-idx1", 8).astype(np.int64))
    return TensorDataset(standardised, labels)


def _tokenize() -> np.ndarray:
    """Words and punctuation, numbered by frequency. Token 0 stands for every word outside the vocabulary."""
    paths = sorted(_require(TEXT, "fortunes").glob("*.u8"))
    text = "".join(path.read_text("utf-8", errors="replace") for path in paths)
    words = re.findall(r"[a-z]+|\S", text.lower())
    numbers = {word: number for number, (word, _) in enumerate(Counter(words).most_common(VOCABULARY - 1), 1)}
    return np.array([numbers.get(word, 0) for word in words], np.int64)


@cache
def tokens() -> Tensor:
    return _cached(f"fortunes-{VOCABULARY}", _tokenize)


@cache
def passages(split: str) -> TensorDataset:
    """Passages that do not overlap, each with its next tokens. One in twenty is held out."""
    every = tokens().unfold(0, CONTEXT + 1, CONTEXT + 1)
    held_out = torch.arange(len(every)) % 20 == 0
    chosen = every[held_out if split == "test" else ~held_out]
    return TensorDataset(chosen[:, :-1].contiguous(), chosen[:, 1:].contiguous())

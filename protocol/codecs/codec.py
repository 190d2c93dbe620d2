"""The interface of a codec, and the arithmetic that the codecs share.

Codecs compute in float32. What does not fit in it saturates or rounds to zero, and error feedback keeps the rest.
"""

from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

Shape = tuple[int, ...]
Parts = tuple[Tensor, ...]
Layout = list[tuple[Shape, torch.dtype]]
Memory = dict[str, Any]

# Decoding goes piece by piece, so that a piece is still in the processor's cache when it is added to its target.
_CPU_PIECE_ELEMENTS = 1 << 18
_ACCELERATOR_PIECE_ELEMENTS = 1 << 24


class Codec(Protocol):
    @property
    def form(self) -> str:
        """The codec's name on the wire."""

    def layout(self, shape: Shape) -> Layout:
        """The shape and dtype of each part. Any values in such parts are safe to decode."""

    def encode(self, tensor: Tensor, memory: Memory) -> Parts:
        """New tensors that approximate `tensor`. They decode to finite values exactly if it is finite."""

    def decode(self, parts: Parts, shape: Shape) -> Iterator[Tensor]:
        """The values in row-major order, as flat float32 pieces, with the same bits on every machine.

        The caller may overwrite a piece, and must be done with it before it takes the next.
        """


def piece_rows(row_length: int, device: torch.device) -> int:
    elements = _CPU_PIECE_ELEMENTS if device.type == "cpu" else _ACCELERATOR_PIECE_ELEMENTS
    return max(1, elements // row_length)


def saturate(tensor: Tensor, limit: float) -> Tensor:
    """Bring finite values within `limit`. An infinity becomes NaN, so that no later clamp can hide it."""
    low, high = torch.aminmax(tensor)
    if -limit <= low.item() and high.item() <= limit:
        return tensor
    limit = min(limit, torch.finfo(tensor.dtype).max)
    return torch.where(tensor.isfinite(), tensor.clamp(-limit, limit), torch.nan)


def pack_nibbles(codes: Tensor) -> Tensor:
    """Two int8 codes of -8 to 7 in each byte: the first half of the last dimension low, the second half high."""
    low, high = codes.chunk(2, -1)
    return (low & 15) | (high << 4)


def unpack_nibbles(packed: Tensor) -> Tensor:
    return torch.cat([(packed << 4) >> 4, packed >> 4], -1)

"""Each value rounded to a 16-bit float."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from paramserver.protocol.codecs.codec import Layout, Memory, Parts, Shape, piece_rows, saturate


@dataclass(frozen=True)
class Half:
    form: str
    dtype: torch.dtype

    def layout(self, shape: Shape) -> Layout:
        return [((math.prod(shape),), self.dtype)]

    def encode(self, tensor: Tensor, memory: Memory) -> Parts:
        return (saturate(tensor.reshape(-1), torch.finfo(self.dtype).max).to(self.dtype, copy=True),)

    def decode(self, parts: Parts, shape: Shape) -> Iterator[Tensor]:
        (values,) = parts
        for piece in values.split(piece_rows(1, values.device)):
            yield piece.float()

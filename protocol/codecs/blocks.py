"""Each value rounded to an integer of 8 or 4 bits, with one scale for each block of consecutive values."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from paramserver.protocol.codecs.codec import (
    Layout,
    Memory,
    Parts,
    Shape,
    pack_nibbles,
    piece_rows,
    saturate,
    unpack_nibbles,
)

BLOCK = 128
# Leaves room below float32's maximum for a scale that was rounded up.
_LARGEST = 2.0**127
_SMALLEST_SCALE = torch.finfo(torch.float32).tiny


@dataclass(frozen=True)
class Blocks:
    bits: int

    @property
    def form(self) -> str:
        return f"int{self.bits}"

    def layout(self, shape: Shape) -> Layout:
        blocks = -(-math.prod(shape) // BLOCK)
        return [((blocks, BLOCK * self.bits // 8), torch.int8), ((blocks, 1), torch.bfloat16)]

    def encode(self, tensor: Tensor, memory: Memory) -> Parts:
        values = saturate(tensor.reshape(-1), _LARGEST).float()
        if padding := -len(values) % BLOCK:
            values = F.pad(values, (0, padding))
        top_code = 2 ** (self.bits - 1) - 1
        codes, scales = [], []
        for piece in values.view(-1, BLOCK).split(piece_rows(BLOCK, values.device)):
            scratch = piece.abs()
            scale = scratch.amax(1, keepdim=True).div_(top_code).clamp_min_(_SMALLEST_SCALE).bfloat16()
            rounded = torch.div(piece, scale.float(), out=scratch).round_().clamp_(-top_code, top_code).to(torch.int8)
            codes.append(pack_nibbles(rounded) if self.bits == 4 else rounded)
            scales.append(scale)
        return torch.cat(codes), torch.cat(scales)

    def decode(self, parts: Parts, shape: Shape) -> Iterator[Tensor]:
        rows = piece_rows(BLOCK, parts[0].device)
        remaining = math.prod(shape)
        for codes, scales in zip(parts[0].split(rows), parts[1].split(rows), strict=True):
            # An 8-bit code times a bfloat16 scale is exact in float32.
            piece = (unpack_nibbles(codes) if self.bits == 4 else codes).float().mul_(scales.float()).view(-1)
            yield piece[:remaining]
            remaining -= len(piece)

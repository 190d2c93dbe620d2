"""Lossy forms of a dense float tensor.

A spec ("bf16", "fp16", "int8", "int4", "lowrank:16") says how hard to compress. The form that a tensor takes under
it depends on its shape and dtype alone, and travels with the parts, so decoding needs no spec.
"""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from paramserver.protocol.codecs.blocks import Blocks
from paramserver.protocol.codecs.codec import Codec, Layout, Memory, Shape, saturate
from paramserver.protocol.codecs.half import Half
from paramserver.protocol.codecs.lowrank import LowRank, add_product, matrix_shape
from paramserver.protocol.codecs.schemes import MAX_RANK
from paramserver.protocol.errors import ProtocolError

__all__ = ["WHOLE", "Encoded", "add_scaled", "add_to", "decode", "encode", "factors", "wire_bytes"]

WHOLE = "whole"
# Below this, the bytes saved cross 100 Mbit in less time than coding them takes.
_FEWEST_ELEMENTS = 2048
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_ELEMENTWISE: dict[str, Codec] = {
    codec.form: codec for codec in (Half("bf16", torch.bfloat16), Half("fp16", torch.float16), Blocks(8), Blocks(4))
}


class Encoded(NamedTuple):
    form: str
    parts: tuple[Tensor, ...]


def encode(spec: str, tensor: Tensor, memory: Memory) -> Encoded:
    """Compress `tensor`. The parts are on its device, and only the whole form shares memory with it.

    `memory` carries a warm start from one call to the next for the same tensor. Losing it only costs quality.
    """
    codec = _choose(spec, tuple(tensor.shape), tensor.dtype)
    if codec is None:
        return Encoded(WHOLE, (tensor.detach(),))
    return Encoded(codec.form, codec.encode(tensor.detach(), memory))


def decode(encoded: Encoded, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """The tensor that `encoded` stands for. Raises ProtocolError if it is malformed.

    The whole form gives its part back, not a copy. The caller checks that the values are finite.
    """
    shape = tuple(shape)
    codec = _check(encoded, shape, dtype)
    if codec is None:
        return encoded.parts[0]
    result = encoded.parts[0].new_empty(shape, dtype=dtype)
    for destination, piece in _pieces(codec, encoded, result):
        destination.copy_(piece)
    return result


def factors(encoded: Encoded, shape: Sequence[int], dtype: torch.dtype) -> tuple[Tensor, Tensor] | None:
    """Two matrices whose product is the float32 tensor in row-major order, if that is how it was encoded."""
    if encoded.form != LowRank.form or dtype != torch.float32:
        return None
    codec = _check(encoded, tuple(shape), dtype)
    assert isinstance(codec, LowRank)
    return codec.factors(encoded.parts, tuple(shape))


def add_to(target: Tensor, encoded: Encoded) -> None:
    """`target += decode(encoded)`, with the same bits on every machine. A malformed one leaves `target` as it was."""
    target = target.detach()
    if target.is_contiguous() and (pair := factors(encoded, target.shape, target.dtype)):
        add_product(target.view(len(pair[0]), -1), *(factor.to(target.device) for factor in pair))
    else:
        _accumulate(target, encoded, 1)


def add_scaled(target: Tensor, encoded: Encoded, scale: float) -> None:
    """`target += scale * decode(encoded)`. It is faster than `add_to`, but machines may round it differently."""
    target = target.detach()
    if target.is_contiguous() and (pair := factors(encoded, target.shape, target.dtype)):
        target.view(len(pair[0]), -1).addmm_(*(factor.to(target.device) for factor in pair), alpha=scale)
    else:
        _accumulate(target, encoded, scale)


def wire_bytes(spec: str, shape: Sequence[int], dtype: torch.dtype) -> int:
    """The size of the parts that `encode` gives for such a tensor."""
    codec = _choose(spec, tuple(shape), dtype)
    return _size([(tuple(shape), dtype)] if codec is None else codec.layout(tuple(shape)))


def _size(layout: Layout) -> int:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in layout)


@lru_cache(maxsize=4096)
def _choose(spec: str, shape: Shape, dtype: torch.dtype) -> Codec | None:
    """The codec for such a tensor, or None to send it whole."""
    name, _, rank = spec.partition(":")
    if spec in _ELEMENTWISE:
        codec = _ELEMENTWISE[spec]
    elif name == LowRank.form and rank.isdecimal() and 1 <= int(rank) <= MAX_RANK:
        codec = _low_rank_or_blocks(int(rank), shape)
    else:
        raise ValueError(f"{spec!r} is not a codec spec.")
    if dtype not in _FLOATS or math.prod(shape) < _FEWEST_ELEMENTS:
        return None
    return codec if _size(codec.layout(shape)) < _size([(shape, dtype)]) else None


def _low_rank_or_blocks(rank: int, shape: Shape) -> Codec:
    """Factors, unless they would not even halve the bytes of 4-bit blocks, which drop far less."""
    if min(matrix_shape(shape)) <= 1:
        return Blocks(8)  # The entries of a bias differ widely in size, and are few.
    factors, blocks = LowRank(rank), Blocks(4)
    return factors if 2 * _size(factors.layout(shape)) <= _size(blocks.layout(shape)) else blocks


def _check(encoded: Encoded, shape: Shape, dtype: torch.dtype) -> Codec | None:
    """The codec that decodes `encoded` to such a tensor, or None if it is whole."""
    form, parts = encoded
    codec: Codec | None
    if form == WHOLE:
        codec = None
    elif dtype not in _FLOATS or 0 in shape:
        raise ProtocolError(f"A {dtype} tensor of shape {shape} cannot be compressed.")
    elif form in _ELEMENTWISE:
        codec = _ELEMENTWISE[form]
    elif form == LowRank.form:
        rank = len(parts[0]) if parts and parts[0].dim() else 0
        if not 1 <= rank <= min(MAX_RANK, *matrix_shape(shape)):
            raise ProtocolError(f"A tensor of shape {shape} cannot have factors of rank {rank}.")
        codec = LowRank(rank)
    else:
        raise ProtocolError(f"{form!r:.40} is not a form of tensor.")
    expected = [(shape, dtype)] if codec is None else codec.layout(shape)
    found = [(tuple(part.shape), part.dtype) for part in parts]
    if found != expected:
        raise ProtocolError(f"The {form} form of a tensor of shape {shape} has parts {expected}, not {found!r:.200}.")
    return codec


def _pieces(codec: Codec, encoded: Encoded, tensor: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Each decoded piece in the dtype of the contiguous `tensor`, after the stretch of `tensor` that it belongs to."""
    flat, offset = tensor.view(-1), 0
    for piece in codec.decode(tuple(part.to(tensor.device) for part in encoded.parts), tuple(tensor.shape)):
        if tensor.dtype.itemsize < piece.dtype.itemsize:
            piece = saturate(piece, torch.finfo(tensor.dtype).max)
        yield flat[offset : offset + len(piece)], piece.to(tensor.dtype)
        offset += len(piece)


def _accumulate(target: Tensor, encoded: Encoded, scale: float) -> None:
    # The addition is an operation of its own, so with a scale of 1 it rounds once on any machine.
    codec = _check(encoded, tuple(target.shape), target.dtype)
    if codec is None or not target.is_contiguous():
        target.add_(decode(encoded, target.shape, target.dtype).to(target.device), alpha=scale)
        return
    for destination, piece in _pieces(codec, encoded, target):
        destination.add_(piece, alpha=scale)

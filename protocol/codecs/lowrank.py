"""A tensor, read as a matrix, as the product of two thin factors.

The factors come from one warm-started power step, as in PowerSGD (Vogels, Karimireddy and Jaggi, 2019). Each row
and each column of the matrix is sent as `rank` 4-bit codes and a one-byte scale. Few bits buy more directions
for the same bytes, and error feedback repairs the rounding.

An entry of the product is two scales times a sum of small integers. Every partial sum is exact in float32 and none
is subnormal, so the product has the same bits whatever order, kernel or thread count a matrix library chooses.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, partial

import torch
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

_TOP_CODE = 7
# What a scale byte means. With a rank of at most MAX_RANK, these bounds keep every product normal and finite.
# The other bytes mean NaN.
_FINITE_SCALES = torch.tensor(
    [step * 2.0**power for power in range(-62, 55) for step in (1, 1.5)], dtype=torch.float32, device="cpu"
)
_SCALES = torch.cat([_FINITE_SCALES, _FINITE_SCALES.new_full((256 - len(_FINITE_SCALES),), torch.nan)])
_NAN_SCALE = 255
# Taking the scale just below the ideal one clips a value or two, and rounds all the others more finely.
_CLIP = 0.85
# Sums over a row or column of values up to this size cannot overflow.
_LARGEST = 2.0**90
# Noise in the start keeps the iteration from staying in a subspace that the tensor has left.
_NOISE = 0.01


@lru_cache(maxsize=4096)
def matrix_shape(shape: Shape) -> tuple[int, int]:
    """Split the dimensions where the factors come out smallest. For most convolutions that is after the first."""
    splits = [(math.prod(shape[:cut]), math.prod(shape[cut:])) for cut in range(len(shape) + 1)]
    return min(splits, key=sum)


@dataclass(frozen=True)
class LowRank:
    rank: int
    form = "lowrank"

    def layout(self, shape: Shape) -> Layout:
        lines = sum(matrix_shape(shape))
        return [((self.rank, (lines + 1) // 2), torch.int8), ((lines,), torch.uint8)]

    def encode(self, tensor: Tensor, memory: Memory) -> Parts:
        matrix = tensor.reshape(matrix_shape(tuple(tensor.shape)))
        # The user's script may be inside autocast, which would round the products to 16 bits.
        with torch.autocast(matrix.device.type, enabled=False):
            factors = self._fit(matrix.float(), memory)
            if factors is None:
                factors = self._fit(saturate(matrix, _LARGEST).float(), memory)
        if factors is None:
            codes, scales = (matrix.new_zeros(shape, dtype=dtype) for shape, dtype in self.layout(tuple(tensor.shape)))
            return codes, scales.fill_(_NAN_SCALE)
        return _quantize(factors)

    def decode(self, parts: Parts, shape: Shape) -> Iterator[Tensor]:
        left, right = self.factors(parts, shape)
        step = min(len(left), piece_rows(right.shape[1], right.device))
        scratch = right.new_empty(step, right.shape[1])
        for piece in left.split(step):
            # Libraries disagree on the sign of a sum of zeros. Adding zero makes it positive.
            yield torch.mm(piece, right, out=scratch[: len(piece)]).add_(0.0).view(-1)

    def factors(self, parts: Parts, shape: Shape) -> tuple[Tensor, Tensor]:
        """The two float32 matrices whose product is the tensor."""
        codes, scales = parts
        rows, columns = matrix_shape(shape)
        steps = _SCALES.to(codes.device).index_select(0, scales.int())
        both = unpack_nibbles(codes)[:, : rows + columns].float().mul_(steps)
        return both[:, :rows].t(), both[:, rows:]

    def _fit(self, matrix: Tensor, memory: Memory) -> Tensor | None:
        """The rows' and the columns' factors side by side, or None if they are not finite.

        The basis spans the short side, and each line of the long side is projected on it. So a row of an embedding
        that no sample touched stays exactly zero, where noise would be blown up to a full step by Adam.
        """
        tall = matrix.shape[0] >= matrix.shape[1]
        matrix = matrix if tall else matrix.t()
        key = (self.rank, matrix.shape, matrix.device)
        if memory.get("key") != key:
            memory.update(key=key, **self._cold_start(matrix))

        sketch = memory["start"] @ matrix
        basis = memory["rotation"] @ _orthonormal(sketch)
        weights = (matrix @ basis.t()).t().contiguous()
        peak = weights.abs().max().item()
        if not math.isfinite(peak + sketch.sum().item()):
            return None
        peak = max(peak, 2.0**-120)
        memory["start"] = torch.add(memory["noise"], weights, alpha=1 / peak)
        # Factors of like size make the most of the scales' range.
        basis, weights = basis.mul_(peak**0.5), weights.mul_(peak**-0.5)
        return torch.cat([weights, basis] if tall else [basis, weights], 1)

    def _cold_start(self, matrix: Tensor) -> Memory:
        generator = torch.Generator().manual_seed(0)  # The user's random stream is left alone.

        def random(columns: int) -> Tensor:
            return torch.randn(self.rank, columns, generator=generator, dtype=torch.float32, device="cpu").to(matrix)

        noise = random(len(matrix)).mul_(_NOISE)
        # The rotation spreads the strongest direction over all the codes, so that it does not set the scale alone.
        return {"noise": noise, "start": noise, "rotation": _orthonormal(random(self.rank))}


def add_product(matrix: Tensor, left: Tensor, right: Tensor) -> None:
    """`matrix += left @ right` for decoded factors, with each element rounded once."""
    step = piece_rows(right.shape[1], right.device)
    for rows, piece in zip(matrix.split(step), left.split(step), strict=True):
        if _addmm_rounds_once(len(piece), *right.shape, right.device, torch.get_num_threads()):
            rows.addmm_(piece, right)
        else:
            rows.add_(torch.mm(piece, right, out=torch.empty_like(rows)))


@lru_cache(maxsize=4096)
def _addmm_rounds_once(rows: int, rank: int, columns: int, device: torch.device, threads: int) -> bool:
    """Whether the library's kernel for this shape finishes the product before adding it, which halves the time.

    Most do. One that adds the terms to the matrix one by one rounds each time, and would drift from the mirror.
    """
    generator = torch.Generator().manual_seed(0)
    draw = partial(torch.rand, generator=generator, dtype=torch.float32, device="cpu")
    left, right = (draw(shape).mul_(_TOP_CODE).round_().to(device) for shape in ((rank, rows), (rank, columns)))
    matrix = draw(rows, columns).to(device)
    product = torch.mm(left.t(), right, out=torch.empty_like(matrix))
    return torch.equal(product.add_(matrix), matrix.addmm_(left.t(), right))


def _orthonormal(vectors: Tensor) -> Tensor:
    """Orthonormal rows with the span of these. The matrix is thin, and not every accelerator has a QR."""
    basis: Tensor = torch.linalg.qr(vectors.t().cpu()).Q
    return basis.t().to(vectors.device)


def _quantize(factors: Tensor) -> Parts:
    table = _FINITE_SCALES.to(factors.device)
    ideal = factors.abs().amax(0).mul_(_CLIP / _TOP_CODE)
    scales = torch.bucketize(ideal, table).clamp_max_(len(table) - 1)
    lines = len(scales)
    codes = factors.new_zeros(len(factors), lines + lines % 2, dtype=torch.int8)
    codes[:, :lines] = factors.div_(table.index_select(0, scales)).round_().clamp_(-_TOP_CODE, _TOP_CODE)
    return pack_nibbles(codes), scales.to(torch.uint8)

"""How closely two computations of one thing must agree."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from paramserver.protocol.tensors import internals
from paramserver.shares import graphs

_FOLD = 16381
"""A prime other than a probe's period, so that it lines up with neither a tensor's rows nor a probe."""
_ROWS = 64
"""Of a fold, which are widened at a time."""
_FIGURE_OF = 1 << 12
"""Elements."""
_WIDE = (torch.float32, torch.float64, torch.complex64, torch.complex128)


class Tolerance(NamedTuple):
    """Each is a fraction of a tensor's norm."""

    values: float
    gradients: float
    """Looser, since rounding can move an activation across the kink of a ReLU, which changes a gradient at once."""
    noise: float
    """Of the largest gradient's norm. A gradient that is zero in theory is rounding error of about this size."""

    @classmethod
    def of(cls, dtypes: Iterable[torch.dtype], device_types: Iterable[str]) -> "Tolerance":
        """By the coarsest dtype that the computation used. A GPU may multiply float32 with ten bits."""
        epsilon = max(
            (torch.finfo(each).eps for each in dtypes if each.is_floating_point or each.is_complex), default=0
        )
        if epsilon < 1e-10:
            return cls(1e-9, 1e-7, 1e-12)
        if epsilon < 1e-5:
            return cls(2e-4, 2e-2, 1e-5) if set(device_types) == {"cpu"} else cls(5e-3, 5e-2, 1e-3)
        return cls(1e-2, 1e-1, 2e-3) if epsilon < 2e-3 else cls(5e-2, 2.5e-1, 1e-2)


def _wide(tensor: Tensor) -> Tensor:
    tensor = tensor.detach() if tensor.requires_grad else tensor
    tensor = tensor if tensor.layout == torch.strided else tensor.to_dense()
    return tensor if tensor.dtype in _WIDE else tensor.float()


def flat(tensor: Tensor) -> Tensor:
    """Its real numbers in a row, without a copy where its layout allows."""
    tensor = tensor.detach() if tensor.requires_grad else tensor
    tensor = tensor if tensor.layout == torch.strided else tensor.to_dense()
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).flatten()


def folded(tensor: Tensor) -> Tensor:
    """Stands for a large tensor: rows of its elements, added up with signs that look random.

    It is linear, every element counts in it, and it keeps a norm to about 1%. So two folds differ as their tensors do.
    """
    numbers = flat(tensor)
    rows, rest = divmod(len(numbers), _FOLD)
    total = _wide(numbers.new_zeros(_FOLD))
    total[:rest] = numbers[rows * _FOLD :]
    signs = graphs.probe(total.new_empty(rows), 0).sign()
    for block, of_block in zip(numbers[: rows * _FOLD].view(rows, _FOLD).split(_ROWS), signs.split(_ROWS), strict=True):
        total.addmv_(_wide(block).T, of_block)
    return total


def norm(tensor: Tensor) -> float:
    """Of its finite elements."""
    wide = _wide(tensor)
    whole = float(torch.linalg.vector_norm(wide))
    return whole if math.isfinite(whole) else float(torch.linalg.vector_norm(wide[wide.isfinite()]))


def close(found: Tensor, expected: Tensor, relative: float, absolute: float = 0.0) -> bool:
    if found.shape != expected.shape:
        return False
    found = found.to(expected.device)
    if not (expected.is_floating_point() or expected.is_complex()):
        return torch.equal(found, expected)
    found, expected = _wide(found), _wide(expected)
    gap = float(torch.linalg.vector_norm(found - expected))
    if not math.isfinite(gap):
        finite = expected.isfinite()
        if not torch.equal(found.isfinite(), finite) or not torch.equal(found.isnan(), expected.isnan()):
            return False
        gap = float(torch.linalg.vector_norm((found - expected)[finite]))
    return gap <= absolute or gap <= relative * norm(expected) + absolute


def sketches_agree(found: Sequence[float], expected: Sequence[float], relative: float, absolute: float = 0.0) -> bool:
    if len(found) == len(expected) and math.isfinite(gap := math.dist(found, expected)):
        return gap <= relative * math.hypot(*expected) + absolute
    wide = [torch.tensor(each, dtype=torch.float64, device="cpu") for each in (found, expected)]
    return close(wide[0], wide[1], relative, absolute)


def figure(tensor: Tensor) -> float:
    """Stands for a tensor's values, to tell whether another share had the same."""
    if not internals.has_storage(tensor) or tensor.is_meta or tensor.is_quantized or not tensor.numel():
        return 0.0
    with torch.no_grad():
        values = flat(tensor)
        values = values[:: max(1, len(values) // _FIGURE_OF)].cpu().double().nan_to_num(0, 0, 0).clamp(-1e9, 1e9)
        return float((values.abs() + values / 2) @ torch.linspace(1, 2, len(values), dtype=torch.float64, device="cpu"))

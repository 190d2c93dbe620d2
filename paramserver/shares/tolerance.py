"""How closely two computations of one thing must agree."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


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
    tensor = tensor.detach()
    tensor = tensor if tensor.layout == torch.strided else tensor.to_dense()
    return tensor if tensor.dtype in (torch.float64, torch.complex64, torch.complex128) else tensor.float()


def norm(tensor: Tensor) -> float:
    """Of its finite elements."""
    wide = _wide(tensor)
    whole = torch.linalg.vector_norm(wide)
    return float(whole if whole.isfinite() else torch.linalg.vector_norm(wide[wide.isfinite()]))


def close(found: Tensor, expected: Tensor, relative: float, absolute: float = 0.0) -> bool:
    if found.shape != expected.shape:
        return False
    found = found.to(expected.device)
    if not (expected.is_floating_point() or expected.is_complex()):
        return torch.equal(found, expected)
    found, expected = _wide(found), _wide(expected)
    gap = torch.linalg.vector_norm(found - expected)
    if not gap.isfinite():
        finite = expected.isfinite()
        if not torch.equal(found.isfinite(), finite) or not torch.equal(found.isnan(), expected.isnan()):
            return False
        gap = torch.linalg.vector_norm((found - expected)[finite])
    return float(gap) <= absolute or float(gap) <= relative * norm(expected) + absolute


def sketches_agree(found: Sequence[float], expected: Sequence[float], relative: float, absolute: float = 0.0) -> bool:
    wide = [torch.tensor(each, dtype=torch.float64, device="cpu") for each in (found, expected)]
    return close(wide[0], wide[1], relative, absolute)

"""Reductions over the batch, each as a few summaries of a share and a way to combine those of all shares."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paramserver.shares.following.operations import Reduces
from paramserver.shares.following.tags import Layout
from paramserver.shares.following.torch_calls import TorchCall

Gathered = Sequence[Sequence[Tensor]]
"""For each summary, every share's."""


class BatchReduction(NamedTuple):
    summaries: Sequence[Tensor]
    combine: Callable[[Gathered], Any]
    linear: bool = False


def summed(part: Tensor) -> BatchReduction:
    return BatchReduction([part], lambda gathered: functools.reduce(torch.add, gathered[0]), linear=True)


def gathered_whole(part: Tensor, layout: Layout) -> BatchReduction:
    return BatchReduction([part], lambda gathered: layout.joined(gathered[0]))


def over_shares(part: Tensor, reduce: Callable[[Tensor], Tensor]) -> BatchReduction:
    return BatchReduction([part], lambda gathered: reduce(torch.stack(list(gathered[0]))))


class _Reducing(NamedTuple):
    name: str
    x: Tensor
    dims: tuple[int, ...]
    keepdim: bool
    given: Mapping[str, Any]
    part: float | None
    """The share's part of the batch, if every sample has as many entries."""

    @property
    def entries(self) -> int:
        return math.prod(self.x.shape[dim] for dim in self.dims)

    def by(self, function: Any, x: Tensor | None = None) -> Any:
        return function(self.x if x is None else x, self.dims, keepdim=self.keepdim)

    def number(self, value: float) -> Tensor:
        return torch.tensor(value, device=self.x.device)


def _wide(x: Tensor) -> Tensor:
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def _sum(r: _Reducing) -> BatchReduction:
    if r.name == "count_nonzero":
        return summed(r.by(torch.sum, r.x != 0))
    return summed(getattr(torch, r.name)(r.x, r.dims, keepdim=r.keepdim, dtype=r.given["dtype"]))


def _mean(r: _Reducing) -> BatchReduction:
    if r.part is not None:
        return summed(r.by(torch.mean) * r.part)
    dtype, summaries = r.x.dtype, [r.by(torch.sum, _wide(r.x)), r.number(r.entries)]
    return BatchReduction(summaries, lambda g: (sum(g[0]) / sum(g[1])).to(dtype))  # type: ignore[union-attr]


def _extreme(r: _Reducing) -> BatchReduction | None:
    largest, x = r.name.endswith("max"), r.x
    reduce = torch.amax if largest else torch.amin
    if r.name in ("max", "min") and "dim" in r.given:
        # Its indices would be the share's own.
        return None
    if not r.entries:
        nothing = r.by(torch.sum).to(x.dtype) + _bounds(x)[not largest]
        return BatchReduction([nothing, torch.zeros_like(nothing, dtype=torch.int64)], functools.partial(_tied, reduce))
    ties = r.by(torch.sum, x.detach() == reduce(x.detach(), r.dims, keepdim=True))
    return BatchReduction([r.by(reduce), ties], functools.partial(_tied, reduce))


def _bounds(x: Tensor) -> tuple[float, float]:
    if x.is_floating_point():
        return -math.inf, math.inf
    return (False, True) if x.dtype == torch.bool else (torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)


def _tied(reduce: Any, gathered: Gathered) -> Tensor:
    """Entries that tie for the extreme get equal parts of its gradient, in whichever shares they are."""
    values, ties = (torch.stack(list(each)) for each in gathered)
    extreme: Tensor = reduce(values.detach(), 0)
    if not values.requires_grad:
        return extreme
    weights = (ties * (values == extreme)).to(values.dtype)
    moved = torch.where(weights > 0, values - values.detach(), 0).nan_to_num(0.0)
    return extreme + (moved * weights).sum(0) / weights.sum(0).clamp(min=1)


def _truth(r: _Reducing) -> BatchReduction:
    reduce = torch.all if "all" in r.name else torch.any
    return over_shares(r.by(reduce), lambda stacked: reduce(stacked, 0))


def _logsumexp(r: _Reducing) -> BatchReduction:
    # A share whose entries are all masked would have a gradient that is no number.
    masked = (r.x == -math.inf).all(r.dims, keepdim=True)
    part = r.by(torch.logsumexp, r.x.masked_fill(masked, 0))
    return over_shares(part.masked_fill(masked.view(part.shape), -math.inf), lambda stacked: stacked.logsumexp(0))


def _norm(r: _Reducing) -> BatchReduction | None:
    order = r.given.get("ord")
    if order is None or not 0 < order < math.inf:
        return None
    part = torch.linalg.vector_norm(r.x, order, r.dims, r.keepdim)
    return over_shares(part, lambda stacked: torch.linalg.vector_norm(stacked, order, 0))


def moments(means: Tensor, squares: Tensor, counts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the sum of squared deviations and the count, from those of each share along the first dimension."""
    total = counts.sum(0)
    mean = (means * counts).sum(0) / total
    return mean, (squares + counts * (means - mean).square()).sum(0), total


def _variance(r: _Reducing) -> BatchReduction | None:
    name, dtype, correction, x = r.name, r.x.dtype, r.given.get("correction"), _wide(r.x)
    if x.is_complex():
        return None
    own = x.sum(r.dims, keepdim=True) / max(r.entries, 1)
    squares = r.by(torch.sum, (x - own).square())

    def combine(gathered: Gathered) -> Any:
        means, squares, counts = (torch.stack(list(each)) for each in gathered)
        mean, total, count = moments(means, squares, counts.view(-1, *[1] * (means.ndim - 1)))
        spread = total / (count - (1 if correction is None else correction)).clamp(min=0)
        if name.startswith("std"):
            # As in torch, values that are all equal get no gradient.
            spread = torch.where(spread == 0, 0, torch.where(spread == 0, 1, spread).sqrt())
        return (spread.to(dtype), mean.to(dtype)) if name.endswith("mean") else spread.to(dtype)

    return BatchReduction([own.view(squares.shape), squares, r.number(r.entries)], combine)


_WAYS: dict[str, Callable[[_Reducing], BatchReduction | None]] = {
    **dict.fromkeys(("sum", "nansum", "count_nonzero"), _sum),
    **dict.fromkeys(("max", "min", "amax", "amin"), _extreme),
    **dict.fromkeys(("all", "any", "_is_all_true", "_is_any_true"), _truth),
    **dict.fromkeys(("var", "std", "var_mean", "std_mean"), _variance),
    "mean": _mean,
    "logsumexp": _logsumexp,
    "linalg_vector_norm": _norm,
}
_ALSO_CALLED = dict.fromkeys(("norm", "linalg_norm"), "linalg_vector_norm") | {"special_logsumexp": "logsumexp"}


def of(call: TorchCall, found: Reduces, part: float | None) -> BatchReduction | None:
    """None unless the function is just this one operation, and the operation has summaries."""
    if _ALSO_CALLED.get(call.name, call.name) != found.name or found.name not in _WAYS:
        return None
    given, x = found.given, call.tensors[0]
    # The norm of a matrix may begin with those of its columns.
    of_a_vector = x.ndim == 1 or isinstance(call.argument(2, "dim"), int)
    if call.name == "linalg_norm" and call.argument(1, "ord") is not None and not of_a_vector:
        return None
    named = [given["dim"]] if isinstance(given.get("dim"), int) else given.get("dim") or range(x.ndim)
    x = x.to(given["self"] if "sum" in found.name else given.get("dtype") or given["self"])
    dims = tuple(sorted(dim % x.ndim for dim in named))
    return _WAYS[found.name](_Reducing(found.name, x, dims, bool(given.get("keepdim")), given, part))

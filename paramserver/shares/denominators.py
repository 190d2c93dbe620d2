"""Follows the scalars of a forward pass, to learn what each was divided by.

One batch does not show a denominator: without padding, a mean over tokens is also a mean over samples. So it is read on
every call. `torch.compile` traces this code, which is why it uses no `id` and no `item`.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

_CLASSES = ("cross_entropy", "nll_loss", "linear_cross_entropy")
_OTHERS = ("binary_cross_entropy", "binary_cross_entropy_with_logits", "kl_div")
_LOSSES = frozenset(name for name in dir(F) if name.endswith("_loss") or name in _CLASSES + _OTHERS)
_CONVERSIONS = frozenset({"to", "float", "double", "half", "bfloat16", "type_as", "cpu", "cuda", "clone", "detach"})
_RESHAPES = frozenset({"contiguous", "view", "reshape", "squeeze", "unsqueeze", "mean", "sum", "neg", "__neg__"})
_TO_NUMBERS = frozenset({"item", "__float__", "tolist", "numpy"})
_GATHERINGS = frozenset({"stack", "unsqueeze", "view", "reshape"})
_PRODUCTS = frozenset({"mul", "mul_", "__mul__", "__rmul__", "__imul__"})
_DIVISIONS = frozenset({"div", "div_", "divide", "true_divide", "__truediv__", "__itruediv__"})
_BOUNDS = frozenset({"clamp", "clamp_", "clamp_min", "clamp_max", "clip", "relu", "abs", "maximum", "minimum", "where"})
"""Linear on each side of a bound, so a check on one side says nothing of shares that fall on both."""


class Origin(NamedTuple):
    denominators: tuple[Any, ...]
    """Of every mean that went into the scalar."""
    is_loss: bool
    """It is what one torch loss function returned, perhaps converted or multiplied by a constant."""


def _loss_denominator(name: str, args: Any, kwargs: Any) -> Any:
    """Up to a factor that is the same in every share."""
    weight = kwargs.get("weight")
    if name in _CLASSES and not (target := args[2 if name == "linear_cross_entropy" else 1]).is_floating_point():
        ignored = kwargs.get("ignore_index")
        counted = target != (-100 if ignored is None else ignored)
        return counted.sum() if weight is None else (weight.detach()[(target * counted).long()] * counted).sum()
    if name in ("mse_loss", "l1_loss") and weight is not None:
        return weight.detach().sum()
    if name == "ctc_loss":
        return args[0].shape[1]
    return args[0].shape[0] if kwargs.get("reduction") == "batchmean" else args[0].numel()


class Denominators:
    def __init__(self) -> None:
        self._scalars: list[tuple[Tensor, Origin]] = []
        self.of_numbers: tuple[Any, ...] = ()
        """Of the scalars that were turned into Python numbers, which cannot be followed further."""

    def origin(self, value: Any) -> Origin | None:
        for scalar, origin in self._scalars[::-1]:
            if scalar is value:
                return origin
        return None

    def saw(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        if name in _TO_NUMBERS:
            if (origin := self.origin(args[0])) is not None:
                self.of_numbers += origin.denominators
        elif isinstance(result, Tensor) and (result.dim() == 0 or (self._scalars and name in _GATHERINGS)):
            origin = self._derive(name, args, kwargs)
            if origin is not None:
                self._scalars.append((result, origin))

    def _derive(self, name: str, args: Any, kwargs: Any) -> Origin | None:
        if name in _LOSSES:
            if kwargs.get("size_average") is False or kwargs.get("reduction", "mean") in ("sum", "none"):
                return None
            return Origin((_loss_denominator(name, args, kwargs),), True)
        operands = args[0] if name == "stack" and args else args
        origins = [self.origin(each) if isinstance(each, Tensor) else None for each in operands]
        first = origins[0] if origins else None
        inherited = tuple(each for origin in origins if origin is not None for each in origin.denominators)
        if inherited and (name in _BOUNDS or (name in ("max", "min") and len(args) > 1)):
            return Origin((math.nan,), False)
        if first is not None:
            scaled = (name in _PRODUCTS or name in _DIVISIONS) and len(args) == 2 and isinstance(args[1], int | float)
            if name in _CONVERSIONS or name in _RESHAPES or scaled:
                return first
        elif name in _DIVISIONS and len(args) == 2:
            return Origin((*inherited, args[1].detach() if isinstance(args[1], Tensor) else args[1]), False)
        elif name == "mean" and args:
            return Origin((args[0].numel(),), False)
        elif name == "nanmean" and args:
            return Origin((torch.isnan(args[0]).logical_not().sum(),), False)
        return Origin(inherited, False) if inherited else None

"""torch's loss functions, as a loss for each entry and a reduction of those, which can be followed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from paramserver.shares.following.torch_calls import TorchCall

_CLASSES = ("cross_entropy", "nll_loss", "linear_cross_entropy")
_OTHERS = ("binary_cross_entropy", "binary_cross_entropy_with_logits", "kl_div")
_LOSSES = frozenset(getattr(F, name) for name in dir(F) if name.endswith("_loss") or name in _CLASSES + _OTHERS)


def is_reduced(call: TorchCall) -> bool:
    given = call.kwargs
    plain = given.get("size_average") is None and given.get("reduce") is None
    return given.get("reduction") in ("mean", "sum", "batchmean") and plain and call.func in _LOSSES


def rewritten(call: TorchCall, apply: Callable[..., Any]) -> Tensor:
    """`apply` calls a torch function so that it is followed."""
    name, args, given = call.name, call.args, call.kwargs
    each: Tensor = apply(call.func, *args, **given | {"reduction": "none"})
    dtype, weight = each.dtype, given.get("weight")
    # A sum over the batch could overflow half precision, where the mean does not.
    each = apply(Tensor.to, each, torch.promote_types(dtype, torch.float32))
    if given["reduction"] == "sum":
        total = apply(torch.sum, each)
    elif given["reduction"] == "batchmean":
        total = apply(torch.mean, apply(torch.sum, each, list(range(1, each.ndim))) if each.ndim > 1 else each)
    elif name == "ctc_loss":
        total = apply(torch.mean, apply(torch.div, each, apply(Tensor.to, apply(torch.clamp, args[3], 1), each.device)))
    elif name in _CLASSES and not (target := args[2 if name == "linear_cross_entropy" else 1]).is_floating_point():
        counted = apply(torch.ne, target, -100 if given.get("ignore_index") is None else given["ignore_index"])
        if weight is not None:
            classes = apply(Tensor.long, apply(torch.mul, target, counted))
            counted = apply(torch.mul, apply(torch.take, weight.detach(), classes), counted)
        total = apply(torch.div, apply(torch.sum, each), apply(torch.sum, counted))
    elif name in ("mse_loss", "l1_loss") and weight is not None:
        total = apply(torch.div, apply(torch.sum, each), apply(torch.sum, weight))
    else:
        total = apply(torch.mean, each)
    result: Tensor = total if total.dtype == dtype else apply(Tensor.to, total, dtype)
    return result

"""Batch normalization of a share by the whole batch's statistics: one exchange forward, and one backward."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from paramserver.protocol.tensors import internals
from paramserver.shares import graphs
from paramserver.shares.following import reductions
from paramserver.shares.following.reductions import BatchReduction, Gathered

Resolve = Callable[[BatchReduction, bool], Tensor]
"""Gives a reduction's value for the whole batch. Its second argument says that this is the backward one."""


def _summary(x: Tensor) -> Tensor:
    """Rows of the mean, the sum of squared deviations and the count, with a column for each channel."""
    x, count = x.float() if x.element_size() < 4 else x, x.numel() // x.shape[1]
    if not count:
        return x.new_zeros(3, x.shape[1])
    # Several times as quick on a CPU as torch's own kernels for a variance.
    total = x.sum(dims := [0, *range(2, x.ndim)], keepdim=True)
    mean = total.flatten() / count
    return torch.stack([mean, (x - total / count).square_().sum(dims), torch.full_like(mean, count)])


def _combined(gathered: Gathered) -> Tensor:
    return torch.stack(reductions.moments(*torch.stack(list(gathered[0]), 1)))


def normalized(given: Mapping[str, Any], resolve: Resolve, is_void: Callable[[], bool] = bool) -> Tensor:
    """To differentiate it twice raises, unless by then the result `is_void`, and will not be used."""
    x, momentum = given["input"], given["momentum"]
    with torch.no_grad():
        mean, squares, count = resolve(BatchReduction([_summary(x.detach())], _combined), False)
        # As in torch, the running statistics change with no new version.
        if (running := given["running_mean"]) is not None:
            running.data.lerp_(mean.to(running.dtype), momentum)
        if (running := given["running_var"]) is not None:
            running.data.lerp_((squares / (count - 1)).to(running.dtype), momentum)
        statistics = mean, squares / count, count
    result: Tensor = _Normalized.apply(x, given["weight"], given["bias"], statistics, given["eps"], (resolve, is_void))
    return result


class _Normalized(graphs.Ours):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, statistics: Any, eps: float, callbacks: Any
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.statistics, ctx.eps, (ctx.resolve, ctx.is_void) = statistics, eps, callbacks
        mean, variance, _ = statistics
        weight, bias = (each if each is None else each.to(mean.dtype) for each in (weight, bias))
        return torch.native_batch_norm(x, weight, bias, mean, variance, False, 0.0, eps)[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        # First, since checkpointing may run forward again for it, which has to be followed.
        saved = ctx.saved_tensors
        with internals.no_function_modes(), torch.set_grad_enabled(torch.is_grad_enabled() and not ctx.is_void()):
            gradients: tuple[Tensor | None, ...] = _gradients(ctx, gradient, *saved)
        return *gradients, None, None, None


@once_differentiable
def _gradients(ctx: Any, gradient: Tensor, x: Tensor, weight: Tensor | None) -> tuple[Tensor | None, ...]:
    (mean, variance, count), needed = ctx.statistics, ctx.needs_input_grad
    inverse = (variance + ctx.eps).rsqrt()
    scale = inverse if weight is None else inverse * weight
    of_weight = of_bias = torch.zeros_like(mean)
    if x.numel():
        _, of_weight, of_bias = torch.ops.aten.native_batch_norm_backward(
            gradient, x, scale, None, None, mean, inverse, True, ctx.eps, [False, True, True]
        )
    of_input = None
    if needed[0]:
        slope, shift = ctx.resolve(reductions.summed(torch.stack([of_weight, of_bias])), True) * (-scale / count)
        of_input = torch.native_batch_norm(x, slope, shift, mean, variance, False, 0.0, ctx.eps)[0]
        of_input.addcmul_(gradient, scale.view(-1, *[1] * (x.ndim - 2)))
    return of_input, of_weight if needed[1] else None, of_bias if needed[2] else None

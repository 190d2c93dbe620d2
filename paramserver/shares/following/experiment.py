"""Finds out what an operation with no rule does, by running it on three noisy samples, whole and cut in two."""

from typing import Any

import torch
from torch import Tensor

from paramserver.shares.following.operations import Crosses, Operation, Reduces
from paramserver.shares.following.tags import Layout
from paramserver.shares.following.torch_calls import TorchCall, tensors_in
from paramserver.shares.tolerance import Tolerance, close

_UNREPEATABLE = {torch.Tag.nondeterministic_seeded, torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_found: dict[Any, list[Layout | None] | None] = {}


def tried(op: Operation) -> Any:
    """A rule for any operation."""
    if op.mutates or not _UNREPEATABLE.isdisjoint(op.func.tags):
        raise Crosses
    call = TorchCall(op.func, op.args, op.kwargs)
    layouts = [op.tag(each) for each in call.tensors]
    # Without the sizes of the samples, which may differ on every call.
    key = (
        op.func,
        *layouts,
        *(t.ndim if tag else t.shape for t, tag in zip(call.tensors, layouts, strict=True)),
    )
    key += tuple(min(number, 16) for number in call.numbers if isinstance(number, int))
    key += tuple(value for value in op.given.values() if isinstance(value, bool | str))
    if key not in _found:
        _found[key] = _try(call, layouts)
    if (found := _found[key]) is None:
        raise Crosses
    if found and not any(found):
        raise Reduces(op)
    return found


def _three(tensor: Tensor, layout: Layout, noise: torch.Generator) -> Tensor:
    """The noise keeps a probability a probability, and a positive matrix nearly so."""
    if not (count := layout.samples(tensor)):
        shape = (*tensor.shape[: layout.dim], layout.outer * layout.inner, *tensor.shape[layout.dim + 1 :])
        tensor, count = tensor.new_zeros(shape), 1
    samples = [layout.cut(tensor, index, 1) for index in (0, count // 2, count - 1)]
    if tensor.is_floating_point() or tensor.is_complex():
        for place, (sample, most) in enumerate(zip(list(samples), (0.02, 0.2, 0.08), strict=True)):
            part = (torch.rand(sample.shape, generator=noise, device="cpu") * most).to(sample)
            samples[place] = sample * (1 - part) + part * (place + 1) / 3
    return layout.joined(samples)


def _try(call: TorchCall, layouts: list[Layout | None]) -> list[Layout | None] | None:
    """None for each result that has no entry for each sample."""
    noise = torch.Generator().manual_seed(0)
    whole = [_three(each, tag, noise) if tag else each for each, tag in zip(call.tensors, layouts, strict=True)]

    def results(start: int, size: int) -> list[Tensor]:
        cut = [tag.cut(each, start, size).clone() if tag else each for each, tag in zip(whole, layouts, strict=True)]
        return list(tensors_in(call.with_tensors(cut).run()))

    try:
        together, one, two = results(0, 3), results(0, 1), results(1, 2)
    except (RuntimeError, IndexError, ValueError):
        return None
    if all(a.shape == b.shape for a, b in zip(together, one, strict=False)):
        return [None] * len(together)
    own = next(filter(None, layouts))
    found = [_layout(expected, parts, own) for expected, *parts in zip(together, one, two, strict=False)]
    return found if all(tag or not each.numel() for tag, each in zip(found, together, strict=False)) else None


def _layout(expected: Tensor, parts: list[Tensor], operand: Layout) -> Layout | None:
    shapes = zip(expected.shape, *(part.shape for part in parts), strict=False)
    grown = [(dim, sizes[1]) for dim, sizes in enumerate(shapes) if len(set(sizes)) > 1]
    if len(grown) != 1 or any(part.ndim != expected.ndim for part in parts):
        return None
    [(dim, each)], tolerance = grown, Tolerance.of([expected.dtype], [expected.device.type]).values
    for outer in (outer for outer in {1, operand.outer} if each and not each % outer):
        layout = Layout(dim, outer, each // outer, operand.rows, order=operand.order)
        if parts[1].shape[dim] == 2 * each and close(layout.joined(parts), expected, tolerance):
            return layout
    return None

"""Raises for an index that is out of range, before an accelerator meets it. There it would ruin the whole process.

The check cuts arguments that may not bear it, such as a graph's edges or the offsets of an EmbeddingBag.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from paramserver.protocol.tensors import internals

_NAMES = frozenset({"index", "indices", "ignore_index", "num_classes"})


class Bounds(internals.UncompiledDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with internals.no_function_modes():
            if names := _names_if_it_indexes(func):
                for indices, least, size in _ranges(func, dict(zip(names, args, strict=False)) | kwargs):
                    if indices.numel() and not least <= int(indices.min()) <= int(indices.max()) < size:
                        raise IndexError(f"an index is out of range for a size of {size}, in {func}")
            return func(*args, **kwargs)


@functools.cache
def _names_if_it_indexes(operation: Any) -> list[str]:
    names = list(internals.defaults(operation))
    return [] if _NAMES.isdisjoint(names) or "backward" in str(operation) else names


def _ranges(operation: Any, given: dict[str, Any]) -> Iterator[tuple[Tensor, int, int]]:
    """Each tensor of indices, with the least that it may hold and the first that is too large."""
    match given:
        case {"self": Tensor() as source, "index": Tensor() as index, "dim": int(dim)}:
            size = source.shape[dim] if source.ndim else 1
            yield index, -size if "index_fill" in str(operation) else 0, size
        case {"self": Tensor() as source, "index": Tensor() as index}:
            yield index, -source.numel(), source.numel()
        case {"self": Tensor() as source, "indices": [*indices]}:
            dim = 0
            for index in indices:
                is_mask = isinstance(index, Tensor) and index.dtype in (torch.bool, torch.uint8)
                if isinstance(index, Tensor) and not is_mask:
                    yield index, -source.shape[dim], source.shape[dim]
                dim += index.ndim if is_mask else 1
        case {"weight": Tensor() as table, "indices": Tensor() as index}:
            yield index, 0, len(table)
            if isinstance(offsets := given.get("offsets"), Tensor):
                yield offsets[:1], 0, 1
                yield offsets, 0, index.numel() + 1
                yield offsets.diff(), 0, index.numel() + 1
        case {"self": Tensor() as scores, "target": Tensor() as target} if not target.is_floating_point():
            yield target[target != given.get("ignore_index", -100)], 0, scores.shape[min(1, scores.ndim - 1)]
        case {"self": Tensor() as classes, "num_classes": int(count)} if count > 0:
            yield classes, 0, count

"""The rules for operations that take an index. Along the batch, only a mask or `Positions` keep to each sample."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paramserver.shares.following.operations import Crosses, LooksUp, Operation, Reduces, all_but, broadcast, paired
from paramserver.shares.following.tags import Layout, Rows

BY_INDEX = ("__getitem__", "__setitem__")


def entry_for(dim: int, tensor: Tensor, index: Any) -> Any:
    """The part of a Python index that applies to this dimension."""
    entries = index if isinstance(index, tuple) else (index,)
    widths = list(map(_width, entries))
    for entry, width in zip(entries, widths, strict=True):
        dim -= tensor.ndim - sum(widths) if entry is ... else width
        if dim < 0:
            return entry
    return ...


def _width(entry: Any) -> int:
    if isinstance(entry, Tensor | np.ndarray) and str(entry.dtype) in ("bool", "torch.bool", "torch.uint8"):
        return entry.ndim
    return int(not (entry is None or entry is ... or isinstance(entry, bool)))


def refuse_a_limit(layout: Layout, tensor: Tensor, index: Any) -> None:
    """torch leaves out a slice that ends past the share's rows, so no rule sees it. It may end within the batch's."""
    entry = entry_for(layout.dim, tensor, index)
    if (
        isinstance(entry, slice)
        and entry.stop is not None
        and entry.stop + bool(layout.rows) > tensor.shape[layout.dim]
    ):
        raise Crosses


def _selected(layout: Layout) -> Layout:
    """Of the entries that a mask with this layout picks."""
    return Layout(0, rows=Rows.RAGGED if layout.in_order and layout.dim == 0 else Rows.SHUFFLED)


def _pointing(index: Any, into: Layout | None) -> Layout:
    """The layout of an index along the batch of a tensor, or with None along any other dimension."""
    wanted = into and into.pointer
    if not isinstance(index, Layout) or index.positions != wanted:
        raise Crosses
    return index._replace(positions=None)


def _looks_up(index: Any, into: Layout | None) -> None:
    if into and isinstance(index, Layout) and not index.positions:
        raise LooksUp


def _along(op: Operation, dim: int) -> Layout | None:
    layout = op.tag(op.first)
    return layout if isinstance(layout, Layout) and layout.dim == dim else None


def _nonzero(op: Operation) -> Any:
    layout = op.layout
    if layout.positions:
        raise Crosses
    positions = layout.pointer._replace(column=layout.dim if op.first.ndim > 1 else None)
    return _selected(layout)._replace(positions=positions)


def _masked_select(op: Operation) -> Any:
    ndim = max(each.ndim for each in op.tensors)
    layouts = [tag.at(tag.dim + ndim - each.ndim) for each in op.tensors if (tag := op.tag(each))]
    if any(each.positions for each in layouts):
        raise Crosses
    return _selected(paired(layouts[0], layouts[-1]))


def _indexed(op: Operation, indices: Sequence[Tensor | None]) -> tuple[Layout | None, int]:
    """The layout of `first[indices]`, and its number of dimensions."""
    own = op.tag(op.first)
    spans: list[tuple[Tensor, range]] = []
    at = 0
    for index in indices:
        width = index.ndim if index is not None and index.dtype in (torch.bool, torch.uint8) else 1
        spans += [] if index is None else [(index, range(at, at + width))]
        at += width
    dims = [dim for _, span in spans for dim in span]
    rank = max(1 if index.dtype in (torch.bool, torch.uint8) else index.ndim for index, _ in spans)
    start = dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0
    ndim, found = op.first.ndim - len(dims) + rank, list[Layout]()
    for index, span in spans:
        tag, into = op.tag(index), own if own and own.dim in span else None
        if tag and index.dtype in (torch.bool, torch.uint8):
            if own:
                paired(own, tag.at(tag.dim + span.start))
            found.append(_selected(tag).at(start + rank - 1))
        elif tag or into:
            _looks_up(tag if op.name.endswith("index") else None, into)
            found.append((layout := _pointing(tag, into)).at(layout.dim + start + rank - index.ndim))
    if own and own.dim not in dims:
        if found:
            raise Crosses
        kept = own.dim - sum(dim < own.dim for dim in dims)
        return own.at(kept + rank * (kept >= start)), ndim
    for other in found[1:]:
        found[0] = paired(found[0], other)
    return found[0]._replace(positions=own and own.positions) if found else None, ndim


def _index(op: Operation) -> Any:
    return _indexed(op, op.given["indices"])[0]


def _index_put(op: Operation) -> Any:
    own, values = op.tag(op.first), op.given["values"]
    if not own:
        raise Reduces(op)
    layout, ndim = _indexed(op, op.given["indices"])
    assert layout
    if tag := op.tag(values):
        paired(layout, tag.at(tag.dim + ndim - values.ndim))
    dim = layout.dim + values.ndim - ndim
    # The same values would begin again in every share.
    if own.positions or (tag and tag.positions) or (not tag and layout.rows and dim >= 0 and values.shape[dim] != 1):
        raise Crosses
    return own


def _gather(op: Operation) -> Any:
    dim, index = op.given["dim"] % max(op.first.ndim, 1), op.given["index"]
    tag, into = op.tag(index), _along(op, dim)
    _looks_up(tag, into)
    layout = _pointing(tag, into) if tag or into else None
    if op.name == "index_select":
        if layout and op.tag(op.first) and not into:
            raise Crosses
        return layout.at(dim)._replace(positions=into and into.positions) if layout else op.layout
    if into:
        return layout
    return op.aligned([all_but(op.first, [dim]), all_but(index, ())])._replace(positions=None)


def _scatter(op: Operation) -> Any:
    dim, own, index = op.given["dim"] % max(op.first.ndim, 1), op.tag(op.first), op.given["index"]
    source = next(iter(op.tensors[2:]), None)
    tags, by_rows = [op.tag(each) for each in op.tensors[1:]], op.name.startswith("index")
    if by_rows and tags[0]:
        tags[0] = tags[0].at(dim)
    if (own and own.positions) or (tags[1:] and tags[1] and tags[1].positions):
        raise Crosses
    if into := _along(op, dim):
        layout = _pointing(tags[0], into)
        if tags[1:] and tags[1]:
            paired(layout, tags[1])
        return own
    if not own and any(tag and tag.dim == dim for tag in tags):
        raise Reduces(op)
    if tags[0] and (by_rows or tags[0].positions):
        raise Crosses
    layout = op.aligned([all_but(op.first, [dim]), all_but(None if by_rows else index, [dim]), all_but(source, [dim])])
    if not by_rows and index.shape[layout.dim] != op.first.shape[layout.dim]:
        raise Crosses
    return layout


def _take(op: Operation) -> Any:
    return op.aligned([broadcast(op.given["index"], op.given["index"].ndim)])


RULES = {
    "nonzero": _nonzero,
    "masked_select": _masked_select,
    "take": _take,
    **dict.fromkeys(("index", "_unsafe_index"), _index),
    **dict.fromkeys(("index_put", "_index_put_impl"), _index_put),
    **dict.fromkeys(("gather", "index_select"), _gather),
    **dict.fromkeys(("scatter", "scatter_add", "scatter_reduce"), _scatter),
    **dict.fromkeys(("index_add", "index_copy", "index_fill", "index_reduce"), _scatter),
}

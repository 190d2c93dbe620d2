"""Where the samples are after each of torch's operations. One with no rule here is tried, in `experiment.py`.

A rule may take an operand with no tag to be the same for every sample. If its size along the batch is not 1, it either
came from the share's size, which the survey sees, or fits only one size of share, which the check sees.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from paramserver.shares.following import indexing
from paramserver.shares.following.operations import SUMMED, Crosses, Operation, Reduces, all_but, broadcast
from paramserver.shares.following.tags import Layout, Own, Rows

Rule = Callable[[Operation], Any]
"""Gives the tag of every result, or a list with one for each."""

RULES: dict[str, Rule] = dict(indexing.RULES)
COPIES = frozenset({"_to_copy", "clone", "detach", "alias", "lift_fresh", "_conj", "_neg_view"})
_RESHAPES = "view _unsafe_view _reshape_alias squeeze"
VIEWS = COPIES | {*_RESHAPES.split(), "unsqueeze", "permute", "transpose", "t", "expand", "select", "slice", "unbind"}
_NO_END = 1 << 62


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


@functools.cache
def rule_for(func: Any, name: str) -> Rule | None:
    if func.namespace != "aten":
        return None
    if name in RULES:
        return RULES[name]
    if name.startswith("_scaled_dot_product") and "backward" not in name:
        return _attention
    # An operation in place often lacks the tag that its twin has.
    packet = getattr(torch.ops.aten, name, func.overloadpacket)
    pointwise = any(torch.Tag.pointwise in getattr(packet, each).tags for each in packet.overloads())
    return _pointwise if pointwise and name != "equal" else None


@_rule(" ".join(COPIES))
def _same(op: Operation) -> Any:
    return op.layout


@_rule("new_zeros new_ones new_empty new_full new_empty_strided _assert_async _assert_tensor_metadata is_same_size")
def _nothing(op: Operation) -> Any:
    return None


@_rule("zeros_like ones_like empty_like full_like rand_like randn_like randint_like view_as_real view_as_complex")
@_rule("bucketize isin")
def _like(op: Operation) -> Any:
    return op.layout._replace(positions=None)


@_rule("copy fill zero masked_fill floor_divide _prelu_kernel hardswish hardsigmoid log_sigmoid_forward complex polar")
@_rule("bernoulli uniform normal random exponential geometric cauchy log_normal poisson binomial _standard_gamma")
@_rule("native_dropout rrelu_with_noise mse_loss smooth_l1_loss huber_loss soft_margin_loss")
@_rule("binary_cross_entropy binary_cross_entropy_with_logits")
def _pointwise(op: Operation) -> Any:
    if op.given.get("reduction"):
        raise Reduces(op)
    ndim = max(each.ndim for each in op.tensors)
    return op.aligned(broadcast(each, ndim) for each in op.tensors)


@_rule("_softmax _log_softmax _safe_softmax cumsum cumprod cummax cummin logcumsumexp sort flip roll glu unfold")
@_rule("_fft_r2c _fft_c2c _fft_c2r")
def _along(op: Operation) -> Any:
    if op.layout.dim in op.dims(op.first.ndim):
        raise Crosses
    return op.layout


@_rule("sum nansum count_nonzero mean prod max min amax amin aminmax argmax argmin all any _is_all_true _is_any_true")
@_rule("logsumexp linalg_vector_norm norm var std var_mean std_mean median nanmedian mode kthvalue topk")
@_rule("histc bincount _unique _unique2 _local_scalar_dense")
def _reduction(op: Operation) -> Any:
    dims, layout = op.dims(op.first.ndim), op.tag(op.first)
    if not isinstance(layout, Layout) or layout.dim in dims:
        raise Reduces(op)
    kept = op.given.get("keepdim") or op.name == "topk"
    return op.layout.at(layout.dim - (0 if kept else sum(dim < layout.dim for dim in dims)))


@_rule(_RESHAPES)
def _reshape(op: Operation) -> Any:
    # Before the result, since the operation may be in place.
    layout, old, count = op.layout, op.first.shape, op.layout.samples(op.first)
    new = op.result.shape
    if op.result.dtype != op.first.dtype and layout.dim == len(old) - 1:
        raise Crosses
    before = math.prod(old[: layout.dim]) * layout.outer
    after = layout.inner * math.prod(old[layout.dim + 1 :]) * op.first.element_size() // op.result.element_size()
    fitting = [
        layout._replace(dim=dim, outer=before // prefix, inner=after // suffix)
        for dim in range(len(new))
        if (prefix := math.prod(new[:dim])) and (suffix := math.prod(new[dim + 1 :]))
        if not before % prefix and not after % suffix and before // prefix * count * (after // suffix) == new[dim]
    ]
    if not (before and after) and layout.dim < len(new):
        return layout
    if not fitting:
        raise Crosses
    # One sample fits in several places. A wrong choice makes the share disagree with a larger one, which is noticed.
    alone = [each for each in fitting if each.outer == each.inner == 1]
    return alone[0] if alone else next((each for each in reversed(fitting) if each.dim < len(new) - 1), fitting[0])


@_rule("as_strided")
def _as_strided(op: Operation) -> Any:
    layout, first = op.layout, op.first
    rows = first.shape[layout.dim], first.stride(layout.dim)
    dims = [dim for dim, each in enumerate(zip(op.given["size"], op.given["stride"], strict=True)) if each == rows]
    if dims[:1] != [0] or layout.dim or op.given["storage_offset"] not in (None, first.storage_offset()):
        raise Crosses
    return layout


@_rule("unsqueeze")
def _unsqueeze(op: Operation) -> Any:
    return op.layout.at(op.layout.dim + (op.given["dim"] % (op.first.ndim + 1) <= op.layout.dim))


@_rule("permute transpose t")
def _permute(op: Operation) -> Any:
    ndim, dim = op.first.ndim, op.layout.dim
    if op.name == "permute":
        return op.layout.at([each % ndim for each in op.given["dims"]].index(dim))
    one, other = op.given.get("dim0", 0) % ndim, op.given.get("dim1", -1) % ndim
    return op.layout.at({one: other, other: one}.get(dim, dim))


@_rule("expand repeat")
def _expand(op: Operation) -> Any:
    layout = op.layout.at(op.layout.dim + op.result.ndim - op.first.ndim)
    if op.name == "repeat":
        return layout._replace(outer=layout.outer * op.given["repeats"][layout.dim])
    if op.result.shape[layout.dim] != op.first.shape[op.layout.dim]:
        raise Crosses
    return layout


@_rule("select unbind")
def _select(op: Operation) -> Any:
    layout, dim = op.layout, op.given["dim"] % op.first.ndim
    size = op.first.shape[dim]
    indices = [op.given["index"] % max(size, 1)] if op.name == "select" else range(size)
    if dim == layout.dim:
        return [Own(frozenset([index] if layout == Layout(dim) else ())) for index in indices]
    layout = layout.at(layout.dim - (dim < layout.dim))
    if not layout.positions or (column := layout.positions.column) is None:
        return layout
    positions = layout.positions._replace(column=None)
    return [layout._replace(positions=positions if index == column else None) for index in indices]


@_rule("slice split unsafe_split split_with_sizes unsafe_split_with_sizes")
def _slice(op: Operation) -> Any:
    """Along the batch it can only undo a `cat`, as in `both[: len(x)]`."""
    layout, given = op.layout, op.given
    if given["dim"] % op.first.ndim != layout.dim:
        if layout.positions and layout.positions.column is not None:
            raise Crosses
        return layout
    size = op.first.shape[layout.dim]
    if op.name == "slice":
        start, end = given["start"] or 0, size if given["end"] is None or given["end"] >= _NO_END else given["end"]
        if (start, end, given["step"]) == (0, size, 1) and (given["end"] != size or not layout.rows):
            return layout
        cuts = [start + size * (start < 0), end + size * (end < 0)] if given["step"] == 1 else [-1]
    else:
        cuts = [0, *itertools.accumulate(each.shape[layout.dim] for each in op.result)]
    block = size // layout.outer
    if layout.rows or any(not 0 <= cut <= size or cut % block for cut in (*cuts, given.get("split_size", 0))):
        raise Crosses
    if any(start >= end for start, end in itertools.pairwise(cuts)):
        raise Crosses
    return [layout._replace(outer=(end - start) // block) for start, end in itertools.pairwise(cuts)]


@_rule("cat stack")
def _cat(op: Operation) -> Any:
    tensors = [each for each in op.given["tensors"] if each.shape != (0,) or op.tag(each)]
    ndim = tensors[0].ndim
    if op.name == "stack":
        dim = op.given["dim"] % (ndim + 1)
        return op.aligned((each, [at + (at >= dim) for at in range(ndim)]) for each in tensors)
    dim, layouts = op.given["dim"] % ndim, [op.tag(each) for each in tensors]
    if not all(each and each.dim == dim for each in layouts):
        return op.aligned(all_but(each, [dim]) for each in tensors)
    if any(each.rows or each.inner != layouts[0].inner for each in layouts):
        blocks = ((t.shape[dim], tag.in_order, tag.outer, tag.order) for t, tag in zip(tensors, layouts, strict=True))
        return Layout(dim, rows=Rows.SHUFFLED, order=tuple(blocks))
    return layouts[0]._replace(outer=sum(each.outer for each in layouts))


@_rule("constant_pad_nd")
def _pad(op: Operation) -> Any:
    at = 2 * (op.first.ndim - 1 - op.layout.dim)
    if any(op.given["pad"][at : at + 2]):
        raise Crosses
    return op.layout


_PRODUCTS: dict[str, tuple[list[int], list[int]]] = {
    "mm": ([0, SUMMED], [SUMMED, 1]),
    "bmm": ([0, 1, SUMMED], [0, SUMMED, 2]),
    "mv": ([0, SUMMED], [SUMMED]),
    "dot": ([SUMMED], [SUMMED]),
}


@_rule("mm bmm mv dot addmm baddbmm addmv")
def _product(op: Operation) -> Any:
    *added, left, right = op.tensors[: 2 + ("add" in op.name)]
    labels = _PRODUCTS[op.name.replace("add", "").replace("bbmm", "bmm")]
    ndim = len(labels[0]) - 2 + len(labels[1]) - (len(labels[0]) == 3)
    tag = op.aligned([(left, labels[0]), (right, labels[1]), *(broadcast(each, ndim) for each in added)])
    if tag is SUMMED and added:
        raise Reduces(op)
    return tag


@_rule("convolution native_group_norm")
def _by_sample(op: Operation) -> Any:
    if op.layout.dim:
        raise Crosses
    return op.layout


@_rule("native_layer_norm tril triu multinomial _sample_dirichlet")
def _over_the_last(op: Operation) -> Any:
    mixed = len(op.given.get("normalized_shape", ())) or (2 if op.name in ("tril", "triu") else 1)
    if op.layout.dim >= op.first.ndim - mixed:
        raise Crosses
    return op.layout


def _attention(op: Operation) -> Any:
    return [op.aligned(broadcast(each, op.first.ndim, 2) for each in op.tensors)]


@_rule("embedding")
def _embedding(op: Operation) -> Any:
    return op.aligned([all_but(op.given["indices"], ())])


@_rule("nll_loss_forward nll_loss2d_forward")
def _classes(op: Operation) -> Any:
    scores: Tensor = op.first
    if op.given["reduction"] or scores.ndim == 1:
        raise Reduces(op)
    return [op.aligned([(scores, [0, None, *range(1, scores.ndim - 1)]), all_but(op.given["target"], ())])]


@_rule("searchsorted")
def _searchsorted(op: Operation) -> Any:
    return op.aligned([all_but(op.first, [op.first.ndim - 1]), *(all_but(each, ()) for each in op.tensors[1:2])])

"""Joins the shares' outputs into the whole batch's."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from paramserver.protocol.tensors import numerics
from paramserver.shares import trees
from paramserver.shares.answers import Node
from paramserver.shares.compute import Computed
from paramserver.shares.doubt import Doubt, NotFinite
from paramserver.shares.following.sites import Keys
from paramserver.shares.following.tags import Layout
from paramserver.shares.joins import keys_of, name_of
from paramserver.shares.tolerance import Tolerance, close

Withhold = Callable[[Keys, Sequence[Any], Layout, Sequence[Tensor]], Tensor]
"""Joins an output of which some shares gave only the shape. It takes that tensor's index in each."""


def _is_leaf(node: Node) -> bool:
    return node.kind in ("tensor", "array") or (node.kind == "value" and type(node.value) in (int, float))


def _tensor(node: Node, tensors: Sequence[Tensor]) -> Tensor:
    if node.kind == "value":
        return torch.tensor(node.value, dtype=torch.float64 if type(node.value) is float else torch.int64, device="cpu")
    assert isinstance(node.value, int)
    return tensors[node.value]


def _form(node: Node) -> Any:
    if _is_leaf(node):
        return node.kind
    return node.kind, node.keys, len(node.children), type(node.value), node.value


def values(shares: Sequence[Computed]) -> list[Tensor]:
    """Of the reductions that were left for afterwards. The first share is the server's."""
    assert shares[0].joins
    return shares[0].joins.values([share.answer for share in shares], [share.tensors for share in shares])


def join(
    shares: Sequence[Computed],
    reduced: Sequence[Tensor],
    tolerance: Tolerance,
    *,
    finite: bool,
    withhold: Withhold | None = None,
) -> Any:
    """The first share's real output gives the containers their types.

    With `finite`, a result that is not finite raises NotFinite.
    """
    joining = _Joining(shares, reduced, tolerance, finite, withhold, {})
    return joining.visit((), shares[0].output, [share.answer.output for share in shares])


class _Joining(NamedTuple):
    """Not a recursive closure, whose cycle would keep the graph and the workers' activations until a collection."""

    shares: Sequence[Computed]
    reduced: Sequence[Tensor]
    tolerance: Tolerance
    finite: bool
    withhold: Withhold | None
    joined: dict[int, Tensor]
    """By the id of the first share's tensor. One that is returned twice stays one, with one gradient."""

    def visit(self, keys: Keys, template: Any, nodes: Sequence[Node]) -> Any:
        shares, first = self.shares, nodes[0]
        assert shares[0].joins
        how = shares[0].joins.outputs.get(keys)
        if how == "items" and all(node.kind == first.kind for node in nodes):
            like = next(iter(template), None)
            items = [_item(like, c, s.tensors) for node, s in zip(nodes, shares, strict=True) for c in node.children]
            return trees.rebuilt(template, items)
        if any(_form(each) != _form(first) for each in nodes):
            raise _unlike(keys)
        if _is_leaf(first):
            if isinstance(template, Tensor) and id(template) in self.joined:
                return self.joined[id(template)]
            own = _tensor(first, shares[0].tensors)
            parts = [_tensor(node, share.tensors) for node, share in zip(nodes, shares, strict=True)]
            if first.kind == "tensor" and any(n.value in s.excerpts for n, s in zip(nodes, shares, strict=True)):
                if not (self.withhold and isinstance(how, Layout)):
                    raise _unlike(keys)
                _refuse_other_shapes(keys, how, parts)
                return self.joined.setdefault(id(template), self.withhold(keys, [n.value for n in nodes], how, parts))
            # Under autocast, each kind of device has its own list of operations that give float32.
            parts = [
                part.to(own if part.is_floating_point() and own.is_floating_point() else own.device) for part in parts
            ]
            joined = self.joined[id(template)] = self._leaf(keys, how, parts)
            # An infinity in the server's own entries is the target's doing, as in masked logits.
            if (
                self.finite
                and not numerics.finite(joined)
                and (joined.numel() == 1 or joined.isnan().any() or numerics.finite(own))
            ):
                raise NotFinite(f"{name_of(keys)} was not finite")
            return _as(first, joined)
        if not first.children:
            return template
        inner = (trees.children(template, fields=True) or {}).values()
        return trees.rebuilt(
            template,
            [
                self.visit((*keys, key), part, [each.children[index] for each in nodes])
                for index, (key, part) in enumerate(zip(keys_of(first), inner, strict=True))
            ],
        )

    def _leaf(self, keys: Keys, how: Any, parts: Sequence[Tensor]) -> Tensor:
        first = parts[0]
        if isinstance(how, int):
            return self.reduced[how]
        if how == "sum":
            return sum(parts[1:], first)
        if not isinstance(how, Layout):
            slack = self.tolerance.values * (first.numel() == 1)
            if not all(close(part, first, self.tolerance.values, slack) for part in parts[1:]):
                raise _unlike(keys)
            return first
        _refuse_other_shapes(keys, how, parts)
        return how.joined(parts)


def _refuse_other_shapes(keys: Keys, how: Layout, parts: Sequence[Tensor]) -> None:
    rest = {(*part.shape[: how.dim], *part.shape[how.dim + 1 :], part.dtype) for part in parts}
    if len(rest) > 1 or any(part.ndim <= how.dim or part.shape[how.dim] % how.outer for part in parts):
        raise Doubt(f"{name_of(keys)} has another shape in each share", "Pad it to one size for all.", keys)


def _unlike(keys: Keys) -> Doubt:
    return Doubt(f"{name_of(keys)} is not the same in every share", "Return tensors, or do not read it.", keys)


def _as(node: Node, tensor: Tensor) -> Any:
    return tensor if node.kind == "tensor" else tensor.cpu().numpy()[()] if node.kind == "array" else tensor.item()


def _item(like: Any, node: Node, tensors: Sequence[Tensor]) -> Any:
    """One sample's item of a list, in the types of the server's own first item."""
    if node.kind == "value":
        return node.value
    if _is_leaf(node):
        tensor = _tensor(node, tensors)
        return _as(node, tensor.to(like.device) if isinstance(like, Tensor) else tensor)
    if node.kind == "constant":
        if repr(like) != node.value:
            raise Doubt("its output has items of a type that cannot be joined", "Return tensors and plain values.")
        return like
    parts = trees.children(like, fields=True) or {}
    if parts and not isinstance(like, list | np.ndarray) and list(parts) == list(keys_of(node)):
        return trees.rebuilt(like, [_item(p, c, tensors) for p, c in zip(parts.values(), node.children, strict=True)])
    if node.kind == "mapping" and parts and not all(type(key) in (str, int) for key in parts):
        raise Doubt("its output has mappings whose keys cannot be joined", "Use strings or integers as keys.")
    items = [_item(next(iter(parts.values()), None), child, tensors) for child in node.children]
    return (
        dict(zip(node.keys, items, strict=True))
        if node.kind == "mapping"
        else items
        if node.kind == "list"
        else tuple(items)
    )

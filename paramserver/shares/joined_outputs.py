"""Joins the shares' outputs into the whole batch's.

The check learns, for each output, every rule that fits. A call may use them only while they all give the same result.
When they part, it is Undecided, and checking that very batch rules some out. So no rule is ever guessed.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from paramserver.protocol.tensors import numerics
from paramserver.shares import keeping, trees
from paramserver.shares.answers import Node
from paramserver.shares.compute import Computed
from paramserver.shares.doubt import Doubt
from paramserver.shares.tolerance import Tolerance, close, norm

Path = tuple[Any, ...]
MIXES = "Keep whatever mixes the batch's samples outside the target, and check `dim`."
_COUNT = (
    "If it is a mean over something else, give its denominator with `count`. Or return each term of a sum apart, or a "
    "value for each sample."
)


class Undecided(Doubt):
    """The checks so far do not say how to join this call."""


class Mismatch(Doubt):
    """The check has shown that shares do not give what the whole batch gives."""


class NotFinite(Doubt):
    pass


class Rule(NamedTuple):
    name: str
    """along, items, same, sum, mean, loss or count."""
    dim: int = 0
    inner: int = 0
    """For a dimension that was flattened with earlier ones: the elements that follow the sample's index in it."""
    constants: tuple[bool, ...] | None = None
    """For a sum or a mean: which of its denominators do not depend on the batch. None if they vary in number."""


Rules = dict[Path, list[Rule]]


def name_of(path: Path) -> str:
    return "its output" + "".join(f"[{key!r}]" for key in path)


def _is_number(node: Node) -> bool:
    return node.kind == "value" and type(node.value) in (int, float)


def _is_leaf(node: Node) -> bool:
    return node.kind in ("tensor", "array") or _is_number(node)


def _tensor(node: Node, tensors: Sequence[Tensor]) -> Tensor:
    if node.kind == "value":
        return torch.tensor(node.value, dtype=torch.float64 if type(node.value) is float else torch.int64, device="cpu")
    assert isinstance(node.value, int)
    return tensors[node.value]


def _form(node: Node) -> Any:
    if _is_leaf(node):
        return node.kind
    return node.kind, node.keys, len(node.children), type(node.value), node.value


def _keys(node: Node) -> Sequence[Any]:
    return node.keys or range(len(node.children))


def _proportional(denominators: Sequence[float], sizes: Sequence[int]) -> bool:
    return all(
        math.isclose(each * sizes[0], denominators[0] * size) for each, size in zip(denominators, sizes, strict=True)
    )


class _Leaf:
    """One tensor or number of the output, in every share."""

    def __init__(
        self, nodes: Sequence[Node], shares: Sequence[Computed], names: Sequence[Any], tolerance: float
    ) -> None:
        self.nodes, self.sizes, self._tolerance = nodes, [share.size for share in shares], tolerance
        own = _tensor(nodes[0], shares[0].tensors)
        self.values = [_tensor(node, share.tensors).to(own.device) for node, share in zip(nodes, shares, strict=True)]
        self.is_scalar = all(value.numel() == 1 and value.shape == own.shape for value in self.values)
        self.differentiable = any(value.requires_grad for value in self.values)
        self.named = isinstance(shares[0].counts, Mapping)
        counts = [_count(share.counts, names) for share in shares]
        self.counts = None if None in counts else [each or 0.0 for each in counts]

    def form(self, rule: Rule) -> Any:
        """Equal for two rules that join these shares in the same way. None if the rule does not apply to them."""
        first = self.values[0]
        if rule.name == "along":
            rest = {(*value.shape[: rule.dim], *value.shape[rule.dim + 1 :]) for value in self.values}
            if len(rest) > 1 or any(value.ndim <= rule.dim or value.dtype != first.dtype for value in self.values):
                return None
            if not rule.inner:
                return rule.dim, 1
            outer = {
                value.shape[rule.dim] / size / rule.inner for value, size in zip(self.values, self.sizes, strict=True)
            }
            return (rule.dim, int(min(outer))) if len(outer) == 1 and min(outer).is_integer() else None
        if rule.name == "same":
            if not all(close(value, first, self._tolerance) for value in self.values[1:]):
                return None
            return self._fractions(self.sizes) if self.is_scalar else "same"
        if not self.is_scalar or first.dtype == torch.bool:
            return None
        if rule.name == "loss":
            losses = all(node.is_loss and len(node.denominators) == 1 for node in self.nodes)
            return self._fractions([node.denominators[0] for node in self.nodes]) if losses else None
        if rule.name == "count":
            return self.counts and self._fractions(self.counts)
        if not self._divides_by_samples(rule.constants):
            return None
        return [1.0] * len(self.sizes) if rule.name == "sum" else self._fractions(self.sizes)

    @staticmethod
    def _fractions(counts: Sequence[float]) -> list[float]:
        """With nothing counted anywhere, every share has the whole batch's value, which is usually NaN."""
        total = sum(counts)
        return [each / total if total else 1 / len(counts) for each in counts]

    def _divides_by_samples(self, constants: tuple[bool, ...] | None) -> bool:
        if constants is None:
            return True
        if len({len(node.denominators) for node in self.nodes}) > 1:
            return False
        columns = list(zip(*(node.denominators for node in self.nodes), strict=True))
        # Compiled code may show fewer divisions than the check saw.
        flags = constants if len(constants) == len(columns) else [len(set(column)) == 1 for column in columns]
        return all(
            math.isclose(min(column), max(column), rel_tol=self._tolerance)
            if constant
            else _proportional(column, self.sizes)
            for column, constant in zip(columns, flags, strict=True)
        )

    def joined(self, rule: Rule, form: Any) -> Tensor:
        first = self.values[0]
        if rule.name == "along":
            dim, outer = form
            if outer == 1:
                return torch.cat(self.values, dim)
            unflattened = [torch.unflatten(value, dim, (outer, -1)) for value in self.values]
            return torch.cat(unflattened, dim + 1).flatten(dim, dim + 1)
        if rule.name == "same" and not (self.is_scalar and self.differentiable):
            return first
        if rule.name == "sum":
            return sum(self.values[1:], first)
        wide = torch.promote_types(first.dtype, torch.float32 if first.is_floating_point() else torch.float64)
        # A share in which nothing counts has no value, and gets no gradient.
        terms = [value.to(wide) * weight for value, weight in zip(self.values, form, strict=True) if weight]
        mean: Tensor = sum(terms[1:], terms[0])
        return mean.to(first.dtype) if first.is_floating_point() else mean

    def agree(self, rules: Sequence[Rule], forms: Sequence[Any]) -> bool:
        if all(_same_form(form, forms[0]) for form in forms[1:]):
            return True
        if self.differentiable:
            return False
        first, *others = (self.joined(rule, form) for rule, form in zip(rules, forms, strict=True))
        return all(other.shape == first.shape and bool((other == first).all()) for other in others)


def _same_form(one: Any, other: Any) -> bool:
    if isinstance(one, list) and isinstance(other, list):
        return all(map(math.isclose, one, other))
    return bool(one == other)


def _count(counts: float | Mapping[Any, float] | None, names: Sequence[Any]) -> float | None:
    return next((counts[name] for name in names if name in counts), None) if isinstance(counts, Mapping) else counts


def _inner_names(template: Any, index: int, names: Sequence[Any]) -> list[Any]:
    """How `count` may name an output: by its own key, or by that of anything around it."""
    return [*keeping.names(template, list(trees.children(template, fields=True) or ()), index), *names]


def _candidates(leaf: _Leaf, node: Node, whole: Tensor) -> Iterator[Rule]:
    for dim, length in enumerate(whole.shape):
        yield Rule("along", dim)
        if (each := length // sum(leaf.sizes)) > 1:
            yield from (Rule("along", dim, inner) for inner in range(1, each + 1) if each % inner == 0)
    if leaf.counts is not None:
        yield Rule("count")
        if leaf.named and leaf.is_scalar:
            return
    if all(torch.equal(value, leaf.values[0]) for value in leaf.values) or not leaf.is_scalar:
        yield Rule("same")
    constants = None
    if all(len(each.denominators) == len(node.denominators) for each in leaf.nodes):
        columns = zip(node.denominators, *(each.denominators for each in leaf.nodes), strict=True)
        constants = tuple(math.isclose(min(column), max(column)) for column in columns)
    yield Rule("loss") if node.is_loss else Rule("mean", constants=constants)
    yield Rule("sum", constants=constants)


def learn(whole: Computed, shares: Sequence[Computed], tolerance: Tolerance) -> Rules:
    """The rules by which these shares' outputs give the whole's."""
    rules: Rules = {}

    def visit(path: Path, names: Sequence[Any], template: Any, node: Node, nodes: Sequence[Node]) -> None:
        if (
            node.kind in ("list", "tuple")
            and len(node.children) == whole.size
            and all(
                each.kind == node.kind and len(each.children) == s.size for each, s in zip(nodes, shares, strict=True)
            )
        ):
            rules[path] = [Rule("items")]
            return
        if any(_form(each) != _form(node) for each in nodes):
            raise Mismatch(
                f"{name_of(path)} is not the same in every share", "Return tensors, or leave it out with `keep`."
            )
        if _is_leaf(node):
            rules[path] = _fitting(path, _Leaf(nodes, shares, names, tolerance.values), node, whole, tolerance)
        for index, (key, part) in enumerate(zip(_keys(node), _parts(template), strict=False)):
            inner = [each.children[index] for each in nodes]
            visit((*path, key), _inner_names(template, index, names), part, node.children[index], inner)

    with torch.no_grad():
        visit((), (), whole.output, whole.answer.output, [share.answer.output for share in shares])
    counted = [path for path, fitting in rules.items() if Rule("count") in fitting]
    if len(counted) == 1:
        rules[counted[0]] = [Rule("count")]
    return rules


def _fitting(path: Path, leaf: _Leaf, node: Node, whole: Computed, tolerance: Tolerance) -> list[Rule]:
    expected = _tensor(node, whole.tensors)
    if expected.isnan().any() or (leaf.is_scalar and not numerics.finite(expected)):
        raise NotFinite(f"{name_of(path)} was not finite")
    # A mean near zero is a difference of larger numbers, and has their rounding errors.
    slack = tolerance.values * max(map(norm, leaf.values)) if leaf.is_scalar else 0.0
    fitting = [
        rule
        for rule in _candidates(leaf, node, expected)
        if (form := leaf.form(rule)) is not None and close(leaf.joined(rule, form), expected, tolerance.values, slack)
    ]
    if len(fitting) > 1 and not leaf.is_scalar and expected.is_floating_point():
        # Entries that are all much alike, as an untrained model's logits are, fit in any order. One fits far better.
        gaps = [norm(leaf.joined(rule, leaf.form(rule)) - expected) for rule in fitting]
        rounding = 10 * min(gaps) + tolerance.values / 100 * norm(expected)
        return [rule for rule, gap in zip(fitting, gaps, strict=True) if gap <= rounding]
    if fitting:
        return fitting
    if not leaf.is_scalar or expected.numel() > 1:
        raise Mismatch(f"{name_of(path)} for a sample depends on the other samples, or has no entry for each", MIXES)
    if leaf.counts is not None:
        raise Mismatch(f"{name_of(path)} is not a mean over what `count` gives", f"Correct `count`. {MIXES}")
    if node.is_loss:
        raise Mismatch(f"the loss in {name_of(path)} depends on which samples are together", MIXES)
    raise Mismatch(f"{name_of(path)} is neither a sum nor a mean over samples", _COUNT)


def _parts(template: Any) -> list[Any]:
    return list((trees.children(template, fields=True) or {}).values())


def join(shares: Sequence[Computed], rules: Rules, tolerance: Tolerance, *, finite: bool) -> Any:
    """The first share is the server's, whose real output gives the containers their types.

    With `finite`, a result that is not finite raises NotFinite.
    """
    joining = _Joining(shares, rules, tolerance, finite, {})
    return joining.visit((), (), shares[0].output, [share.answer.output for share in shares])


class _Joining(NamedTuple):
    """Not a recursive closure, whose cycle would keep the graph and the workers' activations until a collection."""

    shares: Sequence[Computed]
    rules: Rules
    tolerance: Tolerance
    finite: bool
    joined: dict[int, Tensor]
    """By the id of the first share's tensor. One that is returned twice stays one, with one gradient."""

    def visit(self, path: Path, names: Sequence[Any], template: Any, nodes: Sequence[Node]) -> Any:
        shares, rules, tolerance, finite, earlier = self
        first = nodes[0]
        if rules.get(path) == [Rule("items")]:
            if any(len(node.children) != share.size for node, share in zip(nodes, shares, strict=True)):
                raise Undecided(f"{name_of(path)} no longer has an item for each sample", MIXES)
            like = template[0]
            items = [_item(like, c, s.tensors) for node, s in zip(nodes, shares, strict=True) for c in node.children]
            return trees.rebuilt(template, items)
        if any(_form(each) != _form(first) for each in nodes):
            raise Doubt(
                f"{name_of(path)} is not the same in every share", "Return tensors, or leave it out with `keep`."
            )
        if _is_leaf(first):
            leaf = _Leaf(nodes, shares, names, tolerance.values)
            joined = _join_leaf(path, leaf, rules.get(path, []))
            # An infinity in the server's own entries is the target's doing, as in masked logits.
            if (
                finite
                and not numerics.finite(joined)
                and (leaf.is_scalar or joined.isnan().any() or numerics.finite(leaf.values[0]))
            ):
                raise NotFinite(f"{name_of(path)} was not finite")
            if joined.requires_grad and (twin := earlier.setdefault(id(template), joined)) is not joined:
                return twin if torch.equal(twin, joined) else joined
            return _as(first, joined)
        if not first.children:
            return template
        parts = [
            self.visit(
                (*path, key), _inner_names(template, index, names), part, [each.children[index] for each in nodes]
            )
            for index, (key, part) in enumerate(zip(_keys(first), _parts(template), strict=True))
        ]
        return trees.rebuilt(template, parts)


def _join_leaf(path: Path, leaf: _Leaf, rules: Sequence[Rule]) -> Tensor:
    forms = [leaf.form(rule) for rule in rules]
    if rules and None not in forms and leaf.agree(rules, forms):
        return leaf.joined(rules[0], forms[0])
    if leaf.is_scalar and rules and all(rule.name == "mean" for rule in rules):
        raise Doubt(f"{name_of(path)} is a mean whose denominator is not the number of samples", _COUNT)
    if leaf.is_scalar:
        raise Undecided(f"the check cannot tell whether {name_of(path)} is a sum or a mean", _COUNT)
    if len(rules) == 1 and rules[0].name == "along":
        raise Doubt(f"{name_of(path)} has another shape in each share", "Pad it to a size that is the same for all.")
    raise Undecided(f"the check cannot tell where the samples are in {name_of(path)}", "Return it unflattened.")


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
    if parts and not isinstance(like, list | np.ndarray) and list(parts) == list(_keys(node)):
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


def detached(output: Any) -> Any:
    """The same containers, without the graph."""
    return trees.mapped(output, lambda leaf: leaf.detach() if isinstance(leaf, Tensor) else leaf)

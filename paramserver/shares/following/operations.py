"""One of torch's own operations, as the rules see it, and the ways in which it can cross the batch."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from paramserver.protocol.tensors import internals
from paramserver.shares.following.tags import Layout, Rows
from paramserver.shares.following.torch_calls import tensors_in

SUMMED: Any = type("Summed", (), {})()
"""In place of a dimension that is summed over, and of the tag of such a result."""

Labels = Sequence[int | None]
"""For each dimension of an operand: the result's that it becomes, SUMMED, or None if its entries are mixed."""


class Stop(BaseException):
    """The function must not go on as it is. It is no Exception, so that torch's Python code cannot swallow it."""


class Crosses(Stop):
    """It reads across samples in a way that no exchange makes up for."""


class Reduces(Stop):
    """Its result needs every sample, and has no entry for each."""

    def __init__(self, operation: "Operation") -> None:
        self.name = operation.name
        self.given: dict[str, Any] = {
            k: v.dtype if isinstance(v, Tensor) else v for k, v in operation.given.items() if _small(v)
        }
        """Its arguments, with a dtype for each tensor."""


class LooksUp(Stop):
    """Each sample picks rows of its first operand by their places in the whole batch."""


class WouldDraw(Stop):
    pass


def _small(value: Any) -> bool:
    return isinstance(value, Tensor) or not any(True for _ in tensors_in(value))


@functools.cache
def _about(func: Any) -> tuple[str, dict[str, Any], bool]:
    name = func.overloadpacket.__name__
    return name if name.endswith("__") else name.removesuffix("_"), internals.defaults(func), internals.mutates(func)


class Operation:
    def __init__(self, func: Any, args: Any, kwargs: Any, tag: Callable[[Tensor], Any]) -> None:
        self.func, self.args, self.kwargs, self.tag = func, args, kwargs, tag
        self.name, defaults, self.mutates = _about(func)
        self.given: dict[str, Any] = defaults | dict(zip(defaults, args, strict=False)) | kwargs
        self.tensors = list(tensors_in([*args, *kwargs.values()]))

    @functools.cached_property
    def result(self) -> Any:
        """A rule asks for it only where the operation changes nothing."""
        return self.func(*self.args, **self.kwargs)

    @property
    def first(self) -> Tensor:
        return self.tensors[0]

    @property
    def layout(self) -> Layout:
        """Of the first operand, which must be the only one with samples."""
        if not isinstance(layout := self.tag(self.first), Layout) or any(map(self.tag, self.tensors[1:])):
            raise Crosses
        return layout

    @property
    def draws(self) -> bool:
        if torch.Tag.nondeterministic_seeded not in self.func.tags:
            return False
        rate = self.given.get("dropout_p", self.given.get("dropout", 1))
        return bool(rate) and self.given.get("train", self.given.get("training")) is not False

    def dims(self, ndim: int) -> set[int]:
        """Those that it works along. With none named, all."""
        named = next((self.given[key] for key in ("dim", "dims", "dimension") if key in self.given), None)
        return {dim % max(ndim, 1) for dim in ([named] if isinstance(named, int) else named or range(ndim))}

    def aligned(self, operands: Iterable[tuple[Tensor | None, Labels]]) -> Any:
        """The layout that these operands agree on, or SUMMED. No other operand may have samples."""
        found, size, named = None, 0, set()
        for tensor, labels in operands:
            if tensor is None or (layout := self.tag(tensor)) is None:
                continue
            named.add(id(tensor))
            if (label := labels[layout.dim]) is None:
                raise Crosses
            if found is None:
                found, size = layout.at(label), tensor.shape[layout.dim]
            elif size == tensor.shape[layout.dim]:
                found = paired(found, layout.at(label))
            else:
                raise Crosses
        if found is None or any(self.tag(each) and id(each) not in named for each in self.tensors):
            raise Crosses
        if found.dim is SUMMED:
            return SUMMED
        if not self.mutates and next(tensors_in(self.result)).shape[found.dim] != size:
            raise Crosses
        return found


def paired(one: Layout, other: Layout) -> Layout:
    """Of two tensors with equally many rows, which are taken row by row."""
    one, other = one._replace(positions=None), other._replace(positions=None)
    if one == other:
        return one
    if one.dim == other.dim and one.in_order and other.in_order and (one.rows or other.rows):
        return Layout(one.dim, rows=Rows.RAGGED)
    raise Crosses


def broadcast(tensor: Tensor | None, ndim: int, mixed: int = 0) -> tuple[Tensor | None, Labels]:
    """An operand of a result with `ndim` dimensions, whose last few may be mixed."""
    own = 0 if tensor is None else tensor.ndim
    return tensor, [dim if dim < ndim - mixed else None for dim in range(ndim - own, ndim)]


def all_but(tensor: Tensor | None, dims: Iterable[int]) -> tuple[Tensor | None, Labels]:
    mixed = set(dims)
    return tensor, [None if dim in mixed else dim for dim in range(0 if tensor is None else tensor.ndim)]

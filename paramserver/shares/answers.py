"""What a share gives back, as tensors and plain values. A worker's is decoded into these types and no others."""

import operator
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
import torch
from torch import Tensor

from paramserver.protocol.messages import Shape
from paramserver.protocol.tensors.buckets import NAMES
from paramserver.shares import tolerance, trees
from paramserver.shares.doubt import Doubt, Feasible
from paramserver.shares.watch import is_dense

Index = Annotated[int, msgspec.Meta(ge=0)]
_BINS = 61
"""A prime, so that the bins of a sketch do not line up with a tensor's rows."""


class Opaque:
    """Stands in a share's output for what cannot be joined."""

    def __init__(self, value: Any, kind: type | None = None) -> None:
        self.value, self.kind = value, kind or type(value)

    def __repr__(self) -> str:
        return "<left out>"


class Node(msgspec.Struct, array_like=True):
    kind: Literal["tensor", "array", "value", "list", "tuple", "mapping", "constant"]
    value: bool | int | float | str | None = None
    """For a tensor or an array, its index among the answer's tensors. For a constant, its repr."""
    keys: list[str | int] = []
    children: list["Node"] = []
    differentiable: bool = False


class Digest(msgspec.Struct, array_like=True):
    """Enough of a value to tell whether another share came to the same one."""

    text: str
    sketches: list[list[float]]


class PieceResult(msgspec.Struct, array_like=True):
    output: Node
    summaries: list[Node]
    """Of the reductions that are joined afterwards, and then the other tensors that go into those. For a whole call,
    the new values of `buffers`, and then the states of the generators in `drawn`."""
    path: dict[int, tuple[int, float, bool]]
    """As the follower noted it."""
    buffers: list[str]
    """Those that changed."""
    changes: dict[str, Digest]
    """Whatever else did."""
    drawn: list[Index]
    """The generators that were drawn from."""
    made_differentiable: list[Index]
    reached: list[Index] = []
    """The target's tensors, followed by the inputs, that the outputs' graph leads to."""
    sketches: dict[Index, list[float]] = {}
    """In a trial, of the gradients, numbered in the same way."""
    withheld: dict[Index, Shape] = {}
    """The shapes of the tensors of which only an excerpt comes."""
    tensors: Index = 0
    """How many of the reply's tensors are this answer's."""


class Reply(msgspec.Struct, array_like=True):
    answers: list[PieceResult]
    """One for each piece of the share."""
    doubt: tuple[str, str] | None = None
    device_type: str = "cpu"
    versions: list[str] = []
    """In a trial, the packages whose versions differ from the server's."""
    draws_on_cpu: bool = False
    """Its device would draw other numbers than the server's."""


class Places(msgspec.Struct, array_like=True):
    """Describes the gradients of backward, both ways."""

    places: list[tuple[Index, Index]]
    """For each, the piece and an index. To a worker that is an output's, and from one it is as in `reached`."""
    retain: bool = False
    changed: bool = False
    """The weights have, since forward."""


def is_plain(value: Any) -> bool:
    """Whether it is a leaf that `describe` takes."""
    if isinstance(value, Tensor):
        return is_dense(value) and value.dtype in NAMES
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biufc"
    return value is None or type(value) in (bool, int, float, str) or isinstance(value, Opaque | bytes | torch.dtype)


def describe(value: Any, tensors: list[Tensor], name: str = "its output") -> Node:
    """Appends the value's tensors to `tensors`."""
    if is_plain(value):
        if isinstance(value, Tensor):
            tensors.append(value)
            return Node("tensor", len(tensors) - 1, differentiable=value.requires_grad)
        if isinstance(value, np.ndarray | np.generic):
            tensors.append(torch.from_numpy(np.array(value)))
            return Node("array", len(tensors) - 1)
        return (
            Node("constant", repr(value)) if isinstance(value, Opaque | bytes | torch.dtype) else Node("value", value)
        )
    if (parts := trees.children(value, fields=True)) is None:
        remedy = "Return only tensors and plain values, or do not read it."
        if "cache" in type(value).__name__.lower():
            remedy = Feasible("Pass use_cache=False, or do not read it.")
        raise Doubt(f"{name} is a {type(value).__name__}, which cannot be joined from shares", remedy)
    inner = [describe(each, tensors, f"{name}[{key!r}]") for key, each in parts.items()]
    if isinstance(value, list | tuple):
        return Node("list" if isinstance(value, list) else "tuple", children=inner)
    return Node("mapping", keys=[key if type(key) in (str, int) else repr(key) for key in parts], children=inner)


def sketch(tensor: Tensor) -> list[float]:
    """Its norm, and then sums of its elements, which stand for it where two machines' results are compared."""
    flat = tolerance.flat(tensor)
    flat = flat if flat.dtype == torch.float64 else flat.float()
    rows, rest = divmod(flat.numel(), _BINS)
    sums = flat[rows * _BINS :].tolist()
    if rows:
        whole = flat[: rows * _BINS].view(rows, _BINS).sum(0).tolist()
        sums = [*map(operator.add, whole, sums), *whole[rest:]]
    return [float(torch.linalg.vector_norm(flat)), *sums]


def digest(value: Any, found: list[Tensor]) -> Digest:
    """Appends the value's tensors to `found`."""
    tensors: list[Tensor] = []
    node = describe(value, tensors)
    found += tensors
    return Digest(f"{node} {[tuple(each.shape) for each in tensors]}", [sketch(each) for each in tensors])

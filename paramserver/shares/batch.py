"""Finds the batch in a call's arguments, and cuts it."""

import inspect
import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from paramserver.protocol.errors import UsageError
from paramserver.shares import pickling, trees, written
from paramserver.shares.compute import Piece, device_of
from paramserver.shares.doubt import ACCUMULATE, Doubt, Feasible, NotFinite, Raised, TooSmall, Unready
from paramserver.shares.following.tags import Layout, Own, Tag
from paramserver.shares.reachable import State
from paramserver.shares.watch import is_dense

T = TypeVar("T")
Cut = int | tuple["Cut", ...] | None
"""The dimension along which a value is cut, a Cut for each of its parts, or None if it goes whole."""

_NO_BATCH = "no argument has a batch to cut along `dim`"
_PASS_ONE = Feasible("Pass the batch as a tensor, an array or a list, alone or in tuples and dicts, or set `dim`.")
_GRAPH = (
    "an argument numbers the rows of the whole batch, as a graph's edges do, so that no share can do without the others"
)


class Batch:
    def __init__(self, roots: dict[str, Any], dims: Any, size: int, *, by_item: bool = False) -> None:
        """`by_item` takes each item of a list or tuple for a sample, whatever tensors it has."""
        self.roots, self.size, self.by_item = roots, size, by_item
        self._cut = self._find(roots, dims)

    @classmethod
    def readings(cls, args: Sequence[Any], kwargs: dict[str, Any], dim: Any, function: Any) -> list["Batch"]:
        """The likelier first. A list of tensors may be several inputs, or one image for each sample."""
        roots = {"args": tuple(args), "kwargs": kwargs}
        plain = trees.children(dim) is None
        dims = {"args": dim, "kwargs": dim} if plain else _by_argument(dim, args, kwargs, function)
        found = [] if (size := _first_size(roots, dims)) is None else [cls(roots, dims, size)]
        if (items := _first_length(roots, dims, roots["args"])) is not None:
            other = cls(roots, dims, items, by_item=True)
            found += [other] * (not found or other._may_replace(found[0]))
        return sorted(found, key=lambda each: (not each._has_images(), len(each._uncut()))) if len(found) > 1 else found

    @classmethod
    def whole(cls, args: Sequence[Any], kwargs: dict[str, Any], size: int) -> "Batch":
        """For a call that is not cut, however its samples are arranged."""
        return cls({"args": tuple(args), "kwargs": kwargs}, None, max(1, size))

    def _find(self, value: Any, dim: Any) -> Cut:
        if dim is None:
            return None
        if isinstance(value, Tensor | np.ndarray):
            along = _along(value, dim)
            return along if along is not None and value.shape[along] == self.size else None
        if (parts := _parts(value, dim)) is None:
            return None
        if _is_sequence(value) and len(value) == self.size and trees.children(dim) is None:
            # With two samples, [x, y] has an item for each sample too. Its tensors decide.
            arrays = [each for each in trees.leaves(value) if isinstance(each, Tensor | np.ndarray)]
            nested = arrays and all(self._find(each, dim) is not None for each in arrays)
            texts = all(isinstance(each, str) for each in value)
            of_samples = (self.by_item and arrays) or (not nested and (isinstance(value, list) or texts))
            if of_samples and value is not self.roots["args"]:
                return 0
        inner = tuple(self._find(*part) for part in parts)
        return inner if any(each is not None for each in inner) else None

    def _uncut(self) -> list[Any]:
        return [each for each in _whole(self.roots, self._cut) if isinstance(each, Tensor | np.ndarray) and each.ndim]

    def _has_images(self) -> bool:
        """One in each item of a list. Their channels would pass for a batch."""
        first = next((each for each in trees.leaves(self.roots) if isinstance(each, Tensor)), None)
        return self.by_item and first is not None and first.ndim == 3 and len(first) in (1, 3) and self.size > 1

    def _may_replace(self, other: "Batch") -> bool:
        """It is another reading, which cuts the first tensor too, and no fewer."""
        first, uncut = (
            next((each for each in trees.leaves(self.roots) if isinstance(each, Tensor)), None),
            self._uncut(),
        )
        differs = (self.size, self._cut) != (other.size, other._cut)
        return differs and len(uncut) <= len(other._uncut()) and not any(each is first for each in uncut)

    def numbers_its_rows(self) -> bool:
        """Whether a tensor that goes whole looks like places in the batch, as a graph's edges are."""
        indices = [t for t in self._uncut() if isinstance(t, Tensor) and is_dense(t) and t.dtype == torch.int64]
        return any(each.numel() and each.min() >= 0 and self.size / 2 <= each.max() < self.size for each in indices)

    @property
    def device(self) -> torch.device:
        return device_of(each for each in trees.leaves(self.roots) if isinstance(each, Tensor))

    def sample_size(self) -> float:
        """The elements of one sample in all that is cut, such as its tokens or pixels."""
        return max(1.0, _elements(self.roots, self._cut or 0) / self.size)

    def kind(self) -> object:
        """The structure of the arguments, and the switches among them."""
        return _kind(self.roots, self._cut)

    def modules(self) -> list[nn.Module]:
        """Those among the arguments, such as a decorated method's `self`. They are held like the target."""
        return [each for each in _whole(self.roots, self._cut) if isinstance(each, nn.Module)]

    def piece(self, samples: range | list[int], known: Container[int]) -> Piece:
        roots = written.apart(_take(self.roots, self._cut, samples, {}), known)
        state = State(roots, known)
        place = samples.start if isinstance(samples, range) else 0
        inputs, tags = [tensor for tensor in state.tensors if pickling.travels(tensor)], dict(_tags(roots, self._cut))
        return Piece(place, len(samples), state, inputs, [tags.get(id(tensor)) for tensor in inputs])

    @property
    def has_python_samples(self) -> bool:
        """Some are in a list or an array, where what the target does with them cannot be followed."""
        return any(not isinstance(value, Tensor) for value, _ in _cut_values(self.roots, self._cut))

    @property
    def has_tensors_that_need_gradients(self) -> bool:
        return any(isinstance(each, Tensor) and each.requires_grad for each in trees.leaves(self.roots, fields=True))

    def require_gradients(self, piece: Piece, inputs: Sequence[int]) -> None:
        """Do to the caller's tensors what the target did to a piece's, with `requires_grad_`."""
        wanted = {id(piece.inputs[index]) for index in inputs}
        for given, taken in _pairs(self.roots, piece.arguments.roots, self._cut):
            if id(taken) in wanted:
                given.requires_grad_()


def function_of(target: Any) -> Any:
    """The one whose signature names a call's arguments."""
    return target.forward if isinstance(target, nn.Module) else target


def likeliest_device(readings: Sequence[Batch]) -> torch.device:
    return readings[0].device if readings else torch.device("cpu")


def first_that_serves(readings: Sequence[Batch], use: Callable[[Batch], T]) -> T:
    """If none does, it raises the Doubt about the likeliest."""
    doubts: list[Doubt] = []
    for batch in readings:
        try:
            return use(batch)
        except Doubt as doubt:
            if isinstance(doubt, Unready | NotFinite) and not isinstance(doubt, TooSmall):
                raise
            of_a_graph = isinstance(doubt, Raised) and batch.numbers_its_rows()
            doubts.append(Doubt(_GRAPH, ACCUMULATE) if of_a_graph else doubt.bare())
    raise doubts[0] if doubts else Doubt(_NO_BATCH, _PASS_ONE)


def _by_argument(dim: Any, args: Sequence[Any], kwargs: Mapping[str, Any], function: Callable[..., Any]) -> Any:
    """A tree of dimensions goes by position or by name, however the call passes each argument."""
    try:
        parameters = inspect.signature(function).parameters.values()
        names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    except (TypeError, ValueError):
        names = []
    if isinstance(dim, Mapping):
        if len(args) == 1 and isinstance(args[0], Mapping) and not set(dim) & {*names, *kwargs}:
            return {"args": (dim,), "kwargs": None}
        if not set(dim) & {*names[: len(args)], *kwargs}:
            raise UsageError(f"dim={dim!r} names none of this call's arguments: {[*names[: len(args)], *kwargs]}.")
        return {"args": tuple(dim.get(name) for name in (*names, *[None] * len(args))[: len(args)]), "kwargs": dim}
    if len(dim) < len(args) or len(dim) > max(len(args), len(names)):
        raise UsageError(
            f"dim={dim!r} has {len(dim)} entries, and the call has {len(args)} positional arguments. "
            "Give one for each, with None for an argument that goes whole."
        )
    return {"args": tuple(dim[: len(args)]), "kwargs": dict(zip(names, dim, strict=False))}


def _parts(value: Any, dim: Any) -> list[tuple[Any, Any]] | None:
    """A container's parts, each with its dimension or its tree of them."""
    parts, dims = trees.children(value), trees.children(dim)
    if parts is None or dims is None:
        return (parts and [(part, dim) for part in parts.values()]) or None
    if isinstance(value, Mapping) != isinstance(dim, Mapping) or (
        not isinstance(dim, Mapping) and len(dims) != len(parts)
    ):
        raise UsageError(f"{dim!r} in `dim` is not shaped like its argument, a {type(value).__name__} of {len(parts)}.")
    return [(part, dims.get(key)) for key, part in parts.items()]


def _along(array: Any, dim: Any) -> int | None:
    if trees.children(dim) is not None:
        raise UsageError(f"{dim!r} in `dim` is not shaped like its argument, which is one tensor. Give it one number.")
    if isinstance(array, Tensor) and not is_dense(array):
        return None
    return int(dim % array.ndim) if -array.ndim <= dim < array.ndim else None


def _first_size(roots: Any, dims: Any) -> int | None:
    """Of the first tensor. With no tensor, of the first array, or else the first list."""
    found: dict[type, int] = {}
    pending = [(roots, dims)]
    while pending and Tensor not in found:
        value, dim = pending.pop()
        if dim is None:
            continue
        if isinstance(value, Tensor | np.ndarray):
            if (along := _along(value, dim)) is not None:
                found.setdefault(Tensor if isinstance(value, Tensor) else np.ndarray, value.shape[along])
        elif parts := _parts(value, dim):
            if isinstance(value, list):
                found.setdefault(list, len(value))
            pending += reversed(parts)
    return next((found[kind] for kind in (Tensor, np.ndarray, list) if kind in found), None)


def _first_length(value: Any, dim: Any, args: object) -> int | None:
    """Of the first list or tuple whose items are alike in type, and hold tensors or arrays."""
    if dim is None or isinstance(value, Tensor):
        return None
    if dim == 0 and _is_sequence(value) and value is not args and len(set(map(type, value))) == 1:
        # A pair of lists is the images and their targets.
        pair = len(value) == 2 and isinstance(value[0], list | tuple) and len(value[0]) == len(value[1])
        if not pair and any(isinstance(each, Tensor | np.ndarray) for each in trees.leaves(value[0])):
            return len(value)
    lengths = (_first_length(part, inner, args) for part, inner in _parts(value, dim) or ())
    return next((each for each in lengths if each is not None), None)


def _is_sequence(value: Any) -> bool:
    """Its items may be samples. Those of a named tuple, such as a PackedSequence, are fields."""
    return isinstance(value, list) or type(value) is tuple


def _values(container: Any) -> list[Any]:
    return list((trees.children(container) or {}).values())


def _elements(value: Any, cut: Cut) -> int:
    if isinstance(cut, tuple):
        return sum(_elements(part, inner) for part, inner in zip(_values(value), cut, strict=True))
    leaves = () if cut is None else trees.leaves(value)
    return sum(
        len(each) if isinstance(each, str) else math.prod(each.shape) if isinstance(each, Tensor | np.ndarray) else 1
        for each in leaves
    )


def _whole(value: Any, cut: Cut) -> Iterator[Any]:
    if cut is None:
        yield from trees.leaves(value)
    elif isinstance(cut, tuple):
        for part, inner in zip(_values(value), cut, strict=True):
            yield from _whole(part, inner)


def _cut_values(value: Any, cut: Cut) -> Iterator[tuple[Any, int]]:
    if isinstance(cut, tuple):
        for part, inner in zip(_values(value), cut, strict=True):
            yield from _cut_values(part, inner)
    elif cut is not None:
        yield value, cut


def _tags(roots: Any, cut: Cut) -> Iterator[tuple[int, Tag]]:
    """By the id of each tensor that was cut, or that is in an item of a list that was."""
    for value, dim in _cut_values(roots, cut):
        if isinstance(value, Tensor):
            yield id(value), Layout(dim)
        elif not isinstance(value, np.ndarray) and not all(type(item) is str for item in value):
            for sample, item in enumerate(value):
                yield from ((id(each), Own(frozenset([sample]))) for each in State({"": item}).tensors)


def _pairs(given: Any, taken: Any, cut: Cut) -> Iterator[tuple[Any, Any]]:
    if isinstance(cut, tuple):
        for parts in zip(_values(given), _values(taken), cut, strict=True):
            yield from _pairs(*parts)
    elif isinstance(given, Tensor):
        yield given, taken


def _kind(value: Any, cut: Cut) -> object:
    if isinstance(value, Tensor):
        return cut, value.ndim, value.dtype, value.requires_grad
    if isinstance(cut, int):
        return cut, type(value)
    if (parts := trees.children(value)) is not None:
        if cut is None and isinstance(value, list | tuple):
            return frozenset(_kind(part, None) for part in value)
        cuts = cut or [None] * len(parts)
        return tuple((key, _kind(part, inner)) for (key, part), inner in zip(parts.items(), cuts, strict=True))
    return value if isinstance(value, bool) else type(value)


def _take(value: Any, cut: Cut, samples: range | list[int], taken: dict[tuple[int, int], Any]) -> Any:
    if cut is None:
        return value
    if isinstance(cut, tuple):
        parts = zip(_values(value), cut, strict=True)
        return trees.rebuilt(value, [_take(part, inner, samples, taken) for part, inner in parts])
    # An argument that is given twice stays one object, which attention layers test for.
    if (id(value), cut) not in taken:
        taken[id(value), cut] = _select(value, cut, samples)
    return taken[id(value), cut]


def _select(value: Any, dim: int, samples: range | list[int]) -> Any:
    if isinstance(value, np.ndarray):
        return value.take(samples, dim)
    if not isinstance(value, Tensor):
        return trees.rebuilt(value, [value[index] for index in samples])
    if isinstance(samples, list):
        return value.index_select(dim, torch.tensor(samples, device=value.device))
    part = value.narrow(dim, samples.start, len(samples))
    return part.contiguous() if value.is_contiguous() else part

"""A few figures for each array in a value, by which two machines can tell other data from other rounding."""

import contextlib
import dataclasses
import math
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from numbers import Number
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from paramserver.protocol import limits
from paramserver.protocol.messages import ArraySummary, Summaries

_ELEMENTS = 2048
"""Of a larger array, this many are read."""
_PLACES = np.sort(np.arange(_ELEMENTS) * (math.sqrt(5) - 1) / 2 % 1)
"""Spread evenly, and in step with no row's length."""
_DIRECTIONS = np.random.RandomState(0).standard_normal((8, _ELEMENTS)) / math.sqrt(8)
"""Projected on these, two arrays stay about as far apart as they were."""

_SIGNAL = 256
"""An array this large may be an image or a sound, which two decoders or resamplers give slightly differently."""
_DECODING, _ROUNDING, _NEAR_ZERO = 0.05, 1e-4, 1e-7

_MOST_PARTS, _DEEPEST = 32, 5


def parts(value: Any, name: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """The arrays, numbers and texts in a value, each with the way to it."""
    members: Any = ()
    if isinstance(value, Tensor | Number | str | bytes | PurePath):
        yield name, value
    elif isinstance(value, Mapping):
        members = ((f"[{key!r:.40}]", item) for key, item in value.items())
    elif isinstance(value, list | tuple):
        if len(value) > _MOST_PARTS and isinstance(value[0], Number):
            yield name, value
        else:
            members = ((f"[{at}]", item) for at, item in enumerate(value))
    elif hasattr(type(value), "__array__") or hasattr(type(value), "__array_interface__"):
        yield name, value
    elif dataclasses.is_dataclass(value):
        members = ((f".{field.name}", getattr(value, field.name, None)) for field in dataclasses.fields(value))
    for step, member in islice(members, _MOST_PARTS) if depth < _DEEPEST else ():
        yield from parts(member, name + step, depth + 1)


def of_parts(value: Any) -> Summaries:
    return {name: summary for name, part in islice(parts(value), _MOST_PARTS) if (summary := of_part(part))}


def of_part(part: Any) -> ArraySummary | None:
    """None for what has no values to compare."""
    if isinstance(part, str | bytes | PurePath):
        # Each machine may keep its files in another folder.
        text = re.split(r"[/\\]", str(part).strip())[-1]
        return ArraySummary((), (float(xxhash.xxh32_intdigest(text.encode(errors="replace"))),), 0.0, f"{text!r:.40}")
    # Such as a sparse or quantized tensor, or a ragged list. A check must not fail a script that would train.
    with contextlib.suppress(Exception):
        return _of_array(part.as_subclass(Tensor) if isinstance(part, Tensor) else np.asarray(part))
    return None


def _of_array(array: Any) -> ArraySummary | None:
    size, rounding = math.prod(array.shape), _ROUNDING
    places = (_PLACES * size).astype(np.int64) if size > _ELEMENTS else None
    if isinstance(array, Tensor):
        read = array.detach() if places is None else array.detach()[np.unravel_index(places, array.shape)]
        if read.is_floating_point() and read.itemsize < 4:
            read, rounding = read.float(), 2 * torch.finfo(read.dtype).eps
        values = read.numpy(force=True).ravel()
    else:
        values = array.ravel() if places is None else array.flat[places]
        rounding = 2e-3 if values.dtype == np.float16 else rounding
    if values.dtype.kind not in "biufc":
        return None
    shape = tuple(array.shape)
    shown = f"{values[0]!s:.40}" if size == 1 else f"of shape {shape}"
    exact = values.dtype.kind in "biu"
    numbers = (values.real + 2 * values.imag if values.dtype.kind == "c" else values).astype(np.float64)
    if not exact:
        numbers = np.fmin(np.fmax(numbers, -1e30), 1e30)
    squares = float(np.einsum("i,i", numbers, numbers))
    tolerance = 1e-13 * math.sqrt(squares) if exact else rounding * math.sqrt(squares) + _NEAR_ZERO
    if size >= _SIGNAL:
        tolerance += _DECODING * math.sqrt(max(0.0, squares - float(numbers.sum()) ** 2 / len(numbers)))
    figures = np.einsum("ij,j", _DIRECTIONS[:, : len(numbers)], numbers)
    return ArraySummary(shape[: limits.DIMENSIONS], tuple(figures.tolist()), tolerance, shown)


def same(one: ArraySummary | None, other: ArraySummary | None) -> bool:
    if one is None or other is None:
        return one is other
    if one.shape != other.shape or len(one.figures) != len(other.figures):
        return False
    return math.dist(one.figures, other.figures) <= max(one.tolerance, other.tolerance)


def contrast(on_worker: ArraySummary, on_server: ArraySummary) -> str:
    if on_worker.shown == on_server.shown:
        return "has other values on the worker than on the server"
    return f"is {on_worker.shown} on the worker and {on_server.shown} on the server"

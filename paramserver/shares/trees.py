"""Nested tuples, lists, mappings and dataclasses, taken apart and put together in their own types."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

from torch import Tensor


def children(value: Any, *, fields: bool = False) -> dict[Any, Any] | None:
    """By key or position. None for a leaf, which a dataclass is unless `fields` is set."""
    if type(value) is Tensor:
        return None
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if isinstance(value, Mapping):
        return dict(value.items())
    if fields and dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    """The same containers and dataclasses, around what `function` gives for each leaf."""
    parts = children(value, fields=True)
    return rebuilt(value, [mapped(part, function) for part in parts.values()]) if parts else function(value)


def rebuilt(like: Any, values: Sequence[Any]) -> Any:
    """A container of the type and keys of `like`."""
    if isinstance(like, tuple):
        return getattr(type(like), "_make", type(like))(values)
    if type(like) is list:
        return list(values)
    if type(like) is dict or (isinstance(like, Mapping) and not isinstance(like, MutableMapping)):
        return type(like)(dict(zip(like, values, strict=True)))  # type: ignore[call-arg]
    # A mapping that wraps a dict would share that dict with a shallow copy.
    new = copy.copy(like)
    if isinstance(like, MutableMapping) and not isinstance(like, dict):
        vars(new).update({key: each.copy() for key, each in vars(new).items() if isinstance(each, dict)})
    if isinstance(like, list):
        new[:] = values
        return new
    for key, value in zip(children(like, fields=True) or (), values, strict=True):
        if isinstance(like, Mapping):
            new[key] = value
        else:
            object.__setattr__(new, key, value)
    return new

"""Nested tuples, lists, mappings and dataclasses, taken apart and put together in their own types."""

import copy
import dataclasses
import operator
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

from torch import Tensor

from paramserver.shares.doubt import Doubt, raised


def children(value: Any, *, fields: bool = False) -> dict[Any, Any] | None:
    """By key or position. None for a leaf, which a dataclass is unless `fields` is set."""
    # By its type, since an unread output gives another `__class__`, and to look inside it would compute it.
    if (kind := type(value)) is Tensor:
        return None
    if issubclass(kind, tuple | list):
        return dict(enumerate(value))
    if issubclass(kind, Mapping):
        return dict(value.items())
    if fields and dataclasses.is_dataclass(kind):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    """The same containers and dataclasses, around what `function` gives for each leaf."""
    parts = children(value, fields=True)
    return rebuilt(value, [mapped(part, function) for part in parts.values()]) if parts else function(value)


def mapped_with_keys(value: Any, function: Callable[[tuple[Any, ...], Any], Any], keys: tuple[Any, ...] = ()) -> Any:
    """`function` also gets the keys that lead to the leaf. A container in which nothing changes stays as it is."""
    if not (parts := children(value, fields=True)):
        return function(keys, value)
    new = [mapped_with_keys(part, function, (*keys, key)) for key, part in parts.items()]
    return value if all(map(operator.is_, new, parts.values())) else rebuilt(value, new)


def leaves(value: Any, *, fields: bool = False) -> Iterator[Any]:
    if (parts := children(value, fields=fields)) is None:
        yield value
    else:
        for part in parts.values():
            yield from leaves(part, fields=fields)


def rebuilt(like: Any, values: Sequence[Any]) -> Any:
    """A container of the type and keys of `like`."""
    try:
        return _rebuilt(like, values)
    except TypeError as error:
        cause = f"it takes or returns a {type(like).__name__}, which cannot be made from its items ({raised(error)})"
        raise Doubt(cause, "Use a plain tuple, list or dict there.") from None


def _rebuilt(like: Any, values: Sequence[Any]) -> Any:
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

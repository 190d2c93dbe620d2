"""What a target writes into a mapping among its arguments. It is joined as outputs are, and then written there."""

from collections import UserDict
from collections.abc import Callable, Container, Iterator, MutableMapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from paramserver.shares import trees

_ABSENT = object()
_Mapping = MutableMapping[Any, Any]


@dataclass
class Written:
    """In place of the output of a call that wrote."""

    returned: Any
    entries: dict[int, dict[Any, Any]]
    """By the place of the mapping among those of the arguments."""
    removed: dict[int, dict[Any, None]]


@dataclass
class _Argument:
    """Where the output had one of those mappings itself."""

    place: int


def _mappings(value: Any) -> Iterator[_Mapping]:
    """Not those in lists or in other mappings, which may be one for each sample."""
    if isinstance(value, dict | UserDict):
        yield value
    elif type(value) is tuple:
        for item in value:
            yield from _mappings(item)


def _among(roots: dict[str, Any]) -> list[_Mapping]:
    return list(_mappings((*roots["args"], *roots["kwargs"].values())))


def apart(roots: dict[str, Any], known: Container[int]) -> dict[str, Any]:
    """With copies of the mappings, so that a replay does not find what was written into the caller's."""
    wanted = [each for each in _among(roots) if id(each) not in known]
    copies = {id(each): trees.rebuilt(each, list(each.values())) for each in wanted}
    return _replaced(roots, lambda value: copies.get(id(value), value)) if copies else roots


def _replaced(value: Any, replace: Callable[[Any], Any]) -> Any:
    if (new := replace(value)) is not value or not (parts := trees.children(value, fields=True)):
        return new
    inner = [_replaced(part, replace) for part in parts.values()]
    return value if all(a is b for a, b in zip(inner, parts.values(), strict=True)) else trees.rebuilt(value, inner)


class Writes:
    def __init__(self, roots: dict[str, Any], own: Container[int]) -> None:
        """Before the call. A mapping that is not among the arguments' `own` objects belongs to the target."""
        self._found = [(at, each, dict(each.items())) for at, each in enumerate(_among(roots)) if id(each) in own]

    def taken_from(self, output: Any) -> Any:
        """Afterwards the mappings are as they were. A number that was written stays, since it may be a count."""
        made = Written(output, {}, {})
        for at, mapping, old in self._found:
            new = {key: value for key, value in mapping.items() if value is not old.get(key, _ABSENT)}
            leaves = trees.leaves(new, fields=True)
            if not all(each is None or isinstance(each, Tensor | str | bool) for each in leaves):
                return output
            if (removed := dict.fromkeys(key for key in old if key not in mapping)) or new:
                made.entries[at], made.removed[at] = new, removed
        if not made.entries:
            return output
        places = {id(mapping): _Argument(at) for at, mapping, _ in self._found}
        made.returned = _replaced(output, lambda value: places.get(id(value), value))
        for at, mapping, old in self._found:
            for key in made.entries.get(at, {}).keys() - old.keys():
                mapping.pop(key, None)
            mapping.update(old) if at in made.entries else None
        return made


def applied(output: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What the target returned, once the caller's mappings have what it wrote."""
    if type(output) is not Written:
        return output
    mappings = _among({"args": args, "kwargs": kwargs})
    for at, entries in output.entries.items():
        for key in output.removed[at]:
            mappings[at].pop(key, None)
        mappings[at].update(entries)
    return _replaced(output.returned, lambda value: mappings[value.place] if type(value) is _Argument else value)

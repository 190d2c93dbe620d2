"""The places where Python keeps changeable state, each made to look like a dict."""

import dis
import functools
from collections.abc import Iterator, MutableMapping, Sequence
from types import CodeType
from typing import Any

_MISSING = object()
_CACHES = ("__slotnames__", "__annotations__", "__dict__", "__weakref__", "_abc_impl", "__warningregistry__")


class UsedGlobals(MutableMapping[str, Any]):
    """Some names of a dict: the globals that a function uses."""

    def __init__(self, whole: dict[str, Any], names: Sequence[str]) -> None:
        self._whole, self._names = whole, names

    def __iter__(self) -> Iterator[str]:
        return filter(self._whole.__contains__, self._names)

    def __len__(self) -> int:
        return sum(map(self._whole.__contains__, self._names))

    def __getitem__(self, name: str) -> Any:
        return self._whole[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._whole[name] = value

    def __delitem__(self, name: str) -> None:
        del self._whole[name]


class Attributes(MutableMapping[str, Any]):
    """Attributes that are in no dict: slots, a function's defaults, a cell's contents."""

    def __init__(self, owner: Any, names: Sequence[str]) -> None:
        self._owner, self._names = owner, names

    def _has(self, name: str) -> bool:
        try:
            return getattr(self._owner, name, _MISSING) is not _MISSING
        except ValueError:  # an empty cell
            return False

    def __iter__(self) -> Iterator[str]:
        return filter(self._has, self._names)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, name: str) -> Any:
        return getattr(self._owner, name)

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self._owner, name, value)

    def __delitem__(self, name: str) -> None:
        delattr(self._owner, name)


class Namespace(Attributes):
    """What a class or a Python module defines, without the caches that Python fills in on its own."""

    def __init__(self, owner: Any) -> None:
        super().__init__(owner, ())

    def __iter__(self) -> Iterator[str]:
        return iter([name for name in vars(self._owner) if name not in _CACHES])

    def __getitem__(self, name: str) -> Any:
        return vars(self._owner)[name]


@functools.lru_cache(maxsize=4096)
def names_mentioned(code: CodeType) -> frozenset[str]:
    """All by which this code and the code inside it could reach a module's attribute, strings included."""
    names = set(code.co_names)
    constants = list(code.co_consts)
    for each in constants:
        if isinstance(each, CodeType):
            names |= names_mentioned(each)
        elif isinstance(each, tuple | frozenset):
            constants += each
        elif isinstance(each, str):
            names.add(each)
    return frozenset(names)


@functools.lru_cache(maxsize=4096)
def names_used(code: CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The globals that this code and the code inside it read or write, and the modules that they import.

    A relative import has an empty name.
    """
    used: list[str] = []
    imported: list[str] = []
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for at, instruction in enumerate(instructions):
        if instruction.opname in ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME"):
            used.append(instruction.argval)
        elif instruction.opname == "IMPORT_NAME":
            # Its level and the names to take from it are loaded just before.
            imported.append("" if instructions[at - 2].argval else instruction.argval)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            used += names_used(inner)[0]
            imported += names_used(inner)[1]
    return tuple(dict.fromkeys(used)), tuple(dict.fromkeys(imported))

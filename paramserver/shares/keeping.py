"""`keep`: the outputs that stay where they were computed."""

from collections.abc import Sequence
from typing import Any, NoReturn

from paramserver.protocol.errors import UsageError
from paramserver.shares import trees

_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor"
_USES = (
    *("bool", "len", "iter", "getitem", "setitem", "call", "float", "int", "index", "array", "neg", "abs", "contains"),
    *("lt", "le", "gt", "ge", "eq", "ne", "enter", "exit"),
    *(prefix + name for name in _OPERATORS.split() for prefix in ("", "r")),
)


class Unusable:
    """Stands for a value that is not here, and raises at any use."""

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        values = [*args, *(kwargs or {}).values()]
        values += [each for value in values if isinstance(value, list | tuple) for each in value]
        next(value for value in values if isinstance(value, cls))._refuse()


for _use in _USES:
    setattr(Unusable, f"__{_use}__", lambda self, *args, **kwargs: self._refuse())


class NotKept(Unusable):
    def __init__(self, key: Any, keep: Sequence[Any]) -> None:
        self._key, self._keep = key, keep

    def __repr__(self) -> str:
        return f"<output {self._key!r}, left out by keep>"

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise UsageError(
            f"The output {self._key!r} was not brought back, since `keep` leaves it out while gradients are on. "
            f"To use it, pass keep={[*self._keep, self._key]!r} to paramserver.parallel."
        )


def names(output: Any, keys: Sequence[Any], position: int) -> list[Any]:
    """Every way in which the script may name one of the outputs."""
    fields = getattr(output, "_fields", None) or keys
    positions = (
        []
        if any(isinstance(key, int) for key in keys) and hasattr(output, "keys")
        else [position, position - len(keys)]
    )
    return [fields[position], *positions]


def kept(output: Any, keep: Sequence[Any]) -> Any:
    parts = trees.children(output, fields=True)
    keys = list(parts or ())
    known = [names(output, keys, position) for position in range(len(keys))]
    if unknown := [name for name in keep if not any(name in each for each in known)]:
        has = f"The outputs are {', '.join(repr(each[0]) for each in known)}. Name one of them."
        single = f"The target returns one {type(output).__name__}. Leave `keep` out."
        raise UsageError(f"keep={unknown[0]!r} names no output. {has if parts else single}")
    assert parts is not None
    values = [
        value if value is None or any(name in keep for name in each) else NotKept(each[0], keep)
        for each, value in zip(known, parts.values(), strict=True)
    ]
    return trees.rebuilt(output, values)

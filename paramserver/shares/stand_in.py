"""An object that stands for a value which is not here."""

import operator
from collections.abc import Callable
from typing import Any

from paramserver.shares import trees

_BINARY = "add sub mul truediv floordiv mod pow matmul and or xor lt le gt ge eq ne"
_USES: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, f"__{name}__") for name in _BINARY.split()},
    **{f"r{name}": lambda a, b, name=name: getattr(operator, f"__{name}__")(b, a) for name in _BINARY.split()[:11]},
    **{name: getattr(operator, name) for name in ("getitem", "setitem", "delitem", "call", "index", "neg", "contains")},
    **{each.__name__: each for each in (bool, len, iter, next, float, int, abs, str, repr, format, setattr, delattr)},
    **{
        name: lambda value, *args, name=name, **kwargs: getattr(value, f"__{name}__")(*args, **kwargs)
        for name in ("array", "enter", "exit", "reduce_ex")
    },
}


class StandIn:
    """Any use of it goes to what `fetch` returns, or raises what that raises."""

    def __init__(self, fetch: Callable[[], Any]) -> None:
        vars(self)["fetch"] = fetch

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(fetched(self), name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = trees.mapped((args, kwargs or {}), fetched)
        return func(*args, **kwargs)


def fetched(value: Any) -> Any:
    return vars(value)["fetch"]() if issubclass(type(value), StandIn) else value


for _name, _use in _USES.items():
    setattr(StandIn, f"__{_name}__", lambda self, *args, use=_use, **kwargs: use(fetched(self), *args, **kwargs))

"""The arguments of `parallel`, checked."""

import numbers
from dataclasses import dataclass
from typing import Any

from paramserver.protocol.errors import UsageError
from paramserver.shares import trees


@dataclass(frozen=True)
class Options:
    dim: Any = 0
    keep: tuple[Any, ...] | None = None
    max_share: int | None = None
    strict: bool = False
    own_statistics: bool = False
    """batch_norm="share"."""
    asked_for: bool = True
    """The script named it, and not a module that it is part of."""
    keeps_graph: bool = False
    """It is not spread if one output is computed from another, since the caller may differentiate between them."""

    @property
    def has_parts(self) -> bool:
        """`max_share` and `strict` are promises about the whole."""
        return not (self.max_share or self.strict)

    def of_a_part(self, dim: int = 0, *, keeps_graph: bool = False) -> "Options":
        keeps_graph |= self.keeps_graph
        return Options(dim, own_statistics=self.own_statistics, asked_for=False, keeps_graph=keeps_graph)

    @classmethod
    def checked(
        cls,
        target: Any,
        *,
        dim: Any = 0,
        keep: Any = None,
        max_share: Any = None,
        strict: Any = False,
        batch_norm: str = "whole",
    ) -> "Options":
        if isinstance(target, type):
            raise UsageError(f"parallel was given the class {target.__name__}. Give it an instance of that class.")
        if not callable(target):
            raise UsageError(f"parallel takes a module or a function, and was given a {type(target).__name__}.")
        if dim is None or not _is_tree_of_dimensions(dim):
            raise UsageError(
                f"dim={dim!r} is not a dimension. Give a whole number, or a tuple or dict of them that is shaped like "
                "the arguments, with None for an argument that goes whole."
            )
        kept = None if keep is None else tuple(keep) if isinstance(keep, list | tuple | set) else (keep,)
        if kept is not None and not (kept and all(isinstance(each, str) or _is_whole(each) for each in kept)):
            raise UsageError(f'keep={keep!r} names no output. Give a key or a position, as in keep="loss", or a list.')
        if max_share is not None and not (_is_whole(max_share) and max_share >= 1):
            raise UsageError(f"max_share={max_share!r} is not a number of samples. Give a whole number, 1 or more.")
        if not isinstance(strict, bool):
            raise UsageError(f"strict={strict!r} is neither True nor False.")
        return cls(dim, kept, max_share and int(max_share), strict, batch_norm == "share")


def _is_whole(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _is_tree_of_dimensions(dim: Any) -> bool:
    if (parts := trees.children(dim)) is None:
        return dim is None or _is_whole(dim)
    return all(map(_is_tree_of_dimensions, parts.values()))

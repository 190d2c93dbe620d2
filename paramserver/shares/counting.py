"""`count`: the script's own denominators."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from paramserver.protocol.errors import UsageError
from paramserver.shares import keeping, trees
from paramserver.shares.compute import Piece


def counts(count: Any, piece: Piece, output: Any) -> float | dict[Any, float] | None:
    """For one share. `output` is any share's, and shows which outputs there are."""
    if count is None:
        return None
    args, kwargs = piece.arguments.roots["args"], piece.arguments.roots["kwargs"]
    try:
        with torch.no_grad():
            found = (
                {k: f(*args, **kwargs) for k, f in count.items()}
                if isinstance(count, Mapping)
                else count(*args, **kwargs)
            )
    except Exception as error:
        raise UsageError(
            f"`count` raised {error!r}. It is called with the target's arguments, cut to a share."
        ) from error
    if not isinstance(found, Mapping):
        return _number(found)
    for name in found.keys() - _names(output):
        raise UsageError(f"`count` has an entry for {name!r}, and the target has no output of that key or position.")
    return {name: _number(value) for name, value in found.items()}


def _names(output: Any) -> set[Any]:
    parts = trees.children(output, fields=True) or {}
    own = {name for position in range(len(parts)) for name in keeping.names(output, list(parts), position)}
    return own.union(*map(_names, parts.values()))


def _number(value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, RuntimeError):
        number = math.nan
    if not 0 <= number < math.inf:
        shown = f"a tensor of shape {tuple(value.shape)}" if getattr(value, "ndim", 0) else repr(value)
        raise UsageError(f"`count` gave {shown}. It must give one number, 0 or more, such as mask.sum().")
    return number

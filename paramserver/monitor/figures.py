"""`paramserver.log`."""

import os
from collections.abc import Callable
from typing import Any, Never, SupportsFloat

from paramserver.protocol import limits
from paramserver.protocol.errors import UsageError

NAMES = 256
"""In one run. A name with the step in it would make the page and the status grow without end."""

takers: list[Callable[[dict[str, float]], None]] = []
"""One for each run of this process that keeps figures. The latest gets them."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=takers.clear)


def log(*unnamed: Never, **figures: SupportsFloat) -> None:
    """Record the script's own figures against the current update: `paramserver.log(val_accuracy=0.93)`.

    They reach the page, the status, metrics.jsonl and TensorBoard. On a worker, and with no run directory, they are
    only checked.
    """
    if unnamed:
        raise UsageError("log() takes its figures by name: log(accuracy=0.93), or for a dict log(**figures).")
    numbers = {_name(name): _number(name, value) for name, value in figures.items()}
    if numbers and takers:
        takers[-1](numbers)


def _name(name: str) -> str:
    if not (name.strip() and len(name) <= limits.NAME_LENGTH and name.isprintable()):
        raise UsageError(f"log() needs names of 1 to {limits.NAME_LENGTH} printable characters, and got {name!r:.100}.")
    return name


def _number(name: str, value: Any) -> float:
    try:
        if isinstance(value, str | bytes):
            raise TypeError
        # A tensor or an array of one element, without importing either library.
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        shape = getattr(value, "shape", None)
        got = f"has the shape {tuple(shape)}. Log its mean" if shape else f"is {value!r:.40}. Leave it out"
        raise UsageError(f"log() takes one real number for each name, and {name} {got}.") from None

"""Draws one loop's indices from the script's loader."""

from collections.abc import Iterable, Sized
from dataclasses import dataclass
from itertools import accumulate, islice
from typing import Any

import torch
from torch.utils.data import DataLoader

from paramserver.core.work import Kind, Work
from paramserver.protocol.errors import UsageError
from paramserver.worker.sources import Loop

MOST_WITHOUT_LENGTH = 20_000_000
"""Indices to draw from a sampler with no length before taking it for endless."""


@dataclass(frozen=True)
class Order:
    work: Work
    keys: list[Any] | None = None
    """The dataset's index at each position, where that is not the position itself."""

    def at(self, span: range) -> list[Any]:
        return list(span) if self.keys is None else self.keys[span.start : span.stop]


def draw(loop: Loop, *, first_use: bool) -> Order:
    kind = Kind(loop.source.kind)
    if kind is Kind.OWN or not isinstance(loader := loop.data, DataLoader):
        return Order(Work(kind, loop.source.length or 0, limit=loop.limit))
    # iter(loader) draws a seed for its processes first. Doing the same gives the batches of the plain script.
    if first_use or not loader.persistent_workers:
        torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
    if loader.batch_sampler is None:
        keys = [batch[0] for batch in _all_of(([key] for key in loader.sampler), isinstance(loader.sampler, Sized))]
        return Order(Work(kind, len(keys), limit=loop.limit), keys)
    batches = _all_of(islice(loader.batch_sampler, loop.limit), loop.limit is not None or _has_length(loader))
    ends = tuple(accumulate(map(len, batches)))
    return Order(Work(kind, ends[-1] if ends else 0, ends), [key for batch in batches for key in batch])


def generators_of(loop: Loop) -> list[torch.Generator]:
    """Those that the order is drawn from, besides torch's global one."""
    if not isinstance(loader := loop.data, DataLoader):
        return []
    holders = [loader, loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)]
    found = (getattr(holder, "generator", None) for holder in holders)
    return list(dict.fromkeys(each for each in found if isinstance(each, torch.Generator)))


def _has_length(loader: DataLoader[Any]) -> bool:
    try:
        len(loader)
    except TypeError:
        return False
    return True


def _all_of(batches: Iterable[Any], finite: bool) -> list[list[Any]]:
    drawn, count = [], 0
    for batch in batches:
        if keys := _plain(list(batch) if isinstance(batch, tuple) else batch):
            drawn.append(keys)
        count += len(keys) or 1
        if not finite and count > MOST_WITHOUT_LENGTH:
            raise UsageError(
                "The loader's sampler does not seem to end. Make it finite, or give the loader a batch_size and pass "
                "run.batches(loader, limit=...)."
            )
    return drawn


def _plain(key: Any) -> Any:
    """An index, or a list of them, as it can travel."""
    if hasattr(key, "tolist"):
        return key.tolist()
    if isinstance(key, list | range):
        return [each if type(each) is int else _plain(each) for each in key]
    if isinstance(key, int | str):
        return key
    raise UsageError(
        f"The sampler gives an index of type {type(key).__name__}. Indices travel to the workers, so they must be "
        "integers, strings or lists of those."
    )

"""One loop's indices: drawn from the script's loader, held compactly, and as a checkpoint has them."""

import secrets
from array import array
from collections.abc import Iterable, Sequence, Sized
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from types import GeneratorType
from typing import Any

import msgpack
import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import BatchSampler, DataLoader

from paramserver.checkpoint import samplers
from paramserver.core.work import Kind, Work
from paramserver.protocol.errors import UsageError
from paramserver.protocol.indices import Indices
from paramserver.worker.loops.sources import Loop

MOST_WITHOUT_LENGTH = 20_000_000
"""Indices to draw from a sampler with no length before taking it for endless."""

MANY = 1_000_000
"""From this many samples on, torch's own samplers are too costly to iterate."""

OWN_FILE = 64 << 10
"""Bytes past which an order is written once, beside the checkpoints. A smaller one keeps checkpoint.pt whole."""


class EvenEnds(Sequence[int]):
    """The ends of batches that have one size, but for the last."""

    def __init__(self, size: int, batch_size: int) -> None:
        self._size, self.batch_size = size, batch_size
        self._ends = range(batch_size, size + batch_size, batch_size)

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, batch: Any) -> Any:
        return min(self._ends[batch], self._size)


def _file_name() -> str:
    return f"order-{secrets.token_hex(8)}.pt"


@dataclass(frozen=True, eq=False)
class Order:
    work: Work
    keys: NDArray[Any] | list[Any] | None = None
    """The dataset's index at each position, where that is not the position itself."""
    file: str = field(default_factory=_file_name)

    def compact(self, span: range) -> Indices:
        return span if self.keys is None else self.keys[span.start : span.stop]

    def at(self, span: range) -> list[Any]:
        keys = self.compact(span)
        return keys.tolist() if isinstance(keys, np.ndarray) else list(keys)

    @cached_property
    def saved(self) -> dict[str, Any]:
        ends, keys = self.work.batch_ends, self.keys
        packed = bytearray(msgpack.packb(keys)) if isinstance(keys, list) else None
        parts = {
            "batch_ends": ends.batch_size if isinstance(ends, EvenEnds) else torch.from_numpy(np.array(ends, "i8")),
            "keys": torch.from_numpy(keys) if isinstance(keys, np.ndarray) else None,
            "packed_keys": torch.frombuffer(packed, dtype=torch.uint8) if packed else None,
        }
        size = sum(part.nbytes for part in parts.values() if isinstance(part, torch.Tensor))
        return parts | {"file": self.file if size > OWN_FILE else None}


def reopen(saved: dict[str, Any], kind: Kind, size: int, limit: int | None) -> Order:
    """From `Order.saved`, sharing no memory with the file."""
    ends, keys, packed = saved["batch_ends"], saved["keys"], saved["packed_keys"]
    ends = EvenEnds(size, ends) if isinstance(ends, int) else array("q", ends.numpy().tobytes())
    if packed is not None:
        keys = msgpack.unpackb(packed.numpy().tobytes())
    elif keys is not None:
        keys = keys.numpy().copy()
    return Order(Work(kind, size, ends, None if kind is Kind.BATCHES else limit), keys, saved["file"] or _file_name())


def draw(loop: Loop, *, starts_processes: bool) -> Order:
    """`starts_processes` is false for a loader whose persistent processes already have their seed."""
    kind = Kind(loop.source.kind)
    if kind is Kind.OWN or not isinstance(loader := loop.data, DataLoader):
        return Order(Work(kind, loop.source.length or 0, limit=loop.limit))
    if large := _draw_large(loop, loader, starts_processes):
        return large
    with ExitStack() as cleanup:
        requests = samplers.requests(loader, starts_processes=starts_processes)
        if isinstance(requests, GeneratorType):
            cleanup.enter_context(closing(requests))
        if loader.batch_sampler is None:
            keys, _ = _all_of(([key] for key in requests), isinstance(loader.sampler, Sized))
            return Order(Work(kind, len(keys), limit=loop.limit), keys)
        keys, ends = _all_of(islice(requests, loop.limit), loop.limit is not None or _has_length(loader))
    return Order(Work(kind, len(keys), ends), keys)


def _draw_large(loop: Loop, loader: DataLoader[Any], starts_processes: bool) -> Order | None:
    batches: Any = loader.batch_sampler
    if samplers.has_own_iter(loader) or loop.limit == 0 or not (batches is None or type(batches) is BatchSampler):
        return None
    sampler: Any = loader.sampler if batches is None else batches.sampler
    if not samplers.is_stock(sampler) or (count := len(sampler)) < MANY:
        return None
    if starts_processes:
        samplers.draw_seed(loader)
    if batches is None:
        return Order(Work(Kind.ITEMS, count, limit=loop.limit), samplers.stock_indices(sampler, exhausted=True))
    wanted = count + 1 if loop.limit is None else loop.limit * batches.batch_size
    keys = samplers.stock_indices(sampler, exhausted=wanted > count)
    size = min(wanted, count - count % batches.batch_size if batches.drop_last else count)
    if keys is not None and size < count:
        # A copy, since torch.save would write all that a view hides.
        keys = keys[:size].copy() if size < count // 2 else keys[:size]
    return Order(Work(Kind.BATCHES, size, EvenEnds(size, batches.batch_size)), keys)


def _has_length(loader: DataLoader[Any]) -> bool:
    try:
        len(loader)
    except TypeError:
        return False
    return True


def _all_of(batches: Iterable[Any], finite: bool) -> tuple[NDArray[Any] | list[Any], Sequence[int]]:
    """The indices, and where each batch ends."""
    drawn: array[int] | list[Any] = array("i")
    ends, count = array("q"), 0
    for batch in batches:
        if keys := _plain(list(batch) if isinstance(batch, tuple) else batch):
            drawn = _extended(drawn, keys)
            ends.append(len(drawn))
        count += len(keys) or 1
        if not finite and count > MOST_WITHOUT_LENGTH:
            raise UsageError(
                "The loader's sampler does not seem to end. Make it finite, or give the loader a batch_size and pass "
                "run.batches(loader, limit=...)."
            )
    even = ends and np.array_equal(ends[:-1], np.arange(ends[0], len(drawn), ends[0]))
    return np.asarray(drawn) if isinstance(drawn, array) else drawn, EvenEnds(len(drawn), ends[0]) if even else ends


def _extended(drawn: "array[int] | list[Any]", keys: list[Any]) -> "array[int] | list[Any]":
    """In four bytes an index while that will do, then in eight, and otherwise as a list."""
    while isinstance(drawn, array):
        try:
            drawn.fromlist(keys)
        except (TypeError, OverflowError) as error:
            drawn = array("q", drawn) if isinstance(error, OverflowError) and drawn.typecode == "i" else list(drawn)
        else:
            return drawn
    try:
        msgpack.packb(keys)
    except (OverflowError, ValueError) as error:
        raise UsageError(
            f"The sampler gives an index that cannot travel to the workers ({error}). Use integers of up to 64 bits, "
            "valid strings or lists of those."
        ) from None
    drawn += keys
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

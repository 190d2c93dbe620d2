"""Loads a few samples as the script would get them, leaving no trace in the global generators."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import xxhash
from torch.utils.data import DataLoader, Dataset

from paramserver.protocol.messages import LoopOpened, Summaries
from paramserver.worker.loops import seeding
from paramserver.worker.loops.experiment import summaries
from paramserver.worker.loops.loading import rebuilt
from paramserver.worker.loops.sources import Loop

Request = tuple[Any, int]
"""A sample's index, and the seed to load it under."""

_ENOUGH = 0.25
"""Seconds of loading after which a worker sends the samples that it has."""

_ALLOWANCE, _PART_OF_RUN = 0.25, 0.002
"""The seconds, and then the part of its time, that a worker spends on loops that it has been through before."""


class _Summarizer(Dataset[Any]):
    def __init__(self, dataset: Any, collate: Callable[[Any], Any] | None, batched: bool) -> None:
        self.dataset, self._collate, self._batched = dataset, collate, batched

    def __getitem__(self, request: Request) -> Summaries:
        key, seed = request
        seeding.seed(seed)
        # A bad sample raises again under its lease, where the server can tell which share is to blame.
        with contextlib.suppress(Exception):
            fetch_all = self._batched and getattr(self.dataset, "__getitems__", None)
            loaded = fetch_all([key]) if fetch_all else [self.dataset[key]] if self._batched else self.dataset[key]
            # A collate_fn need not take a single sample.
            with contextlib.suppress(Exception):
                loaded = self._collate(loaded) if self._collate else loaded
            return summaries.of_parts(loaded)
        return {}


def load(data: Any, requests: Sequence[Request], seconds: float = math.inf) -> list[Summaries]:
    """Each is empty if it cannot be loaded. Past `seconds`, the rest are left out."""
    state, found, deadline = seeding.capture(devices=False), [], None
    try:
        for each in _loaded(data, requests):
            found.append(each)
            # From the first, which may have had a process to start.
            deadline = deadline or time.perf_counter() + seconds
            if time.perf_counter() > deadline:
                break
    finally:
        seeding.restore(state)
    return found


def _loaded(data: Any, requests: Sequence[Request]) -> Iterator[Summaries]:
    if not isinstance(data, DataLoader):
        yield from map(_Summarizer(data, None, False).__getitem__, requests)
        return
    reader = _Summarizer(data.dataset, data.collate_fn, data.batch_sampler is not None)
    if not data.num_workers:
        yield from map(reader.__getitem__, requests)
        return
    # The dataset may need its worker_init_fn, or open a file that later processes must not inherit.
    with contextlib.suppress(Exception):
        yield from rebuilt(data, reader, requests, False, num_workers=1, generator=torch.Generator())


def digest(batch: Any) -> bytes | None:
    """Of a batch's arrays. Plain numbers, such as those of a range, may well be the same on every worker."""
    arrays = [part for _, part in summaries.parts(batch) if math.prod(getattr(part, "shape", ())) > 1]
    figures = [summary.figures for summary in map(summaries.of_part, arrays) if summary and any(summary.figures)]
    return xxhash.xxh3_128_digest(repr(figures).encode()) if figures else None


def requests_for(keys: Sequence[Any]) -> list[Request]:
    return [(key, seed) for seed, key in enumerate(keys)]


class Sampling:
    """A worker's samples for each loop. Where loops are too short to pay for them, it leaves some out."""

    def __init__(self) -> None:
        self._began, self._spent = time.perf_counter(), 0.0
        self._seen: set[tuple[int, int]] = set()

    def take(self, loop: Loop, opened: LoopOpened) -> list[Summaries]:
        began, place = time.perf_counter(), (opened.position[0], opened.position[2])
        affordable = self._spent < _ALLOWANCE + _PART_OF_RUN * (began - self._began)
        if not (loop.compare and opened.samples and loop.source == opened.source):
            return []
        if place in self._seen and not affordable:
            return []
        self._seen.add(place)
        found = load(loop.data, requests_for(opened.samples), _ENOUGH)
        self._spent += time.perf_counter() - began
        return found

"""Turns indices into batches, ahead of time where it knows what comes next."""

import contextlib
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset
from torch.utils.data._utils.pin_memory import pin_memory

from paramserver.protocol import limits
from paramserver.worker.sources import Loop

Keys = list[Any]


class Turn(NamedTuple):
    """What the script gets for one turn of its loop."""

    batch: Any
    samples: int


class Feed:
    """The indices themselves, for a program that loads its own data."""

    lookahead = 0

    def __init__(self, max_share: int | None = None) -> None:
        self.max_share = max_share

    def pieces(self, keys: Keys) -> list[Keys]:
        """One step's indices, split for as many turns of the loop as they need."""
        count = -(-len(keys) // self.max_share) if self.max_share else 1
        if count == 1:
            return [keys]
        # Equal pieces, so that none is left with a single sample if that can be helped.
        edges = [len(keys) * piece // count for piece in range(count + 1)]
        return [keys[start:stop] for start, stop in pairwise(edges)]

    def expect(self, pieces: Sequence[Keys]) -> None:
        """These will probably be loaded next, in this order."""

    def prepare(self) -> None:
        """There is time to spare."""

    def load(self, keys: Keys) -> Turn | None:
        """None when the data has run out."""
        return Turn(keys, len(keys))

    def close(self) -> None:
        pass


class ItemFeed(Feed):
    def __init__(self, items: Sequence[Any] | None) -> None:
        super().__init__()
        self._items = items

    def load(self, keys: Keys) -> Turn:
        return Turn(keys[0] if self._items is None else self._items[keys[0]], 1)


class OwnFeed(Feed):
    def __init__(self, data: Any) -> None:
        super().__init__()
        self._data = data
        self._items: Iterator[Any] | None = None
        self._ready: list[Any] = []

    def prepare(self) -> None:
        # Reading a stream ahead would lose an item at each `limit`, and a generator may act with the model's weights.
        if isinstance(self._data, DataLoader) and not isinstance(self._data.dataset, IterableDataset):
            self._read()

    def _read(self) -> None:
        if self._items is None:
            self._items = iter(self._data)
        self._ready = self._ready or list(islice(self._items, 1))

    def load(self, keys: Keys) -> Turn | None:
        self._read()
        if not self._ready:
            return None
        batch = self._ready.pop()
        return Turn(batch, _length(batch) or 1)


def _length(batch: Any) -> int | None:
    """The length of the first tensor or array in a batch."""
    if isinstance(batch, Tensor) or hasattr(batch, "__array__"):
        return len(batch) if getattr(batch, "ndim", 0) else None
    if isinstance(batch, Mapping | tuple | list):
        return next(filter(None, map(_length, batch.values() if isinstance(batch, Mapping) else batch)), None)
    return None


class LoaderFeed(Feed):
    """Reads a DataLoader's dataset as the loader would, in this process."""

    lookahead = 1

    def __init__(self, loader: DataLoader[Any], max_share: int | None) -> None:
        super().__init__(max_share)
        self._batched = loader.batch_sampler is not None
        self._reader = _Reader(loader.dataset, loader.collate_fn, self._batched)
        self._pin = loader.pin_memory and torch.cuda.is_available()
        self._expected: deque[Keys] = deque()
        self._ready: tuple[Keys, Any] | None = None

    def expect(self, pieces: Sequence[Keys]) -> None:
        self._expected = deque(pieces)

    def prepare(self) -> None:
        if self._expected and (self._ready is None or self._ready[0] != self._expected[0]):
            # A bad sample raises again under its lease, where the server can tell which share is to blame.
            with contextlib.suppress(Exception):
                self._ready = self._expected[0], self._read(self._expected[0])

    def load(self, keys: Keys) -> Turn:
        if self._expected and self._expected[0] == keys:
            self._expected.popleft()
        ready, self._ready = self._ready, None
        return Turn(ready[1] if ready and ready[0] == keys else self._read(keys), len(keys) if self._batched else 1)

    def _read(self, keys: Keys) -> Any:
        batch = self._reader[keys]
        return pin_memory(batch) if self._pin else batch


class ProcessFeed(LoaderFeed):
    """The same in the loader's `num_workers` processes.

    torch asks for new indices each time it hands over a batch, and cannot be told to wait. When none are known yet
    it is given an empty list, whose result is thrown away.
    """

    def __init__(self, loader: DataLoader[Any], max_share: int | None, seeds: torch.Generator | None) -> None:
        super().__init__(loader, max_share)
        self.lookahead = min(loader.num_workers + 1, limits.LOOKAHEAD)
        self._persistent = loader.persistent_workers
        self._asked: deque[Keys] = deque()
        self._to_ask: deque[Keys] = deque()
        self._batches: Iterator[Any] = iter(
            DataLoader(
                self._reader,
                batch_size=None,
                sampler=_requests(self._to_ask, self._asked),
                collate_fn=_unchanged,
                num_workers=loader.num_workers,
                prefetch_factor=1,
                pin_memory=self._pin,
                timeout=loader.timeout,
                worker_init_fn=loader.worker_init_fn,
                multiprocessing_context=loader.multiprocessing_context,
                generator=seeds,
            )
        )

    def expect(self, pieces: Sequence[Keys]) -> None:
        asked = list(self._asked)
        self._to_ask.clear()
        for piece in pieces:
            if piece in asked:
                del asked[: asked.index(piece) + 1]
            else:
                asked.clear()
                self._to_ask.append(piece)

    def prepare(self) -> None:
        while self._to_ask and not self._asked[0]:
            self._next()

    def load(self, keys: Keys) -> Turn:
        if keys not in self._asked and not (self._to_ask and self._to_ask[0] == keys):
            self._to_ask.appendleft(keys)
        while (result := self._next())[0] != keys:
            pass
        self.prepare()
        return Turn(result[1], len(keys) if self._batched else 1)

    def _next(self) -> tuple[Keys, Any]:
        batch = next(self._batches)
        return self._asked.popleft(), batch

    def close(self) -> None:
        if not self._persistent:
            self._batches = iter(())


def _requests(to_ask: deque[Keys], asked: deque[Keys]) -> Iterator[Keys]:
    while True:
        asked.append(to_ask.popleft() if to_ask else [])
        yield asked[-1]


def _unchanged(batch: Any) -> Any:
    return batch


class _Reader(Dataset[Any]):
    """Maps a list of indices to a collated batch. A `worker_init_fn` sees the dataset's attributes through it."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any], batched: bool) -> None:
        vars(self)["_reads"] = dataset, collate, batched

    def __getitem__(self, keys: Keys) -> Any:
        dataset, collate, batched = self._reads
        if not keys:
            return None
        if not batched:
            return collate(dataset[keys[0]])
        fetch_all = getattr(dataset, "__getitems__", None)
        return collate(fetch_all(keys) if fetch_all else [dataset[key] for key in keys])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_reads":
            raise AttributeError(name)
        return getattr(self._reads[0], name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._reads[0], name, value)


class Feeds:
    """Makes the feed for each loop, and keeps those whose loader has `persistent_workers`."""

    def __init__(self, max_share: int | None, *, alone: bool = False) -> None:
        self._max_share, self._alone = max_share, alone
        self._kept: weakref.WeakKeyDictionary[DataLoader[Any], ProcessFeed] = weakref.WeakKeyDictionary()

    def open(self, loop: Loop) -> Feed:
        if loop.source.kind == "own":
            return OwnFeed(loop.data)
        if not isinstance(loader := loop.data, DataLoader):
            return ItemFeed(loop.data)
        max_share = self._max_share or loop.max_share
        if not loader.num_workers:
            return LoaderFeed(loader, max_share)
        feed = self._kept.get(loader) or ProcessFeed(loader, max_share, self._seeds(loader))
        feed.max_share = max_share
        if loader.persistent_workers:
            self._kept[loader] = feed
        return feed

    def _seeds(self, loader: DataLoader[Any]) -> torch.Generator | None:
        """What the loader's processes are seeded from. None is torch's own generator, which differs by worker."""
        if not self._alone:
            return None
        # A copy, since drawing the order takes the same seed from the original, as iter(loader) does.
        return torch.Generator().set_state((loader.generator or torch.default_generator).get_state())

    def close(self) -> None:
        self._kept.clear()

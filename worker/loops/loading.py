"""Turns indices into batches, ahead of time where it knows what comes next."""

import contextlib
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from paramserver.protocol import limits
from paramserver.protocol.indices import ShareIndices
from paramserver.protocol.tensors import internals
from paramserver.worker.loops import seeding
from paramserver.worker.loops.collating import Collator, Uncut, needs_whole_batches
from paramserver.worker.loops.main_guard import can_start_processes
from paramserver.worker.loops.sources import Loop

Keys = list[Any]


class Turn(NamedTuple):
    """What the script gets for one turn of its loop."""

    batch: Any
    samples: int
    uncut: bool = False
    """Its `collate_fn` needs the whole batch, and its share of that could not be told."""


class Feed:
    """The indices themselves, for a program that loads its own data."""

    lookahead = 0
    needs_whole_batches = False

    def __init__(self, max_share: int | None = None) -> None:
        self.max_share = max_share

    def pieces(self, keys: Keys) -> list[Keys]:
        """One step's indices, split for as many turns of the loop as they need."""
        count = -(-len(keys) // self.max_share) if self.max_share else 1
        if count == 1:
            return [keys]
        # Equal pieces, so that none is left with a single sample if that can be helped.
        edges = [len(keys) * piece // count for piece in range(count + 1)]
        if not self.needs_whole_batches:
            return [keys[start:stop] for start, stop in pairwise(edges)]
        batch, first = (keys.batch, keys.start) if isinstance(keys, ShareIndices) else (keys, 0)
        return [ShareIndices(batch, first + start, first + stop) for start, stop in pairwise(edges)]

    def expect(self, pieces: Sequence[Keys]) -> None:
        """These will probably be loaded next, in this order."""

    def follow(self, pieces: Iterable[Keys]) -> None:
        """Exactly these will be loaded, in this order."""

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
        self._batched, self.needs_whole_batches = loader.batch_sampler is not None, needs_whole_batches(loader)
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
        return self._turn(ready[1] if ready and ready[0] == keys else self._read(keys), keys)

    def _turn(self, batch: Any, keys: Keys) -> Turn:
        uncut = isinstance(batch, Uncut)
        return Turn(batch.batch if uncut else batch, len(keys) if self._batched else 1, uncut)

    def _read(self, keys: Keys) -> Any:
        batch = self._reader[keys]
        return internals.pin_memory(batch) if self._pin else batch


class ProcessFeed(LoaderFeed):
    """The same in the loader's `num_workers` processes.

    torch asks for new indices each time it hands over a batch, and cannot be told to wait. When none are known yet
    it is given an empty list, whose result is thrown away.
    """

    def __init__(self, loader: DataLoader[Any], max_share: int | None) -> None:
        super().__init__(loader, max_share)
        self.lookahead = min(loader.num_workers + 1, limits.LOOKAHEAD)
        self._persistent = loader.persistent_workers
        self._asked: deque[Keys] = deque()
        self._to_ask: deque[Keys] = deque()
        requests = _requests(self._to_ask, self._asked)
        self._batches: Iterator[Any] = iter(rebuilt(loader, self._reader, requests, self._pin, prefetch_factor=1))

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
        return self._turn(result[1], keys)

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


@dataclass
class ProcessStates:
    """Where the random numbers in a loader's processes have got to, when training alone."""

    seeds: Tensor
    """The state of the generator that the loader drew their seed from."""
    states: dict[int, dict[str, Any]] = field(default_factory=dict)
    """Each process's, after the last batch that the script took from it."""
    turns: int = 0
    """Taken in this loop, which says whose batch is next."""


class OrderedFeed(LoaderFeed):
    """The loader's processes when the whole order is known. Each loads the batches that it would in plain PyTorch."""

    def __init__(self, loader: DataLoader[Any], states: ProcessStates, *, recording: bool) -> None:
        super().__init__(loader, None)
        self._requests = _Requests()
        self._states, self._count, self._recording = states, loader.num_workers, recording
        options = {"prefetch_factor": loader.prefetch_factor, "persistent_workers": loader.persistent_workers}
        seeds = torch.Generator().set_state(states.seeds)
        self._loader = rebuilt(loader, self._reader, self._requests, self._pin, generator=seeds, **options)
        self._batches: Iterator[Any] = iter(())

    def follow(self, pieces: Iterable[Keys]) -> None:
        # Batches are dealt to the processes in turn, so a resumed loop passes over those that have had theirs.
        passed = self._states.turns % self._count
        requests = chain([[]] * passed, self._with_states(pieces) if self._recording else pieces)
        self._requests.waiting = requests
        self._batches = islice(self._loader, passed, None)

    def _with_states(self, pieces: Iterable[Keys]) -> Iterator["_Recorded"]:
        first, states = self._states.turns, dict(self._states.states)
        return (_Recorded(keys, states.pop(turn % self._count, None)) for turn, keys in enumerate(pieces, first))

    def load(self, keys: Keys) -> Turn:
        batch = next(self._batches)
        if self._recording:
            batch, recorded = batch
            self._states.states[self._states.turns % self._count] = recorded.state
        self._states.turns += 1
        return self._turn(batch, keys)

    def close(self) -> None:
        self._batches = self._requests.waiting = iter(())


class _Requests:
    waiting: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.waiting


@dataclass
class _Recorded:
    """Indices, with the random state to load them in. It comes back with the state after them."""

    keys: Keys
    state: Any


def rebuilt(loader: DataLoader[Any], reader: Dataset[Any], requests: Any, pin: bool, **options: Any) -> DataLoader[Any]:
    """The loader's processes, with a `reader` of ours that holds its dataset as `dataset`."""
    options.setdefault("num_workers", loader.num_workers)
    return DataLoader(
        reader,
        batch_size=None,
        sampler=requests,
        collate_fn=_unchanged,
        pin_memory=pin,
        timeout=loader.timeout,
        worker_init_fn=partial(_start_process, loader.worker_init_fn),
        multiprocessing_context=loader.multiprocessing_context,
        **options,
    )


def _start_process(own_function: Callable[[int], None] | None, number: int) -> None:
    """The script's code must find its own dataset in get_worker_info()."""
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)
    if own_function:
        own_function(number)


class _Reader(Dataset[Any]):
    """Maps a list of indices to a collated batch."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any], batched: bool) -> None:
        self.dataset, self._collate, self._batched = dataset, collate, batched
        self._collator = Collator(partial(_fetch, dataset), collate)

    def __getitem__(self, keys: Keys | _Recorded) -> Any:
        if isinstance(keys, _Recorded):
            if keys.state:
                seeding.restore(keys.state)
            return self[keys.keys], _Recorded([], seeding.capture(devices=False))
        if not keys:
            return None
        if not self._batched:
            return self._collate(self.dataset[keys[0]])
        return self._collator(keys) if isinstance(keys, ShareIndices) else self._collate(_fetch(self.dataset, keys))


def _fetch(dataset: Any, keys: Keys) -> Any:
    fetch_all = getattr(dataset, "__getitems__", None)
    return fetch_all(keys) if fetch_all else [dataset[key] for key in keys]


class Feeds:
    """Makes the feed for each loop, and keeps those whose loader has `persistent_workers`."""

    def __init__(self, max_share: int | None, *, recording: bool = False) -> None:
        self._max_share, self._recording = max_share, recording
        self._kept: weakref.WeakKeyDictionary[DataLoader[Any], Feed] = weakref.WeakKeyDictionary()

    def open(self, loop: Loop, states: ProcessStates | None = None) -> Feed:
        """`states` are given when training alone. A worker's processes are seeded from its own generator."""
        own = loop.source.kind == "own"
        processes = isinstance(loop.data, DataLoader) and loop.data.num_workers > 0
        processes = processes and can_start_processes(loop.data, dispensable=not own)
        if own:
            return OwnFeed(loop.data)
        if not isinstance(loader := loop.data, DataLoader):
            return ItemFeed(loop.data)
        max_share = self._max_share or loop.max_share
        if not processes:
            return LoaderFeed(loader, max_share)
        feed = self._kept.get(loader) or (
            OrderedFeed(loader, states, recording=self._recording) if states else ProcessFeed(loader, max_share)
        )
        feed.max_share = max_share
        if loader.persistent_workers:
            self._kept[loader] = feed
        return feed

    def close(self) -> None:
        self._kept.clear()

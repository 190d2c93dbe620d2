"""Brings each worker from the weights it holds to the current ones, in as few bytes as it can.

Every change makes a new revision. For each tensor the publisher keeps a short history of small changes (rows, or
compressed differences), and sends the tensor whole to a worker whose revision is older than that history. Where the
link packs, a whole tensor goes as the exact difference from the value that was last sent.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count

import torch
from torch import Tensor

from paramserver.core.holdings import Holdings
from paramserver.protocol.codecs import coding
from paramserver.protocol.codecs.feedback import Mirror
from paramserver.protocol.tensors import buckets
from paramserver.protocol.tensors.buckets import BASE, DIFFERENCE, INTEGERS, ROWS, SET, Item
from paramserver.protocol.transport import shared_memory
from paramserver.protocol.transport.memory import Bucket

Changed = dict[int, Tensor | None]
"""The tensors that changed, each with the rows that did, or None for all."""

LONGEST_HISTORY = 32
"""Applying more changes than this would take a worker longer than most links need for the whole tensor."""

_Need = int | str
"""How many of a tensor's latest changes, or the form in which to send it whole."""


@dataclass(eq=False)
class WeightBucket:
    id: int
    bucket: Bucket

    @cached_property
    def digest(self) -> bytes:
        return self.bucket.digest()


@dataclass
class _History:
    oldest: int
    """A worker older than this revision needs the whole tensor."""
    changes: deque[tuple[int, Tensor | coding.Encoded, int]] = field(default_factory=deque)
    nbytes: int = 0

    @property
    def revision(self) -> int:
        return self.changes[-1][0] if self.changes else self.oldest

    def restart(self, revision: int) -> None:
        self.oldest, self.nbytes = revision, 0
        self.changes.clear()

    def add(self, revision: int, change: Tensor | coding.Encoded, nbytes: int, whole_bytes: int) -> None:
        if self.changes and isinstance(self.changes[-1][1], Tensor) != isinstance(change, Tensor):
            self.restart(self.revision)
        self.changes.append((revision, change, nbytes))
        self.nbytes += nbytes
        while len(self.changes) > LONGEST_HISTORY or self.nbytes > whole_bytes:
            self.oldest, _, dropped = self.changes.popleft()
            self.nbytes -= dropped

    def needed_since(self, revision: int) -> _Need:
        return SET if revision < self.oldest else sum(1 for change in self.changes if change[0] > revision)


@dataclass
class _Base:
    """A tensor's bits as they last went out whole."""

    revision: int
    bits: Tensor
    previous: int = -1
    difference: Tensor | None = None
    """From the `previous` revision. It is made in the first bucket that needs it, which saves a copy."""
    behind: bool = False
    """`bits` are still of the `previous` revision, since the workers should not wait for that addition."""

    def settled(self) -> Tensor:
        if self.behind and self.difference is not None:
            self.bits.add_(self.difference)
            self.behind = False
        return self.bits


class Publisher:
    def __init__(self, served: Callable[[int], Tensor]) -> None:
        """`served` gives the value that workers should compute on."""
        self.mirror: Mirror | None = None
        self._served = served
        self._revision = 0
        self._histories: defaultdict[int, _History] = defaultdict(lambda: _History(0))
        self._bases: dict[int, _Base] = {}
        self.holdings = Holdings()
        self._buckets: dict[tuple[tuple[int, _Need], ...], WeightBucket] = {}
        self._ids = count()
        self._pool = shared_memory.Pool()

    def compress(self, spec: str | None, mirrored: dict[int, Tensor]) -> None:
        """`mirrored` is to hold what workers have of each compressed tensor. It may come from a checkpoint."""
        if spec is None:
            if self.mirror:
                self.resend(list(self.mirror.tensors))
            self.mirror = None
        elif self.mirror:
            self.mirror.spec = spec
        else:
            self.mirror = Mirror(spec)
            self.mirror.tensors = mirrored

    def prepare(self, keys: Iterable[int]) -> None:
        """Compress these tensors' changes from here on. A mirror has to start from what the workers hold."""
        self._buckets.clear()
        if self.mirror:
            for key in keys:
                if key not in self.mirror.tensors:
                    self.mirror.reset(key, self._served(key))

    def publish(self, changes: Changed) -> None:
        self._revision += 1
        self._buckets.clear()
        for key, rows in changes.items():
            history, self.holdings.revisions[key] = self._histories[key], self._revision
            if self.mirror and key in self.mirror.tensors:
                encoded = self.mirror.advance(key, served := self._served(key))
                history.add(self._revision, encoded, sum(part.nbytes for part in encoded.parts), served.nbytes)
            elif rows is not None:
                served = self._served(key)
                history.add(self._revision, rows, len(rows) * (served.nbytes // len(served) + 8), served.nbytes)
            else:
                history.restart(self._revision)

    def resend(self, keys: Collection[int]) -> None:
        """Publish these exactly."""
        self.settle()
        mirrored = self.mirror.tensors if self.mirror else {}
        for key in keys:
            mirrored.pop(key, None)
        self.publish(dict.fromkeys(keys))

    def settle(self) -> None:
        """What `publish` left for after the sending. Only then is the mirror fit for a checkpoint."""
        if self.mirror:
            self.mirror.settle()
        for base in self._bases.values():
            base.settled()

    def forget(self, keys: Collection[int]) -> None:
        self.resend(())
        mirrored = self.mirror.tensors if self.mirror else {}
        for key in keys:
            self._histories.pop(key, None)
            self._bases.pop(key, None)
            mirrored.pop(key, None)
        self.holdings.forget(keys)

    def forget_buckets(self) -> None:
        self._buckets.clear()

    def release(self) -> None:
        """No other worker is about to ask for the same differences, so their memory is free once they are sent."""
        self.settle()
        for base in self._bases.values():
            base.previous, base.difference = -1, None

    def bucket_of(self, items: Sequence[Item], *, shares_memory: bool) -> WeightBucket:
        return WeightBucket(next(self._ids), buckets.pack(items, self._pool if shares_memory else None))

    def held(self, key: int) -> Tensor:
        """What a worker that is up to date holds."""
        if self.mirror and key in self.mirror.tensors:
            self.mirror.settle()
            return self.mirror.tensors[key]
        return self._served(key)

    def buckets_for(
        self, worker: int, keys: Iterable[int], *, shares_memory: bool = False, packs: bool = False, least: int = 0
    ) -> list[WeightBucket]:
        """In one bucket, or in several of `least` bytes. Workers that need the same tensors get the same buckets."""
        held, bases = self.holdings.of[worker].revisions, self.holdings.of[worker].bases
        needs: dict[int, _Need] = {}
        current = self.holdings.revisions
        for key in keys:
            if (had := held.get(key, -1)) == (revision := current[key]):
                continue
            need, held[key] = self._histories[key].needed_since(had), revision
            needs[key] = need
            # Only a tensor that has changed since it was sent is likely to change again, and so worth a base.
            if need == SET and packs and had >= 0 and self._has_differences(key):
                needs[key] = DIFFERENCE if self._rebase(key, revision, bases.get(key)) else BASE
                bases[key] = revision
        groups = [list(needs)]
        if least:
            # Cut from the end, so that a layer's small tensors come with its large one, and not with the next layer's.
            sizes = {key: self._served(key).nbytes for key in reversed(needs)}
            groups = [group[::-1] for group in reversed(buckets.grouped(sizes, least))]
        return [self._bucket(tuple((key, needs[key]) for key in group), shares_memory) for group in groups if group]

    def _has_differences(self, key: int) -> bool:
        return self._served(key).is_floating_point() and not (self.mirror and key in self.mirror.tensors)

    def _rebase(self, key: int, revision: int, held: int | None) -> bool:
        """Whether a worker whose base is of revision `held` can take a difference."""
        base = self._bases.get(key)
        if base is None:
            base = self._bases[key] = _Base(revision, self._bits(key).clone(memory_format=torch.contiguous_format))
        elif base.revision != revision:
            bits, base.behind = base.settled(), held == base.revision
            base.previous, base.revision, base.difference = base.revision if base.behind else -1, revision, None
            if not base.behind:
                bits.copy_(self._bits(key))
        return held == base.previous

    def _bits(self, key: int) -> Tensor:
        served = self._served(key).detach()
        return served.view(INTEGERS[served.itemsize]).cpu()

    def _bucket(self, needs: tuple[tuple[int, _Need], ...], shares_memory: bool) -> WeightBucket:
        if shared := self._buckets.get(needs):
            shared.bucket.packed = shared.bucket.packed or {}
        else:
            items = [item for key, need in needs for item in self._items(key, need)]
            pool, differences = self._pool if shares_memory else None, any(need == DIFFERENCE for _, need in needs)
            bucket = buckets.blank(items, pool) if differences else buckets.pack(items, pool)
            for item, slots in zip(items, buckets.unpack(bucket), strict=True) if differences else ():
                self._fill(item, slots.parts)
            self._buckets[needs] = WeightBucket(next(self._ids), bucket)
        return self._buckets[needs]

    def _fill(self, item: Item, slots: Sequence[Tensor]) -> None:
        if item.form == DIFFERENCE and (base := self._bases[item.tensor]).difference is None:
            base.difference = torch.sub(self._bits(item.tensor), base.bits, out=slots[0])
            return
        for part, slot in zip(item.parts, slots, strict=True):
            slot.copy_(part.detach())

    def _items(self, key: int, need: _Need) -> list[Item]:
        if need == DIFFERENCE:
            base = self._bases[key]
            return [Item(key, DIFFERENCE, (base.bits if base.difference is None else base.difference,))]
        if need == BASE:
            return [Item(key, BASE, (self._bases[key].settled().view(self._served(key).dtype),))]
        if isinstance(need, str):
            return [Item(key, SET, (self.held(key),))]
        changes = [change for _, change, _ in self._histories[key].changes][-need:]
        if row_sets := [change for change in changes if isinstance(change, Tensor)]:
            rows = torch.cat(row_sets).unique() if need > 1 else row_sets[0]
            return [Item(key, ROWS, (rows[None], self.held(key).index_select(0, rows)))]
        return [Item(key, *change) for change in changes if isinstance(change, coding.Encoded)]

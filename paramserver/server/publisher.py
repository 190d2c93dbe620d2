"""Brings each worker from the weights it holds to the current ones, in as few bytes as it can.

Every change makes a new revision. For each tensor the publisher keeps a short history of small changes (rows, or
compressed differences), and sends the tensor whole to a worker whose revision is older than that history.
"""

from collections import deque
from dataclasses import dataclass, field

import torch
from torch import Tensor

from paramserver.protocol.codecs import coding
from paramserver.protocol.codecs.feedback import Mirror
from paramserver.protocol.tensors import buckets
from paramserver.protocol.tensors.buckets import ROWS, SET, Item
from paramserver.protocol.transport import shared_memory
from paramserver.protocol.transport.transfers import Bucket, Spare
from paramserver.server.state import TrainingState
from paramserver.server.updates import Changes, UpdateRule

LONGEST_HISTORY = 32
"""Applying more changes than this would take a worker longer than most links need for the whole tensor."""

_WHOLE = -1


@dataclass
class Holding:
    """What one worker holds."""

    revision: int = -1
    digests: dict[int, bytes] = field(default_factory=dict)
    """Before its first bucket, of tensors that it may have already."""


@dataclass
class _History:
    base: int = 0
    """A worker older than this revision needs the whole tensor."""
    changes: deque[tuple[int, Tensor | coding.Encoded, int]] = field(default_factory=deque)
    nbytes: int = 0

    def add(self, revision: int, change: Tensor | coding.Encoded, nbytes: int, whole_bytes: int) -> None:
        if self.changes and isinstance(self.changes[-1][1], Tensor) != isinstance(change, Tensor):
            self.base, self.nbytes = revision - 1, 0
            self.changes.clear()
        self.changes.append((revision, change, nbytes))
        self.nbytes += nbytes
        while len(self.changes) > LONGEST_HISTORY or self.nbytes > whole_bytes:
            self.base, _, dropped = self.changes.popleft()
            self.nbytes -= dropped

    def needed_since(self, revision: int) -> int:
        return _WHOLE if revision < self.base else sum(1 for change in self.changes if change[0] > revision)


class Publisher:
    def __init__(self, store: TrainingState, step: UpdateRule) -> None:
        self._store, self._step = store, step
        self._revision = 0
        aliased = store.model.parameters if step.shared_weights else []
        self._histories = {index: _History() for index in sorted(set(range(len(store.model))) - set(aliased))}
        self._mirror: Mirror | None = None
        self._digests: dict[int, bytes] = {}
        """Of the tensors that no update has changed since they were taken."""
        self._buckets: dict[tuple[tuple[int, int], ...], Bucket] = {}
        self._pool, self._spare = shared_memory.Pool(), Spare()
        if store.version:
            # A checkpoint's mirror and momentum do not fit weights that the script edits before its first loop.
            self.pause()

    def compress(self, spec: str | None) -> None:
        if spec is None:
            self._store.extras.pop("mirror", None)
            mirrored, self._mirror = self._mirror.tensors if self._mirror else {}, None
            self._resend(list(mirrored))
        elif self._mirror:
            self._mirror.spec = spec
        else:
            self._mirror = Mirror(spec)
            self._mirror.tensors = self._store.extras.setdefault("mirror", {})

    def prepare(self, means: dict[int, Tensor]) -> None:
        """Before an update. A mirror has to start from what the workers hold."""
        self._buckets.clear()
        if self._mirror:
            for index, mean in means.items():
                if index not in self._mirror.tensors and not mean.is_sparse:
                    self._mirror.reset(index, self._step.served(index))

    def publish(self, changes: Changes) -> None:
        self._revision += 1
        self._buckets.clear()
        for index, rows in changes.items():
            self._digests.pop(index, None)
            served, history = self._step.served(index), self._histories[index]
            if self._mirror and index in self._mirror.tensors:
                encoded = self._mirror.advance(index, served)
                history.add(self._revision, encoded, sum(part.nbytes for part in encoded.parts), served.nbytes)
            elif rows is not None:
                history.add(self._revision, rows, len(rows) * (served.nbytes // len(served) + 8), served.nbytes)
            else:
                self._histories[index] = _History(self._revision)

    def settle(self) -> None:
        """What `publish` left for after the sending. Only then is the store fit for a checkpoint."""
        if self._mirror:
            self._mirror.settle()

    def pause(self) -> None:
        """The script is about to get the model back."""
        self.settle()
        self._buckets.clear()
        for index in self._histories.keys() - self._digests.keys():
            self._digests[index] = buckets.digest(self._store.model[index])

    def resume(self) -> None:
        """Publish, exactly, whatever the script has edited since `pause`."""
        self._step.begin_loop()
        before, self._digests = self._digests, {}
        self.pause()
        edited = [index for index, digest in before.items() if self._digests[index] != digest]
        for index in edited:
            self._step.edited(index)
        mirror = self._store.extras.get("mirror", {})
        # No later update would make up what compression has left out of a tensor that is now frozen.
        inexact = [*edited, *mirror.keys() - self._step.movable()]
        for index in inexact:
            mirror.pop(index, None)
        self._resend(inexact)

    def _resend(self, indices: list[int]) -> None:
        self.publish({})
        for index in indices:
            self._histories[index] = _History(self._revision)

    def bucket_for(self, holding: Holding, *, shares_memory: bool) -> Bucket:
        """Workers that need the same tensors get the same bucket, which is packed once."""
        needs = tuple(
            (index, needed)
            for index, history in self._histories.items()
            if (needed := history.needed_since(holding.revision)) and not self._already_has(holding, index)
        )
        holding.revision, holding.digests = self._revision, {}
        bucket = self._buckets.get(needs)
        if bucket is None:
            items = [item for index, needed in needs for item in self._items(index, needed)]
            bucket = self._buckets[needs] = buckets.pack(items, self._pool if shares_memory else None, self._spare)
        return bucket

    def _already_has(self, holding: Holding, index: int) -> bool:
        return (
            index in holding.digests
            and holding.digests[index] == self._digests.get(index)
            and self.held(index).data_ptr() == self._store.model[index].data_ptr()
        )

    def held(self, index: int) -> Tensor:
        """What a worker that is up to date holds."""
        if self._mirror and index in self._mirror.tensors:
            self._mirror.settle()
            return self._mirror.tensors[index]
        return self._step.served(index)

    def _items(self, index: int, needed: int) -> list[Item]:
        if needed == _WHOLE:
            return [Item(index, SET, (self.held(index),))]
        changes = [change for _, change, _ in self._histories[index].changes][-needed:]
        if row_sets := [change for change in changes if isinstance(change, Tensor)]:
            rows = torch.cat(row_sets).unique() if needed > 1 else row_sets[0]
            return [Item(index, ROWS, (rows[None], self.held(index).index_select(0, rows)))]
        return [Item(index, *change) for change in changes if isinstance(change, coding.Encoded)]

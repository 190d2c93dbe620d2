"""The script's way through its epochs and loops, for the process that owns the weights: checkpoints and resuming.

A resumed script starts from its first line. Loops before the checkpoint's are skipped, and the state is restored
again on arriving there, which undoes whatever the code in between did a second time.
"""

import logging
import weakref
from collections.abc import Generator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import count
from pathlib import Path
from typing import Any

import msgpack
import torch
from torch.utils.data import DataLoader

from paramserver.checkpoint import order, snapshot
from paramserver.checkpoint.order import Order
from paramserver.checkpoint.writer import CheckpointWriter
from paramserver.core.ledger import Ledger
from paramserver.core.work import Kind, LedgerState, Work
from paramserver.protocol.errors import Error
from paramserver.protocol.manifest import source_difference
from paramserver.protocol.messages import Position, Source
from paramserver.protocol.tensors.average import Totals
from paramserver.server.state import TrainingState
from paramserver.worker.sources import Loop

log = logging.getLogger("paramserver")


@dataclass
class OpenLoop:
    """One loop that is under way."""

    position: Position
    source: Source
    order: Order
    ledger: Ledger

    @cached_property
    def _packed_keys(self) -> torch.Tensor:
        return torch.frombuffer(bytearray(msgpack.packb(self.order.keys)), dtype=torch.uint8)

    def describe(self) -> dict[str, Any]:
        work, progress = self.order.work, self.ledger.state()
        return {
            "source": (self.source.kind, self.source.length, self.source.subset and self.source.subset.hex()),
            "size": work.size,
            "batch_ends": torch.tensor(work.batch_ends, dtype=torch.int64),
            "keys": self._packed_keys,
            "beats": progress.steps,
            "remaining": [(span.start, span.stop) for span in progress.remaining],
        }


class LoopTracker:
    def __init__(self, store: TrainingState, directory: Path | None, checkpoint_every: float) -> None:
        self.open_loop: OpenLoop | None = None
        self.writer = CheckpointWriter(store, directory, checkpoint_every) if directory else None
        self._store = store
        self._seen_loaders: weakref.WeakSet[DataLoader[Any]] = weakref.WeakSet()
        self._generators: dict[str, torch.Generator] = {}
        self._saved_generators: dict[str, tuple[int, torch.Tensor]] = {}
        self._resume: dict[str, Any] | None = None
        self._stopped_early: dict[str, Any] | None = None
        self._first_epoch = 0
        if self.writer:
            snapshot.capture(store, copy_weights=False)
            if found := self.writer.files.read():
                path, saved = found
                snapshot.check_fits(store, saved, path)
                snapshot.restore(store, saved, arrived=False)
                self._resume, self._saved_generators = saved, dict(saved["generators"])
                log.info("Resuming from %s: epoch %d, version %d.", path, saved["position"][1], store.version)

    def _place(
        self, position: Position, open_loop: OpenLoop | None = None, stopped_short_of: float = 0
    ) -> dict[str, Any]:
        generators = {key: (each.initial_seed(), each.get_state()) for key, each in self._generators.items()}
        return {
            "position": position,
            "loop": open_loop.describe() if open_loop else None,
            "stopped_short_of": stopped_short_of,
            "generators": self._saved_generators | generators,
        }

    def epochs(self, loop: int, total: int | None) -> Generator[int, None, None]:
        end = float("inf") if total is None else total
        first = self._first_epoch = 0
        self._write_stopped_early()
        if (saved := self._resume) and saved["position"][0] >= loop:
            if saved["position"][0] > loop:
                return
            first = self._first_epoch = saved["position"][1]
            snapshot.restore(self._store, saved, arrived=not saved["loop"])
            self._resume = saved if saved["loop"] else None
            if end <= saved["stopped_short_of"]:
                return
        for epoch in count(first) if total is None else range(first, total):
            place = partial(self._place, (loop, epoch + 1, 0))
            try:
                yield epoch
            except GeneratorExit:
                # A break or an exception. Only how the script ends will tell which, so this is not written yet.
                if self.writer and not self.open_loop:
                    self.writer.wait()
                    self._stopped_early = snapshot.capture(self._store, copy_weights=True) | place(None, end)
                raise
            if self.writer:
                self.writer.save_now(place) if epoch + 1 == total else self.writer.save_unless_busy(place)

    def begin(self, position: Position, loop: Loop) -> OpenLoop | None:
        """None for a loop that was finished before the checkpoint."""
        self._write_stopped_early()
        self._store.model.check_unchanged()
        self._track_generators(position, loop)
        first_use = isinstance(loop.data, DataLoader) and loop.data not in self._seen_loaders
        if first_use:
            self._seen_loaders.add(loop.data)
        saved = self._resume
        if saved and position < tuple(saved["position"]):
            return None
        self._resume = None
        if saved and position == tuple(saved["position"]) and saved["loop"]:
            drawn, progress = self._reopen(saved["loop"], loop)
            snapshot.restore(self._store, saved, arrived=True)
        else:
            drawn, progress = order.draw(loop, first_use=first_use and not self._first_epoch), None
            self._store.totals = Totals()
        if self.writer:
            self.writer.unmark()
        self.open_loop = OpenLoop(position, loop.source, drawn, Ledger(drawn.work, progress))
        return self.open_loop

    def _track_generators(self, position: Position, loop: Loop) -> None:
        for slot, generator in enumerate(order.generators_of(loop) if self.writer else []):
            key = f"{position[0]} {position[2]} {slot}"
            seed, state = self._saved_generators.pop(key, (None, None))
            # One that the script seeds afresh each epoch has another seed, and is already as it should be.
            if state is not None and seed == generator.initial_seed() and generator not in self._generators.values():
                generator.set_state(state.clone())
            self._generators[key] = generator

    def _reopen(self, saved: dict[str, Any], loop: Loop) -> tuple[Order, LedgerState]:
        kind, length, subset = saved["source"]
        source = Source(kind, length, subset and bytes.fromhex(subset))
        if difference := source_difference(loop.source, source, "in the checkpoint", "in this script"):
            raise Error(
                f"Cannot resume in the middle of this loop: {difference}. Use the same data, or another --run-dir."
            )
        work = Work(Kind(kind), saved["size"], tuple(saved["batch_ends"].tolist()))
        if work.kind is not Kind.BATCHES:
            work = replace(work, limit=loop.limit)
        progress = LedgerState(saved["beats"], tuple(range(*span) for span in saved["remaining"]))
        return Order(work, msgpack.unpackb(saved["keys"].numpy().tobytes())), progress

    def between_updates(self) -> None:
        if self.writer and self.open_loop:
            self.writer.save_if_due(partial(self._place, self.open_loop.position, self.open_loop))

    def end(self, *, stands_alone: bool) -> None:
        """The script is leaving the loop, with the training state whole."""
        open_loop, self.open_loop = self.open_loop, None
        if self.writer and open_loop:
            if stands_alone:
                # Workers cannot go back to an earlier loop of the script, so a restart must never need them to.
                self.writer.save_now(partial(self._place, open_loop.position, open_loop))
            else:
                self.writer.mark(self._place(open_loop.position, open_loop))

    def _write_stopped_early(self) -> None:
        contents, self._stopped_early = self._stopped_early, None
        if self.writer and contents:
            self.writer.write_now(contents)

    def close(self, *, finished: bool, whole: bool) -> None:
        """`whole` is false if the script was stopped in the middle of an update."""
        if not self.writer:
            return
        if self.open_loop and whole:
            self.writer.save_now(partial(self._place, self.open_loop.position, self.open_loop))
        elif finished and self._stopped_early:
            self._write_stopped_early()
        elif not self.open_loop:
            self.writer.save_mark()
        self.writer.wait()

"""The script's way through its epochs and loops, for the process that owns the weights: checkpoints and resuming.

A resumed script starts from its first line. Loops before the checkpoint's are skipped, and the state is restored
again on arriving there, which undoes whatever the code in between did a second time.

Workers cannot go back to an earlier top-level loop. So none opens before a checkpoint is past the one before it, and
a loop that the checkpoint has finished is not opened again.
"""

import logging
import math
import sys
from collections.abc import Generator
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, Protocol

import torch
from torch.utils.data import DataLoader

from paramserver.checkpoint import frames, migration, order, overrides, snapshot, variables
from paramserver.checkpoint.order import Order
from paramserver.checkpoint.plain import from_plain
from paramserver.checkpoint.writer import CheckpointWriter
from paramserver.core.ledger import Ledger
from paramserver.core.work import Kind, LedgerState, Work
from paramserver.protocol.errors import Error
from paramserver.protocol.manifest import source_difference
from paramserver.protocol.messages import Position, Source
from paramserver.protocol.tensors.average import Totals
from paramserver.server.training_state import TrainingState
from paramserver.worker.loops.sources import Loop

log = logging.getLogger("paramserver")

_MOST_PASSED = 1000


class Signals(Protocol):
    """Inside `with`, they are held."""

    received: int

    def __enter__(self) -> None: ...

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None: ...


@dataclass
class OpenLoop:
    """One loop that is under way."""

    position: Position
    source: Source
    order: Order
    ledger: Ledger
    arguments: dict[str, int | None]
    """What the script gave for it."""
    left: bool = False
    """By `break`."""

    def describe(self) -> dict[str, Any]:
        progress = self.ledger.state()
        return {
            "source": (self.source.kind, self.source.length, self.source.subset and self.source.subset.hex()),
            "size": self.order.work.size,
            "order": self.order.saved if progress.remaining or not self.order.work.portable else None,
            "steps": progress.steps,
            "remaining": [(span.start, span.stop) for span in progress.remaining],
            "arguments": self.arguments,
            "left": self.left,
            "done": self.left or self.ledger.finished,
        }


class LoopTracker:
    def __init__(self, store: TrainingState, directory: Path | None, checkpoint_every: float, signals: Signals) -> None:
        self.open_loop: OpenLoop | None = None
        self.writer = CheckpointWriter(store, directory, checkpoint_every) if directory else None
        self.variables = variables.Variables(saving=bool(directory))
        self._store, self._signals = store, signals
        self._resume: dict[str, Any] | None = None
        """The checkpoint, until the script arrives at its place."""
        self._idle: str | None = None
        """What to say if a resumed script opens no loop."""
        self._passed: dict[Position, tuple[int, dict[str, tuple[float, float]]]] = {}
        """The version and the totals after each loop that a resumed script would skip, since it may act on them."""
        self._epochs: dict[int, int | None] = {}
        self._settings: dict[str, overrides.Values] = {}
        self._restored_settings: overrides.Values | None = None
        self._former_generators: dict[str, Any] = {}
        self._seen_generators: list[torch.Generator] = []
        self._former_processes = False
        self._before: snapshot.BeforeUpdate | None = None
        self._variables_before: dict[str, Any] | None = None
        """Set while this process computes an update."""
        self._unsaved_exit = self._raised = self._closed = False
        if self.writer:
            snapshot.capture(store, copy_weights=False)
            self._settings = {"join": overrides.of_script(store)}
            if found := self.writer.files.read():
                self._start_from(*found)
                self.writer.version = store.version

    def _start_from(self, path: Path, saved: dict[str, Any]) -> None:
        store, script = self._store, self._settings["join"]
        snapshot.check_fits(store, saved, path)
        snapshot.restore(store, saved, arrived=False)
        self._resume, self._passed, self._epochs = saved, dict(saved["passed"]), dict(saved["epochs"])
        self._former_generators = from_plain(saved["generators"])
        self._settings = saved["settings"] or {"join": script | overrides.guessed(saved)}
        self._restored_settings = overrides.of_optimizers(store)
        self._idle = f"The checkpoint in {path.parent} is at the end of the script's loops, at version {store.version}"
        log.info("Resuming from %s: epoch %d, version %d.", path, saved["position"][1], store.version)
        overrides.warn(overrides.differences(script, self._settings["join"], overrides.of_script(store)))

    def _place(
        self, position: Position, open_loop: OpenLoop | None = None, stopped_short_of: float = 0
    ) -> dict[str, Any]:
        return {
            "position": position,
            "loop": open_loop.describe() if open_loop else None,
            "stopped_short_of": stopped_short_of,
            "variables": self.variables.plain(self._variables_before or self.variables.capture()),
            "generators": dict(self._former_generators),
            "settings": self._settings,
            "passed": dict(self._passed),
            "epochs": dict(self._epochs),
        }

    def _enter(self, position: Position, loop: Loop | None) -> None:
        """The script has come to `epochs`, or to a loop."""
        if not self.writer:
            return
        if self._restored_settings is not None or "loop" not in self._settings:
            self._compare_settings()
        if self._unsaved_exit:
            self._unsaved_exit = False
            self.variables.look(loop)
            with self._signals:
                self.writer.save_now(partial(self._place, position))

    def _compare_settings(self) -> None:
        """At the first loop. What the script has set since `join` is about to be overridden too."""
        settings, restored = overrides.of_optimizers(self._store), self._restored_settings
        self._restored_settings = None
        if restored is not None:
            overrides.warn(overrides.differences(settings, self._settings.get("loop", restored), restored))
        self._settings.setdefault("loop", settings if restored is None else {})

    def _arrive(self, saved: dict[str, Any], loop: Loop | None) -> None:
        if saved["variables"]:
            self.variables.restore(saved["variables"], loop)
        else:
            self._former_processes = not loop
        snapshot.restore(self._store, saved, arrived=True)
        self._resume = None

    def _skip(self, position: Position) -> None:
        if passed := self._passed.get(position):
            self._store.version, self._store.totals = passed[0], Totals(passed[1])

    def _pass(self, position: Position) -> None:
        self._passed[position] = self._store.version, dict(self._store.totals.sums)
        if len(self._passed) > _MOST_PASSED:
            del self._passed[next(iter(self._passed))]

    def _give_up_arriving(self) -> None:
        saved, self._resume = self._resume, None
        if saved:
            self._store.version = saved["version"]
        if saved and saved["loop"] and not saved["loop"]["done"]:
            self._idle = None
            log.warning(
                "The script did not come back to where its checkpoint was written (loop %d, epoch %d), so the rest "
                "of that loop is not trained. The weights are the checkpoint's, of version %d. To resume there, make "
                "the same calls of epochs(), batches() and steps() as before.",
                *saved["position"][:2],
                saved["version"],
            )

    def epochs(self, loop: int, total: int | None) -> Generator[int, None, None]:
        end, first = math.inf if total is None else total, 0
        self._enter((loop, 0, 0), None)
        if (saved := self._resume) and saved["position"][0] > loop:
            if (then := self._epochs.get(loop, total)) != total:
                overrides.warn([f"run.epochs({total}) is skipped, since the run finished it as run.epochs({then})"])
            self._skip((loop, -1, 0))
            return
        self._epochs[loop] = total
        if saved and saved["position"][0] == loop:
            first = saved["position"][1]
            if saved["loop"]:
                snapshot.restore(self._store, saved, arrived=False)
            else:
                self._arrive(saved, None)
            if end <= saved["stopped_short_of"]:
                self._idle = self._idle and f"{self._idle}, where `break` left run.epochs() in epoch {first - 1}"
            if end <= max(first, saved["stopped_short_of"]):
                self._give_up_arriving()
                self._pass((loop, -1, 0))
                self._say_if_idle(interactive=True)
                return
        for epoch in count(first) if total is None else range(first, total):
            self._raised, signals = False, self._signals.received
            try:
                yield epoch
            except GeneratorExit:
                # A `break` from an `except` around the epoch's work has not finished anything.
                if frames.left_by_break() and not self._raised and signals == self._signals.received:
                    self._end_epoch((loop, epoch + 1, 0), last=True, stopped_short_of=end)
                else:
                    self._unsaved_exit = not self._resume
                    self._pass((loop, -1, 0))
                raise
            self._end_epoch((loop, epoch + 1, 0), last=epoch + 1 == total)

    def _end_epoch(self, following: Position, *, last: bool, stopped_short_of: float = 0) -> None:
        if not self.writer or self.open_loop or self._closed:
            return
        self._give_up_arriving()
        self._passed = {at: kept for at, kept in self._passed.items() if at[0] != following[0]}
        if last:
            self._pass((following[0], -1, 0))
        self.variables.look(None)
        place = partial(self._place, following, None, stopped_short_of)
        with self._signals:
            self.writer.save_now(place) if last else self.writer.save_unless_busy(place)

    def begin(self, position: Position, loop: Loop) -> OpenLoop | None:
        """None for a loop that was finished before the checkpoint."""
        self._enter(position, loop)
        self._store.model.check_unchanged()
        loader = loop.data if isinstance(loop.data, DataLoader) else None
        if loader is not None and self._former_generators:
            key = f"{position[0]} {position[2]}"
            migration.apply_generators(self._former_generators, self._seen_generators, key, loader)
        saved = self._resume
        if saved and position < tuple(saved["position"]):
            if loader is not None and not saved["variables"]:
                self.variables.processes_of(loader)
            self._skip(position)
            return None
        arguments = {"limit": loop.limit, "batch_size": getattr(loader, "batch_size", None)}
        if saved and position == tuple(saved["position"]) and saved["loop"]:
            open_loop = self._reopen(position, saved["loop"], loop, arguments)
            self._arrive(saved, loop)
            if loader is not None:
                self.variables.processes_of(loader)
            if open_loop.left or open_loop.ledger.finished:
                self._idle = self._idle and self._idle + (", where `break` left the last" if open_loop.left else "")
                self._pass(position)
                return None
        else:
            self._arrive(saved, loop) if saved and position == tuple(saved["position"]) else self._give_up_arriving()
            if loader is not None and self._former_processes:
                # Format 1 does not say which loaders had started their processes. This one most likely had.
                self._former_processes = False
                self.variables.processes_of(loader)
            drawn = self.variables.draw(loop)
            open_loop = OpenLoop(position, loop.source, drawn, Ledger(drawn.work), arguments)
            self._store.totals = Totals()
        self._idle = None
        if self.writer:
            self.variables.look(loop)
        self.open_loop = open_loop
        if self.writer:
            self.writer.unmark()
        return open_loop

    def _reopen(self, position: Position, saved: dict[str, Any], loop: Loop, arguments: dict[str, Any]) -> OpenLoop:
        kind, length, subset = saved["source"]
        source = Source(kind, length, subset and bytes.fromhex(subset))
        if difference := source_difference(loop.source, source, "in the checkpoint", "in this script"):
            raise Error(
                f"Cannot resume in the middle of this loop: {difference}. Use the same data, or another --run-dir."
            )
        if saved["order"]:
            drawn = order.reopen(saved["order"], Kind(kind), saved["size"], loop.limit)
        else:
            drawn = Order(Work(Kind(kind), saved["size"]))
        then = saved["arguments"]
        if drawn.work.kind is Kind.BATCHES and then:
            overrides.warn([f"{line} in this loop" for line in overrides.differences(arguments, then, then)])
            arguments = then
        progress = LedgerState(saved["steps"], tuple(range(*span) for span in saved["remaining"]))
        left = saved["left"] and arguments["limit"] == then["limit"]
        return OpenLoop(position, loop.source, drawn, Ledger(drawn.work, progress), arguments, left)

    def before_update(self) -> None:
        """This process is about to compute one itself, which moves generators and buffers before it is applied."""
        if not self.writer:
            return
        if self._before:
            self._before.refresh()
        else:
            self._before = snapshot.BeforeUpdate(self._store)
        self._variables_before = self.variables.capture()

    def updated(self) -> None:
        self._variables_before = None

    def between_updates(self) -> None:
        if self.writer and self.open_loop and self.writer.due:
            self.writer.save_unless_busy(partial(self._place, self.open_loop.position, self.open_loop))

    def end(self, *, stands_alone: bool) -> None:
        """The loop is done."""
        if self.writer and (open_loop := self.open_loop) and not self._closed:
            with self._signals:
                self.updated()
                if stands_alone:
                    self.writer.save_now(partial(self._place, open_loop.position, open_loop))
                else:
                    self.writer.mark(self._place(open_loop.position, open_loop))
                self._pass(open_loop.position)
                self.open_loop = None
        self.open_loop = None

    def leave(self, *, stands_alone: bool, whole: bool) -> None:
        """The script has left the loop from inside a turn, by `break` or by an exception."""
        if self.open_loop and whole and frames.left_by_break():
            self.open_loop.left = True
            self.end(stands_alone=stands_alone)
        elif self.open_loop:
            self._raised, self._unsaved_exit = True, stands_alone
            # Now, since the script may catch the exception, and go on to change the model.
            with self._signals:
                self._save_open_loop(whole)
                self._pass(self.open_loop.position)
                self.open_loop = self._variables_before = None

    def _save_open_loop(self, whole: bool) -> None:
        if self.writer and self.open_loop and whole and not self._closed:
            before = self._before if self._variables_before else None
            self.writer.save_now(partial(self._place, self.open_loop.position, self.open_loop), before)

    def _say_if_idle(self, *, interactive: bool = False) -> None:
        # A notebook's run may never be closed.
        if self._idle and (not interactive or hasattr(sys, "ps1")):
            log.warning(
                "%s. Nothing was left to train, and its weights are loaded. To train on, ask for more epochs or "
                "steps. To start afresh, use another --run-dir.",
                self._idle,
            )
            self._idle = None

    def close(self, *, finished: bool, whole: bool) -> None:
        """`whole` is false if the script was stopped in the middle of an update.

        Raises Error if the script `finished` and its last checkpoint is lost. Otherwise it already has an error.
        """
        if not self.writer:
            return
        try:
            with self._signals:
                self._save_open_loop(whole) if self.open_loop else self.writer.save_mark()
                failure = self.writer.close()
                if failure and not finished:
                    log.error("%s", failure)
        finally:
            self._closed = True
        if finished:
            self._give_up_arriving()
            self._say_if_idle()
        if finished and failure:
            raise failure

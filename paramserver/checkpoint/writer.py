"""Decides when to take a checkpoint, and writes it while training goes on."""

import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from paramserver.checkpoint import snapshot
from paramserver.checkpoint.files import CheckpointFiles
from paramserver.protocol.tensors import buckets
from paramserver.server.state import TrainingState

log = logging.getLogger("paramserver")

Place = Callable[[], dict[str, Any]]
"""Describes where the script is."""


class CheckpointWriter:
    def __init__(self, store: TrainingState, directory: Path, every: float) -> None:
        self.files = CheckpointFiles(directory)
        self.failing = False
        self._store, self._every = store, every
        self._last = time.monotonic()
        self._writer: threading.Thread | None = None
        self._fallback: tuple[dict[str, Any], list[bytes]] | None = None

    @property
    def _busy(self) -> bool:
        return self._writer is not None and self._writer.is_alive()

    def save_if_due(self, place: Place) -> None:
        if time.monotonic() - self._last >= self._every:
            self.save_unless_busy(place)

    def save_unless_busy(self, place: Place) -> None:
        """One that is still being written is recent enough, and a second copy in memory is not worth it."""
        if not self._busy:
            contents = snapshot.capture(self._store, copy_weights=True) | place()
            self._last, self._fallback = time.monotonic(), None
            self._writer = threading.Thread(target=self._write, args=[contents], name="paramserver-checkpoint")
            self._writer.start()

    def save_now(self, place: Place) -> None:
        self.write_now(snapshot.capture(self._store, copy_weights=False) | place())

    def write_now(self, contents: dict[str, Any]) -> None:
        self.wait()
        self._last, self._fallback = time.monotonic(), None
        self._write(contents)

    def mark(self, place: dict[str, Any]) -> None:
        """Remember this point, without copying weights, in case the script is stopped before the next checkpoint.

        The code after a loop may be halfway through changing `state` by then, and it runs again on resuming.
        """
        self._fallback = snapshot.capture(self._store, copy_weights=False) | place, self._digests()

    def unmark(self) -> None:
        self._fallback = None

    def save_mark(self) -> None:
        if self._fallback:
            contents, digests = self._fallback
            if digests == self._digests():
                self.write_now(contents)

    def _digests(self) -> list[bytes]:
        return [buckets.digest(self._store.model[index]) for index in range(len(self._store.model))]

    def wait(self) -> None:
        if self._writer:
            self._writer.join()

    def _write(self, contents: dict[str, Any]) -> None:
        try:
            self.files.write(contents)
        except OSError as error:
            if not self.failing:
                log.warning(
                    "Cannot write a checkpoint to %s (%s). The last good one is kept, and training goes on. Make room.",
                    self.files.latest.parent,
                    error.strerror,
                )
            self.failing = True
        else:
            if self.failing:
                log.info("Checkpoints are being written again.")
            self.failing = False

"""Decides when to take a checkpoint, and writes it while training goes on."""

import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from paramserver.checkpoint import snapshot
from paramserver.checkpoint.files import CheckpointFiles
from paramserver.checkpoint.run_directory import remedy
from paramserver.protocol.errors import Error
from paramserver.protocol.tensors import numerics
from paramserver.server.training_state import TrainingState

log = logging.getLogger("paramserver")

Place = Callable[[], dict[str, Any]]
"""Describes where the script is."""


class CheckpointWriter:
    def __init__(self, store: TrainingState, directory: Path, every: float) -> None:
        self.files = CheckpointFiles(directory)
        self.version: int | None = None
        """Of the newest checkpoint on the disk."""
        self._trouble: tuple[str, str] | None = None
        """Why the latest attempt failed, and the remedy."""
        self._store, self._every = store, every
        self._last = time.perf_counter()
        self._writer: threading.Thread | None = None
        self._fallback: tuple[dict[str, Any], list[bytes]] | None = None

    @property
    def _busy(self) -> bool:
        return self._writer is not None and self._writer.is_alive()

    @property
    def due(self) -> bool:
        return time.perf_counter() - self._last >= self._every and not self._busy

    def save_unless_busy(self, place: Place) -> None:
        """One that is still being written is recent enough, and a second copy in memory is not worth it."""
        if not self._busy:
            contents = snapshot.capture(self._store, copy_weights=True) | place()
            self._last, self._fallback = time.perf_counter(), None
            self._writer = threading.Thread(target=self._write, args=[contents], name="paramserver-checkpoint")
            self._writer.start()

    def save_now(self, place: Place, before: snapshot.BeforeUpdate | None = None) -> None:
        self._write_now(snapshot.capture(self._store, copy_weights=False, before=before) | place())

    def _write_now(self, contents: dict[str, Any]) -> None:
        self.wait()
        self._write(dict(contents))
        # Room may have been made by the time that the script ends.
        self._last, self._fallback = time.perf_counter(), (contents, self._digests()) if self._trouble else None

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
                self._write_now(contents)

    def _digests(self) -> list[bytes]:
        return [numerics.digest(self._store.model[index]) for index in range(len(self._store.model))]

    def wait(self) -> None:
        if self._writer:
            self._writer.join()

    def _write(self, contents: dict[str, Any]) -> None:
        version = contents["version"]
        try:
            self.files.write(contents)
        except Exception as error:
            if isinstance(error, OSError):
                trouble = error.strerror or str(error), remedy(error)
            else:
                trouble = f"{type(error).__name__}: {error}", "Check that torch.save takes the model's state_dict."
            if trouble != self._trouble:
                log.warning(
                    "Cannot write a checkpoint to %s (%s). The last good one is kept, and training goes on. %s",
                    self.files.directory,
                    *trouble,
                )
            self._trouble = trouble
        else:
            if self._trouble:
                log.info("Checkpoints are being written again.")
            self._trouble, self.version = None, version

    def close(self) -> Error | None:
        """What to end the run with, if its last checkpoint is not on the disk."""
        self.wait()
        if self._trouble:
            cause, advice = self._trouble
            kept = "There is none" if self.version is None else f"The last good one is of version {self.version}"
            return Error(
                f"The run's last checkpoint could not be written to {self.files.directory} ({cause}). {kept}, and "
                f"the run got to version {self._store.version}. {advice} Then start it again with this run directory."
            )
        if not self.files.settle():
            log.warning(
                "Another program has %s open, so the last checkpoint is %s. Resuming finds it there.",
                self.files.latest,
                self.files.next.name,
            )
        return None

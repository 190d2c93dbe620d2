"""Checkpoint files: written whole or not at all, checked before they are trusted, and never unpickled freely.

A file is what torch.save writes, followed by a line with the SHA-256 of all that comes before it. torch.load
ignores that line.
"""

import hashlib
import logging
import os
from itertools import count
from pathlib import Path
from typing import IO, Any

import torch

from paramserver.protocol.errors import Error

log = logging.getLogger("paramserver")

FORMAT = 1
_MARK = b"\nsha256 "
_TRAILER_BYTES = len(_MARK) + 64


class Damaged(Exception):
    pass


class CheckpointFiles:
    def __init__(self, directory: Path) -> None:
        self.latest = directory / "checkpoint.pt"
        self.previous = directory / "checkpoint.previous.pt"
        self._latest_damaged = False

    def read(self) -> tuple[Path, dict[str, Any]] | None:
        """The newest sound checkpoint. This changes no file."""
        problems = []
        for path in filter(Path.exists, (self.latest, self.previous)):
            try:
                contents = _read(path)
            except Damaged as damage:
                problems.append(f"{path} {damage}")
                continue
            if problems:
                self._latest_damaged = True
                log.warning("%s, so the run resumes from the checkpoint before it.", problems[0])
            return path, contents
        if problems:
            raise Error(f"{', and '.join(problems)}. Restore a copy, or start afresh with another --run-dir.")
        return None

    def write(self, contents: dict[str, Any]) -> None:
        """Raises OSError if it cannot, and then the files are as they were.

        It empties `contents` before waiting for the disk, to free the memory.
        """
        partial = self.latest.with_suffix(".partial")
        try:
            with partial.open("wb") as file:
                writer = _HashingWriter(file)
                try:
                    torch.save({"format": FORMAT, **contents}, writer)  # type: ignore[arg-type]
                finally:
                    # torch reports a failed write as an error of its own, without the cause.
                    if writer.error:
                        raise writer.error
                contents.clear()
                file.write(_MARK + writer.hash.hexdigest().encode())
                file.flush()
                os.fsync(file.fileno())
        except BaseException:
            partial.unlink(missing_ok=True)
            raise
        if self._latest_damaged and self.latest.exists():
            self.latest.rename(self._aside())
        elif self.latest.exists():
            # Freeing a file is the slow part. Doing it first leaves checkpoint.pt absent only for an instant.
            self.previous.unlink(missing_ok=True)
            self.latest.rename(self.previous)
        self._latest_damaged = False
        partial.replace(self.latest)

    def _aside(self) -> Path:
        names = (self.latest.with_suffix(f".damaged-{number}.pt") for number in count(1))
        return next(name for name in names if not name.exists())


class _HashingWriter:
    def __init__(self, file: IO[bytes]) -> None:
        self.hash = hashlib.sha256()
        self.error: OSError | None = None
        self._file = file

    def write(self, data: bytes) -> int:
        self.hash.update(data)
        try:
            self._file.write(data)
        except OSError as error:
            self.error = self.error or error
        return len(data)

    def flush(self) -> None:
        pass


def _read(path: Path) -> dict[str, Any]:
    left = path.stat().st_size - _TRAILER_BYTES
    checksum = hashlib.sha256()
    try:
        with path.open("rb") as file:
            while left > 0 and (block := file.read(min(left, 1 << 22))):
                checksum.update(block)
                left -= len(block)
            if file.read() != _MARK + checksum.hexdigest().encode():
                raise Damaged("is truncated or corrupted")
    except OSError as error:
        raise Damaged(f"cannot be read ({error.strerror})") from None
    try:
        contents: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        written_as = contents["format"]
    except Exception:
        raise Damaged("is not a paramserver checkpoint") from None
    if written_as != FORMAT:
        raise Error(f"{path} is in format {written_as}, from a later paramserver than this. Upgrade to resume it.")
    return contents

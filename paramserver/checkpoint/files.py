"""Checkpoint files: written whole or not at all, checked before they are trusted, and never unpickled freely.

A file is what torch.save writes, followed by a line with the SHA-256 of all that comes before it. torch.load
ignores that line. A large order of indices has a file of its own, which every checkpoint of its loop refers to.
"""

import contextlib
import errno
import hashlib
import logging
from itertools import count
from pathlib import Path
from typing import IO, Any

import torch

from paramserver.checkpoint import migration
from paramserver.checkpoint.run_directory import remedy
from paramserver.protocol import system
from paramserver.protocol.errors import Error

log = logging.getLogger("paramserver")

FORMAT = 2
_MARK = b"\nsha256 "
_TRAILER_BYTES = len(_MARK) + 64
_ORDERS = "order-????????????????.pt"


class Damaged(Exception):
    pass


class CheckpointFiles:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.latest = directory / "checkpoint.pt"
        self.previous = directory / "checkpoint.previous.pt"
        self.next = directory / "checkpoint.next.pt"
        """Where a whole checkpoint waits while another program has the latest open, which on Windows pins it."""
        self._damaged: set[Path] = set()
        self._orders: dict[Path, str | None] = {}
        """The order's file that each checkpoint refers to, for those that this process has read or written."""

    def read(self) -> tuple[Path, dict[str, Any]] | None:
        """The newest sound checkpoint, in today's format. This changes no file."""
        problems = []
        for path in filter(Path.exists, (self.next, self.latest, self.previous)):
            try:
                contents = self._with_order(path, migration.migrated(_read(path)))
            except Damaged as damage:
                problems.append(f"{path} {damage}")
                self._damaged.add(path)
                continue
            if problems:
                log.warning("%s, so the run resumes from the checkpoint before it.", problems[0])
            return path, contents
        if problems:
            raise Error(f"{', and '.join(problems)}. Restore a copy, or start afresh with another --run-dir.")
        return None

    def _with_order(self, path: Path, contents: dict[str, Any]) -> dict[str, Any]:
        name = _order_file(contents)
        if name:
            try:
                contents["loop"]["order"] = _read(self.directory / Path(name).name)
            except Damaged as damage:
                raise Damaged(f"needs {name}, which {damage}") from None
        self._orders[path] = name
        return contents

    def write(self, contents: dict[str, Any]) -> None:
        """Raises OSError if it cannot, and then the checkpoints are as they were.

        It empties `contents` before waiting for the disk, to free the memory.
        """
        if name := _order_file(contents):
            if not (self.directory / name).exists():
                self._write(self.directory / name, dict(contents["loop"]["order"]))
                system.sync_directory(self.directory)
            contents["loop"] = contents["loop"] | {"order": {"file": name}}
        self._set_aside(self.next)
        self._write(self.next, contents)
        self._orders[self.next] = name
        self.settle()

    def settle(self) -> bool:
        """Make the newest checkpoint the latest. False while another program prevents that."""
        if self.next in self._damaged or not self.next.exists():
            return True
        try:
            self._set_aside(self.latest)
            if self.latest.exists():
                # If only the previous one is pinned, it stays, and the latest is replaced.
                with contextlib.suppress(PermissionError):
                    # Freeing a file is the slow part. Doing it first leaves checkpoint.pt absent only for an instant.
                    self.previous.unlink(missing_ok=True)
                    self._move(self.latest, self.previous)
            self._move(self.next, self.latest)
        except PermissionError:
            return False
        finally:
            system.sync_directory(self.directory)
            self._remove_unused_orders()
        return True

    def _move(self, source: Path, target: Path) -> None:
        system.replace(source, target)
        self._orders.pop(target, None)
        if source in self._orders:
            self._orders[target] = self._orders.pop(source)

    def _set_aside(self, path: Path) -> None:
        if path in self._damaged and path.exists():
            names = (self.latest.with_suffix(f".damaged-{number}.pt") for number in count(1))
            path.rename(next(name for name in names if not name.exists()))
        self._damaged.discard(path)

    def _remove_unused_orders(self) -> None:
        if all(path in self._orders for path in filter(Path.exists, (self.next, self.latest, self.previous))):
            with contextlib.suppress(OSError):
                for path in self.directory.glob(_ORDERS):
                    if path.name not in self._orders.values():
                        path.unlink()

    def _write(self, path: Path, contents: dict[str, Any]) -> None:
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
                system.sync_file(file.fileno())
            system.replace(partial, path)
        except BaseException:
            with contextlib.suppress(OSError):
                partial.unlink()
            raise


def _order_file(contents: dict[str, Any]) -> str | None:
    order = (contents.get("loop") or {}).get("order")
    return order["file"] if order else None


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
    checksum = hashlib.sha256()
    try:
        left = path.stat().st_size - _TRAILER_BYTES
        with path.open("rb") as file:
            while left > 0 and (block := file.read(min(left, 1 << 22))):
                checksum.update(block)
                left -= len(block)
            if file.read() != _MARK + checksum.hexdigest().encode():
                raise Damaged("is truncated or corrupted")
    except OSError as error:
        # These say nothing against the file, so going back to an older one would lose work for no reason.
        if error.errno in (errno.EMFILE, errno.ENFILE, errno.EACCES):
            raise Error(f"Cannot read {path} ({error.strerror}). {remedy(error)}") from None
        raise Damaged(f"cannot be read ({error.strerror})") from None
    try:
        mapped = system.replaces_open_files()
        contents: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
        written_as = contents["format"]
    except Exception:
        raise Damaged("is not a paramserver checkpoint") from None
    if written_as not in range(1, FORMAT + 1):
        raise Error(f"{path} is in format {written_as}, from a later paramserver than this. Upgrade to resume it.")
    return contents

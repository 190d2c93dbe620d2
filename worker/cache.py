"""Large tensors that do not change, kept on the worker's disk from run to run.

A file is named by the SHA-256 of its bytes, which this machine computes when it writes the file and whenever it reads
it. So no peer can plant one under another's name, and a damaged one is fetched afresh.
"""

import contextlib
import hashlib
import logging
import os
import shutil
import tempfile
import time
from pathlib import Path

import torch
from torch import Tensor

from paramserver.protocol import system
from paramserver.protocol.tensors import numerics

log = logging.getLogger("paramserver")

LEFT_FREE = 2 << 30
"""Bytes of the disk that are never taken."""

_SLICE = 16 << 20
_ABANDONED = 3600.0
"""Seconds after which a draft is that of a process that was killed."""


class TensorCache:
    def __init__(self, limit: int) -> None:
        self._limit, self._folder = limit, system.cache_folder() / "tensors"
        self._used: set[Path] = set()
        """By this run, which must not push its own tensors out."""
        self._has_warned = False

    def recall(self, digest: bytes, like: Tensor) -> Tensor | None:
        """Mapped from its file. Writing to it changes only this process's pages."""
        path = self._folder / digest.hex()
        with contextlib.suppress(OSError, RuntimeError, ValueError):
            if (mapped := _mapped_if_sound(path, like.nbytes, digest)) is not None:
                self._used.add(path)
                os.utime(path)
                return mapped.view(like.dtype).view(like.shape)
            path.unlink()
            log.warning("%s was damaged, so that tensor is fetched again.", path)
        return None

    def keep(self, digest: bytes, tensor: Tensor) -> None:
        """Unless it has changed since the server took that digest, or there is no room."""
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            if self._make_room(tensor.nbytes):
                self._write(digest, tensor)
        except OSError as error:
            self._warn(error.strerror or str(error))

    def _write(self, digest: bytes, tensor: Tensor) -> None:
        summed = hashlib.sha256()
        with tempfile.TemporaryDirectory(".draft", dir=self._folder) as folder:
            with open(draft := Path(folder, "tensor"), "wb") as file:
                for part in tensor.view(-1).split(_SLICE // tensor.itemsize):
                    summed.update(data := numerics.bytes_of(part))
                    file.write(data)
            if summed.digest() == digest:
                system.replace(draft, path := self._folder / digest.hex())
                self._used.add(path)

    def _make_room(self, size: int) -> bool:
        """The least recently used go first."""
        for draft in self._folder.glob("*.draft"):
            with contextlib.suppress(OSError):
                if time.time() - draft.stat().st_mtime > _ABANDONED:
                    shutil.rmtree(draft)
        files = sorted((each.stat().st_mtime, each.stat().st_size, Path(each)) for each in os.scandir(self._folder))
        over_limit = sum(each[1] for each in files if not each[2].suffix) + size - self._limit
        excess = max(over_limit, LEFT_FREE + size - shutil.disk_usage(self._folder).free)
        spare = [(taken, path) for _, taken, path in files if path not in self._used and not path.suffix]
        if excess > sum(taken for taken, _ in spare):
            self._warn("--cache is too small" if excess == over_limit else "the disk is nearly full")
            return False
        for taken, path in spare:
            if excess > 0:
                path.unlink(missing_ok=True)
                excess -= taken
        return True

    def _warn(self, cause: str) -> None:
        if not self._has_warned:
            log.warning(
                "Not all frozen weights can be kept in %s (%s), so they will be sent again.", self._folder, cause
            )
        self._has_warned = True


def _mapped_if_sound(path: Path, size: int, digest: bytes) -> Tensor | None:
    if path.stat().st_size != size:
        return None
    # Python's mmap keeps each file open, and macOS lets a process have 256.
    mapped = torch.from_file(str(path), shared=False, size=size, dtype=torch.uint8, device="cpu")
    return mapped if hashlib.sha256(numerics.bytes_of(mapped)).digest() == digest else None

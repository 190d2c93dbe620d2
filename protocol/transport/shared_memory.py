"""Memory shared between processes on one Linux machine.

A segment is a file in /dev/shm that never has a name. Others open it through its owner's /proc entry, so it
vanishes with its last user, however they die.
"""

import logging
import mmap
import os
import platform
import secrets
import stat
import sys
import tempfile
import weakref
from pathlib import Path

from paramserver.protocol.errors import ProtocolError
from paramserver.protocol.messages import SegmentName

log = logging.getLogger("paramserver")

DIRECTORY = "/dev/shm"
_PREAMBLE = 64
"""Holds the secret which proves that a peer named a segment and not some other file, and keeps tensors aligned."""

_SPARE_SEGMENTS = 4


def machine() -> str:
    """The same for all processes that share this machine's processors, in containers or not."""
    if sys.platform != "linux":
        return platform.node()
    return Path("/proc/sys/kernel/random/boot_id").read_text("ascii").strip()


def network() -> str | None:
    """Memory is shared only within one network stack: a container with its own stands for another machine."""
    return machine() + os.readlink("/proc/self/ns/net") if sys.platform == "linux" else None


class Segment:
    def __init__(self, name: SegmentName, descriptor: int) -> None:
        self.name = name
        self.data = memoryview(mmap.mmap(descriptor, 0))[_PREAMBLE:]

    @classmethod
    def create(cls, size: int) -> "Segment":
        """Raises OSError if there is no room. Reserving it now prevents a bus error on first touch."""
        file = tempfile.TemporaryFile(dir=DIRECTORY, buffering=0)  # noqa: SIM115
        try:
            os.posix_fallocate(file.fileno(), 0, _PREAMBLE + size)
            secret = secrets.token_bytes(16)
            file.write(secret)
            segment = cls(SegmentName(os.getpid(), file.fileno(), secret), file.fileno())
        except OSError:
            file.close()
            raise
        weakref.finalize(segment, file.close)
        return segment

    @classmethod
    def attach(cls, name: SegmentName) -> "Segment":
        path = f"/proc/{name.process}/fd/{name.descriptor}"
        try:
            found = os.stat(path)
            if stat.S_ISREG(found.st_mode) and not found.st_nlink and found.st_size >= _PREAMBLE:
                with open(path, "r+b", buffering=0) as file:
                    if secrets.compare_digest(file.read(16), name.secret):
                        return cls(name, file.fileno())
        except OSError:
            pass
        raise SegmentGone("its shared memory cannot be opened")


class SegmentGone(ProtocolError):
    """Most often because its owner has just died."""


class Pool:
    """Segments to write tensors into, reused because fresh pages are slow to touch."""

    def __init__(self, smallest: int = 16 << 10) -> None:
        """Below `smallest` bytes, the socket is as quick."""
        self._smallest = smallest
        self._spare: list[Segment] = []
        self._warned = False

    def borrow(self, size: int) -> Segment | None:
        """None if the tensors must take the socket."""
        if size < self._smallest:
            return None
        fitting = [segment for segment in list(self._spare) if size <= len(segment.data) <= 2 * size + _PREAMBLE]
        if fitting:
            self._spare.remove(segment := min(fitting, key=lambda segment: len(segment.data)))
            return segment
        # Sizes that keep changing must not add up.
        del self._spare[:-_SPARE_SEGMENTS]
        try:
            return Segment.create(size)
        except OSError:
            if not self._warned:
                log.warning(
                    "%s has no room for %.0f MB, so tensors take the socket, which is slower. "
                    "In Docker, raise --shm-size.",
                    DIRECTORY,
                    size / 1e6,
                )
            self._warned = True
            return None

    def give_back(self, segment: Segment) -> None:
        self._spare.append(segment)

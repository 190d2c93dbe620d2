"""Wakes the thread that owns a socket."""

import contextlib
import queue
import socket
from collections.abc import Iterator
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Mailbox(Generic[Item]):
    """A queue that a zmq.Poller can wait on, and that any thread can post to."""

    def __init__(self) -> None:
        self._items: queue.SimpleQueue[Item] = queue.SimpleQueue()
        self._writer, self._reader = socket.socketpair()
        self._writer.setblocking(False)
        self._reader.setblocking(False)

    def fileno(self) -> int:
        return self._reader.fileno()

    def post(self, item: Item) -> None:
        self._items.put(item)
        # A full socket will wake the thread anyway, and a closed one has no thread to wake.
        with contextlib.suppress(OSError):
            self._writer.send(b"!")

    def drain(self) -> Iterator[Item]:
        with contextlib.suppress(BlockingIOError):
            self._reader.recv(4096)
        while not self._items.empty():
            yield self._items.get()

    def close(self) -> None:
        self._writer.close()
        self._reader.close()

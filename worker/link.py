"""A worker's link to the server, as its computing thread sees it under `join` and `parallel` alike."""

import contextlib
import platform
import queue
import secrets
from collections.abc import Callable
from typing import Any

import torch

from paramserver.protocol import limits, messages, system
from paramserver.protocol.release import RELEASE
from paramserver.protocol.text import printable
from paramserver.protocol.transport import shared_memory
from paramserver.protocol.transport.addresses import Address
from paramserver.protocol.transport.keys import Keys
from paramserver.protocol.transport.memory import Bucket
from paramserver.worker.client import Client
from paramserver.worker.connection import Received
from paramserver.worker.weights import WeightQueue


class ServerLink:
    def __init__(
        self, locate: Callable[[], Address], keys: Keys, *, name: str | None, wait: float, largest: int, **hello: Any
    ) -> None:
        """`hello` holds the fields of Hello that describe the model, or the lack of one."""
        system.keep_freed_memory()
        self.weights = WeightQueue(self.send)
        self.connection = -1
        """That of the latest Welcome to be received."""
        self.pool: shared_memory.Pool | None = None
        self._proof: shared_memory.Segment | None = None
        if shared_memory.network():
            with contextlib.suppress(OSError):
                self._proof = shared_memory.Segment.create(0)
        greeting = messages.Hello(
            protocol=messages.VERSION,
            release=RELEASE,
            torch=str(torch.__version__),
            name=printable(name or platform.node(), limits.NAME_LENGTH),
            process=secrets.token_bytes(16),
            machine=shared_memory.machine(),
            network=shared_memory.network(),
            segment=self._proof.name if self._proof else None,
            **hello,
        )
        self._client = Client(locate, keys, greeting, wait, largest)

    def all_read(self) -> bool:
        return self._client.inbox.empty()

    def receive(self) -> Received | BaseException:
        """Wait for the next message, or for the error that has ended the link. Weights go to `weights` as well."""
        received = None
        while received is None:
            # In slices, since Ctrl-C cannot interrupt a wait on Windows.
            with contextlib.suppress(queue.Empty):
                received = self._client.inbox.get(timeout=0.25)
        match received:
            case Received(connection, messages.Welcome() as welcome):
                self.connection, self.weights = connection, WeightQueue(self.send)
                self.pool = shared_memory.Pool() if welcome.shares_memory else None
            case Received(_, messages.Weights() as message, bucket):
                self.weights.put(message, bucket)
        return received

    def send(self, message: messages.Message, bucket: Bucket | None = None, *, urgent: bool = False) -> None:
        self._client.send(self.connection, message, bucket, urgent=urgent or bucket is not None)

    def add_to_sum(self, summing: messages.Summing, lease: int, place: int, bucket: Bucket) -> None:
        self._client.add_to_sum(self.connection, summing, lease, place, bucket)

    def leave(self, *, after: float) -> None:
        self._client.leave(messages.Goodbye(), after=after)

    def close(self, goodbye: messages.Goodbye) -> None:
        self._client.close(goodbye)

"""The server's side of the exchanges in one phase of a call, on the script's thread."""

import contextlib
import queue
import time
from collections.abc import Sequence
from functools import partial
from math import prod

import msgspec

from paramserver.core import events as ev
from paramserver.parallel.dispatcher import Assignment, Dispatcher
from paramserver.protocol.errors import ProtocolError
from paramserver.protocol.messages import Shape
from paramserver.protocol.tensors.buckets import DTYPES
from paramserver.server.relay import Relay
from paramserver.shares.doubt import Unready
from paramserver.shares.following import exchange
from paramserver.shares.following.exchange import Summaries

_QUIET = 0.02
"""Seconds of waiting that the engine need not hear of."""


class Interrupted(Unready):
    """The shares cannot go on together."""

    def __init__(self) -> None:
        super().__init__("a worker was lost or late in the middle of an exchange")


class Meeting:
    def __init__(self, dispatcher: Dispatcher, workers: int) -> None:
        self.relay = Relay(1 + workers)
        self.tasks: Sequence[Assignment] = ()
        self.waited = 0.0
        self.rounds: list[Summaries] = []
        """Every share's summaries, in each exchange so far."""
        self.began = time.perf_counter()
        self._driver, self._host, self._workers = dispatcher.driver, dispatcher.host, workers
        self._inbox: queue.SimpleQueue[tuple[int, list[bytes]]] = queue.SimpleQueue()
        self.relay.attach(0, partial(_put, self._inbox))

    def gather(self, number: int, own: Summaries) -> tuple[Summaries, int]:
        self.relay.offer(0, number, exchange.encoded(own))
        began = time.perf_counter()
        try:
            theirs, parts = self._inbox.get(timeout=_QUIET)
        except queue.Empty:
            theirs, parts = self._wait(began)
        ended = time.perf_counter()
        self.waited += ended - began
        self._host.trace.add("exchange", began, ended)
        with contextlib.suppress(ProtocolError):
            if parts and theirs == number and len((found := exchange.decoded(parts, own))[0]) >= len(parts):
                self.rounds.append(found[0])
                return found
        self.relay.garbled.update(place for place, part in enumerate(parts) if part and not _readable(part))
        self.relay.fail()
        raise Interrupted

    def _wait(self, began: float) -> tuple[int, list[bytes]]:
        driver, tasks = self._driver, self.tasks
        awaited = ev.Awaited(tasks, began - self.began - self.waited, self.waited, exchanging=True)
        driver.post(partial(driver.tell, awaited))
        try:
            with self._host.monitor.awaiting_workers():
                while len(tasks) == self._workers and not any(task.closed for task in tasks) and driver.alive:
                    with contextlib.suppress(queue.Empty):
                        return self._inbox.get(timeout=_QUIET)
            return (0, []) if self._inbox.empty() else self._inbox.get()
        finally:
            driver.post(partial(driver.tell, ev.Resumed(tasks)))


def _readable(part: bytes) -> bool:
    """Whether it holds any summaries at all. Those that merely do not fit may come from another path of the target."""
    try:
        pieces = msgspec.msgpack.decode(part, type=list[list[tuple[str, Shape, bytes]]])
        tensors = [tensor for piece in pieces for tensor in piece]
        return bool(pieces) and all(len(data) == prod(shape) * DTYPES[name].itemsize for name, shape, data in tensors)
    except (msgspec.DecodeError, KeyError, ValueError):
        return False


def _put(inbox: queue.SimpleQueue[tuple[int, list[bytes]]], number: int, parts: list[bytes]) -> None:
    inbox.put((number, parts))

"""A connection to a server that asks questions, and does not join the run."""

import contextlib
import json
import time
from collections import deque
from collections.abc import Iterator
from itertools import pairwise
from statistics import median
from types import TracebackType
from typing import Any, Self

import zmq
from zmq.utils.monitor import recv_monitor_message

from paramserver.protocol import messages
from paramserver.protocol.errors import Error, ProtocolError
from paramserver.protocol.release import RELEASE
from paramserver.protocol.text import printable
from paramserver.protocol.transport import sockets
from paramserver.protocol.transport.addresses import Address
from paramserver.protocol.transport.keys import HANDSHAKES_FOR_WRONG_TOKEN, Keys, why_refused

PATIENCE = 4.0

PROBE_SECONDS = 1.2
QUEUED_SECONDS = 0.04
"""The most that a probe keeps in flight beyond the round trip, which is all that it can delay a worker's message."""

_SMALLEST_PIECE = 4 << 10
_FETCHING = 60.0


class StatusClient:
    def __init__(self, address: Address, keys: Keys, patience: float = PATIENCE) -> None:
        """Returns once the server has accepted the keys. `address` has its name resolved."""
        self.address, self._patience = address, patience
        self._asked_at, self._answered = 0.0, True
        self._question: messages.Message | None = None
        self._loss: str | None = None
        self.answer: messages.Message | None = None
        """The latest to a question of `loss`."""
        self._context = sockets.Context()
        try:
            for _ in range(HANDSHAKES_FOR_WRONG_TOKEN):
                self._dealer, self._monitor = sockets.dial(self._context, address, keys)
                if not self._monitor.poll(int(patience * 1000)):
                    raise Error(f"{address} does not finish the handshake. Check that the server is not suspended.")
                if recv_monitor_message(self._monitor)["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                    return
                sockets.hang_up(self._dealer, self._monitor)
            raise why_refused(address, keys)
        except BaseException:
            self._context.destroy(0)
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()

    def close(self) -> None:
        sockets.hang_up(self._dealer, self._monitor)
        self._context.destroy(0)

    def _send(self, message: messages.Message, data: memoryview | None = None) -> None:
        try:
            sockets.send(self._dealer, None, message, data)
        except zmq.Again:
            raise self._gone() from None

    def _receive(self) -> messages.Message:
        return self._receive_with_data()[0]

    def _receive_with_data(self) -> tuple[messages.Message, memoryview | None]:
        if not self._dealer.poll(int(self._patience * 1000)):
            raise self._gone()
        try:
            message, data = sockets.read(self._dealer.recv_multipart(copy=False))
        except ProtocolError as error:
            raise self._foreign(str(error)) from None
        if isinstance(message, messages.Refusal):
            raise Error(f"The server at {self.address} refused: {printable(message.reason)}")
        return message, data

    def _gone(self) -> Error:
        return Error(f"The server at {self.address} has stopped answering. Check that it is still running.")

    def _foreign(self, what: str) -> Error:
        return Error(
            f"The server at {self.address} sent {printable(what)}. Install the same paramserver on both machines."
        )

    def loss(self, silence: float, question: messages.Message, every: float) -> str | None:
        """Without waiting: how the server was lost, if the connection ended or a question stayed open for `silence` s.

        Neither shows that its run has ended. A loss is final, so a late answer cannot undo what was done about it.
        """
        if self._loss:
            return self._loss
        now = time.perf_counter()
        for frames in sockets.waiting(self._dealer):
            self._answered = True
            with contextlib.suppress(ProtocolError):
                self.answer = sockets.read(frames)[0]
        if self._monitor.poll(0):
            self._loss = "The connection to the server has ended"
        elif not self._answered and now - self._asked_at >= silence:
            self._loss = f"The server has not answered for {silence:g} s"
        elif (self._answered and now - self._asked_at > every) or question != self._question:
            self._asked_at, self._answered, self._question = now if self._answered else self._asked_at, False, question
            with contextlib.suppress(Error):
                self._send(question)
        return self._loss

    def needs(self) -> messages.Needs:
        """Of a `parallel` run, without taking it."""
        deadline = time.perf_counter() + 5 * self._patience
        while time.perf_counter() < deadline:
            self._send(messages.Offer(b"", ""))
            if not isinstance(answer := self._receive(), messages.Needs):
                raise self._foreign(f"a {type(answer).__name__} message")
            if answer.ready:
                return answer
            time.sleep(0.05)
        raise Error(f"The server at {self.address} is still starting. Try again in a moment.")

    def fetch(self, digest: str) -> Iterator[tuple[memoryview, int]]:
        """The pieces of a wheel, each with the size of all."""
        offset, size, self._patience = 0, None, _FETCHING
        while size is None or offset < size:
            self._send(messages.Fetch(digest, offset))
            answer, piece = self._receive_with_data()
            if not isinstance(answer, messages.Fetched) or ((size := answer.size) is not None and not piece):
                raise Error(f"The server at {self.address} could not pack a package. Its log says why.")
            if size is None or piece is None:
                time.sleep(0.05)
            else:
                offset += len(piece)
                yield piece, size

    def status(self) -> tuple[str, dict[str, Any]]:
        """The server's release, and its figures."""
        deadline = time.perf_counter() + self._patience
        while time.perf_counter() < deadline:
            self._send(messages.Inquiry())
            if not isinstance(answer := self._receive(), messages.Status):
                raise self._foreign(f"a {type(answer).__name__} message")
            release = printable(answer.release, 40)
            if answer.protocol != messages.VERSION:
                raise Error(
                    f"The server has paramserver {release} (protocol {answer.protocol}), and this machine has "
                    f"{RELEASE} (protocol {messages.VERSION}). Install the same release on both."
                )
            if figures := json.loads(answer.figures):
                return release, figures
            time.sleep(0.05)
        raise Error(f"The server at {self.address} is still starting. Try again in a moment.")

    def latency(self) -> float:
        """Seconds for a round trip."""
        trips: list[float] = []
        while len(trips) < 15 and sum(trips) < 0.5:
            began = time.perf_counter()
            self._send(messages.Probe())
            self._receive()
            trips.append(time.perf_counter() - began)
        return median(trips)

    def bandwidth(self, latency: float, *, upload: bool) -> float:
        """Bytes a second. What is in flight grows with the rate seen so far, so a slow link is never flooded."""
        zeros = memoryview(bytes(messages.PROBE_PIECE))
        flying: deque[int] = deque()
        began = time.perf_counter()
        marks, sent = [(began, 0)], 0
        while True:
            now, arrived = marks[-1]
            rate = arrived / max(now - began, QUEUED_SECONDS)
            piece = int(min(messages.PROBE_PIECE, max(_SMALLEST_PIECE, rate * QUEUED_SECONDS / 8)))
            window = min(8 * messages.PROBE_PIECE, max(4 * piece, rate * (2 * latency + QUEUED_SECONDS)))
            while now - began < PROBE_SECONDS and sent - arrived < window and sent < 0.45 * messages.PROBE_TOTAL:
                self._send(*((messages.Probe(), zeros[:piece]) if upload else (messages.Probe(piece), None)))
                flying.append(piece)
                sent += piece
            if not flying:
                return _steady_rate(marks)
            self._receive()
            marks.append((time.perf_counter(), arrived + flying.popleft()))


def _steady_rate(marks: list[tuple[float, int]]) -> float:
    """The middle rate of several spans. The first is the ramp, and a pause on a busy machine spoils one or two."""
    began, ended = marks[0][0], marks[-1][0]
    edges = [next(mark for mark in marks if mark[0] >= min(ended, began + (ended - began) * k / 6)) for k in range(7)]
    rates = [(b[1] - a[1]) / (b[0] - a[0]) for a, b in pairwise(edges[1:]) if b[0] > a[0]]
    return median(rates) if rates else marks[-1][1] / (ended - began)

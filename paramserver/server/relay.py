"""Passes the summaries of each exchange among the shares of one phase. It reads none of them.

Its rules:
- A share is sent the others' summaries as soon as they are all there, so with two shares neither waits for an answer.
- Once a share needs what another will never send, the relay has failed, and every share is told so.
- It runs on whichever thread has something for it, since each hop between threads would be paid for every exchange.
"""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from paramserver.protocol import limits

Deliver = Callable[[int, list[bytes]], None]
"""Takes an exchange's number, and each share's summaries with none in the receiver's own place. Empty after failure."""


@dataclass
class _Round:
    number: int
    parts: dict[int, bytes] = field(default_factory=dict)
    arrived: dict[int, float] = field(default_factory=dict)
    served: set[int] = field(default_factory=set)


class Relay:
    def __init__(self, shares: int, on_failure: Callable[[], None] | None = None) -> None:
        self.failed = False
        self.held = [0.0] * shares
        """For each share, the seconds for which it has waited here for others."""
        self.offers = [0] * shares
        self.ended: set[int] = set()
        self.garbled: set[int] = set()
        """The shares that sent what cannot be read."""
        self._receivers: dict[int, Deliver] = {}
        self._rounds: dict[int, _Round] = {}
        self._last: float = float("inf")
        """The fewest exchanges after which a share has ended."""
        self._lock, self._on_failure = threading.RLock(), on_failure

    def attach(self, place: int, deliver: Deliver) -> None:
        with self._lock:
            if place not in self.ended:
                self._receivers[place] = deliver
                deliver(0, []) if self.failed else self._serve()

    def offer(self, place: int, number: int, part: bytes) -> None:
        with self._lock:
            if self.failed:
                return
            current = self._rounds.setdefault(self.offers[place], _Round(number))
            current.parts[place], current.arrived[place] = part, time.perf_counter()
            self.offers[place] += 1
            too_large = sum(map(len, current.parts.values())) > limits.EXCHANGE_BYTES
            # A share cannot be two exchanges ahead of another.
            if current.number != number or self.offers[place] > self._last or too_large or len(self._rounds) > 2:
                self.fail()
            else:
                self._serve()

    def end(self, place: int) -> None:
        """This share will offer no more."""
        with self._lock:
            self._last = min(self._last, self.offers[place])
            self._receivers.pop(place, None)
            self.ended.add(place)
            if max(self.offers) > self._last:
                self.fail()

    def fail(self) -> None:
        with self._lock:
            if not self.failed:
                self.failed = True
                for current in self._rounds.values():
                    for place in current.arrived.keys() - current.served:
                        self.held[place] += time.perf_counter() - current.arrived[place]
                self._rounds.clear()
                if self._on_failure:
                    self._on_failure()
                for deliver in list(self._receivers.values()):
                    deliver(0, [])

    def _serve(self) -> None:
        shares = len(self.offers)
        for index, current in list(self._rounds.items()):
            if len(current.parts) >= shares - 1:
                for place, deliver in list(self._receivers.items()):
                    if place not in current.served and len(current.parts.keys() - {place}) == shares - 1:
                        current.served.add(place)
                        self.held[place] += time.perf_counter() - current.arrived.get(place, time.perf_counter())
                        deliver(current.number, [b"" if at == place else current.parts[at] for at in range(shares)])
            if len(current.served) == len(current.parts) == shares:
                self._rounds.pop(index, None)

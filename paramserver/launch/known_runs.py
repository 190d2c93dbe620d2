"""The runs that one worker knows of, and which of them it should serve.

Nobody is in charge of workers. Each server lists who has taken its run, and every worker applies the same rules:
- A free worker takes the run that has the fewest.
- The latest to have taken a run leaves it for one that has at least two fewer.
- One that a run has no use for leaves it for any other, and is slow to come back.
"""

import logging
import math
import secrets
import time
from collections.abc import Iterable
from dataclasses import dataclass

from paramserver.protocol.errors import Error
from paramserver.protocol.messages import Needs, Offer, Refusal
from paramserver.protocol.text import printable
from paramserver.protocol.transport.addresses import Address
from paramserver.protocol.transport.keys import Keys
from paramserver.protocol.transport.status_client import StatusClient

log = logging.getLogger("paramserver")

SILENCE = 60.0
"""Seconds after which a server that does not answer is looked for anew. Its run may well be going on."""

UNWANTED_FOR, PASSED_OVER_FOR = 20.0, 600.0
_ASK_EVERY, _ASK_EAGERLY = 0.5, 0.05


@dataclass(eq=False)
class KnownRun:
    server: StatusClient
    needs: Needs | None = None
    """The latest that were ready."""
    doing: str = ""
    trouble: str = ""
    loss: str | None = None
    awaits_its_end: bool = False
    """This worker has served it, and has not heard that it is over."""
    wanted_at: float = 0.0


class RunChooser:
    """The rules alone."""

    def __init__(self, standby: bytes) -> None:
        self._standby = standby
        self._shunned: dict[bytes, float] = {}
        self._passed_over: dict[bytes, float] = {}

    def shun(self, needs: Needs, until: float = math.inf) -> None:
        self._shunned[needs.run] = until

    def _rank(self, needs: Needs, now: float) -> tuple[bool, int]:
        return now < self._passed_over.get(needs.run, 0.0), sum(each != self._standby for each in needs.takers)

    def best(self, runs: Iterable[Needs], now: float) -> Needs | None:
        open_to_it = (each for each in runs if now >= self._shunned.get(each.run, 0.0))
        return min(open_to_it, key=lambda each: self._rank(each, now), default=None)

    def should_leave(self, taken: Needs, runs: Iterable[Needs], unwanted_for: float, now: float) -> bool:
        other = self.best((each for each in runs if each.run != taken.run), now)
        if not other or self._rank(other, now)[0]:
            return False
        if unwanted_for >= UNWANTED_FOR:
            self._passed_over[taken.run] = now + PASSED_OVER_FOR
            return True
        return taken.takers[-1:] == [self._standby] and self._rank(other, now)[1] < self._rank(taken, now)[1]


class KnownRuns:
    def __init__(self, keys: Keys, name: str) -> None:
        self.standby = secrets.token_bytes(16)
        self.runs: dict[Address, KnownRun] = {}
        self.taken: KnownRun | None = None
        self.choice = RunChooser(self.standby)
        self._keys, self._name = keys, name

    def connect(self, address: Address) -> None:
        if address not in self.runs:
            self.runs[address] = KnownRun(StatusClient(address, self._keys))

    def refresh(self) -> None:
        """Without waiting: repeat the offer to each server, and take note of what it has answered."""
        for address, run in list(self.runs.items()):
            offer = Offer(self.standby, self._name, run is self.taken, run.doing, run.trouble)
            run.loss = run.server.loss(SILENCE, offer, _ASK_EVERY if run.needs else _ASK_EAGERLY)
            if isinstance(answer := run.server.answer, Needs) and answer.ready:
                run.needs = answer
                run.wanted_at = time.perf_counter() if answer.wanted or run is not self.taken else run.wanted_at
            elif isinstance(answer, Refusal):
                raise Error(
                    f"The server at {address} refused this worker: {printable(answer.reason)} If its paramserver is "
                    "0.2.0, install this release there."
                )
            if run.loss and run is not self.taken:
                if run.awaits_its_end:
                    log.warning("%s. Waiting for it to come back, or for the next run.", run.loss)
                self.runs.pop(address).server.close()

    def _open(self) -> dict[KnownRun, Needs]:
        return {run: run.needs for run in self.runs.values() if run.needs and not run.loss}

    def best(self) -> KnownRun | None:
        chosen = self.choice.best((found := self._open()).values(), time.perf_counter())
        return next((run for run, needs in found.items() if needs is chosen), None)

    def should_leave(self, run: KnownRun) -> bool:
        assert run.needs
        now = time.perf_counter()
        return self.choice.should_leave(run.needs, self._open().values(), now - run.wanted_at, now)

    def close(self) -> None:
        while self.runs:
            self.runs.popitem()[1].server.close()

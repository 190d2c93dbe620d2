"""One lease, from loading its weights to its push."""

import time
from collections import deque
from dataclasses import dataclass, field

from paramserver.protocol.indices import Turns
from paramserver.protocol.messages import Compute, Hyperparameters
from paramserver.protocol.tensors.average import Totals
from paramserver.protocol.transport.memory import Bucket
from paramserver.worker.loops.loading import Feed, Keys


@dataclass
class PlannedTurn:
    """One turn of the script's loop."""

    keys: Keys
    rates: Hyperparameters
    """To adopt before it."""
    ends_step: bool


@dataclass
class Job:
    lease: Compute
    turns: Turns
    connection: int
    weights: list[Bucket] = field(default_factory=list)
    """Until they are loaded."""
    arrived: float = 0.0
    """When the last of them did."""
    pieces: deque[PlannedTurn] = field(default_factory=deque)
    totals: Totals = field(default_factory=Totals)
    weight: float = 0.0
    samples: int = 0
    steps: int = 0
    """Of the worker's own optimizer."""
    loading: float = 0.0

    def plan(self, feed: Feed) -> None:
        turns, pieces = self.turns, self.pieces
        for keys, rates in zip(turns.indices, turns.rates, strict=True):
            parts = feed.pieces(keys)
            pieces += [PlannedTurn(part, [] if at else rates, at == len(parts) - 1) for at, part in enumerate(parts)]
        feed.expect([piece.keys for piece in pieces] + [part for keys in turns.upcoming for part in feed.pieces(keys)])

    @property
    def busy(self) -> float:
        return time.perf_counter() - self.arrived

"""One lease, from loading its weights to its push."""

import time
from collections import deque
from dataclasses import dataclass, field

from paramserver.protocol.messages import Compute, Hyperparameters
from paramserver.protocol.tensors.average import Totals
from paramserver.worker.loading import Feed, Keys


@dataclass
class Piece:
    """One turn of the script's loop."""

    keys: Keys
    rates: Hyperparameters
    """To adopt before it."""
    ends_step: bool


@dataclass
class Job:
    lease: Compute
    connection: int
    arrived: float
    pieces: deque[Piece]
    totals: Totals = field(default_factory=Totals)
    weight: float = 0.0
    samples: int = 0
    steps: int = 0
    """Of the worker's own optimizer."""
    loading: float = 0.0
    cancelled: bool = False
    unconfirmed: bool = False

    @classmethod
    def plan(cls, lease: Compute, connection: int, arrived: float, feed: Feed) -> "Job":
        pieces: deque[Piece] = deque()
        for keys, rates in zip(lease.turns, lease.rates, strict=True):
            parts = feed.pieces(keys)
            pieces += [Piece(part, [] if at else rates, at == len(parts) - 1) for at, part in enumerate(parts)]
        feed.expect([piece.keys for piece in pieces] + [part for keys in lease.upcoming for part in feed.pieces(keys)])
        return cls(lease, connection, arrived, pieces, unconfirmed=lease.suspect)

    @property
    def busy(self) -> float:
        return time.monotonic() - self.arrived

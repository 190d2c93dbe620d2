"""Shares the server's link and staging memory among large transfers."""

from collections import deque
from dataclasses import dataclass

from paramserver.protocol.transport.transfers import CHUNK
from paramserver.server.admission import Peer

STALLED = 1.0
"""Seconds without a chunk after which an upload no longer keeps others from a slot."""

LEAST_STAGING = 16 << 20
SLOTS = 2
"""Model copies of staging memory. One upload fills the link while the other is being summed."""

OVERLAP = 0.95
"""The next download starts a little before this one should end. If that raises the total rate, the link has room
for several at once, and the estimate of its capacity climbs until they fill it."""


@dataclass
class Download:
    size: int
    began: float
    delivered_before: int
    received: int = 0
    holds_turn: bool = True


class Downloads:
    """Decides when the next worker's weights may follow, and measures the link."""

    def __init__(self) -> None:
        self.capacity: float | None = None
        """Bytes a second that the server's link has been seen to carry."""
        self._under_way: dict[Peer, Download] = {}
        self._delivered = 0
        self._totals: deque[float] = deque(maxlen=16)

    def begin(self, peer: Peer, size: int, now: float) -> None:
        self._under_way[peer] = Download(size, now, self._delivered)

    def progress(self, peer: Peer, now: float) -> bool:
        """Note a credit from `peer`, and say whether its download has just finished."""
        if not (download := self._under_way.get(peer)):
            return False
        received = peer.channel.outgoing.received if peer.channel.outgoing else download.size
        self._delivered += received - download.received
        download.received = received
        if received < download.size:
            return False
        del self._under_way[peer]
        peer.measured(download.size / (now - download.began))
        self._totals.append((self._delivered - download.delivered_before) / (now - download.began))
        self.capacity = max(self._totals)
        return True

    def turns_over(self, now: float) -> list[Peer]:
        over = []
        for peer, download in self._under_way.items():
            had_its_time = self.capacity and now - download.began >= OVERLAP * download.size / self.capacity
            if download.holds_turn and (had_its_time or download.size - download.received <= CHUNK):
                download.holds_turn = False
                over.append(peer)
        return over

    def forget(self, peer: Peer) -> None:
        self._under_way.pop(peer, None)


class Uploads:
    """Admits offered pushes in order, as staging memory allows."""

    def __init__(self, model_bytes: int) -> None:
        # Padding makes a push a little larger than the model.
        self._budget = max(LEAST_STAGING, int(SLOTS * model_bytes * 1.01))
        self._waiting: dict[Peer, int] = {}
        self._staged: dict[Peer, int] = {}
        self._moved: dict[Peer, float] = {}

    def offered(self, peer: Peer, size: int) -> None:
        self._waiting[peer] = size

    def progress(self, peer: Peer, now: float) -> None:
        self._moved[peer] = now

    def arrived(self, peer: Peer) -> None:
        self._moved.pop(peer, None)

    def admissible(self, now: float) -> Peer | None:
        if not self._waiting:
            return None
        peer, size = next(iter(self._waiting.items()))
        used = sum(size for other, size in self._staged.items() if now - self._moved.get(other, now) < STALLED)
        if used and used + size > self._budget:
            return None
        self._staged[peer], self._moved[peer] = self._waiting.pop(peer), now
        return peer

    def stuck(self, peer: Peer, now: float, timeout: float) -> bool:
        return now - self._moved.get(peer, now) > timeout

    def forget(self, peer: Peer) -> None:
        for table in (self._waiting, self._staged, self._moved):
            table.pop(peer, None)

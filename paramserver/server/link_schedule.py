"""The one schedule of the server's link: whose weights go next, and which pushes there is memory for.

It runs on the I/O thread, and measures the link as it goes.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from paramserver.core import events as ev
from paramserver.protocol import messages
from paramserver.protocol.tensors import packing
from paramserver.protocol.transport.transfers import CREDIT_EVERY, INLINE, Incoming
from paramserver.server.peer import Peer
from paramserver.server.publisher import WeightBucket

STALLED = 1.0
"""Seconds without a chunk after which a worker's uploads no longer keep others from memory."""

LEAST_STAGING = 16 << 20
SLOTS = 2
"""Model copies of staging memory. One upload fills the link while the other is being summed."""

DOWNLOADS, LEAST_DOWNLOADING = 4, 256 << 20
"""Outside rounds each download is a copy of its own version. So many may be under way, or more within these bytes."""

NEXT_STARTS_AT = 0.95
"""The next download starts a little before this one should end. If that raises the total rate, the link has room
for several at once, and the estimate of its capacity climbs until they fill it."""

TURN_HELD = 0.5
"""Seconds that a turn waits for the weights of the worker that asked for it."""

PACKING_LEAD = 6
"""Packing must be this many times quicker than the link, since it shares a thread with encryption and unpacking."""

FAST = 60e6
"""Bytes a second from which a large chunk holds up each worker of a chain by less than 10 ms."""

UNPACKED_EVERY = 64
"""Packing hides how quick a link is, so one download in this many goes without."""

_MEASURABLE = 32 << 10
"""A smaller bucket's time says more about latency than about the link's rate."""

_MEASURABLE_PACKING = 1 / PACKING_LEAD


def link_bytes(connection: Peer, weights: Sequence[WeightBucket]) -> int:
    return sum(len(each.bucket.data) for each in weights if connection.remote or not each.bucket.segment)


@dataclass(eq=False)
class _Download:
    connection: Peer
    lease: int
    weights: Sequence[WeightBucket]
    chain: int | None
    size: int
    began: float = 0.0
    own_before: int = 0
    total_before: int = 0


class LinkSchedule:
    def __init__(self, tell: Callable[[Peer, ev.Event], None]) -> None:
        self.capacity: float | None = None
        """Bytes a second that the server's link has been seen to carry."""
        self.model_bytes = 0
        self._tell = tell
        self._waiting: deque[_Download | Peer] = deque()
        """A bare connection has asked for a turn, and its weights will be chosen then."""
        self._turn: _Download | Peer | None = None
        self._turn_began = 0.0
        self._under_way: dict[Peer, _Download] = {}
        self._delivered: dict[Peer, int] = {}
        self._total = 0
        self._capacities: deque[float] = deque(maxlen=16)
        self._offers: dict[Incoming, Peer] = {}
        self._staged: dict[Incoming, tuple[Peer, int]] = {}
        self._moved: dict[Peer, float] = {}

    def advance(self, now: float) -> None:
        while self._waiting and self._turn_is_over(now) and self._has_room_for(self._waiting[0]):
            turn = self._turn = self._waiting.popleft()
            self._turn_began = now
            if isinstance(turn, Peer):
                self._tell(turn, ev.LinkFree(turn.id))
            else:
                self._begin(turn, now)
        self._admit(now)

    def forget(self, connection: Peer) -> None:
        self._waiting = deque(each for each in self._waiting if _owner(each) is not connection)
        self._offers = {incoming: owner for incoming, owner in self._offers.items() if owner is not connection}
        self._staged = {incoming: entry for incoming, entry in self._staged.items() if entry[0] is not connection}
        for table in (self._under_way, self._delivered, self._moved):
            table.pop(connection, None)

    # Downloads

    def ask(self, connection: Peer) -> None:
        self._waiting.append(connection)

    def download(
        self, connection: Peer, lease: int, weights: Sequence[WeightBucket], chain: int | None, now: float
    ) -> None:
        download = _Download(connection, lease, weights, chain, link_bytes(connection, weights))
        connection.download_bytes = download.size
        if self._turn is connection:
            self._turn, self._turn_began = download, now
        elif download.size > INLINE:
            # Many wait for a chain's weights, so they go first.
            self._waiting.insert(len(self._waiting) if chain is None else 0, download)
            return
        self._begin(download, now)

    def _begin(self, download: _Download, now: float) -> None:
        connection, channel = download.connection, download.connection.channel
        measured = download.size >= _MEASURABLE
        if measured:
            download.began, download.own_before, download.total_before = now, channel.delivered, self._total
            self._under_way[connection] = download
            connection.downloads += 1
            channel.packs = connection.packs and connection.downloads % UNPACKED_EVERY != 0
        for each in download.weights:
            channel.send(messages.Weights(each.id, download.chain), each.bucket, confirmed=measured)
        download.weights = ()

    def _has_room_for(self, turn: _Download | Peer) -> bool:
        sizes = [each.size for each in self._under_way.values() if not each.connection.silent]
        return isinstance(turn, _Download) or len(sizes) < DOWNLOADS or sum(sizes) < LEAST_DOWNLOADING

    def _turn_is_over(self, now: float) -> bool:
        turn, held = self._turn, now - self._turn_began
        if turn is None or _owner(turn).silent or _owner(turn).gone:
            return True
        if isinstance(turn, Peer):
            return held > TURN_HELD
        channel = turn.connection.channel
        left = sum(len(each.bucket.data) - each.received for each in channel.outgoing.values())
        if left <= CREDIT_EVERY:
            return True
        return bool(self.capacity and held >= NEXT_STARTS_AT * channel.packed_out.of(turn.size) / self.capacity)

    def credited(self, connection: Peer, now: float) -> None:
        channel = connection.channel
        self._total += channel.delivered - self._delivered.get(connection, 0)
        self._delivered[connection] = channel.delivered
        if channel.outgoing or not (download := self._under_way.pop(connection, None)):
            return
        seconds = max(now - download.began, 1e-4)
        crossed = channel.delivered - download.own_before
        # Bytes that pack to next to nothing, as zeros do, time the packing and not the link.
        if crossed >= download.size * _MEASURABLE_PACKING:
            if download.size > INLINE:
                self._capacities.append((self._total - download.total_before) / seconds)
                self.capacity = max(self._capacities)
                self._measured(connection, crossed / seconds)
            elif not connection.rates:
                connection.rate = max(crossed / seconds, 0.9 * (connection.rate or 0.0))
        if download.size > INLINE:
            self._tell(connection, ev.Delivered(connection.id, download.lease))

    def _measured(self, connection: Peer, rate: float) -> None:
        # Sharing the server's link makes a link look a little slower than it is. A tenth of the rate is real.
        if connection.rates and rate < min(connection.rates) / 10:
            connection.rates.clear()
        connection.rates.append(rate)
        connection.rate = max(connection.rates)
        packs = connection.remote and connection.rate < min(packing.speed() / PACKING_LEAD, connection.ample_rate)
        channel, large = connection.channel, connection.rate >= FAST
        if (packs, large) != (connection.packs, channel.large):
            connection.packs, channel.packs, channel.large = packs, packs, large
            channel.send(messages.Pack(packs, large))

    # Uploads

    def uploading(self, connection: Peer, incoming: Incoming, now: float) -> None:
        """Note an offer, or a chunk."""
        if incoming.offer:
            self._offers[incoming] = connection
        elif any(not each.offer for each in connection.channel.incoming.values()):
            self._moved[connection] = now
        else:
            self._moved.pop(connection, None)

    def staged(self, incoming: Incoming) -> bool:
        return incoming in self._staged

    def consumed(self, incoming: Incoming) -> None:
        self._staged.pop(incoming, None)
        self._offers.pop(incoming, None)

    def stuck(self, connection: Peer, now: float, timeout: float) -> bool:
        """A sum waits on other workers, and the chain has a deadline of its own."""
        return now - self._moved.get(connection, now) > timeout and any(
            not each.offer and getattr(each.message, "sum", None) is None
            for each in connection.channel.incoming.values()
        )

    def _admit(self, now: float) -> None:
        # Padding makes a push a little larger than the model.
        budget = max(LEAST_STAGING, int(SLOTS * self.model_bytes * 1.01))
        while self._offers:
            incoming, connection = next(iter(self._offers.items()))
            assert incoming.offer
            used = sum(size for owner, size in self._staged.values() if now - self._moved.get(owner, now) < STALLED)
            if used and used + incoming.offer.size > budget:
                return
            del self._offers[incoming]
            self._staged[incoming] = connection, incoming.offer.size
            self._moved.setdefault(connection, now)
            connection.channel.admit(incoming)


def _owner(turn: _Download | Peer) -> Peer:
    return turn if isinstance(turn, Peer) else turn.connection

"""One connection of one worker. The I/O thread writes this record, and the driver reads it."""

import math
from collections import deque
from dataclasses import dataclass, field

from paramserver.protocol.messages import Answer, Endpoint, Exchange, Message
from paramserver.protocol.transport.transfers import Channel
from paramserver.server.relay import Relay

_LEASES_REMEMBERED = 16


@dataclass(eq=False)
class Peer:
    route: bytes
    id: int
    name: str
    process: bytes
    machine: str
    host: str
    """Its address as the server sees it."""
    channel: Channel
    heard: float
    spoke: float
    device: str = "cpu"
    standby: bytes = b""
    caches: bool = False
    """These three are as in its Hello."""
    silent: bool = False
    unreachable: bool = False
    gone: bool = False
    leases: dict[int, bool] = field(default_factory=dict)
    """Its latest, each with whether it is yet to be answered."""
    relays: dict[int, tuple[Relay, int]] = field(default_factory=dict)
    """By lease, with its place there. The driver adds each before the lease leaves."""
    suspect: int | None = None
    """The lease whose Started must be echoed."""
    answers: int = 0
    """Those that were committed, as the driver counts them."""
    bytes_up: int = 0
    bytes_down: int = 0
    downloads: int = 0
    download_bytes: int = 0
    """Of its latest lease's weights."""
    packs: bool = False
    ample_rate: float = math.inf
    """From this rate on, computing hides its transfers, so packing would only cost time. The front sets it."""
    rates: deque[float] = field(default_factory=lambda: deque(maxlen=4))
    """Bytes a second in its latest large downloads."""
    rate: float | None = None
    endpoint: Endpoint | None = None
    """Where other workers can reach it."""
    direct_until: float = 0.0
    """It is kept out of chains until then."""

    def __str__(self) -> str:
        return f'Worker {self.id} ("{self.name}")'

    @property
    def remote(self) -> bool:
        return not self.channel.shares_memory

    def leased(self, lease: int) -> None:
        self.leases[lease] = True
        if len(self.leases) > _LEASES_REMEMBERED and not self.leases[oldest := next(iter(self.leases))]:
            del self.leases[oldest]

    def owes_since(self, lease: int) -> bool:
        """Whether it may still wait for this lease's weights, as a later lease can."""
        return any(unanswered for each, unanswered in self.leases.items() if each >= lease)

    def relay(self, message: Message) -> None:
        if isinstance(message, Exchange) and (seat := self.relays.get(message.lease)):
            if len(message.parts) == 1 and message.parts[0]:
                seat[0].offer(seat[1], message.number, message.parts[0])
            else:
                seat[0].garbled.add(seat[1])
                seat[0].fail()
        elif isinstance(message, Answer) and (seat := self.relays.pop(message.lease, None)):
            # One that went on alone has not ended the exchanges, and nothing that it found since is their cause.
            seat[0].fail() if message.alone else seat[0].end(seat[1])

    def end_relays(self) -> None:
        while self.relays:
            relay, place = self.relays.popitem()[1]
            relay.end(place)

    def link_bytes(self, up: float, down: float) -> tuple[float, float]:
        """What these become on its link. The server may never see its gradients, which pack less well than weights."""
        channel = self.channel
        return min(channel.packed_in.of(up), 1.4 * channel.packed_out.of(up)), channel.packed_out.of(down)

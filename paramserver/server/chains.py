"""Forms a chain of workers in the background, and ends it at the first sign of trouble.

Weights go from the server to the first member and on down the chain, and gradients are summed on their way back. No
step waits for a chain to form. When one ends, whatever was on its way is sent again directly.
"""

import logging
import secrets
from collections.abc import Callable, Sequence
from itertools import count
from typing import NamedTuple

from paramserver.protocol import messages
from paramserver.server.link_schedule import LinkSchedule, link_bytes
from paramserver.server.peer import Peer
from paramserver.server.publisher import WeightBucket

log = logging.getLogger("paramserver")

FORMING = 3.0
"""Seconds for the members to reach each other."""

UNREACHABLE_FOR = 300.0

SLACK = 0.4
"""Seconds beyond twice the expected time, to cover a busy machine's scheduling."""

LONGEST_PAUSE = 300.0


class Chain(NamedTuple):
    id: int
    members: tuple[Peer, ...]
    """From the server outwards."""

    def allowance(self, size: int) -> float:
        """The seconds that `size` bytes may take along it."""
        return 2 * size / min(member.rate or float("inf") for member in self.members) + SLACK + 0.02 * len(self.members)


class ChainEnded(NamedTuple):
    chain: int


class Chains:
    """It runs on the I/O thread. The driver reads `ready` and `packs`."""

    def __init__(self, schedule: LinkSchedule, tell: Callable[[Peer, ChainEnded], None]) -> None:
        self.ready: Chain | None = None
        self.paused_until = 0.0
        self._schedule, self._tell = schedule, tell
        self._secrets = secrets.token_bytes(32), secrets.token_bytes(32)
        self._ids = count(1)
        self._chain: Chain | None = None
        self._unlinked: set[Peer] | None = None
        """None until every member listens."""
        self._deadline: float | None = None
        self._forwarded: list[tuple[dict[Peer, int], Sequence[WeightBucket]]] = []
        self._unconfirmed = 0
        self._sum: int | None = None
        self._pause = 0.5

    def packs(self, peer: Peer) -> bool:
        """Whether its weights are made for packing. A chain can carry them only if its members get the same."""
        chain = self.ready
        return (chain.members[0] if chain and peer in chain.members else peer).packs

    def form(self, members: tuple[Peer, ...], now: float) -> None:
        if self._chain and (not self.ready or self._chain.members == members):
            return
        self.end(now)
        if any(member.gone or member.silent for member in members):
            return
        self._chain, self._unlinked, self._deadline = Chain(next(self._ids), members), None, now + FORMING
        for member in members:
            if not member.endpoint:
                member.channel.send(messages.Listen(self._secrets))
        self._link()

    def _link(self) -> None:
        chain = self._chain
        if not chain or self._unlinked is not None or not all(member.endpoint for member in chain.members):
            return
        self._unlinked = set(chain.members)
        for place, member in enumerate(chain.members):
            parent = chain.members[place - 1].endpoint if place else None
            member.channel.send(messages.Link(chain.id, place, member is chain.members[-1], parent))

    def hear(self, member: Peer, message: messages.Message, now: float) -> None:
        chain = self._chain
        match message:
            # Behind NAT or in a container a worker has another address than the one it is seen at. And no worker may
            # send the others to any address but its own.
            case messages.Listening(endpoint) if endpoint and endpoint.host == member.host:
                member.endpoint = endpoint
                self._link()
            case messages.Listening():
                member.direct_until = float("inf")
                self.trouble(member, now)
            case messages.Linked(id) if chain and chain.id == id and self.ready:
                # The last member says so again for each bucket of weights that reaches it.
                self._unconfirmed -= 1
                self._deadline = self._deadline if self._unconfirmed > 0 else None
            case messages.Linked(id) if chain and chain.id == id and self._unlinked:
                self._unlinked.discard(member)
                if not self._unlinked:
                    self.ready, self._deadline = chain, None
                    log.debug("Chain %d: %s.", id, ", ".join(map(str, chain.members)))
            case messages.Unlink(id) if chain and chain.id == id and self.ready:
                self.end(now, slow=True)

    def check(self, now: float) -> None:
        if not self._chain or self._deadline is None or now < self._deadline:
            return
        members = self._chain.members
        for place, member in enumerate(members):
            if not member.endpoint or (self._unlinked and self._unlinked & set(members[place + 1 : place + 2])):
                member.direct_until = now + UNREACHABLE_FOR
        self.end(now, slow=self.ready is not None)

    def trouble(self, member: Peer, now: float) -> None:
        if self._chain and member in self._chain.members:
            self.end(now)

    def forward(self, chain: Chain, leases: dict[Peer, int], weights: Sequence[WeightBucket], now: float) -> None:
        head = chain.members[0]
        if chain is not self.ready:
            self._send_directly(leases, weights, now)
            return
        # Those of an earlier lease can still be on their way, if that brought nothing else.
        unanswered = [each for each in self._forwarded[:-1] if any(m.leases.get(at) for m, at in each[0].items())]
        self._forwarded = unanswered + self._forwarded[-1:] if self._unconfirmed > 0 else []
        self._forwarded.append((leases, weights))
        self._unconfirmed += len(weights)
        for member in chain.members:
            member.download_bytes = link_bytes(member, weights)
        self._deadline = now + chain.allowance(link_bytes(head, weights))
        self._schedule.download(head, leases[head], weights, chain.id, now)

    def _send_directly(self, leases: dict[Peer, int], weights: Sequence[WeightBucket], now: float) -> None:
        for member, lease in leases.items():
            if not member.gone and member.owes_since(lease):
                self._schedule.download(member, lease, weights, None, now)

    def summing(self, chain: Chain, sum: int | None) -> None:
        """The sum that is under way, or None once the server has it."""
        if chain is self.ready:
            self._sum = sum
        if sum is None:
            self._forwarded = []

    def end(self, now: float, *, slow: bool = False, only: int | None = None) -> None:
        chain = self._chain
        if not chain or only not in (None, chain.id):
            return
        forwarded, self._forwarded = self._forwarded, []
        log.debug("Chain %d has ended%s.", chain.id, ", as too slow" if slow else "")
        for member in chain.members:
            if not member.gone:
                member.channel.send(messages.Unlink(chain.id, self._sum))
            if slow:
                # One of their links may have changed, and direct steps will show which.
                member.rates.clear()
        if slow:
            self.paused_until, self._pause = now + self._pause, min(2 * self._pause, LONGEST_PAUSE)
        for leases, weights in forwarded:
            self._send_directly({each: leases[each] for each in chain.members[1:] if each in leases}, weights, now)
        self._chain = self.ready = self._sum = self._deadline = None
        self._unconfirmed = 0
        self._tell(chain.members[0], ChainEnded(chain.id))

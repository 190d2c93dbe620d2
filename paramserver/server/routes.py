"""Which workers of a step go along a chain and which go direct, and the sending of their weights either way."""

import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from statistics import mean

from paramserver.core.cost import Links, exchange_seconds
from paramserver.protocol.messages import WeightList
from paramserver.protocol.transport.transfers import INLINE
from paramserver.server import link_schedule
from paramserver.server.chains import Chain
from paramserver.server.compression import Shapes, UpdateCost
from paramserver.server.listener import Listener
from paramserver.server.peer import Peer
from paramserver.server.publisher import WeightBucket

SLOW_LINK = 0.5
"""A chain is as slow as its slowest link, so a worker below this fraction of the others' rate stays direct."""


class Routes:
    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._wanted: tuple[Peer, ...] = ()

    def chain_for(self, peers: Sequence[Peer], size: int, *, of_newcomers: bool = False) -> Chain | None:
        """The chain for a step that moves `size` bytes to or from each, if it is ready. If not, one starts to form."""
        if size <= INLINE or len(peers) < 2:
            return None
        chains, now = self._listener.chains, time.perf_counter()
        ready = chains.ready
        members = ready.members if ready else ()
        # A worker's first answers stay direct, where a fault shows whose it is.
        known = [peer for peer in peers if peer.remote and peer.rates and peer.direct_until <= now]
        known = [peer for peer in known if peer.answers or of_newcomers]
        rates = sorted(peer.rate or 0.0 for peer in known)
        least = SLOW_LINK * rates[len(rates) // 2] if rates else 0.0
        wanted = tuple(peer for peer in known if peer in members or (peer.rate or 0.0) >= least)
        repeated, self._wanted = set(wanted) == set(self._wanted), wanted
        # One odd step, such as an epoch's last, is no reason to form another.
        if len(wanted) > 1 and set(wanted) != set(members) and (repeated or not ready) and now >= chains.paused_until:
            self._listener.form_chain(wanted)
            return None
        return ready if set(members) <= set(peers) and (of_newcomers or all(each.answers for each in members)) else None

    def would_chain(self, peer: Peer, size: float) -> bool:
        """Whether a chain will carry steps of this size to the worker, once it has formed."""
        now = time.perf_counter()
        return size > INLINE and max(peer.direct_until, self._listener.chains.paused_until) <= now

    def seconds(self, peer: Peer, size: float, peers: Collection[Peer], *, direct: bool = False) -> float:
        """For `size` bytes on the link to one of these workers, while the others move as many."""
        if not (peer.remote and peer.rate):
            return 0.0
        chain, remote = self._listener.chains.ready, [each for each in peers if each.remote and each.rate]
        chained = not direct and chain is not None and set(chain.members) <= set(remote) and size > INLINE
        links = self.links(remote or [peer])._replace(slowest=peer.rate)
        return exchange_seconds(size, 0, links, chained=chained)

    def weights(self, chain: Chain | None, needed: Mapping[Peer, Sequence[WeightBucket]]) -> "Delivery":
        return Delivery(self._listener, chain, needed)

    def conditions(self, peers: Iterable[Peer], shapes: Shapes, compute: float) -> UpdateCost | None:
        """None while no weights cross a network."""
        remote = [peer for peer in peers if peer.remote and peer.rate]
        if not remote or not shapes:
            return None
        packed = mean(sum(peer.link_bytes(0.5, 0.5)) for peer in remote)
        return UpdateCost(shapes, compute, self.links(remote), self._listener.chains.ready is not None, packed)

    def links(self, peers: Collection[Peer]) -> Links:
        rates = [peer.rate or float("inf") for peer in peers]
        return Links(len(rates), max(self._listener.schedule.capacity or 0.0, *rates), min(rates))


class Delivery:
    """One step's weights. Each lease names its buckets, and `send` follows the leases."""

    def __init__(self, listener: Listener, chain: Chain | None, needed: Mapping[Peer, Sequence[WeightBucket]]) -> None:
        self._listener, self._needed = listener, needed
        head = needed[chain.members[0]] if chain else ()
        alike = chain and head and all(needed[member] == head for member in chain.members)
        self._chain = chain if alike else None
        self._forwarded = set(chain.members[1:]) if chain and alike else set()

    def listed(self, peer: Peer) -> WeightList:
        return [(each.id, each.digest if peer in self._forwarded else None) for each in self._needed[peer]]

    def link_bytes(self, peer: Peer) -> int:
        return link_schedule.link_bytes(peer, self._needed[peer])

    def send(self, leases: Mapping[Peer, int]) -> None:
        members = self._chain.members if self._chain else ()
        if self._chain:
            self._listener.forward(self._chain, {peer: leases[peer] for peer in members}, self._needed[members[0]])
        for peer, lease in leases.items():
            if peer not in members:
                self._listener.publish(peer, lease, self._needed[peer])

"""One sum along a chain, as the driver follows it.

The server alone decides what counts: either the whole sum, or each member's own part, pushed directly. Never both.
"""

from collections.abc import Collection, Mapping, Sequence
from itertools import count

import torch
from torch import Tensor

from paramserver.protocol import messages
from paramserver.protocol.errors import ProtocolError
from paramserver.protocol.tensors import buckets
from paramserver.protocol.transport.memory import Bucket
from paramserver.server.aggregator import Aggregator
from paramserver.server.chains import Chain
from paramserver.server.listener import Listener

_SUMMED = (torch.float32, torch.float64)
"""A sum of narrower floats would round at each worker, where the server widens it."""

_ids = count()


def layout_for(tensors: Mapping[int, Tensor], least: int | None = None) -> list[list[int]]:
    """Buckets of one dtype each, and of `least` bytes if that is given."""
    layout: list[list[int]] = []
    for dtype in _SUMMED:
        sizes = {key: tensor.nbytes for key, tensor in tensors.items() if tensor.dtype == dtype and tensor.numel()}
        layout += buckets.grouped(sizes, least or 1 + sum(sizes.values()))
    return layout


class ChainSum:
    def __init__(
        self, listener: Listener, aggregator: Aggregator, chain: Chain, layout: list[list[int]], leases: Sequence[int]
    ) -> None:
        """`leases` are the members', in the chain's order. Make it before they are sent."""
        self.request = messages.Summing(next(_ids), chain.id, layout)
        self.chain = chain
        self.size = sum(aggregator.expected[key].like.nbytes for keys in layout for key in keys)
        self.pending = set(leases)
        """The leases whose part is neither in the update nor given up."""
        self.direct = False
        self._listener, self._aggregator = listener, aggregator
        self._absent: dict[int, set[int]] = {}
        """By lease, once its answer has come."""
        self._arrived: dict[int | None, set[int]] = {}
        """The buckets of each lease's own part, and under None those of the sum."""
        self._deadline = float("inf")
        listener.summing(chain, self.request.id)

    def _push(self, lease: int | None) -> tuple[str, int, int | None]:
        return "sum", self.request.id, lease

    def take(self, message: messages.Gradients, bucket: Bucket | None) -> None:
        """Raises ProtocolError if a member's own part is bad. A bad sum is only pushed again, to see whose it is."""
        lease = None if message.sum is not None else message.lease
        if message.lease not in self.pending or (lease is None and (self.direct or message.sum != self.request.id)):
            return
        if lease is not None:
            self.fall_back()
        try:
            keys = self._aggregator.stage(self._push(lease), bucket, weighted=True)
            if message.bucket is None or [keys] != self.request.layout[message.bucket : message.bucket + 1]:
                raise ProtocolError("other tensors than were asked for")
        except ProtocolError:
            self.fall_back()
            if lease is not None:
                raise
        else:
            self._arrived.setdefault(lease, set()).add(message.bucket)

    def answered(self, lease: int, absent: Collection[int], now: float) -> None:
        self._absent[lease] = set(absent)
        if self.pending <= self._absent.keys():
            self._deadline = now + self.chain.allowance(self.size)

    def give_up(self, lease: int) -> None:
        """This lease's part must not count, so neither may a sum that holds it."""
        if lease in self.pending:
            self.fall_back()
            self.pending.remove(lease)
            self._aggregator.discard(self._push(lease))

    def close(self) -> None:
        for lease in list(self.pending):
            self.give_up(lease)

    def fall_back(self, *, slow: bool = False) -> None:
        if self.pending and not self.direct:
            self.direct = True
            self._aggregator.discard(self._push(None))
            self._listener.end_chain(self.chain, slow=slow)

    def check(self, now: float) -> None:
        if now > self._deadline:
            self.fall_back(slow=True)

    def commit(self, places: Mapping[int, int] | None = None) -> list[int]:
        """Commit what is whole, and return the leases that this completes."""
        whole = {lease for lease, arrived in self._arrived.items() if len(arrived) == len(self.request.layout)}
        places = places or {}
        if self.direct:
            done = [lease for lease in self.pending if lease in whole and lease in self._absent]
            for lease in done:
                self._aggregator.commit(self._push(lease), place=places.get(lease, 0), absent=self._absent[lease])
        elif None in whole and self.pending and self.pending <= self._absent.keys():
            done = list(self.pending)
            absent = set.intersection(*self._absent.values())
            self._aggregator.commit(self._push(None), place=max(places.get(lease, 0) for lease in done), absent=absent)
            self._listener.summing(self.chain, None)
        else:
            done = []
        self.pending.difference_update(done)
        return done

"""Adds this worker's gradients to those from further along the chain, chunk by chunk as they come."""

from collections.abc import Callable

import numpy as np

from paramserver.protocol.errors import ProtocolError
from paramserver.protocol.transport.memory import Bucket


class PartialSum:
    """The sum is made in the memory that arrived. The worker's own buckets stay as they are, for a direct push."""

    def __init__(self, id: int, *, last: bool, send: Callable[[int, Bucket], None]) -> None:
        """`send` gets each bucket of the sum once, with its place, perhaps before all of it is filled."""
        self.id = id
        self.lease = 0
        self.own: dict[int, Bucket] = {}
        self.theirs: dict[int, Bucket] = {}
        self._last, self._send = last, send
        self._sums: dict[int, Bucket] = {}

    def advance(self, place: int) -> None:
        own, theirs = self.own.get(place), self.theirs.get(place)
        if own and self._last:
            self._send(place, own)
        if not own or not theirs:
            return
        if own.entries != theirs.entries or len(own.data) != len(theirs.data):
            raise ProtocolError("a sum of other tensors")
        new = place not in self._sums
        total = self._sums.setdefault(place, Bucket(own.entries, theirs.data, None, own.elements, len(own.data)))
        dtype, span = own.entries[0].parts[0].dtype, slice(total.filled, theirs.filled)
        values = np.frombuffer(total.data[span], dtype)
        # The server looks for NaN and Inf, and then asks for each worker's own part.
        with np.errstate(all="ignore"):
            values += np.frombuffer(own.data[span], dtype)
        total.missing = theirs.missing
        if new:
            self._send(place, total)
        if not total.missing:
            del self.theirs[place], self._sums[place]

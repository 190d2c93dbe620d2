"""Collects a lease's weights, by whichever way they come, and writes them into tensors."""

from collections.abc import Callable, Iterable

from torch import Tensor

from paramserver.protocol.codecs import coding
from paramserver.protocol.errors import ProtocolError
from paramserver.protocol.messages import Message, Unlink, WeightList, Weights
from paramserver.protocol.tensors import buckets
from paramserver.protocol.tensors.buckets import BASE, DIFFERENCE, INTEGERS, ROWS, SET, SLICE, Item
from paramserver.protocol.transport.memory import Bucket


class WeightQueue:
    """Hands buckets out in the server's order. A forwarded one may arrive before the lease that lists it."""

    def __init__(self, tell_server: Callable[[Message], None]) -> None:
        self._tell_server = tell_server
        self._listed: WeightList = []
        self._arrived: dict[int, tuple[Weights, Bucket]] = {}

    def __len__(self) -> int:
        return len(self._listed)

    def expect(self, listed: WeightList) -> None:
        self._listed += listed

    def put(self, message: Weights, bucket: Bucket | None) -> None:
        if bucket is None:
            raise ProtocolError("weights with no tensors")
        if message.chain is None or message.bucket not in self._arrived:
            self._arrived[message.bucket] = message, bucket

    def pop(self) -> Bucket | None:
        """The next bucket, if it is here."""
        if not self._listed or self._listed[0][0] not in self._arrived:
            return None
        number, digest = self._listed[0]
        message, bucket = self._arrived.pop(number)
        if digest and message.chain is not None and bucket.digest() != digest:
            # The server then sends it again itself.
            self._tell_server(Unlink(message.chain))
            return None
        del self._listed[0]
        if not self._listed:
            # What came twice, along a chain and then directly.
            self._arrived = {later: each for later, each in self._arrived.items() if later > number}
        return bucket


class WeightLoader:
    def __init__(self) -> None:
        self._bases: dict[int, Tensor] = {}
        """Apart from the model, so that nothing a script does to a weight can corrupt later versions of it."""

    def load(self, item: Item, target: Tensor) -> None:
        if item.form == ROWS:
            indices, values = (buckets.to_device(part, target.device) for part in buckets.rows(item, target))
            target.index_put_(tuple(indices), values)
        elif item.form == SLICE:
            start, values = item.parts
            buckets.sliceable(target).narrow(0, int(start), len(values)).copy_(values)
        elif item.form in (SET, BASE, DIFFERENCE):
            target.copy_(buckets.to_device(self._value(item, target), target.device))
        else:
            coding.add_to(target, coding.Encoded(item.form, item.parts))

    def _value(self, item: Item, like: Tensor) -> Tensor:
        if item.form != DIFFERENCE:
            value = buckets.whole(item, like)
            if item.form == BASE:
                self._bases[item.tensor] = value.clone()
            return value
        if (base := self._bases.get(item.tensor)) is None:
            raise ProtocolError("a difference from weights that it never sent")
        bits = base.view(INTEGERS[base.itemsize])
        bits.add_(buckets.whole(item, bits))
        return base

    def forget(self, keys: Iterable[int]) -> None:
        for key in keys:
            self._bases.pop(key, None)

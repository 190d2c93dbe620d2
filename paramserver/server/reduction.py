"""The gradients of one update or one backward pass on their way into a sum, directly or along a chain."""

from collections import defaultdict
from dataclasses import dataclass, field

from paramserver.protocol import messages
from paramserver.protocol.transport.memory import Bucket
from paramserver.server.aggregator import Aggregator
from paramserver.server.chain_sum import ChainSum


@dataclass(eq=False)
class Reduction:
    aggregator: Aggregator
    codec: str | None = None
    chain_layout: list[list[int]] = field(default_factory=list)
    """The buckets that a chain would sum. With none, all go direct."""
    early: bool = False
    """Direct buckets are committed as they come, so that the server holds no copy of the model for each worker.

    If the rest of such a push never arrives, the server has to add just that rest.
    """
    sum: ChainSum | None = None
    places: dict[int, int] = field(default_factory=dict)
    """By lease, its place in the order of summing."""
    counted: defaultdict[int, set[int]] = field(default_factory=lambda: defaultdict(set))
    """By lease, the keys that were committed early."""
    dense: dict[int, None] = field(default_factory=dict)
    """The keys of the dense gradients that came directly, in their order."""

    def summed(self, lease: int) -> bool:
        return bool(self.sum and lease in self.sum.pending)

    def take(self, message: messages.Gradients, bucket: Bucket | None) -> None:
        """Raises ProtocolError for a bucket that must not be applied."""
        lease = message.lease
        if message.bucket is None:
            self.dense |= dict.fromkeys(self.aggregator.stage(lease, bucket, counted=self.counted[lease]))
            if self.early:
                self.counted[lease] |= self.aggregator.commit(lease, place=self.places[lease])
        elif self.sum:
            self.sum.take(message, bucket)

    def discard(self, lease: int) -> None:
        self.aggregator.discard(lease)
        if self.sum:
            self.sum.give_up(lease)

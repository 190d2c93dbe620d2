"""Builds a push's tensors, compressed if the lease asks for it."""

from torch import Tensor

from paramserver.protocol.codecs.feedback import Residuals
from paramserver.protocol.tensors.buckets import ROWS, SET, Item


class Pusher:
    def __init__(self) -> None:
        self._residuals: Residuals | None = None
        self._unjudged = False

    def items(self, means: dict[int, Tensor], weight: float, codec: str | None) -> list[Item]:
        sparse = {index: means.pop(index).coalesce() for index in list(means) if means[index].is_sparse}
        items = [Item(index, ROWS, (mean.indices(), mean.values())) for index, mean in sparse.items()]
        if codec is None:
            self._residuals = None
            return items + [Item(index, SET, (mean,)) for index, mean in means.items()]
        self._residuals = self._residuals or Residuals(codec)
        self._residuals.spec, self._unjudged = codec, True
        return items + [Item(index, *encoded) for index, encoded in self._residuals.encode(means, weight).items()]

    def settle(self) -> None:
        """Work that can be done while the push travels."""
        if self._residuals:
            self._residuals.settle()

    def judged(self, counted: bool) -> None:
        if self._residuals and self._unjudged:
            self._residuals.accept() if counted else self._residuals.refuse()
        self._unjudged = False

"""Error feedback: what a codec drops from one message goes into the next, in both directions."""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from paramserver.protocol.codecs.codec import Memory
from paramserver.protocol.codecs.coding import WHOLE, Encoded, add_scaled, add_to, encode


class _Residual(NamedTuple):
    """The server is still owed `mean * weight`."""

    mean: Tensor
    weight: float
    usual: float
    """The weight of the pushes that it built up in."""


_MOST_AMPLIFIED = 2
"""A push of little weight may be a whole update, as at an epoch's end. It carries only a part of the residual."""


class Residuals:
    """What a worker's accepted pushes left unsent. It is lost if the worker dies.

    A push is one `encode` or several, of different tensors, and is followed by one `accept` or `refuse`.
    """

    def __init__(self, spec: str) -> None:
        self.spec = spec
        self._memories: defaultdict[int, Memory] = defaultdict(dict)
        self._kept: dict[int, _Residual] = {}
        self._pending: dict[int, _Residual | None] | None = None
        self._unsettled: list[tuple[Tensor, Encoded]] = []

    def encode(self, tensors: dict[int, Tensor], weight: float) -> dict[int, Encoded]:
        """Compress means over `weight` samples, with what earlier pushes left unsent.

        This takes the tensors over: the caller must not write to them again, so set `.grad` to None, never to zero.
        """
        if self._pending and not self._pending.keys().isdisjoint(tensors):
            raise RuntimeError("The previous push has been neither accepted nor refused.")
        pending: dict[int, _Residual | None] = {}
        encoded, unsettled = {}, []
        for index, tensor in tensors.items():
            tensor = tensor.detach()
            if weight == 0:  # The server will give this push no say, so it must not carry the residual away.
                encoded[index] = encode(self.spec, tensor, {})
                continue
            part = 1.0
            if (kept := self._kept.get(index)) is not None:
                part = min(1.0, _MOST_AMPLIFIED * weight / kept.usual)
                tensor.add_(kept.mean, alpha=part * kept.weight / weight)
            encoded[index] = encode(self.spec, tensor, self._memories[index])
            if encoded[index].form == WHOLE:
                pending[index] = kept._replace(weight=(1 - part) * kept.weight) if kept and part < 1 else None
                continue
            if kept and part < 1:
                tensor = tensor.add(kept.mean, alpha=(1 - part) * kept.weight / weight)
            pending[index] = _Residual(tensor, weight, kept.usual if kept and part < 1 else weight)
            unsettled.append((tensor, encoded[index]))
        self._pending, self._unsettled = (self._pending or {}) | pending, self._unsettled + unsettled
        return encoded

    def settle(self) -> None:
        """Do the arithmetic of `accept` ahead of the verdict. Call it while the push travels, to hide its cost."""
        while self._unsettled:
            add_scaled(*self._unsettled.pop(), -1)

    def accept(self) -> None:
        """The server applied the push: keep what it left out."""
        self.settle()
        for index, residual in self._take_pending().items():
            if residual is None:
                self._kept.pop(index, None)
            else:
                self._kept[index] = residual

    def refuse(self) -> None:
        """The server did not apply the push. Its samples are leased again, so nothing of it is kept."""
        self._take_pending()
        self._unsettled.clear()

    def _take_pending(self) -> dict[int, _Residual | None]:
        if self._pending is None:
            raise RuntimeError("No push is waiting for a verdict.")
        pending, self._pending = self._pending, None
        return pending


class Mirror:
    """The server's copy of the weights that workers hold. Its distance from the canonical ones is the residual."""

    def __init__(self, spec: str) -> None:
        self.spec = spec
        self.tensors: dict[int, Tensor] = {}
        self._memories: defaultdict[int, Memory] = defaultdict(dict)
        self._unsettled: dict[int, Encoded] = {}
        self._scratch: dict[tuple[torch.dtype, torch.device], Tensor] = {}

    def reset(self, index: int, tensor: Tensor) -> None:
        self.tensors[index] = tensor.detach().clone(memory_format=torch.contiguous_format)

    def advance(self, index: int, target: Tensor) -> Encoded:
        """A move towards `target`. A worker that passes it to `add_to` holds the settled mirror's bits again.

        The target must be finite, since no difference leads back from an infinity or a NaN.
        """
        if index in self._unsettled:
            self.settle()
        mirror = self.tensors[index]
        difference = torch.sub(target.detach().to(mirror.device), mirror, out=self._scratch_like(mirror))
        encoded = encode(self.spec, difference, self._memories[index])
        if encoded.form == WHOLE:
            encoded = Encoded(WHOLE, (difference.clone(),))
        self._unsettled[index] = encoded
        return encoded

    def settle(self) -> None:
        """Bring `tensors` up to date. Call it while the moves travel, to hide its cost."""
        while self._unsettled:
            index, encoded = self._unsettled.popitem()
            add_to(self.tensors[index], encoded)

    def _scratch_like(self, tensor: Tensor) -> Tensor:
        """Fresh memory for each difference would cost more in page faults than the subtraction does."""
        key = (tensor.dtype, tensor.device)
        if key not in self._scratch or len(self._scratch[key]) < tensor.numel():
            self._scratch[key] = tensor.new_empty(tensor.numel())
        return self._scratch[key][: tensor.numel()].view(tensor.shape)

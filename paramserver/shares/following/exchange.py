"""How a share comes by the whole batch's values in the middle of a call."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from paramserver.protocol import limits
from paramserver.protocol.errors import ProtocolError
from paramserver.protocol.messages import Shape
from paramserver.protocol.tensors import internals, numerics
from paramserver.protocol.tensors.buckets import DTYPES, NAMES
from paramserver.shares import graphs
from paramserver.shares.doubt import Doubt
from paramserver.shares.following.pending import Formula

T = TypeVar("T")
Summaries = Sequence[Sequence[Tensor]]
"""For each piece, in the batch's order."""

Gather = Callable[[int, Summaries], tuple[Summaries, int]]
"""Takes an exchange's number and this machine's summaries. Gives every machine's, and the place of its own first."""

Log = list[list[Tensor]]
"""The values of each exchange of a call."""

_decoder = msgspec.msgpack.Decoder(list[list[tuple[str, Shape, bytearray]]])

PIECES = "Raise max_share to the size of the batch, or keep that reduction outside the target."


def alone(number: int, own: Summaries) -> tuple[Summaries, int]:
    return own, 0


def doubled(number: int, own: Summaries) -> tuple[Summaries, int]:
    """For the first half of a batch whose second half is the same."""
    return [*own, *own], 0


def encoded(own: Summaries) -> bytes:
    """As bytes in a message of their own, since a bucket costs more than most summaries do."""
    if (size := sum(each.nbytes for piece in own for each in piece)) > limits.EXCHANGE_BYTES // 2:
        raise Doubt(f"its shares would have to exchange {size / 1e6:.0f} MB at once", "Reduce less, or do it outside.")
    return msgspec.msgpack.encode([[(NAMES[t.dtype], t.shape, numerics.bytes_of(t)) for t in piece] for piece in own])


def decoded(parts: Sequence[bytes], own: Summaries) -> tuple[Summaries, int]:
    """As `Gather` gives them. The machine's own part is the empty one."""
    pieces: list[Sequence[Tensor]] = []
    place = 0
    for part in parts:
        place = place if part else len(pieces)
        try:
            pieces += [_piece(each, own[0]) for each in _decoder.decode(part)] if part else own
        except (msgspec.DecodeError, KeyError, ValueError, RuntimeError) as error:
            raise ProtocolError(f"summaries that do not fit ({type(error).__name__})") from None
    return pieces, place


def _piece(found: Sequence[tuple[str, tuple[int, ...], bytearray]], own: Sequence[Tensor]) -> list[Tensor]:
    tensors = []
    for (name, shape, data), like in zip(found, own, strict=True):
        flat = torch.frombuffer(data, dtype=DTYPES[name]) if data else torch.empty(0, dtype=DTYPES[name], device="cpu")
        if len(shape) != like.ndim:
            raise ValueError
        tensors.append(flat.view(shape).to(like.device, like.dtype))
    return tensors


class ExchangeRequest(NamedTuple):
    number: int
    """The same in every share. An exchange in backward has the complement of its forward's."""
    formula: Formula
    summaries: Sequence[Tensor]
    constants: Sequence[Tensor]
    differentiable: bool


class Exchange(ABC):
    def __init__(self) -> None:
        self.log: Log = []

    @abstractmethod
    def values(self, request: ExchangeRequest) -> list[Tensor]: ...


class Live(Exchange):
    """The shares send each other their summaries, and each works the same values out from them."""

    def __init__(self, gather: Gather = alone, *, detached: bool = False) -> None:
        """With `detached`, no gradient flows through an exchange, as with values from a log."""
        super().__init__()
        self.gather, self._detached = gather, detached

    def values(self, request: ExchangeRequest) -> list[Tensor]:
        number, formula, summaries, constants, differentiable = request
        if self.gather is alone:
            shares: Summaries = [summaries]
        elif differentiable and any(each.requires_grad for each in summaries):
            with torch.enable_grad():
                flat = _Gathered.apply(self, number, *summaries)
            shares = [flat[at : at + len(summaries)] for at in range(0, len(flat), len(summaries))]
        else:
            shares = self.gather(number, [[each.detach() for each in summaries]])[0]
        values = formula.evaluate(shares, constants)
        values = values if differentiable else [each.detach() for each in values]
        self.log.append([_copy(each) for each in values])
        return [_copy(each) for each in values] if self._detached else values


def _copy(value: Tensor) -> Tensor:
    return value.detach().clone().requires_grad_(value.requires_grad)


class _Gathered(graphs.Ours):
    """Each share has a part of the gradient of a value that all of them use. Backward sums those parts."""

    @staticmethod
    def forward(ctx: Any, exchange: Live, number: int, *summaries: Tensor) -> tuple[Tensor, ...]:
        shares, ctx.place = exchange.gather(number, [[each.detach() for each in summaries]])
        ctx.exchange, ctx.number, ctx.width = exchange, number, len(summaries)
        flat = [each.to(own.device, copy=True) for share in shares for each, own in zip(share, summaries, strict=True)]
        ctx.mark_non_differentiable(*(t for at, t in enumerate(flat) if not summaries[at % ctx.width].requires_grad))
        return tuple(flat)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        with internals.no_function_modes():
            wanted = [at for at in range(len(gradients)) if ctx.needs_input_grad[2 + at % ctx.width]]
            shares, _ = ctx.exchange.gather(~ctx.number, [[gradients[at] for at in wanted]])
            totals = {
                at % ctx.width: torch.stack([share[place].to(gradients[at].device) for share in shares]).sum(0)
                for place, at in enumerate(wanted)
                if at // ctx.width == ctx.place
            }
        return None, None, *map(totals.get, range(ctx.width))


class Wanted(BaseException):
    """The log has run out. It is no Exception, so that a target cannot swallow it."""

    def __init__(self, request: ExchangeRequest) -> None:
        self.request = request


class Logged(Exchange):
    """The values are known already, so a share can be computed with no other beside it."""

    def __init__(self, log: Log) -> None:
        super().__init__()
        self.log = log
        self.requests: list[ExchangeRequest] = []

    def values(self, request: ExchangeRequest) -> list[Tensor]:
        request = request._replace(summaries=[each.detach() for each in request.summaries])
        if len(self.requests) >= len(self.log):
            raise Wanted(request)
        self.requests.append(request)
        return [_copy(each) for each in self.log[len(self.requests) - 1]]


def in_turn(computations: Sequence[Callable[[Exchange], T]], gather: Gather, log: Log) -> list[T]:
    """For pieces that a machine cannot hold at once. Each exchange costs another run of them all, up to there."""
    while True:
        results, requests = [], []
        for compute in computations:
            try:
                results.append(compute(Logged(log)))
            except Wanted as wanted:
                requests.append(wanted.request)
        if not requests:
            return results
        if any(request.differentiable for request in requests):
            raise Doubt("it computes on with a reduction over the batch, whose gradient pieces cannot exchange", PIECES)
        if results or len({tuple(each.dtype for each in request.summaries) for request in requests}) > 1:
            raise Doubt("its pieces took different paths")
        shares, _ = gather(requests[0].number, [request.summaries for request in requests])
        log.append([each.detach() for each in requests[0].formula.evaluate(shares, requests[0].constants)])

"""The autograd nodes through which shares that are computed elsewhere enter the script's graph.

`_Send` is made after the server's share and so runs before it, starting backward on the workers. `_Receive` is ordered
to run after it, and hands their gradients to autograd. Neither holds the call: each output does, through a `_Hold`,
until backward has been through it. So a loss that the script keeps holds no batch, and another output can still go
backward.
"""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from paramserver.launch.interrupts import ctrl_c_postponed
from paramserver.protocol.tensors import internals
from paramserver.shares import graphs


class Shares(Protocol):
    def send(self, seeds: Sequence[Tensor | None], accumulators: Iterable[Any]) -> None:
        """`accumulators` are the nodes that will take what `receive` gives."""

    def receive(self) -> list[Tensor | None]: ...


def connected(
    shares: Shares, outputs: list[Tensor], reached: Sequence[Tensor], device: torch.device, order: int
) -> list[Tensor]:
    """`order` is the place in the graph at which the server's share began."""
    going_backward: list[Shares] = []
    token = _Receive.apply(going_backward, torch.empty(0, device=device, requires_grad=True), *reached)
    internals.set_place_in_graph(token.grad_fn, max(order - 1, 0))
    return [_Hold.apply(going_backward, shares, each) for each in _Send.apply(going_backward, token, outputs)]


def _after(node: Any) -> Iterable[Any]:
    yield from (each for each, _ in node.next_functions)


class Noted(graphs.Ours):
    """Puts its output's gradient into `seeds`, and passes it on."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, seeds: dict[int, Tensor], place: int) -> Tensor:
        ctx.seeds, ctx.place = seeds, place
        ctx.set_materialize_grads(False)
        return output.detach()

    @staticmethod
    def backward(ctx: Any, seed: Tensor | None) -> tuple[Tensor | None, ...]:
        if seed is not None:
            ctx.seeds[ctx.place] = seed
        return seed, None, None


class _Receive(graphs.Ours):
    @staticmethod
    def forward(ctx: Any, going_backward: list[Shares], anchor: Tensor, *reached: Tensor) -> Tensor:
        ctx.going_backward = going_backward
        return anchor.new_empty(0)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> tuple[Tensor | None, ...]:
        with ctrl_c_postponed():
            return None, None, *ctx.going_backward.pop().receive()


class _Send(graphs.Ours):
    @staticmethod
    def forward(ctx: Any, going_backward: list[Shares], token: Tensor, outputs: list[Tensor]) -> tuple[Tensor, ...]:
        ctx.going_backward, ctx.device = going_backward, token.device
        ctx.set_materialize_grads(False)
        return tuple(output.to(token.device).detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        with ctrl_c_postponed():
            ctx.going_backward[0].send(seeds, _after(ctx.next_functions[0][0]))
        return None, torch.empty(0, device=ctx.device), None


class _Hold(graphs.Ours):
    @staticmethod
    def forward(ctx: Any, going_backward: list[Shares], shares: Shares, output: Tensor) -> Tensor:
        ctx.going_backward, ctx.shares = going_backward, shares
        ctx.set_materialize_grads(False)
        return output.detach()

    @staticmethod
    def backward(ctx: Any, seed: Tensor | None) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # Raises torch's own error if backward has been here without `retain_graph`.
        ctx.going_backward[:] = [ctx.shares]
        if not internals.retains_graph():
            ctx.shares = None
        return None, None, seed

"""Outputs from which other outputs were computed, such as a hidden state that is returned beside the logits.

Joined from shares, the logits no longer come from the joined hidden state. Parameters' gradients are the same either
way, but the hidden state's own would lack whatever flows through the logits. So backward refuses to show it.
"""

import weakref
from collections.abc import Sequence
from graphlib import TopologicalSorter
from typing import Any

import torch
from torch import Tensor

from paramserver.protocol.errors import UsageError
from paramserver.protocol.tensors import internals
from paramserver.shares import graphs, trees
from paramserver.shares.doubt import Mismatch

Sources = dict[int, list[int]]
"""For each differentiable output, the others that its graph leads to, which come before it here."""


def differentiable(output: Any) -> list[Tensor]:
    if isinstance(output, Tensor):
        return [output] if output.requires_grad else []
    return [each for part in (trees.children(output, fields=True) or {}).values() for each in differentiable(part)]


def sources(output: Any) -> Sources:
    """Of a whole batch's output. Empty if no output leads to another."""
    tensors, found = differentiable(output), []
    for tensor in tensors:
        others = [at for at, each in enumerate(tensors) if each is not tensor and each.grad_fn is not None]
        reach = graphs.reach([tensor], [tensors[at] for at in others]) if others else None
        found.append([others[at] for at in reach.indices] if reach else [])
    order = TopologicalSorter(dict(enumerate(found))).static_order()
    return {at: found[at] for at in order} if any(found) else {}


def refuse(learned: Sources) -> None:
    if learned:
        raise Mismatch("one of its outputs is computed from another")


def guarded(output: Any, learned: Sources) -> Any:
    """The joined output, with an edge from each tensor to those that it was computed from."""
    if not learned or len(tensors := differentiable(output)) != len(learned):
        return output
    made: dict[int, Tensor] = {}
    """By the id of the joined tensor, so that one which is returned twice stays one."""
    for at, earlier in learned.items():
        if id(tensor := tensors[at]) not in made:
            before = [made[id(tensors[source])] for source in earlier]
            made[id(tensor)] = _Guard.apply(tensor, *before) if before else tensor
    return trees.mapped(output, lambda leaf: made.get(id(leaf), leaf))


def _hooks(tensor: Tensor) -> Any:
    """The table that its hooks will go in, which outlasts the tensor."""
    tensor.register_hook(lambda _: None).remove()
    return internals.backward_hooks(tensor)


class _Guard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, *sources: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.sources = [(weakref.ref(each), _hooks(each)) for each in sources]
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Sequence[Tensor | None]:
        watched = any(hooks or getattr(source(), "retains_grad", False) for source, hooks in ctx.sources)
        # If the tensor's own graph is not wanted, autograd has come here only on its way to a source.
        if watched or not internals.will_run(ctx.next_functions[0][0]):
            raise UsageError(
                "The script asks for the gradient of a parallel call's output from which another of its outputs was "
                "computed, by a hook, retain_grad or autograd.grad. That part of the graph is on the workers. For this "
                "one call use model.forward(x), or the plain function, which runs on the server alone."
            )
        return gradient, *[None] * len(ctx.sources)

"""What a share's autograd graph leads to."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_PERIOD = 8191


class Reach(NamedTuple):
    indices: list[int]
    others: list[Tensor]
    """Leaves that are none of the given tensors."""
    reentrant: bool
    """Backward will start backward again, so a parameter's gradient may come in several parts."""


def reach(outputs: Sequence[Tensor], tensors: Sequence[Tensor]) -> Reach:
    by_id = {id(tensor): index for index, tensor in enumerate(tensors)}
    by_edge = {(t.grad_fn, t.output_nr): index for index, t in enumerate(tensors) if t.grad_fn is not None}
    indices = {by_id[id(output)] for output in outputs if output.requires_grad and id(output) in by_id}
    edges: list[tuple[Any, int]] = [(output.grad_fn, output.output_nr) for output in outputs]
    seen, others, reentrant = set(), [], False
    while edges:
        edge = edges.pop()
        if by_edge and edge in by_edge:
            indices.add(by_edge[edge])
        elif (node := edge[0]) is not None and node not in seen:
            seen.add(node)
            if following := node.next_functions:
                edges += following
                reentrant = reentrant or "Checkpoint" in type(node).__name__
            elif (leaf := getattr(node, "variable", None)) is not None:
                indices.add(by_id[id(leaf)]) if id(leaf) in by_id else others.append(leaf)
    return Reach(sorted(indices), others, reentrant)


def probe(output: Tensor, number: int) -> Tensor:
    """A gradient for an output that is the same on every machine, and that no symmetry of a model cancels."""
    places = torch.arange(min(output.numel(), _PERIOD), dtype=torch.int64, device="cpu") + 97 * number + 31
    values = (places * places * 2654435761 % _PERIOD).double() / _PERIOD * 2 - 1
    values = (values + 0.25 * values.sign()) / max(output.numel(), 1) ** 0.25
    tiled: Tensor = values.to(output.dtype).to(output.device).repeat(output.numel() // _PERIOD + 1)
    return tiled[: output.numel()].view(output.shape)

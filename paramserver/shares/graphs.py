"""What a share's autograd graph leads to, and the gradients that it leaves there."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge

from paramserver.protocol import system
from paramserver.protocol.tensors import internals

_PERIOD = 8191
_FREED = 8 << 20
LARGE = 1 << 15
"""Elements. A smaller gradient takes too little memory to be worth the time of a hook."""
HUGE = 1 << 18
"""Elements. One so large is worth a walk through the graph on every call."""


class Reach(NamedTuple):
    indices: list[int]
    others: list[Tensor]
    """Leaves that are none of the given tensors."""
    reentrant: bool
    """Backward will start backward again, so a parameter's gradient may come in several parts."""


def reach(outputs: Sequence[Tensor], tensors: Sequence[Tensor]) -> Reach:
    return _walk(outputs, tensors)[0]


def _walk(outputs: Sequence[Tensor], tensors: Sequence[Tensor]) -> tuple[Reach, set[Any]]:
    """With the nodes on the way, which hold the activations for as long as they are kept."""
    by_id = {id(tensor): index for index, tensor in enumerate(tensors)}
    by_edge = {(t.grad_fn, t.output_nr): index for index, t in enumerate(tensors) if t.grad_fn is not None}
    indices = {by_id[id(output)] for output in outputs if output.requires_grad and id(output) in by_id}
    edges: list[tuple[Any, int]] = [(output.grad_fn, output.output_nr) for output in outputs]
    seen, others = set(), []
    while edges:
        edge = edges.pop()
        if by_edge and edge in by_edge:
            indices.add(by_edge[edge])
        elif (node := edge[0]) is not None and node not in seen:
            seen.add(node)
            if following := node.next_functions:
                edges += following
            elif (leaf := getattr(node, "variable", None)) is not None:
                indices.add(by_id[id(leaf)]) if id(leaf) in by_id else others.append(leaf)
    reentrant = any("Checkpoint" in kind.__name__ for kind in set(map(type, seen)))
    return Reach(sorted(indices), others, reentrant), seen


class Ours(torch.autograd.Function):
    """Its backward is none of the target's code."""


def is_python(node: Any) -> bool:
    """Whether this node is the backward of one of the target's autograd Functions."""
    return isinstance(node, BackwardCFunction) and not issubclass(internals.function_of(node), Ours)


def python_nodes(outputs: Sequence[Tensor]) -> list[Any]:
    return list(filter(is_python, _walk(outputs, ())[1]))


def sum_in_place(outputs: Sequence[Tensor], tensors: Sequence[Tensor]) -> None:
    """Lets autograd add other shares' gradients into those that this graph gives, and not into a third copy.

    It does so only where nothing else holds the memory. A linear layer's gradient is a view, whose base does.
    """
    for node in _walk(outputs, tensors)[1]:
        if len(following := node.next_functions) == 1:
            leaf = getattr(following[0][0], "variable", None)
            if leaf is not None and leaf.numel() > HUGE:
                node.register_hook(_without_base)


def _without_base(gradients: tuple[Tensor | None], _: Any) -> tuple[Tensor] | None:
    [gradient] = gradients
    return None if gradient is None or gradient.requires_grad or internals.is_batched(gradient) else (gradient.data,)


@contextlib.contextmanager
def gradients_to(take: Callable[[int, Tensor], None], leaves: Sequence[Tensor], *, rare: bool) -> Iterator[None]:
    """Moves each leaf's gradient to `take`, with its index. A large one goes as soon as it is made, perhaps in parts.

    A backward inside it fires none of the leaves' hooks, changes no `.grad`, and never holds a whole model of
    gradients. If it is `rare`, as a check is, the memory that they took also goes back to the system, which costs
    the next step some time.
    """
    freed = 0

    def move(index: int, leaf: Tensor) -> None:
        nonlocal freed
        if rare and freed > _FREED:
            freed = 0
            system.give_back_freed_memory()
        if (gradient := internals.gradient(leaf)) is not None:
            freed += leaf.nbytes
            internals.set_gradient(leaf, None)
            take(index, gradient)

    wanted = [(index, leaf) for index, leaf in enumerate(leaves) if leaf.requires_grad]
    with unhooked([leaf for _, leaf in wanted]), contextlib.ExitStack() as hooks:
        for index, leaf in wanted:
            if leaf.numel() > LARGE:
                hooks.enter_context(leaf.register_post_accumulate_grad_hook(functools.partial(move, index)))
        yield
        for index, leaf in wanted:
            move(index, leaf)


@contextlib.contextmanager
def unhooked(leaves: Sequence[Tensor]) -> Iterator[None]:
    """Within it they have no hooks and no gradient."""
    gradients = list(map(internals.gradient, leaves))
    with torch.inference_mode(False):
        nodes = [get_gradient_edge(leaf).node for leaf in leaves if leaf.requires_grad and leaf.is_leaf]
    found = [*map(internals.gradient_hooks, leaves), *map(node_hooks, nodes)]
    tables = [(table, dict(table)) for each in found for table in each]
    try:
        for leaf in leaves:
            internals.set_gradient(leaf, None)
        for table, _ in tables:
            table.clear()
        yield
    finally:
        for table, hooks in tables:
            table.update(hooks)
        for leaf, gradient in reversed(list(zip(leaves, gradients, strict=True))):
            internals.set_gradient(leaf, gradient)


def node_hooks(node: Any) -> list[dict[int, Any]]:
    """Those of its tables of hooks that have any. torch shows them only to one who adds another."""
    tables = []
    for register in (node.register_prehook, node.register_hook):
        with register(print) as handle:
            tables.append(handle.hooks_dict_ref())
    return list(filter(None, tables))


def probe(output: Tensor, number: int) -> Tensor:
    """A gradient for an output that is the same on every machine, and that no symmetry of a model cancels."""
    places = torch.arange(min(output.numel(), _PERIOD), dtype=torch.int64, device="cpu") + 97 * number + 31
    values = (places * places * 2654435761 % _PERIOD).double() / _PERIOD * 2 - 1
    values = (values + 0.25 * values.sign()) / max(output.numel(), 1) ** 0.25
    tiled: Tensor = values.to(output.dtype).to(output.device).repeat(output.numel() // _PERIOD + 1)
    return tiled[: output.numel()].view(output.shape)

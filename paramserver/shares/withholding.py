"""Which of a share's outputs stay where they were computed, since the script has never read them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from paramserver.protocol.errors import UsageError
from paramserver.shares import answers, trees
from paramserver.shares.answers import Node, Opaque
from paramserver.shares.following.sites import Keys
from paramserver.shares.written import Written

_EXCERPT = 64
"""Elements of a large output that a replay is compared with."""
_SMALL = 4096


class Reading(NamedTuple):
    """What is known of the script's use of a call's outputs. By default all of them are brought back."""

    read: Collection[Keys] = ()
    least: float = float("inf")
    """The bytes from which a tensor is worth leaving behind."""
    keep: Sequence[Any] | None = None
    hides: bool = False
    """What shares cannot join is left out."""
    unjoinable: Collection[Keys] = ()
    """Outputs that look joinable, and have turned out not to be."""


def hidden(output: Any, reading: Reading) -> Any:
    """With an Opaque for each output that cannot be joined, provided that some tensor is left."""
    found = [0, 0]

    def visit(value: Any, keys: Keys) -> Any:
        if keys in reading.unjoinable or (
            (parts := trees.children(value, fields=True)) is None and not answers.is_plain(value)
        ):
            found[0] += 1
            return Opaque(value)
        if not parts:
            found[1] += isinstance(value, Tensor)
            return value
        before, inner = found[0], [visit(part, (*keys, key)) for key, part in parts.items()]
        return trees.rebuilt(value, inner) if found[0] > before else value

    result = visit(output, ()) if reading.hides else output
    return result if all(found) else output


def choose(
    output: Any, node: Node, tensors: Sequence[Tensor], reading: Reading, joins: Mapping[Keys, Any] | None
) -> dict[int, tuple[int, ...]]:
    """The shapes of the tensors to leave behind, by index. With `joins`, only of those that have rows for samples."""
    leaves = list(_tensors(node, ()))
    if len(leaves) < 2:
        return {}
    kept = () if reading.keep is None or type(output) is Written else kept_keys(output, reading.keep)
    wanted = {id(tensors[index]) for keys, index in leaves if keys in reading.read or keys[0] in kept}
    return {
        index: tuple(tensors[index].shape)
        for keys, index in leaves
        if id(tensors[index]) not in wanted and tensors[index].nbytes >= reading.least
        if joins is None or isinstance(joins.get(keys), tuple)
    }


def _tensors(node: Node, keys: Keys) -> Iterator[tuple[Keys, int]]:
    if node.kind == "tensor" and isinstance(node.value, int):
        yield keys, node.value
    for key, child in zip(node.keys or range(len(node.children)), node.children, strict=True):
        yield from _tensors(child, (*keys, key))


def excerpt(tensor: Tensor) -> Tensor:
    small = tensor.numel() <= _SMALL
    return (tensor if small else tensor.flatten()[:: tensor.numel() // _EXCERPT]).detach().clone()


def excerpted(tensors: Sequence[Tensor], withheld: Collection[int]) -> list[Tensor]:
    """What travels, or is kept, of a share's tensors."""
    return [excerpt(each) if index in withheld else each for index, each in enumerate(tensors)]


def kept_keys(output: Any, keep: Sequence[Any]) -> list[Any]:
    """Of the outputs that `keep` names, by key or by position."""
    parts = trees.children(output, fields=True)
    keys = list(parts or ())
    fields = getattr(output, "_fields", None) or keys
    by_position = not (hasattr(output, "keys") and any(isinstance(key, int) for key in keys))
    names = [[field, *[at, at - len(keys)] * by_position] for at, field in enumerate(fields)]
    if unknown := [name for name in keep if not any(name in each for each in names)]:
        has = f"The outputs are {', '.join(repr(each[0]) for each in names)}. Name one of them."
        single = f"The target returns one {type(output).__name__}. Leave `keep` out."
        raise UsageError(f"keep={unknown[0]!r} names no output. {has if parts else single}")
    return [key for key, each in zip(keys, names, strict=True) if any(name in keep for name in each)]

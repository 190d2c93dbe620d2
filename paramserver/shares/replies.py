"""Reads what a worker sent. Nothing in it is trusted, and none of it is unpickled."""

import math
from collections.abc import Mapping, Sequence
from typing import TypeVar

import msgspec
from torch import Tensor

from paramserver.protocol.errors import ProtocolError
from paramserver.protocol.tensors.bundle import Bundle
from paramserver.protocol.text import printable
from paramserver.shares.answers import Node, PieceResult, Places, Reply
from paramserver.shares.compute import Machine, Piece

T = TypeVar("T")
_DEPTH = 32


def _require(condition: object, what: str) -> None:
    if not condition:
        raise ProtocolError(f"its answer is malformed: {what}")


def _decode(bundle: Bundle, kind: type[T]) -> T:
    try:
        return msgspec.msgpack.decode(bundle.description, type=kind)
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
        raise ProtocolError(f"its answer is malformed: {printable(str(error), 200)}") from None


def doubt(bundle: Bundle) -> tuple[str, str] | None:
    found = _decode(bundle, Reply).doubt
    return found and (printable(found[0], 300), printable(found[1], 300))


def forward(bundle: Bundle, pieces: Sequence[Piece], machine: Machine) -> tuple[Reply, list[list[Tensor]]]:
    """With the tensors of each piece."""
    reply = _decode(bundle, Reply)
    reply.versions = [printable(each, 200) for each in reply.versions[:20]]
    if reply.doubt:
        reply.doubt = doubt(bundle)
        return reply, []
    _require(len(reply.answers) == len(pieces), "it is for another number of pieces")
    _require(sum(answer.tensors for answer in reply.answers) == len(bundle.tensors), "it has another number of tensors")
    tensors, start = [], 0
    for answer, piece in zip(reply.answers, pieces, strict=True):
        tensors.append(list(bundle.tensors[start : start + answer.tensors]))
        start += answer.tensors
        _check_answer(answer, tensors[-1], piece, machine)
    return reply, tensors


def _check_answer(answer: PieceResult, tensors: Sequence[Tensor], piece: Piece, machine: Machine) -> None:
    used: list[int] = []
    for node in (answer.output, *answer.summaries):
        _check_node(node, tensors, used, _DEPTH)
    _require(sorted(used) == list(range(len(tensors))), "it does not use each tensor once")
    _require(answer.withheld.keys() <= set(used[: len(used) - len(answer.summaries)]), "it withholds no output")
    _require(
        all(math.prod(filter(None, shape)) < 2**40 for shape in answer.withheld.values()), "an output is too large"
    )
    _require(all(node.kind == "tensor" for node in answer.summaries), "a summary is no tensor")
    _require(all(name in machine.state.buffers for name in answer.buffers), "it changes a buffer that is not here")
    _require(all(index < len(machine.generators) for index in answer.drawn), "it names a generator that is not here")
    leaves = [*machine.tensors, *piece.inputs]
    _require(all(index < len(leaves) for index in (*answer.reached, *answer.sketches)), "it names an unknown tensor")
    answer.changes = {name if name.isprintable() else printable(name): each for name, each in answer.changes.items()}


def _check_node(node: Node, tensors: Sequence[Tensor], used: list[int], depth: int) -> None:
    _require(depth, "it is nested too deeply")
    _require(len(node.keys) == (len(node.children) if node.kind == "mapping" else 0), "its keys do not match")
    _require(node.kind in ("list", "tuple", "mapping") or not node.children, "a value has parts")
    if node.kind in ("tensor", "array"):
        _require(type(node.value) is int and 0 <= node.value < len(tensors), "it names a tensor that did not come")
        assert isinstance(node.value, int)
        real = tensors[node.value].is_floating_point() or tensors[node.value].is_complex()
        _require(not node.differentiable or (real and node.kind == "tensor"), "an integer needs a gradient")
        used.append(node.value)
    for child in node.children:
        _check_node(child, tensors, used, depth - 1)


def differentiable(answer: PieceResult) -> list[int]:
    """The indices of the answer's tensors that need a gradient."""

    def among(node: Node) -> list[int]:
        own = [node.value] if node.differentiable and node.kind == "tensor" and isinstance(node.value, int) else []
        return own + [index for child in node.children for index in among(child)]

    return [index for node in (answer.output, *answer.summaries) for index in among(node)]


def backward(bundle: Bundle, leaves: Sequence[Sequence[Tensor]]) -> Mapping[tuple[int, int], Tensor]:
    """By the piece and the number of the tensor. `leaves` has each piece's: the target's, and then its inputs."""
    places = _decode(bundle, Places).places
    _require(len(places) == len(set(places)) == len(bundle.tensors), "it has another number of gradients")
    for (piece, index), gradient in zip(places, bundle.tensors, strict=True):
        _require(piece < len(leaves) and index < len(leaves[piece]), "it has a gradient for an unknown tensor")
        leaf = leaves[piece][index]
        _require((gradient.shape, gradient.dtype) == (leaf.shape, leaf.dtype), "a gradient is not like its tensor")
    return dict(zip(places, bundle.tensors, strict=True))

"""How the shares' results make the whole batch's, read from one share's tags as its forward ends."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from paramserver.shares import answers
from paramserver.shares.answers import Node, PieceResult
from paramserver.shares.doubt import Doubt, side_effect
from paramserver.shares.following import reductions
from paramserver.shares.following.computing import MIXES
from paramserver.shares.following.follower import Follower
from paramserver.shares.following.pending import Formula, Pending
from paramserver.shares.following.sites import SUM, Keys, Knowledge
from paramserver.shares.following.tags import Layout, Own, Rows

Join = Layout | int | Literal["items", "sum"] | None
"""An integer is the place of a value of the formula. None is for what every share has alike."""

OUTPUTS = 0
"""In place of a site, for the part of the path that says where the samples are in the outputs."""


def name_of(keys: Keys) -> str:
    return "its output" + "".join(f"[{key!r}]" for key in keys)


def keys_of(node: Node) -> Sequence[Any]:
    return node.keys or range(len(node.children))


class Joins:
    def __init__(
        self,
        follower: Follower,
        knowledge: Knowledge,
        answer: PieceResult,
        tensors: list[Tensor],
        buffers: Mapping[str, Tensor],
        replaced: Mapping[str, Tensor],
        stored: Mapping[str, Sequence[Tensor]],
    ) -> None:
        """Completes the answer, and appends its summaries to `tensors`."""
        self.outputs: dict[Keys, Join] = {}
        self.buffers: dict[str, int] = {}
        self.claims: list[tuple[int, int, bool]] = []
        self.alike: list[int] = []
        """The indices of the tensors that every share has alike, of which the first share's is used."""
        self.unforeseen: list[Keys] = []
        wanted: dict[Pending, int] = {}

        def place(pending: Pending) -> int:
            return wanted.setdefault(pending, len(wanted))

        def tag_of(node: Node, grows: int | None) -> Any:
            assert isinstance(node.value, int)
            return follower.tag_of_output(tensors[node.value], grows)

        def visit(node: Node, keys: Keys) -> None:
            grows = knowledge.outputs.get(keys)
            if node.kind in ("list", "tuple", "array") and keys not in knowledge.outputs:
                self.unforeseen.append(keys)
            if node.kind == "tensor":
                assert isinstance(node.value, int)
                if type(tag := tag_of(node, grows)) is Pending:
                    self.outputs[keys] = place(tag)
                    tensors[node.value], node.differentiable = tensors[node.value].detach(), False
                elif type(tag) is Own or (tag and (tag.positions or tag.rows is Rows.SHUFFLED)):
                    raise Doubt(f"{name_of(keys)} depends on where in the batch its samples are", MIXES, keys)
                elif tag:
                    self.outputs[keys] = tag
                else:
                    self.alike.append(node.value)
            elif grows is None:
                for key, child in zip(keys_of(node), node.children, strict=True):
                    visit(child, (*keys, key))
            elif node.kind in ("list", "tuple"):
                self.outputs[keys] = "items"
                for item in _tensor_nodes(node):
                    if type(tag := tag_of(item, None)) in (Layout, Pending):
                        raise Doubt(f"an item of {name_of(keys)} depends on the other samples", MIXES, keys)
            else:
                self.outputs[keys] = "sum" if grows == SUM else Layout(grows)

        visit(answer.output, ())
        for name, held in stored.items():
            if any(follower.tag_of_output(each, None) for each in held):
                raise side_effect(name)
        part = follower.share.size / follower.share.total
        for name, buffer in (dict(buffers) | dict(replaced)).items() if replaced or follower.averaged else ():
            if id(buffer) in follower.averaged:
                self.buffers[name] = place(follower.pending(reductions.summed(buffer.detach() * part)))
            elif name in replaced and type(tag := follower.tag_of_output(buffer, None)) is Pending:
                self.buffers[name] = place(tag)
            elif name in replaced and tag:
                raise Doubt(f"it keeps samples in the buffer {name}", "Return them, and store them outside the target.")
        self.claims = [(site, place(pending), taken) for site, pending, taken in follower.claims]
        summaries: list[Tensor] = []
        constants: list[Tensor] = []
        self.formula, self._count = Formula(list(wanted), summaries, constants), len(summaries)
        self.alike += range(len(tensors) + len(summaries), len(tensors) + len(summaries) + len(constants))
        answer.summaries = [answers.describe(each, tensors) for each in (*summaries, *constants)]
        answer.path = {site: (each[0], each[1], each[2]) for site, each in follower.path.items()}
        forms = [tuple(each[:4]) if isinstance(each, Layout) else () for each in self.outputs.values()]
        answer.path[OUTPUTS] = hash((*forms, len(summaries), len(constants))), 0.0, False

    def values(self, answers: Sequence[PieceResult], tensors: Sequence[Sequence[Tensor]]) -> list[Tensor]:
        """Of the formula. The first share is the one whose joins these are."""
        # The summaries are an answer's last tensors.
        shares = [own[len(own) - len(each.summaries) :] for each, own in zip(answers, tensors, strict=True)]
        if len({tuple(each.dtype for each in share) for share in shares}) > 1:
            shares = [[a.to(b.dtype) for a, b in zip(share, shares[0], strict=False)] for share in shares]
        if any([each.shape for each in share] != [each.shape for each in shares[0]] for share in shares):
            raise Doubt("a reduction over the batch has another shape in each share", MIXES)
        with torch.enable_grad():
            return self.formula.evaluate(shares, shares[0][self._count :])


def _tensor_nodes(node: Node) -> list[Node]:
    return [node] if node.kind == "tensor" else [each for child in node.children for each in _tensor_nodes(child)]

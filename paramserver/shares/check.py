"""Compares a few samples computed whole with uneven shares of them, and learns from that how to join shares."""

import contextlib
import functools
import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from paramserver.protocol.tensors import numerics
from paramserver.shares import answers, compute, counting, graphs, intermediates, joined_outputs, merging, randomness
from paramserver.shares.batch import Batch
from paramserver.shares.compute import Computed, Conditions, Piece
from paramserver.shares.doubt import Doubt, side_effect
from paramserver.shares.held import Held
from paramserver.shares.joined_outputs import MIXES, Mismatch
from paramserver.shares.options import Options
from paramserver.shares.reachable import State
from paramserver.shares.tolerance import Tolerance, close, folded, norm

FEW = 5


@dataclass
class Verdict:
    """What the checks of one kind of call have learned."""

    outputs: joined_outputs.Rules = field(default_factory=dict)
    buffers: merging.Rules = field(default_factory=dict)
    harmless: set[str] = field(default_factory=set)
    dtypes: set[torch.dtype] = field(default_factory=set)
    reentrant: bool = False
    made_differentiable: list[int] = field(default_factory=list)
    drawn: set[int] = field(default_factory=set)
    sources: intermediates.Sources = field(default_factory=dict)

    @functools.cached_property
    def scalars(self) -> bool:
        return any(rule.name not in ("along", "items") for rules in self.outputs.values() for rule in rules)

    def narrowed(self, new: "Verdict") -> "Verdict":
        """Only the rules that fitted every check."""
        return replace(
            new,
            outputs=_common(self.outputs, new.outputs, joined_outputs.name_of),
            buffers=_common(self.buffers, new.buffers, "the buffer {}".format),
            harmless=self.harmless | new.harmless,
            drawn=self.drawn | new.drawn,
        )


def _common(old: dict[Any, list[Any]], new: dict[Any, list[Any]], name_of: Any) -> dict[Any, list[Any]]:
    def plain(rule: Any) -> Any:
        return rule._replace(constants=None) if isinstance(rule, joined_outputs.Rule) else rule

    common = {key: [r for r in rules if plain(r) in map(plain, old.get(key, rules))] for key, rules in new.items()}
    for key in (key for key, rules in common.items() if not rules):
        raise Mismatch(f"no one way of joining {name_of(key)} fits every batch", MIXES)
    return old | common


def few_samples(size: int, most: int | None, chance: random.Random) -> list[list[int]]:
    """Two shares, uneven if they can be. None of one sample where possible, since `squeeze` drops its dimension."""
    limit = min(size, max(most or size, 2))
    sizes = (min(limit, FEW) // 2, (min(limit, FEW) + 1) // 2)
    chosen = sorted(chance.sample(range(size), sum(sizes)))
    return [chosen[: sizes[0]], chosen[sizes[0] :]]


def check(held: Held, batch: Batch, groups: Sequence[list[int]], conditions: Conditions, options: Options) -> Verdict:
    """Raises a Doubt if the shares of these samples do not give what they give together. It leaves no trace."""
    conditions = conditions._replace(constant=True, scalars=True, seeds=randomness.seeds(held.machine.generators))
    arguments = State(batch.roots, held.state.names)
    inputs = [tensor for tensor in arguments.tensors if tensor.requires_grad]
    names = [held.state.names[id(each)] for each in held.tensors] + ["an argument"] * len(inputs)
    with held.isolated(arguments, inputs) as leaves, held.machine.fixed(conditions):
        comparison = _Comparison(held, batch, conditions, options, leaves, names)
        try:
            return comparison.run(groups)
        finally:
            comparison.put_back()


class _Comparison:
    def __init__(
        self, held: Held, batch: Batch, conditions: Conditions, options: Options, leaves: list[Tensor], names: list[str]
    ) -> None:
        self._held, self._machine, self._batch = held, held.machine, batch
        self._conditions, self._options, self._leaves, self._names = conditions, options, leaves, names
        self._others: list[tuple[Tensor, Tensor | None]] = []
        self._folds: dict[int, bool] = {}

    def _forward(self, samples: list[int]) -> tuple[Piece, Computed]:
        piece = self._batch.piece(samples, self._held.state.names)
        computed = self._machine.forward(piece, self._conditions)
        computed.size, computed.counts = len(samples), counting.counts(self._options.count, piece, computed.output)
        return piece, computed

    def run(self, groups: Sequence[list[int]]) -> Verdict:
        machine = self._machine
        _, whole = self._forward(list(itertools.chain(*groups)))
        reach = graphs.reach(whole.tensors, self._leaves)
        sources = intermediates.sources(whole.output)
        self._others = [(leaf, leaf.grad) for leaf in reach.others]
        for leaf in reach.others:
            leaf.grad = None
        outputs: list[Tensor] = []
        answers.describe(whole.output, outputs)
        probes = compute.probes(outputs) if self._conditions.modes.gradients else {}
        with self._gradients() as expected:
            self._backward(whole, probes, with_stored=True)

        pieces, shares = zip(*map(self._forward, groups), strict=True)
        if set(map(id, reach.others)) & set(map(id, graphs.reach(shares[0].tensors, self._leaves).others)):
            cause = "it uses a tensor that needs a gradient and that would not travel with it"
            raise Mismatch(cause, "Make that tensor an attribute or an argument of the target.")
        dtypes = whole.dtypes | {each.dtype for each in whole.tensors}
        tolerance = Tolerance.of(dtypes, [machine.device.type])
        merging.refuse_unequal_changes([whole, *shares], None, min(tolerance.values, 1e-6))
        self._refuse_counters(pieces[0], shares[0])
        rules = joined_outputs.learn(whole, shares, tolerance)
        buffers = merging.learn(machine.buffers(), whole, shares, tolerance)

        apart = [replace(s, tensors=[t.detach().requires_grad_(t.requires_grad) for t in s.tensors]) for s in shares]
        with self._conditions.modes.applied(machine.device):
            try:
                output = joined_outputs.join(apart, rules, tolerance, finite=False)
            except joined_outputs.Undecided as doubt:
                raise Doubt(*doubt.args) from None
        joined: list[Tensor] = []
        node = answers.describe(output, joined)
        if not agree(node, joined, whole.answer.output, outputs, tolerance.values):
            raise Mismatch("its output for a sample depends on the other samples", MIXES)
        if seeded := [index for index in probes if joined[index].requires_grad]:
            torch.autograd.backward([joined[index] for index in seeded], [probes[index] for index in seeded])
        with self._gradients() as found:
            for each, share in zip(shares, apart, strict=True):
                seeds = {index: tensor.grad for index, tensor in enumerate(share.tensors) if tensor.grad is not None}
                self._backward(each, seeds, with_stored=each is shares[0])
        for name in self._unequal(found, expected, tolerance):
            raise Mismatch(f"the gradient of {name} from shares is not the whole batch's", MIXES)
        harmless, differentiated = set(whole.answer.changes), whole.answer.made_differentiable
        drawn = {index for each in (whole, *shares) for index in each.answer.drawn}
        return Verdict(rules, buffers, harmless, dtypes, reach.reentrant, differentiated, drawn, sources)

    def _backward(self, computed: Computed, seeds: dict[int, Tensor], *, with_stored: bool) -> None:
        """The script may go on to differentiate what forward stored, and would then use the server's share's."""
        if with_stored and self._conditions.modes.gradients:
            seeds = seeds | {
                len(computed.tensors) + index: seed for index, seed in compute.probes(computed.stored).items()
            }
            computed = replace(computed, tensors=[*computed.tensors, *computed.stored])
        if seeds:
            self._machine.backward(computed, seeds, self._conditions)

    @contextlib.contextmanager
    def _gradients(self) -> Iterator[dict[int, Tensor]]:
        """By the leaf's index. A large one is folded, unless an element that is not finite would hide the others."""
        found: dict[int, Tensor] = {}

        def add(index: int, gradient: Tensor) -> None:
            if index not in self._folds:
                self._folds[index] = gradient.numel() > graphs.LARGE and numerics.finite(gradient)
            gradient = folded(gradient) if self._folds[index] else gradient
            found[index] = found[index].to_dense() + gradient if index in found else gradient

        with graphs.gradients_to(add, self._leaves, rare=True):
            yield found

    def _unequal(self, found: dict[int, Tensor], expected: dict[int, Tensor], tolerance: Tolerance) -> Iterator[str]:
        norms = {index: norm(gradient) for index, gradient in expected.items()}
        noise = tolerance.noise * max(norms.values(), default=0.0)
        for index in sorted(found.keys() | expected.keys()):
            if index in found and index in expected:
                same = close(found[index], expected[index], 0.0, noise + tolerance.gradients * norms[index])
            else:
                same = norm(found[index] if index in found else expected[index]) <= noise
            if not same:
                yield self._names[index]

    def _refuse_counters(self, piece: Piece, first: Computed) -> None:
        """A counter changes alike in every share. It shows by changing again when the target runs again."""
        if plain := [name for name, digest in first.answer.changes.items() if not digest.sketches]:
            with first.after.revisited():
                again = self._machine.forward(piece, self._conditions).answer.changes
            for name in (
                name for name in plain if again.get(name, first.answer.changes[name]) != first.answer.changes[name]
            ):
                raise side_effect(name)

    def put_back(self) -> None:
        for leaf, gradient in self._others:
            leaf.grad = gradient


def agree(
    found: answers.Node, tensors: Sequence[Tensor], expected: answers.Node, wanted: Sequence[Tensor], tolerance: float
) -> bool:
    """Whether two outputs are the same. Scalars are allowed the rounding errors of numbers near 1."""
    if (found.kind, found.keys, len(found.children)) != (expected.kind, expected.keys, len(expected.children)):
        return False
    if found.kind in ("tensor", "array"):
        assert isinstance(found.value, int) and isinstance(expected.value, int)
        other = wanted[expected.value]
        return close(tensors[found.value], other, tolerance, tolerance if other.numel() == 1 else 0.0)
    if isinstance(found.value, float) and isinstance(expected.value, float):
        return abs(found.value - expected.value) <= tolerance * (1 + abs(expected.value))
    pairs = zip(found.children, expected.children, strict=True)
    return found.value == expected.value and all(agree(a, tensors, b, wanted, tolerance) for a, b in pairs)

"""Learns what following a target needs to know, and then compares three samples computed whole and in two shares.

Following is the first line. The comparison is the second, for what operations do not show. Neither leaves a trace: they
draw what the call itself will draw, use the real tensors, and put everything back.
"""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from paramserver.protocol.tensors import numerics
from paramserver.shares import answers, compute, graphs, intermediates, joined_outputs, merging, randomness
from paramserver.shares.batch import Batch
from paramserver.shares.compute import Computed, Conditions, raised_by_the_target
from paramserver.shares.doubt import Doubt, Mismatch, NotFinite, Unready
from paramserver.shares.early import Seeds
from paramserver.shares.following import sites, survey
from paramserver.shares.following.computing import MIXES
from paramserver.shares.following.exchange import Exchange, Live, Logged, Wanted
from paramserver.shares.following.sites import Keys, Site
from paramserver.shares.following.survey import Survey, ValuesRead
from paramserver.shares.held import Held
from paramserver.shares.joins import keys_of
from paramserver.shares.tolerance import Tolerance, close, folded, norm
from paramserver.shares.verdict import Verdict

_FEW = 3
_DEPENDS = "its output for a sample depends on the other samples"


def check(
    held: Held, batch: Batch, groups: Sequence[range], conditions: Conditions, verdict: Verdict, chance: random.Random
) -> None:
    """Adds to the verdict, or raises a Doubt. `groups` is the whole batch, or pieces of one that is too large."""
    conditions = conditions._replace(generators=randomness.states(held.machine.generators), variables={})
    for group in groups:
        reads = _survey(held, batch, list(group), conditions, verdict)
    verdict.sizes.add(batch.size)
    verdict.just_checked = True
    conditions = conditions._replace(
        generators={at: conditions.generators[at] for at in verdict.drawn},
        knowledge=verdict.knowledge._replace(guesses={}),
        purpose="check",
        reads=reads,
    )
    verdict.by_python |= batch.has_python_samples
    if verdict.least == 1:
        try:
            _compare(held, batch, (1, 2), conditions, verdict, chance)
            return
        except (Unready, NotFinite):
            raise
        except Exception as error:
            # One sample is special to much code, such as `squeeze`.
            if not (isinstance(error, Doubt) or raised_by_the_target(error)):
                raise
    # Python may do something for every second sample, which fits one way of cutting.
    for sizes in ((2, 3), (3, 2))[: 1 + verdict.by_python]:
        _compare(held, batch, sizes, conditions, verdict, chance)
    verdict.least = 2


def _survey(held: Held, batch: Batch, samples: list[int], conditions: Conditions, verdict: Verdict) -> ValuesRead:
    def run(chosen: list[int], reads: ValuesRead) -> Survey:
        with held.isolated(batch.piece(chosen, held.state.names)) as (piece, leaves):
            computed = held.machine.survey(piece, conditions, reads)
            found: Survey = computed.tracer
            found.returned(computed.output)
            found.runs_in_backward |= bool(graphs.python_nodes(computed.tensors))
            if found.runs_in_backward:
                backward_aside(held, computed, compute.probes(computed.tensors), leaves, conditions)
        verdict.drawn |= randomness.for_shares(computed.answer.drawn)
        verdict.variables |= computed.variables
        verdict.made_differentiable = computed.answer.made_differentiable
        verdict.dtypes |= found.dtypes | {each.dtype for each in computed.tensors}
        return found

    whole, size = run(samples, {}), 2 if len(samples) == _FEW else _FEW
    found: dict[int, Site] = {}
    outputs: dict[Keys, int | None] = {}
    # Past the first few, to reach what only a rare sample does.
    for start in range(0, len(samples), size):
        few = run([samples[at % len(samples)] for at in range(start, start + size)], whole.reads)
        found = survey.compare(whole, few) | found
        outputs = survey.outputs(whole, few) | outputs
        if not (missing := whole.occurrences.keys() - found.keys() - whole.made_elsewhere):
            break
    # A cache of some package may have spared the later runs a part of the first.
    if missing and (missing := missing & run(samples, {}).occurrences.keys()):
        raise Doubt(
            f"the whole batch takes a path that no few samples do, at {sites.line_of(min(missing))}",
            "Do not branch on the size of the batch.",
        )
    verdict.learn(found, whole.reads, outputs)
    verdict.seen |= whole.occurrences.keys() | few.made_elsewhere
    return whole.reads


def _compare(
    held: Held, batch: Batch, sizes: Sequence[int], conditions: Conditions, verdict: Verdict, chance: random.Random
) -> None:
    total = sum(sizes)
    for attempts_left in reversed(range(4)):
        chosen = sorted(chance.sample(range(batch.size), min(batch.size, total)))
        try:
            samples = [chosen[at % len(chosen)] for at in range(total)]
            _Comparison(held, batch, conditions._replace(total=total), verdict).run(samples, sizes)
            return
        except NotFinite:
            # These few may have had every label ignored.
            if not attempts_left:
                raise
        except Wanted:
            raise Mismatch("a share reduces over the batch where the whole batch does not", MIXES) from None


class _Comparison:
    def __init__(self, held: Held, batch: Batch, conditions: Conditions, verdict: Verdict) -> None:
        self._held, self._batch, self._conditions, self._verdict = held, batch, conditions, verdict
        self._tolerance = Tolerance.of(verdict.dtypes, [held.device.type])
        self._folds: dict[int, bool] = {}
        self._tags: dict[int, Sequence[object]] = {}
        self._leaves: dict[int, Sequence[Tensor]] = {}

    def _forward(self, samples: list[int], place: int, exchange: Exchange, sizes: Sequence[int] = ()) -> Computed:
        held, conditions = self._held, self._conditions._replace(standing_for=sizes)
        with held.isolated(self._batch.piece(samples, held.state.names)._replace(place=place)) as (piece, leaves):
            computed = held.machine.forward(piece, conditions, exchange)
        self._leaves[id(computed)], self._tags[id(computed)] = leaves, piece.tags
        return computed

    def run(self, samples: list[int], sizes: Sequence[int]) -> None:
        verdict, tolerance, live = self._verdict, self._tolerance, Live(detached=True)
        whole = self._forward(samples, 0, live, sizes)
        follower, exchanged = whole.tracer, len(live.log)
        reach = graphs.reach(whole.tensors, self._leaves[id(whole)])
        output, _ = self._joined([whole], finite=True)
        verdict.sources = intermediates.sources(whole.output)
        looped = any(each.looped for each in verdict.knowledge.sites.values())
        verdict.by_python |= bool(follower.left_torch) or follower.rows_from_python or looped
        opaque = verdict.by_python or follower.met_a_graph or follower.runs_in_backward or follower.exchanges_gradients
        backward = self._conditions.modes.gradients and (opaque or verdict.thorough)
        verdict.owes_gradients = self._conditions.modes.gradients and not backward
        expected = self._gradients([whole]) if backward else {}

        logs = [Logged(live.log) for _ in sizes]
        starts = [sum(sizes[:at]) for at in range(len(sizes))]
        shares = [self._forward(samples[at : at + n], at, log) for at, n, log in zip(starts, sizes, logs, strict=True)]
        others = graphs.reach(shares[0].tensors, self._leaves[id(shares[0])]).others
        if set(map(id, reach.others)) & set(map(id, others)):
            cause = "it uses a tensor that needs a gradient and that would not travel with it"
            raise Mismatch(cause, "Make it a plain Parameter or Tensor, and an attribute or an argument of the target.")
        merging.refuse_unequal_changes([whole, *shares], min(tolerance.values, 1e-6))
        merging.refuse_disagreement(shares, (), tolerance.values)
        self._refuse_unfollowed_draws(whole, shares)
        if follower.as_plain:
            self._compare_with_plain(samples, output)
        if all(each.tracer.comparable for each in (whole, *shares)):
            self._compare_exchanges(live.log[:exchanged], logs)
            self._compare_outputs(output, self._joined(shares, finite=False)[0])
            self._compare_buffers(whole, shares)
            for name in self._unequal(self._gradients(shares), expected) if backward else ():
                raise Mismatch(f"the gradient of {name} from shares is not the whole batch's", MIXES)
        if follower.exchanges_gradients and not all(each.tracer.repeatable for each in (whole, *shares)):
            raise Mismatch(
                "it draws for one sample or a selection at a time, and also has exchanges in backward, so that no "
                "machine could take over from a lost worker",
                'Draw for the whole tensor at once, or pass batch_norm="share".',
            )
        verdict.changes |= set(whole.answer.changes)
        verdict.seen |= {site for each in shares for site, (_, _, followed) in each.answer.path.items() if not followed}
        verdict.reentrant |= reach.reentrant
        verdict.exchanges_gradients |= follower.exchanges_gradients
        verdict.coupled |= follower.exchanges_gradients or follower.runs_in_backward
        verdict.normalization = verdict.normalization or follower.normalization

    def _joined(self, shares: Sequence[Computed], *, finite: bool) -> tuple[object, list[Computed]]:
        """From copies of their tensors, at which a backward ends."""
        apart = [replace(s, tensors=[t.detach().requires_grad_(t.requires_grad) for t in s.tensors]) for s in shares]
        with self._conditions.modes.applied(self._held.device):
            return joined_outputs.join(apart, joined_outputs.values(apart), self._tolerance, finite=finite), apart

    def _compare_exchanges(self, values: Sequence[Sequence[Tensor]], logs: Sequence[Logged]) -> None:
        slack = self._tolerance.values
        for expected, *requests in zip(values, *(log.requests for log in logs), strict=False):
            found = requests[0].formula.evaluate([each.summaries for each in requests], requests[0].constants)
            if not all(close(a, b, slack, slack) for a, b in zip(found, expected, strict=True)):
                raise Mismatch("a reduction over the batch is not what its shares add up to", MIXES)

    def _compare_outputs(self, expected: object, found: object) -> None:
        wanted: list[Tensor] = []
        tensors: list[Tensor] = []
        nodes = answers.describe(found, tensors), answers.describe(expected, wanted)
        if not agree(nodes[0], tensors, nodes[1], wanted, self._tolerance.values):
            pairs = zip(keys_of(nodes[1]), nodes[0].children, nodes[1].children, strict=False)
            unlike = [key for key, a, b in pairs if not agree(a, tensors, b, wanted, self._tolerance.values)]
            raise Mismatch(_DEPENDS, MIXES, tuple(unlike[:1]) * (len(unlike) < len(nodes[1].children)))

    def _compare_with_plain(self, samples: list[int], found: object) -> None:
        """Following rewrites reductions, and a fault in that would be the same in the whole and in its shares."""
        held, conditions = self._held, self._conditions
        with held.isolated(self._batch.piece(samples, held.state.names)) as (piece, _):
            plain = held.machine.survey(piece, conditions, conditions.reads or {})
        self._compare_outputs(plain.output, found)

    def _compare_buffers(self, whole: Computed, shares: Sequence[Computed]) -> None:
        own = {id(each.tensor): each.values for each in shares[0].after.saved}
        for each in (each for each in whole.after.saved if id(each.tensor) not in whole.tracer.averaged):
            if not close(own.get(id(each.tensor), each.tensor), each.values, self._tolerance.values):
                name = self._held.state.names[id(each.tensor)]
                raise Mismatch(f"it changes the buffer {name} in a way that needs the whole batch", MIXES)

    def _gradients(self, shares: Sequence[Computed]) -> dict[int, Tensor]:
        """By the leaf's index. A large one is folded, unless an element that is not finite would hide the others."""
        found: dict[int, Tensor] = {}
        inputs: list[float] = []
        output, apart = self._joined(shares, finite=False)
        outputs = intermediates.differentiable(output)
        torch.autograd.backward(outputs, list(compute.probes(outputs).values())) if outputs else None
        held = len(self._held.tensors)

        def add(index: int, gradient: Tensor) -> None:
            if index >= held:
                inputs.append(norm(gradient) if tags[index - held] else 0.0)
                return
            if index not in self._folds:
                self._folds[index] = gradient.numel() > graphs.LARGE and numerics.finite(gradient)
            gradient = folded(gradient) if self._folds[index] else gradient
            found[index] = found[index].to_dense() + gradient if index in found else gradient

        assert shares[0].joins
        for share, copies in zip(shares, apart, strict=True):
            seeds = {index: each.grad for index, each in enumerate(copies.tensors) if each.grad is not None}
            if share is not shares[0]:
                seeds |= _zeros_for_what_is_alike(shares[0], apart[0].tensors, share)
            tags = self._tags[id(share)]
            backward_aside(self._held, share, seeds, self._leaves[id(share)], self._conditions, add)
        if inputs:
            found[held] = torch.tensor([math.hypot(*inputs)], dtype=torch.float64, device="cpu")
        return found

    def _unequal(self, found: dict[int, Tensor], expected: dict[int, Tensor]) -> Iterator[str]:
        tolerance, held = self._tolerance, self._held
        norms = {index: norm(gradient) for index, gradient in expected.items()}
        noise = tolerance.noise * max(norms.values(), default=0.0)
        for index in sorted(found.keys() | expected.keys()):
            if index in found and index in expected:
                same = close(found[index], expected[index], 0.0, noise + tolerance.gradients * norms[index])
            else:
                same = norm(found[index] if index in found else expected[index]) <= noise
            if not same:
                yield held.state.names[id(held.tensors[index])] if index < len(held.tensors) else "an argument"

    def _refuse_unfollowed_draws(self, whole: Computed, shares: Sequence[Computed]) -> None:
        for at, state in whole.generators.items():
            is_pythons = isinstance(self._held.machine.generators[at], randomness.PYTHONS)
            if is_pythons and any(share.generators.get(at) != state for share in shares):
                raise Mismatch(
                    "a package draws for each sample, from NumPy or `random`, in a way that cannot be followed",
                    "Draw outside the target, and pass the result in.",
                )


def _zeros_for_what_is_alike(own: Computed, tensors: Sequence[Tensor], other: Computed) -> dict[int, Tensor]:
    """The first share gets the whole gradient of such a tensor. The others must join the exchanges behind it."""
    assert own.joins
    wanted = [at for at in own.joins.alike if tensors[at].grad is not None and len(other.tensors) == len(tensors)]
    return {at: torch.zeros_like(tensors[at]) for at in wanted}


def backward_aside(
    held: Held,
    computed: Computed,
    seeds: Seeds,
    leaves: Sequence[Tensor],
    conditions: Conditions,
    take: Callable[[int, Tensor], None] = lambda *_: None,
    *,
    retain: bool = True,
) -> None:
    """It leaves no trace. A part of the graph may be in some package's cache, and be needed again."""
    if seeds:
        with (
            graphs.unhooked(graphs.reach(computed.tensors, leaves).others),
            graphs.gradients_to(take, leaves, rare=True),
            held.machine.as_it_left(computed),
        ):
            held.machine.backward(computed, seeds, conditions, retain=retain)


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

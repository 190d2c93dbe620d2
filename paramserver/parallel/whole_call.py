"""One call that is not cut, on a worker or on the server. Either way its backward can wait."""

import math
import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from paramserver.core.cost import Timing
from paramserver.core.dealer import Dealer
from paramserver.core.planner import Plan
from paramserver.core.work import SERVER
from paramserver.parallel.backward import Backward, Workers
from paramserver.parallel.reads import Reads, Withheld
from paramserver.parallel.remote import RemoteCall, Unanswered
from paramserver.parallel.replay import AssignedPiece, Replay
from paramserver.parallel.report import Report
from paramserver.parallel.weight_copies import WeightCopies
from paramserver.protocol.errors import ProtocolError
from paramserver.protocol.tensors import devices, internals, numerics
from paramserver.shares import check, graphs, intermediates, pickling, randomness, replies, trees, withholding
from paramserver.shares.answers import Node, Opaque, PieceResult
from paramserver.shares.compute import Computed, Conditions, Moment, Piece
from paramserver.shares.doubt import Mismatch
from paramserver.shares.following.exchange import Live
from paramserver.shares.following.sites import Keys
from paramserver.shares.held import Held
from paramserver.shares.joins import keys_of
from paramserver.shares.tolerance import Tolerance
from paramserver.shares.verdict import Verdict
from paramserver.shares.watch import Saved

_DIFFERS = (
    "its outputs differ from the server's for the same call. The target may read a file or a setting that differs "
    "there, or use a change that the script made to an installed package"
)


@dataclass
class Example:
    """The latest call of a kind that the server computed. A worker's answer is used only if it is like that one."""

    output: Any = None
    """Its containers, which a worker cannot send."""
    answer: PieceResult | None = None
    strangers: list[weakref.ref[Tensor]] = field(default_factory=list)
    """The leaves of its graph that are neither the target's nor arguments."""
    is_known: bool = False
    varying: set[int] = field(default_factory=set)
    """The sites whose numbers change with the data."""

    def unlike(self, answer: PieceResult) -> set[int]:
        assert self.answer
        ours, theirs = self.answer.path, answer.path
        both = [site for site in ours.keys() & theirs.keys() if not math.isclose(ours[site][1], theirs[site][1])]
        return {*both, *ours.keys() ^ theirs.keys()} - self.varying


class WholeCall:
    def __init__(
        self,
        held: Held,
        piece: Piece,
        verdict: Verdict,
        example: Example,
        reads: Reads,
        copies: WeightCopies,
        report: Report,
    ) -> None:
        self._held, self._part, self._verdict, self._example = held, AssignedPiece(piece, None), verdict, example
        self._reads, self._copies, self._report = reads, copies, report
        self._tolerance = Tolerance.of(verdict.dtypes, [held.device.type])
        self._fault: str | None = None

    def in_the_scripts_graph(self, conditions: Conditions) -> Any:
        """As a plain call, but watched, so that it can be the example."""
        computed = self._here(conditions, self._part.piece, [*self._held.tensors, *self._part.piece.inputs])
        self._verdict.sources = intermediates.sources(computed.output)
        self._commit(computed)
        return trees.mapped(computed.output, lambda leaf: leaf.value if type(leaf) is Opaque else leaf)

    def forward(self, conditions: Conditions, workers: Workers, dealer: Dealer, plan: Plan) -> tuple[Any, int]:
        """With the number of samples that a worker computed."""
        held, part, workforce = self._held, self._part, workers.workforce
        size, order, remote = plan.demand.samples * plan.demand.size, internals.next_place_in_graph(), None

        def timed(phase: int, seconds: float) -> None:
            workforce.note(partial(dealer.timed, SERVER, phase, Timing(size, seconds, seconds)))

        self._reads.bound()
        try:
            for part.worker in plan.workers:
                request = pickling.request([part.piece], conditions, held.references, held.device)
                remote = workforce.start(workers.program, {part.worker: request}, workers.stopwatch, backward=True)
                workforce.note(partial(dealer.sent, workers.stopwatch.elapsed()))
            workforce.accumulation.catch_up()
            began, replay = time.perf_counter(), Replay(held, conditions, [], [], self._copies)
            theirs = self._arrived(remote, workers) if remote else None
            if theirs and not self._example.unlike(theirs.answer):
                computed = theirs
            else:
                computed = self._instead(theirs, remote, conditions, workers)
                remote, part.worker = None, None
        except BaseException:
            remote.free() if remote else None
            raise
        part.note(computed)
        replay.computed(computed, self._tolerance)
        backward = Backward(
            replay, self._verdict, [part], dict.fromkeys(plan.workers if remote else (), (part,)), self._report
        )
        if backward.connect([computed], (), lambda: part, order, in_graph=0):
            backward.use(workers, remote)
            backward.timed = partial(timed, 1)
        elif remote:
            remote.free()
        withheld = Withheld(self._reads, lambda: replay, [part])
        output = _Rebuilding(computed, withheld, {}).visit((), self._example.output, computed.answer.output)
        output = withheld.objects(intermediates.guarded(output, self._verdict.sources), lambda: part, followed=False)
        withheld.close(workforce.fingerprints(workers.program) if remote else dict)
        self._commit(computed)
        if not plan.workers:
            timed(0, devices.now(held.device) - began)
        return output, part.piece.size * bool(remote)

    def _commit(self, computed: Computed) -> None:
        randomness.set_states(self._held.machine.generators, computed.generators)
        if computed.after.saved:
            computed.after.restore()
            self._held.machine.wrote_buffers()

    def _here(self, conditions: Conditions, piece: Piece, leaves: Sequence[Tensor]) -> Computed:
        held, example, verdict = self._held, self._example, self._verdict
        computed = held.machine.forward(piece, conditions, Live(), held.snapshot if piece is self._part.piece else None)
        reach = graphs.reach(computed.tensors, leaves)
        if not {id(each()) for each in example.strangers}.isdisjoint(map(id, reach.others)):
            raise Mismatch("it uses a tensor that needs a gradient and that would not travel with it")
        # It takes a second call to tell such a leaf from one that each call makes.
        example.is_known = not computed.variables and (bool(example.answer) or not reach.others)
        example.strangers, example.answer = list(map(weakref.ref, reach.others)), computed.answer
        example.output, computed.answer.reached = _emptied(computed.output), reach.indices
        verdict.ran(computed.tracer)
        verdict.variables |= computed.variables
        verdict.dtypes |= {each.dtype for each in (*computed.tensors, *held.tensors)} | {
            conditions.modes.autocast or torch.float32
        }
        return computed

    def _instead(
        self, theirs: Computed | None, remote: RemoteCall | None, conditions: Conditions, workers: Workers
    ) -> Computed:
        """On the server. If a worker has answered in a new way, this shows whether that was right."""
        held, part, example = self._held, self._part, self._example
        unlike = example.unlike(theirs.answer) if theirs else set()
        if remote:
            remote.free()
        with held.isolated(part.piece) as (piece, part.leaves):
            part.computed = own = self._here(conditions, piece, part.leaves)
        if theirs and part.worker is not None:
            slack = 5 * self._tolerance.values
            found = [theirs.excerpts.get(index, each) for index, each in enumerate(theirs.tensors)]
            wanted = withholding.excerpted(own.tensors, theirs.excerpts)
            if not part.repeats or check.agree(theirs.answer.output, found, own.answer.output, wanted, slack):
                example.varying |= unlike
            else:
                self._fault = _DIFFERS
        if self._fault and part.worker is not None:
            workers.workforce.set_aside(part.worker, workers.program, self._fault)
        part.repeats = True
        return Computed(
            own.answer,
            [each.detach() for each in own.tensors],
            before=own.before,
            after=own.after,
            generators=own.generators,
        )

    def _arrived(self, remote: RemoteCall, workers: Workers) -> Computed | None:
        """None unless the answer can be used."""
        held, part = self._held, self._part
        [bundle] = remote.outputs().values()
        if isinstance(bundle, Unanswered):
            self._fault = bundle.error
            return None
        try:
            reply, tensors = replies.forward(bundle, [part.piece], held.machine)
            if reply.doubt:
                return None
            [answer] = reply.answers
            if answer.drawn and reply.draws_on_cpu:
                raise Mismatch("it draws random numbers, which another kind of device cannot repeat")
            assert self._example.answer
            if not (_has_the_form(answer.output, self._example.answer.output) and _are_finite(tensors[0])):
                return None
            computed = self._with_effects(Computed.arrived(answer, tensors[0]))
        except ProtocolError as error:
            self._fault = str(error)
            return None
        self._tolerance = max(
            self._tolerance, Tolerance.of(self._verdict.dtypes, [held.device.type, reply.device_type])
        )
        part.repeats = not workers.workforce.compresses
        return computed

    def _with_effects(self, computed: Computed) -> Computed:
        answer, machine = computed.answer, self._held.machine
        values = [computed.tensors[node.value] for node in answer.summaries if isinstance(node.value, int)]
        buffers = [machine.buffers().get(name) for name in answer.buffers]
        states = [machine.generators[at] for at in answer.drawn]
        likes = [*buffers, *(each.get_state() if isinstance(each, torch.Generator) else None for each in states)]
        if [each is not None and (each.shape, each.dtype) for each in likes] != [
            (each.shape, each.dtype) for each in values
        ]:
            raise ProtocolError("its answer is malformed: its buffers are not the target's")
        changed = [each for each in buffers if each is not None]
        computed.before = Moment(list(map(Saved.of, changed)), None)
        computed.after = Moment([Saved(each, each.data, new) for each, new in zip(changed, values, strict=False)], None)
        for at, generator, state in zip(answer.drawn, states, values[len(changed) :], strict=True):
            try:
                torch.Generator(generator.device).set_state(state)
            except RuntimeError:
                raise ProtocolError("its answer is malformed: a generator's state is none") from None
            computed.generators[at] = generator.device.type, state.numpy().tobytes()  # type: ignore[index]
        return computed


def _are_finite(tensors: Sequence[Tensor]) -> bool:
    """But for infinities among many entries, as in masked logits."""
    return all(numerics.finite(each) or not (each.numel() == 1 or each.isnan().any()) for each in tensors)


def _has_the_form(node: Node, like: Node) -> bool:
    same = (node.kind, node.keys, len(node.children)) == (like.kind, like.keys, len(like.children))
    return (
        same
        and (node.kind != "constant" or node.value == like.value)
        and all(map(_has_the_form, node.children, like.children))
    )


def _emptied(output: Any) -> Any:
    """It holds no memory and no graph. A tensor that is there twice stays one."""
    made: dict[int, Any] = {}

    def empty(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return made.setdefault(id(leaf), torch.empty(0, device=leaf.device))
        return Opaque(None, leaf.kind) if type(leaf) is Opaque else leaf

    return trees.mapped(output, empty)


@dataclass
class _Rebuilding:
    computed: Computed
    withheld: Withheld
    made: dict[int, Tensor]

    def visit(self, keys: Keys, like: Any, node: Node) -> Any:
        if node.kind == "value":
            return node.value
        if node.kind in ("tensor", "array") and isinstance(node.value, int):
            tensor = self.computed.tensors[node.value]
            if node.kind == "array":
                return tensor.cpu().numpy()[()]
            if id(like) not in self.made:
                behind = node.value in self.computed.excerpts
                self.made[id(like)] = (
                    self.withheld.tensor(keys, [node.value], None, [tensor]) if behind else tensor.to(like.device)
                )
            return self.made[id(like)]
        if not (parts := trees.children(like, fields=True)):
            return like if parts is None else trees.rebuilt(like, [])
        inner = zip(keys_of(node), parts.values(), node.children, strict=True)
        return trees.rebuilt(like, [self.visit((*keys, key), part, child) for key, part, child in inner])

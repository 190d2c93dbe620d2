"""One call, computed in shares: forward now, and backward when autograd asks for it.

The server's share is an ordinary part of the script's graph, unless its backward has to be followed or has exchanges.
The other shares enter that graph through the nodes of `graph_nodes.py`.
"""

import contextlib
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NoReturn

from torch import Tensor

from paramserver.core.spare import Spare
from paramserver.core.splitting import Shares
from paramserver.core.work import SERVER, WorkerId
from paramserver.parallel.backward import Backward, Workers
from paramserver.parallel.further_pieces import FurtherPieces
from paramserver.parallel.meeting import Interrupted
from paramserver.parallel.reads import Reads, Withheld
from paramserver.parallel.remote import RemoteCall, Unanswered
from paramserver.parallel.replay import AssignedPiece, Replay
from paramserver.parallel.report import Report
from paramserver.parallel.weight_copies import WeightCopies
from paramserver.protocol.errors import ProtocolError
from paramserver.protocol.tensors import internals, numerics
from paramserver.protocol.tensors.bundle import Bundle
from paramserver.shares import (
    graphs,
    intermediates,
    joined_outputs,
    merging,
    pickling,
    randomness,
    replies,
    trees,
    withholding,
)
from paramserver.shares.answers import Opaque
from paramserver.shares.batch import Batch
from paramserver.shares.compute import Computed, Conditions, Piece
from paramserver.shares.doubt import Doubt, New, NotFinite
from paramserver.shares.following.exchange import Exchange, Live, Logged, Wanted, alone, in_turn
from paramserver.shares.held import Held
from paramserver.shares.tolerance import Tolerance
from paramserver.shares.verdict import Verdict


def piece_sizes(total: int, most: int | None, least: int) -> list[int]:
    """One may be over `most`, where the target cannot work on fewer than `least`."""
    pieces = max(1, min(-(-total // most), total // least)) if most else 1
    return [total // pieces + (number < total % pieces) for number in range(pieces)]


class Call:
    def __init__(
        self,
        held: Held,
        batch: Batch,
        conditions: Conditions,
        verdict: Verdict,
        shares: Shares,
        most: Mapping[WorkerId, int | None],
        reads: Reads,
        copies: WeightCopies,
        report: Report,
    ) -> None:
        self._held, self._batch, self._conditions, self._verdict = held, batch, conditions, verdict
        self._tolerance, self._report = Tolerance.of(verdict.dtypes, [held.device.type]), report
        self._reads, self._copies = reads, copies
        self._parts: list[AssignedPiece] = []
        start, self._spare = 0, batch.size - sum(shares.values())
        for machine, total in shares.items():
            worker = None if machine == SERVER else machine
            for size in piece_sizes(total, most[machine], verdict.least):
                self._parts.append(AssignedPiece(self._cut(range(start, start + size)), worker))
                start += size
            start += self._spare * (machine == SERVER)
        self._sizes = [part.piece.size for part in self._parts]
        self._further: FurtherPieces | None = None
        self._shares = {worker: [part for part in self._parts if part.worker == worker] for worker in list(shares)[1:]}
        self._workers: Workers | None = None
        self._remote: RemoteCall | None = None
        self._live = Live()
        self._backward: Backward | None = None
        self.by_workers = 0
        """The samples whose outputs workers computed."""

    def forward(self, workers: Workers | None, *, finite: bool) -> Any:
        """If it raises a Doubt, nothing has changed."""
        generators = self._held.machine.generators
        found = randomness.states(generators)
        try:
            if self._shares:
                assert workers is not None
                self._start(workers)
            return self._finish(finite)
        except BaseException:
            randomness.set_states(generators, found)
            if self._remote:
                self._remote.free()
            raise

    def _start(self, workers: Workers) -> None:
        held, conditions = self._held, self._conditions
        request = partial(pickling.request, conditions=conditions, references=held.references, device=held.device)
        if self._spare:
            # A worker that ran backward early would not be free for more.
            request = partial(request, conditions=conditions._replace(guess=None))
            assert workers.stopwatch.planned
            plan = workers.stopwatch.planned[1]
            forward = {machine: phases[0] for machine, phases in plan.estimates.items()}
            spare = Spare(plan.shares, self._batch.size, self._verdict.least, forward)
            self._further = FurtherPieces(spare, self._cut, request)
        requests = {worker: request([part.piece for part in parts]) for worker, parts in self._shares.items()}
        self._workers, trains = workers, conditions.modes.gradients
        more = self._further.for_worker if self._further else None
        self._remote = workers.workforce.start(workers.program, requests, workers.stopwatch, more, backward=trains)
        self._live = Live(partial(_no_exchange, self._verdict) if self._further else self._remote.gather)

    @cached_property
    def _replay(self) -> Replay:
        return Replay(self._held, self._conditions, self._live.log, self._sizes, self._copies)

    def _cut(self, samples: range) -> Piece:
        return self._batch.piece(samples, self._held.state.names)

    def _whole(self) -> AssignedPiece:
        return AssignedPiece(self._cut(range(self._batch.size)), None)

    def _finish(self, finite: bool) -> Any:
        held, parts, verdict, trains = self._held, self._parts, self._verdict, self._conditions.modes.gradients
        backward = self._backward = (
            Backward(self._replay, verdict, parts, self._shares, self._report) if trains else None
        )
        order, own_parts = internals.next_place_in_graph(), [part for part in parts if part.worker is None]
        try:
            if single := len(own_parts) == 1:
                results = {parts[0]: self._own_share(parts[0])}
                while self._further and (part := self._further.for_server()):
                    results[part] = self._own_share(part)
            else:
                gather = self._remote.gather if self._remote else alone
                computed = in_turn([partial(self._on_the_server, part) for part in own_parts], gather, self._live.log)
                results = dict(zip(own_parts, computed, strict=True))
            answered = self._remote.outputs() if self._remote else {}
            if self._further and (part := self._further.rest()):
                results[part] = self._own_share(part)
            kept = len(results) if single else 0
            if self._remote:
                results |= self._collect(answered)
        except Interrupted:
            self._find_the_cause()
            raise
        parts[:] = sorted(results, key=lambda part: part.piece.place)
        self._sizes[:] = [part.piece.size for part in parts]
        verdict.exchanged |= bool(self._live.log)
        own, *_ = shares = [results[part] for part in parts]
        verdict.refuse_what_is_new(shares, trains=trains)
        merging.refuse_disagreement(shares, verdict.excused, self._tolerance.values)
        in_graph = 0 if verdict.coupled else kept
        for part, share in list(zip(parts, shares, strict=True))[in_graph:]:
            part.note(share)
        assert own.joins
        if trains:
            self._replay.computed(own, self._tolerance)
            verdict.ran(own.tracer)
        connected = backward and backward.connect(shares, own.joins.alike, self._whole, order, in_graph=in_graph)
        if connected:
            assert backward
            backward.use(self._workers, self._remote)
        elif self._remote:
            self._remote.free()
        reduced = joined_outputs.values(shares)
        merging.refuse_wrong_guesses(own, reduced)
        withheld = Withheld(self._reads, partial(self._replay_of, own), parts)
        output = joined_outputs.join(shares, reduced, self._tolerance, finite=finite, withhold=withheld.tensor)
        if finite and not self._buffers_are_finite(own, reduced):
            raise NotFinite("a buffer was not finite")
        if backward and connected and verdict.coupled:
            output = backward.watching(output)
        output = intermediates.guarded(output, verdict.sources)
        # Checkpointing would compute a followed graph again unfollowed.
        output = withheld.objects(output, self._whole, followed=not verdict.coupled)
        withheld.close(self._workers.workforce.fingerprints(self._workers.program) if self._workers else dict)
        merging.commit(held.machine, own, reduced, drew_for_good=single)
        if self._shares and self._live.log:
            self._report.exchanged(len(self._live.log), own.tracer.first_exchange, normalizes=verdict.normalization)
        return output

    def _replay_of(self, own: Computed) -> Replay:
        if "_replay" not in vars(self):
            self._replay.computed(own, self._tolerance)
        return self._replay

    def _buffers_are_finite(self, own: Computed, reduced: Sequence[Tensor]) -> bool:
        """Unless they were not before. After an exchange, a faulty worker could have spoiled them."""
        assert own.joins
        new = [reduced[place] for place in own.joins.buffers.values()]
        exchanged = [value for values in self._live.log for value in values] if own.after.saved else []
        if all(map(numerics.finite, [*new, *exchanged])):
            return True
        return not all(map(numerics.finite, self._held.machine.buffers().values()))

    def _own_share(self, part: AssignedPiece) -> Computed:
        held, piece = self._held, part.piece
        with contextlib.ExitStack() as stack:
            if apart := self._verdict.coupled and self._conditions.modes.gradients:
                piece, part.leaves = stack.enter_context(held.isolated(piece))
            snapshot = None if apart and any(map(operator.is_not, part.leaves, held.tensors)) else held.snapshot
            first = part is self._parts[0]
            computed = held.machine.forward(piece, self._conditions, self._live, snapshot, draws_for_good=first)
        if not apart:
            return computed
        computed.answer.reached = graphs.reach(computed.tensors, part.leaves).indices
        part.computed = computed
        return _detached(computed)

    def _on_the_server(self, part: AssignedPiece, exchange: Exchange) -> Computed:
        """Without keeping its activations."""
        held, part.worker, part.repeats = self._held, None, True
        with held.isolated(part.piece) as (piece, leaves):
            snapshot = None if any(map(operator.is_not, leaves, held.tensors)) else held.snapshot
            computed = held.machine.forward(piece, self._conditions, exchange, snapshot)
            if self._backward:
                computed.answer.reached = graphs.reach(computed.tensors, leaves).indices
                self._backward.run_early(part, computed, leaves)
        computed, withheld = _detached(computed), computed.answer.withheld
        left = Computed.arrived(computed.answer, withholding.excerpted(computed.tensors, withheld))
        dropped = {id(computed.tensors[index]): left.tensors[index] for index in withheld}
        output = trees.mapped(computed.output, lambda leaf: dropped.get(id(leaf), leaf))
        return replace(computed, tensors=left.tensors, excerpts=left.excerpts, output=output)

    def _collect(self, answered: Mapping[WorkerId, Bundle | Unanswered]) -> dict[AssignedPiece, Computed]:
        assert self._remote
        leases = {worker: [(answered.get(worker, Unanswered()), list(parts))] for worker, parts in self._shares.items()}
        further = zip(self._further.of_workers, self._remote.further_outputs(), strict=True) if self._further else ()
        for part, bundle in further:
            assert part.worker is not None
            leases[part.worker].append((bundle, [part]))
            self._shares[part.worker].append(part)
        return {part: each for worker in leases for part, each in self._of_worker(worker, leases[worker]).items()}

    def _of_worker(
        self, worker: WorkerId, leases: Sequence[tuple[Bundle | Unanswered, Sequence[AssignedPiece]]]
    ) -> dict[AssignedPiece, Computed]:
        """If any of its answers is missing, the server computes its whole share."""
        results: dict[AssignedPiece, Computed] = {}
        for bundle, parts in leases:
            if isinstance(bundle, Bundle):
                try:
                    reply, tensors = replies.forward(bundle, [part.piece for part in parts], self._held.machine)
                except ProtocolError as error:
                    bundle = Unanswered(str(error))
            if isinstance(bundle, Unanswered):
                try:
                    results = {part: self._on_the_server(part, Logged(self._live.log)) for part in self._shares[worker]}
                except Wanted:
                    raise Doubt("its shares took different paths") from None
                self._set_aside(worker, bundle.error)
                return results
            if reply.doubt:
                raise Doubt(*reply.doubt)
            devices = [self._held.device.type, reply.device_type]
            self._tolerance = max(self._tolerance, Tolerance.of(self._verdict.dtypes, devices))
            for part, answer, of_part in zip(parts, reply.answers, tensors, strict=True):
                results[part] = Computed.arrived(answer, of_part)
                exact = not (self._conditions.modes.gradients and self._workers and self._workers.workforce.compresses)
                part.repeats = exact
            if reply.draws_on_cpu:
                places = self._conditions.drawn_on_cpu | {part.piece.place for part in parts}
                self._conditions = self._conditions._replace(drawn_on_cpu=places)
                if "_replay" in vars(self):
                    self._replay.conditions = self._conditions
        self.by_workers += sum(part.piece.size for part in results)
        return results

    def _find_the_cause(self) -> None:
        """Of an exchange that broke off. A worker may have had a doubt, or an error that is its own or the script's."""
        assert self._remote
        failures, whole = self._remote.failures()
        for worker, reply in failures.items():
            if isinstance(reply, Bundle):
                with contextlib.suppress(ProtocolError):
                    if doubt := replies.doubt(reply):
                        raise Doubt(*doubt)
            elif reply.error:
                with contextlib.suppress(Wanted):
                    for part in self._shares[worker]:
                        self._on_the_server(part, Logged(self._live.log))
                self._set_aside(worker, reply.error)
        if whole:
            raise Doubt("its shares need different exchanges", merging.SAME_PATH)

    def _set_aside(self, worker: WorkerId, reason: str | None) -> None:
        """Only after the server has computed the same share, since otherwise the fault is the script's."""
        if reason and self._workers:
            self._workers.workforce.set_aside(worker, self._workers.program, reason)


def _no_exchange(verdict: Verdict, *_: Any) -> NoReturn:
    verdict.exchanged = True
    raise New("its shares began to wait for each other")


def _without_value(leaf: Any) -> Any:
    return Opaque(None, leaf.kind) if type(leaf) is Opaque else leaf


def _detached(computed: Computed) -> Computed:
    """One tensor that is returned twice stays one."""
    copies: dict[int, Tensor] = {}

    def detach(leaf: Any) -> Any:
        return copies.setdefault(id(leaf), leaf.detach()) if isinstance(leaf, Tensor) else _without_value(leaf)

    return replace(computed, tensors=list(map(detach, computed.tensors)), output=trees.mapped(computed.output, detach))

"""The backward of one call: the workers', the server's own if it is apart from the script's graph, and replays."""

import contextlib
import operator
import weakref
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import torch
from torch import Tensor

from paramserver.core.work import WorkerId
from paramserver.parallel import graph_nodes
from paramserver.parallel.remote import RemoteCall, Unanswered
from paramserver.parallel.report import Report
from paramserver.parallel.stopwatch import Stopwatch
from paramserver.parallel.workforce import Workforce
from paramserver.protocol.errors import Error, ProtocolError
from paramserver.protocol.tensors import internals, numerics
from paramserver.protocol.tensors.bundle import Bundle
from paramserver.shares import graphs, intermediates, joined_outputs, replies, trees
from paramserver.shares.answers import Places
from paramserver.shares.batch import Batch
from paramserver.shares.compute import Computed, Conditions, Moment, Piece, raised_by_the_target
from paramserver.shares.doubt import Doubt
from paramserver.shares.following.exchange import Live, Logged
from paramserver.shares.held import Gate, Held
from paramserver.shares.program import Program
from paramserver.shares.tolerance import Tolerance, close
from paramserver.shares.verdict import Verdict

_EXCERPT = 64
"""Elements of a large output that a replay is compared with."""
_SMALL = 4096
_LOST = "a worker was lost or late, or its gradient was not finite"
_needs_gradient = operator.attrgetter("requires_grad")


class Workers(NamedTuple):
    workforce: Workforce
    program: Program
    stopwatch: Stopwatch


@dataclass(eq=False)
class Part:
    piece: Piece
    worker: WorkerId | None
    """Who holds its activations. With None and nothing `computed`, backward replays it on the server."""
    computed: Computed | None = None
    leaves: Sequence[Tensor] = ()
    """Where the graph of `computed` ends."""
    excerpts: dict[int, Tensor] = field(default_factory=dict)
    """By the index of each output that needs a gradient."""
    repeats: bool = True
    """A replay must give the same outputs. Another kind of device draws other random numbers."""


def excerpt(tensor: Tensor) -> Tensor:
    small = tensor.numel() <= _SMALL
    return (tensor if small else tensor.flatten()[:: tensor.numel() // _EXCERPT]).detach().clone()


class Backward:
    def __init__(
        self,
        held: Held,
        batch: Batch,
        conditions: Conditions,
        verdict: Verdict,
        parts: Sequence[Part],
        live: Live,
        report: Report,
    ) -> None:
        """Before forward, since a replay has to find the target as forward did."""
        self._held, self._batch, self._conditions, self._verdict = held, batch, conditions, verdict
        self._parts, self._live, self._report = parts, live, report
        self._moment, self._versions, self._excerpts = (
            held.machine.moment(held.snapshot),
            held.versions(),
            held.excerpts(),
        )
        self._addresses = held.addresses
        self._shares = {
            worker: [part for part in parts if part.worker == worker]
            for worker in dict.fromkeys(part.worker for part in parts)
            if worker is not None
        }
        self._workers: Workers | None = None
        self._remote: RemoteCall | None = None
        self._whole: Part | None = None
        """The batch as one part, for when no share can be replayed without the others."""
        self._noted: dict[int, Tensor] = {}
        self._seeds: dict[Part, dict[int, Tensor]] = {}
        self._asked: list[WorkerId] = []
        self._total, self._why_replayed = _Sum(), _LOST
        self._undo: Moment | None = None
        self._together = self._changed = False

    def connect(self, shares: Sequence[Computed], in_graph: bool, order: int, tolerance: Tolerance) -> bool:
        """Put these shares' tensors into the graph. False if none of them needs a gradient."""
        held, own, self._tolerance = self._held, shares[0], tolerance
        assert own.joins
        self._alike, self._written = own.joins.alike, [each.tensor for each in own.after.saved]
        if self._moment.uncopied:
            self._moment = self._moment._replace(saved=[*self._moment.saved, *own.before.saved])
        self._outputs: list[tuple[Part, int]] = []
        reached: dict[int, Tensor] = {}
        tensors = dict(zip(self._parts, (share.tensors for share in shares), strict=True))
        for part, share in list(zip(self._parts, shares, strict=True))[in_graph:]:
            part.excerpts = {index: excerpt(share.tensors[index]) for index in replies.differentiable(share.answer)}
            self._outputs += [(part, index) for index in part.excerpts]
            wanted = list(filter(_needs_gradient, map(self._leaves(part).__getitem__, share.answer.reached)))
            reached.update(zip(map(id, wanted), wanted, strict=True))
        if not self._outputs:
            return False
        if self._verdict.coupled:
            self._whole = Part(self._batch.piece(range(self._batch.size), held.state.names), None)
            reached |= {id(each): each for each in self._whole.piece.inputs if each.requires_grad}
        self._reached = list(reached.values())
        outputs = [tensors[part][index] for part, index in self._outputs]
        connected = graph_nodes.connected(self, outputs, self._reached, held.device, order)
        for (part, index), tensor in zip(self._outputs, connected, strict=True):
            tensors[part][index] = tensor
        if in_graph and max(map(Tensor.numel, self._reached), default=0) > graphs.HUGE:
            graphs.sum_in_place(own.tensors, self._leaves(self._parts[0]))
        return True

    def use(self, workers: Workers | None, remote: RemoteCall | None) -> None:
        self._workers, self._remote = workers, remote
        if workers and remote:
            self._steps, self._free = workers.workforce.accounting.steps, weakref.finalize(self, remote.free)
            self._free.atexit = False

    def watching(self, output: Any) -> Any:
        """The joined output, whose own gradients are what a replay of the whole batch starts from."""
        assert self._whole
        noted: dict[int, Tensor] = {}
        for place, tensor in enumerate(intermediates.differentiable(output)):
            self._whole.excerpts[place] = excerpt(tensor)
            if id(tensor) not in noted:
                noted[id(tensor)] = graph_nodes.Noted.apply(tensor, self._noted, place)
        self._whole.repeats = all(part.repeats for part in self._parts)
        return trees.mapped(output, lambda leaf: noted.get(id(leaf), leaf))

    def _leaves(self, part: Part) -> list[Tensor]:
        return [*self._held.tensors, *part.piece.inputs]

    def _let_go(self) -> None:
        self._parts[0].computed = None
        if self._remote is not None:
            self._remote = None
            self._free()

    # What the graph's nodes ask for

    def send(self, seeds: Sequence[Tensor | None]) -> None:
        self._seeds, self._asked, self._total = {}, [], _Sum()
        # After a replay of the whole batch the workers have let go, so every later backward has the same cause.
        self._why_replayed = _LOST if self._remote else self._why_replayed
        for (part, index), seed in zip(self._outputs, seeds, strict=True):
            if seed is not None:
                self._seeds.setdefault(part, {})[index] = seed
        self._retain, self._together, self._undo = internals.retains_graph(), False, None
        self._changed = self._weights_have_changed()
        self._verdict.changed_before_backward |= self._changed
        exchanging, first = self._verdict.exchanges_gradients, self._parts[0]
        if torch.is_grad_enabled() or any(seed is not None and internals.is_batched(seed) for seed in seeds):
            self._why_replayed = "create_graph and batched gradients need the server's own graph"
            self._together = exchanging
            return
        if exchanging and (self._remote is None or any(part.worker is None for part in self._parts[1:])):
            self._together = True
            return
        # The first share gets the whole gradient of what all have alike. The others must join the exchanges behind it.
        for index in self._seeds.get(first, {}).keys() & self._alike if exchanging else ():
            for part in (part for part in self._parts[1:] if index in part.excerpts):
                self._seeds.setdefault(part, {}).setdefault(index, torch.zeros_like(self._seeds[first][index]))
        # A share whose outputs have no gradient still has one for what it reduced, and no backward in which to get it.
        if exchanging and 0 < len(self._seeds) < len(self._parts):
            self._together, self._why_replayed = True, "only some shares' outputs had a gradient"
            return
        try:
            self._ask_workers()
            if first.computed and first in self._seeds:
                self._own_backward(first, first.computed, self._seeds.pop(first))
        except BaseException:
            # A notebook keeps the traceback, and so this call. Workers must not wait at an exchange for as long.
            self._let_go()
            raise

    def _weights_have_changed(self) -> bool:
        """Torch raises for a change that it can see. After any other, it mixes old activations with new weights."""
        held = self._held
        if (excerpts := held.excerpts()) == self._excerpts and held.addresses == self._addresses:
            return False
        states = zip(held.parameters, excerpts, self._excerpts, held.addresses, self._addresses, strict=True)
        changed = [(each, at != was_at) for each, now, then, at, was_at in states if now != then and each.requires_grad]
        for parameter in (each for each, moved in changed if moved):
            raise Error(
                f"{held.state.names[id(parameter)]}.data was assigned between a parallel call and its backward, and "
                "torch would then use the old values for some layers and the new for others. Call backward first, or "
                "change it in place."
            )
        return bool(changed)

    def _ask_workers(self) -> None:
        bundles = {}
        for worker, parts in self._shares.items() if self._remote else ():
            mine = {
                (n, i): seed
                for n, p in enumerate(parts)
                if p.worker == worker
                for i, seed in self._seeds.get(p, {}).items()
            }
            if mine:
                tensors = [seed.to_dense().resolve_conj() for seed in mine.values()]
                bundles[worker] = Bundle(msgspec.msgpack.encode(Places(list(mine), self._retain)), tensors)
        self._asked = list(bundles)
        if self._remote and self._workers and bundles:
            held = self._held
            stepped = self._workers.workforce.accounting.steps != self._steps
            overwritten = self._remote.overwritten()
            overwritten = overwritten and overwritten - held.keys_of(self._written)
            changed = self._changed or stepped or bool(overwritten) or held.excerpts() != self._excerpts
            self._remote.backward(bundles, weights_changed=changed, replayable=not self._changed)

    def _own_backward(self, part: Part, computed: Computed, seeds: Mapping[int, Tensor]) -> None:
        held, real = self._held, self._leaves(part)
        if computed.tracer.runs_in_backward:
            self._undo = held.machine.moment(held.snapshot)._replace(snapshot=None)
        computed.tracer.expect(self._verdict.seen)
        try:
            take = lambda index, gradient: self._total.add(real[index], gradient)  # noqa: E731
            with held.lock, graphs.gradients_to(take, part.leaves, rare=False):
                # The script's graph may share a part of this one, such as a weight that a hook has computed.
                held.machine.backward(computed, seeds, self._conditions, retain=True)
        except Exception as error:
            if not (isinstance(error, Doubt) or raised_by_the_target(error)):
                raise
            self._why_replayed = error.cause if isinstance(error, Doubt) else "the server's share raised an error"
            self._together = True
            if self._remote:
                self._remote.give_up()

    def receive(self) -> list[Tensor | None]:
        seeds, self._seeds, noted = self._seeds, {}, dict(self._noted)
        self._noted.clear()
        try:
            if not self._together:
                for part in seeds:
                    if part.worker not in self._asked:
                        self._replay(part, seeds[part])
                if self._asked:
                    self._add_pushes(seeds)
            if self._together:
                self._replay_together(noted)
        finally:
            total, self._total = self._total, _Sum()
            if not self._retain or self._together:
                self._let_go()
        gradients = total.take(self._reached)
        # The graph did not show these, so they come from a backward inside backward, and arrive in the same way.
        if hidden := [(tensor, gradient) for tensor, gradient in total.rest() if tensor.requires_grad]:
            torch.autograd.backward([each[0] for each in hidden], [each[1] for each in hidden], retain_graph=True)
        return gradients

    def _add_pushes(self, seeds: Mapping[Part, Mapping[int, Tensor]]) -> None:
        assert self._remote is not None and self._workers is not None
        pushes, by_key = self._remote.gradients(), self._workers.program.differentiable
        found: list[tuple[Tensor, Tensor]] = []
        missing: dict[WorkerId, set[int]] = {}
        faults: dict[WorkerId, str | None] = {}
        sound = pushes.sound
        for worker in self._asked:
            reply, leaves = pushes.replies.get(worker, Unanswered()), [self._leaves(p) for p in self._shares[worker]]
            if isinstance(reply, Unanswered):
                missing[worker] = {id(by_key[key]) for key in pushes.counted.get(worker, ())}
                faults[worker] = reply.error
                continue
            try:
                found += [
                    (leaves[piece][index], each) for (piece, index), each in replies.backward(reply, leaves).items()
                ]
            except ProtocolError as error:
                faults[worker], sound = str(error), False
        if sound and all(numerics.finite(gradient) for _, gradient in found):
            for key, gradient in pushes.sums.items():
                self._total.add(by_key[key], gradient, own=True)
            for tensor, gradient in found:
                self._total.add(tensor, gradient, own=True)
        else:
            missing = {worker: set() for worker in self._asked}
        if missing and (self._verdict.exchanges_gradients or not pushes.sound):
            self._together = True
            return
        for worker, counted in missing.items():
            for part in self._shares[worker]:
                if part in seeds:
                    self._replay(part, seeds[part], counted)
        for worker, reason in faults.items():
            for part in self._shares[worker]:
                part.worker = None
            if reason:
                self._workers.workforce.set_aside(worker, self._workers.program, reason)

    # Replays

    def _replay_together(self, seeds: Mapping[int, Tensor]) -> None:
        """As one process would, but with each share's own draws."""
        if not self._whole or self._conditions.fills_caches:
            raise Error(f"Backward could not go on in shares, because {self._why_replayed}. Raise or drop max_share.")
        if self._undo:
            self._undo.restore()
        self._total = _Sum()
        self._report.replayed[self._why_replayed] += len(self._parts) - 1
        self._replay(self._whole, seeds)

    def _replay(self, part: Part, seeds: Mapping[int, Tensor], counted: Container[int] = ()) -> None:
        """Forward and backward on the server, with the target as the call found it.

        `counted` has the ids of the tensors whose gradient from this part is in the total already.
        """
        held, machine, conditions, whole = self._held, self._held.machine, self._conditions, part is self._whole
        gate = Gate() if torch.is_grad_enabled() else None
        if part.worker is not None:
            self._report.replayed[self._why_replayed] += 1
        if whole:
            sizes = [each.piece.size for each in self._parts]
            conditions = conditions._replace(standing_for=sizes, knowledge=conditions.knowledge._replace(guesses={}))
        real = self._leaves(part)

        def add(index: int, gradient: Tensor | None) -> None:
            if gradient is not None and id(real[index]) not in counted:
                self._total.add(real[index], gradient)

        with held.lock, contextlib.ExitStack() as stack:
            with contextlib.ExitStack() as as_it_was:
                as_it_was.enter_context(self._moment.revisited())
                piece, leaves = as_it_was.enter_context(held.isolated(part.piece, gate))
                computed = machine.forward(piece, conditions, Live() if whole else Logged(self._live.log))
                # What the whole batch's backward changes is meant to last, as checkpointed BatchNorm's second update.
                if not (whole and computed.tracer.runs_in_backward and not computed.answer.changes):
                    stack.enter_context(as_it_was.pop_all())
                    stack.enter_context(machine.as_it_left(computed))
            if whole:
                with conditions.modes.applied(held.device):
                    reduced = joined_outputs.values([computed])
                    output = joined_outputs.join([computed], reduced, self._tolerance, finite=False)
                computed.tensors = intermediates.differentiable(output)
            self._refuse_another_result(part, computed, whole)
            if gate or any(map(internals.is_batched, seeds.values())):
                wanted = [at for at, leaf in enumerate(leaves) if leaf.requires_grad]
                with graphs.unhooked([leaves[at] for at in wanted if leaves[at].is_leaf]):
                    found = machine.derivatives(computed, seeds, [leaves[at] for at in wanted], conditions)
                for at, gradient in zip(wanted, found, strict=True):
                    add(at, gradient)
                if gate:
                    gate.open = True
            else:
                with graphs.gradients_to(add, leaves, rare=False):
                    machine.backward(computed, seeds, conditions, retain=computed.tracer.met_a_graph)

    def _refuse_another_result(self, part: Part, computed: Computed, whole: bool) -> None:
        indices = list(range(len(computed.tensors))) if whole else replies.differentiable(computed.answer)
        same = self._held.versions() == self._versions and indices == list(part.excerpts)
        same = same and not self._changed and self._moment.is_whole(self._written)
        if same and part.repeats:
            slack = 10 * self._tolerance.values
            pairs = ((excerpt(computed.tensors[index]), then) for index, then in part.excerpts.items())
            same = all(close(now, then, slack, slack) for now, then in pairs if numerics.finite(then))
        if not same:
            raise Error(
                "Backward had to compute a share of a parallel call again, and a tensor that the call used has been "
                "changed in place since. Call backward before changing the model or the arguments, or pass copies."
            )


class _Sum:
    """Gradients by tensor, added in the order in which they are given."""

    def __init__(self) -> None:
        self._sums: dict[int, tuple[Tensor, Tensor, bool]] = {}

    def add(self, tensor: Tensor, gradient: Tensor, *, own: bool = False) -> None:
        """Only a gradient that is our `own` is added to in place. One from autograd may be a view of the script's."""
        if not (tensor.is_cpu and gradient.is_cpu):
            gradient = gradient.to(tensor.device)
        if id(tensor) in self._sums:
            _, earlier, own_earlier = self._sums[id(tensor)]
            if earlier.is_sparse or (own and not own_earlier and not gradient.is_sparse):
                earlier, gradient, own_earlier = gradient, earlier, own
            in_place = own_earlier and not earlier.is_sparse and not torch.is_grad_enabled()
            gradient, own = earlier.add_(gradient) if in_place else earlier + gradient, True
        self._sums[id(tensor)] = tensor, gradient, own

    def take(self, tensors: Sequence[Tensor]) -> list[Tensor | None]:
        return [self._sums.pop(key, (None, None))[1] for key in map(id, tensors)]

    def rest(self) -> list[tuple[Tensor, Tensor]]:
        return [each[:2] for each in self._sums.values()]

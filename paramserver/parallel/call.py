"""One call, computed in shares: forward now, and backward when autograd asks for it.

The server's share is an ordinary part of the script's graph. The other shares enter it through two nodes. `_Send` is
made after the server's share and so runs before it, starting backward on the workers. `_Receive` is ordered to run
after it, and hands their gradients to autograd. Neither holds the call: each output does, through a `_Hold`, until
backward has been through it. So a loss that the script keeps holds no batch, and another output can still go backward.
"""

import operator
import weakref
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import torch
from torch import Tensor

from paramserver.core.splitting import Shares
from paramserver.core.work import SERVER, WorkerId
from paramserver.launch.interrupts import ctrl_c_postponed
from paramserver.parallel.remote import RemoteCall, Unanswered
from paramserver.parallel.report import Report
from paramserver.parallel.stopwatch import Stopwatch
from paramserver.parallel.workforce import Workforce
from paramserver.protocol.errors import Error, ProtocolError
from paramserver.protocol.tensors import internals, numerics
from paramserver.protocol.tensors.bundle import Bundle
from paramserver.shares import counting, graphs, intermediates, joined_outputs, merging, pickling, randomness, replies
from paramserver.shares.answers import Places
from paramserver.shares.batch import Batch
from paramserver.shares.check import Verdict
from paramserver.shares.compute import Computed, Conditions, Piece
from paramserver.shares.doubt import Doubt
from paramserver.shares.held import Held
from paramserver.shares.options import Options
from paramserver.shares.program import Program
from paramserver.shares.tolerance import Tolerance, close

_EXCERPT = 64
"""Elements of a large output that a replay is compared with."""
_SMALL = 4096
_needs_gradient = operator.attrgetter("requires_grad")


class Workers(NamedTuple):
    workforce: Workforce
    program: Program
    stopwatch: Stopwatch


@dataclass(eq=False)
class _Part:
    piece: Piece
    size: int
    worker: WorkerId | None
    """Who holds its activations. With None, backward replays it on the server."""
    excerpts: dict[int, Tensor] = field(default_factory=dict)
    """By the index of each output that needs a gradient."""
    repeats: bool = True
    """A replay must give the same outputs. Another kind of device draws other random numbers."""


def _sizes(total: int, most: int | None) -> list[int]:
    pieces = -(-total // most) if most else 1
    return [total // pieces + (number < total % pieces) for number in range(pieces)]


def _excerpt(tensor: Tensor) -> Tensor:
    small = tensor.numel() <= _SMALL
    return (tensor if small else tensor.flatten()[:: tensor.numel() // _EXCERPT]).detach().clone()


class Call:
    def __init__(
        self,
        held: Held,
        batch: Batch,
        conditions: Conditions,
        verdict: Verdict,
        shares: Shares,
        options: Options,
        report: Report,
    ) -> None:
        self._held, self._conditions, self._verdict, self._options = held, conditions, verdict, options
        self._tolerance = Tolerance.of(verdict.dtypes, [held.device.type])
        self._batch, self._report = batch, report
        self._parts: list[_Part] = []
        start = 0
        for machine, total in shares.items():
            worker = None if machine == SERVER else machine
            for size in _sizes(total, options.max_share):
                self._parts.append(_Part(batch.piece(range(start, start + size), held.state.names), size, worker))
                start += size
        self._remote: RemoteCall | None = None
        self._workers: Workers | None = None
        self._shares = {worker: [part for part in self._parts if part.worker == worker] for worker in list(shares)[1:]}
        self._seeds: dict[_Part, dict[int, Tensor]] = {}
        self._asked: list[WorkerId] = []
        self._restored: set[int] = set()
        """The keys of the buffers that forward changed. For backward, each machine puts its own values back."""
        self.by_workers = 0
        """The samples whose outputs workers computed."""

    @property
    def sizes(self) -> list[int]:
        return [part.size for part in self._parts]

    @property
    def holds_activations(self) -> bool:
        return self._remote is not None

    def without_workers(self) -> "Call":
        shares = {SERVER: self._batch.size}
        return Call(self._held, self._batch, self._conditions, self._verdict, shares, self._options, self._report)

    def free(self) -> None:
        if self._remote is not None:
            self._remote = None
            self._free()

    def forward(self, workers: Workers | None, *, finite: bool) -> Any:
        """If it raises a Doubt, nothing has changed."""
        try:
            if self._shares:
                assert workers is not None
                self._start(workers)
            return self._finish(finite)
        except BaseException:
            self.free()
            raise

    def _start(self, workers: Workers) -> None:
        held, conditions = self._held, self._conditions
        requests = {
            worker: pickling.request(
                [p.piece for p in parts], conditions, held.references, held.device, once=len(parts) > 1
            )
            for worker, parts in self._shares.items()
        }
        self._workers = workers
        remote = workers.workforce.start(
            workers.program, requests, workers.stopwatch, backward=conditions.modes.gradients
        )
        self._remote, self._free = remote, weakref.finalize(self, remote.free)
        self._free.atexit = False

    def _finish(self, finite: bool) -> Any:
        held, machine, parts = self._held, self._held.machine, self._parts
        gradients = self._conditions.modes.gradients
        if gradients:
            self._moment = machine.moment(held.snapshot)
            self._versions, self._excerpts = held.versions(), held.excerpts()
        order = internals.next_place_in_graph()
        own_parts = [part for part in parts if part.worker is None]
        if live := len(own_parts) == 1:
            results = {parts[0]: machine.forward(parts[0].piece, self._conditions, held.snapshot)}
        else:
            results = {part: self._on_the_server(part) for part in own_parts}
        if self._remote is not None:
            results |= self._collect(self._remote.outputs())
        own, *_ = shares = [results[part] for part in parts]
        for part, share in zip(parts, shares, strict=True):
            share.size, share.counts = part.size, counting.counts(self._options.count, part.piece, own.output)
        merging.refuse_unequal_changes(shares, self._verdict.harmless, self._tolerance.values)
        merged = {}
        if any(share.answer.buffers for share in shares):
            buffers = machine.buffers()
            merged = merging.merge(buffers, shares, self._verdict.buffers, self._tolerance)
            self._restored = held.keys_of([buffers[name] for name in merged])
        if (
            finite
            and not all(map(numerics.finite, merged.values()))
            and all(map(numerics.finite, machine.buffers().values()))
        ):
            raise joined_outputs.NotFinite("a buffer was not finite")
        if not (gradients and self._connect(parts[live:], shares[live:], order)):
            self.free()
        elif live and max(map(Tensor.numel, self._reached), default=0) > graphs.HUGE:
            graphs.sum_in_place(own.tensors, self._leaves(parts[0]))
        output = joined_outputs.join(shares, self._verdict.outputs, self._tolerance, finite=finite)
        merging.commit(machine, own, merged)
        randomness.advance(machine.generators, {index for share in shares for index in share.answer.drawn})
        return intermediates.guarded(output, self._verdict.sources)

    def _on_the_server(self, part: _Part) -> Computed:
        """Without keeping its activations."""
        machine, part.worker = self._held.machine, None
        computed = machine.forward(part.piece, self._conditions, self._held.snapshot)
        if self._conditions.modes.gradients:
            computed.answer.reached = graphs.reach(computed.tensors, self._leaves(part)).indices
        computed.tensors = [each.detach() for each in computed.tensors]
        computed.output = joined_outputs.detached(computed.output)
        return computed

    def _leaves(self, part: _Part) -> list[Tensor]:
        return [*self._held.tensors, *part.piece.inputs]

    def _collect(self, answered: Mapping[WorkerId, Bundle | Unanswered]) -> dict[_Part, Computed]:
        results: dict[_Part, Computed] = {}
        for worker, parts in self._shares.items():
            bundle = answered.get(worker, Unanswered())
            if isinstance(bundle, Bundle):
                try:
                    reply, tensors = replies.forward(bundle, [part.piece for part in parts], self._held.machine)
                except ProtocolError as error:
                    bundle = Unanswered(str(error))
            if isinstance(bundle, Unanswered):
                results |= {part: self._on_the_server(part) for part in parts}
                self._set_aside(worker, bundle.error)
                continue
            if reply.doubt:
                raise Doubt(*reply.doubt)
            devices = [self._held.device.type, reply.device_type]
            self._tolerance = max(self._tolerance, Tolerance.of(self._verdict.dtypes, devices))
            for part, answer, of_part in zip(parts, reply.answers, tensors, strict=True):
                results[part] = Computed(answer, of_part)
                part.repeats = not answer.drawn or set(devices) == {"cpu"}
                self.by_workers += part.size
        return results

    def _set_aside(self, worker: WorkerId, reason: str | None) -> None:
        """Only after the server has computed the same share, since otherwise the fault is the script's."""
        if reason and self._workers:
            self._workers.workforce.set_aside(worker, self._workers.program, reason)

    def _connect(self, parts: Sequence[_Part], shares: Sequence[Computed], order: int) -> bool:
        """Put these shares' outputs into the graph. False if none of them needs a gradient."""
        self._outputs: list[tuple[_Part, int]] = []
        reached: dict[int, Tensor] = {}
        for part, share in zip(parts, shares, strict=True):
            part.excerpts = {
                index: _excerpt(share.tensors[index]) for index in replies.differentiable(share.answer.output)
            }
            self._outputs += [(part, index) for index in part.excerpts]
            leaves = self._leaves(part)
            wanted = list(filter(_needs_gradient, map(leaves.__getitem__, share.answer.reached)))
            reached.update(zip(map(id, wanted), wanted, strict=True))
        if not self._outputs:
            return False
        self._reached = list(reached.values())
        anchor = torch.empty(0, device=self._held.device, requires_grad=True)
        going_backward: list[Call] = []
        token = _Receive.apply(going_backward, anchor, *self._reached)
        internals.set_place_in_graph(token.grad_fn, max(order - 1, 0))
        tensors = {part: share.tensors for part, share in zip(parts, shares, strict=True)}
        connected = _Send.apply(going_backward, token, [tensors[part][index] for part, index in self._outputs])
        for (part, index), tensor in zip(self._outputs, connected, strict=True):
            tensors[part][index] = _Hold.apply(going_backward, self, tensor)
        return True

    def send(self, seeds: Sequence[Tensor | None]) -> None:
        self._seeds, self._asked, self._why_replayed = {}, [], "a worker was lost or late"
        for (part, index), seed in zip(self._outputs, seeds, strict=True):
            if seed is not None:
                self._seeds.setdefault(part, {})[index] = seed
        self._retain = internals.retains_graph()
        given = [seed for seed in seeds if seed is not None]
        if self._remote is None:
            return
        if torch.is_grad_enabled() or any(map(internals.is_batched, given)):
            self._why_replayed = "create_graph and batched gradients need the server's own graph"
            return
        if self._remote.overwritten() - self._restored:
            self._why_replayed = "the target was called with other weights between forward and backward"
            return
        self._warn_of_changed_weights()
        bundles = {}
        for worker, parts in self._shares.items():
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
        if bundles:
            self._remote.backward(bundles)

    def _warn_of_changed_weights(self) -> None:
        """Torch raises for a change that it can see. After any other, it mixes old activations with new weights."""
        held = self._held
        if (excerpts := held.excerpts()) != self._excerpts:
            states = zip(held.parameters, excerpts, self._excerpts, held.versions(), self._versions, strict=True)
            for parameter, now, then, version, old in states:
                if now != then and version == old:
                    self._report.changed_before_backward(held.state.names[id(parameter)])

    def receive(self) -> list[Tensor | None]:
        seeds, self._seeds = self._seeds, {}
        total = _Sum()
        try:
            for part in seeds:
                if part.worker not in self._asked:
                    self._replay(part, seeds[part], total)
            if self._asked:
                self._add_pushes(total, seeds)
        finally:
            if not self._retain:
                self.free()
        gradients = total.take(self._reached)
        # The graph did not show these, so they come from a backward inside backward, and arrive in the same way.
        if hidden := [(tensor, gradient) for tensor, gradient in total.rest() if tensor.requires_grad]:
            torch.autograd.backward([each[0] for each in hidden], [each[1] for each in hidden], retain_graph=True)
        return gradients

    def _add_pushes(self, total: "_Sum", seeds: Mapping[_Part, Mapping[int, Tensor]]) -> None:
        assert self._remote is not None and self._workers is not None
        pushes, by_key = self._remote.gradients(), self._workers.program.differentiable
        found: list[tuple[Tensor, Tensor]] = []
        missing: dict[WorkerId, set[int]] = {}
        faults: dict[WorkerId, str | None] = {}
        sound = True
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
                total.add(by_key[key], gradient, own=True)
            for tensor, gradient in found:
                total.add(tensor, gradient, own=True)
        else:
            missing = {worker: set() for worker in self._asked}
        self._why_replayed = "a worker was lost or late, or its gradient was not finite"
        for worker, counted in missing.items():
            for part in self._shares[worker]:
                if part in seeds:
                    self._replay(part, seeds[part], total, counted)
        for worker, reason in faults.items():
            for part in self._shares[worker]:
                part.worker = None
            self._set_aside(worker, reason)

    def _replay(self, part: _Part, seeds: Mapping[int, Tensor], total: "_Sum", counted: Container[int] = ()) -> None:
        """Forward and backward on the server, with the target as the call found it.

        `counted` has the ids of the tensors whose gradient from this part is in `total` already.
        """
        held, machine, piece = self._held, self._held.machine, part.piece
        again = torch.is_grad_enabled()
        if part.worker is not None:
            self._report.replayed[self._why_replayed] += 1
        isolated = held.isolated(piece.arguments, piece.inputs, connected=again)
        with held.lock, self._moment.revisited(), isolated as leaves:
            computed = machine.forward(piece._replace(inputs=leaves[len(held.tensors) :]), self._conditions)
            self._refuse_another_result(part, computed)
            pairs = [(real, leaf) for real, leaf in zip(self._leaves(part), leaves, strict=True) if leaf is not real]
            wanted = [leaf for _, leaf in pairs]

            def add(index: int, gradient: Tensor | None) -> None:
                if gradient is not None and id(real := pairs[index][0]) not in counted:
                    total.add(real, gradient)

            if again or any(map(internals.is_batched, seeds.values())):
                outputs = [computed.tensors[index] for index in seeds]
                given = [seed.to(output.device) for seed, output in zip(seeds.values(), outputs, strict=True)]
                with computed.after.revisited():
                    found = torch.autograd.grad(outputs, wanted, given, create_graph=again, allow_unused=True)
                for index, gradient in enumerate(found):
                    add(index, gradient)
            else:
                with graphs.gradients_to(add, wanted, rare=False):
                    machine.backward(computed, seeds, self._conditions)

    def _refuse_another_result(self, part: _Part, computed: Computed) -> None:
        differentiable = replies.differentiable(computed.answer.output)
        same = self._held.versions() == self._versions and differentiable == list(part.excerpts)
        if same and part.repeats:
            slack = 10 * self._tolerance.values
            pairs = ((_excerpt(computed.tensors[index]), excerpt) for index, excerpt in part.excerpts.items())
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


class _Receive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, going_backward: list[Call], anchor: Tensor, *reached: Tensor) -> Tensor:
        ctx.going_backward = going_backward
        return anchor.new_empty(0)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> tuple[Tensor | None, ...]:
        with ctrl_c_postponed():
            return None, None, *ctx.going_backward.pop().receive()


class _Send(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, going_backward: list[Call], token: Tensor, outputs: list[Tensor]) -> tuple[Tensor, ...]:
        ctx.going_backward, ctx.device = going_backward, token.device
        ctx.set_materialize_grads(False)
        return tuple(output.to(token.device).detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        with ctrl_c_postponed():
            ctx.going_backward[0].send(seeds)
        return None, torch.empty(0, device=ctx.device), None


class _Hold(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, going_backward: list[Call], call: Call, output: Tensor) -> Tensor:
        ctx.going_backward, ctx.call = going_backward, call
        ctx.set_materialize_grads(False)
        return output.detach()

    @staticmethod
    def backward(ctx: Any, seed: Tensor | None) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # Raises torch's own error if backward has been here without `retain_graph`.
        ctx.going_backward[:] = [ctx.call]
        if not internals.retains_graph():
            ctx.call = None
        return None, None, seed

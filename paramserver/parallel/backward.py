"""The backward of one call: the workers', the server's own if it is apart from the script's graph, and replays."""

import contextlib
import operator
import time
import weakref
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import msgspec
import torch
from torch import Tensor

from paramserver.core.work import WorkerId
from paramserver.parallel import accumulation, graph_nodes
from paramserver.parallel.accumulation import Account, Owed
from paramserver.parallel.gradient_sum import GradientSum
from paramserver.parallel.remote import RemoteCall, Unanswered
from paramserver.parallel.replay import Add, AssignedPiece, Replay
from paramserver.parallel.report import Report
from paramserver.parallel.stopwatch import Stopwatch
from paramserver.parallel.unread import Unread
from paramserver.parallel.weight_copies import WeightCopies
from paramserver.parallel.workforce import Workforce
from paramserver.protocol.errors import Error, ProtocolError
from paramserver.protocol.tensors import devices, internals, numerics
from paramserver.protocol.tensors.bundle import Bundle
from paramserver.shares import early, graphs, intermediates, replies, trees
from paramserver.shares.answers import Places
from paramserver.shares.compute import Computed, Moment, raised_by_the_target
from paramserver.shares.doubt import Doubt
from paramserver.shares.early import Early, Guess, Seeds
from paramserver.shares.following.exchange import Summaries
from paramserver.shares.program import Program
from paramserver.shares.verdict import Verdict
from paramserver.shares.withholding import excerpt

_LOST = "a worker was late, left, or sent a gradient that was not finite"
EDITED = "the script changes it between a call and a backward that runs its Python code"
_OVERWRITTEN = "the script changed in place what a backward that was put off needed"
_needs_gradient = operator.attrgetter("requires_grad")


class Workers(NamedTuple):
    workforce: Workforce
    program: Program
    stopwatch: Stopwatch


class Backward:
    def __init__(
        self,
        replay: Replay,
        verdict: Verdict,
        parts: Sequence[AssignedPiece],
        shares: Mapping[WorkerId, Sequence[AssignedPiece]],
        report: Report,
    ) -> None:
        """`parts` are in the batch's order, and `shares` in each worker's. Both may grow until `connect`."""
        self._replay, self._held, self._conditions = replay, replay.held, replay.conditions
        self._verdict, self._parts, self._shares, self._report = verdict, parts, shares, report
        self._workers: Workers | None = None
        self._remote: RemoteCall | None = None
        self._whole: AssignedPiece | None = None
        """The batch as one part, for when no share can be replayed without the others."""
        self._noted: dict[int, Tensor] = {}
        self._seeds: dict[AssignedPiece, dict[int, Tensor]] = {}
        self._asked: list[WorkerId] = []
        self._accounts: dict[WorkerId, Account] = {}
        self._total, self._why_replayed = GradientSum(), _LOST
        self._early = self._conditions.guess and Early(self._conditions.guess)
        self._early_parts: list[AssignedPiece] = []
        self._early_total = GradientSum()
        self._undo: Moment | None = None
        self._together = False
        self._pushes = self._waits = True
        self.timed: Callable[[float], None] | None = None
        """Is told the seconds of the server's own backward."""

    def run_early(self, part: AssignedPiece, computed: Computed, leaves: Sequence[Tensor]) -> None:
        """For a piece whose graph cannot be kept. An error here is left for the true backward to raise again."""
        tracer, machine, real = computed.tracer, self._held.machine, self._replay.leaves(part)
        seeds = self._early and self._early.seeds(
            part.piece.place, computed.tensors, runs_python=tracer.runs_in_backward
        )
        if not seeds:
            self._early = None
            return
        tracer.expect(self._verdict.seen)
        try:
            take = lambda index, gradient: self._early_total.add(real[index], gradient, own=True)  # noqa: E731
            with machine.as_it_left(computed), graphs.gradients_to(take, leaves, rare=False):
                machine.backward(computed, seeds, self._conditions, retain=tracer.met_a_graph)
            self._early_parts.append(part)
        except Exception as error:
            if not (isinstance(error, Doubt) or raised_by_the_target(error)):
                raise
            self._early = None

    def connect(
        self,
        shares: Sequence[Computed],
        alike: Sequence[int],
        whole: Callable[[], AssignedPiece],
        order: int,
        *,
        in_graph: int,
    ) -> bool:
        """Put these shares' tensors into the graph, but for the first few. False if none of them needs a gradient."""
        held, self._alike = self._held, alike
        self._outputs: list[tuple[AssignedPiece, int]] = []
        reached: dict[int, Tensor] = {}
        tensors = dict(zip(self._parts, (share.tensors for share in shares), strict=True))
        for part, share in list(zip(self._parts, shares, strict=True))[in_graph:]:
            self._outputs += [(part, index) for index in part.differentiable]
            wanted = list(filter(_needs_gradient, map(self._replay.leaves(part).__getitem__, share.answer.reached)))
            reached.update(zip(map(id, wanted), wanted, strict=True))
        if not self._outputs:
            return False
        if self._verdict.coupled:
            self._whole = whole()
            reached |= {id(each): each for each in self._whole.piece.inputs if each.requires_grad}
        self._reached = list(reached.values())
        outputs = [tensors[part][index] for part, index in self._outputs]
        connected = graph_nodes.connected(self, outputs, self._reached, held.device, order)
        for (part, index), tensor in zip(self._outputs, connected, strict=True):
            tensors[part][index] = tensor
        for at in range(in_graph) if max(map(Tensor.numel, self._reached), default=0) > graphs.HUGE else ():
            graphs.sum_in_place(shares[at].tensors, self._replay.leaves(self._parts[at]))
        return True

    def use(self, workers: Workers | None, remote: RemoteCall | None) -> None:
        self._workers, self._remote = workers, remote
        self._steps = workers.workforce.accounting.steps if workers else 0
        self._fingerprints = workers.workforce.fingerprints(workers.program) if workers and remote else dict
        if remote:
            self._free = weakref.finalize(self, remote.free)
            self._free.atexit = False

    def watching(self, output: Any) -> Any:
        """The joined output, whose own gradients are what a replay of the whole batch starts from."""
        assert self._whole
        noted: dict[int, Tensor] = {}
        tensors = intermediates.differentiable(output)
        for place, tensor in enumerate(tensors):
            if type(tensor) is not Unread:
                self._whole.excerpts[place] = excerpt(tensor)
            if id(tensor) not in noted:
                noted[id(tensor)] = graph_nodes.Noted.apply(tensor, self._noted, place)
        self._whole.repeats = all(part.repeats for part in self._parts)
        self._whole.differentiable = range(len(tensors))
        return trees.mapped(output, lambda leaf: noted.get(id(leaf), leaf))

    def _let_go(self) -> None:
        for part in self._parts:
            part.computed = None
        if self._remote is not None:
            self._remote = None
            self._free()

    def _forfeit(self) -> None:
        accounts, self._accounts = self._accounts, {}
        for account in accounts.values():
            assert self._workers
            self._workers.workforce.accumulation.forfeit(account)

    # What the graph's nodes ask for

    def send(self, seeds: Sequence[Tensor | None], accumulators: Iterable[Any]) -> None:
        self._seeds, self._asked, self._total = {}, [], GradientSum()
        # After a replay of the whole batch the workers have let go, so every later backward has the same cause.
        self._why_replayed = _LOST if self._remote else self._why_replayed
        for (part, index), seed in zip(self._outputs, seeds, strict=True):
            if seed is not None:
                self._seeds.setdefault(part, {})[index] = seed
        self._retain, self._together, self._undo = internals.retains_graph(), False, None
        self._forfeit()
        self._replay.changed = self._replay.weights_have_changed()
        self._verdict.changed_before_backward |= self._replay.changed
        exchanging, first = self._verdict.exchanges_gradients, self._parts[0]
        if stale := self._verdict.runs_in_backward and self._replay.note_changes(self._verdict):
            self._verdict.edited_before_backward = True
        if stale or torch.is_grad_enabled() or any(seed is not None and internals.is_batched(seed) for seed in seeds):
            self._why_replayed = EDITED if stale else "create_graph and batched gradients need the server's own graph"
            self._together, self._early, self._verdict.guess = exchanging, None, None
            self._workers.workforce.accumulation.settle() if self._workers else None
            return
        self._guess_from_this()
        if exchanging and (self._remote is None or any(part.worker is None for part in self._parts[1:])):
            self._together = True
            return
        # The first share gets the whole gradient of what all have alike. The others must join the exchanges behind it.
        for index in self._seeds.get(first, {}).keys() & self._alike if exchanging else ():
            for part in (part for part in self._parts[1:] if index in part.differentiable):
                self._seeds.setdefault(part, {}).setdefault(index, torch.zeros_like(self._seeds[first][index]))
        # A share whose outputs have no gradient still has one for what it reduced, and no backward in which to get it.
        if exchanging and 0 < len(self._seeds) < len(self._parts):
            self._together, self._why_replayed = True, "only some shares' outputs had a gradient"
            return
        try:
            changed, self._pushes, self._waits = self._workers_need_weights(), True, True
            accumulates = not changed and self._accumulates(accumulators)
            self._ask_workers(changed, accumulates)
            for part in self._parts:
                if not (part.computed and part in self._seeds) or self._together:
                    continue
                if accumulates and self._conditions.whole and not (self._pushes or self._waits or self._retain):
                    self._postpone(part, part.computed, self._seeds.pop(part))
                else:
                    self._own_backward(part, part.computed, self._seeds.pop(part))
        except BaseException:
            # A notebook keeps the traceback, and so this call. Workers must not wait at an exchange for as long.
            self._let_go()
            self._forfeit()
            raise

    def _guess_from_this(self) -> None:
        verdict, workers = self._verdict, self._workers
        # Whether a worker got to run early depends on timing, so for a run to repeat it must not change a bit.
        repeats = workers and workers.workforce.even and len(self._parts) <= 1 + len(self._shares)
        reach = early.SAME if repeats else early.SIMILAR if torch.float16 in verdict.dtypes else early.ANY
        verdict.guess = Guess.after([(p.piece.place, p.tensors, seeds) for p, seeds in self._seeds.items()], reach)
        verdict.unanswered = 0

    def _workers_need_weights(self) -> bool:
        """As torch would, they get those that have changed since forward."""
        if not self._workers:
            return False
        stepped = self._workers.workforce.accounting.steps != self._steps
        overwritten = self._remote and self._remote.overwritten()
        overwritten = overwritten and overwritten - self._held.keys_of(self._replay.written)
        return self._replay.changed or stepped or bool(overwritten) or not self._replay.is_current()

    def _accumulates(self, accumulators: Iterable[Any]) -> bool:
        """Whether the gradients of the target's tensors go by way of sums that can wait."""
        if not (self._workers and (trained := self._workers.program.differentiable.values())):
            return False
        owed, target = self._workers.workforce.accumulation, self._workers.program.target
        if (last := owed.periods[target].is_over) and not owed.holds(target):
            return False
        if not (WeightCopies.affordable(self._held) and accumulation.may_wait(trained, accumulators)):
            owed.settle()
            return False
        inputs = (each for part in self._parts for each in part.piece.inputs)
        self._pushes = last
        self._waits = last or self._verdict.exchanges_gradients or any(map(_needs_gradient, inputs))
        return True

    def _ask_workers(self, changed: bool, accumulates: bool) -> None:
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
                bundles[worker] = Bundle(msgspec.msgpack.encode(Places(list(mine), self._retain, changed)), tensors)
        self._asked = list(bundles)
        if not self._workers:
            return
        owed, program = self._workers.workforce.accumulation, self._workers.program
        if accumulates and self._remote:
            self._accounts = owed.accounts(program, self._remote.peers(bundles))
        if self._remote and bundles:
            sums = {worker: account.held for worker, account in self._accounts.items()}
            how = {"pushes": self._pushes, "awaited": self._waits, "replayable": not self._replay.changed}
            self._remote.backward(bundles, sums, weights_changed=changed, **how)
        if accumulates and self._pushes:
            owed.push(program.target, but=bundles)

    def _own_backward(self, part: AssignedPiece, computed: Computed, seeds: Seeds) -> None:
        held, real, began = self._held, self._replay.leaves(part), time.perf_counter()
        if computed.tracer.runs_in_backward and not self._undo:
            self._undo = held.machine.moment(held.snapshot)._replace(snapshot=None)
        computed.tracer.expect(self._verdict.seen)
        try:
            take = lambda index, gradient: self._total.add(real[index], gradient)  # noqa: E731
            # What backward changes in the target is to be changed once.
            once = contextlib.nullcontext() if part is self._parts[0] else held.machine.as_it_left(computed)
            with held.lock, once, graphs.gradients_to(take, part.leaves, rare=False):
                # The script's graph may share a part of this one, such as a weight that a hook has computed.
                held.machine.backward(computed, seeds, self._conditions, retain=True)
        except Exception as error:
            if not (isinstance(error, Doubt) or raised_by_the_target(error)) or self._conditions.whole:
                raise
            self._why_replayed = error.cause if isinstance(error, Doubt) else "the server's share raised an error"
            self._together = True
            if self._remote:
                self._remote.give_up()
        if self.timed:
            self.timed(devices.now(held.device) - began)

    def _postpone(self, part: AssignedPiece, computed: Computed, seeds: Seeds) -> None:
        assert self._workers
        owed, seeds = self._owed(part, seeds, (), _OVERWRITTEN), _copied(seeds)
        backward = partial(
            _timed, self.timed, self._held.device, partial(self._replay.late_backward, part, computed, seeds)
        )
        self._workers.workforce.accumulation.postpone(backward, owed)

    def _owed(self, part: AssignedPiece, seeds: Seeds, exchanged: Sequence[Summaries], why: str = _LOST) -> Owed:
        assert self._workers
        size, seeds = self._replay.pin([part], self._fingerprints()), _copied(seeds)
        replay = partial(self._replay.late_gradients, part, seeds, exchanged, self._parts.index(part))
        seconds = self._workers.stopwatch.alone * part.piece.size / self._conditions.total
        size += sum(each.nbytes for each in [*seeds.values(), *(t for shares in exchanged for s in shares for t in s)])
        return Owed(partial(_reported, self._report, why, replay), seconds, size)

    def receive(self) -> list[Tensor | None]:
        seeds, self._seeds, noted = self._seeds, {}, dict(self._noted)
        self._noted.clear()
        try:
            if not self._together:
                done = self._add_early(seeds)
                for part in seeds:
                    if part.worker not in self._asked and part not in done:
                        self._compute_again(part, seeds[part])
                if self._asked and self._waits:
                    self._add_pushes(seeds)
                elif self._asked:
                    assert self._remote
                    self._remote.leave()
                    self._close_accounts(seeds, {})
            if self._together:
                self._replay_together(noted)
        finally:
            total, self._total = self._total, GradientSum()
            self._forfeit()
            if not self._retain or self._together:
                self._let_go()
        gradients = total.take(self._reached)
        # The graph did not show these. They come from an earlier call, or from a backward inside backward.
        if hidden := [(tensor, gradient) for tensor, gradient in total.rest() if tensor.requires_grad]:
            torch.autograd.backward([each[0] for each in hidden], [each[1] for each in hidden], retain_graph=True)
        return gradients

    def _add_early(self, seeds: Mapping[AssignedPiece, Seeds]) -> Container[AssignedPiece]:
        guessed, parts, total = self._early, self._early_parts, self._early_total
        self._early, self._early_parts, self._early_total = None, [], GradientSum()
        factor = guessed.factor([seeds.get(part, {}) for part in parts]) if guessed and parts else None
        if factor is None or not self._replay.is_current():
            self._verdict.wrong_guesses += bool(parts)
            return ()
        for tensor, gradient in total.rest():
            self._total.add(tensor, early.scaled(gradient, factor), own=True)
        return parts

    def _add_pushes(self, seeds: Mapping[AssignedPiece, Seeds]) -> None:
        assert self._remote is not None and self._workers is not None
        pushes, by_key = self._remote.gradients(), self._workers.program.differentiable
        found: list[tuple[Tensor, Tensor]] = []
        missing: dict[WorkerId, set[int]] = {}
        faults: dict[WorkerId, str | None] = {}
        # If `.grad` was read meanwhile, what the workers held before has been added already.
        sound = pushes.sound and all(map(self._workers.workforce.accumulation.is_open, self._accounts.values()))
        for worker in self._asked:
            reply = pushes.replies.get(worker, Unanswered())
            leaves = list(map(self._replay.leaves, self._shares[worker]))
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
                    self._compute_again(part, seeds[part], counted)
        earlier = {worker for worker, account in self._accounts.items() if account.shares}
        self._close_accounts(seeds, missing, faults)
        for worker, reason in faults.items():
            for part in self._shares[worker]:
                part.worker = None
            # The error may be an earlier share's, which has yet to be replayed.
            if reason and worker not in earlier:
                self._workers.workforce.set_aside(worker, self._workers.program, reason)

    def _close_accounts(
        self,
        seeds: Mapping[AssignedPiece, Seeds],
        missing: Mapping[WorkerId, set[int]],
        faults: Mapping[WorkerId, Any] = {},
    ) -> None:
        assert self._workers and self._remote
        owed = self._workers.workforce.accumulation
        exchanged = self._remote.exchanged() if self._verdict.exchanges_gradients else ()
        for worker, account in list(self._accounts.items()):
            if worker in missing:
                account.counted, account.fault, account.unfinished = missing[worker], faults.get(worker), False
                owed.forfeit(account)
            elif self._pushes:
                owed.paid(account)
            else:
                owed.owes(account, [self._owed(p, seeds[p], exchanged) for p in self._shares[worker] if p in seeds])
            del self._accounts[worker]

    # Replays

    def _replay_together(self, seeds: Seeds) -> None:
        """As one process would, but with each share's own draws."""
        if not self._whole or self._conditions.fills_caches:
            raise Error(f"Backward could not go on in shares, because {self._why_replayed}. Raise or drop max_share.")
        if self._undo:
            self._undo.restore()
        self._total = GradientSum()
        self._report.replayed[self._why_replayed] += len(self._parts) - 1
        with self._held.lock:
            self._replay.gradients(self._whole, seeds, self._total.add, whole=True)

    def _compute_again(self, part: AssignedPiece, seeds: Seeds, counted: Container[int] = ()) -> None:
        """`counted` has the ids of the tensors whose gradient from this part is in the total already."""
        if part.worker is not None:
            self._report.replayed[self._why_replayed] += 1
        with self._held.lock:
            self._replay.gradients(part, seeds, lambda t, each: None if id(t) in counted else self._total.add(t, each))


def _copied(seeds: Seeds) -> Seeds:
    """One may be the script's own tensor."""
    return {index: seed.detach().clone() for index, seed in seeds.items()}


def _reported(report: Report, why: str, replay: Callable[[Add], None], add: Add) -> None:
    report.replayed[why] += 1
    replay(add)


def _timed(
    tell: Callable[[float], None] | None, device: torch.device, backward: Callable[[Add], None], add: Add
) -> None:
    began = time.perf_counter()
    backward(add)
    if tell:
        tell(devices.now(device) - began)

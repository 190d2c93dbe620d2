"""Computes a share of a call again on the server, with the target and the arguments as that call found them."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import Tensor

from paramserver.core.work import WorkerId
from paramserver.parallel.weight_copies import Copy, WeightCopies
from paramserver.protocol.errors import Error
from paramserver.protocol.tensors import devices, internals, numerics
from paramserver.shares import compute, edits, graphs, intermediates, joined_outputs, replies
from paramserver.shares.compute import Computed, Conditions, Moment, Piece
from paramserver.shares.early import Seeds
from paramserver.shares.following.exchange import Exchange, Live, Log, Logged, Summaries
from paramserver.shares.held import Gate, Held
from paramserver.shares.object_snapshot import Snapshot
from paramserver.shares.tolerance import Tolerance, close
from paramserver.shares.verdict import Verdict
from paramserver.shares.watch import Saved
from paramserver.shares.withholding import excerpt

T = TypeVar("T")
Add = Callable[[Tensor, Tensor], None]
"""Takes a tensor, and a part of its gradient."""

_CHANGED = (
    "A share of a parallel call had to be computed again, and a tensor that the call used has been changed in place "
    "since. Call backward and read the outputs before changing the model or the arguments, or pass copies."
)


@dataclass(eq=False)
class AssignedPiece:
    piece: Piece
    worker: WorkerId | None
    """Who holds its activations. With None and nothing `computed`, backward replays it on the server."""
    computed: Computed | None = None
    leaves: Sequence[Tensor] = ()
    """Where the graph of `computed` ends."""
    excerpts: dict[int, Tensor] = field(default_factory=dict)
    """By the index of each output that needs a gradient, or was withheld."""
    differentiable: Sequence[int] = ()
    withheld: Sequence[int] = ()
    tensors: int = 0
    """How many it gave."""
    repeats: bool = True
    """A replay must give the same outputs. Under compression the worker had other weights."""
    arguments: Moment | None = None
    """Once it is pinned."""

    def note(self, computed: Computed) -> None:
        self.differentiable, self.tensors = replies.differentiable(computed.answer), len(computed.tensors)
        found = {at: excerpt(computed.tensors[at]) for at in self.differentiable if at not in computed.excerpts}
        self.excerpts, self.withheld = found | computed.excerpts, list(computed.excerpts)


class Replay:
    def __init__(
        self, held: Held, conditions: Conditions, log: Log, sizes: Sequence[int], copies: WeightCopies
    ) -> None:
        """Before the call changes the target."""
        self.held, self.conditions, self._log, self._sizes, self._copies = held, conditions, log, sizes, copies
        self._moment, self._versions = held.machine.moment(held.snapshot), held.versions()
        self._excerpts, self._addresses = held.excerpts(), held.addresses
        self._others = held.tensors[: len(held.tensors) - len(held.parameters)]
        self._other_versions = compute.versions(self._others)
        self._left: Snapshot | None = None
        self._weights: Sequence[Copy] | None = None
        self.tolerance = Tolerance.of((), ())
        self.written: Sequence[Tensor] = ()
        """The buffers that forward changed."""
        self.changed = False
        """The weights have between forward and backward, unseen by torch."""
        self.for_backward: Moment | None = None
        """The rest of the target, if backward runs its Python and the script has changed that since forward."""

    def computed(self, own: Computed, tolerance: Tolerance) -> None:
        self.tolerance, self.written = tolerance, [each.tensor for each in own.after.saved]
        self._left = own.after.snapshot
        if self._moment.uncopied:
            self._moment = self._moment._replace(saved=[*self._moment.saved, *own.before.saved])

    def note_changes(self, verdict: Verdict) -> bool:
        """Whether the script has changed more than weights since forward, apart from the target's own changes."""
        snapshot, written = self._left or self.held.snapshot, set(map(id, self.written))
        others = zip(self._others, compute.versions(self._others), self._other_versions, strict=True)
        tensors = [Saved.of(tensor) for tensor, now, then in others if now != then and id(tensor) not in written]
        others_changed = [
            each for each in ([] if snapshot.holds() else snapshot.differences()) if each.name not in verdict.changes
        ]
        changed = tensors or any(
            edits.could_show(each, self.held.state, verdict.only_in_forward) for each in others_changed
        )
        self.for_backward = Moment(tensors, Snapshot(self.held.state)) if changed else None
        return bool(changed)

    def leaves(self, part: AssignedPiece) -> list[Tensor]:
        return [*self.held.tensors, *part.piece.inputs]

    def is_current(self) -> bool:
        """As far as a quick look shows, the weights are those of the call."""
        return self.held.versions() == self._versions and self.held.excerpts() == self._excerpts

    def weights_have_changed(self) -> bool:
        """Torch raises for a change that it can see. After any other, it mixes old activations with new weights."""
        held = self.held
        changed = held.changed_since(self._excerpts)
        for parameter in (held.parameters[at] for at in changed if held.addresses[at] != self._addresses[at]):
            raise Error(
                f"{held.state.names[id(parameter)]}.data was assigned between a parallel call and its backward, and "
                "torch would then use the old values for some layers and the new for others. Call backward first, or "
                "change it in place."
            )
        return bool(changed)

    def pin(self, parts: Sequence[AssignedPiece], fingerprints: Mapping[int, bytes]) -> int:
        """From here on the script may change the weights and the arguments. Returns the bytes that this took."""
        size = 0
        if self._weights is None:
            self._weights, size = self._copies.take(self.held, fingerprints)
        for part in (part for part in parts if not part.arguments):
            part.arguments = Moment(list(map(Saved.of, part.piece.inputs)), Snapshot(part.piece.arguments))
            size += 2 * sum(each.nbytes for each in part.piece.inputs)
        return size

    @contextlib.contextmanager
    def as_pinned(self, part: AssignedPiece) -> Iterator[bool]:
        """Yields whether any weight had changed."""
        held, arguments = self.held, part.arguments or Moment((), None)
        changed = [saved for each in self._weights or () if (saved := each.if_changed())]
        switched = [t for t, was in zip(held.tensors, held.differentiable, strict=True) if t.requires_grad != was]
        with contextlib.ExitStack() as stack:
            stack.enter_context(
                Moment([*changed, *filter(Saved.differs, arguments.saved)], arguments.snapshot).revisited()
            )
            for tensor in switched if self._weights is not None else ():
                stack.callback(tensor.requires_grad_, tensor.requires_grad)
                tensor.requires_grad_(not tensor.requires_grad)
            yield bool(changed)

    def apart(self, work: Callable[[], T]) -> T:
        """Whatever the script was in the middle of, none of its thread's modes reach a thread of our own."""

        def run() -> T:
            with _synchronized(self.held.device):
                return work()

        # In an exit handler no thread can start.
        if not threading.main_thread().is_alive():
            with internals.function_modes_again():
                return run()
        with self.held.lock, _synchronized(self.held.device), ThreadPoolExecutor(1, "paramserver-replay") as thread:
            return thread.submit(run).result()

    @contextlib.contextmanager
    def forward(
        self, part: AssignedPiece, exchange: Exchange | None = None, gate: Gate | None = None, *, whole: bool = False
    ) -> Iterator[tuple[Computed, list[Tensor]]]:
        """Within it the target is as that forward left it. A `whole` part stands for all the shares."""
        held, machine, conditions = self.held, self.held.machine, self._for_the_whole if whole else self.conditions
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.as_pinned(part))
            with contextlib.ExitStack() as as_it_was:
                as_it_was.enter_context(self._moment.revisited())
                piece, leaves = as_it_was.enter_context(held.isolated(part.piece, gate))
                computed = machine.forward(piece, conditions, exchange or (Live() if whole else Logged(self._log)))
                # What the whole batch's backward changes is meant to last, as checkpointed BatchNorm's second update.
                if not (whole and computed.tracer.runs_in_backward and not computed.answer.changes):
                    stack.enter_context(as_it_was.pop_all())
                    stack.enter_context(machine.as_it_left(computed))
            if whole:
                with conditions.modes.applied(held.device):
                    reduced = joined_outputs.values([computed])
                    output = joined_outputs.join([computed], reduced, self.tolerance, finite=False)
                computed.tensors = intermediates.differentiable(output)
            indices = range(len(computed.tensors)) if whole else replies.differentiable(computed.answer)
            self._refuse_another_result(part, computed, list(indices))
            yield computed, leaves

    @functools.cached_property
    def _for_the_whole(self) -> Conditions:
        knowledge = self.conditions.knowledge._replace(guesses={})
        return self.conditions._replace(standing_for=self._sizes, knowledge=knowledge)

    def output(self, part: AssignedPiece, *, followed: bool) -> object:
        """Of the whole batch, with a graph of its own that ends at the script's tensors."""
        conditions = self._for_the_whole if followed else self.conditions._replace(whole=True, purpose="read")
        with self.as_pinned(part) as changed, self._moment.revisited():
            self._refuse_changed_tensors()
            # Backward would use the new weights, where one process would raise.
            modes = conditions.modes._replace(gradients=conditions.modes.gradients and not changed)
            return self.held.machine.forward(part.piece, conditions._replace(modes=modes), Live()).output

    def gradients(
        self, part: AssignedPiece, seeds: Seeds, add: Add, exchange: Exchange | None = None, *, whole: bool = False
    ) -> None:
        machine, real, conditions = self.held.machine, self.leaves(part), self.conditions
        gate = Gate() if torch.is_grad_enabled() else None
        self._refuse_changed_tensors(backward=True)
        with self.forward(part, exchange, gate, whole=whole) as (computed, leaves):
            if self.for_backward:
                self.for_backward.restore()
            if gate or any(map(internals.is_batched, seeds.values())):
                wanted = [at for at, leaf in enumerate(leaves) if leaf.requires_grad]
                with graphs.unhooked([leaves[at] for at in wanted if leaves[at].is_leaf]):
                    found = machine.derivatives(computed, seeds, [leaves[at] for at in wanted], conditions)
                for at, gradient in zip(wanted, found, strict=True):
                    if gradient is not None:
                        add(real[at], gradient)
                if gate:
                    gate.open = True
            else:
                with graphs.gradients_to(lambda at, gradient: add(real[at], gradient), leaves, rare=False):
                    machine.backward(computed, seeds, conditions, retain=computed.tracer.met_a_graph)

    def late_gradients(
        self, part: AssignedPiece, seeds: Seeds, exchanged: Sequence[Summaries], place: int, add: Add
    ) -> None:
        """Of the target's tensors, for a pinned part. With what was `exchanged`, it needs no other share."""
        rounds, held = iter(exchanged), set(map(id, self.held.tensors))

        def gather(_: int, own: Summaries) -> tuple[Summaries, int]:
            shares = next(rounds)
            return [*shares[:place], *own, *shares[place + 1 :]], place

        def work() -> None:
            with torch.no_grad():
                exchange = Live(gather) if exchanged else None
                self.gradients(part, seeds, lambda t, gradient: add(t, gradient) if id(t) in held else None, exchange)

        self.apart(work)

    def late_backward(self, part: AssignedPiece, computed: Computed, seeds: Seeds, add: Add) -> None:
        """Through the graph that a pinned part has kept."""
        held, machine = self.held, self.held.machine

        def take(at: int, gradient: Tensor) -> None:
            if at < len(held.tensors):
                add(held.tensors[at], gradient)

        with held.lock, self.as_pinned(part), self._moment.revisited(), machine.as_it_left(computed):
            self._refuse_changed_tensors()
            with graphs.gradients_to(take, part.leaves, rare=False):
                machine.backward(computed, seeds, self.conditions, retain=computed.tracer.met_a_graph)

    def _refuse_changed_tensors(self, *, backward: bool = False) -> None:
        held, copied = self.held, {id(each.tensor) for each in self._weights or ()}
        states = zip(held.parameters, held.versions(), self._versions, held.excerpts(), self._excerpts, strict=True)
        same = all(id(each) in copied or (a == b and (c == d or not copied)) for each, a, b, c, d in states)
        if not same or (self.changed and backward) or not self._moment.is_whole(self.written):
            raise Error(_CHANGED)

    def _refuse_another_result(self, part: AssignedPiece, computed: Computed, differentiable: list[int]) -> None:
        self._refuse_changed_tensors()
        slack, same = 10 * self.tolerance.values, differentiable == list(part.differentiable)
        pairs = ((excerpt(computed.tensors[index]), then) for index, then in part.excerpts.items() if part.repeats)
        if not (same and all(close(now, then, slack, slack) for now, then in pairs if numerics.finite(then))):
            raise Error(_CHANGED)


@contextlib.contextmanager
def _synchronized(device: torch.device) -> Iterator[None]:
    devices.synchronize([device])
    yield
    devices.synchronize([device])

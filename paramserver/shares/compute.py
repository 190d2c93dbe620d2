"""Runs the target on one piece of a batch, seeded and watched, and can take back whatever that changed."""

import contextlib
import operator
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from paramserver.protocol.errors import Error
from paramserver.protocol.tensors import internals
from paramserver.shares import answers, fixed_draws, graphs, keeping, randomness
from paramserver.shares.answers import Outcome
from paramserver.shares.doubt import Doubt, side_effect
from paramserver.shares.object_snapshot import ABSENT, Difference, Snapshot
from paramserver.shares.reachable import State
from paramserver.shares.torch_modes import Modes
from paramserver.shares.watch import Saved, Watch, is_dense

_MARK = "raised_by_a_parallel_target"
_SMALL_BUFFER = 1 << 16
"""Elements. Such a buffer is copied before each share, in case an operation writes to it that the watch cannot read."""
_LARGE_BUFFER = 32 << 20
"""Bytes. Past it a buffer is data, and no copy is kept for replays."""


class _Running(threading.local):
    inside = False
    """A target is running on this thread, so a parallel thing that it calls runs where it is."""


running = _Running()


@contextlib.contextmanager
def _the_targets_turn() -> Iterator[None]:
    """Marks what is raised within it, and leaves its type and traceback for the script to see."""
    try:
        yield
    except Exception as error:
        vars(error)[_MARK] = True
        raise


def raised_by_the_target(error: Exception) -> bool:
    """Or by torch on its behalf. Any other error is a fault of ours, which no fallback should hide."""
    return _MARK in vars(error)


class Conditions(NamedTuple):
    """What every piece of a call is computed under."""

    modes: Modes
    seeds: Sequence[int | None]
    """For each generator. None for one that the target is not known to use."""
    keep: Sequence[Any] | None
    scalars: bool
    """Some output is a scalar, so denominators are read."""
    constant: bool = False
    """For a check or a trial."""


class Piece(NamedTuple):
    """A share's arguments. With `max_share`, a share comes in several pieces."""

    place: int
    """Of its first sample in the batch."""
    arguments: State
    """Its roots are "args" and "kwargs"."""
    inputs: Sequence[Tensor]
    """The arguments' tensors, in an order that every machine agrees on."""


class _LeftOut(keeping.Unusable):
    def __init__(self, name: str, watch: Watch) -> None:
        self._name, self._watch = name, watch

    def __getattr__(self, name: str) -> Any:
        self._refuse()

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        cause = f"it uses {self._name}, which pickling leaves out, so that workers lack it"
        self._watch.stop(Doubt(cause, "Use it outside the target, and pass in what the target needs."))
        raise AssertionError


class Moment(NamedTuple):
    """Some of the target's tensors as they are now, and its Python objects if there is a snapshot."""

    saved: Sequence[Saved]
    snapshot: Snapshot | None

    def restore(self) -> None:
        if self.snapshot:
            self.snapshot.restore()
        for each in self.saved:
            each.restore()

    @contextlib.contextmanager
    def revisited(self) -> Iterator[None]:
        saved = [Saved.of(each.tensor) for each in self.saved]
        present = Moment(saved, self.snapshot and Snapshot(self.snapshot.state))
        self.restore()
        try:
            yield
        finally:
            present.restore()


@dataclass
class Computed:
    """What one piece gave. Of a worker's, the server has only the answer and its tensors."""

    answer: Outcome
    tensors: list[Tensor]
    output: Any = None
    after: Moment = Moment((), None)  # noqa: RUF009
    """What forward changed in the target, as it left it, which is how backward must find it."""
    dtypes: set[torch.dtype] = field(default_factory=set)
    stored: list[Tensor] = field(default_factory=list)
    """The tensors that forward left in the target's attributes."""
    draws_in_backward: bool = False
    size: int = 0
    counts: float | Mapping[Any, float] | None = None
    """What `count` gave for its arguments. The server sets this and `size` before it joins the pieces."""


class Machine:
    """A target, on the machine that computes it."""

    def __init__(
        self, state: State, tensors: Sequence[Tensor], generators: Sequence[Any], device: torch.device
    ) -> None:
        """The target is the first of the State's roots. `tensors` and `generators` are in the server's order."""
        self.state, self.tensors, self.device = state, tensors, device
        self.generators = randomness.generators(device, generators)
        self._named = [(tensor, state.names.get(id(tensor), "a tensor")) for tensor in tensors]
        self._copies: dict[int, tuple[int, Saved]] = {}

    def buffers(self) -> dict[str, Tensor]:
        held = ((name, holder.get(key)) for name, (holder, key) in self.state.buffers.items())
        return {name: buffer for name, buffer in held if buffer is not None and is_dense(buffer)}

    def moment(self, snapshot: Snapshot) -> Moment:
        """With the buffers, for a replay. A large one is copied again only when its version has changed."""
        saved = []
        for buffer in self.buffers().values():
            if buffer.numel() <= _SMALL_BUFFER:
                saved.append(Saved.of(buffer))
            elif buffer.nbytes <= _LARGE_BUFFER:
                if self._copies.get(id(buffer), (None,))[0] != version(buffer):
                    self._copies[id(buffer)] = (version(buffer), Saved.of(buffer))
                saved.append(self._copies[id(buffer)][1])
        return Moment(saved, snapshot)

    def wrote_buffers(self) -> None:
        self._copies.clear()

    @contextlib.contextmanager
    def fixed(self, conditions: Conditions) -> Iterator[None]:
        """Around both forward and backward of a check or a trial."""
        statistics = fixed_draws.fixed_statistics(self.state.modules, self.device, conditions.modes.default_dtype)
        with statistics, fixed_draws.uncompiled():
            yield

    def forward(self, piece: Piece, conditions: Conditions, before: Snapshot | None = None) -> Computed:
        """Leaves the target and the arguments as it found them, also when it raises.

        `before` is the target as it is now, if the caller knows that.
        """
        state, arguments, buffers = self.state, piece.arguments, self.buffers()
        inputs = [(each, _argument(arguments.names.get(id(each), ""))) for each in piece.inputs]
        watched = [*self._named, *inputs]
        watch = Watch(watched, list(buffers.values()), piece.inputs, conditions.scalars)
        for buffer in buffers.values():
            if state.compiled or buffer.numel() <= _SMALL_BUFFER:
                watch.save(buffer)
        old_versions = versions([*self.tensors, *piece.inputs])
        before, given = before or Snapshot(state), Snapshot(arguments)
        to_restore = [before, given]
        try:
            with randomness.seeded(self.generators, conditions.seeds, piece.place) as drawn:
                mode = fixed_draws.FixedDraws(self.generators) if conditions.constant else None
                output = self._run(arguments, conditions, watch, mode)
            if conditions.keep is not None:
                output = keeping.kept(output, conditions.keep)
            to_restore = [each for each in to_restore if not each.holds()]
            for difference in given.differences() if given in to_restore else ():
                raise side_effect(_argument(difference.name))
            tensors: list[Tensor] = []
            node = answers.describe(output, tensors, watch.denominators)
            changed = {key: saved for key, saved in watch.saved.items() if saved.differs()}
            # An output may be a view of a buffer, which is about to be put back.
            written = {internals.storage_of(saved.tensor) for saved in changed.values()}
            tensors = [each.clone() if internals.storage_of(each) in written else each for each in tensors]
            answer = Outcome(node, {}, {}, drawn, watch.made_differentiable)
            differences = before.differences() if before in to_restore else []
            stored = self._record_changes(answer, tensors, differences, changed, buffers, watched)
            written_now = [Saved.of(saved.tensor) for saved in changed.values()]
            after = Moment(written_now, Snapshot(state) if differences else None)
            dtypes, draws = (mode.dtypes, mode.needed_in_backward) if mode else (set(), False)
            return Computed(answer, tensors, output, after, dtypes, stored, draws)
        finally:
            for snapshot in to_restore:
                snapshot.restore()
            for saved in watch.saved.values():
                if saved.differs() or not saved.tensor.is_set_to(saved.memory):
                    saved.restore()
            if versions([*self.tensors, *piece.inputs]) != old_versions:
                _refuse_unseen_writes(watched, old_versions, watch.saved)

    def _run(self, arguments: State, conditions: Conditions, watch: Watch, mode: Any) -> Any:
        target = next(iter(self.state.roots.values()))
        if isinstance(target, nn.Module):
            call = vars(target).get(internals.CALL) or internals.plain_call(target)
            target = getattr(call, "inner", call)
        hidden = [(holder, key, holder.get(key), _LeftOut(name, watch)) for holder, key, name in self.state.left_out]
        for holder, key, _, stand_in in hidden:
            holder[key] = stand_in
        was_inside, running.inside = running.inside, True
        try:
            with conditions.modes.applied(self.device), mode or contextlib.nullcontext(), watch, _the_targets_turn():
                return target(*arguments.roots["args"], **arguments.roots["kwargs"])
        finally:
            running.inside = was_inside
            for holder, key, value, stand_in in hidden:
                if holder.get(key) is stand_in:
                    holder[key] = value
            if watch.doubt:
                raise watch.doubt

    def _record_changes(
        self,
        answer: Outcome,
        tensors: list[Tensor],
        differences: Sequence[Difference],
        changed: Mapping[int, Saved],
        buffers: Mapping[str, Tensor],
        watched: Sequence[tuple[Tensor, str]],
    ) -> list[Tensor]:
        stored: list[Tensor] = []
        new = {name: buffer for name, buffer in buffers.items() if id(buffer) in changed}
        of_buffers = {internals.storage_of(buffer) for buffer in new.values()}
        for tensor, name in watched if changed else ():
            if id(tensor) in changed and (tensor.requires_grad or internals.storage_of(tensor) not in of_buffers):
                raise side_effect(name)
        for name, _, _, value in differences:
            if name in buffers and isinstance(value, Tensor) and is_dense(value) and not value.requires_grad:
                new[name] = value
                continue
            try:
                answer.changes[name] = answers.digest(None if value is ABSENT else value, stored)
            except Doubt:
                raise side_effect(name) from None
        for name, value in new.items():
            answer.buffers[name] = len(tensors)
            tensors.append(value.detach().clone())
        return stored

    def backward(
        self, computed: Computed, seeds: Mapping[int, Tensor], conditions: Conditions, *, retain: bool = False
    ) -> None:
        """`seeds` are by the index of the output. Gradients go to `.grad`."""
        outputs = [computed.tensors[index] for index in seeds]
        gradients = [seed.to(output.device) for seed, output in zip(seeds.values(), outputs, strict=True)]
        with contextlib.ExitStack() as stack:
            # It also takes back what forward changes when checkpointing runs it again.
            stack.enter_context(computed.after.revisited())
            stack.enter_context(conditions.modes._replace(autocast=None).applied(self.device))
            if conditions.constant:
                stack.enter_context(self._refusing_changes(computed.answer))
                stack.enter_context(randomness.seeded(self.generators, conditions.seeds, 0))
                # Seeing each operation takes several times as long as a small one does.
                if computed.draws_in_backward or graphs.has_python_in_backward(outputs):
                    stack.enter_context(fixed_draws.FixedDraws(self.generators))
            with _the_targets_turn():
                torch.autograd.backward(outputs, gradients, retain_graph=retain)

    def trial(self, piece: Piece, conditions: Conditions, leaves: Sequence[Tensor]) -> Computed:
        """With a sketch of each leaf's gradient, which costs the link and the memory next to nothing."""
        with self.fixed(conditions):
            computed = self.forward(piece, conditions)
            sketches = computed.answer.sketches

            def add(index: int, gradient: Tensor) -> None:
                sketch = answers.sketch(gradient)
                sketches[index] = list(map(operator.add, sketches[index], sketch)) if index in sketches else sketch

            if conditions.modes.gradients and (seeds := probes(computed.tensors)):
                with graphs.gradients_to(add, leaves, rare=True):
                    self.backward(computed, seeds, conditions)
        return computed

    @contextlib.contextmanager
    def _refusing_changes(self, forward: Outcome) -> Iterator[None]:
        """In backward, as by an autograd Function that keeps a gradient's statistics."""
        before = self.moment(snapshot := Snapshot(self.state))
        try:
            yield
            changed = [] if snapshot.holds() else [difference.name for difference in snapshot.differences()]
            written = {id(each.tensor) for each in before.saved if each.differs()}
            changed += [name for name, buffer in self.buffers().items() if id(buffer) in written]
        finally:
            before.restore()
        for name in changed:
            if name not in forward.changes and name not in forward.buffers:
                raise Doubt(f"its backward changes {name}", "Do that outside the target, in a hook on an output.")


def probes(tensors: Sequence[Tensor]) -> dict[int, Tensor]:
    return {index: graphs.probe(tensor, index) for index, tensor in enumerate(tensors) if tensor.requires_grad}


def version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else internals.version(tensor)


def versions(tensors: Sequence[Tensor]) -> list[int]:
    try:
        return list(map(internals.version, tensors))
    except RuntimeError:  # A tensor from inference mode has none.
        return list(map(version, tensors))


def _argument(name: str) -> str:
    return f"its argument {name.removeprefix('kwargs').removeprefix('args')}"


def _refuse_unseen_writes(
    watched: Sequence[tuple[Tensor, str]], old_versions: list[int], saved: Mapping[int, Saved]
) -> None:
    for (tensor, name), old in zip(watched, old_versions, strict=True):
        if version(tensor) != old and is_dense(tensor):
            storage = internals.storage_of(tensor)
            if not any(internals.storage_of(each.memory) == storage for each in saved.values()):
                raise Error(
                    f"A parallel target changed {name} in compiled code or an extension, where that cannot be taken "
                    "back. Change it outside the target, or register it as a buffer."
                )

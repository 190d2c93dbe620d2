"""Runs the target on one piece of a batch, followed and watched, and can take back whatever that changed."""

import contextlib
import functools
import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from paramserver.protocol.errors import Error
from paramserver.protocol.tensors import devices, internals
from paramserver.shares import answers, caches, environment, graphs, randomness, withholding, written
from paramserver.shares.answers import PieceResult
from paramserver.shares.bounds import Bounds
from paramserver.shares.doubt import Doubt, SetUp, Unready, side_effect
from paramserver.shares.early import Guess
from paramserver.shares.following.computing import ShareContext
from paramserver.shares.following.exchange import Exchange, Live, doubled
from paramserver.shares.following.follower import Follower
from paramserver.shares.following.sites import Knowledge
from paramserver.shares.following.survey import Survey, ValuesRead
from paramserver.shares.following.tags import Tag
from paramserver.shares.following.tracer import Tracer
from paramserver.shares.following.whole import Whole
from paramserver.shares.joins import Joins
from paramserver.shares.object_snapshot import ABSENT, Difference, Snapshot, substituted
from paramserver.shares.other_device import OtherDevice
from paramserver.shares.reachable import State
from paramserver.shares.stand_in import StandIn
from paramserver.shares.torch_modes import Modes
from paramserver.shares.watch import Saved, Watch, is_dense
from paramserver.shares.withholding import Reading

_MARK = "raised_by_a_parallel_target"
_SMALL_BUFFER = 1 << 16
"""Elements. Such a buffer is copied before each share, in case an operation writes to it that the watch cannot read."""
_LARGE_BUFFER, _STILL = 32 << 20, 8
"""Bytes, and calls. A buffer so large that stands still for so long is data, and its copy for replays is dropped."""


class _Running(threading.local):
    inside = False
    """A target is running on this thread, so a parallel thing that it calls runs where it is."""


running = _Running()


@contextlib.contextmanager
def _the_targets_turn() -> Iterator[None]:
    """Marks what is raised within it, and leaves its type and traceback for the script to see."""
    was_inside, running.inside = running.inside, True
    try:
        yield
    except Exception as error:
        vars(error)[_MARK] = True
        raise
    finally:
        running.inside = was_inside


def raised_by_the_target(error: Exception) -> bool:
    """Or by torch on its behalf. Any other error is a fault of ours, which no fallback should hide."""
    return _MARK in vars(error)


class Conditions(NamedTuple):
    """What every piece of a call is computed under."""

    modes: Modes
    total: int
    """Samples in the batch."""
    reading: Reading
    own_statistics: bool
    generators: randomness.States
    """Those that the target is known to use, as the call found them."""
    variables: environment.Variables
    knowledge: Knowledge
    purpose: str = ""
    """"check", "trial", or "read" for an output that was left out. Empty for a real call."""
    reads: ValuesRead | None = None
    standing_for: Sequence[int] = ()
    fills_caches: bool = False
    """No plain call will, since the batch is too large for one."""
    guess: Guess | None = None
    whole: bool = False
    """The call is not cut."""
    drawn_on_cpu: frozenset[int] = frozenset()
    """The places of the shares that a worker with another kind of device computes."""


class Piece(NamedTuple):
    """A share's arguments. With `max_share`, a share comes in several pieces."""

    place: int
    """Of its first sample in the batch."""
    size: int
    arguments: State
    """Its roots are "args" and "kwargs"."""
    inputs: Sequence[Tensor]
    """The arguments' tensors, in an order that every machine agrees on."""
    tags: Sequence[Tag]


def _left_out(name: str, tracer: Tracer) -> NoReturn:
    cause = f"it uses {name}, which pickling leaves out, so that workers lack it"
    tracer.stop(Doubt(cause, "Use it outside the target, and pass in what the target needs."))


class Moment(NamedTuple):
    """Some of the target's tensors as they are now, and its Python objects if there is a snapshot."""

    saved: Sequence[Saved]
    snapshot: Snapshot | None
    uncopied: Sequence[tuple[Tensor, int]] = ()
    """With their versions."""

    def restore(self) -> None:
        if self.snapshot:
            self.snapshot.restore()
        for each in self.saved:
            each.restore()

    def is_whole(self, saved: Sequence[Tensor]) -> bool:
        """Whether it can still bring back all of that moment, given that it has `saved` these too."""
        return all(version(tensor) == old or id(tensor) in map(id, saved) for tensor, old in self.uncopied)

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

    answer: PieceResult
    tensors: list[Tensor]
    output: Any = None
    joins: Joins | None = None
    tracer: Any = None
    before: Moment = Moment((), None)  # noqa: RUF009
    after: Moment = Moment((), None)  # noqa: RUF009
    """What forward changed in the target, as it found it and as it left it."""
    generators: randomness.States = field(default_factory=dict)
    """Those that it drew from, as it left them."""
    variables: set[str] = field(default_factory=set)
    """Those that it read and was not given."""
    excerpts: dict[int, Tensor] = field(default_factory=dict)
    """By the index of each tensor that was withheld. In `tensors` it has its shape and no values."""

    @classmethod
    def arrived(cls, answer: PieceResult, tensors: Sequence[Tensor]) -> "Computed":
        """From `withholding.excerpted` tensors."""
        made = cls(answer, list(tensors), excerpts={index: tensors[index] for index in answer.withheld})
        for index, shape in answer.withheld.items():
            made.tensors[index] = tensors[index].new_zeros(()).expand(shape)
        return made


class Machine:
    """A target, on the machine that computes it."""

    def __init__(
        self, state: State, tensors: Sequence[Tensor], generators: Sequence[Any], device: torch.device
    ) -> None:
        """The target is the first of the State's roots. `tensors` and `generators` are in the server's order."""
        self.state, self.tensors, self.device = state, tensors, device
        self.generators = randomness.generators(device, generators)
        self.written_for = device.type
        """The server's kind of device."""
        self.numbers = {id(tensor): number for number, tensor in enumerate(tensors)}
        self._named = [(tensor, state.names.get(id(tensor), "a tensor")) for tensor in tensors]
        self._copies: dict[int, tuple[int, Saved | None, int]] = {}

    def buffers(self) -> dict[str, Tensor]:
        held = ((name, holder.get(key)) for name, (holder, key) in self.state.buffers.items())
        return {name: buffer for name, buffer in held if buffer is not None and is_dense(buffer)}

    def moment(self, snapshot: Snapshot) -> Moment:
        """With the buffers, for a replay. A large one is copied again only when its version has changed."""
        saved, uncopied = [], []
        for buffer in self.buffers().values():
            if buffer.numel() <= _SMALL_BUFFER:
                saved.append(Saved.of(buffer))
                continue
            old, copy, calls = self._copies.get(id(buffer), (None, None, 0))
            if old != version(buffer):
                copy, calls = Saved.of(buffer), 0
            copy = None if calls > _STILL and buffer.nbytes > _LARGE_BUFFER else copy
            self._copies[id(buffer)] = version(buffer), copy, calls + 1
            saved.append(copy) if copy else uncopied.append((buffer, version(buffer)))
        return Moment(saved, snapshot, uncopied)

    def wrote_buffers(self) -> None:
        self._copies.clear()

    def forward(
        self,
        piece: Piece,
        conditions: Conditions,
        exchange: Exchange,
        before: Snapshot | None = None,
        *,
        draws_for_good: bool = False,
    ) -> Computed:
        """Leaves the target and the arguments as it found them, also when it raises.

        `before` is the target as it is now, if the caller knows that. With `draws_for_good` the generators are used as
        they are and stay as it leaves them, so that another thread which draws from them gets no number twice.
        """
        if conditions.whole:
            return self._forward(piece, conditions, Whole(), before, draws_for_good)
        buffers = {id(each): each for each in self.buffers().values()}
        how = conditions.own_statistics, conditions.standing_for, conditions.purpose, conditions.drawn_on_cpu
        share = ShareContext(piece.place, piece.size, conditions.total, self.generators, buffers, *how)
        inputs = list(zip(piece.inputs, piece.tags, strict=True))
        follower = Follower(share, exchange, conditions.knowledge, inputs, conditions.reads)
        return self._forward(piece, conditions, follower, before, draws_for_good)

    def survey(self, piece: Piece, conditions: Conditions, reads: ValuesRead) -> Computed:
        return self._forward(piece, conditions, Survey(piece.size, piece.inputs, reads), None, False)

    def _forward(
        self, piece: Piece, conditions: Conditions, tracer: Tracer, before: Snapshot | None, draws_for_good: bool
    ) -> Computed:
        state, arguments, buffers = self.state, piece.arguments, self.buffers()
        inputs = [(each, _argument(arguments.names.get(id(each), ""))) for each in piece.inputs]
        watched = [*self._named, *inputs]
        tracer.held, tracer.watch = self.numbers, Watch(watched, list(buffers.values()), piece.inputs)
        watch = tracer.watch
        for buffer in buffers.values():
            if buffer.numel() <= _SMALL_BUFFER:
                watch.save(buffer)
        old_versions = versions([*self.tensors, *piece.inputs])
        before, given = before or Snapshot(state), Snapshot(arguments)
        to_restore, changed = [before, given], dict[int, Saved]()
        writes = written.Writes(arguments.roots, arguments.names)
        try:
            with (
                self._drawing(arguments, {} if draws_for_good else conditions.generators, draws_for_good) as drawn,
                self._surroundings(conditions, tracer) as variables,
                _the_targets_turn(),
            ):
                output = tracer.run(self._call(arguments))
            output = withholding.hidden(writes.taken_from(output), conditions.reading)
            to_restore = [each for each in to_restore if not each.holds()]
            for difference in given.differences() if given in to_restore else ():
                raise side_effect(_argument(difference.name))
            tensors: list[Tensor] = []
            answer = PieceResult(
                answers.describe(output, tensors), [], {}, [], {}, list(drawn), watch.made_differentiable
            )
            changed = {key: saved for key, saved in watch.saved.items() if saved.differs()}
            differences = before.differences() if before in to_restore else []
            stored, replaced = self._record_changes(answer, differences, changed, buffers, watched)
            joins = None
            if isinstance(tracer, Follower):
                with conditions.modes.applied(self.device):
                    joins = Joins(tracer, conditions.knowledge, answer, tensors, buffers, replaced, stored)
            elif isinstance(tracer, Whole) and conditions.purpose != "read":
                self._describe_effects(answer, tensors, tracer, [*replaced, *stored], drawn)
            if not (conditions.purpose or isinstance(tracer, Survey)):
                joined = joins.outputs if joins else None
                answer.withheld = withholding.choose(output, answer.output, tensors, conditions.reading, joined)
            # An output may be a view of a buffer, which is about to be put back.
            storages = {internals.storage_of(saved.tensor) for saved in changed.values()}
            tensors = [each.clone() if internals.storage_of(each) in storages else each for each in tensors]
            written_now = [Saved.of(saved.tensor) for saved in changed.values()]
            found = Moment(list(changed.values()), None)
            left = Moment(written_now, Snapshot(state) if differences else None)
            return Computed(answer, tensors, output, joins, tracer, found, left, drawn, variables)
        finally:
            tracer.watch = None
            for snapshot in to_restore:
                snapshot.restore()
            for key, saved in watch.saved.items():
                if key in changed or saved.differs() or not saved.tensor.is_set_to(saved.memory):
                    saved.restore()
            if versions([*self.tensors, *piece.inputs]) != old_versions:
                _refuse_unseen_writes(watched, old_versions, watch.saved)

    def _describe_effects(
        self, answer: PieceResult, tensors: list[Tensor], tracer: Whole, others: Sequence[str], drawn: randomness.States
    ) -> None:
        """Of a whole call, which may be the only one to have them. It can pass on values, and no `others`."""
        for name in others:
            raise side_effect(name)
        if answer.made_differentiable:
            raise side_effect("requires_grad of an argument")
        if answer.buffers and tracer.runs_in_backward:
            raise Doubt(f"its backward may change {answer.buffers[0]} again")
        if not all(isinstance(self.generators[at], torch.Generator) for at in drawn):
            raise Doubt("it draws from NumPy or `random`")
        buffers = self.buffers()
        states = [torch.frombuffer(bytearray(state), dtype=torch.uint8) for _, state in drawn.values()]
        answer.summaries = [answers.describe(each, tensors) for each in (*map(buffers.get, answer.buffers), *states)]
        answer.path = {site: (0, total, False) for site, total in tracer.numbers.items()}

    @contextlib.contextmanager
    def _drawing(self, arguments: State, start: randomness.States, for_good: bool) -> Iterator[dict[int, Any]]:
        """Yields a mapping that afterwards has the state of each generator that was drawn from."""
        found, given = randomness.states(self.generators), randomness.states(arguments.generators)
        randomness.set_states(self.generators, start)
        began, drawn = found | randomness.states(self.generators, start), dict[int, Any]()
        try:
            yield drawn
        finally:
            drawn |= {at: now for at, now in randomness.states(self.generators).items() if now != began[at]}
            if not for_good:
                randomness.set_states(self.generators, {at: found[at] for at in {*drawn, *start} & found.keys()})
            used = [at for at, now in randomness.states(arguments.generators).items() if now != given[at]]
            randomness.set_states(arguments.generators, given)
        for at in used:
            name = _argument(arguments.names[id(arguments.generators[at])])
            raise Doubt(f"it draws from {name}", "Draw outside the target and pass the result, or hold the generator.")

    @contextlib.contextmanager
    def _surroundings(self, conditions: Conditions, tracer: Tracer) -> Iterator[set[str]]:
        """Yields as `environment.watched` does."""
        state = self.state
        hidden = [
            (holder, key, holder.get(key), StandIn(functools.partial(_left_out, name, tracer)))
            for holder, key, name in state.left_out
        ]
        for holder, key, _, stand_in in hidden:
            holder[key] = stand_in
        try:
            with contextlib.ExitStack() as stack:
                if any(isinstance(self.generators[at], randomness.PYTHONS) for at in conditions.generators):
                    stack.enter_context(randomness.global_draws_traced())
                    if state.draws_by_name:
                        stack.enter_context(substituted(state, randomness.PYTHONS, randomness.traced))
                if state.caches and not conditions.fills_caches:
                    stack.enter_context(substituted(state, caches.Cache, functools.partial(self._copy_of, tracer)))
                stack.enter_context(conditions.modes.applied(self.device))
                if self.device.type != "cpu" and (conditions.purpose or isinstance(tracer, Survey)):
                    stack.enter_context(Bounds())
                if self.written_for != self.device.type:
                    stack.enter_context(OtherDevice(self.written_for, self.device))
                yield stack.enter_context(environment.watched(conditions.variables))
        finally:
            for holder, key, value, stand_in in hidden:
                if holder.get(key) is stand_in:
                    holder[key] = value

    def _copy_of(self, tracer: Tracer, cache: Any) -> Any:
        if not any(cache is each for each in self.state.caches):
            return cache
        copy = caches.CacheCopy(lambda: tracer.stop(Unready(f"the cache of {cache.__name__} had yet to be filled")))
        copy.fill(caches.contents(cache))
        return copy

    def _call(self, arguments: State) -> Callable[[], Any]:
        target = next(iter(self.state.roots.values()))
        if isinstance(target, nn.Module):
            call = vars(target).get(internals.CALL) or internals.plain_call(target)
            target = getattr(call, "inner", call)
        return functools.partial(target, *arguments.roots["args"], **arguments.roots["kwargs"])

    def _record_changes(
        self,
        answer: PieceResult,
        differences: Sequence[Difference],
        changed: Mapping[int, Saved],
        buffers: Mapping[str, Tensor],
        watched: Sequence[tuple[Tensor, str]],
    ) -> tuple[dict[str, list[Tensor]], dict[str, Tensor]]:
        """Returns the tensors that were left in each attribute, and the new tensor of each buffer that has one."""
        stored: dict[str, list[Tensor]] = {}
        replaced: dict[str, Tensor] = {}
        answer.buffers = [name for name, buffer in buffers.items() if id(buffer) in changed]
        of_buffers = {internals.storage_of(buffers[name]) for name in answer.buffers}
        for tensor, name in watched if changed else ():
            if id(tensor) in changed and (tensor.requires_grad or internals.storage_of(tensor) not in of_buffers):
                raise side_effect(name)
        for name, *_, value in differences:
            if name in buffers and isinstance(value, Tensor) and is_dense(value) and not value.requires_grad:
                replaced[name] = value
                continue
            try:
                answer.changes[name] = answers.digest(None if value is ABSENT else value, stored.setdefault(name, []))
            except Doubt:
                raise SetUp(*side_effect(name).args) from None
        return stored, replaced

    def backward(
        self, computed: Computed, seeds: Mapping[int, Tensor], conditions: Conditions, *, retain: bool = False
    ) -> None:
        """`seeds` are by the index of the output. Gradients go to `.grad`, and what it changes stays changed."""
        outputs, tracer = [computed.tensors[index] for index in seeds], computed.tracer
        gradients = [seed.to(output.device) for seed, output in zip(seeds.values(), outputs, strict=True)]
        conditions = conditions._replace(modes=conditions.modes._replace(autocast=None))
        if not tracer.runs_in_backward:
            # Exchanges and pushes happen within it, and belong on this thread, not on an accelerator's own.
            with (
                conditions.modes.applied(self.device),
                _the_targets_turn(),
                torch.autograd.set_multithreading_enabled(False),
            ):
                torch.autograd.backward(outputs, gradients, retain_graph=retain)
            return
        snapshot = Snapshot(self.state)
        buffers = self.moment(snapshot).saved if conditions.whole and conditions.purpose else ()
        try:
            with self._surroundings(conditions, tracer), _the_targets_turn():
                tracer.backward(outputs, gradients, retain=retain)
            # Checkpointing makes forward's changes again.
            for difference in () if snapshot.holds() else snapshot.differences():
                if difference.name not in computed.answer.changes:
                    raise Doubt(f"its backward changes {difference.name}", "Do that outside, in a hook on an output.")
            for each in filter(Saved.differs, buffers):
                raise Doubt(f"its backward changes {self.state.names[id(each.tensor)]}")
        except BaseException:
            snapshot.restore()
            raise

    def derivatives(
        self, computed: Computed, seeds: Mapping[int, Tensor], leaves: Sequence[Tensor], conditions: Conditions
    ) -> Sequence[Tensor | None]:
        """For `create_graph` and batched gradients, which cannot go through `.grad`."""
        outputs = [computed.tensors[index] for index in seeds]
        given = [seed.to(output.device) for seed, output in zip(seeds.values(), outputs, strict=True)]
        again = torch.is_grad_enabled()
        if not computed.tracer.runs_in_backward:
            return torch.autograd.grad(outputs, leaves, given, True, again, allow_unused=True)
        with self._surroundings(conditions._replace(modes=Modes.now(self.device)), computed.tracer):
            return computed.tracer.derivatives(outputs, given, leaves, again)  # type: ignore[no-any-return]

    @contextlib.contextmanager
    def as_it_left(self, computed: Computed) -> Iterator[None]:
        """Around a backward that must leave no trace. Within it, the target is as that forward left it."""
        if not computed.tracer.runs_in_backward:
            with computed.after.revisited():
                yield
            return
        present, found = self.moment(Snapshot(self.state)), randomness.states(self.generators)
        try:
            with computed.after.revisited():
                yield
        finally:
            Moment([each for each in present.saved if each.differs()], present.snapshot).restore()
            randomness.set_states(self.generators, found)

    def trial(self, piece: Piece, conditions: Conditions, leaves: Sequence[Tensor]) -> Computed:
        """With a sketch of each leaf's gradient, which costs the link and the memory next to nothing."""
        conditions = conditions._replace(total=2 * piece.size, drawn_on_cpu=frozenset([piece.place]))
        with devices.full_precision(self.device):
            computed = self.forward(piece, conditions, Live(doubled))
        sketches = computed.answer.sketches

        def add(index: int, gradient: Tensor) -> None:
            sketch = answers.sketch(gradient)
            sketches[index] = list(map(operator.add, sketches[index], sketch)) if index in sketches else sketch

        if conditions.modes.gradients and (seeds := probes(computed.tensors)):
            with (
                graphs.gradients_to(add, leaves, rare=True),
                self.as_it_left(computed),
                devices.full_precision(self.device),
            ):
                # A part of the graph may be in some package's cache, and be needed again.
                self.backward(computed, seeds, conditions, retain=True)
        return computed


def probes(tensors: Sequence[Tensor]) -> dict[int, Tensor]:
    return {index: graphs.probe(tensor, index) for index, tensor in enumerate(tensors) if tensor.requires_grad}


def device_of(tensors: Iterable[Tensor], otherwise: torch.device | None = None) -> torch.device:
    """Where a call with these tensors computes: on the first accelerator that has one."""
    return next((each.device for each in tensors if each.device.type != "cpu"), otherwise or torch.device("cpu"))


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
        if id(tensor) not in saved and version(tensor) != old and is_dense(tensor):
            storage = internals.storage_of(tensor)
            if not any(internals.storage_of(each.memory) == storage for each in saved.values()):
                raise Error(
                    f"A parallel target changed {name} in TorchScript or an extension, where that cannot be taken "
                    "back. Change it outside the target, or register it as a buffer."
                )

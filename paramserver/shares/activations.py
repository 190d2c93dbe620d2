"""A worker's share between its forward and its backward."""

import contextlib
import sys
import time
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, NoReturn

from torch import Tensor

from paramserver.protocol.tensors import internals
from paramserver.shares.compute import Computed, Conditions, Machine, Moment, Piece
from paramserver.shares.doubt import Doubt
from paramserver.shares.early import Early, Seeds, scaled
from paramserver.shares.following.exchange import Gather, Live, Logged

Emit = Callable[[int, Tensor], None]
"""Takes the key of one of the target's gradients, and that gradient."""

Found = dict[tuple[int, int], Tensor]
"""Gradients by the piece, and by the index among the target's tensors and that piece's inputs."""


class Emitter:
    """Hands over each of the target's gradients as soon as backward has it."""

    def __init__(self, held: Sequence[Tensor], keys: Sequence[int | None]) -> None:
        self.keys = keys
        self._tensors = {id(tensor): (tensor, key) for tensor, key in zip(held, keys, strict=True) if key is not None}
        self._waiting: dict[int, tuple[Tensor, int]] = {}
        self._emit: Emit | None = None
        # Held weakly, since the collector does not see a cycle through these hooks.
        finished = weakref.WeakMethod(self._finished)
        for tensor, _ in self._tensors.values():
            tensor.register_post_accumulate_grad_hook(lambda tensor: (method := finished()) and method(tensor))

    def _finished(self, tensor: Tensor) -> None:
        gradient = internals.gradient(tensor)
        if self._emit and gradient is not None and (entry := self._waiting.pop(id(tensor), None)):
            internals.set_gradient(tensor, None)
            self._emit(entry[1], gradient)

    @contextlib.contextmanager
    def emitting(self, emit: Emit, *, at_once: bool) -> Iterator[None]:
        self._waiting, self._emit = dict(self._tensors), emit if at_once else None
        try:
            yield
            self._emit = emit
            for tensor, _ in reversed(list(self._waiting.values())):
                self._finished(tensor)
        finally:
            self._emit = None


class Activations:
    """Of one piece it holds the graph. Of several, it holds only the moment from which to run each again."""

    def __init__(
        self, machine: Machine, emitter: Emitter, imported: Mapping[str, Any], conditions: Conditions, live: Live
    ) -> None:
        self.pieces: Sequence[Piece] = ()
        self.held: Computed | Moment | None = None
        self.reentrant = False
        self.early = conditions.guess and Early(conditions.guess)
        """While a backward from guessed seeds is to come, under way, or waiting to be used."""
        self.early_span: tuple[float, float] | None = None
        self._machine, self._emitter, self._imported = machine, emitter, imported
        self._conditions, self._live = conditions, live
        self._waiting: dict[int, Tensor] = {}
        self._found: Found = {}
        self._onward: Emit | None = None
        self._running = False
        self._error: Exception | None = None

    @contextlib.contextmanager
    def _gradients(self, emit: Emit, *, at_once: bool) -> Iterator[Found]:
        """Afterwards the mapping has those that were not emitted."""
        held, found = self._machine.tensors, Found()
        leaves = {(0, index): tensor for index, tensor in enumerate(held)}
        for number, piece in enumerate(self.pieces):
            leaves |= {(number, len(held) + index): each for index, each in enumerate(piece.inputs)}
        try:
            with importable(self._imported), self._emitter.emitting(emit, at_once=at_once):
                yield found
            # A gradient that is still on a held tensor came from a nested backward, after its first part had gone.
            for place, leaf in leaves.items():
                if (gradient := internals.gradient(leaf)) is not None:
                    found[place] = gradient
        finally:
            for leaf in leaves.values():
                internals.set_gradient(leaf, None)

    # Ahead of the script

    @contextlib.contextmanager
    def beside_forward(self) -> Iterator[None]:
        """Around the forward of several pieces, each of which `goes_backward` while its graph is there."""
        with self._gradients(self._waiting.__setitem__, at_once=False) as self._found:
            yield
        if not self.early:
            self._waiting, self._found = {}, {}

    def goes_backward(self, piece: Piece, computed: Computed, *, retain: bool) -> None:
        """An error here is left for the true backward to raise again."""
        early, gather, self._live.gather = self.early, self._live.gather, _no_exchange
        try:
            seeds = early and early.seeds(piece.place, computed.tensors, runs_python=computed.tracer.runs_in_backward)
            if seeds:
                with self._machine.as_it_left(computed):
                    self._machine.backward(computed, seeds, self._conditions, retain=retain)
            else:
                self.early = None
        except Exception as error:
            self.early, self._error = None, error if self._onward else None
        finally:
            self._live.gather = gather

    def run_early(self, between: Callable[[], None]) -> None:
        """Of one piece, whose graph stays for a wrong guess. `between` gradients may raise, or begin `backward`."""
        assert isinstance(self.held, Computed)

        def emit(key: int, gradient: Tensor) -> None:
            if self._onward:
                self._onward(key, gradient)
            elif self.early:
                self._waiting[key] = gradient
                if self._running:
                    between()

        self.early_span, self._running = (began := time.perf_counter(), began), True
        with self._gradients(emit, at_once=not self.reentrant) as self._found:
            self.goes_backward(self.pieces[0], self.held, retain=True)
            self._running = False
        self.early_span = began, time.perf_counter()
        if not self.early:
            self._waiting, self._found = {}, {}

    def factor(self, seeds: Sequence[Seeds]) -> float | None:
        """For the gradients of the guess, if they can serve."""
        return self.early.factor(seeds) if self.early else None

    # When it asks

    def backward(
        self, seeds: Sequence[Seeds], emit: Emit, gather: Gather, *, retain: bool
    ) -> Generator[None, None, Found]:
        """It yields for as long as an early backward is still under way."""
        self._live.gather = gather
        if (factor := self.factor(seeds)) is not None:
            return (yield from self._take_over(emit, factor))
        self.early, self.early_span, self._waiting, self._found = None, None, {}, {}
        with self._gradients(emit, at_once=isinstance(self.held, Computed) and not self.reentrant) as found:
            for piece, of_piece in zip(self.pieces, seeds, strict=True):
                if of_piece:
                    self._backward(piece, of_piece, retain)
        return found

    def _take_over(self, emit: Emit, factor: float) -> Generator[None, None, Found]:
        self._onward = lambda key, gradient: emit(key, scaled(gradient, factor))
        try:
            for key in list(self._waiting):
                self._onward(key, self._waiting.pop(key))
            while self._running:
                yield
        finally:
            found, error = self._found, self._error
            self.early, self._onward, self._error, self._found = None, None, None, {}
        if error:
            raise error
        return {place: scaled(gradient, factor) for place, gradient in found.items()}

    def _backward(self, piece: Piece, seeds: Seeds, retain: bool) -> None:
        machine, conditions, computed = self._machine, self._conditions, self.held
        with contextlib.ExitStack() as stack:
            if isinstance(computed, Moment):
                stack.enter_context(computed.revisited())
                computed, retain = machine.forward(piece, conditions, Logged(self._live.log)), False
            assert computed
            stack.enter_context(machine.as_it_left(computed))
            machine.backward(computed, seeds, conditions, retain=retain)

    def key_of(self, index: int) -> int | None:
        """None for an input."""
        return self._emitter.keys[index] if index < len(self._emitter.keys) else None


def _no_exchange(*_: Any) -> NoReturn:
    raise Doubt("its backward needs an exchange that the check did not show")


@contextlib.contextmanager
def importable(modules: Mapping[str, Any]) -> Iterator[None]:
    """For a function that imports one of the script's own modules when it runs."""
    former = {name: sys.modules[name] for name in modules if name in sys.modules}
    sys.modules.update(modules)
    try:
        yield
    finally:
        for name in modules:
            sys.modules.pop(name, None)
        sys.modules.update(former)

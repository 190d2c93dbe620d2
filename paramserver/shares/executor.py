"""Computes a worker's shares of one target. This is the only place that unpickles, and only the trusted server's."""

import contextlib
import functools
import io
import pickle  # noqa: TID251
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import msgspec
import torch
from torch import Tensor, nn

from paramserver.protocol.tensors.bundle import Bundle
from paramserver.shares import answers, compute, graphs, packages, randomness, rebuild
from paramserver.shares.compute import Computed, Conditions, Machine, Piece
from paramserver.shares.doubt import Doubt, refuse_past_limits
from paramserver.shares.following.exchange import Exchange, Gather, Live, Logged, in_turn
from paramserver.shares.object_snapshot import Snapshot, replace_everywhere
from paramserver.shares.reachable import State


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, tables: Mapping[str, Sequence[Any]]) -> None:
        super().__init__(file)
        self._tables = tables

    def persistent_load(self, reference: tuple[str, int]) -> Any:
        return self._tables[reference[0]][reference[1]]


@contextlib.contextmanager
def _naming_what_is_missing(header: rebuild.Header) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        advice = packages.how_to_install(error.name or "", header.packages)
        raise ModuleNotFoundError(f"it lacks the module {error.name}. {advice}", name=error.name) from error


class Executor:
    def __init__(self, code: bytes, tensors: Mapping[int, Tensor], device: torch.device) -> None:
        """It reads no tensor's values. The target's tensors are other objects on the same memory."""
        file = io.BytesIO(code)
        self._header: rebuild.Header = pickle.load(file)
        self._device = device
        held = [rebuild.tensor(each, tensors[each.key]) for each in self._header.tensors]
        self._tables: dict[str, Sequence[Any]] = {"held": held, "device": [device], "generator": randomness.GLOBALS}
        with _naming_what_is_missing(self._header):
            contents: rebuild.Contents = _Unpickler(file, self._tables).load()
        self._tables["shared"], self._imported = contents.shared, contents.imported
        for tensor, attributes in contents.attributes:
            vars(tensor).update(attributes)
        state = State(contents.roots)
        state.left_out = [(vars(owner), key, name) for owner, key, name in contents.left_out]
        self._remap_devices(state)
        rebuild.register_models(state.modules)
        self._machine = Machine(state, held, contents.generators, device)
        self._at_rest = Snapshot(state)
        """Every share leaves the target as it found it."""
        self._emitter = _Emitter(held, [each.gradient_key for each in self._header.tensors])

    def forward(self, request: Bundle, gather: Gather) -> tuple[Bundle, "Activations | None"]:
        file = io.BytesIO(request.description)
        asked: rebuild.Request = pickle.load(file)
        conditions, machine, given = asked.conditions, self._machine, iter(request.tensors)
        pieces = [self._piece(file, at, n, [(next(given), each) for each in inputs]) for at, n, inputs in asked.pieces]
        trains, several = conditions.modes.gradients and not conditions.purpose, len(pieces) > 1
        moment = machine.moment(self._at_rest) if several and trains else None
        live, reentrant = Live(gather), False

        def compute_piece(piece: Piece, exchange: Exchange) -> Computed:
            nonlocal reentrant
            computed = machine.forward(piece, conditions, exchange, self._at_rest)
            if trains:
                reach = graphs.reach(computed.tensors, [*machine.tensors, *piece.inputs])
                computed.answer.reached, reentrant = reach.indices, reentrant or reach.reentrant
            return Computed(computed.answer, [each.detach() for each in computed.tensors]) if several else computed

        try:
            with _importable(self._imported), _naming_what_is_missing(self._header):
                if conditions.purpose:
                    results = [machine.trial(pieces[0], conditions, [*machine.tensors, *pieces[0].inputs])]
                elif several:
                    results = in_turn([functools.partial(compute_piece, each) for each in pieces], gather, live.log)
                else:
                    results = [compute_piece(pieces[0], live)]
            tensors = [each.detach().resolve_conj() for computed in results for each in computed.tensors]
            refuse_past_limits("its output", tensors)
        except Doubt as doubt:
            return Bundle(msgspec.msgpack.encode(answers.Reply([], (doubt.cause, doubt.remedy))), []), None
        for computed in results:
            computed.answer.tensors = len(computed.tensors)
        reply = answers.Reply([computed.answer for computed in results], device_type=self._device.type)
        if conditions.purpose:
            reply.versions = packages.differences(self._header.packages)
        bundle = Bundle(msgspec.msgpack.encode(reply), tensors)
        if not trains:
            return bundle, None
        held = moment or results[0]
        return bundle, Activations(self, conditions, pieces, held, live, early=not (reentrant or several))

    def _piece(self, file: io.BytesIO, place: int, size: int, given: Sequence[tuple[Tensor, rebuild.Input]]) -> Piece:
        inputs = []
        for tensor, how in given:
            moved = (tensor if how.stays_on_cpu else tensor.to(self._device)).data
            made = nn.Parameter(moved, False) if how.is_parameter else moved
            inputs.append(made.requires_grad_(how.differentiable))
        arguments = State(_Unpickler(file, self._tables | {"input": inputs}).load(), self._machine.state.names)
        self._remap_devices(arguments)
        return Piece(place, size, arguments, inputs, [how.tag for _, how in given])

    def _remap_devices(self, state: State) -> None:
        if (servers := self._header.device_type) != self._device.type:
            replace_everywhere(state, str, functools.partial(rebuild.on_device, servers=servers, device=self._device))


class _Emitter:
    """Hands over each of the target's gradients as soon as backward has it."""

    def __init__(self, held: Sequence[Tensor], keys: Sequence[int | None]) -> None:
        self._tensors = {id(tensor): (tensor, key) for tensor, key in zip(held, keys, strict=True) if key is not None}
        self._waiting: dict[int, tuple[Tensor, int]] = {}
        self._emit: Callable[[int, Tensor], None] | None = None
        # Held weakly, since the collector does not see a cycle through these hooks.
        finished = weakref.WeakMethod(self._finished)
        for tensor, _ in self._tensors.values():
            tensor.register_post_accumulate_grad_hook(lambda tensor: (method := finished()) and method(tensor))

    def _finished(self, tensor: Tensor) -> None:
        if self._emit and (gradient := tensor.grad) is not None and (entry := self._waiting.pop(id(tensor), None)):
            tensor.grad = None
            self._emit(entry[1], gradient)

    @contextlib.contextmanager
    def emitting(self, emit: Callable[[int, Tensor], None], *, early: bool) -> Iterator[None]:
        self._waiting, self._emit = dict(self._tensors), emit if early else None
        try:
            yield
            self._emit = emit
            for tensor, _ in reversed(list(self._waiting.values())):
                self._finished(tensor)
        finally:
            self._emit = None


class Activations:
    def __init__(
        self,
        executor: Executor,
        conditions: Conditions,
        pieces: Sequence[Piece],
        held: Computed | compute.Moment,
        live: Live,
        *,
        early: bool,
    ) -> None:
        """Of several pieces it holds only the moment from which to run each again."""
        self._machine, self._imported = executor._machine, executor._imported
        self._emitter = executor._emitter
        self._conditions, self._pieces, self._held = conditions, pieces, held
        self._live, self._early = live, early

    def backward(self, seeds: Bundle, emit: Callable[[int, Tensor], None], gather: Gather) -> Bundle:
        self._live.gather = gather
        asked = msgspec.msgpack.decode(seeds.description, type=answers.Places)
        held = self._machine.tensors
        inputs = [each for piece in self._pieces for each in piece.inputs]
        with _importable(self._imported), _cleared([*held, *inputs]):
            with self._emitter.emitting(emit, early=self._early):
                for number in range(len(self._pieces)):
                    places = zip(asked.places, seeds.tensors, strict=True)
                    if of_piece := {index: seed for (piece, index), seed in places if piece == number}:
                        self._backward(number, of_piece, asked.retain)
            # A gradient that is still on a held tensor came from a nested backward, after its first part had gone.
            found = {(0, index): tensor.grad for index, tensor in enumerate(held)}
            for number, piece in enumerate(self._pieces):
                found |= {(number, len(held) + index): each.grad for index, each in enumerate(piece.inputs)}
        dense = {place: each.to_dense().resolve_conj() for place, each in found.items() if each is not None}
        return Bundle(msgspec.msgpack.encode(answers.Places(list(dense))), list(dense.values()))

    def _backward(self, number: int, seeds: Mapping[int, Tensor], retain: bool) -> None:
        machine, conditions = self._machine, self._conditions
        with contextlib.ExitStack() as stack:
            if not isinstance(computed := self._held, Computed):
                stack.enter_context(computed.revisited())
                computed, retain = machine.forward(self._pieces[number], conditions, Logged(self._live.log)), False
            stack.enter_context(machine.as_it_left(computed))
            machine.backward(computed, seeds, conditions, retain=retain)


@contextlib.contextmanager
def _cleared(leaves: Sequence[Tensor]) -> Iterator[None]:
    try:
        yield
    finally:
        for leaf in leaves:
            leaf.grad = None


@contextlib.contextmanager
def _importable(modules: Mapping[str, Any]) -> Iterator[None]:
    """For a function that imports one of the script's own modules when it runs."""
    former = {name: sys.modules[name] for name in modules if name in sys.modules}
    sys.modules.update(modules)
    try:
        yield
    finally:
        for name in modules:
            sys.modules.pop(name, None)
        sys.modules.update(former)

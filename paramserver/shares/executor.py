"""Computes a worker's shares of one target. This is the only place that unpickles, and only the trusted server's."""

import contextlib
import functools
import importlib
import io
import pickle  # noqa: TID251
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
import torch
from torch import Tensor, nn

from paramserver.protocol.tensors import devices
from paramserver.protocol.tensors.bundle import Bundle
from paramserver.shares import answers, graphs, packages, randomness, rebuild, withholding
from paramserver.shares.activations import Activations, Emitter, importable
from paramserver.shares.compute import Computed, Machine, Piece
from paramserver.shares.doubt import Doubt, refuse_past_limits
from paramserver.shares.following.exchange import Exchange, Gather, Live, in_turn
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


def import_packages(code: bytes) -> list[str]:
    """Those that a target cannot be unpickled without. Returns how their versions differ from the server's."""
    header: rebuild.Header = pickle.loads(code)
    try:
        with _naming_what_is_missing(header):
            for name in header.modules:
                importlib.import_module(name)
    except ImportError as error:
        raise type(error)("; ".join([str(error), *packages.differences(header.packages)])) from error
    return packages.differences(header.packages)


class Executor:
    def __init__(self, code: bytes, tensors: Mapping[int, Tensor], device: torch.device) -> None:
        """It reads no tensor's values. The target's tensors are other objects on the same memory."""
        file = io.BytesIO(code)
        self._header: rebuild.Header = pickle.load(file)
        self._device = device
        held = [rebuild.tensor(each, tensors[each.key]) for each in self._header.tensors]
        self._homes = [(each, each.data) for each in held]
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
        self._machine.written_for = self._header.device_type
        self._at_rest = Snapshot(state)
        """Every share leaves the target as it found it."""
        self._emitter = Emitter(held, [each.gradient_key for each in self._header.tensors])

    def forward(self, request: Bundle, gather: Gather) -> tuple[Bundle, Activations | None]:
        file = io.BytesIO(request.description)
        asked: rebuild.Request = pickle.load(file)
        asked.precision.apply()
        self._bring_home()
        conditions, machine, given = asked.conditions, self._machine, iter(request.tensors)
        pieces = [self._piece(file, at, n, [(next(given), each) for each in inputs]) for at, n, inputs in asked.pieces]
        if unlike := devices.stream_of(self._device) != self._header.stream:
            conditions = conditions._replace(drawn_on_cpu=frozenset(piece.place for piece in pieces))
        trains, several = conditions.modes.gradients and not conditions.purpose, len(pieces) > 1
        live = Live(gather)
        kept = Activations(machine, self._emitter, self._imported, conditions, live)
        kept.pieces, kept.held = pieces, machine.moment(self._at_rest) if several and trains else None

        def compute_piece(piece: Piece, exchange: Exchange) -> Computed:
            computed = machine.forward(piece, conditions, exchange, self._at_rest)
            for name in computed.variables if conditions.whole else ():
                raise Doubt(f"it reads the environment variable {name} for the first time")
            if trains:
                reach = graphs.reach(computed.tensors, [*machine.tensors, *piece.inputs])
                computed.answer.reached, kept.reentrant = reach.indices, kept.reentrant or reach.reentrant
                if several:
                    kept.goes_backward(piece, computed, retain=computed.tracer.met_a_graph)
                else:
                    kept.held = computed
            sent = withholding.excerpted([each.detach() for each in computed.tensors], computed.answer.withheld)
            return Computed(computed.answer, sent)

        try:
            with importable(self._imported), _naming_what_is_missing(self._header):
                if conditions.purpose:
                    results = [machine.trial(pieces[0], conditions, [*machine.tensors, *pieces[0].inputs])]
                elif several:
                    with kept.beside_forward():
                        results = in_turn([functools.partial(compute_piece, each) for each in pieces], gather, live.log)
                else:
                    results = [compute_piece(pieces[0], live)]
            tensors = [each.detach().resolve_conj() for computed in results for each in computed.tensors]
            refuse_past_limits("its output", tensors)
        except Doubt as doubt:
            return Bundle(msgspec.msgpack.encode(answers.Reply([], (doubt.cause, doubt.remedy))), []), None
        for computed in results:
            computed.answer.tensors = len(computed.tensors)
        reply = answers.Reply(
            [computed.answer for computed in results], device_type=self._device.type, draws_on_cpu=unlike
        )
        if conditions.purpose:
            reply.versions = packages.differences(self._header.packages)
        return Bundle(msgspec.msgpack.encode(reply), tensors), kept if trains else None

    def _bring_home(self) -> None:
        """New weights are written to the engine's memory. cuDNN's `flatten_parameters` moves a tensor elsewhere."""
        for tensor, home in self._homes:
            if tensor.data_ptr() != home.data_ptr():
                tensor.data = home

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

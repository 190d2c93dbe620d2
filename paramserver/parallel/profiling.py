"""Times a module's submodules in one plain call, and notes what passes in and out of each."""

import bisect
import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from paramserver.core.forecast import CallCost
from paramserver.core.parts import Profile
from paramserver.core.planner import Demand, Plan, Planner
from paramserver.core.work import SERVER
from paramserver.parallel import submodules
from paramserver.parallel.stopwatch import Stopwatch
from paramserver.protocol.codecs import coding, schemes
from paramserver.protocol.tensors import devices, internals
from paramserver.shares import trees
from paramserver.shares.compute import device_of, version
from paramserver.shares.reachable import State
from paramserver.shares.watch import is_dense

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_WAITING = 4
"""Calls that may go backward together, as the sentences of a pair do."""


@dataclass(eq=False)
class _Node:
    path: str
    module: Any
    """Or a function, at the root."""
    in_a_row: bool
    children: dict[int, "_Node"] = field(default_factory=dict)
    calls: int = 0
    inner_calls: int = 0
    seconds: float = 0.0
    samples: int = 0
    inputs: int = 0
    outputs: int = 0
    input_gradients: int = 0
    output_gradients: int = 0
    barred: bool = False
    places: list[tuple[int, int]] = field(default_factory=list)
    """Where each call begins and ends among the graph's nodes."""


def _tensors(value: Any) -> list[Tensor]:
    found = {id(each): each for each in trees.leaves(value, fields=True) if type(each) is Tensor and is_dense(each)}
    return list(found.values())


def dimension_of(arguments: Any, sizes: Container[int]) -> int:
    """Of the batch in a part's arguments, given what the module's may be. A sequence may come first."""
    first = next((each for each in _tensors(arguments) if each.ndim), None)
    return int(first is not None and first.ndim == 3 and first.shape[0] not in sizes and first.shape[1] in sizes)


class Profiles:
    """Of the plain calls of one kind. Each is complete once its backward has been timed."""

    def __init__(self, target: Any, *, with_parts: bool = True) -> None:
        self.seconds = 0.0
        """That profiling itself has taken."""
        self._target, self._with_parts = target, with_parts
        self._pending: list[tuple[_Profiler, Planner]] = []

    def take(self, plain: Callable[[], Any], arguments: Arguments, sizes: Sequence[int]) -> Any:
        device = device_of([*_tensors(arguments), *_held(self._target)])
        began, profiler = devices.now(device), _Profiler(self._target, sizes, device, with_parts=self._with_parts)
        output, planner, stopwatch = profiler.run(plain, arguments), Planner(2, server=True), Stopwatch(device)
        stopwatch.plan(planner, Plan(Demand(1, 1), {SERVER: 1}))
        stopwatch.forward_done(output, arguments, lambda note: note())
        self._pending.append((profiler, planner))
        self.seconds += time.perf_counter() - began - profiler.root.seconds
        return output

    def hand_over(self, take: Callable[[Profile], None], *, at_once: bool = False) -> None:
        """Those that are complete, or have waited for long. Without its time, a backward is guessed."""
        began = time.perf_counter()
        for each in list(self._pending):
            profiler, planner = each
            if at_once or planner.own_pace or not profiler.root.output_gradients or len(self._pending) > _WAITING:
                self._pending.remove(each)
                take(profiler.profile(planner.own_pace))
        self.seconds += time.perf_counter() - began


def arguments_of_parts(
    module: nn.Module, plain: Callable[[], Any], arguments: Arguments
) -> tuple[Any, dict[str, Arguments]]:
    """The output of a plain call, and the arguments of each submodule's first call in it, by its path."""
    profiler = _Profiler(module, [1], torch.device("cpu"), with_parts=True)
    profiler.arguments = {}
    return profiler.run(plain, arguments), profiler.arguments


class _Profiler:
    def __init__(self, target: Any, sizes: Sequence[int], device: torch.device, *, with_parts: bool) -> None:
        self._device = device
        self.arguments: dict[str, Arguments] | None = None
        self._with_parts = with_parts and isinstance(target, nn.Module)
        self.root = _Node("", target, self._with_parts and submodules.is_a_row(target))
        self._stack, self._thread = [self.root], threading.get_ident()
        self._sizes, self._noting, self._trains = sizes, 0.0, torch.is_grad_enabled()
        self._stamps: dict[int, float] = {}
        """When backward reached each submodule's output, by its place in the graph."""
        self._several: list[tuple[_Node, list[weakref.ref[Tensor]]]] = []
        self._given: list[tuple[_Node, list[weakref.ref[Tensor]], list[int]]] = []

    def run(self, plain: Callable[[], Any], arguments: Arguments) -> Any:
        with contextlib.ExitStack() as stack:
            for path, module in list(submodules.reachable(self.root.module)) if self._with_parts else ():
                call = partial(
                    self._call, partial(_Node, path, module, submodules.is_a_row(module)), submodules.call_of(module)
                )
                stack.enter_context(submodules.called_through(module, call))
            output = self._timed(self.root, lambda *_, **__: plain(), *arguments)
        # A replay for a lost worker needs a part's arguments as they were.
        for node, tensors, old in self._given[1:]:
            node.barred |= any(
                (each := ref()) is not None and version(each) != was for ref, was in zip(tensors, old, strict=True)
            )
        # Where one output comes from another, the model must not ask for the gradient between them.
        for node, tensors in self._several:
            alive = (each for ref in tensors if (each := ref()) is not None)
            node.barred |= bool(self._stamps) or any(t.retains_grad or internals.backward_hooks(t) for t in alive)
        self._given, self._several, self.root.barred = [], [], False
        self._stamps.clear()
        return output

    def _call(self, new: Callable[[], _Node], inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or threading.get_ident() != self._thread:
            return inner(*args, **kwargs)
        parent = self._stack[-1]
        key = parent.inner_calls % len(parent.module) if parent.in_a_row else id(new)
        parent.inner_calls += 1
        if key not in parent.children:
            parent.children[key] = new()
        self._stack.append(node := parent.children[key])
        try:
            return self._timed(node, inner, args, kwargs)
        finally:
            self._stack.pop()

    def _timed(self, node: _Node, inner: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        devices.synchronize([self._device])
        with self._aside():
            inputs = _tensors((args, kwargs))
            dim, first = dimension_of(inputs, self._sizes), next((each for each in inputs if each.ndim), None)
            node.samples += self._sizes[0] if node is self.root else 0 if first is None else first.shape[dim]
            node.inputs += sum(each.nbytes for each in inputs)
            node.input_gradients += sum(each.nbytes for each in inputs if each.requires_grad)
            node.barred |= bool(internals.under_saved_tensor_hooks()) or internals.in_autograd_function()
            self._given.append((node, list(map(weakref.ref, inputs)), list(map(version, inputs))))
            if self.arguments is not None:
                self.arguments.setdefault(node.path, trees.mapped((args, kwargs), lambda leaf: leaf))
        began, noting, place = time.perf_counter(), self._noting, internals.next_place_in_graph()
        output = inner(*args, **kwargs)
        node.seconds, node.calls = (
            node.seconds + devices.now(self._device) - began - (self._noting - noting),
            node.calls + 1,
        )
        with self._aside():
            outputs = [each for each in _tensors(output) if not any(each is given for given in inputs)] or inputs[:1]
            if len(differentiable := [weakref.ref(each) for each in outputs if each.requires_grad]) > 1:
                self._several.append((node, differentiable))
            # Beside a loss, large outputs are seldom read.
            outputs = [each for each in outputs if not each.ndim and each.is_floating_point()] or outputs
            node.places.append((place, internals.next_place_in_graph()))
            for made in {each.grad_fn for each in outputs if each.grad_fn}:
                made.register_prehook(partial(_stamp, self._stamps, self._device, internals.place_in_graph(made)))
            node.outputs += sum(each.nbytes for each in outputs)
            node.output_gradients += sum(each.nbytes for each in outputs if each.requires_grad and self._trains)
        return output

    @contextlib.contextmanager
    def _aside(self) -> Iterator[None]:
        began = time.perf_counter()
        with internals.no_function_modes(), internals.no_subclass_functions():
            yield
        self._noting += time.perf_counter() - began

    def profile(self, backward: float | None) -> Profile:
        """Given the seconds of the whole call's backward, if they are known."""
        if not (backward and self._stamps):
            return _profile(self.root, _guessed_backward, _Sizes())
        places = sorted(self._stamps)
        end = min(self._stamps.values()) + backward

        def below(place: int) -> float:
            """Backward goes down through the places."""
            at = bisect.bisect_left(places, place)
            return min(end, self._stamps[places[at - 1]]) if at else end

        def timed(node: _Node) -> float:
            return backward if node is self.root else max(0.0, sum(below(a) - below(b) for a, b in node.places))

        return _profile(self.root, timed, _Sizes())


def _stamp(stamps: dict[int, float], device: torch.device, place: int, _: Any) -> None:
    stamps.setdefault(place, devices.now(device))


def _held(target: Any, *, recurse: bool = True) -> list[Tensor]:
    if not isinstance(target, nn.Module):
        return list(filter(is_dense, State({"": target}).tensors))
    return [
        each for each in (*target.parameters(recurse), *target.buffers(recurse)) if not is_lazy(each) and is_dense(each)
    ]


def _guessed_backward(node: _Node) -> float:
    """A layer takes about as long for its weights' gradient as for forward, and as long again for its input's."""
    own = max(0.0, node.seconds - sum(each.seconds for each in node.children.values()))
    trained = any(each.requires_grad for each in _held(node.module, recurse=False))
    own *= max(1, trained + bool(node.input_gradients)) * bool(node.output_gradients)
    return own + sum(map(_guessed_backward, node.children.values()))


class _Sizes(dict[tuple[Any, ...], int]):
    """Of a gradient under the strongest codec, by its shape and dtype."""

    def __missing__(self, like: tuple[Any, ...]) -> int:
        spec = schemes.scheme(schemes.AUTO_CANDIDATES[-1], local=False).up
        return self.setdefault(like, coding.wire_bytes(spec, *like))


def _profile(node: _Node, backward: Callable[[_Node], float], sizes: Mapping[tuple[Any, ...], int]) -> Profile:
    children = [_profile(each, backward, sizes) for each in node.children.values() if each.calls]
    calls, module = node.calls, node.module
    held = _held(module)
    trained = [each for each in held if each.requires_grad and node.output_gradients]
    work = CallCost(
        samples=node.samples // calls,
        forward=node.seconds / calls,
        backward=backward(node) / calls,
        modules=1 + sum(each.calls * each.work.modules for each in children) // calls,
        exchanges=submodules.normalizes(module) + sum(each.calls * each.work.exchanges for each in children) // calls,
        held=sum(each.nbytes for each in held),
        trained=sum(each.nbytes for each in trained),
        compressed=sum(sizes[tuple(each.shape), each.dtype] for each in trained),
        inputs=node.inputs / calls,
        outputs=node.outputs / calls,
        gradients=(node.input_gradients + node.output_gradients) / calls,
    )
    in_a_row = node.in_a_row and len(children) == len(module)
    return Profile(node.path, work, calls, children, in_a_row, node.barred)

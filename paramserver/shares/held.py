"""A target as it is now: what it holds, whether that has changed, and the program that workers get."""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from paramserver.protocol.tensors import internals
from paramserver.shares import compute, graphs, pickling
from paramserver.shares.compute import Machine, Piece
from paramserver.shares.doubt import Doubt, Feasible, Unready
from paramserver.shares.object_snapshot import Snapshot, substituted
from paramserver.shares.program import Program
from paramserver.shares.reachable import State
from paramserver.shares.tensor_keys import TensorKeys
from paramserver.shares.watch import BACKWARD_HOOKS

_TRAITS: tuple[Any, ...] = (Tensor.data_ptr, Tensor.stride, *map(attrgetter, ("shape", "dtype", "requires_grad")))
_EXCERPT = 256
DATA_SET = 32 << 20
"""Bytes."""


class Held:
    def __init__(self, roots: dict[str, Any], device: torch.device, lock: threading.RLock) -> None:
        """`device` is the arguments', for a target that holds no tensor. Every call of the target takes `lock`."""
        self.lock = lock
        self.state = state = State(roots)
        if any(map(is_lazy, state.tensors)):
            raise Unready("a lazy module had yet to make its parameters")
        self._odd = [tensor for tensor in state.tensors if not pickling.travels(tensor)]
        # Buffers come first, since a share reads them before it begins.
        self.tensors = sorted(filter(pickling.travels, state.tensors), key=lambda each: isinstance(each, nn.Parameter))
        self.parameters = [each for each in self.tensors if isinstance(each, nn.Parameter)]
        self.device = compute.device_of(self.tensors, device)
        self.machine = Machine(state, self.tensors, state.generators, self.device)
        self.snapshot = Snapshot(state)
        self._layouts = self._layouts_now()
        self.differentiable = [tensor.requires_grad for tensor in self.tensors]
        self.trained_bytes = sum(each.nbytes for each in self.tensors if each.requires_grad)
        self.addresses: list[int] = []
        self._starts: list[memoryview] = []
        self.keys: TensorKeys | None = None
        self.references: pickling.References = {}
        self._program: Program | Doubt | None = None

    def _layouts_now(self) -> list[Any]:
        return [*(list(map(trait, self.tensors)) for trait in _TRAITS), compute.versions(self._odd)]

    def is_current(self, roots: dict[str, Any]) -> bool:
        same = list(map(id, roots.values())) == list(map(id, self.state.roots.values()))
        return same and self.snapshot.holds_all() and self._layouts == self._layouts_now()

    def versions(self) -> list[int]:
        return compute.versions(self.parameters)

    def excerpts(self) -> list[bytes]:
        """The first bytes of each parameter. Reading those on another device would mean waiting for it."""
        if (addresses := list(map(Tensor.data_ptr, self.parameters))) != self.addresses:
            self.addresses = addresses
            sizes = [min(p.nbytes, _EXCERPT) if p.is_cpu and p.is_contiguous() else 0 for p in self.parameters]
            self._starts = [
                memoryview((ctypes.c_char * n).from_address(at)) for n, at in zip(sizes, addresses, strict=True)
            ]
        return list(map(memoryview.tobytes, self._starts))

    def changed_since(self, excerpts: list[bytes]) -> list[int]:
        """The places of the trained parameters whose first bytes are no longer these."""
        if (now := self.excerpts()) == excerpts:
            return []
        states = enumerate(zip(self.parameters, now, excerpts, strict=True))
        return [at for at, (each, new, old) in states if new != old and each.requires_grad]

    def keys_of(self, tensors: Sequence[Tensor]) -> set[int]:
        if self.keys is None:
            return set()
        wanted = set(map(id, tensors))
        return {held.key for tensor, held in zip(self.tensors, self.keys.held, strict=True) if id(tensor) in wanted}

    def has_the_tensors_of(self, other: "Held") -> bool:
        return list(map(id, self.tensors)) == list(map(id, other.tensors))

    @functools.cached_property
    def _hooked(self) -> nn.Module | None:
        return next(filter(internals.has_backward_hooks, self.state.modules), None)

    def refuse_what_cannot_be_shared(self) -> None:
        names = self.state.names
        if self._hooked is not None:
            raise Doubt(
                f"{names[id(self._hooked)]} has a backward hook, which must see the whole batch", BACKWARD_HOOKS
            )
        if any(internals.GLOBAL_MODULE_HOOKS):
            raise Doubt(
                "a hook is registered for all modules", Feasible("Remove it, or register it on the target's modules.")
            )
        for iterator in self.state.iterators:
            raise Doubt(f"it holds the iterator {names[id(iterator)]}", "Take from it outside the target.")

    def program(self, target: int, name: str, replaced: TensorKeys | None) -> Program:
        if self._program is None:
            self.keys = keys = self.keys or TensorKeys(self.tensors, target, replaced)
            try:
                code, self.references = pickling.target(self.state, self.tensors, keys.held, self.device)
                self._program = Program(target, name, code, keys.sent, keys.differentiable, self._in_main_memory(keys))
            except Doubt as doubt:
                self._program = Doubt(doubt.cause, doubt.remedy)
        if isinstance(self._program, Doubt):
            raise Doubt(self._program.cause, self._program.remedy)
        return self._program

    def _in_main_memory(self, keys: TensorKeys) -> tuple[int, ...]:
        """What the script has kept off its own GPU. If it has none, what looks like a data set."""
        of_the_model = self.keys_of([*self.parameters, *self.machine.buffers().values()]) | keys.differentiable.keys()
        return tuple(
            key
            for key, tensor in keys.sent.items()
            if tensor.is_cpu and (self.device.type != "cpu" or (tensor.nbytes > DATA_SET and key not in of_the_model))
        )

    @contextlib.contextmanager
    def isolated(self, piece: Piece, gate: "Gate | None" = None) -> Iterator[tuple[Piece, list[Tensor]]]:
        """Yields the piece, and the target's tensors followed by its inputs, so that backward ends at each of those.

        One that was computed from another has a stand-in. Through a `gate`, it stays differentiable in the real one.
        """
        tensors = [*self.tensors, *piece.inputs]
        with torch.inference_mode(False), torch.enable_grad():
            new = {id(each): _stand_in(each, gate) for each in tensors if each.grad_fn is not None}

        def replace(value: Any) -> Any:
            return new.get(id(value), value)

        leaves, machine = list(map(replace, tensors)), self.machine
        with contextlib.ExitStack() as stack:
            if not new.keys().isdisjoint(map(id, self.tensors)):
                stack.enter_context(substituted(self.state, Tensor, replace))
                stack.callback(setattr, machine, "numbers", machine.numbers)
                machine.numbers = machine.numbers | {id(leaves[at]): at for at in range(len(self.tensors))}
            if new:
                stack.enter_context(substituted(piece.arguments, Tensor, replace))
            yield piece._replace(inputs=leaves[len(self.tensors) :]), leaves


class Gate:
    """Shut while a replay's own gradients are taken, so that no path counts twice."""

    open = False


class _Gated(graphs.Ours):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, gate: Gate) -> Tensor:
        ctx.gate = gate
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None]:
        return gradient if ctx.gate.open else None, None


def _stand_in(tensor: Tensor, gate: Gate | None) -> Tensor:
    made: Tensor = _Gated.apply(tensor, gate) if gate else tensor.detach().requires_grad_()
    vars(made).update(vars(tensor))
    return made

"""A target as it is now: what it holds, whether that has changed, and the program that workers get."""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Iterator, Sequence
from itertools import compress
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from paramserver.protocol.tensors import internals
from paramserver.shares import compute, pickling, randomness
from paramserver.shares.compute import Machine
from paramserver.shares.doubt import Doubt
from paramserver.shares.object_snapshot import Snapshot, substituted
from paramserver.shares.program import Program
from paramserver.shares.reachable import State
from paramserver.shares.tensor_keys import TensorKeys
from paramserver.shares.watch import BACKWARD_HOOKS

_TRAITS: tuple[Any, ...] = (Tensor.data_ptr, Tensor.stride, *map(attrgetter, ("shape", "dtype", "requires_grad")))
_EXCERPT = 16


class Unready(Doubt):
    """Nothing is wrong, so it is neither a warning nor an error under `strict`."""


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
        self.device = next((each.device for each in self.tensors if each.device.type != "cpu"), device)
        self.machine = Machine(state, self.tensors, state.generators, self.device)
        self.snapshot = Snapshot(state)
        self._layouts = self._layouts_now()
        self.differentiable = [tensor.requires_grad for tensor in self.tensors]
        self.norms = [module for module in state.modules if isinstance(module, internals.BatchNorm)]
        self._addresses: list[int] = []
        self._starts: list[memoryview] = []
        named = {name.partition(".")[0] for name in state.packages}
        self.unnamed_generators = {index for name, index in randomness.BY_PACKAGE.items() if name not in named}
        """The global generators of packages that the script's own code in the target does not mention."""
        self.keys: TensorKeys | None = None
        self.references: pickling.References = {}
        self._program: Program | Doubt | None = None

    def _layouts_now(self) -> list[Any]:
        return [*(list(map(trait, self.tensors)) for trait in _TRAITS), compute.versions(self._odd)]

    def is_current(self, roots: dict[str, Any]) -> bool:
        same = list(map(id, roots.values())) == list(map(id, self.state.roots.values()))
        return same and self.snapshot.holds() and self._layouts == self._layouts_now()

    def versions(self) -> list[int]:
        return compute.versions(self.parameters)

    def excerpts(self) -> list[bytes]:
        """The first bytes of each parameter. Reading those on another device would mean waiting for it."""
        if (addresses := list(map(Tensor.data_ptr, self.parameters))) != self._addresses:
            self._addresses = addresses
            sizes = [min(p.nbytes, _EXCERPT) if p.is_cpu and p.is_contiguous() else 0 for p in self.parameters]
            self._starts = [
                memoryview((ctypes.c_char * n).from_address(at)) for n, at in zip(sizes, addresses, strict=True)
            ]
        return list(map(memoryview.tobytes, self._starts))

    def keys_of(self, tensors: Sequence[Tensor]) -> set[int]:
        if self.keys is None:
            return set()
        wanted = set(map(id, tensors))
        return {held.key for tensor, held in zip(self.tensors, self.keys.held, strict=True) if id(tensor) in wanted}

    def has_the_tensors_of(self, other: "Held") -> bool:
        return list(map(id, self.tensors)) == list(map(id, other.tensors))

    @functools.cached_property
    def signature(self) -> int:
        """The same while only numbers change, unless one leaves zero or comes to it, as a gate does."""
        contents = self.snapshot.contents
        kinds = list(map(type, contents))
        plain = {kind for kind in set(kinds) if issubclass(kind, str | int | float)}
        values = compress(contents, map(plain.__contains__, kinds))
        traits = (repr(each) if isinstance(each, bool | str) else each == 0 for each in values)
        # An integer that becomes a float is still only a number.
        shape = map(dict.fromkeys(plain).get, kinds, kinds)
        return hash((*traits, *shape, *self.differentiable))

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
            raise Doubt("a hook is registered for all modules", "Remove it, or register it on the target's modules.")
        for iterator in self.state.iterators:
            raise Doubt(f"it holds the iterator {names[id(iterator)]}", "Take from it outside the target.")

    def program(self, target: int, name: str, replaced: TensorKeys | None, *, again: bool) -> Program:
        """With `again`, it is pickled anew if it holds objects whose changes only that shows."""
        if self._program is None or (again and self.state.unwatched):
            self.keys = keys = self.keys or TensorKeys(self.tensors, target, replaced)
            try:
                code, self.references = pickling.target(self.state, self.tensors, keys.held, self.device)
                self._program = Program(target, name, code, keys.sent, keys.differentiable)
            except Doubt as doubt:
                self._program = Doubt(doubt.cause, doubt.remedy)
        if isinstance(self._program, Doubt):
            raise Doubt(self._program.cause, self._program.remedy)
        return self._program

    @contextlib.contextmanager
    def isolated(
        self, arguments: State, inputs: Sequence[Tensor], *, connected: bool = False
    ) -> Iterator[list[Tensor]]:
        """Yields the target's tensors and then `inputs`, with a stand-in for each one that needs a gradient.

        A backward inside it stops at the stand-ins: it fires no hook, changes no `.grad`, and counts no path twice
        where one of these tensors was computed from another. If `connected`, gradients stay differentiable in the
        real tensors.
        """
        tensors = [*self.tensors, *inputs]
        wanted = [*self.differentiable, *(each.requires_grad for each in inputs)]
        with torch.inference_mode(False), torch.enable_grad():
            stand_ins = {
                id(tensor): _stand_in(tensor, connected)
                for tensor, differentiable in zip(tensors, wanted, strict=True)
                if differentiable
            }
        with substituted(self.state, stand_ins), substituted(arguments, stand_ins):
            yield [stand_ins.get(id(tensor), tensor) for tensor in tensors]


def _stand_in(tensor: Tensor, connected: bool) -> Tensor:
    if connected and tensor.requires_grad:
        made = tensor.view_as(tensor)
    else:
        made = nn.Parameter(tensor.detach()) if isinstance(tensor, nn.Parameter) else tensor.detach().requires_grad_()
    vars(made).update(vars(tensor))
    return made

"""Sees each torch call that a target makes, in forward and wherever its Python code runs in backward."""

import contextlib
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from paramserver.protocol.tensors import internals
from paramserver.shares import graphs
from paramserver.shares.doubt import Doubt
from paramserver.shares.following.sites import Locator
from paramserver.shares.following.torch_calls import TorchCall, classify, functions, tensors_in
from paramserver.shares.watch import Watch


class _Running(threading.local):
    tracer: "Tracer | None" = None


running = _Running()


class Tracer(TorchFunctionMode, ABC):
    def __init__(self) -> None:
        super().__init__()
        self.watch: Watch | None = None
        self.held: Mapping[int, int] = {}
        """By its id, the number of each of the target's tensors."""
        self.locator = Locator()
        self.doubt: Doubt | None = None
        """Kept, since the target might catch it."""
        self.current = ""
        """The name of the torch function."""
        self.in_backward = False
        self.runs_in_backward = False
        """Some of the target's code will: an autograd Function, or a checkpointed part."""
        self.met_a_graph = False
        """It used a tensor from some cache, whose graph may be needed again."""
        self.used: tuple[set[int], set[int]] = set(), set()
        """The ids of the tensors that forward used: in what is run only once, and in what backward may run again."""
        self._in_function = True

    @abstractmethod
    def trace(self, call: TorchCall, site: int) -> Any: ...

    def expect(self, seen: set[int]) -> None:
        """The sites that backward may reach."""

    def entering(self, node: Any, gradients: Sequence[Tensor | None]) -> None:
        """The backward of an autograd Function."""

    def leaving(self, gradients: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        return gradients

    def stop(self, doubt: Doubt) -> NoReturn:
        self.doubt = self.doubt or doubt
        raise doubt

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        function = functions.get(func) or classify(func)
        if function.plain or internals.transform():
            return func(*args, **kwargs) if kwargs else func(*args)
        kwargs, checkpointed = kwargs or {}, internals.under_saved_tensor_hooks()
        if self.in_backward:
            if function.name == "backward":
                return self._nested_backward(*args, **kwargs)
            if function.name == "grad" and self._in_function:
                return self._nested_derivatives(*args, **kwargs)
            if not (self._in_function or checkpointed):
                return func(*args, **kwargs)
        elif again := bool(checkpointed or internals.in_autograd_function()):
            self.runs_in_backward = True
        if func is internals.COND:
            # torch would trace both branches, whose operations could not be followed.
            with self:
                return (args[1] if args[0] else args[2])(*args[3])
        self.current = function.name
        try:
            if self.watch and (function.watched or kwargs.get("inplace") or kwargs.get("out") is not None):
                self.watch.inspect(function.name, args, kwargs)
            # Either `Module.to` looks for one that workers lack, or it is a nested backward's, to be passed on.
            if function.name == "get grad":
                return None if self.watch and id(args[0]) in self.held else func(*args)
            call = TorchCall(func, args, kwargs)
            if not self.in_backward:
                self.used[again].update(map(id, call.tensors))
            return self.trace(call, self.locator.here(function.number, function.name))
        except Doubt as doubt:
            self.stop(doubt)

    def foreign(self, func: Any, args: Any, kwargs: Any) -> Any:
        """A call of a function that is not torch's."""
        with internals.no_function_modes():
            return self.__torch_function__(func, (), args, kwargs)

    def run(self, work: Callable[[], Any]) -> Any:
        outer = self.locator.boundary, running.tracer
        self.locator.boundary, running.tracer = sys._getframe(), self
        try:
            with _uncompiled(), self:
                return work()
        finally:
            self.locator.release()
            self.locator.boundary, running.tracer = outer
            if self.doubt:
                raise self.doubt

    def backward(self, outputs: Sequence[Tensor], gradients: Sequence[Tensor], *, retain: bool) -> None:
        """An earlier backward's Doubt does not count against this one."""
        self.in_backward, self.watch, self.doubt = True, None, None
        self._backward(outputs, gradients, retain)

    def derivatives(
        self, outputs: Sequence[Tensor], gradients: Sequence[Tensor], leaves: Sequence[Tensor], create_graph: bool
    ) -> Sequence[Tensor | None]:
        self.in_backward, self.doubt = True, None
        found: Sequence[Tensor | None] = self._backward(outputs, gradients, True, create_graph, leaves)
        return found

    def _nested_backward(self, tensors: Any, grad_tensors: Any = None, retain_graph: Any = None, **more: Any) -> None:
        """As reentrant checkpointing starts one."""
        seeds = _seeds(tensors, more.get("gradient") if grad_tensors is None else grad_tensors)
        self._backward(*seeds, bool(retain_graph), bool(more.get("create_graph")))

    def _nested_derivatives(self, outputs: Any, inputs: Any, grad_outputs: Any = None, **more: Any) -> Any:
        how = bool(more.get("retain_graph")), bool(more.get("create_graph")), list(tensors_in(inputs))
        return self._backward(*_seeds(outputs, grad_outputs), *how)

    def _backward(self, outputs: Sequence[Tensor], gradients: Sequence[Tensor], *how: Any) -> Any:
        was_in_function, self._in_function = self._in_function, False
        with contextlib.ExitStack() as hooks:
            for node in graphs.python_nodes(outputs):
                hooks.enter_context(node.register_prehook(lambda gradients, node=node: self._enter(node, gradients)))
                hooks.enter_context(node.register_hook(self._leave))
            # On this thread, where the generators' and the environment's stand-ins find this tracer.
            with torch.autograd.set_multithreading_enabled(False):
                found = self.run(lambda: internals.run_backward(outputs, gradients, *how))
        self._in_function = was_in_function
        return found

    def _enter(self, node: Any, gradients: Sequence[Tensor | None]) -> None:
        with internals.no_function_modes():
            self.entering(node, gradients)
        self._in_function = True

    def _leave(self, gradients: Sequence[Tensor | None], _: Any) -> tuple[Tensor | None, ...]:
        self._in_function = False
        with internals.no_function_modes():
            return tuple(self.leaving(gradients))


def _seeds(outputs: Any, given: Any) -> tuple[list[Tensor], list[Tensor]]:
    tensors = list(tensors_in(outputs))
    seeds = [given] * len(tensors) if given is None or isinstance(given, Tensor) else given
    return tensors, [torch.ones_like(each) if seed is None else seed for each, seed in zip(tensors, seeds, strict=True)]


@contextlib.contextmanager
def _uncompiled() -> Iterator[None]:
    """Compiled code would hide its operations."""
    if internals.COMPILER in sys.modules:
        with torch.compiler.set_stance("force_eager"):
            yield
    else:
        yield

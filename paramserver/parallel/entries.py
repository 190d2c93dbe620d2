"""The ways by which a script reaches what it gave to `parallel`: its call, its children's calls, and its `generate`."""

import collections
import functools
import inspect
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from paramserver.core.parts import Part
from paramserver.parallel import submodules
from paramserver.protocol.tensors import internals
from paramserver.shares import reachable
from paramserver.shares.compute import running
from paramserver.shares.options import Options
from paramserver.shares.reachable import Hook

GENERATE = "generate"

_names: collections.Counter[str] = collections.Counter()


class Entry(Hook):
    """It stands in for one callable. Subclasses say what becomes of the script's own calls."""

    def __init__(self, target: Any, name: str, options: Options, root: "Entry | None") -> None:
        """`root` is the entry of the module itself, for a child's or a method's."""
        self.target, self.name, self.options, self.root = target, name, options, root
        self.lock: threading.RLock = root.lock if root else threading.RLock()
        self.inner = submodules.call_of(target) if isinstance(target, nn.Module) else target
        self.is_plain = False
        self.entries: Entries | None = None
        """Of the module, which last as long as it does."""
        self.calls = [0, 0]
        """Without gradients, and with."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if replica := _replica_of(self.target):
            return replica(*args, **kwargs)
        if self.is_plain:
            return self.inner(*args, **kwargs)
        if running.inside:
            self.nested()
            return self.inner(*args, **kwargs)
        return self._untraced(args, kwargs)

    def _untraced(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if internals.COMPILER not in sys.modules:
            return self._counted(args, kwargs)
        # `torch.compile` around a parallel call must not trace our own code.
        vars(self)["_untraced"] = torch.compiler.disable(self._counted)
        return self._untraced(args, kwargs)

    def _counted(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.calls[torch.is_grad_enabled()] += 1
        return self.call(args, kwargs)

    def plain(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """It goes through whatever has been put in its way for the length of this call."""
        call = vars(self.target).get(internals.CALL) if isinstance(self.target, nn.Module) else None
        was_inside, running.inside = running.inside, True
        try:
            return (self.inner if call is None or isinstance(call, Hook) else call)(*args, **kwargs)
        finally:
            running.inside = was_inside

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def nested(self) -> None:
        """It is called inside another entry's call."""

    def stepped(self, optimizer: Optimizer) -> None:
        """The script has taken its first steps."""


Make = Callable[[Any, str, Options, Entry | None], Entry]


class Entries:
    def __init__(self, target: Any, options: Options, make: Make, *, beside_the_call: bool) -> None:
        self._make = make
        self._others: dict[tuple[str, Options], Entry] = {}
        self._has_children = False
        function = target.__wrapped__ if not isinstance(target, nn.Module) and target in reachable.WRAPPERS else target
        self.root = root = make(function, _name(function), options, None)
        root.entries = self
        if not isinstance(target, nn.Module):

            @functools.wraps(function, updated=())
            def wrapped(*args: Any, **kwargs: Any) -> Any:
                return root(*args, **kwargs)

            self.wrapped: Any = wrapped
            reachable.WRAPPERS.add(wrapped)
            return
        self.wrapped, vars(target)[internals.CALL] = target, root
        if beside_the_call and not submodules.is_closed(target):
            self._has_children = options.has_parts
            self._find_children()
            own, has_one = vars(target).get(GENERATE), inspect.isfunction(getattr(type(target), GENERATE, None))
            if has_one and options.has_parts and (own is None or isinstance(own, _Method) or own == _bound(target)):
                vars(target)[GENERATE] = _Method(self, target)

    def _find_children(self) -> None:
        for path, child in submodules.callable_children(self.wrapped) if self._has_children else ():
            present = vars(child).get(internals.CALL)
            if (present is None or isinstance(present, _Child)) and next(child.parameters(), None) is not None:
                vars(child)[internals.CALL] = _Child(self, path, child)

    def other(self, name: str, target: Any, options: Options) -> Entry:
        known = self._others.get((name, options))
        if known is None or known.target is not target:
            known = self._others[name, options] = self._make(target, name, options, self.root)
        return known

    def stepped(self, optimizer: Optimizer, *, last: bool) -> None:
        """After each of the script's first steps. By then it may have made or replaced a child."""
        if not self.root.calls[True]:
            self._find_children()
        if last:
            self.root.stepped(optimizer)


class _Child(Hook):
    """For a script that goes around the module's own call, as a LightningModule's steps do."""

    def __init__(self, entries: Entries, path: str, module: nn.Module) -> None:
        self.inner, self._entries, self._path, self._module = internals.plain_call(module), entries, path, module
        self._calls = [0, 0]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if replica := _replica_of(self._module):
            return replica(*args, **kwargs)
        if torch.compiler.is_compiling() or running.inside or internals.in_backward():
            return self.inner(*args, **kwargs)
        root, trains = self._entries.root, torch.is_grad_enabled()
        self._calls[trains] += 1
        # Where the module itself is called, an odd call of its `forward` is meant to stay on the server.
        if 2 * self._calls[trains] <= root.calls[trains] or (root.calls[trains] and self._is_in_forward()):
            return self.inner(*args, **kwargs)
        name = submodules.name_of(Part(self._path), root.name)
        options = root.options.of_a_part(keeps_graph=self._is_in_forward())
        return self._entries.other(name, self._module, options)(*args, **kwargs)

    def _is_in_forward(self) -> bool:
        code = getattr(inspect.unwrap(type(self._entries.wrapped).forward), "__code__", None)
        frame = inspect.currentframe()
        while frame and frame.f_code is not code:
            frame = frame.f_back
        return frame is not None


class _Method(Hook):
    """A module's `generate`, as an attribute that hides the class's."""

    def __init__(self, entries: Entries, module: nn.Module) -> None:
        self._entries, self.__self__ = entries, module
        self.inner = _bound(module)
        functools.update_wrapper(self, self.inner, updated=())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # The script may have patched the class since.
        if self.inner != (present := _bound(self.__self__)):
            self.inner = present
        if running.inside:
            return self.inner(*args, **kwargs)
        root = self._entries.root
        options = Options(own_statistics=root.options.own_statistics)
        return self._entries.other(f"{root.name}.{GENERATE}", self.inner, options)(*args, **kwargs)

    def __reduce__(self) -> Any:
        """As a bound method does. The copy has no attributes yet, and so gives its class's."""
        return getattr, (self.__self__, GENERATE)


def _replica_of(module: Any) -> Callable[..., Any] | None:
    """Its plain call, if it is a replica that is called. `nn.DataParallel` copies all attributes, our hook too."""
    if torch.compiler.is_compiling() or (caller := sys._getframe(2)).f_code is not internals.MODULE_CALL:
        return None
    called = caller.f_locals["self"]
    return internals.plain_call(called) if called is not module and type(called) is type(module) else None


def _bound(module: nn.Module) -> Callable[..., Any]:
    return types.MethodType(getattr(type(module), GENERATE), module)


def _name(target: Any) -> str:
    while isinstance(target, functools.partial):
        target = target.func
    if reachable.is_compiled(target):
        target = internals.uncompiled_module(target)
    name = (
        type(target).__name__ if isinstance(target, nn.Module) else getattr(target, "__name__", type(target).__name__)
    )
    name = name.strip("<>")
    _names[name] += 1
    return name if _names[name] == 1 else f"{name}#{_names[name]}"

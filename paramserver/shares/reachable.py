"""Everything that a target reaches and that would travel with it: its tensors, generators and changeable objects."""

import collections
import copyreg
import enum
import functools
import logging
import os
import pathlib
import re
import sys
import types
import weakref
from collections.abc import Callable, Container, Iterable, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from paramserver.protocol.tensors import internals
from paramserver.shares import caches, packages, randomness
from paramserver.shares.holders import Attributes, Namespace, UsedGlobals, names_mentioned, names_used

WRAPPERS: weakref.WeakSet[Any] = weakref.WeakSet()
"""The functions that `parallel` returned. Inside a target, each stands for what it wraps."""

PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size, range})
_UNCHANGING = (
    *(
        str,
        bytes,
        int,
        float,
        slice,
        type(...),
        enum.Enum,
        np.generic,
        np.dtype,
        np.ufunc,
        re.Pattern,
        pathlib.PurePath,
    ),
    *(
        logging.Logger,
        types.CodeType,
        types.GetSetDescriptorType,
        types.MemberDescriptorType,
        torch.autocast,
    ),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, type(os.environ), *internals.OPERATIONS),
)
_MODULE_DICTS = (internals.MODULES, internals.PARAMETERS, internals.BUFFERS)


class Hook:
    """Ours, among a module's attributes. It is no part of what the module holds."""

    inner: Callable[..., Any]
    """It computes a call as plain PyTorch would."""

    def __reduce__(self) -> Any:
        """A copy of a parallel module is a plain one, also where its class copies every attribute."""
        return type(None), ()


def unwrapped(function: Any) -> Any:
    """The function that `parallel` or `torch.compile` was given, or None if neither made this one."""
    return function.__wrapped__ if function in WRAPPERS else internals.uncompiled_function(function)


def is_compiled(module: Any) -> bool:
    return any(kind.__name__ == "OptimizedModule" for kind in type(module).__mro__)


def refuses_pickling(thing: Any) -> bool:
    """These refuse so that nobody saves them in a file. Their attributes are all that they are."""
    if isinstance(thing, nn.Module):
        return "parametrizations" in vars(thing).get(internals.MODULES, ())
    return type(thing).__name__ == "ConvertOutputsToFp32"


class Names(dict[int, str]):
    """By the id of each object and holder."""

    mentioned: set[str]
    """What the script's code names and what the objects hold as strings. Only so much of its modules travels."""


class State:
    def __init__(self, roots: dict[str, Any], known: Container[int] = ()) -> None:
        """`roots` are by the name that messages use. Objects whose ids are `known` belong to another State."""
        self.roots = roots
        self.objects: list[Any] = []
        self.names = Names()
        self.names.mentioned = self._mentioned = set(getattr(known, "mentioned", ()))
        self._own_modules: list[types.ModuleType] = []
        self.mappings: list[MutableMapping[Any, Any]] = []
        self.collections: list[Any] = []
        self.arrays: list[Any] = []
        self.opaque: list[Any] = []
        """Objects whose state only pickling shows."""
        self.large: list[tuple[Any, bytes]] = []
        """Those of them that take long to pickle, with their pickles."""
        self.caches: list[Any] = []
        self.draws_by_name = False
        """It holds one of Python's or NumPy's generators, or a method of one."""
        self.iterators: list[Any] = []
        self.tensors: list[Tensor] = []
        self.modules: list[nn.Module] = []
        self.generators: list[Any] = []
        self.left_out: list[tuple[dict[str, Any], str, str]] = []
        """An object's attributes, the one that its pickle lacks, and that one's full name."""
        self.imported: dict[str, types.ModuleType] = {}
        """The script's own modules that a function imports when it runs."""
        self.packages: set[str] = set()
        self._formats: dict[int, str] = {}
        self._known = known
        self._queue: collections.deque[tuple[Any, str]] = collections.deque()
        self._hold(roots, "", "{1}")
        while self._queue:
            self._visit(*self._queue.popleft())
            for module in () if self._queue else self._own_modules:
                for key in [key for key in vars(module) if key in self._mentioned and key[:2] != "__"]:
                    self._reach(vars(module)[key], f"{module.__name__}.{key}")
        self.buffers: dict[str, tuple[dict[str, Any], str]] = {
            self.name_of(buffers, key): (buffers, key)
            for module in self.modules
            if isinstance(buffers := getattr(module, internals.BUFFERS), dict)
            for key in buffers
        }

    def name_of(self, holder: Any, key: Any) -> str:
        return self._formats.get(id(holder), "{0}[{1!r}]").format(self.names.get(id(holder), ""), key)

    def installed_modules(self) -> set[str]:
        return {name for name in self.packages if name in sys.modules and not packages.is_own(name)}

    def _reach(self, thing: Any, name: str) -> None:
        if type(thing) not in PLAIN and id(thing) not in self.names and id(thing) not in self._known:
            self.names[id(thing)] = name
            self.objects.append(thing)
            self._queue.append((thing, name))

    def _reach_all(self, things: Iterable[Any], name: str) -> None:
        for index, thing in enumerate(things):
            if type(thing) not in PLAIN:
                self._reach(thing, f"{name}[{index}]")
            elif type(thing) is str:
                self._mentioned.add(thing)

    def _hold(self, holder: Any, name: str, form: str = "{0}.{1}", skip: Container[Any] = ()) -> None:
        if id(holder) in self._formats:
            return
        self.mappings.append(holder)
        self.names[id(holder)], self._formats[id(holder)] = name, form
        for key, value in list(holder.items()) if len(holder) else ():
            if type(key) not in PLAIN:
                self._reach(key, f"a key of {name}")
            if type(value) not in PLAIN and key not in skip:
                self._reach(value, form.format(name, key))
            elif type(value) is str and key not in skip:
                self._mentioned.add(value)

    def _visit(self, thing: Any, name: str) -> None:
        kind = type(thing)
        if kind is dict or kind is collections.OrderedDict:
            self._hold(thing, name, "{0}[{1!r}]")
        elif kind is tuple or kind is list or kind is set:
            if kind is not tuple:
                self.collections.append(thing)
            self._reach_all(thing, name)
        elif isinstance(thing, Tensor):
            self.tensors.append(thing)
            self._hold(vars(thing), name)
        elif isinstance(thing, types.FunctionType):
            self._visit_function(thing, name)
        elif isinstance(thing, type):
            self.packages.add(thing.__module__)
            if not packages.is_importable(thing) and not issubclass(thing, enum.Enum):
                self._hold(Namespace(thing), thing.__name__, skip=("__dataclass_fields__", "__orig_bases__"))
                self._reach_all(thing.__bases__, name)
        elif isinstance(thing, types.ModuleType):
            self.packages.add(thing.__name__)
            if not packages.is_installed(thing):
                self._hold(Namespace(thing), thing.__name__, skip=vars(thing))
                self._own_modules.append(thing)
        elif isinstance(thing, randomness.GENERATORS):
            self.draws_by_name |= not isinstance(thing, torch.Generator)
            if not randomness.is_global(thing):
                self.generators.append(thing)
        elif isinstance(thing, caches.Cache):
            if not packages.is_importable(thing):
                self.caches.append(thing)
                self._reach(thing.__wrapped__, name)
                self._hold(caches.CacheView(thing), f"the cache of {thing.__wrapped__.__name__}", "{0}")
        elif kind is caches.CacheCopy:
            self._reach(thing.__wrapped__, name)
        elif isinstance(thing, _UNCHANGING) or kind.__module__ == "typing":
            self._reach(kind, name)
        elif isinstance(thing, np.ndarray | bytearray):
            self.arrays.append(thing)
        elif (parts := _parts(thing)) is not None:
            for part in parts:
                self._reach(part, name)
        else:
            self._visit_object(thing, name)

    def _visit_function(self, function: types.FunctionType, name: str) -> None:
        if (inner := unwrapped(function)) and not packages.is_importable(function):
            self._reach(inner, name)
            return
        self.packages.add(function.__module__ or "")
        if packages.is_importable(function):
            return
        for variable, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            # From Python 3.14 a class's annotations are a function that holds its namespace, which is watched anyway.
            if variable != "__classdict__":
                self._hold(Attributes(cell, ["cell_contents"]), variable, "{0}")
        if function.__defaults__ or function.__kwdefaults__:
            self._hold(Attributes(function, ["__defaults__", "__kwdefaults__"]), function.__name__)
        self._hold(vars(function), function.__name__)
        if packages.installed_home(function):
            return
        used, named = names_used(function.__code__)
        imported = [each or function.__globals__.get("__package__") or "" for each in named]
        self._hold(UsedGlobals(function.__globals__, used), "", "{1}")
        self.packages.update(imported)
        self._mentioned |= names_mentioned(function.__code__)
        for top in {each.partition(".")[0] for each in imported if packages.is_own(each)}:
            for each, module in list(sys.modules.items()):
                if each.partition(".")[0] == top != "__main__":
                    self.imported[each] = module
                    self._reach(module, each)

    def _visit_object(self, thing: Any, name: str) -> None:
        kind = type(thing)
        self._reach(kind, name)
        attributes = getattr(thing, "__dict__", None)
        if isinstance(thing, dict):
            self._hold(thing, name, "{0}[{1!r}]")
        elif isinstance(thing, list | set | collections.deque):
            self.collections.append(thing)
            self._reach_all(thing, name)
        elif isinstance(thing, tuple | frozenset):
            self._reach_all(thing, name)
        elif not isinstance(attributes, dict) and not copyreg._slotnames(kind):  # type: ignore[attr-defined]
            (self.iterators if hasattr(kind, "__next__") else self.opaque).append(thing)
        if slots := copyreg._slotnames(kind):  # type: ignore[attr-defined]
            self._hold(Attributes(thing, slots), name)
        if not isinstance(attributes, dict):
            return
        if not isinstance(thing, nn.Module):
            self._hold(attributes, name, skip=self._find_left_out(thing, name))
            return
        self.modules.append(thing)
        for key in _MODULE_DICTS:
            if isinstance(attributes.get(key), dict):
                self._hold(attributes[key], name)
        skip = attributes if is_compiled(thing) else [internals.CALL, *self._find_left_out(thing, name)]
        self._hold(attributes, name, skip=skip)

    def _find_left_out(self, thing: Any, name: str) -> list[str]:
        kind, attributes = type(thing), vars(thing)
        usual = (object.__getstate__, nn.Module.__getstate__, getattr(nn.RNNBase, "__getstate__", None))
        if kind.__getstate__ in usual or refuses_pickling(thing):
            return []
        try:
            sent = thing.__getstate__()
        except Exception:  # Pickling will raise it again, if the target is ever sent.
            return list(attributes)
        if not isinstance(sent, dict):
            # It keeps more than its attributes, as an extension's class may.
            self.opaque += [thing] * isinstance(sent, bytes | str)
            return []
        rebuilds = getattr(kind, "__setstate__", None) not in (None, nn.Module.__setstate__)
        missing = [key for key, value in attributes.items() if value is not None and sent.get(key) is None]
        if not rebuilds:
            self.left_out += [(attributes, key, f"{name}.{key}") for key in missing if key != internals.CALL]
        return missing


def _parts(thing: Any) -> list[Any] | None:
    """What an unchangeable wrapper holds."""
    if isinstance(thing, Hook):
        return [thing.inner]
    if isinstance(thing, types.MethodType):
        return [thing.__self__, thing.__func__]
    if isinstance(thing, types.BuiltinMethodType | types.MethodWrapperType):
        return [thing.__self__]
    if isinstance(thing, functools.partial):
        return [thing.func, thing.args, thing.keywords]
    if isinstance(thing, staticmethod | classmethod):
        return [thing.__func__]
    if isinstance(thing, property):
        return [thing.fget, thing.fset]
    if isinstance(thing, functools.cached_property):
        return [thing.func]
    if isinstance(thing, weakref.ref):
        return [thing()]
    if isinstance(thing, types.MappingProxyType):
        return list(thing.values())
    return None

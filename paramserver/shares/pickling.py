"""Pickles a target and a call's arguments for workers, with the tensors taken out. Nothing here is ever loaded here."""

import collections
import contextlib
import copyreg
import functools
import importlib
import io
import os
import pathlib
import pickle  # noqa: TID251
import sys
import types
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn

from paramserver.protocol.tensors import devices, internals
from paramserver.protocol.tensors.buckets import NAMES
from paramserver.protocol.tensors.bundle import Bundle
from paramserver.shares import caches, environment, packages, randomness, rebuild
from paramserver.shares import reachable as states
from paramserver.shares.compute import Conditions, Piece
from paramserver.shares.doubt import Doubt, raised, refuse_past_limits
from paramserver.shares.following.tags import Tag
from paramserver.shares.watch import is_dense

References = Mapping[int, tuple[str, int]]
"""By an object's id, the worker's table that has its counterpart, and the place in it."""


def travels(tensor: Tensor) -> bool:
    """Whether the engine can move it. Any other tensor is pickled with its values."""
    return is_dense(tensor) and tensor.dtype in NAMES and not tensor.is_conj() and not tensor.is_neg()


class _Later:
    """A list that is made when the pickler comes to it."""

    def __init__(self, make: Callable[[], list[Any]]) -> None:
        self._make = make

    def __reduce__(self) -> Any:
        return rebuild.same, (self._make(),)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(
        self, file: io.BytesIO, state: states.State, references: References, device: torch.device, inputs: References
    ) -> None:
        super().__init__(file)
        self.modules: set[str] = set()
        """The installed ones that unpickling will import."""
        self._mentioned = state.names.mentioned
        self._references, self._device, self._inputs = references, device, inputs
        self._registered = contextlib.ExitStack()
        self._own: set[str] = set()
        self.seen: set[int] = set()

    def dump(self, obj: Any) -> None:
        with self._registered:
            super().dump(obj)

    def persistent_id(self, thing: Any) -> tuple[str, int] | None:
        if (kind := type(thing)) is str or kind is bool:
            return None
        if issubclass(kind, dict) and environment.is_copy(thing):
            raise Doubt("it holds a copy of the whole environment, which is never sent", environment.READ_BY_NAME)
        self.seen.add(id(thing))
        if kind is torch.device and thing.type == self._device.type:
            return "device", 0
        return self._inputs.get(id(thing)) or self._references.get(id(thing))

    def reducer_override(self, thing: Any) -> Any:
        if type(thing) is collections.OrderedDict and not thing and not vars(thing):
            # Each module has a dozen, and the usual way looks for the class's slots anew for each.
            return collections.OrderedDict, ()
        if isinstance(thing, types.ModuleType):
            return self._reduce_module(thing)
        if isinstance(thing, type | types.FunctionType) and packages.is_importable(thing):
            self.modules.add(thing.__module__)
        if isinstance(thing, type):
            return self._reduce_class(thing)
        if isinstance(thing, types.FunctionType):
            return self._reduce_function(thing)
        if isinstance(thing, Tensor):
            return self._reduce_tensor(thing)
        if isinstance(thing, pathlib.Path):
            return pathlib.Path, (thing.as_posix(),)
        if isinstance(thing, weakref.ref):
            return rebuild.reference, (thing(),)
        if isinstance(thing, torch.Generator):
            return rebuild.generator, ("cpu" if thing.device.type == "cpu" else thing.device, randomness.state(thing))
        if isinstance(thing, torch.autocast) and thing.device == self._device.type:
            return rebuild.autocast, (self._device, thing.fast_dtype, *internals.autocast_switches(thing))
        if isinstance(thing, caches.Cache) and not packages.is_importable(thing):
            return caches.CacheCopy, (), caches.contents(thing), None, None, caches.CacheCopy.fill
        if isinstance(thing, os._Environ):
            return getattr, (os, "environ" if thing is os.environ else "environb")
        if isinstance(thing, functools.cached_property):
            return rebuild.cached_property, (thing.func, thing.attrname)
        if states.refuses_pickling(thing):
            return copyreg.__newobj__, (type(thing),), vars(thing), None, None, rebuild.set_attributes  # type: ignore[attr-defined]
        return NotImplemented

    def _by_value(self, name: str | None) -> None:
        """cloudpickle keeps its list for the whole process, so it gets the script's modules only while we pickle."""
        top = (name or "").partition(".")[0]
        if top not in self._own and top in sys.modules and top != "__main__" and packages.is_own(top):
            self._own.add(top)
            if top not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(sys.modules[top])
                self._registered.callback(cloudpickle.unregister_pickle_by_value, sys.modules[top])

    def _reduce_module(self, module: types.ModuleType) -> Any:
        if packages.is_installed(module):
            self.modules.add(module.__name__)
            # cloudpickle knows no module with a class of its own, such as `torch.backends.cudnn`.
            is_listed = sys.modules.get(module.__name__) is module
            return (importlib.import_module, (module.__name__,)) if is_listed else NotImplemented
        names = {name for name in vars(module) if name[:2] != "__"}
        # Of Python's own names only text travels, such as `__version__`.
        texts = {name for name, value in vars(module).items() if type(value) is str}
        used = (names | texts) & self._mentioned | {"__path__"}
        sent = {name: value for name, value in vars(module).items() if name in used}
        return types.ModuleType, (module.__name__,), (sent, sorted(names - used)), None, None, rebuild.fill_module

    def _reduce_class(self, kind: type) -> Any:
        self._by_value(kind.__module__)
        reduced = super().reducer_override(kind)
        if reduced is NotImplemented or not reduced[0].__name__.startswith("_make_skeleton"):
            return reduced
        # Without cloudpickle's id for it, each load makes its own class, and never rewrites another target's.
        return reduced[0], (*reduced[1][:-2], None, reduced[1][-1]), *reduced[2:]

    def _reduce_function(self, function: types.FunctionType) -> Any:
        if packages.is_importable(function):
            return NotImplemented
        if inner := states.unwrapped(function):
            return rebuild.same, (inner,)
        if (home := packages.installed_home(function)) is None:
            self._by_value(function.__module__)
            return super().reducer_override(function)
        cells = {}
        for index, cell in enumerate(function.__closure__ or ()):
            with contextlib.suppress(ValueError):
                cells[index] = cell.cell_contents
        names = ("__name__", "__qualname__", "__module__", "__defaults__", "__kwdefaults__", "__dict__")
        attributes = {name: getattr(function, name) for name in names}
        return rebuild.closure, (function.__code__, home), (cells, attributes), None, None, rebuild.fill_closure

    def _reduce_tensor(self, tensor: Tensor) -> Any:
        if tensor.requires_grad:
            kind = f"a {type(tensor).__name__} of layout {tensor.layout} and {tensor.dtype}"
            raise Doubt(f"it holds {kind} that needs a gradient and cannot be sent", "Hold it as an ordinary tensor.")
        if tensor.device.type != "cpu" or getattr(self, "_moving", None) is not tensor:
            self._moving = on_cpu = tensor.cpu().detach()
            return Tensor.to, (on_cpu, self._device)
        return NotImplemented


@contextlib.contextmanager
def _explained(what: str, state: states.State) -> Iterator[None]:
    try:
        yield
    except Doubt:
        raise
    except Exception as error:
        raise Doubt(
            f"{_unpicklable(state) or what} cannot be pickled ({raised(error)})",
            "Keep it outside the target, or make it where it is used.",
        ) from None


def _unpicklable(state: states.State) -> str | None:
    for thing in state.objects:
        if not hasattr(thing, "__dict__") or isinstance(thing, io.IOBase):
            try:
                if _is_leaf(thing):
                    cloudpickle.dumps(thing)
            except Exception:
                return state.names[id(thing)]
    return None


def _is_leaf(thing: Any) -> bool:
    return not isinstance(thing, dict | list | tuple | set | weakref.ref | types.MethodType)


_GLOBALS = {id(generator): ("generator", index) for index, generator in enumerate(randomness.GLOBALS)}


def target(
    state: states.State, tensors: Sequence[Tensor], held: list[rebuild.HeldTensor], device: torch.device
) -> tuple[bytes, References]:
    """The code, and the references by which a call's arguments can name what is in it."""
    refuse_past_limits("what it holds", tensors)
    file = io.BytesIO()
    references = _GLOBALS | {id(tensor): ("held", index) for index, tensor in enumerate(tensors)}
    pickler, shared = _Pickler(file, state, references, device, {}), list[Any]()

    def pickled() -> list[Any]:
        shared.extend(each for each in state.objects if id(each) in pickler.seen and id(each) not in references)
        return shared

    def left_out() -> list[Any]:
        owners = {id(vars(each)): each for each in shared if isinstance(getattr(each, "__dict__", None), dict)}
        return [(owners[id(holder)], key, name) for holder, key, name in state.left_out if id(holder) in owners]

    attributes = [(tensor, vars(tensor)) for tensor in tensors if vars(tensor)]
    later: Any = _Later
    with _explained("something that it holds", state):
        pickler.dump(
            rebuild.Contents(state.roots, state.generators, later(pickled), attributes, later(left_out), state.imported)
        )
    used, stream = packages.versions({"torch", *state.packages}), devices.stream_of(device)
    header = cloudpickle.dumps(rebuild.Header(used, held, device.type, stream, sorted(pickler.modules)))
    return header + file.getvalue(), references | {id(each): ("shared", index) for index, each in enumerate(shared)}


def request(pieces: Sequence[Piece], conditions: Conditions, references: References, device: torch.device) -> Bundle:
    file = io.BytesIO()
    described = [
        (piece.place, piece.size, [_input(*each, device) for each in zip(piece.inputs, piece.tags, strict=True)])
        for piece in pieces
    ]
    pickle.dump(rebuild.Request(conditions, described, devices.Precision.now()), file)
    for piece in pieces:
        own = {id(tensor): ("input", index) for index, tensor in enumerate(piece.inputs)}
        with _explained("an argument", piece.arguments):
            _Pickler(file, piece.arguments, references, device, own).dump(piece.arguments.roots)
    tensors = [tensor.detach() for piece in pieces for tensor in piece.inputs]
    refuse_past_limits("its arguments", tensors)
    return Bundle(file.getvalue(), tensors)


def _input(tensor: Tensor, tag: Tag, device: torch.device) -> rebuild.Input:
    on_cpu = tensor.device.type == "cpu" != device.type
    return rebuild.Input(tensor.requires_grad, on_cpu, isinstance(tensor, nn.Parameter), tag)

"""What a target's pickle calls on a worker, for the things that must not arrive as they left."""

import functools
import importlib
import re
import sys
import types
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from paramserver.protocol.tensors.devices import Precision
from paramserver.shares import randomness
from paramserver.shares.compute import Conditions
from paramserver.shares.doubt import Doubt
from paramserver.shares.following.tags import Tag
from paramserver.shares.packages import Package


class View(NamedTuple):
    """Where a tensor lies in one that the engine holds."""

    dtype: torch.dtype
    offset: int
    """In bytes."""
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class HeldTensor(NamedTuple):
    key: int
    view: View | None
    is_parameter: bool
    gradient_key: int | None


class Header(NamedTuple):
    """It comes before the target, and can be read where the target's packages are missing."""

    packages: dict[str, Package]
    tensors: list[HeldTensor]
    device_type: str
    """What the server computes on."""
    stream: str
    modules: list[str]
    """Those that unpickling imports."""


class Contents(NamedTuple):
    roots: dict[str, Any]
    generators: list[Any]
    shared: list[Any]
    """Objects that a call's arguments may refer to."""
    attributes: list[tuple[Tensor, dict[str, Any]]]
    """Of the tensors that have any."""
    left_out: list[tuple[Any, str, str]]
    imported: dict[str, types.ModuleType]


class Input(NamedTuple):
    differentiable: bool
    stays_on_cpu: bool
    is_parameter: bool
    tag: Tag


class Request(NamedTuple):
    """It comes before the arguments of a share's pieces."""

    conditions: Conditions
    pieces: list[tuple[int, int, list[Input]]]
    """The place, the size and the inputs of each. Of several, it holds one's activations at a time."""
    precision: Precision


def tensor(held: HeldTensor, base: Tensor) -> Tensor:
    """Its own object on the engine's memory, so that it has its own gradient, hooks and version."""
    made = base.data
    if view := held.view:
        offset = (base.storage_offset() * base.element_size() + view.offset) // view.dtype.itemsize
        made = base.new_empty(0, dtype=view.dtype).set_(base.untyped_storage(), offset, view.shape, view.strides)
    differentiable = held.gradient_key is not None
    return nn.Parameter(made, differentiable) if held.is_parameter else made.requires_grad_(differentiable)


def same(thing: Any) -> Any:
    return thing


def set_attributes(thing: Any, attributes: dict[str, Any]) -> None:
    vars(thing).update(attributes)


def fill_module(module: types.ModuleType, state: tuple[dict[str, Any], list[str]]) -> None:
    attributes, withheld = state

    def missing(name: str) -> Any:
        if name not in withheld:
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        raise Doubt(
            f"it reads {module.__name__}.{name} by a name that it computes, and only what it names is sent",
            f"Write {module.__name__}.{name} in its code, or pass the value in.",
        )

    vars(module).update(attributes, __getattr__=missing)


def closure(code: types.CodeType, module: str) -> types.FunctionType:
    cells = tuple(types.CellType() for _ in code.co_freevars)
    return types.FunctionType(code, vars(importlib.import_module(module)), closure=cells)


def fill_closure(function: Any, state: tuple[dict[int, Any], dict[str, Any]]) -> None:
    for index, value in state[0].items():
        function.__closure__[index].cell_contents = value
    for name, value in state[1].items():
        setattr(function, name, value)


def cached_property(function: Any, name: str) -> Any:
    made = functools.cached_property(function)
    made.attrname = name
    return made


def reference(thing: Any) -> Any:
    return (lambda: None) if thing is None else weakref.ref(thing)


def autocast(device: torch.device, dtype: torch.dtype, enabled: bool, cache: bool) -> torch.autocast:
    return torch.autocast(device.type, dtype, enabled, cache)


def generator(device: torch.device | str, state: Any) -> torch.Generator:
    randomness.set_state(made := torch.Generator(device), state)
    return made


def on_device(value: Any, servers: str, device: torch.device) -> Any:
    """A device that the script holds by name, as in `device = "cuda"`, becomes the worker's."""
    if type(value) is str and value.startswith(servers) and re.fullmatch(r"(:\d+)?", value[len(servers) :]):
        return str(device) if ":" in value else device.type
    return value


def register_models(modules: Sequence[nn.Module]) -> None:
    """A Hugging Face model's constructor, which unpickling skips, notes in a global which outputs it can record."""
    registry = getattr(sys.modules.get("transformers.modeling_utils"), "_CAN_RECORD_REGISTRY", None)
    for module in modules if registry is not None else ():
        if hasattr(type(module), "_can_record_outputs"):
            assert registry is not None
            registry[str(type(module)) if type(registry) is dict else module] = module._can_record_outputs

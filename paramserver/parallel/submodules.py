"""Has a module's calls go through something else, by the hook that `Module.compile` uses.

That changes neither the class nor `forward`, and copies leave it out.
"""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from paramserver.core.parts import Part
from paramserver.protocol.tensors import internals
from paramserver.shares import packages
from paramserver.shares.reachable import Hook, is_compiled


def call_of(module: nn.Module) -> Callable[..., Any]:
    """What calling it would do without us."""
    call = vars(module).get(internals.CALL) or internals.plain_call(module)
    return call.inner if isinstance(call, Hook) else call


def is_closed(module: nn.Module) -> bool:
    """Compiled code does not call its submodules as Python does."""
    compiled = is_compiled(module) or call_of(module) != internals.plain_call(module)
    return compiled or isinstance(module, torch.jit.ScriptModule)


def reachable(module: nn.Module, prefix: str = "", seen: set[int] | None = None) -> Iterator[tuple[str, nn.Module]]:
    """Its submodules at any depth, by their paths."""
    seen = {id(module)} if seen is None else seen
    for name, child in () if is_closed(module) else module.named_children():
        if id(child) not in seen:
            seen.add(id(child))
            yield prefix + name, child
            yield from reachable(child, f"{prefix}{name}.", seen)


def callable_children(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """With those of a list or a dict of modules, which has no `forward` itself."""
    for name, child in () if is_closed(module) else module.named_children():
        if type(child).forward is nn.Module.forward:
            yield from callable_children(child, f"{prefix}{name}.")
        else:
            yield prefix + name, child


@contextlib.contextmanager
def called_through(module: nn.Module, call: Callable[..., Any] | None) -> Iterator[None]:
    """With None, through nothing."""
    attributes = vars(module)
    former = attributes.get(internals.CALL)

    def put(new: Callable[..., Any] | None) -> None:
        attributes.pop(internals.CALL, None) if new is None else attributes.update({internals.CALL: new})

    put(call)
    try:
        yield
    finally:
        put(former)


def is_a_row(module: nn.Module) -> bool:
    """Whether calling it does nothing but pass a value from each child to the next."""
    plain = all(getattr(type(module), name, None) is getattr(nn.Sequential, name) for name in ("forward", "__iter__"))
    return plain and "forward" not in vars(module) and not (is_closed(module) or internals.has_hooks(module))


def normalizes(module: nn.Module) -> bool:
    return isinstance(module, internals.BATCH_NORM) and (module.training or module.running_mean is None)


def is_a_librarys(target: Any) -> bool:
    """Whether its code is installed, and is more than torch's own containers."""
    code = type(target).forward if isinstance(target, nn.Module) else target
    home = getattr(code, "__module__", None) or type(code).__module__
    return not packages.is_own(home) and home.partition(".")[0] not in ("torch", "functools")


def find(module: nn.Module, path: str) -> nn.Module | None:
    try:
        return module.get_submodule(path)
    except AttributeError:
        return None


def members_of(module: nn.Module, run: range) -> list[nn.Module]:
    return list(vars(module)[internals.MODULES].values())[run.start : run.stop]


def row_of(module: nn.Module, run: range) -> nn.Sequential:
    return nn.Sequential(OrderedDict(list(vars(module)[internals.MODULES].items())[run.start : run.stop]))


def through_runs(module: nn.Module, runs: Mapping[range, Callable[..., Any]], /, input: Any) -> Any:
    """A row's call, with something else in place of some runs of its children."""
    starts, at, members = {run.start: run for run in runs}, 0, list(vars(module)[internals.MODULES].values())
    while at < len(members):
        call, at = (runs[starts[at]], starts[at].stop) if at in starts else (members[at], at + 1)
        input = call(input)
    return input


def name_of(part: Part, within: str) -> str:
    path = "".join(f"[{each}]" if each.isdecimal() else f".{each}" for each in part.path.split(".") if each)
    return within + path + (f"[{part.run.start}:{part.run.stop}]" if part.run else "")

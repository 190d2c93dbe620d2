"""What the script's own frames tell: how it left a loop, and which objects its variables lead to."""

import dis
import functools
import inspect
import sys
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator
from types import FrameType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from torch.utils.data import DataLoader, Dataset, Sampler

from paramserver.worker.loops.seeding import GENERATORS

ROOT = 0
_MOST_OBJECTS = 2000
_MOST_ITEMS = 100
"""A longer list or dict is data, and holds no loader."""
_LEAVES = {type(None), bool, int, float, str, bytes, type}
_STANDARD = sysconfig.get_path("stdlib")

Links = dict[int, dict[str, int]]
"""By an object's id, the ids that its attributes, items or variables lead to."""


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        if _package(frame.f_globals.get("__name__")) not in ("paramserver", "contextlib"):
            yield frame
        frame = frame.f_back


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def left_by_break() -> bool:
    """From a generator that is being closed: whether its `for` met `break` or `return`, and not an exception.

    Python tells the generator nothing. But those two drop the iterator with an instruction that cannot raise, and an
    exception drops it while the frame is still at the instruction that raised. Where it cannot be told, as when a
    variable kept the iterator until later, the answer is no.
    """
    for frame in _callers():
        if dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("POP_TOP", "POP_ITER"):
            return True
        # A wrapper, such as a progress bar, is only passing it on.
        if not frame.f_code.co_flags & inspect.CO_GENERATOR:
            break
    return False


def reachable(extra: dict[str, Any]) -> tuple[dict[int, Any], Links]:
    """The objects nearest to the script's variables and to `extra`, by id, and the ways to them from ROOT.

    It looks into the script's own classes, functions and modules, into loaders, and into small containers.
    """
    frames = list(_callers())
    home = _package(frames[0].f_globals.get("__name__")) if frames else ""
    variables = dict(extra)
    for frame in frames:
        if _is_own(module := frame.f_globals.get("__name__"), home):
            variables.setdefault(str(module), _Globals(frame.f_globals))
            if frame.f_code.co_flags & inspect.CO_OPTIMIZED:
                for name, value in _locals(frame):
                    variables.setdefault(f"{frame.f_code.co_name}: {name}", value)
    objects: dict[int, Any] = {}
    links: Links = {}
    waiting: deque[tuple[int, Iterable[tuple[Any, Any]]]] = deque([(ROOT, variables.items())])
    while waiting and len(links) < _MOST_OBJECTS:
        parent, members = waiting.popleft()
        links[parent] = {}
        for name, value in members:
            if type(value) in _LEAVES or type(name) not in (str, int):
                continue
            if id(value) not in objects:
                # A sampler may be of any class.
                inner = _members(value, home, name in ("sampler", "batch_sampler"))
                if not inner and not issubclass(type(value), GENERATORS):
                    continue
                objects[id(value)] = value
                waiting.append((id(value), inner))
            links[parent][str(name)] = id(value)
    return objects, links


class _Globals:
    def __init__(self, variables: dict[str, Any]) -> None:
        self.__dict__ = variables


def _locals(frame: FrameType) -> list[tuple[str, Any]]:
    variables = frame.f_locals
    found = list(variables.items())
    # Before Python 3.13 the frame keeps this copy, and so all that the script deletes later. It is the script's to
    # keep if it has called locals().
    if type(variables) is dict and sys.getrefcount(variables) == 3:
        variables.clear()
    return found


def _members(value: Any, home: str, is_sampler: bool) -> list[tuple[Any, Any]]:
    # By type alone, since a lazy proxy would come to life at isinstance().
    kind = type(value)
    if issubclass(kind, dict):
        return list(dict.items(value)) if dict.__len__(value) <= _MOST_ITEMS else []
    if issubclass(kind, list | tuple):
        return list(enumerate(value)) if len(value) <= _MOST_ITEMS else []
    if kind is functools.partial:
        return [("function", value.func), *enumerate(value.args), *value.keywords.items()]
    if kind is MethodType:
        return [("self", value.__self__)]
    if kind is FunctionType:
        if not _is_own(value.__module__, home):
            return []
        cells = [(at, _content(cell)) for at, cell in enumerate(value.__closure__ or ())]
        return [*cells, ("module", sys.modules.get(value.__module__)), ("defaults", value.__defaults__)]
    if kind is ModuleType:
        wanted = _is_own(vars(value).get("__name__"), home)
    else:
        wanted = is_sampler or _holds_loaders(kind) or _is_own(kind.__module__, home)
    try:
        attributes = object.__getattribute__(value, "__dict__") if wanted else {}
    except AttributeError:
        return []
    return [item for item in list(attributes.items()) if not str(item[0]).startswith("__")]


def _content(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _holds_loaders(kind: type) -> bool:
    return not {DataLoader, Dataset, Sampler, SimpleNamespace, _Globals}.isdisjoint(kind.__mro__)


@functools.cache
def _is_own(module: str | None, home: str) -> bool:
    """Whether it is the user's code: not installed, or in the package that runs the loop."""
    if _package(module) in ("__main__", home):
        return True
    file = getattr(sys.modules.get(module or ""), "__file__", None)
    if not file or _package(module) == "paramserver":
        return False
    return not (file.startswith(_STANDARD) or "site-packages" in file or "dist-packages" in file)

"""Tells the script's own code, which travels by value, from installed packages, which each machine must have."""

import contextlib
import functools
import importlib.metadata
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from paramserver.shares import wheels


class Package(NamedTuple):
    distribution: str
    version: str
    is_published: bool


def is_own(name: str | None) -> bool:
    """Whether the module of this name belongs to the script."""
    top = (name or "").partition(".")[0]
    if top in ("__main__", "__mp_main__"):
        return True
    if top == "paramserver" or not isinstance(module := sys.modules.get(top), ModuleType):
        return False
    attributes = vars(module)
    places = attributes.get("__path__") or [attributes.get("__file__")]
    return _is_own(top, next(iter(places), None))


@functools.cache
def _is_own(top: str, place: str | None) -> bool:
    if place is None:
        return False
    path = Path(place).resolve()
    if {"site-packages", "dist-packages"} & set(path.parts) or path.suffix in (".so", ".pyd"):
        return False
    if path.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve()):
        return False
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    if path.parent == (Path(script).resolve().parent if script else Path.cwd()):
        return True
    return _package(top) is None and not any(path.parent.glob("*.dist-info"))


@functools.lru_cache(maxsize=4096)
def is_installed_file(name: str) -> bool:
    """Also for the server's path of code that was sent here."""
    path = Path(name)
    in_python = name.startswith("<frozen") or path.is_relative_to(sysconfig.get_path("stdlib"))
    return in_python or bool({"site-packages", "dist-packages"} & set(path.parts))


def is_installed(module: ModuleType) -> bool:
    name = vars(module).get("__name__", "")
    return name in sys.modules and not is_own(name)


def is_importable(thing: Any) -> bool:
    """Whether a worker finds this class or function by its name."""
    name = getattr(thing, "__module__", None)
    if is_own(name):
        return False
    found = sys.modules.get(name or "")
    for part in getattr(thing, "__qualname__", "").split("."):
        found = getattr(found, part, None)
    return found is thing


def installed_home(function: Any) -> str | None:
    """The installed module whose globals a function uses. A closure made there must use the worker's copy of them."""
    name = function.__globals__.get("__name__")
    module = sys.modules.get(name)
    return name if module and vars(module) is function.__globals__ and not is_own(name) else None


@functools.cache
def _package(name: str) -> Package | None:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError, ValueError):
        found = importlib.metadata.distribution(name)
        return Package(name, found.version, wheels.is_published(found))
    return None


_distributions = functools.cache(importlib.metadata.packages_distributions)


def versions(modules: Iterable[str]) -> dict[str, Package]:
    """The installed packages behind these modules, by the name that is imported."""
    found = {}
    for top in sorted({name.partition(".")[0] for name in modules} - sys.stdlib_module_names - {"paramserver"}):
        if top not in sys.modules or is_own(top):
            continue
        # Listing every distribution takes a second, so it is left for those that are imported under another name.
        if package := _package(top) or _package(_distributions().get(top, [top])[0]):
            found[top] = package
    return found


def release(version: str) -> str:
    """Without the build, as in 2.6.0+cpu, which rightly differs between machines."""
    return version.partition("+")[0]


def how_to_install(module: str, wanted: Mapping[str, Package]) -> str:
    if package := wanted.get(module.partition(".")[0]):
        name, version = package.distribution, release(package.version)
        if not package.is_published:
            return f"The server has {name} from a folder or a URL. Install it on the worker from the same."
        return f"The server has {name} {version}. On the worker, run: pip install {name}=={version}"
    return "Install it on the worker. If it is one of the script's own files, import it at the top of the script."


def differences(wanted: Mapping[str, Package]) -> list[str]:
    return [
        f"{name} is {release(here.version)} on the worker and {release(version)} on the server"
        for name, version, _ in wanted.values()
        if (here := _package(name)) and release(here.version) != release(version)
    ]

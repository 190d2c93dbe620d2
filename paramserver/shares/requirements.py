"""The packages that a run needs, as the server lists them, and those of them that this machine lacks."""

import contextlib
import importlib.metadata
from collections.abc import Iterable, Iterator
from importlib.metadata import Distribution

from msgspec.structs import replace
from packaging.markers import Marker
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion

from paramserver.protocol.messages import Need, Needs
from paramserver.protocol.release import PYTHON, RELEASE
from paramserver.shares import packages, wheels

TORCH = "torch"
"""Its build, and what that depends on, is each machine's own."""


def installed(name: str) -> Distribution | None:
    return next(iter(importlib.metadata.distributions(name=name)), None)


def of(modules: Iterable[str]) -> list[Need]:
    """What these modules belong to, at the server's versions, with paramserver and all that these depend on."""
    used = {canonicalize_name(each.distribution) for each in packages.versions(modules).values()}
    found: dict[str, Need] = {}
    expanded: set[tuple[str, str]] = set()
    queue = [Requirement(name) for name in sorted({*used, TORCH, wheels.OURS})]
    for wanted in queue:
        name, marker = canonicalize_name(wanted.name), str(wanted.marker or "")
        distribution = installed(name)
        need = found.get(name) or _need(name, distribution, marker, pinned=name in used and name != TORCH)
        accepts = ",".join(filter(None, [need.accepts, str(wanted.specifier)]))
        found[name] = replace(need, accepts=accepts, marker=marker if need.marker == marker else "")
        for extra in ("", *wanted.extras):
            if distribution and name != TORCH and (name, extra) not in expanded:
                expanded.add((name, extra))
                queue += _dependencies(distribution, extra)
    # What the server does without, and no other system would need, a worker can do without too.
    return [need for need in found.values() if need.version or (need.marker and not Marker(need.marker).evaluate())]


def _need(name: str, distribution: Distribution | None, marker: str, *, pinned: bool) -> Need:
    if name == wheels.OURS or (distribution and name != TORCH and not wheels.is_published(distribution)):
        version = distribution.version if distribution and name != wheels.OURS else RELEASE
        return Need(name, version, digest=wheels.digest(name), wheel=wheels.file_name(name))
    version = packages.release(distribution.version) if distribution else ""
    return Need(name, version, f"=={version}" if pinned else "", marker)


def _dependencies(distribution: Distribution, extra: str) -> Iterator[Requirement]:
    for line in distribution.requires or ():
        with contextlib.suppress(InvalidRequirement):
            wanted = Requirement(line)
            if not (wanted.marker and "extra" in str(wanted.marker)):
                # One that names a URL is left out where it is not installed, so that it is never fetched by name.
                yield from [wanted] * (not wanted.url or bool(installed(wanted.name)))
            elif wanted.marker.evaluate({"extra": extra}):
                wanted.marker = None
                yield wanted


def lacking(needs: Needs) -> list[Need]:
    """Under another Python, that is all of them."""
    python = {"python_version": needs.python, "python_full_version": f"{needs.python}.0"}
    wanted = [need for need in needs.packages if not need.marker or Marker(need.marker).evaluate(python)]
    return [need for need in wanted if needs.python != PYTHON or not _is_met(need)]


def _is_met(need: Need) -> bool:
    here = installed(need.name)
    if need.digest:
        return bool(here or need.name == wheels.OURS) and wheels.digest(need.name) == need.digest
    return here is not None and serves(need, here.version)


def serves(need: Need, version: str) -> bool:
    with contextlib.suppress(InvalidVersion):
        return packages.release(version) == need.version or SpecifierSet(need.accepts).contains(version, True)
    return False

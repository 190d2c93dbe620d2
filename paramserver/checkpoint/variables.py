"""The state that the script's loaders, samplers and random generators carry from one loop to the next.

A resumed script makes those objects again, and skips the loops that moved them on. So a checkpoint holds the way to
each from the script's variables, and resuming follows the same way to the new object.
"""

import logging
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgpack
import numpy as np
import torch
import xxhash
from torch.utils.data import DataLoader
from torch.utils.weak import WeakIdKeyDictionary

from paramserver.checkpoint import frames, order, samplers
from paramserver.checkpoint.order import Order
from paramserver.checkpoint.plain import from_plain, restored, to_plain
from paramserver.protocol.errors import UsageError
from paramserver.protocol.tensors import internals, numerics
from paramserver.worker.loops import seeding
from paramserver.worker.loops.loading import ProcessStates
from paramserver.worker.loops.sources import Loop

log = logging.getLogger("paramserver")


@dataclass
class _Notes:
    """On one loader or sampler."""

    attributes: dict[str, Any] = field(default_factory=dict)
    """Those that drawing an order has changed, as plain values."""
    unsaved: list[str] = field(default_factory=list)
    """Those that a checkpoint cannot hold."""
    processes: ProcessStates | None = None
    """Of a loader that a loop has used."""


class Variables:
    def __init__(self, *, saving: bool) -> None:
        self._saving = saving
        self._notes: Any = WeakIdKeyDictionary()
        self._links: frames.Links = {}
        self._generators: dict[int, Any] = {}
        self._holders: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._unmoved: dict[int, tuple[Any, bytes | None]] = {}
        """Generators from before the run. One that it does not move, such as a sweep's, is not the run's to restore."""
        if saving:
            self.look(None)
            self._unmoved = {key: (each, _digest(seeding.state_of(each))) for key, each in self._generators.items()}

    def _notes_on(self, holder: Any) -> _Notes:
        notes: _Notes = self._notes.setdefault(holder, _Notes())
        return notes

    def processes_of(self, loader: DataLoader[Any]) -> ProcessStates:
        notes = self._notes_on(loader)
        notes.processes = notes.processes or ProcessStates(_seeds(loader))
        return notes.processes

    def draw(self, loop: Loop) -> Order:
        loader = loop.data
        if loop.source.kind == "own" or not isinstance(loader, DataLoader):
            return order.draw(loop, starts_processes=False)
        notes = self._notes_on(loader)
        starts = not (loader.persistent_workers and (notes.processes or _running(loader)))
        if starts:
            notes.processes = None
        self.processes_of(loader).turns = 0
        holders = [each for each in samplers.holders(loader) if self._saving and _may_keep_state(each)]
        before = [_digests(holder, loader) for holder in holders]
        drawn = order.draw(loop, starts_processes=starts)
        for holder, digests in zip(holders, before, strict=True):
            self._note_changes(holder, {name for name, _ in _digests(holder, loader).items() - digests.items()})
        return drawn

    def _note_changes(self, holder: Any, changed: set[str]) -> None:
        notes, attributes = self._notes_on(holder), {}
        notes.unsaved = [name for name, value in vars(holder).items() if isinstance(value, Iterator)]
        for name in (changed | notes.attributes.keys()) & vars(holder).keys():
            try:
                attributes[name] = to_plain(vars(holder)[name], name)
            except UsageError:
                # One that each draw makes anew carries nothing over.
                continue
        notes.attributes = attributes

    def look(self, loop: Loop | None) -> None:
        """Find what to save. It needs the script's frames, which are gone by the time that the run closes."""
        objects, links = frames.reachable({"the loop": loop and loop.data})
        self._generators = {key: each for key, each in objects.items() if issubclass(type(each), seeding.GENERATORS)}
        noted = set(map(id, self._notes))
        self._holders = weakref.WeakValueDictionary(
            {key: each for key, each in objects.items() if key in noted or issubclass(type(each), DataLoader)}
        )
        self._links = _leading_to({*self._generators, *self._holders}, links)

    def capture(self) -> dict[str, Any]:
        """Quick enough for every update. `plain` finishes it."""
        holders = {}
        for key, holder in self._holders.items():
            notes = self._notes.get(holder) or _Notes()
            processes = notes.processes and vars(notes.processes) | {"states": dict(notes.processes.states)}
            started = isinstance(holder, DataLoader) and holder.persistent_workers and _running(holder) is not None
            holders[key] = vars(notes) | {"class": type(holder).__name__, "processes": processes, "started": started}
        generators = {key: seeding.state_of(each) for key, each in self._generators.items()}
        return {"links": self._links, "generators": generators, "holders": holders}

    def plain(self, captured: dict[str, Any]) -> dict[str, Any]:
        moved = {
            key: state
            for key, state in captured["generators"].items()
            if key not in self._unmoved or self._unmoved[key][1] != _digest(state)
        }
        holders = {
            key: notes | {"processes": to_plain(notes["processes"], "a loader")}
            for key, notes in captured["holders"].items()
        }
        return captured | {"generators": to_plain(moved, "a generator"), "holders": holders}

    def restore(self, saved: dict[str, Any], loop: Loop | None) -> None:
        """It draws on the global generators, so restore those afterwards."""
        objects, links = frames.reachable({"the loop": loop and loop.data})
        pairs = [(key, objects[live]) for key, live in _matched(saved["links"], links).items()]
        holders = [
            (saved["holders"][key], each)
            for key, each in pairs
            if key in saved["holders"] and saved["holders"][key]["class"] == type(each).__name__
        ]
        for kept, holder in holders:
            # Persistent processes take a seed only when they start, as for the first validation.
            if kept["started"] and holder.persistent_workers and _running(holder) is None:
                iter(holder)
        for kept, holder in holders:
            notes = self._notes_on(holder)
            notes.attributes = to_plain(from_plain(kept["attributes"]), "a sampler")
            notes.processes = kept["processes"] and ProcessStates(**from_plain(kept["processes"]))
            for name, value in from_plain(kept["attributes"]).items():
                vars(holder)[name] = restored(vars(holder).get(name), value)
            for name in kept["unsaved"]:
                log.warning(
                    "%s.%s is an iterator, which a checkpoint cannot hold, so it starts again. To resume exactly, "
                    "keep its position in a number.",
                    kept["class"],
                    name,
                )
        for key, each in pairs:
            if key in saved["generators"] and issubclass(type(each), seeding.GENERATORS):
                seeding.set_state(each, *from_plain(saved["generators"][key]))


def _running(loader: DataLoader[Any]) -> Any:
    return getattr(loader, internals.RUNNING_ITERATOR)


def _seeds(loader: DataLoader[Any]) -> torch.Tensor:
    generator = loader.generator
    return (generator if generator and generator.device.type == "cpu" else torch.default_generator).get_state()


def _may_keep_state(holder: Any) -> bool:
    return hasattr(holder, "__dict__") and not type(holder).__module__.startswith("torch.")


def _digests(holder: Any, loader: DataLoader[Any]) -> dict[str, bytes | None]:
    return {name: _digest(value) for name, value in vars(holder).items() if value is not loader.dataset}


def _digest(value: Any) -> bytes | None:
    try:
        return xxhash.xxh3_128_digest(msgpack.packb(value, default=_stand_in))
    except ValueError:
        return None


def _stand_in(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and not value.is_sparse:
        return numerics.digest(value)
    if isinstance(value, np.ndarray | np.generic):
        return xxhash.xxh3_128_digest(value.tobytes())
    if isinstance(value, int):
        return str(value)
    return list(value) if isinstance(value, deque | set) else id(value)


def _leading_to(wanted: set[int], links: frames.Links) -> frames.Links:
    while more := {key for key, members in links.items() if not wanted.isdisjoint(members.values())} - wanted:
        wanted = wanted | more
    return {key: {name: to for name, to in links[key].items() if to in wanted} for key in wanted if key in links}


def _matched(saved: frames.Links, live: frames.Links) -> dict[int, int]:
    """Each saved object with the one that the same names lead to now. The shortest way decides."""
    pairs: dict[int, int] = {}
    waiting = deque([(frames.ROOT, frames.ROOT)])
    while waiting:
        then, now = waiting.popleft()
        for name, old in saved.get(then, {}).items():
            new = live.get(now, {}).get(name)
            if new is not None and old not in pairs and new not in pairs.values():
                pairs[old] = new
                waiting.append((old, new))
    return pairs

"""A State's Python objects at one moment. It is taken and compared on every call, so both run at the speed of C."""

import contextlib
import functools
import operator
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, compress
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from paramserver.protocol.tensors import internals
from paramserver.shares import caches
from paramserver.shares.reachable import PLAIN, State

ABSENT: Any = type("Absent", (), {})()
_WRAPPERS = (tuple, functools.partial, weakref.ref, types.BuiltinMethodType, types.MethodType, staticmethod, property)
_OPAQUE_BYTES = 1 << 16
"""A larger object, such as a tokenizer, takes long to pickle. It is compared only as a call begins."""


class Difference(NamedTuple):
    name: str
    holder: Any
    key: Any
    """ABSENT where the whole holder is meant."""
    old: Any
    new: Any


def _values(mapping: Any) -> Iterable[Any]:
    """A view that follows the mapping. A subclass's own method may return a list."""
    return mapping.values() if type(mapping) in (dict, OrderedDict) else _Values(mapping)


class _Values:
    def __init__(self, mapping: Any) -> None:
        self._mapping = mapping

    def __iter__(self) -> Iterator[Any]:
        yield from self._mapping.values()


def _pickled(thing: Any) -> bytes | None:
    try:
        return bytes(cloudpickle.dumps(thing))
    except Exception:
        return None


def _bytes(array: Any) -> bytes:
    return bytes(array) if isinstance(array, bytearray) else array.tobytes()


def _same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and type(old) in PLAIN and old == new)


def _is_compilers(key: Any) -> bool:
    """`torch.compile` leaves notes for itself on tensors."""
    return isinstance(key, str) and key.startswith(internals.COMPILERS_NOTES)


class Snapshot:
    def __init__(self, state: State) -> None:
        self.state = state
        # Most are a module's tables of hooks, which are empty.
        self._empty = [each for each in (*state.mappings, *state.collections) if not len(each)]
        self._mappings, self._collections = list(filter(len, state.mappings)), list(filter(len, state.collections))
        self._filled = [*self._mappings, *self._collections]
        self._lengths = list(map(len, self._filled))
        self._views = [*self._mappings, *map(_values, self._mappings), *self._collections]
        self.contents = list(chain.from_iterable(self._views))
        self._arrays = [(array, _bytes(array), _copy_of_objects(array)) for array in state.arrays]
        pickles = [(thing, _pickled(thing)) for thing in state.opaque]
        self._opaque = [(thing, data) for thing, data in pickles if data and len(data) <= _OPAQUE_BYTES]
        self._opaque_states = [
            thing.__getstate__() if hasattr(thing, "__setstate__") else None for thing, _ in self._opaque
        ]
        state.large += [(thing, data) for thing, data in pickles if data and len(data) > _OPAQUE_BYTES]
        state.opaque = [thing for thing, _ in self._opaque]

    def holds(self) -> bool:
        """Whether every object still holds the very same things."""
        return (
            not any(map(len, self._empty))
            and self._lengths == list(map(len, self._filled))
            and all(map(operator.is_, self.contents, chain.from_iterable(self._views)))
            and all(_bytes(array) == data for array, data, _ in self._arrays)
            and all(_pickled(thing) == data for thing, data in self._opaque)
        )

    def holds_all(self) -> bool:
        """With the large objects."""
        return self.holds() and all(_pickled(thing) == data for thing, data in self.state.large)

    def _changed(self) -> Iterator[tuple[Any, Any]]:
        """Each mapping or collection that changed, with what it held."""
        for holder in filter(len, self._empty):
            yield holder, [] if isinstance(holder, list | set | deque) else {}
        lengths = iter(self._lengths)
        total, at = sum(self._lengths[: len(self._mappings)]), 0
        for mapping, length in zip(self._mappings, lengths, strict=False):
            keys, values = self.contents[at : at + length], self.contents[total + at : total + at + length]
            if len(mapping) != length or not all(map(operator.is_, keys + values, chain(mapping, mapping.values()))):
                yield mapping, dict(zip(keys, values, strict=True))
            at += length
        at = 2 * total
        for collection, length in zip(self._collections, lengths, strict=True):
            items = self.contents[at : at + length]
            if len(collection) != length or not all(map(operator.is_, items, collection)):
                yield collection, items
            at += length

    def differences(self) -> list[Difference]:
        state, found = self.state, []
        for holder, old in self._changed():
            if isinstance(holder, caches.CacheView):
                continue
            if isinstance(old, list):
                found.append(Difference(state.names[id(holder)], holder, ABSENT, old, list(holder)))
                continue
            new = dict(holder.items())
            found += [
                Difference(state.name_of(holder, key), holder, key, old.get(key, ABSENT), new.get(key, ABSENT))
                for key in old | new
                if not _same(old.get(key, ABSENT), new.get(key, ABSENT)) and not _is_compilers(key)
            ]
        whole = [array for array, data, _ in self._arrays if _bytes(array) != data]
        whole += [thing for thing, data in self._opaque if _pickled(thing) != data]
        return found + [Difference(state.names[id(thing)], thing, ABSENT, ABSENT, thing) for thing in whole]

    def restore(self) -> None:
        if self.holds():
            return
        for holder, old in list(self._changed()):
            if not isinstance(holder, caches.CacheView):
                _refill(holder, old)
        for array, data, objects in self._arrays:
            if isinstance(array, bytearray):
                array[:] = data
            elif _bytes(array) != data:
                array[...] = np.frombuffer(data, array.dtype).reshape(array.shape) if objects is None else objects
        for (thing, data), saved in zip(self._opaque, self._opaque_states, strict=True):
            if saved is not None and _pickled(thing) != data:
                thing.__setstate__(saved)


def _copy_of_objects(array: Any) -> Any:
    return array.copy() if isinstance(array, np.ndarray) and array.dtype.hasobject else None


def _refill(holder: Any, old: Any) -> None:
    if isinstance(old, list):
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(old)
        return
    for key in [key for key in holder if key not in old]:
        del holder[key]
    for key, value in old.items():
        if key not in holder or holder[key] is not value:
            holder[key] = value
    if isinstance(holder, dict) and not all(map(operator.is_, holder, old)):
        holder.clear()
        holder.update(old)


def _replaced(value: Any, replace: Callable[[Any], Any]) -> Any:
    """An unchangeable wrapper around something that is replaced has to be made again."""
    if (new := replace(value)) is not value:
        return new
    if not isinstance(value, _WRAPPERS):
        return value
    if isinstance(value, tuple):
        items = [_replaced(item, replace) for item in value]
        if not all(map(operator.is_, items, value)):
            return getattr(type(value), "_make", type(value))(items)
    elif isinstance(value, functools.partial):
        if (args := _replaced(value.args, replace)) is not value.args:
            keywords = {key: _replaced(each, replace) for key, each in value.keywords.items()}
            return functools.partial(value.func, *args, **keywords)
    elif isinstance(value, weakref.ref):
        if (new := replace(value())) is not value():
            return weakref.ref(new)
    elif isinstance(value, staticmethod | property):
        inner = value.fget if isinstance(value, property) else value.__func__
        if (new := replace(inner)) is not inner:
            return value.getter(new) if isinstance(value, property) else staticmethod(new)
    elif (new := replace(value.__self__)) is not value.__self__:
        return getattr(new, value.__name__)
    return value


def replace_everywhere(state: State, kind: Any, replace: Callable[[Any], Any]) -> list[tuple[Any, Any, Any]]:
    """`replace` is asked about each value of this `kind`. Returns the holder, key and former value of each change."""
    undo = []
    concerns = functools.cache(lambda each: issubclass(each, (kind, *_WRAPPERS)))
    holder: Any
    for holder in filter(len, (*state.mappings, *state.collections)):
        if isinstance(holder, set | caches.CacheView):
            continue
        values, items = (holder.values(), holder.items()) if hasattr(holder, "items") else (holder, enumerate(holder))
        for key, value in list(compress(items, map(concerns, map(type, values)))):
            if (new := _replaced(value, replace)) is not value:
                holder[key] = new
                undo.append((holder, key, value))
    return undo


@contextlib.contextmanager
def substituted(state: State, kind: Any, replace: Callable[[Any], Any]) -> Iterator[None]:
    """Within it, the State holds what `replace` gives for each value of this `kind`."""
    undo = replace_everywhere(state, kind, replace)
    try:
        yield
    finally:
        for holder, key, value in reversed(undo):
            holder[key] = value

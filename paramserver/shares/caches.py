"""`functools.lru_cache` around the script's own functions. Its entries are state like any other, but cannot be written.

So only a plain call fills one. Shares, the check and workers use a `Copy`, which leaves no trace.
"""

import functools
import gc
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

Cache = functools._lru_cache_wrapper
_KEYWORDS = "the keywords follow"


class CacheView(Mapping[Any, Any]):
    """A live view. The garbage collector is the only way in."""

    def __init__(self, cache: Any) -> None:
        self._cache = cache

    def _now(self) -> dict[Any, Any]:
        if not self._cache.cache_info().currsize:
            return {}
        found = gc.get_referents(self._cache)
        at = next(at for at, each in reversed(list(enumerate(found))) if each is self._cache.__wrapped__) - 1
        if self._cache.cache_info().maxsize is None:
            return dict(found[at])
        # Each link of a bounded cache shows its key and then its value.
        links = [each for each in found[1:at] if each is not type(next(iter(found[at].values())))]
        values = {id(key): value for key, value in zip(links[::2], links[1::2], strict=True)}
        return {key: values[id(key)] for key in found[at]}

    def __iter__(self) -> Iterator[Any]:
        return iter(self._now())

    def __len__(self) -> int:
        return int(self._cache.cache_info().currsize)

    def __getitem__(self, key: Any) -> Any:
        return self._now()[key]

    def values(self) -> Any:
        return self._now().values()

    def items(self) -> Any:
        return self._now().items()


def portable(cache: Any) -> list[tuple[Any, Any]]:
    """The entries, without the marker that is another object in each process."""
    return [
        (tuple(_KEYWORDS if type(each) is object else each for each in key) if type(key) is tuple else (key,), value)
        for key, value in CacheView(cache).items()
    ]


class CacheCopy:
    """It answers from the cache's entries, and adds none."""

    def __init__(self, on_miss: Callable[[], None] | None = None) -> None:
        self._on_miss = on_miss

    def fill(self, contents: tuple[Any, bool, list[tuple[Any, Any]]]) -> None:
        self.__wrapped__, self._typed, self._pairs = contents

    @functools.cached_property
    def _entries(self) -> dict[Any, Any]:
        """Not before it is used, since a key may hold an object that is still being unpickled."""
        return dict(self._pairs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        key = (*args, *([_KEYWORDS] if kwargs else []), *(each for pair in kwargs.items() for each in pair))
        key += tuple(map(type, (*args, *kwargs.values()))) if self._typed else ()
        if key in self._entries:
            return self._entries[key]
        if self._on_miss:
            self._on_miss()
        return self.__wrapped__(*args, **kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)


def contents(cache: Any) -> tuple[Any, bool, list[tuple[Any, Any]]]:
    return cache.__wrapped__, cache.cache_parameters()["typed"], portable(cache)

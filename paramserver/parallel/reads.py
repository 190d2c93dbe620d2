"""Which outputs of one kind of call the script reads, and the values of those that it reads unexpectedly."""

import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from paramserver.launch.interrupts import ctrl_c_postponed
from paramserver.parallel import unread
from paramserver.parallel.replay import AssignedPiece, Replay
from paramserver.parallel.weight_copies import WeightCopies
from paramserver.shares import trees
from paramserver.shares.answers import Opaque
from paramserver.shares.doubt import Doubt
from paramserver.shares.following.sites import Keys
from paramserver.shares.following.tags import Layout
from paramserver.shares.held import Held
from paramserver.shares.withholding import Reading

LEAST = 64 << 10
"""Bytes. A smaller output costs less to bring than to leave."""

OF_THE_WEIGHTS = 1 / 100
"""So does one below this part of the weights that are trained, since leaving it takes a copy of those."""

MOST_CALLS = 3
"""Whose unread outputs the script may hold on to. Beyond that it is taken to be collecting them."""

_UNJOINABLE = 8

_alive: weakref.WeakSet[Any] = weakref.WeakSet()


def with_values(arguments: Any) -> Any:
    """A call's arguments, of which some may be another call's unread outputs."""
    kinds = unread.Unread, unread.UnreadObject
    if _alive and any(type(each) in kinds for each in trees.leaves(arguments, fields=True)):
        return trees.mapped_with_keys(arguments, lambda _, leaf: unread.value_of(leaf))
    return arguments


class Reads:
    def __init__(self, forget_checks: Callable[[], None]) -> None:
        """A check holds only for the outputs that it compared."""
        self._read: frozenset[Keys] = frozenset()
        self._unjoinable: frozenset[Keys] = frozenset()
        self._hides, self._forget_checks = True, forget_checks
        self._calls: deque[list[weakref.ref[Callable[[], Any]]]] = deque()

    def expected(self, held: Held, keep: Sequence[Any] | None) -> Reading:
        trains, affordable = torch.is_grad_enabled(), WeightCopies.affordable(held)
        if keep is not None and trains:
            return Reading(self._read, LEAST, keep, self._hides, self._unjoinable)
        least = max(LEAST, OF_THE_WEIGHTS * held.trained_bytes * trains) if affordable else float("inf")
        return Reading(self._read, least, None, self._hides and affordable, self._unjoinable)

    def could_leave_out(self, doubt: Doubt) -> bool:
        known = doubt.output in self._unjoinable or doubt.output in self._read
        return bool(doubt.output) and self._hides and not known and len(self._unjoinable) < _UNJOINABLE

    def leaves_out(self, doubt: Doubt) -> bool:
        """Whether the call is worth trying again without the output that this is about."""
        if not self.could_leave_out(doubt):
            return False
        self._unjoinable |= {doubt.output}
        self._forget_checks()
        return True

    def was_read(self, keys: Keys | None) -> None:
        """None is for any that cannot be joined."""
        if keys is not None:
            self._read |= {keys}
        elif self._hides:
            self._hides = False
            self._forget_checks() if self._unjoinable else None

    def bound(self) -> None:
        """Before a call. Each one with an unread output holds its arguments, and perhaps a copy of the weights."""
        self._calls = deque(call for call in self._calls if any(each() for each in call))
        while len(self._calls) >= MOST_CALLS:
            for fetch in filter(None, [each() for each in self._calls.popleft()]):
                fetch()

    def note(self, fetches: Sequence[Callable[[], Any]]) -> None:
        self._calls.append(list(map(weakref.ref, fetches)))


class Withheld:
    """The outputs of one call that stayed behind. Nothing here holds them, so that dropping them frees the rest."""

    def __init__(self, reads: Reads, replay: Callable[[], Replay], parts: Sequence[AssignedPiece]) -> None:
        self._reads, self._replay, self._parts = reads, replay, parts
        self._fetches: list[Callable[[], Any]] = []
        self._pinned: list[AssignedPiece] = []
        self._tensors: Callable[[AssignedPiece], Mapping[int, Tensor]] | None = None

    def tensor(self, keys: Keys, indices: Sequence[int], layout: Layout | None, parts: Sequence[Tensor]) -> Tensor:
        replay = self._replay()
        self._tensors = self._tensors or cache(partial(_withheld_of, replay))
        values: list[Callable[[], Tensor]] = []
        for part, index, tensor in zip(self._parts, indices, parts, strict=True):
            if index in part.withheld:
                values.append(partial(_one_of, self._tensors, part, index))
                self._pinned.append(part)
            else:
                values.append(tensor.detach().detach)
        fetch = self._once(partial(_joined, layout, values, replay.held.device), keys)
        return unread.joined(layout, parts, replay.held.device, fetch)

    def objects(self, output: Any, whole: Callable[[], AssignedPiece], *, followed: bool) -> Any:
        """The joined output, with something that acts as each Opaque's value."""
        compute: list[Callable[[], Any]] = []

        def stand_in(keys: Keys, leaf: Any) -> Any:
            if type(leaf) is not Opaque:
                return leaf
            if not compute:
                self._pinned.append(part := whole())
                replay = self._replay()
                compute.append(cache(partial(replay.apart, partial(replay.output, part, followed=followed))))
            return unread.UnreadObject(leaf.kind, self._once(partial(_at, compute[0], keys), None))

        return trees.mapped_with_keys(output, stand_in)

    def _once(self, compute: Callable[[], Any], keys: Keys | None) -> Callable[[], Any]:
        self._fetches.append(fetch := _Once(compute, partial(self._reads.was_read, keys)))
        _alive.add(fetch)
        return fetch

    def close(self, fingerprints: Callable[[], Mapping[int, bytes]]) -> None:
        """Before the script can change anything."""
        if self._fetches:
            self._replay().pin(self._pinned, fingerprints())
            self._reads.note(self._fetches)
        self._fetches, self._tensors = [], None


class _Once:
    def __init__(self, compute: Callable[[], Any], then: Callable[[], None]) -> None:
        self._compute: Callable[[], Any] | None = compute
        self._then, self._value = then, None

    def __call__(self) -> Any:
        if self._compute:
            self._then()
            with ctrl_c_postponed():
                self._value, self._compute = self._compute(), None
        return self._value


def _withheld_of(replay: Replay, part: AssignedPiece) -> dict[int, Tensor]:
    def work() -> dict[int, Tensor]:
        with replay.forward(part) as (computed, _):
            return {index: computed.tensors[index].detach().clone() for index in part.withheld}

    return replay.apart(work)


def _one_of(tensors: Callable[[AssignedPiece], Mapping[int, Tensor]], part: AssignedPiece, index: int) -> Tensor:
    return tensors(part)[index]


def _joined(layout: Layout | None, values: Sequence[Callable[[], Tensor]], device: torch.device) -> Tensor:
    parts = [value() for value in values]
    with torch.inference_mode(False), torch.no_grad():
        return layout.joined([part.to(device) for part in parts]) if layout else parts[0]


def _at(output: Callable[[], Any], keys: Keys) -> Any:
    value = output()
    for key in keys:
        value = (trees.children(value.value if type(value) is Opaque else value, fields=True) or {})[key]
    return value.value if type(value) is Opaque else value

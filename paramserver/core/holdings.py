"""The one record of what each worker holds, and so of the bytes that bringing it up to date would move."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from enum import Enum, auto

from paramserver.core.work import WorkerId


class Standing(Enum):
    LOADING = auto()
    LOADED = auto()
    SET_ASIDE = auto()


@dataclass
class HeldTarget:
    code: object = None
    """Stands for the pickle that was last sent."""
    standing: Standing = Standing.LOADING
    most: int | None = None
    """The samples that it may compute at once, since more did not fit in its memory."""


@dataclass
class Holding:
    """Of one connection. Whatever has been sent counts, since a worker loads it whatever becomes of the lease."""

    revisions: dict[int, int] = field(default_factory=dict)
    """By tensor."""
    bases: dict[int, int] = field(default_factory=dict)
    """The revisions that it keeps aside, for differences to be added to."""
    targets: dict[int, HeldTarget] = field(default_factory=dict)
    counted: bool = False
    """Whether its latest push counted, which decides what its codec keeps of that."""


class Holdings:
    def __init__(self) -> None:
        self.of: defaultdict[WorkerId, Holding] = defaultdict(Holding)
        self.revisions: defaultdict[int, int] = defaultdict(int)
        """By tensor, the one in which it last changed."""

    def lacking(self, worker: WorkerId, keys: Iterable[int]) -> list[int]:
        held, current = self.of[worker].revisions, self.revisions
        return [key for key in keys if held.get(key) != current[key]]

    def holds(self, worker: WorkerId, keys: Iterable[int]) -> None:
        """The worker has these as they are now, and no others."""
        holding = self.of[worker]
        holding.revisions, holding.bases = {key: self.revisions[key] for key in keys}, {}

    def lost(self, worker: WorkerId) -> None:
        self.of.pop(worker, None)

    def forget(self, keys: Collection[int], workers: Iterable[WorkerId] | None = None) -> None:
        """These workers have dropped the tensors. With None, the server has too."""
        tables = [self.revisions] if workers is None else list[dict[int, int]]()
        for worker in self.of if workers is None else workers:
            tables += [self.of[worker].revisions, self.of[worker].bases]
        for table in tables:
            for key in keys:
                table.pop(key, None)

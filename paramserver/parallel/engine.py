"""What a parallel call needs of the machines. An engine moves bytes and tensors, and never looks inside them."""

import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

from torch import Tensor

from paramserver.protocol.tensors.bundle import Bundle
from paramserver.shares.program import Program

WorkerId = int


class Plan(NamedTuple):
    own: int
    """The size of the server's share, which comes first in the batch. It is never 0."""
    workers: dict[WorkerId, int]
    """The other shares' sizes, in the batch's order."""
    why_alone: str | None = None
    """Set if `workers` is empty."""


class Unanswered(NamedTuple):
    """The server has to compute this share itself."""

    error: str | None = None
    """What the worker raised. None if it was lost or late, which says nothing against it."""


class Pushes(NamedTuple):
    sums: dict[int, Tensor]
    """Summed over the workers, by key, each like its tensor and the caller's to keep. Some may be sparse.

    A share whose gradient is not finite counts as unanswered.
    """
    replies: dict[WorkerId, Bundle | Unanswered]
    counted: dict[WorkerId, set[int]]
    """For each unanswered share, the keys whose gradient is in `sums` already. A replay must add only the others."""


class RemoteCall(ABC):
    """The workers' shares of one call. Each method returns within a deadline, whatever happens to the workers."""

    @abstractmethod
    def outputs(self) -> dict[WorkerId, Bundle | Unanswered]:
        """Call it straight after computing the server's share, since that is how the server's speed is measured."""

    @abstractmethod
    def overwritten(self) -> set[int]:
        """The keys of the program's tensors for which a later call has given workers other values."""

    @abstractmethod
    def backward(self, seeds: Mapping[WorkerId, Bundle]) -> None:
        """Start backward on these workers. With `retain_graph` it may come more than once."""

    @abstractmethod
    def gradients(self) -> Pushes:
        """Call it straight after the server's own backward."""

    @abstractmethod
    def free(self) -> None:
        """Let the workers drop their activations. It may come from a finalizer, on any thread, and more than once."""


class Engine(ABC):
    even: bool
    """`--shares even`."""
    untimed_seconds = 0.0

    @abstractmethod
    def untried(self, program: Program) -> list[WorkerId]:
        """The workers that hold this target and whose first answer is yet to be checked. Others are sent it."""

    @abstractmethod
    def approve(self, worker: WorkerId, program: Program) -> None: ...

    @abstractmethod
    def set_aside(self, worker: WorkerId, program: Program, reason: str) -> None:
        """Give it no more of this target, and tell the user and the worker why."""

    @abstractmethod
    def has_workers(self) -> bool:
        """Quick. While it is false, nothing need be pickled or checked."""

    @contextlib.contextmanager
    def untimed(self) -> Iterator[None]:
        """Around a check or a trial, which must not make its step look slow."""
        began = time.perf_counter()
        try:
            yield
        finally:
            self.untimed_seconds += time.perf_counter() - began

    @abstractmethod
    def plan(self, program: Program, kind: Hashable, samples: int, least: int) -> Plan:
        """Shares of at least `least` samples for approved workers. Speeds are measured apart for each `kind`."""

    @abstractmethod
    def start(
        self, program: Program, requests: Mapping[WorkerId, Bundle], *, backward: bool, trial: bool = False
    ) -> RemoteCall:
        """Send the latest plan's shares, with the weights that changed. `backward` says that one may follow.

        A `trial` needs no plan, is not timed, and is never compressed.
        """

    @abstractmethod
    def record(self, name: str, samples: int, *, seconds: float, training: bool, whole_because: str | None) -> None:
        """After each call of a target, spread or not, for the status and the page."""

    @abstractmethod
    def forget(self, target: int) -> None:
        """The target has been collected. It may come from a finalizer, on any thread."""

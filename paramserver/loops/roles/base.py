"""What `Run` needs of a role."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from typing import Any, Protocol

from paramserver.protocol.messages import Position
from paramserver.protocol.tensors.average import Totals
from paramserver.worker.loading import Turn
from paramserver.worker.report import Report
from paramserver.worker.sources import Loop


class RunFigures(Protocol):
    version: int
    totals: Totals


class Role(ABC):
    is_server = True
    worker_id = 0
    ended_script = False
    """Whether it raised SystemExit because the run was over, which a handler at exit has no other way to see."""
    seed: int
    figures: RunFigures

    @abstractmethod
    def epochs(self, loop: int, total: int | None) -> Generator[int, None, None]: ...

    @abstractmethod
    def turns(self, position: Position, loop: Loop, *, stands_alone: bool) -> Generator[Turn, None, None]:
        """Each turn is answered before the next is asked for."""

    def answer(self, report: Report) -> None:
        raise NotImplementedError

    @abstractmethod
    def close(self, error: BaseException | None) -> None:
        """`error` is what ended the script, if it did not finish."""

    def status(self) -> dict[str, Any]:
        raise NotImplementedError


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__

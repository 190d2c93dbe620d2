"""What `Run` needs of a role."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Generator
from typing import Any

from paramserver.monitor.status import Figures
from paramserver.protocol.messages import Position
from paramserver.worker.loops.loading import Turn
from paramserver.worker.loops.sources import Loop
from paramserver.worker.loops.turn_report import TurnReport


class Role(ABC):
    is_server = True
    worker_id = 0
    ended_script = False
    """Whether it raised SystemExit because the run was over, which a handler at exit has no other way to see."""
    broke_out: str | None = None
    """What to say of a `break` that took a worker out of a turn."""
    seed: int
    figures: Figures

    @abstractmethod
    def epochs(self, loop: int, total: int | None) -> Generator[int, None, None]: ...

    @abstractmethod
    def turns(self, position: Position, loop: Loop, *, stands_alone: bool) -> Generator[Turn, None, None]:
        """Each turn is answered before the next is asked for."""

    def answer(self, report: TurnReport) -> None:
        raise NotImplementedError

    def warn(self, text: str) -> None:
        logging.getLogger("paramserver").warning("%s", text)

    def asked_for_server(self) -> None:  # noqa: B027
        """The script has read `run.is_server` inside a turn."""

    @abstractmethod
    def close(self, error: BaseException | None) -> None:
        """`error` is what ended the script, if it did not finish."""

    def status(self) -> dict[str, Any]:
        raise NotImplementedError

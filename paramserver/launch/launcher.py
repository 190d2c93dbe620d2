"""What torchrun and srun have in common: they start one command several times, and number the copies."""

import os
from abc import ABC, abstractmethod
from pathlib import Path

from paramserver.protocol.errors import UsageError
from paramserver.protocol.transport.addresses import Address


class Launcher(ABC):
    """Rank 0 serves, and leaves word for the others of where it listens."""

    name: str
    rank_variable: str
    size_variable: str
    counts: tuple[str, ...]
    """The variables from which a training library would learn of the other ranks."""
    is_private = True
    """Only the user can read and write what rank 0 publishes."""

    def __init__(self) -> None:
        self.size = self.number(self.size_variable, least=1)
        self.rank = self.number(self.rank_variable)
        if self.rank >= self.size:
            raise UsageError(
                f"{self.rank_variable} is {self.rank} and {self.size_variable} is {self.size}, but ranks count from 0. "
                "Correct one of them."
            )

    def text(self, variable: str) -> str:
        if not (text := os.environ.get(variable, "").strip()):
            raise UsageError(
                f"The environment is partly that of {self.name}, and {variable} is not set. Start the script with "
                f"{self.name}, or to train alone, unset {self.size_variable} and {self.rank_variable}."
            )
        return text

    def number(self, variable: str, *, least: int = 0, most: int = 2**32) -> int:
        text = self.text(variable)
        if not (text.isdecimal() and len(text) < 20 and least <= int(text) <= most):
            raise UsageError(f"{variable} needs a whole number from {least} to {most:,}, and is {text!r}.")
        return int(text)

    @classmethod
    def hide_other_ranks(cls) -> None:
        """They do not run the rest of the script, so a library that looked for them would wait for ever."""
        os.environ.update({variable: "1" for variable in cls.counts if variable in os.environ})

    @abstractmethod
    def on_one_machine(self) -> bool: ...

    def threads(self) -> int | None:
        """What the launcher allows each rank, if it has not told torch itself."""
        return None

    @abstractmethod
    def run_dir(self, argv: list[str]) -> Path:
        """For a script that names none. It is the same after a restart, so that the run resumes."""

    def port(self, wait: float) -> int:
        """Where the server should listen, or 0 for any free port."""
        return 0

    @abstractmethod
    def publish(self, server: Address, token: str) -> None:
        """`token` may be a KEY. It is empty if the user gave one, which then stays off the launcher's channel."""

    def withdraw(self) -> None:  # noqa: B027
        """The server has stopped."""

    @abstractmethod
    def look_up(self, bind: Address, wait: float) -> tuple[Address, str]:
        """What rank 0 publishes. Raises Error if it has not after `wait` seconds."""

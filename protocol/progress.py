"""When to say how far something slow has come."""

import time

_EVERY = 5.0


class Progress:
    def __init__(self, quiet: float = 3.0) -> None:
        """What ends within `quiet` seconds is not worth a line."""
        self._began = time.perf_counter()
        self._due = self._began + quiet

    def is_due(self) -> bool:
        """Ever less often, so that an hour takes some twenty lines."""
        if (now := time.perf_counter()) < self._due:
            return False
        self._due = now + max(_EVERY, (now - self._began) / 3)
        return True

    def so_far(self) -> str:
        seconds = time.perf_counter() - self._began
        return f", after {seconds:.0f} s" if seconds >= 1 else ""

"""The stretches in which a run could not train, as for want of workers. They are no part of its time."""

import time

SHORTEST = 1.0
"""Seconds. Workers take a moment to reach each loop, which is part of training."""

_KEPT = 100


class Waits:
    """One thread begins and ends them, and any may list them."""

    def __init__(self) -> None:
        self._state: tuple[list[tuple[float, float]], float | None] = [], None

    def begin(self) -> None:
        over, since = self._state
        self._state = over, since or time.time()

    def end(self) -> None:
        if self._state[1] is not None:
            over = self.listed()
            if len(over) > _KEPT:
                (began, ended), (next_began, next_ended) = over[:2]
                over[:2] = [(next_began - (ended - began), next_ended)]
            self._state = over, None

    def listed(self) -> list[tuple[float, float]]:
        """When each began and ended. One that goes on ends now."""
        (over, since), now = self._state, time.time()
        return over + ([(round(since, 3), round(now, 3))] if since is not None and now - since >= SHORTEST else [])

"""How long one worker's process may be silent.

Heartbeats need Python's lock, so a step that holds it looks like death. It is told apart by coming back.
"""

from collections import deque

SILENCE = 0.6
"""Seconds without a word, three heartbeats' worth, after which others take over a worker's share."""

REMEMBERED_FOR = 60.0

GROWTH = 4
"""The most that one return raises the timeout by, since a laptop that slept for a night says nothing of its steps."""


class Silences:
    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._ended: deque[float] = deque([0.0, 0.0], maxlen=2)
        self._ended_at = self._present = 0.0
        self._given_up_since: float | None = None

    def too_long(self, seconds: float, now: float) -> bool:
        """Whether to work around it. One silence is a hiccup, and two are how this worker computes."""
        if seconds > SILENCE:
            self._present = seconds
        habit = min(self._ended) if now - seconds < self._ended_at + REMEMBERED_FOR else 0.0
        return seconds > SILENCE + 1.5 * habit

    def heard(self, now: float) -> None:
        if self._present:
            self._ended.append(self._present)
            self._ended_at, self._present = now, 0.0

    def given_up(self, last_heard: float) -> None:
        self._given_up_since = last_heard

    def came_back(self, now: float) -> bool:
        """Whether it had been given up for its silence, and so has a longer timeout from here on."""
        since, self._given_up_since = self._given_up_since, None
        if since is not None:
            self.timeout = min(2 * (now - since), GROWTH * self.timeout)
        return since is not None

"""How many backwards of a target add up before their gradient is needed. A wrong guess costs only time."""

from collections import deque
from statistics import median_low


class Period:
    def __init__(self) -> None:
        self.number = 0
        """Of those that have ended."""
        self.backwards = 0
        self.usual = 1
        self._lengths: deque[int] = deque(maxlen=3)
        """Three, so that an epoch's short last step changes nothing."""
        self._stepped = True

    def went_backward(self) -> bool:
        """Returns whether the next use of a gradient has to be seen. A loop that steps each time is left alone."""
        self.backwards, stepped, self._stepped = self.backwards + 1, self._stepped, False
        return not (stepped and self.backwards == self.usual == 1)

    def end(self, *, stepped: bool = False) -> None:
        self._stepped |= stepped
        if self.backwards:
            self._lengths.append(self.backwards)
            self.number, self.backwards, self.usual = self.number + 1, 0, median_low(self._lengths)

    @property
    def left(self) -> int:
        """The backwards that are expected yet. Past the usual number, there is no telling which is the last."""
        return self.usual - self.backwards if self.backwards < self.usual else 2

    @property
    def is_over(self) -> bool:
        return self.backwards == self.usual

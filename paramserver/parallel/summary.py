"""Says in one line what of a target is spread, or why little is: after its first few calls, and when that changes."""

import collections
import time
from collections.abc import Callable

from paramserver.monitor.console import log
from paramserver.monitor.formatting import counted, listed
from paramserver.parallel.accounting import Spreading
from paramserver.parallel.report import Report
from paramserver.parallel.spreadable import Outcome

CALLS = 8
FEWEST_CALLS, SECONDS = 3, 15.0
"""Where calls are slow, fewer are waited for."""

_LINES = 6


class Summary:
    def __init__(
        self,
        report: Report,
        family: Report,
        parts: Callable[[], tuple[list[str], float]],
        advice: Callable[[str | None], str],
        improvement: Callable[[], str | None],
    ) -> None:
        """`advice` is given the reason why little is spread, or None. A `family` of entries gives each reason once.

        `improvement` is for a target that is spread, and is no part of the log.
        """
        self.spreading = Spreading()
        self._family, self._improvement = family, improvement
        self._shown: object = None
        self._shown_at = 0.0
        self._report, self._parts, self._advice = report, parts, advice
        self._calls: list[tuple[str | None, int, int]] = []
        self._began, self._trains = 0.0, False
        self._before: object = None
        self._said: set[object] = set()

    def add(self, outcome: Outcome, *, training: bool) -> None:
        if training and not self._trains:
            self._trains, self._calls, self._said = True, [], set()
        if training != self._trains:
            return
        self._began = self._began if self._calls else time.perf_counter()
        self._calls.append((outcome.cause, outcome.size, outcome.by_workers))
        if len(self._calls) >= (FEWEST_CALLS if time.perf_counter() - self._began > SECONDS else CALLS):
            self._say()
            self._calls = []

    def _remedy(self, cause: str) -> str | None:
        advice = self._advice(cause)
        return (
            f"{self._report.name} stays on the server, because {cause}. {advice}"
            if advice
            else self._report.warning_of(cause)
        )

    def _say(self) -> None:
        report, spread = self._report, [each for each in self._calls if not each[0]]
        causes = collections.Counter(cause for cause, _, _ in self._calls if cause)
        cause = None if 2 * len(spread) >= len(self._calls) else causes.most_common(1)[0][0]
        names, fraction = self._parts()
        state = cause or tuple(names)
        # A later reason has to last, since the server is timed alone now and then.
        lasts, self._before = not (cause and self._said) or state == self._before, state
        if not lasts:
            return
        if state != self._shown or time.perf_counter() - self._shown_at >= SECONDS:
            self._shown, self._shown_at = state, time.perf_counter()
            if cause:
                self.spreading = Spreading(best_change=self._remedy(cause))
            else:
                self.spreading = Spreading(names, fraction, self._improvement())
        if state in self._said or len(self._said) >= _LINES:
            return
        self._said.add(state)
        calls = f"{len(spread)} of its last {counted(len(self._calls), 'call')}"
        if cause:
            line = f"{report.name} {'mostly ' * bool(spread)}stays on the server so far, because {cause}."
        else:
            what = f" in {'its part' if len(names) == 1 else 'its parts'} {listed(names)} ({fraction:.0%} of its time)"
            samples = sum(each[2] for each in spread) / sum(each[1] for each in spread)
            line = f"{report.name} is spread{what * bool(names)}: {calls}, with {samples:.0%} of samples on workers."
        if not (cause and (report.has_warned_of(cause) or not self._family.once(f"stays: {cause} {self._trains}"))):
            log.info("%s", f"{line} {self._advice(cause)}".rstrip())

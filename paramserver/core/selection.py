"""Keeps the choice of parts for one kind of call up to date, from its profiles and from what spreading shows."""

import math

from paramserver.core import parts
from paramserver.core.forecast import Network
from paramserver.core.parts import WHOLE, WORTH, Findings, Part, Profile

FEWEST_PROFILES, MOST_PROFILES = 2, 6
"""The first call is slow, and any other may be. So the quickest counts."""

DOUBTS = 2
"""In a row, before a part is given up. Many side effects happen only once."""

STANDS_FOR = 16
"""Calls. Choosing takes time, and a link's rate is never measured twice alike."""

FAST = 8.0
"""Only timing shows how quick a worker is. Where one like the server would gain nothing, one so much faster might."""


class Selection:
    def __init__(self, *, even: bool, asked_for: bool) -> None:
        """A module that was not `asked_for` is left alone unless it might gain."""
        self.parts: tuple[Part, ...] = (WHOLE,) if asked_for or even else ()
        self.profile: Profile | None = None
        self.findings = Findings(dealt=True)
        self.calls = 1.0
        """Between two updates."""
        self._knows_calls = False
        self._even, self._otherwise = even, self.parts
        self._profiles = self._since = 0
        self._doubts: dict[Part, tuple[int, str]] = {}
        self._chosen_for: object = None
        self._has_others = -1, False
        """With the number of refusals that it is for."""

    @property
    def wants_profile(self) -> bool:
        return self._profiles < MOST_PROFILES

    def profiled(self, profile: Profile) -> None:
        self._profiles += 1
        # Even shares repeat exactly, so no timing may decide anything.
        if not self.profile or (profile.seconds < self.profile.seconds and not self._even):
            self.profile = profile
        self._chosen_for = None if self._profiles in (FEWEST_PROFILES, MOST_PROFILES) else self._chosen_for

    def stepped(self, calls: int) -> None:
        """After so many."""
        self.calls, self._knows_calls = max(1, calls), True

    def was_cut(self, part: Part) -> None:
        self._doubts.pop(part, None)

    def doubted(self, part: Part, cause: str) -> None:
        count = self._doubts.get(part, (0, ""))[0] + 1
        self._doubts[part] = count, cause
        around = (each for each in self.findings.refused if each.contains(part))
        known = any(self._doubts.get(each, (0, ""))[1] == cause for each in around)
        if (known or count >= DOUBTS) and part not in self.findings.refused:
            self.findings.refused.add(part)
            self._chosen_for = None

    def was_not_dealt(self) -> None:
        if self.findings.dealt:
            self.findings.dealt, self._chosen_for = False, None

    def has_other_parts(self, network: Network) -> bool:
        """Whether any would be tried in place of the whole."""
        if self.profile and self._has_others[0] != (asked := len(self.findings.refused)):
            chosen = self._choose(Findings({WHOLE, *self.findings.refused}), network)
            self._has_others = asked, chosen not in ((), (WHOLE,))
        return self._has_others[1]

    def next_call(self, network: Network) -> tuple[Part, ...]:
        self._since += 1
        # Until the first step, there is no telling how often the weights would travel.
        waits = self.profile and self.profile.work.trained and not self._knows_calls and self._since < STANDS_FOR
        ready = self._profiles >= FEWEST_PROFILES and not waits
        ready = bool(self._profiles) if self._even or self.findings.refused else ready
        rate = network.rate and round(2 * math.log2(network.rate))
        accumulates, about = self.calls > 1, (network.workers, rate, network.compresses, round(math.log2(self.calls)))
        asked = accumulates if self._even else (accumulates, about)
        if ready and asked != self._chosen_for and (self._chosen_for is None or self._since >= STANDS_FOR):
            self.parts, self._chosen_for, self._since = self._choose(self.findings, network), asked, 0
        return self.parts

    def _choose(self, findings: Findings, network: Network) -> tuple[Part, ...]:
        profile, refused = self.profile, WHOLE in findings.refused
        assert profile
        may_deal = findings.dealt and self.calls >= 2 and bool(profile.work.backward)
        if self._even:
            return (refused and not may_deal and parts.outermost(profile, findings).parts) or (WHOLE,)
        choice = parts.choose(profile, findings, network, self.calls)
        if choice.parts and all(map(findings.allows, self.parts)):
            present = parts.saving_of(self.parts, profile, findings, network, self.calls)
            if present > 0 and choice.saving < present + WORTH * profile.seconds:
                return self.parts
        hopeful = network._replace(speed=FAST, cores=max(network.cores, int(FAST)))
        return choice.parts or parts.choose(profile, findings, hopeful, self.calls).parts or self._otherwise

"""Samples that a plan holds back, and gives to whichever machines turn out quickest in this very call.

Forward is enough to show who those are. Each machine keeps its pieces for backward, which is then even too.
"""

from collections.abc import Mapping

from paramserver.core import splitting
from paramserver.core.cost import ExpectedTime
from paramserver.core.splitting import Shares
from paramserver.core.work import SERVER, WorkerId

WORTH = 1.03
"""Times as quick that a call must promise to be, since pieces of changing sizes cost more than the model knows."""

_PIECES = 1.2
"""That a machine usually gets beyond its first."""

_HANDLING = 0.001
"""Seconds of the server's for each of them."""

_SWINGS, _MOST = 2, 0.4
"""Of a share: what is held back, in standard deviations of its time, and at most."""


def first_pieces(shares: Shares, least: int, estimates: splitting.Estimates, piece: float) -> Shares:
    """The shares themselves, unless waiting for the slowest would cost more than a further `piece`'s seconds do."""
    computing = {machine: sum(each.computing(size) for each in estimates[machine]) for machine, size in shares.items()}
    speeds = [size / computing[machine] for machine, size in shares.items()]
    # Links are left out of both. The last piece ends some part of a sample's time after the rest.
    unlinked = {m: [ExpectedTime(each.fixed, each.pace, each.swing) for each in estimates[m]] for m in shares}
    further = _PIECES * (piece + _HANDLING * len(shares)) + least / 3 / min(speeds)
    if splitting.seconds(shares, unlinked) < WORTH * (sum(shares.values()) / sum(speeds) + further):
        return shares
    parts = {machine: min(_MOST, _SWINGS * estimates[machine][0].swing) for machine in shares}
    first = {machine: max(least, round(size * (1 - parts[machine]))) for machine, size in shares.items()}
    return first if sum(shares.values()) - sum(first.values()) >= least else shares


class Spare:
    """They lie between the server's first piece and the workers'. The server takes them from its end."""

    def __init__(self, shares: Shares, samples: int, least: int, forward: Mapping[WorkerId, ExpectedTime]) -> None:
        """`shares` has the first pieces, and grows with what is taken."""
        self.left = range(shares[SERVER], shares[SERVER] + samples - sum(shares.values()))
        self._shares, self._samples, self._least = shares, samples, least
        self._speeds = {machine: size / forward[machine].seconds(size) for machine, size in shares.items()}
        """Samples a second."""
        self._swings = {machine: forward[machine].swing for machine in shares}
        self._working, self._timed = set(shares), set[WorkerId]()

    def take(self, machine: WorkerId, elapsed: float) -> range:
        """For a machine that is free, so many seconds into the call. Empty if others will be sooner."""
        shares, least, left = self._shares, self._least, len(self.left)
        self._speeds[machine] = shares[machine] / elapsed
        self._timed.add(machine)
        end = self._samples / sum(self._speed(each, elapsed) for each in shares)
        wanted = self._speeds[machine] * end - shares[machine]
        if self._working == {machine}:
            size = left
        elif size := max(least, round(wanted)) * (wanted > 0):
            size = left if left - size < least else size
        if not size:
            self._working.discard(machine)
        return self._give(machine, size)

    def _speed(self, machine: WorkerId, elapsed: float) -> float:
        """One that has yet to answer is no quicker than that allows, and probably somewhat slower."""
        most = self._shares[machine] / elapsed
        return min(self._speeds[machine], most if machine in self._timed else most / (1 + self._swings[machine]))

    def rest(self) -> range:
        """For the server, since those who were to take it are lost."""
        return self._give(SERVER, len(self.left))

    def _give(self, machine: WorkerId, size: int) -> range:
        self._shares[machine] += size
        cut = size if machine == SERVER else len(self.left) - size
        front, back = self.left[:cut], self.left[cut:]
        taken, self.left = (front, back) if machine == SERVER else (back, front)
        return taken

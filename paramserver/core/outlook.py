"""What other machines would gain a script's whole step, and the one change to it that would gain most."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from paramserver.core import parts
from paramserver.core.forecast import Network
from paramserver.core.parts import Choice, Findings, Profile

HELPS = 1.1
"""The least gain that is promised. A smaller one is within the forecast's error."""

LARGER = 4
"""The factor that is suggested for the batch, the calls that accumulate, or the local steps."""


class Use(NamedTuple):
    """One kind of call of one target."""

    profile: Profile
    findings: Findings
    calls: float
    """In a step."""

    @property
    def seconds(self) -> float:
        return self.calls * self.profile.seconds

    def choice(self, network: Network, *, batch: int = 1, accumulation: int = 1) -> Choice:
        return parts.choose(self.profile, self.findings, network, self.calls * accumulation, batch=batch)


class Step(NamedTuple):
    """On the server alone."""

    uses: Sequence[Use]
    rest: float
    """Seconds outside the calls that do not grow with the batch, such as the optimizer's."""
    loading: float
    """Seconds from a step to the next call."""

    @property
    def seconds(self) -> float:
        return sum(use.seconds for use in self.uses) + self.rest + self.loading


class Change(NamedTuple):
    kind: Literal["batch", "accumulation", "compression", "loader"]
    gain: float
    """Of the other machines, once it is made."""


def gain(step: Step, network: Network, *, batch: int = 1, accumulation: int = 1) -> float:
    """Times one machine, which has the same batch and accumulation."""
    calls = sum(use.calls * use.profile.work.scaled(batch).alone for use in step.uses)
    alone = step.rest + accumulation * (calls + batch * step.loading)
    savings = (use.calls * use.choice(network, batch=batch, accumulation=accumulation).saving for use in step.uses)
    return alone / (alone - accumulation * sum(savings))


def best_change(step: Step, network: Network) -> Change | None:
    """None if no change would make these machines help, or help clearly more."""
    trains = any(use.profile.work.backward for use in step.uses)
    changes = [
        Change("loader", gain(step._replace(loading=0.0), network)),
        Change("batch", gain(step, network, batch=LARGER)),
    ]
    if trains:
        changes.append(Change("accumulation", gain(step, network, accumulation=LARGER)))
    if trains and network.rate and not network.compresses:
        changes.append(Change("compression", gain(step, network._replace(compresses=True))))
    best = max(changes, key=lambda each: each.gain)
    return best if best.gain >= HELPS * gain(step, network) else None

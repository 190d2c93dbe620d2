import pytest

from paramserver.core.failures import FailureTracker
from paramserver.core.ledger import Ledger
from paramserver.core.loops import Loops
from paramserver.core.policies.asynchronous import AsyncPolicy
from paramserver.core.policies.policy import Policy
from tests.core.simulation import FAULTS, simulate


def test_every_sample_counts_once_through_any_faults():
    seen = simulate(range(300))
    decisions = ("Cancel", "LeftOut", "Stuck", "Stalled", "Disputed", "Dismiss")
    for happening in (*FAULTS, *decisions, "duplicate", "reopened", "handed back", "dropped turn", "bad share"):
        assert seen[happening], f"no schedule had a {happening}"


@pytest.mark.parametrize(
    ("owner", "method", "broken"),
    [
        (Policy, "abandon", lambda self, share: None),
        (AsyncPolicy, "admits", lambda self, staleness: True),
        (Ledger, "withdraw", lambda self, shares: [self.outstanding.pop(share) for share in shares]),
        (Loops, "stuck", lambda self, member, now: False),
        (FailureTracker, "reconnected", lambda self, worker: None),
    ],
)
def test_the_simulation_catches_a_broken_core(monkeypatch, owner, method, broken):
    monkeypatch.setattr(owner, method, broken)
    with pytest.raises(AssertionError):
        simulate(range(300))

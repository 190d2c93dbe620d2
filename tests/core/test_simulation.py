import pytest

from paramserver.core.ledger import Ledger
from paramserver.core.policies.asynchronous import AsyncPolicy
from paramserver.core.policies.base import Policy
from tests.core.simulation import simulate


def test_every_sample_counts_once_through_any_faults():
    seen = simulate(range(400))
    for happening in (
        "duplicate",
        "reopened",
        "Cancel",
        "LeftOut",
        "Halt",
        "kill",
        "freeze",
        "cut",
        "repeat",
        "restart",
    ):
        assert seen[happening], f"no schedule had a {happening}"


@pytest.mark.parametrize(
    ("owner", "method", "broken"),
    [
        (Policy, "abandon", lambda self, share: None),
        (AsyncPolicy, "admits", lambda self, staleness: True),
        (Ledger, "withdraw", lambda self, shares: [self.outstanding.pop(share) for share in shares]),
    ],
)
def test_the_simulation_catches_a_broken_core(monkeypatch, owner, method, broken):
    monkeypatch.setattr(owner, method, broken)
    with pytest.raises(AssertionError):
        simulate(range(400))

"""Every case, with workers in this process, whose shares are uneven and change from call to call."""

import pytest

from tests.parallel import accumulating, crossing, habits, passing, targets
from tests.parallel.comparing import compare
from tests.parallel.in_memory import Cluster

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
CASES = habits.case | targets.case | crossing.case | accumulating.case | passing.case


@pytest.mark.parametrize("name", CASES)
def test_the_result_is_plain_pytorchs(name):
    engine = Cluster()
    compare(CASES[name], engine.parallel)
    assert not engine.aside


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.stays])
def test_so_it_is_where_parts_are_spread_in_place_of_the_whole(name):
    engine = Cluster()
    compare(CASES[name], engine.parallel, parts=True)
    assert not engine.aside

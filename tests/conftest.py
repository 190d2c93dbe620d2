import os

import pytest
import torch

from tests.harness import Lab, Lan

torch.set_num_threads(1)


def _fail_a_skip_in_ci(report):
    """Whatever the way of skipping, a green CI has run every test but those that need a GPU."""
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2]
        if "needs a CUDA GPU" not in reason:
            report.outcome, report.longrepr = "failed", f"In CI only a test that needs a CUDA GPU may skip. {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _fail_a_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _fail_a_skip_in_ci((yield))


@pytest.fixture(scope="session", autouse=True)
def key_file_outside_the_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PARAMSERVER_KEY_FILE", str(tmp_path_factory.mktemp("home") / "private-key"))
        yield


@pytest.fixture
def lab(tmp_path):
    lab = Lab(tmp_path)
    yield lab
    lab.close()


@pytest.fixture
def lan():
    """`lan(hosts, rate="full", burst=None)` makes a private network: see testbed/lan.py."""
    made = []

    def make(hosts, rate="full", burst=None):
        made.append(Lan(hosts, rate, burst))
        return made[-1]

    yield make
    for network in made:
        network.close()

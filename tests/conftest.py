import os
import signal
import sys

import pytest
import torch

from tests.harness import LINUX, ROOT, Lab, Lan

torch.set_num_threads(1)
# A shell starts a background job with Ctrl-C ignored, and some tests send it to themselves.
signal.signal(signal.SIGINT, signal.default_int_handler)

PORTABLE = (
    *(f"tests/systems/test_{name}.py" for name in ("answers", "quoting", "runs", "schedulers", "spawning")),
    "tests/parallel/test_*.py",
    "tests/core/test_*.py",
    "tests/protocol/test_*.py",
    "tests/checkpoint/test_order.py",
    "tests/checkpoint/test_resuming.py",
    "tests/checkpoint/test_finishing.py",
    "tests/monitor/test_record.py",
)
"""These need only the `test` extra, and nothing of Linux but for the `lan` fixture."""


def pytest_addoption(parser):
    parser.addoption("--portable", action="store_true", default=not LINUX, help="the tests that run on any system")


def pytest_ignore_collect(collection_path, config):
    if config.getoption("portable") and collection_path.match("test_*.py"):
        return not any(collection_path.relative_to(ROOT).match(pattern) for pattern in PORTABLE) or None
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    portable = config.getoption("portable")
    for item in items:
        if "lan" in item.fixturenames if portable else item.get_closest_marker("only_portable"):
            item.add_marker("slow")
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip("needs a CUDA GPU"))


def _fail_a_skip_in_ci(report):
    """Whatever the way of skipping, a green CI has run every test but those that need a GPU."""
    if os.environ.get("CI") and LINUX and report.skipped and not hasattr(report, "wasxfail"):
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
def files_outside_the_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PARAMSERVER_KEY_FILE", str(tmp_path_factory.mktemp("home") / "private-key"))
        patch.setenv("PARAMSERVER_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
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


@pytest.fixture(autouse=True)
def _closed_clusters():
    yield
    clusters = getattr(sys.modules.get("tests.parallel.in_memory"), "OPEN", [])
    while clusters:
        clusters.pop().close()
    # A worker's turn puts back the dtype that it found, and the last may outlast a test's `float64()`.
    torch.set_default_dtype(torch.float32)

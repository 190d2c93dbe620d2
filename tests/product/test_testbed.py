"""The LAN does what other tests rely on, and CI cannot skip a test unnoticed."""

import json
import subprocess
import sys

import pytest

from testbed.lan import LARGE_BURST
from tests.harness import DEADLINE, available

LISTEN = """
    import socket
    listener = socket.create_server(("0.0.0.0", 7000))
    print("listening")
    while True:
        listener.accept()[0].close()
"""

CONNECT = """
import socket, sys
try:
    socket.create_connection((sys.argv[1], 7000), float(sys.argv[2]))
    print("connected")
except OSError as error:
    print(type(error).__name__)
"""


def connect(source, target, patience=DEADLINE / 2):
    command = source.command(sys.executable, "-S", "-c", CONNECT, target.ip, patience)
    return subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE).stdout.strip()


def test_a_firewall_stops_inbound_connections_only_and_a_pulled_cable_stops_all(lab, lan):
    public, hidden = lan(2).hosts
    for host in (public, hidden):
        lab.start("python", lab.script(LISTEN, f"listen{host.number}.py"), host=host).wait_for("listening")
    with available():
        hidden.firewall()
    assert connect(public, hidden, patience=0.2) == "TimeoutError"
    assert connect(hidden, public) == connect(hidden, hidden) == "connected"
    hidden.firewall("reject")
    assert connect(public, hidden) == "ConnectionRefusedError"
    hidden.firewall("accept")
    hidden.cable("out")
    assert connect(public, hidden, patience=0.2) == "TimeoutError"
    hidden.cable("in")
    assert connect(public, hidden) == "connected"


@pytest.mark.parametrize(("burst", "expected"), [(None, 12_500), (LARGE_BURST, LARGE_BURST)])
def test_an_idle_link_passes_a_milliseconds_bytes_unless_told_otherwise(lan, burst, expected):
    network = lan(1, "100mbit", burst)

    def shapers():
        for namespace in (network.hosts[0].namespace, network.switch):
            listing = subprocess.check_output(["tc", "-n", namespace, "-json", "qdisc"], timeout=DEADLINE)
            yield from (each["options"] for each in json.loads(listing) if each["kind"] == "tbf")

    both_ways = [(100e6 / 8, pytest.approx(expected, rel=0.01))] * 2
    assert [(shaper["rate"], shaper["burst"]) for shaper in shapers()] == both_ways
    network.rate("full")
    assert not list(shapers())


def test_in_ci_only_a_test_that_needs_a_gpu_may_skip(lab):
    lab.script("import pytest\npytest.importorskip('no_such_package')", "test_module.py")
    tests = """
        import pytest
        @pytest.mark.skipif(True, reason="needs a CUDA GPU")
        def test_gpu(): ...
        @pytest.mark.skipif(True, reason="needs luck")
        def test_marked(): ...
        def test_inside(): pytest.skip("needs luck")
    """
    lab.script(tests, "test_skips.py")
    runner = lab.script("import sys, pytest\nsys.exit(pytest.main(sys.argv[1:]))", "runner.py")
    variables = {"CI": "true", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1}
    options = ["-p", "tests.conftest", "--continue-on-collection-errors"]
    assert "1 failed, 1 skipped, 2 errors" in lab.start("python", runner, *options, env=variables).fail()

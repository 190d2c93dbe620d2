"""`paramserver check` and `status`."""

import json
import re
import subprocess
import sys
import time

import pytest

from paramserver.launch import cli
from paramserver.monitor.status_command import describe
from paramserver.protocol import messages
from paramserver.protocol.errors import Error
from paramserver.protocol.transport.addresses import server_address
from paramserver.protocol.transport.keys import Keys
from paramserver.protocol.transport.status_client import StatusClient
from tests.harness import TOKEN, require, until
from tests.monitor.observing import WATCHED, ask, start, status_when, stop

FOREIGN = """
    import socket
    listener = socket.create_server(("0.0.0.0", 7000))
    print("listening")
    while True:
        connection, _ = listener.accept()
        connection.sendall(b"SSH-2.0-other\\r\\n")
"""

OTHER_RELEASE = f"""
    import threading, torch, paramserver
    from paramserver.protocol import messages
    messages.VERSION += 1
    model = torch.nn.Linear(1, 1)
    server = paramserver.Server(model, torch.optim.SGD(model.parameters()), bind=7001, token={TOKEN!r})
    threading.Event().wait()
"""


def test_check_names_each_failure_and_stops_there(lab, lan):
    here, there = lan(2).hosts
    require(subprocess.run(here.command("nft", "list", "tables")).returncode == 0, "needs nftables")
    firewall = "add table ip f; add chain ip f in { type filter hook input priority 0; }; "
    subprocess.run(there.command("nft", firewall + "add rule ip f in tcp dport 7003 drop"), check=True)
    lab.server(WATCHED, host=there).wait_for("--server")
    lab.server(WATCHED, host=there, bind="127.0.0.1:7002").wait_for("--server")
    lab.start("python", lab.script(OTHER_RELEASE, "other.py"), host=there).wait_for("--server")
    lab.start("python", lab.script(FOREIGN, "foreign.py"), host=there).wait_for("listening")
    cases = [
        ("no-such-machine.invalid", TOKEN, "name", "no machine is called no-such-machine.invalid"),
        ("10.78.0.1", TOKEN, "port", "no route to 10.78.0.1"),
        (f"{there.ip}:7002", TOKEN, "port", "nothing listens.*bound to 127.0.0.1"),
        (f"{there.ip}:7003", TOKEN, "port", "does not answer.*port 7003.*firewall"),
        (f"{there.ip}:7000", TOKEN, "program", "is not a paramserver"),
        (there.ip, "another token", "token", "does not accept this token"),
        (f"{there.ip}:7001", TOKEN, "versions", f"protocol {messages.VERSION + 1}.*protocol {messages.VERSION}"),
    ]
    checks = [ask(lab, "check", address, token=token, host=here) for address, token, _, _ in cases]
    deadline = time.monotonic() + 10
    for check, (_, _, step, cause) in zip(checks, cases, strict=True):
        *passed, failed, error = check.fail(deadline - time.monotonic()).splitlines()
        assert all(line.split()[1] == "ok" for line in passed)
        assert failed.split() == [step, "FAILED"]
        assert re.search(cause, error)


@pytest.mark.parametrize(
    "mbit", [100, pytest.param(10, marks=pytest.mark.slow), pytest.param(1000, marks=pytest.mark.slow)]
)
def test_check_measures_the_link_and_estimates_a_step(lab, lan, mbit):
    network = lan(2, f"{mbit}mbit")
    server, _ = start(lab, "--width", 500, workers=0, lan=network)
    output = ask(lab, "check", server.address, host=network.hosts[1]).finish()
    for direction in ("download", "upload"):
        measured = re.search(rf"{direction} +ok +([\d,.]+) Mbit/s", output)[1]
        assert float(measured.replace(",", "")) == pytest.approx(mbit, rel=0.15), output
    number, unit = re.search(r"1.0 MB each way a step: ([\d.]+) (m?s)", output).groups()
    assert float(number) * (1e-3 if unit == "ms" else 1) == pytest.approx(16 / mbit, rel=0.25), output
    assert "joined" not in server.output


@pytest.mark.slow
def test_check_on_a_slow_link_does_not_disturb_training(lab, lan):
    network = lan(2, "10mbit")
    server, [worker] = start(lab, lan=network, options=["--timeout", 2])
    server.wait_for("epoch 0 done")
    began = time.time()
    output = ask(lab, "check", server.address, host=network.hosts[1]).finish()
    ended = time.time()
    stop(lab, server, worker)
    assert "expect about" in output
    assert server.output.count("connected)") == 1
    times = [json.loads(line)["time"] for line in (lab.folder / "run/metrics.jsonl").read_text().splitlines()]
    assert all(any(second < each < second + 1 for each in times) for second in range(int(began) + 1, int(ended)))


def test_status_is_answered_while_the_script_evaluates(lab):
    server, workers = start(lab, workers=2, options=["--mode", "async"])
    (lab.folder / "evaluate").touch()
    until((lab.folder / "evaluating").exists, lambda: server.output)
    status = json.loads(ask(lab, "status", server.address, "--json").finish(), parse_constant=pytest.fail)
    assert (status["state"], status["step"], status["steps"], status["version"]) == ("script", 20, 20, 20)
    assert status["metrics"] == {"accuracy": 0.5, "undefined": None}
    assert sum(worker["samples"] for worker in status["workers"]) == status["samples"] == 160
    for worker in status["workers"]:
        assert worker["seconds_busy"] >= 0.01 * worker["pushes"] > 0
        assert min(worker[key] for key in ("seconds_waiting", "bytes_up", "bytes_down", "samples_per_second")) > 0
    text = ask(lab, "status", f" TCP://{server.address}\n", token=TOKEN.upper()).finish()
    assert "accuracy 0.5, undefined NaN" in text
    assert len(re.findall(r"^\d .* \d+% +\d+%$", text, re.MULTILINE)) == 2
    assert "\x1b" not in "".join(describe(status | {"metrics": {"\x1b[2J": 1.0}}))
    (lab.folder / "evaluate").unlink()
    stop(lab, server, *workers)
    assert re.search(r"Staleness in updates, mean / most: worker 0 .* [\d.]+ / \d+, worker 1 ", server.output)


def test_a_probe_is_bounded(lab):
    server, _ = start(lab, workers=0)
    with StatusClient(server_address(server.address), Keys.from_token(TOKEN), patience=60) as client:
        for _ in range(messages.PROBE_TOTAL // messages.PROBE_PIECE):
            client._send(messages.Probe(messages.PROBE_PIECE))
            client._receive()
        client._send(messages.Probe(1))
        with pytest.raises(Error, match="at most"):
            client._receive()
    assert status_when(server, lambda status: status["state"] == "waiting")["workers"] == []


def test_help_check_and_status_do_not_import_torch(lab):
    server, _ = start(lab, workers=0)
    program = f"""if True:
        import contextlib, sys
        from paramserver.launch import cli
        from paramserver.launch import discovery
        with contextlib.suppress(SystemExit):
            cli.main(["--help"])
        for command in ("check", "status"):
            assert cli.main([command, "--server", {server.address!r}, "--token", {TOKEN!r}]) == 0
        assert "torch" not in sys.modules
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr


def test_asking_without_a_token_says_where_it_is(monkeypatch, capsys):
    monkeypatch.delenv("PARAMSERVER_TOKEN", raising=False)
    assert cli.main(["status", "--server", "127.0.0.1"]) == 2
    assert "in its run directory" in capsys.readouterr().err

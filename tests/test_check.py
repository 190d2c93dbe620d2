"""`paramserver check` and `status`, and finding the server with only the token."""

import json
import re
import subprocess
import sys
import time

import pytest

from paramserver.launch import cli
from paramserver.monitor.commands import describe
from paramserver.protocol import messages
from paramserver.protocol.errors import Error
from paramserver.protocol.transport.addresses import server_address
from paramserver.protocol.transport.keys import Keys
from paramserver.protocol.transport.status_client import StatusClient
from tests.harness import TOKEN, require, until
from tests.observing import WATCHED, ask, start, status_when, stop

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

LISTENER = """
    import sys, threading, zeroconf
    from paramserver.launch.discovery import SERVICE

    def heard(zeroconf, name, **_):
        info = zeroconf.get_service_info(SERVICE, name)
        print("heard", info.port, info.name, info.server, info.parsed_addresses(), info.properties, flush=True)

    zeroconf.ServiceBrowser(zeroconf.Zeroconf([sys.argv[1]]), SERVICE, [heard])
    print("listening")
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
    assert "token file" in capsys.readouterr().err


def test_a_worker_with_only_the_token_waits_for_its_own_server_and_trains(lab, lan):
    ours, theirs, here = lan(3).hosts
    script = [WATCHED, "--epochs", 1]
    worker = lab.start("paramserver", "worker", "--token", TOKEN, *script, host=here)
    lost = ask(lab, "status", None, host=here)
    worker.wait_for("multicast may be blocked.*--server HOST:PORT")
    assert re.search("multicast may be blocked.*--server HOST:PORT", lost.fail())
    other = lab.start("paramserver", "server", "--token", "theirs", *script, host=theirs)
    other.wait_for("Waiting for workers")
    assert f"the one at {theirs.ip}:5555 does not accept this token" in ask(lab, "check", None, host=here).fail()
    worker.wait_for("Still looking: .*does not accept this token")
    assert "Waiting for workers" in ask(lab, "status", None, token="theirs", host=here).finish()
    server = lab.server(*script, bind=":6000", host=ours)
    assert "epoch 0 done" in server.finish()
    assert f"Joined the run at {ours.ip}:6000" in worker.finish()
    assert "joined" not in other.output


@pytest.mark.slow
def test_a_worker_follows_a_restarted_server_to_another_machine(lab, lan):
    first, second, here = lan(3).hosts
    server = lab.server(WATCHED, options=["--run-dir", "run"], host=first)
    worker = lab.start("paramserver", "worker", "--token", TOKEN, WATCHED, host=here)
    server.wait_for("epoch 1 done")
    server.kill()
    server = lab.server(WATCHED, options=["--run-dir", "run"], host=second)
    worker.wait_for(f"Joined the run at {second.ip}")
    stop(lab, server, worker)


def test_an_announcement_holds_nothing_of_the_token_and_loopback_makes_none(lab, lan):
    here, there = lan(2).hosts
    listener = lab.start("python", lab.script(LISTENER, "listen.py"), here.ip, host=here)
    listener.wait_for("listening")
    lab.server(WATCHED, bind="127.0.0.1:6000", host=there).wait_for("Waiting for workers")
    for port in (6001, 6002):
        lab.server(WATCHED, bind=f":{port}", host=there)
    first, second = (listener.wait_for(rf"heard {port} (\S+) (\S+) (.*)").groups() for port in (6001, 6002))
    # The two have one token, so whatever came from it would be the same in both.
    assert first[0] != second[0] and first[1] != second[1]
    assert first[2] == second[2] == f"{[there.ip]} {{}}"
    assert "heard 6000" not in listener.output

"""A worker reaches its server, or says why it cannot."""

import os
import socket
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch

from paramserver.protocol.transport import shared_memory
from tests.cases import Large, Momentum, assert_matches_reference
from tests.harness import TOKEN
from tests.relay import Relay


@pytest.mark.parametrize(("bind", "host"), [("127.0.0.1", "localhost"), ("localhost", "127.0.0.1"), ("[::1]", "[::1]")])
def test_valid_forms_connect_with_a_token_as_pasted(lab, lan, bind, host):
    (machine,) = lan(1).hosts
    server = lab.server(*Momentum.argv(), bind=f"{bind}:6000", host=machine)
    env = {"PARAMSERVER_SERVER": f" TCP://{host}:6000\n", "PARAMSERVER_TOKEN": f" {TOKEN.upper()}\r\n"}
    lab.start("paramserver", "worker", *Momentum.argv(), env=env, host=machine).finish()
    server.finish()


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved


def test_a_closed_port_gives_a_timed_error_naming_it(lab, closed_port):
    address = f"127.0.0.1:{closed_port.getsockname()[1]}"
    output = lab.worker(address, *Momentum.argv(), options=["--wait", 0.5]).fail()
    assert f"error: Gave up on the server after 0.5 s: nothing listens at {address}" in output
    assert "not bound to 127.0.0.1" not in output


def test_a_misspelt_name_does_not_wait_five_minutes(lab, lan):
    output = lab.worker("den-pc.invalid", *Momentum.argv(), host=lan(1).hosts[0]).fail(60)
    assert "no machine is called den-pc.invalid" in output


def test_a_worker_may_start_before_the_server(lab, closed_port):
    address = f"127.0.0.1:{closed_port.getsockname()[1]}"
    worker = lab.worker(address, *Momentum.argv())
    worker.wait_for("Waiting up to 300 s for the server")
    closed_port.close()
    lab.server(*Momentum.argv(), bind=address).finish()
    worker.finish()
    assert_matches_reference(lab, Momentum)


def test_a_port_in_use(lab, closed_port):
    closed_port.listen()
    port = closed_port.getsockname()[1]
    assert f"Port {port} is in use" in lab.server(*Momentum.argv(), bind=f"127.0.0.1:{port}").fail()
    assert not list(lab.folder.glob("runs/*"))


class Twins(Large):
    def __init__(self):
        super().__init__()
        if os.environ.get("TWIN"):
            shared_memory.network = lambda: None
            shared_memory.os = SimpleNamespace(getpid=lambda: 42)
            torch.__version__ = "2.4.1"


def test_twins_through_one_relay_are_two_workers_whatever_their_torch(lab):
    server = lab.server(*Twins.argv(), options=["--min-workers", 2])
    with closing(Relay(server.address)) as relay:
        twins = [lab.worker(relay.address, *Twins.argv(), options=["--name", "pc"], env={"TWIN": 1}) for _ in range(2)]
        for process in (server, *twins):
            process.finish()
    assert 'Worker 0 ("pc") joined' in server.output and 'Worker 1 ("pc") joined' in server.output
    assert_matches_reference(lab, Twins)

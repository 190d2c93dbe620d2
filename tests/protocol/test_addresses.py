"""Addresses as people type them, and the one that a server suggests."""

import os
import socket
from types import SimpleNamespace

import psutil
import pytest

from paramserver.protocol.errors import UsageError
from paramserver.protocol.transport import interfaces
from paramserver.protocol.transport.addresses import Address, bind_address, server_address
from tests.cases import Momentum, assert_matches_reference


@pytest.mark.parametrize(
    ("text", "host", "port"),
    [
        ("192.168.1.20:5556", "192.168.1.20", 5556),
        ("den-pc", "den-pc", 5555),
        ("  TCP://Den-PC.local:6000/\r\n", "den-pc.local", 6000),
        ("192.168.1.20 : 5556", "192.168.1.20", 5556),
        ("[::1]:7", "::1", 7),
        ("[::1]", "::1", 5555),
        ("fe80::1", "fe80::1", 5555),
    ],
)
def test_addresses_as_people_type_them(text, host, port):
    assert server_address(text) == (host, port)


@pytest.mark.parametrize("text", ["0.0.0.0", "[::]:5555", "::", "*:5555", ":5555"])
def test_a_wildcard_is_explained_to_a_worker(text):
    assert bind_address(text).wildcard
    with pytest.raises(UsageError, match="every interface"):
        server_address(text)


@pytest.mark.parametrize("text", ["", "pc:port", "pc:99999", "pc:0", "192.168.1", "5555", "a b", "http://pc", "[pc]:1"])
def test_a_misspelt_address_is_refused(text):
    with pytest.raises(UsageError, match="is not an address"):
        server_address(text)


def test_the_hint_prefers_the_lan_to_a_bridge_and_never_gives_loopback(monkeypatch):
    cards = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "eth1": "169.254.3.3", "enp3s0": "192.168.1.20"}
    listed = {name: [SimpleNamespace(family=socket.AF_INET, address=ip)] for name, ip in cards.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: listed)
    monkeypatch.setattr(psutil, "net_if_stats", dict)
    found = interfaces.reachable_at(Address("0.0.0.0", 5555))
    assert [address.host for address in found] == ["192.168.1.20", "169.254.3.3", "172.17.0.1"]


class OddHostName(Momentum):
    def __init__(self):
        super().__init__()
        if answer := os.environ.get("OWN_NAME"):
            resolve = socket.getaddrinfo

            def look_up(*_):
                if answer == "error":
                    raise socket.gaierror
                return answer

            def getaddrinfo(host, *rest, **more):
                return resolve(look_up() if host == socket.gethostname() else host, *rest, **more)

            socket.gethostbyname, socket.getaddrinfo = look_up, getaddrinfo


@pytest.mark.parametrize("answer", ["127.0.1.1", "error"])
def test_what_a_host_calls_itself_does_not_matter(lab, lan, answer):
    server, _ = lab.train(*OddHostName.argv(), workers=1, lan=lan(2), env={"OWN_NAME": answer})
    assert server.address == "10.77.0.1:5555"
    assert_matches_reference(lab, OddHostName)

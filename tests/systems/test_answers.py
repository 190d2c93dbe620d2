"""What macOS, Windows and Slurm need, with the system's answers faked."""

import os
import socket
import subprocess
from types import SimpleNamespace

import psutil
import pytest
import torch

from paramserver.launch import discovery
from paramserver.launch.slurm import Slurm
from paramserver.protocol import system
from paramserver.protocol.transport import interfaces
from paramserver.protocol.transport.addresses import Address
from paramserver.protocol.transport.probe import PortState, probe_port
from paramserver.worker import threads

SERVER = Address("127.0.0.1", 5555)


@pytest.fixture
def on(monkeypatch):
    return lambda name: monkeypatch.setattr(system, "_is", lambda platform: platform == name)


@pytest.mark.parametrize(("sysctl", "default", "each"), [(b"8\n", 8, 2), (b"", 12, 3)], ids=["Apple", "Intel"])
def test_workers_on_a_mac_share_the_cores_that_torch_would_use(on, monkeypatch, sysctl, default, each):
    on("darwin")
    count = [default]
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.delattr(psutil.Process, "cpu_affinity", raising=False)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 12)
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: SimpleNamespace(stdout=sysctl))
    monkeypatch.setattr(threads, "quota", lambda: float("inf"))
    monkeypatch.setattr(torch, "get_num_threads", lambda: count[-1])
    monkeypatch.setattr(torch, "set_num_threads", count.append)
    threads.ThreadBudget(None).share_with(4)
    assert count == [default, each]


@pytest.mark.parametrize("platform", ["darwin", "linux"])
def test_only_a_mac_is_told_of_the_local_network_permission(on, monkeypatch, platform):
    def denied(*_):
        raise OSError(65, "No route to host")

    on(platform)
    monkeypatch.setattr(socket, "create_connection", denied)
    messages = [probe_port(SERVER, 1).explain(SERVER)]
    monkeypatch.setattr(discovery, "_interfaces", lambda _: ["127.0.0.1"])
    for search in (denied, lambda *_: {}):
        monkeypatch.setattr(discovery.Finder, "_search", search)
        with pytest.raises(LookupError) as failure:
            discovery.Finder(None).locate()
        messages.append(str(failure.value))
    assert ["Local Network" in message for message in messages] == [platform == "darwin"] * 3


def test_the_slow_refusal_of_windows_is_not_blamed_on_a_firewall(on, monkeypatch):
    def connect(address, timeout):
        raise ConnectionRefusedError if timeout > 2.1 else TimeoutError

    on("win32")
    monkeypatch.setattr(socket, "create_connection", connect)
    assert probe_port(SERVER, 2).answer is PortState.REFUSED


@pytest.mark.parametrize("lan", [("en0", "192.168.1.20"), ("Wi-Fi", "131.111.8.42"), ("bridge0", "10.0.0.7")])
def test_the_printed_address_is_not_of_a_tunnel_or_a_virtual_machine(monkeypatch, lan):
    cards = {
        "utun4": "10.8.0.6",
        "bridge100": "192.168.64.1",
        "VMware Network Adapter VMnet8": "192.168.204.2",
        "VirtualBox Host-Only Network": "192.168.57.2",
        "Ethernet 2": "192.168.56.1",
        "vEthernet (WSL)": "172.22.16.2",
        "OpenVPN Data Channel Offload": "10.9.0.2",
        "ZeroTier One [8056c2e21c000001]": "10.147.17.5",
        "wg0": "10.6.0.2",
    } | dict([lan])
    listed = {name: [SimpleNamespace(family=socket.AF_INET, address=ip)] for name, ip in cards.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: listed)
    monkeypatch.setattr(psutil, "net_if_stats", dict)
    found = [address.host for address in interfaces.reachable_at(Address("0.0.0.0", 5555))]
    assert found[0] == lan[1] and len(found) == len(cards)


def test_a_file_is_replaced_once_a_brief_reader_has_let_go(on, monkeypatch, tmp_path):
    refusals, replace = [PermissionError()] * 2, os.replace

    def when_free(*paths):
        if refusals:
            raise refusals.pop()
        replace(*paths)

    on("win32")
    monkeypatch.setattr(os, "replace", when_free)
    (tmp_path / "new").write_bytes(b"new")
    system.replace(tmp_path / "new", tmp_path / "old")
    assert (tmp_path / "old").read_bytes() == b"new"


@pytest.mark.parametrize(
    ("terminal", "task", "is_rank"),
    [("/dev/pts/3", os.getppid(), False), (None, os.getppid(), True), ("/dev/pts/3", os.getpid(), True)],
    ids=["typed into the shell", "a task of an srun that was typed there", "srun --pty python"],
)
def test_slurm_with_a_pseudo_terminal(monkeypatch, terminal, task, is_rank):
    for name, value in {"STEP_NUM_TASKS": 3, "PTY_PORT": 40000, "TASK_PID": task}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    monkeypatch.setattr(psutil.Process, "terminal", lambda _: terminal, raising=False)
    assert Slurm.present() is is_rank

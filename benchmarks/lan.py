"""A private switched LAN on one Linux machine: each host is a network namespace with a full-duplex, shaped link."""

import ctypes
import os
import secrets
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from benchmarks.report import Skipped

INTERFACE = "eth0"
UNLIMITED = 0
# The shaper counts whole Ethernet frames, of which this much is TCP payload.
PAYLOAD_FRACTION = 1448 / 1514
CLONE_NEWNET = 0x40000000


def link_name(mbit: int | None) -> str:
    if mbit is None:
        return "one machine"
    if mbit == UNLIMITED:
        return "an unlimited link"
    return f"{mbit // 1000} Gbit" if mbit % 1000 == 0 else f"{mbit} Mbit"


def _run(command: str) -> None:
    done = subprocess.run(command.split(), capture_output=True, text=True)
    if done.returncode:
        raise OSError(f"`{command}` failed: {done.stderr.strip()}")


@dataclass(frozen=True)
class Lan:
    name: str
    hosts: int

    def address(self, host: int) -> str:
        return f"10.77.0.{host + 1}"

    def enter(self, host: int) -> None:
        """Move the calling process, which must have one thread, to a host."""
        with open(f"/run/netns/{self.name}-{host}") as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), f"Cannot enter {namespace.name}")

    def limit(self, mbit: int) -> None:
        shaper = f"root tbf rate {mbit}mbit burst 128kb latency 100ms"
        for host in range(self.hosts):
            _run(f"tc -n {self.name}-{host} qdisc replace dev {INTERFACE} {shaper}")
            _run(f"tc -n {self.name}-switch qdisc replace dev port{host} {shaper}")

    def unplug(self, host: int) -> None:
        """Drop the host's packets at the switch, so that neither end is told."""
        _run(f"ip -n {self.name}-switch link set dev port{host} nomaster")


@contextmanager
def private_lan(hosts: int, mbit: int) -> Iterator[Lan]:
    if os.geteuid() != 0 or not (shutil.which("ip") and shutil.which("tc")):
        raise Skipped("a shaped link needs root and iproute2")
    lan = Lan(f"paramserver-{secrets.token_hex(4)}", hosts)
    switch = f"{lan.name}-switch"
    with ExitStack() as cleanup:
        for namespace in [switch, *(f"{lan.name}-{host}" for host in range(hosts))]:
            try:
                _run(f"ip netns add {namespace}")
            except OSError as error:
                raise Skipped(f"network namespaces are not allowed here: {error}") from error
            cleanup.callback(_run, f"ip netns del {namespace}")
        _run(f"ip -n {switch} link add name br0 up type bridge")
        for host in range(hosts):
            namespace = f"{lan.name}-{host}"
            _run(f"ip -n {switch} link add name port{host} type veth peer name {INTERFACE} netns {namespace}")
            _run(f"ip -n {switch} link set dev port{host} master br0 up")
            _run(f"ip -n {namespace} addr add {lan.address(host)}/24 broadcast + dev {INTERFACE}")
            _run(f"ip -n {namespace} link set dev {INTERFACE} up")
            _run(f"ip -n {namespace} link set dev lo up")
        if mbit != UNLIMITED:
            lan.limit(mbit)
        yield lan

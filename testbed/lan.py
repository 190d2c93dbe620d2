"""A switched LAN on one machine. Each host is a network namespace with a full-duplex link, and no route elsewhere."""

import ctypes
import re
import secrets
from typing import Literal

from testbed import Unavailable, need_root_and, run

INTERFACE = "eth0"
FULL = "full"
# An idle link passes its burst at once, so a large one lets small messages travel free. A millisecond's bytes behave
# like a wire. That costs processor time, though, which a few cores cannot spare for many busy hosts.
LARGE_BURST = 128 * 1024
_LEAST_BURST = 4000
_CLONE_NEWNET = 0x40000000

_FIREWALL = f"""
table inet inbound {{
    chain input {{
        type filter hook input priority 0;
        iifname "{INTERFACE}" tcp flags & (syn | ack) == syn %s
    }}
}}
"""


def bits_a_second(rate: str) -> int:
    if not (found := re.fullmatch(r"(\d+)([kmg])bit", rate)):
        raise ValueError(f"{rate!r} is no rate. Write it like 500kbit, 100mbit or 1gbit, or give {FULL!r}.")
    return int(found[1]) * {"k": 10**3, "m": 10**6, "g": 10**9}[found[2]]


def enter(namespace: str) -> None:
    """Move the calling thread, and whatever it starts later, to a host."""
    with open(f"/run/netns/{namespace}") as file:
        if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), f"Cannot enter {file.name}")


class Host:
    def __init__(self, lan: "Lan", number: int) -> None:
        self.number, self.namespace, self.ip = number, f"{lan.name}-{number}", f"10.77.0.{number + 1}"
        self._switch, self._port, self._burst = lan.switch, f"port{number}", lan.burst
        self._limited = False

    def command(self, *argv: object) -> list[str]:
        """The command line that runs `argv` on this host."""
        return ["ip", "netns", "exec", self.namespace, *map(str, argv)]

    def rate(self, rate: str) -> None:
        """Limit the link in both directions."""
        for namespace, device in ((self.namespace, INTERFACE), (self._switch, self._port)):
            if rate != FULL:
                bits = bits_a_second(rate)
                burst = self._burst or max(_LEAST_BURST, bits // 8000)
                shaper = f"root tbf rate {bits}bit burst {burst} latency 100ms"
                run("tc", "-n", namespace, "qdisc", "replace", "dev", device, *shaper.split())
            elif self._limited:
                run("tc", "-n", namespace, "qdisc", "del", "dev", device, "root")
        self._limited = rate != FULL

    def cable(self, state: Literal["in", "out"]) -> None:
        """With the cable out, the switch drops the host's packets, and neither end is told."""
        master = {"in": ["master", "br0"], "out": ["nomaster"]}[state]
        run("ip", "-n", self._switch, "link", "set", "dev", self._port, *master)

    def firewall(self, inbound: Literal["drop", "reject", "accept"] = "drop") -> None:
        """What becomes of new TCP connections from other hosts. Behind NAT they are dropped. Its own always work."""
        need_root_and("nft")
        verdict = "reject with tcp reset" if inbound == "reject" else inbound
        rules = "add table inet inbound\nflush table inet inbound\n" + _FIREWALL % verdict
        run(*self.command("nft", "-f", "-"), input=rules)

    def bytes(self) -> tuple[int, int]:
        """Sent and received, with the headers."""
        counters = [f"/sys/class/net/{INTERFACE}/statistics/{way}_bytes" for way in ("tx", "rx")]
        sent, received = run(*self.command("cat", *counters)).split()
        return int(sent), int(received)


class Lan:
    """`burst` is the bytes that an idle link passes at once: a millisecond's worth, unless given."""

    def __init__(self, hosts: int, rate: str = FULL, burst: int | None = None) -> None:
        need_root_and("ip", "tc")
        self.name, self.burst = f"ps{secrets.token_hex(3)}", burst
        self.switch = f"{self.name}-switch"
        self.hosts = [Host(self, number) for number in range(hosts)]
        try:
            run("ip", "netns", "add", self.switch)
        except OSError as error:
            raise Unavailable(f"needs network namespaces: {error}") from error
        self._namespaces = [self.switch]
        try:
            _ip(self.switch, "link add name br0 up type bridge")
            for host in self.hosts:
                self._attach(host)
            self.rate(rate)
        except BaseException:
            self.close()
            raise

    def _attach(self, host: Host) -> None:
        run("ip", "netns", "add", host.namespace)
        self._namespaces.append(host.namespace)
        _ip(
            self.switch,
            f"link add name port{host.number} type veth peer name {INTERFACE} netns {host.namespace}",
            f"link set dev port{host.number} master br0 up",
        )
        _ip(
            host.namespace,
            f"addr add {host.ip}/24 broadcast + dev {INTERFACE}",
            f"link set dev {INTERFACE} up",
            "link set dev lo up",
        )

    def rate(self, rate: str) -> None:
        for host in self.hosts:
            host.rate(rate)

    def close(self) -> None:
        while self._namespaces:
            run("ip", "netns", "del", self._namespaces.pop())


def _ip(namespace: str, *commands: str) -> None:
    run("ip", "-n", namespace, "-batch", "-", input="\n".join(commands) + "\n")

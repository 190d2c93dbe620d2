"""Finds the server over mDNS.

An announcement holds addresses, a port and a random name, and nothing that comes from the token or KEY. A worker learns
which server is its own by trying the handshake with each.
"""

import contextlib
import logging
import queue
import secrets
import threading
import time
from collections import deque

import zeroconf

from paramserver.protocol import system
from paramserver.protocol.errors import Error
from paramserver.protocol.transport import interfaces
from paramserver.protocol.transport.addresses import USUAL_PORTS, Address
from paramserver.protocol.transport.keys import Keys, WrongToken
from paramserver.protocol.transport.probe import PortState, probe_port
from paramserver.protocol.transport.status_client import StatusClient

log = logging.getLogger("paramserver")

SERVICE = "_paramserver._tcp.local."
SEARCH = 2.5
"""Seconds. The question is asked again after one, in case it or its answer was lost."""

_TRIAL = 2.0
_LOOK_EVERY = 2.0
_LEFT_ALONE = 60.0
_MOST_CANDIDATES = 64
_BY_HAND = "give the address from the command that the server printed: --server HOST:PORT"


def _interfaces(bind: Address) -> list[str]:
    found = (address.ip for address in interfaces.reachable_at(bind))
    return [str(ip) for ip in found if ip and ip.version == 4 and not ip.is_loopback]


class Announcement:
    """Follows this machine's addresses as they change. A server that is bound to loopback announces nothing."""

    def __init__(self, bound: Address) -> None:
        self._bound, self._closed = bound, threading.Event()
        # Its own thread also keeps zeroconf from adopting a notebook's event loop, which the script's cell blocks.
        self._thread = threading.Thread(target=self._announce, name="paramserver-announcement", daemon=True)
        if not bound.loopback:
            self._thread.start()

    def _announce(self) -> None:
        warned = False
        while not self._closed.is_set():
            try:
                hosts = _interfaces(self._bound)
                with zeroconf.Zeroconf(hosts) if hosts else contextlib.nullcontext() as network:
                    if network:
                        # The name is random, so a second spent asking whether it is taken would be wasted.
                        network.register_service(self._service(hosts), cooperating_responders=True)
                    while not self._closed.wait(_LOOK_EVERY) and _interfaces(self._bound) == hosts:
                        pass
            except (OSError, zeroconf.Error) as error:
                if not warned:
                    log.warning(
                        "Cannot announce this server (%r), so workers need --server%s.",
                        error,
                        system.network_permission(),
                    )
                warned = True
                self._closed.wait(_LOOK_EVERY)

    def _service(self, hosts: list[str]) -> zeroconf.ServiceInfo:
        name = f"paramserver-{secrets.token_hex(6)}"
        return zeroconf.ServiceInfo(
            SERVICE, f"{name}.{SERVICE}", self._bound.port, server=f"{name}.local.", parsed_addresses=hosts
        )

    def close(self) -> None:
        self._closed.set()
        if self._thread.is_alive():
            self._thread.join(_TRIAL)


class Finder:
    def __init__(self, keys: Keys) -> None:
        self._keys = keys
        self._latest: Address | None = None
        self._failures: deque[str] = deque(maxlen=16)

    def locate(self) -> Address:
        """The server that the keys fit. Raises LookupError, which says what was found instead."""
        try:
            return self._locate()
        except LookupError as error:
            # The caller tells the first. A later one may be news, such as a server with another token.
            if str(error) not in self._failures:
                if self._failures:
                    log.info("Still looking: %s.", error)
                self._failures.append(str(error))
            raise

    def _locate(self) -> Address:
        if self._latest and self._trouble_with(self._latest) is None:
            return self._latest
        if not (hosts := _interfaces(Address("0.0.0.0", 0))):
            raise LookupError(f"this machine is on no IPv4 network to search. Connect it, or {_BY_HAND}")
        try:
            troubles = self._search(hosts)
        except (OSError, zeroconf.Error) as error:
            raise LookupError(
                f"cannot search this network ({error!r}), so {_BY_HAND}{system.network_permission()}"
            ) from None
        for address, trouble in troubles.items():
            if trouble is None:
                self._latest = address
                return address
        if troubles:
            found = "; ".join(str(trouble) for _, trouble in sorted(troubles.items())[:4])
            raise LookupError(f"found a server, but {found}. If yours is another, {_BY_HAND}")
        raise LookupError(
            f"no server was found on this network. If it is running, multicast may be blocked, so {_BY_HAND}"
            + system.network_permission()
        )

    def announced(self) -> list[Address]:
        """All the servers that the keys fit."""
        with contextlib.suppress(OSError, zeroconf.Error):
            if hosts := _interfaces(Address("0.0.0.0", 0)):
                return [address for address, trouble in self._search(hosts, every=True).items() if not trouble]
        return []

    def fits(self, address: Address) -> bool:
        return self._trouble_with(address) is None

    def _search(self, hosts: list[str], *, every: bool = False) -> dict[Address, str | None]:
        """What is wrong with each address that was announced. It may end at the first with nothing wrong."""
        troubles: dict[Address, str | None] = {}
        trials: dict[Address, threading.Thread] = {}
        names: queue.Queue[str] = queue.Queue()

        def heard(name: str, state_change: zeroconf.ServiceStateChange, **_: object) -> None:
            if state_change is not zeroconf.ServiceStateChange.Removed:
                names.put(name)

        def trial(address: Address) -> None:
            troubles[address] = self._trouble_with(address)

        with zeroconf.Zeroconf(hosts) as network:
            # An answer by unicast would reach only one of the processes that share this machine's mDNS port.
            zeroconf.ServiceBrowser(network, SERVICE, [heard], question_type=zeroconf.DNSQuestionType.QM)
            deadline = time.perf_counter() + SEARCH
            while every or None not in list(troubles.values()):
                if time.perf_counter() >= deadline:
                    if not any(thread.is_alive() for thread in trials.values()):
                        break
                    time.sleep(0.02)
                    continue
                with contextlib.suppress(queue.Empty, zeroconf.BadTypeInNameException):
                    for address in _announced(network, names.get(timeout=0.02)):
                        if address not in trials and len(trials) < _MOST_CANDIDATES:
                            # Side by side, so that an address which is silent holds up no other.
                            trials[address] = threading.Thread(target=trial, args=[address], daemon=True)
                            trials[address].start()
        return troubles.copy()

    def _trouble_with(self, address: Address) -> str | None:
        found = probe_port(address, _TRIAL)
        if found.answer is not PortState.ENCRYPTED_ZMQ:
            return found.explain(address)
        try:
            with StatusClient(address, self._keys, _TRIAL):
                return None
        except WrongToken as error:
            return error.brief
        except Error:
            return found.explain(address)


class Lookout:
    """Keeps looking for further servers that the keys fit: beside the one that was named, or else on the network."""

    def __init__(self, keys: Keys, named: Address | None) -> None:
        self.found: list[Address] = []
        """A new list after each look."""
        self._finder, self._named = Finder(keys), named
        self._foreign: dict[int, float] = {}
        if not named or named.port in USUAL_PORTS:
            threading.Thread(target=self._look, name="paramserver-lookout", daemon=True).start()

    def _look(self) -> None:
        while True:
            time.sleep(_LOOK_EVERY)
            self.found = self._beside(self._named) if self._named else self._finder.announced()

    def _beside(self, named: Address) -> list[Address]:
        found = []
        for port in (port for port in USUAL_PORTS if time.perf_counter() >= self._foreign.get(port, 0.0)):
            answer, address = probe_port(named._replace(port=port), _TRIAL / 4)
            if answer is PortState.ENCRYPTED_ZMQ and self._finder.fits(address):
                found.append(address)
            elif answer is PortState.FOREIGN:
                self._foreign[port] = time.perf_counter() + _LEFT_ALONE
        return found


def _announced(network: zeroconf.Zeroconf, name: str) -> list[Address]:
    info = network.get_service_info(SERVICE, name, 500, zeroconf.DNSQuestionType.QM)
    if not info or not info.port:
        return []
    found = [Address(host, info.port) for host in info.parsed_addresses(zeroconf.IPVersion.V4Only)]
    return [address for address in found if not address.loopback and not address.wildcard]

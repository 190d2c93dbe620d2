"""Reaches a server for a command that asks it something, and names the step that fails."""

from collections.abc import Callable

from paramserver.protocol.errors import Error, UsageError
from paramserver.protocol.transport.addresses import Address
from paramserver.protocol.transport.keys import Keys
from paramserver.protocol.transport.probe import PortState, probe_port
from paramserver.protocol.transport.status_client import PATIENCE, StatusClient

Find = Callable[[Keys], Address]
"""Looks for the server on the network. A LookupError says why there is none."""


class NoRun(Error):
    def __init__(self, server: Address, message: str) -> None:
        super().__init__(message)
        self.server = server


class Steps:
    """Shows each step as it begins, so that a slow one is never a silent wait."""

    def __init__(self, *, shown: bool) -> None:
        self._shown = shown
        self.under_way = False

    def begin(self, name: str) -> None:
        self.under_way = True
        if self._shown:
            print(f"{name:<12}", end="", flush=True)

    def end(self, result: str, verdict: str = "ok") -> None:
        self.under_way = False
        if self._shown:
            print(f"{verdict:<8}{result}".rstrip(), flush=True)


def connect(server: Address | None, keys: Keys | None, find: Find, steps: Steps) -> StatusClient:
    if keys is None:
        raise UsageError(
            "This needs the run's token or the server's KEY. Give --token or --trust as the server printed it. The "
            "token is also in its run directory, and `paramserver key` there prints KEY."
        )
    if server is None:
        steps.begin("discovery")
        try:
            server = find(keys)
        except LookupError as error:
            raise Error(f"Cannot find the run: {error}") from None
        steps.end(f"found {server}")
    steps.begin("name")
    if server.ip:
        steps.end(f"{server.host} needs no look-up")
        steps.begin("port")
    found = probe_port(server, PATIENCE)
    failure = Error(f"Cannot reach the run: {found.explain(server)}.")
    if found.answer is PortState.UNKNOWN_NAME:
        raise failure
    if not server.ip:
        steps.end(f"{server.host} is {found.address.host}")
        steps.begin("port")
    if found.answer is PortState.REFUSED and keys.trusted:
        raise NoRun(server, str(failure))
    if found.answer in (PortState.NO_ROUTE, PortState.SILENT, PortState.REFUSED):
        raise failure
    steps.end(f"{server.port} answers")
    steps.begin("program")
    if found.answer is not PortState.ENCRYPTED_ZMQ:
        raise failure
    steps.end("it greets as a paramserver does")
    steps.begin(keys.word.lower())
    client = StatusClient(found.address, keys)
    steps.end("it fits")
    return client

"""What a server tells workers that stay, before they join: what its run needs, and who has taken it."""

import importlib.machinery
import io
import logging
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Iterable
from typing import IO, NamedTuple

from msgspec.structs import replace

from paramserver.protocol import limits, messages
from paramserver.protocol.errors import Error, ProtocolError, describe
from paramserver.protocol.release import PYTHON
from paramserver.protocol.text import printable
from paramserver.server.peer import Peer
from paramserver.shares import requirements, wheels

log = logging.getLogger("paramserver")

LAPSES = 5.0
"""Seconds after which an offer that was not repeated no longer counts."""


class _Offered(NamedTuple):
    offer: messages.Offer
    time: float


class Supplies:
    """It answers on the I/O thread, and reads packages on a thread of its own, only once a worker asks."""

    def __init__(
        self,
        run: bytes,
        peers: Callable[[], Collection[Peer]],
        is_useful: Callable[[Peer], bool],
        preparing: Callable[[str, str], None],
    ) -> None:
        self._run, self._peers, self._is_useful, self._preparing = run, peers, is_useful, preparing
        self._modules: frozenset[str] | None = None
        self._listed: tuple[frozenset[str] | None, list[messages.Need]] = None, []
        self._wheels: dict[str, IO[bytes]] = {}
        self._began = time.time()
        self._stamps: dict[str, dict[str, float] | None] = {}
        """By package, of its code as it was listed. None if that had been edited already."""
        self._offers: dict[bytes, _Offered] = {}
        """By connection. Those that take the run are in the order in which they did."""
        self._reader = threading.Thread()

    def uses(self, modules: Iterable[str]) -> None:
        """Any thread may tell."""
        self._modules = frozenset(modules) | (self._modules or frozenset())

    def _read(self, work: Callable[[], None]) -> None:
        if not self._reader.is_alive():
            self._reader = threading.Thread(target=work, name="paramserver-packages", daemon=True)
            self._reader.start()

    def _list(self) -> None:
        modules, packages = self._modules, self._listed[1]
        try:
            earlier = {need.name: need for need in packages if need.digest}
            packages = [earlier.get(need.name) or self._as_imported(need) for need in requirements.of(modules or ())]
        except Exception as error:
            log.warning("Cannot list the packages that this run uses (%s), so workers keep theirs.", describe(error))
        self._listed = modules, packages

    def _as_imported(self, need: messages.Need) -> messages.Need:
        """The files of one that was edited are no longer what the server runs, so no worker may take them for that."""
        if not need.digest:
            return need
        stamps = _stamps(need.name)
        edited = any(self._began <= each <= time.time() for each in stamps.values())
        self._stamps[need.name] = None if edited else stamps
        return replace(need, digest=f"edited {need.name}") if edited else need

    def answer(self, route: bytes, offer: messages.Offer) -> messages.Needs:
        self._note(route, offer)
        modules, packages = self._listed
        if modules != self._modules:
            self._read(self._list)
        peers = self._peers()
        takers = [each.offer.standby for each in self._offers.values() if each.offer.takes]
        others = [b"" for peer in peers if peer.standby not in takers]
        wanted = all(self._is_useful(peer) for peer in peers if peer.standby == offer.standby)
        ready = modules is not None and modules == self._modules
        return messages.Needs(
            self._run, messages.VERSION, PYTHON, ready, packages, sorted(modules or ()), others + takers, wanted
        )

    def _note(self, route: bytes, offer: messages.Offer) -> None:
        earlier, name = self._offers.get(route), printable(offer.name, limits.NAME_LENGTH)
        if not earlier and len(self._offers) >= limits.WORKERS:
            raise ProtocolError(f"an offer past the limit of {limits.WORKERS}")
        if earlier and earlier.offer.takes != offer.takes:
            del self._offers[route]
        self._offers[route] = _Offered(offer, time.perf_counter())
        if offer.doing or (earlier and earlier.offer.doing):
            self._preparing(name, printable(offer.doing))
        if offer.trouble and not (earlier and earlier.offer.trouble == offer.trouble):
            log.warning('Worker "%s": %s', name, printable(offer.trouble))

    def forget_lapsed(self, now: float) -> None:
        for route in [route for route, each in self._offers.items() if now - each.time > LAPSES]:
            if (offer := self._offers.pop(route).offer).doing:
                self._preparing(printable(offer.name, limits.NAME_LENGTH), "")

    def fetched(self, fetch: messages.Fetch) -> tuple[messages.Fetched, memoryview | None]:
        named = [need.name for need in self._listed[1] if need.digest == fetch.digest not in ("", wheels.TOO_LARGE)]
        if not named:
            raise ProtocolError("a request for a package that this run does not use")
        if not (wheel := self._wheels.get(fetch.digest)):
            self._read(lambda: self._pack(named[0], fetch.digest))
            return messages.Fetched(None), None
        size = wheel.seek(0, 2)
        wheel.seek(min(fetch.offset, size))
        return messages.Fetched(size), memoryview(wheel.read(messages.PROBE_PIECE))

    def _pack(self, name: str, digest: str) -> None:
        try:
            wheels.write(name, file := tempfile.TemporaryFile())  # noqa: SIM115
            # A worker would compute with other code than the server's, and keep that under this digest for later runs.
            if _stamps(name) != self._stamps.get(name):
                file.close()
                raise Error("its code was edited during this run")
            self._wheels[digest] = file
        except Exception as error:
            cause = error if isinstance(error, Error) else describe(error)
            log.warning("Cannot pack %s for a worker (%s), so one that lacks it cannot help this run.", name, cause)
            self._wheels[digest] = io.BytesIO()


def _stamps(package: str) -> dict[str, float]:
    """Of its code alone, since a run may keep writing its results into the package's folder."""
    suffixes = tuple(importlib.machinery.all_suffixes())
    code = {key: path for key, path in wheels.files(package).items() if key.endswith(suffixes) and path.is_file()}
    return {key: path.stat().st_mtime for key, path in code.items()}

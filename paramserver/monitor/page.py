"""Serves the page, for a live run and for `show`. It is read-only, and costs nothing while no browser asks."""

import contextlib
import logging
import os
import secrets
import selectors
import socket
import socketserver
import sys
import threading
import time
from collections.abc import Callable, Mapping
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from importlib.resources import files
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlsplit

import msgspec

from paramserver.monitor.formatting import to_json
from paramserver.protocol.transport import interfaces
from paramserver.protocol.transport.addresses import Address
from paramserver.protocol.transport.mailbox import Mailbox

log = logging.getLogger("paramserver")

_FILES = {
    "": ("index.html", "text/html"),
    "page.css": ("page.css", "text/css"),
    **{name: (name, "text/javascript") for name in ("page.js", "table.js", "charts.js", "details.js", "text.js")},
}
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'self'; img-src data:",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
_CONNECTIONS = 32
_HOLD = 10.0
"""Seconds for which a request for the run's ending is held, before the page has to ask again."""
_LAST_WORDS = 2.0

ADDRESS = "page-address"
"""The file that lets a page which is open find the run again after a restart."""

Route = Callable[[str | None], Any]
"""Gives JSON for the run that is asked about, or None if there is no such run."""


class _Kept(msgspec.Struct):
    asked: str
    port: int
    secret: str | None


class Page(socketserver.ThreadingTCPServer):
    """Not an HTTPServer, which asks the DNS for this machine's name when it binds."""

    daemon_threads = True
    # On Windows this would take a port that is in use.
    allow_reuse_address = sys.platform != "win32"
    request_queue_size = _CONNECTIONS
    timeout = 0

    def __init__(self, bind: Address, routes: Mapping[str, Route], secret: str | None) -> None:
        self.address_family = socket.AF_INET6 if ":" in bind.host else socket.AF_INET
        super().__init__(bind, _Handler)
        self.routes = routes
        self.secret = None if bind.loopback else secret or secrets.token_hex(16)
        self.ending: Callable[[], Any] | None = None
        self.ended = threading.Event()
        self.holds = threading.Semaphore(_CONNECTIONS // 2)
        bound = Address(bind.host, self.server_address[1])
        shown = next(iter(interfaces.reachable_at(bound)), Address("127.0.0.1", bound.port))
        self.url = f"http://{shown}/" + (f"{self.secret}/" if self.secret else "")
        self._slots = threading.Semaphore(_CONNECTIONS)
        self._stop: Mailbox[None] = Mailbox()
        self._thread = threading.Thread(target=self._serve, name="paramserver-page", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        # serve_forever() polls, and would keep the run's end waiting for its next look.
        with selectors.DefaultSelector() as selector:
            selector.register(self, selectors.EVENT_READ)
            selector.register(self._stop, selectors.EVENT_READ)
            while all(key.fileobj is self for key, _ in selector.select()):
                self.handle_request()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._slots.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            with contextlib.suppress(OSError):
                super().finish_request(request, client_address)
        finally:
            self._slots.release()

    def close(self, ending: Callable[[], Any] | None = None) -> None:
        """Pages that are open get what `ending` gives, even those that are hidden and ask for nothing else."""
        self.ending = ending
        self.ended.set()
        deadline = time.perf_counter() + _LAST_WORDS
        for _ in range(_CONNECTIONS // 2):
            self.holds.acquire(timeout=max(0.0, deadline - time.perf_counter()))
        self._stop.post(None)
        self._thread.join()
        self._stop.close()
        self.server_close()


def open_page(bind: Address, routes: Mapping[str, Route], directory: Path | None = None) -> Page | None:
    """On any free port if the one asked for is taken. No page is better than no training.

    With a run's `directory`, the page has the same address after a restart.
    """
    kept = _Kept(str(bind), bind.port, None)
    with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
        if directory and (found := msgspec.json.decode((directory / ADDRESS).read_bytes(), type=_Kept)):
            kept = found if found.asked == kept.asked else kept
    for port in dict.fromkeys((kept.port, bind.port, 0)):
        try:
            page = Page(bind._replace(port=port), routes, kept.secret)
        except (OSError, UnicodeError, OverflowError) as error:
            failure = error
            continue
        if directory and (now := _Kept(kept.asked, page.server_address[1], page.secret)) != kept:
            with contextlib.suppress(OSError):
                (directory / ADDRESS).unlink(missing_ok=True)
                with open(os.open(directory / ADDRESS, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                    file.write(msgspec.json.encode(now))
        return page
    log.warning("There is no live page: cannot listen on %s (%s). Choose another --page.", bind.host, failure)
    return None


class _Handler(BaseHTTPRequestHandler):
    server: Page
    timeout = 5

    def do_GET(self) -> None:
        name, _, query = self.path.removeprefix("/").partition("?")
        if secret := self.server.secret:
            given, slash, name = name.partition("/")
            if not secrets.compare_digest(given.lower().encode(), secret.encode()):
                self._refuse("This page needs its secret. Open the whole address that paramserver printed.")
                return
            if not slash:
                self._send(HTTPStatus.FOUND, "text/plain", b"", Location=f"/{secret}/")
                return
        elif not self._asked_for_loopback():
            # Any web site can point a name of its own at 127.0.0.1, and then read what is there.
            self._refuse("Open this page as localhost, or start it with --page 0.0.0.0 to share it.")
            return
        if route := self.server.routes.get(name):
            self._send_json(route(parse_qs(query).get("run", [None])[0]))
        elif name == "ending.json":
            self._await_ending()
        elif name in _FILES:
            file, kind = _FILES[name]
            self._send(HTTPStatus.OK, kind, (files("paramserver.monitor") / "static" / file).read_bytes())
        else:
            self.send_error(HTTPStatus.NOT_FOUND)

    def _await_ending(self) -> None:
        if not self.server.holds.acquire(blocking=False):
            self.send_error(HTTPStatus.SERVICE_UNAVAILABLE)
            return
        try:
            self.server.ended.wait(_HOLD)
            self._send_json(self.server.ending and self.server.ending())
        finally:
            self.server.holds.release()

    def _send_json(self, value: Any) -> None:
        self._send(HTTPStatus.OK, "application/json", to_json(value).encode())

    def _asked_for_loopback(self) -> bool:
        try:
            return Address(urlsplit(f"//{self.headers.get('Host', '')}").hostname or "", 0).loopback
        except ValueError:
            return False

    def _refuse(self, reason: str) -> None:
        self._send(HTTPStatus.FORBIDDEN, "text/plain", reason.encode())

    def _send(self, status: HTTPStatus, kind: str, body: bytes, **more: str) -> None:
        self.send_response(status)
        headers = {"Content-Type": f"{kind}; charset=utf-8", "Content-Length": str(len(body))}
        for header, value in (headers | _HEADERS | more).items():
            self.send_header(header, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        pass

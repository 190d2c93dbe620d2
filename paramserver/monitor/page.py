"""Serves the live page. It is read-only, and costs nothing while no browser asks."""

import contextlib
import logging
import secrets
import selectors
import socket
import socketserver
import sys
import threading
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from importlib.resources import files
from typing import Any
from urllib.parse import urlsplit

from paramserver.monitor.formatting import to_json
from paramserver.protocol.transport import interfaces
from paramserver.protocol.transport.addresses import Address
from paramserver.protocol.transport.mailbox import Mailbox

log = logging.getLogger("paramserver")

_FILES = {
    "": ("index.html", "text/html"),
    "page.css": ("page.css", "text/css"),
    "page.js": ("page.js", "text/javascript"),
}
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'self'; img-src data:",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
_CONNECTIONS = 32


class Page(socketserver.ThreadingTCPServer):
    """Not an HTTPServer, which asks the DNS for this machine's name when it binds."""

    daemon_threads = True
    # On Windows this would take a port that is in use.
    allow_reuse_address = sys.platform != "win32"
    request_queue_size = _CONNECTIONS
    timeout = 0

    def __init__(self, bind: Address, state: Callable[[], dict[str, Any]]) -> None:
        self.address_family = socket.AF_INET6 if ":" in bind.host else socket.AF_INET
        super().__init__(bind, _Handler)
        self.state = state
        self.secret = None if bind.loopback else secrets.token_hex(16)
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

    def close(self) -> None:
        self._stop.post(None)
        self._thread.join()
        self._stop.close()
        self.server_close()


def open_page(bind: Address, state: Callable[[], dict[str, Any]]) -> Page | None:
    """On any free port if the one asked for is taken. No page is better than no training."""
    try:
        with contextlib.suppress(OSError):
            return Page(bind, state)
        return Page(bind._replace(port=0), state)
    except (OSError, UnicodeError) as error:
        log.warning("There is no live page: cannot listen on %s (%s). Choose another --page.", bind.host, error)
        return None


class _Handler(BaseHTTPRequestHandler):
    server: Page
    timeout = 5

    def do_GET(self) -> None:
        name = self.path.partition("?")[0].removeprefix("/")
        if secret := self.server.secret:
            given, slash, name = name.partition("/")
            if not secrets.compare_digest(given.lower().encode(), secret.encode()):
                self._refuse("This page needs its secret. Open the whole address that the server printed.")
                return
            if not slash:
                self._send(HTTPStatus.FOUND, "text/plain", b"", Location=f"/{secret}/")
                return
        elif not self._asked_for_loopback():
            # Any web site can point a name of its own at 127.0.0.1, and then read what is there.
            self._refuse("Open this page as localhost, or start the server with --page 0.0.0.0 to share it.")
            return
        if name == "state.json":
            self._send(HTTPStatus.OK, "application/json", to_json(self.server.state()).encode())
        elif name in _FILES:
            file, kind = _FILES[name]
            self._send(HTTPStatus.OK, kind, (files("paramserver.monitor") / "static" / file).read_bytes())
        else:
            self.send_error(HTTPStatus.NOT_FOUND)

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

"""A TCP relay on loopback, as a forwarded port would be, which a test can stall or cut."""

import contextlib
import socket
import threading

from paramserver.protocol.transport.addresses import server_address


class Relay:
    def __init__(self, target):
        self._target = server_address(target)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.bytes_up = 0
        self.allowance_up = float("inf")
        """Once this many bytes have gone to the server, the rest are swallowed."""
        self.deaf = False
        """Swallows what the server sends."""
        self.down = False
        """Hangs up on new connections."""
        self._sockets = []
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                if self.down:
                    near.close()
                    continue
                far = socket.create_connection(self._target)
                self._sockets += [near, far]
                for ends in ((near, far, True), (far, near, False)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink, up):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if not (self.bytes_up >= self.allowance_up if up else self.deaf):
                    self.bytes_up += len(data) * up
                    sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def cut(self):
        """Break every connection. New ones work."""
        broken, self._sockets = self._sockets, []
        for end in broken:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
            end.close()
        self.allowance_up, self.deaf = float("inf"), False

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()

"""The worker's I/O thread: it connects, reconnects and shows life, whatever the script is busy with."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable

import msgspec
import zmq

from paramserver.protocol import wire
from paramserver.protocol.errors import Error, ProtocolError
from paramserver.protocol.messages import Goodbye, Hello, Message, Summing
from paramserver.protocol.transport import sockets
from paramserver.protocol.transport.addresses import Address
from paramserver.protocol.transport.keys import HANDSHAKES_FOR_WRONG_TOKEN, Keys, why_refused
from paramserver.protocol.transport.memory import Bucket
from paramserver.protocol.transport.probe import UNKNOWN_NAME_PATIENCE, PortState, probe_port
from paramserver.protocol.transport.shared_memory import SegmentGone
from paramserver.worker.connection import Connection, Errand, Mailboxes

log = logging.getLogger("paramserver")

RETRY = 0.2
_HEAD_START = 0.005
PROBE_TIMEOUT = 2.0


class Client:
    def __init__(self, locate: Callable[[], Address], keys: Keys, hello: Hello, wait: float, largest: int) -> None:
        """`locate` is asked before each attempt, since a server that restarts may be somewhere else."""
        self._mail = Mailboxes()
        self.inbox = self._mail.inbox
        self.connection = 0
        """Counts connections. What belongs to an earlier one is void."""
        self._locate, self._keys, self._hello, self._wait, self._largest = locate, keys, hello, wait, largest
        self._broken_handshakes = 0
        self._server_busy = False
        self._thread = threading.Thread(target=self._run, name="paramserver-io", daemon=True)
        self._thread.start()

    def send(self, connection: int, message: Message, bucket: Bucket | None, *, urgent: bool) -> None:
        self._order(connection, lambda link: link.channel.send(message, bucket), urgent=urgent)

    def add_to_sum(self, connection: int, summing: Summing, lease: int, place: int, bucket: Bucket) -> None:
        self._order(connection, lambda link: link.chain.contribute(summing, lease, place, bucket), urgent=True)

    def _order(self, connection: int, carry_out: Callable[[Connection], None], *, urgent: bool) -> None:
        done = threading.Event() if urgent else None
        self._mail.outbox.post(Errand(connection, carry_out, done))
        # The script goes on to load data, and would keep the interpreter from the I/O thread while the server waits.
        if done:
            done.wait(_HEAD_START)

    def leave(self, goodbye: Goodbye, *, after: float = 0.0) -> None:
        self._mail.goodbye, self._mail.leave_at = goodbye, time.perf_counter() + after
        self._mail.outbox.post(None)

    def close(self, goodbye: Goodbye) -> None:
        self.leave(goodbye)
        self._thread.join(sockets.GOODBYE_TIMEOUT + 0.5)

    def _run(self) -> None:
        try:
            with sockets.Context() as context:
                self._stay_connected(context)
        except BaseException as error:
            self.inbox.put(error)
        finally:
            self._mail.outbox.close()

    def _stay_connected(self, context: sockets.Context) -> None:
        absent_since, told, told_busy = time.perf_counter(), False, False
        while not self._mail.leaving:
            before, patience, self._server_busy = self.connection, self._wait, False
            try:
                address = self._locate()
            except LookupError as error:
                trouble = str(error)
            else:
                found = probe_port(address, PROBE_TIMEOUT)
                if found.answer is PortState.ENCRYPTED_ZMQ and self._converse(context, found.address):
                    return
                trouble = found.explain(address)
                if not self.connection and found.answer in (PortState.UNKNOWN_NAME, PortState.FOREIGN):
                    patience = min(patience, UNKNOWN_NAME_PATIENCE)
                if self._broken_handshakes >= HANDSHAKES_FOR_WRONG_TOKEN:
                    raise why_refused(address, self._keys)
            if self.connection != before:
                log.warning("Lost the server. Trying again for up to %g s.", self._wait)
                absent_since, told, told_busy = time.perf_counter(), True, False
                continue
            if self._server_busy and self.connection:
                if not told_busy:
                    log.info("The server is running, but its script is too busy to answer. Waiting until it does.")
                absent_since, told_busy = time.perf_counter(), True
            elif not self._broken_handshakes:
                if time.perf_counter() - absent_since >= patience:
                    raise Error(f"Gave up on the server after {patience:g} s: {trouble}.")
                if not told:
                    log.info("Waiting up to %g s for the server: %s.", patience, trouble)
                    told = True
            time.sleep(RETRY)

    def _converse(self, context: sockets.Context, address: Address) -> bool:
        """Serve one connection. True if the worker's part in the run is over."""
        dealer, monitor = sockets.dial(context, address, self._keys)
        self._broken_handshakes, broken = 0, self._broken_handshakes
        connection = Connection(self._mail, self.connection, dealer, address, self._largest)
        try:
            # If the handshake has failed already, the monitor says so.
            with contextlib.suppress(zmq.Again):
                dealer.send(wire.encode(self._hello))
            return connection.run(monitor)
        except (SegmentGone, zmq.Again):
            return False
        except ProtocolError as error:
            raise Error(
                f"The server at {address} sent {error}. Install the same paramserver on both machines."
            ) from None
        finally:
            self._server_busy = connection.handshake_timed_out
            if connection.cut_off_in_handshake:
                self._broken_handshakes = broken + 1
            if connection.welcome:
                self.connection += 1
                self._hello = msgspec.structs.replace(
                    self._hello, worker=connection.welcome.worker, run=connection.welcome.run
                )
            sockets.hang_up(dealer, monitor)

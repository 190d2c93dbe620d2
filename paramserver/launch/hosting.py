"""What a server has, under `join` and `parallel` alike: a port, a page, an announcement and local workers."""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from paramserver.core.modes import MODES, Pushes
from paramserver.launch.context import Launch, ServerInfo, WorkerGroup
from paramserver.launch.discovery import Announcement
from paramserver.launch.interrupts import Terminated
from paramserver.monitor.console import UNLISTED
from paramserver.monitor.formatting import to_json
from paramserver.monitor.reporter import Reporter
from paramserver.monitor.status import Figures, Monitor
from paramserver.protocol import system
from paramserver.protocol.errors import Error, UsageError, describe
from paramserver.protocol.messages import Goodbye
from paramserver.protocol.release import PYTHON
from paramserver.protocol.text import printable
from paramserver.protocol.transport import interfaces, shared_memory
from paramserver.protocol.transport.addresses import Address
from paramserver.protocol.transport.keys import Keys
from paramserver.server.admission import Admission
from paramserver.server.compression import Compression
from paramserver.server.listener import Listener
from paramserver.server.peer import Peer
from paramserver.server.trace import Trace
from paramserver.settings import Settings
from paramserver.worker.threads import ThreadBudget

log = logging.getLogger("paramserver")


def check_workers(settings: Settings, launch: Launch | None, *, trusted: bool = False) -> None:
    """`trusted` workers have no script, and the server computes too."""
    if settings.workers and not launch:
        raise UsageError(
            "`workers` starts processes for a script, so it needs `paramserver run` or `paramserver server`."
        )
    if not trusted and settings.min_workers == 0:
        raise UsageError(
            "--min-workers 0 is for parallel(). Under join() the server computes nothing, so it needs 1 or more."
        )
    if not trusted and settings.device:
        raise UsageError("--device is for parallel(). Under join() each worker's script chooses its device. Drop it.")
    needed = settings.min_workers or (0 if trusted else 1)
    if launch and launch.command == "run" and needed > settings.workers:
        raise UsageError(f"`run` starts {settings.workers} workers and needs {needed}. Raise --workers.")


class Host:
    def __init__(
        self,
        settings: Settings,
        launch: Launch | None,
        figures: Figures,
        *,
        keys: Keys,
        admission: Admission,
        largest_bucket: int,
    ) -> None:
        """It listens from here on. Others learn of it with `invite`, and `record` gives it a run directory."""
        self.mode, self.timeout = MODES[settings.mode], settings.timeout
        self.closed_to_others = launch is not None and launch.command == "run"
        self.peers: dict[int, Peer] = {}
        """The workers as far as the driver has heard, by id."""
        self.children: WorkerGroup | None = None
        self.compression = Compression(settings.compress, local=self.mode.pushes is Pushes.MOVES)
        self.monitor = Monitor(figures, self.mode, self.compression, settings.local_steps)
        self.reporter: Reporter | None = None
        self._settings, self._launch = settings, launch
        self._invitation: tuple[str, list[str]] | None = None
        """The secret, and the workers' command."""
        self._announcement: Announcement | None = None
        self._machine = shared_memory.machine()
        self._machines: Counter[str] = Counter()
        self.server_computes = False
        """It does so while its workers do, and so needs cores of its own."""
        self.trace = Trace()
        self.listener = Listener(settings.bind, keys, admission, largest_bucket)
        self.listener.inquiries.figures = self._status
        self.monitor.connections = self.listener.connections
        self.address = self.listener.address
        self._threads = ThreadBudget(settings.threads)

    def _status(self) -> str:
        reporter = self.reporter
        status = reporter.status() if reporter else self.monitor.snapshot() | {"advice": [], "logged": {}}
        return to_json(status | {"python": PYTHON} if "parallel" in status else status)

    def record(self, directory: Path, version: int, settings: Settings) -> Reporter:
        """Its files and its page appear once workers have been invited, so a run that cannot begin leaves none."""
        self.reporter = Reporter(self.monitor, directory, version, settings)
        log.info("Run directory: %s", directory, extra=UNLISTED)
        self._start_record()
        if settings.trace:
            self.trace.open(directory)
        return self.reporter

    def _start_record(self) -> None:
        if self.reporter and self._invitation:
            secret, command = self._invitation
            self.reporter.start([secret], command)

    def end_record(self, error: BaseException | None) -> None:
        reporter, self.reporter = self.reporter, None
        self.trace.close()
        if reporter:
            reporter.close(error)

    def invite(self, secret: str, worker_arguments: Sequence[str], *, trusted: bool = False) -> None:
        """Print the workers' command, announce the server, and start its own workers with `secret`."""
        command = self._print_worker_command(worker_arguments)
        if not self.closed_to_others:
            self._announcement = Announcement(self.address)
        if self._launch:
            info = ServerInfo(self._settings, self.address, secret, self.listener.connected, trusted)
            self.children = self._launch.start_workers(info)
        self._invitation = secret, command
        self._start_record()

    def _print_worker_command(self, arguments: Sequence[str]) -> list[str]:
        if self.closed_to_others:
            return []
        found = interfaces.reachable_at(self.address)
        if self.address.loopback or not found:
            where = "Only this machine can reach it. Start each worker with"
            found = found or [Address("127.0.0.1", self.address.port)]
        elif self.mode.pushes is Pushes.NOTHING:
            where = f"{self.mode.name} takes workers on this machine only. Start each with"
        else:
            where = "On each other machine, run"
        words = ["paramserver", "worker", "--server", str(found[0]), *arguments]
        command = system.command_line(words)
        others = f"If that cannot connect, this machine is also {', '.join(map(str, found[1:]))}." if found[1:] else ""
        others = "".join(f"\n{note}" for note in (system.quoting_note(arguments), others) if note)
        log.info("Listening on port %d. %s:\n\n    %s\n%s", self.address.port, where, command, others, extra=UNLISTED)
        return words

    def joined(self, peer: Peer) -> None:
        system.keep_freed_memory()
        self.monitor.joined(peer)
        self.peers[peer.id] = peer
        self._machines[peer.machine] += 1

    def lost(self, peer: Peer) -> None:
        del self.peers[peer.id]
        self.monitor.lost(peer)
        self._machines -= Counter([peer.machine])

    def share_cores(self, *, with_workers: bool) -> None:
        """On the script's thread, since each thread has its own count."""
        self._threads.share_with(self.neighbours(self._machine) if with_workers else 1)

    def neighbours(self, machine: str) -> int:
        """How many processes of the run compute on a machine at once."""
        return self._machines[machine] + (machine == self._machine and self.server_computes)

    def close(self, error: BaseException | None, last_steps: ExitStack | None = None) -> None:
        """`last_steps` come once the workers have been told, and before they are waited for."""
        with ExitStack() as steps:
            steps.callback(self._threads.release)
            if self.children:
                steps.callback(self.children.stop, told=error is None)
            if self._announcement:
                steps.callback(self._announcement.close)
            # The run has failed too if its last checkpoint has.
            steps.push(lambda kind, failure, traceback: self.end_record(error or failure))
            if last_steps:
                steps.enter_context(last_steps)
            if self.reporter:
                steps.callback(self.reporter.pause)
            self.listener.close(self._goodbye_for(error))

    def _goodbye_for(self, error: BaseException | None) -> Goodbye | None:
        if error is None:
            return Goodbye()
        # A scheduler's SIGTERM, or a notebook's interrupt, is usually followed by a restart that workers can wait for.
        if isinstance(error, Terminated) or (isinstance(error, KeyboardInterrupt) and not self._launch):
            return None
        if isinstance(error, KeyboardInterrupt):
            return Goodbye("it was interrupted.")
        return Goodbye(printable(str(error) if isinstance(error, Error) else describe(error)))

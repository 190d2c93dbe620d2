"""What a server has, under `join` and `parallel` alike: a port, a page, an announcement and local workers."""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from paramserver.core.modes import MODES, Pushes
from paramserver.launch import invitation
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
from paramserver.protocol.progress import Progress
from paramserver.protocol.text import printable
from paramserver.protocol.transport import shared_memory
from paramserver.protocol.transport.addresses import USUAL_PORTS
from paramserver.protocol.transport.keys import Keys
from paramserver.server.admission import Admission
from paramserver.server.compression import Compression
from paramserver.server.listener import Listener, PortInUse
from paramserver.server.peer import Peer
from paramserver.server.supplies import Supplies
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
        self._progress: dict[str, Progress] = {}
        self.supplies = Supplies(admission.run, self._connections, self._has_use_for, self.preparing)
        supplies = self.supplies if keys.trusted else None
        # Only a worker with no script looks for a server on further ports.
        ports = USUAL_PORTS if settings.bind is Settings.bind and keys.trusted else [settings.bind.port]
        for port in ports:
            try:
                self.listener = Listener(settings.bind._replace(port=port), keys, admission, largest_bucket, supplies)
                break
            except PortInUse:
                if port == ports[-1]:
                    raise
        self.listener.inquiries.figures = self._status
        self.monitor.connections = self.listener.connections
        self.address = self.listener.address
        self._threads = ThreadBudget(settings.threads)

    def _connections(self) -> list[Peer]:
        """The listener may ask before its constructor has returned."""
        return self.monitor.connections()

    def _has_use_for(self, peer: Peer) -> bool:
        return not ((record := self.monitor.workers.get(peer.id)) and record.unused)

    def preparing(self, name: str, doing: str, *, quietly: bool = False) -> None:
        """What a worker does before it can help, or nothing once that is over. Any thread may tell."""
        if not doing:
            self._progress.pop(name, None)
            self.monitor.preparing.pop(name, None)
            return
        self.monitor.preparing[name] = doing
        progress = self._progress.setdefault(name, Progress() if quietly else Progress(quiet=0.0))
        if progress.is_due():
            log.info('Worker "%s" is %s%s.', name, doing, progress.so_far(), extra=UNLISTED)

    def _status(self) -> str:
        reporter = self.reporter
        status = reporter.status() if reporter else self.monitor.snapshot() | {"advice": [], "logged": {}}
        return to_json(status)

    def record(self, directory: Path, version: int, settings: Settings) -> Reporter:
        """Its files and its page appear once workers have been invited, so a run that cannot begin leaves none."""
        self.reporter = Reporter(self.monitor, directory, version, settings)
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

    def invite(self, secret: str, worker_arguments: Sequence[str], *, trusted: bool = False, note: str = "") -> None:
        """Print the workers' command, announce the server, and start its own workers with `secret`."""
        command: list[str] = []
        if not self.closed_to_others:
            only_here = self.mode.name if self.mode.pushes is Pushes.NOTHING else None
            command = invitation.show(self.address, worker_arguments, [note], only_here=only_here)
            self._announcement = Announcement(self.address)
        if self._launch:
            info = ServerInfo(self._settings, self.address, secret, self.listener.connected, trusted)
            self.children = self._launch.start_workers(info)
        self._invitation = secret, command
        self._start_record()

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

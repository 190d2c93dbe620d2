"""What the run is doing, as measured on the server. docs/monitoring.md lists the keys of `Monitor.snapshot()`.

The driver and the script only note what happens. Whoever wants a snapshot works it out, on any thread.
"""

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from paramserver.core.ledger import Ledger
from paramserver.core.modes import Mode, Pushes
from paramserver.core.work import Kind
from paramserver.monitor import journal
from paramserver.monitor.pace import EpochLoops, Pace
from paramserver.monitor.waits import Waits
from paramserver.protocol.codecs import coding
from paramserver.protocol.tensors.average import LOSS, Totals
from paramserver.protocol.text import printable
from paramserver.server.compression import Compression, Shapes
from paramserver.server.peer import Peer

RECENT_SECONDS = 3.0
RECENT_UPDATES = 3
"""Speeds are measured over the latest updates that cover both of these."""

DEPARTED = 32

Spent = tuple[int, float, float]
"""A worker, and the seconds that one of its leases spent computing and on the link."""


class Figures(Protocol):
    @property
    def version(self) -> int: ...

    @property
    def totals(self) -> Totals: ...


@dataclass
class WorkerRecord:
    peer: Peer
    answered_at: float
    pushes: int = 0
    samples: int = 0
    share: int = 0
    speed: float = 0.0
    staleness_sum: int = 0
    staleness_max: int = 0
    seconds_busy: float = 0.0
    seconds_loading: float = 0.0
    seconds_waiting: float = 0.0
    unused: str | None = None
    """Why it gets no share."""
    heard_at: float = 0.0

    def describe(self, step: dict[str, float] | None = None) -> dict[str, Any]:
        return {
            "id": self.peer.id,
            "name": self.peer.name,
            "remote": self.peer.remote,
            "unused": None if self.peer.gone else self.unused,
            "silent": self.peer.silent,
            "share": 0 if self.unused or self.peer.gone else self.share,
            "pushes": self.pushes,
            "samples": self.samples,
            "samples_per_second": self.speed,
            "staleness_mean": self.staleness_sum / max(1, self.pushes),
            "staleness_max": self.staleness_max,
            "bytes_up": self.peer.bytes_up,
            "bytes_down": self.peer.bytes_down,
            "seconds_busy": self.seconds_busy,
            "seconds_loading": self.seconds_loading,
            "seconds_waiting": self.seconds_waiting,
            "step_seconds": step,
        }


class UpdateRecord(NamedTuple):
    version: int
    epoch: int | None
    samples: int
    values: Mapping[str, float]
    """The loss and the metrics, where the server knows them."""
    time: float


class UpdateTiming(NamedTuple):
    """Of one update, or summed over several."""

    seconds: float
    steps: int
    samples: int
    busy: float
    """What the update waited for of the workers' time. `loading` is part of it."""
    loading: float
    server: float
    work: float
    """All the workers' time together."""

    def of_worker(self, worker: int, spent: Sequence[Spent]) -> dict[str, float]:
        """Seconds a step. A transfer that computing hides is no part of the link's."""
        computing = min(self.seconds, sum(busy for whose, busy, _ in spent if whose == worker))
        link = min(self.seconds - computing, sum(link for whose, _, link in spent if whose == worker))
        parts = {"computing": computing, "link": link, "waiting": self.seconds - computing - link}
        return {name: seconds / self.steps for name, seconds in parts.items()}

    def split(self) -> dict[str, float]:
        """Seconds a step. What overlaps is counted once, so the parts add up to the whole."""
        busy = min(self.busy, self.seconds)
        loading, server = min(self.loading, busy), min(self.server, self.seconds - busy)
        parts = {"computing": busy - loading, "loading": loading, "server": server}
        parts["network"] = max(0.0, self.seconds - busy - server)
        return {name: seconds / self.steps for name, seconds in parts.items()}


class Monitor:
    def __init__(self, figures: Figures, mode: Mode, compression: Compression, local_steps: int) -> None:
        self.mode, self.compression = mode, compression
        self.steps_per_exchange = local_steps if mode.pushes is Pushes.MOVES else 1
        self.epoch = 0
        self.epochs: int | None = None
        """How many there are to do, if the script has said."""
        self.epoch_seconds: float | None = None
        """The latest whole epoch, with the script's evaluation."""
        self._state = "script"
        self._pace = Pace(self.steps_per_exchange)
        self._loops = EpochLoops()
        self._in_epochs = False
        self.workers: dict[int, WorkerRecord] = {}
        self.departed: deque[dict[str, Any]] = deque(maxlen=DEPARTED)
        self.fresh: deque[UpdateRecord] = deque()
        """Not yet written to the metrics."""
        self.preparing: dict[str, str] = {}
        """What each machine is installing or downloading, by its name. Any thread may change it."""
        self.waits = Waits()
        self.resumable = True
        """Whether the next record is of a run with checkpoints."""
        self.unrecorded = journal.mark()
        """The log's lines from here on are the next record's."""
        self.announced: dict[str, str] = {}
        """Where the log has said that the record and the page are."""
        self.updates = 0
        self.shapes: Shapes = []
        self.parallel: Callable[[], dict[str, Any]] | None = None
        """Gives the figures that only `parallel` has."""
        self.best_change: Callable[[], str | None] = lambda: None
        """Under `parallel`, for the target that takes most time."""
        self.counted = 0
        """The version under `parallel`, where no weights of ours have one."""
        self.waited = 0.0
        """Seconds for which a parallel script has waited for its workers."""
        self.connections: Callable[[], list[Peer]] = list
        """The I/O thread's, which the driver may not have heard of yet."""
        self._in_call = self._awaiting = False
        self.figures = figures
        self._ledger: Ledger | None = None
        self._samples = 0
        self._latest = figures.totals
        self._pushes: list[tuple[float, float]] = []
        self._timings: deque[tuple[UpdateTiming, list[Spent]]] = deque(maxlen=512)
        self._spent: deque[Spent] = deque(maxlen=4096)
        """Since the latest update."""
        self._timed_codec = compression.name
        self._began: float | None = None
        """When work on the next update began."""
        self._working_since = 0.0
        self._lock = threading.Lock()
        """Keeps a snapshot from mixing two loops."""

    @property
    def version(self) -> int:
        return self.counted if self.parallel else self.figures.version

    @property
    def state(self) -> str:
        """One of "script", "waiting" for workers, and "training"."""
        return self._state

    @state.setter
    def state(self, state: str) -> None:
        if state != self._state:
            self._pace.restart(time.perf_counter())
            self.waits.begin() if state == "waiting" else self.waits.end()
        self._state = state

    def timed(self, epochs: Generator[int, None, None], total: int | None) -> Generator[int, None, None]:
        self.epochs, self.epoch_seconds, self._loops = total, None, EpochLoops()
        self._in_epochs, self._ledger = True, None
        try:
            for done, epoch in enumerate(epochs):
                began = time.perf_counter()
                yield epoch
                # The first includes the wait for workers.
                self.epoch_seconds = time.perf_counter() - began if done else None
        finally:
            self._in_epochs = False
            epochs.close()

    def opened(self, epoch: int, ledger: Ledger) -> None:
        with self._lock:
            if not (self._in_epochs and self.epochs):
                self.epochs, self._loops = None, EpochLoops()
            self._loops.opened(epoch, *self.loop_progress())
            self.epoch, self._ledger, self._began = epoch, ledger, None

    def joined(self, peer: Peer) -> None:
        self.workers[peer.id] = WorkerRecord(peer, time.perf_counter())
        self._timings.clear()

    def lost(self, peer: Peer) -> None:
        self.departed.append(self.workers.pop(peer.id).describe())
        self._timings.clear()
        self._began = None

    def answered(self, worker: int, granted_at: float, busy: float, held: float) -> None:
        """`held` is the time for which its exchanges waited for other machines."""
        record, now = self.workers[worker], time.perf_counter()
        self._spent.append((worker, busy, max(0.0, now - max(granted_at, record.heard_at) - busy - held)))
        record.heard_at = now

    def _timed(self, timing: UpdateTiming | None) -> None:
        spent = [self._spent.popleft() for _ in range(len(self._spent))]
        if timing:
            self._timings.append((timing, spent))

    def accepted(
        self, worker: int, samples: int, busy: float, loading: float, staleness: int, granted_at: float
    ) -> None:
        now = time.perf_counter()
        if self._began is None:
            self._began = self._working_since = granted_at
        record = self.workers[worker]
        record.pushes += 1
        record.samples += samples
        record.share = samples
        record.speed += (samples / max(busy, 1e-6) - record.speed) / min(record.pushes, 8)
        record.staleness_sum += staleness
        record.staleness_max = max(record.staleness_max, staleness)
        record.seconds_busy += busy
        record.seconds_loading += loading
        record.seconds_waiting += max(0.0, now - max(record.answered_at, self._working_since) - busy)
        record.answered_at = now
        if not self.parallel:
            self._pushes.append((busy, loading))

    def calling(self) -> None:
        if self.state == "training":
            self._pace.advanced(time.perf_counter())
        self.state, self._in_call = "training", True

    def called(self) -> None:
        self._pace.advanced(time.perf_counter())
        self._in_call = False

    @contextlib.contextmanager
    def awaiting_workers(self) -> Iterator[None]:
        began, self._awaiting = time.perf_counter(), True
        try:
            yield
        finally:
            self.waited, self._awaiting = self.waited + time.perf_counter() - began, False

    def stepped(self, update: UpdateRecord, timing: UpdateTiming | None) -> None:
        """An update of a parallel script."""
        self.updates += 1
        self._samples += update.samples
        self.counted = update.version
        self._latest = Totals({name: (value, 1.0) for name, value in update.values.items()})
        self.fresh.append(update)
        self._pace.advanced(time.perf_counter())
        self.waits.end()
        self._timed(timing)

    def updated(self, totals: Totals, samples: int, steps: int, shapes: Shapes, stepping_since: float) -> None:
        now, pushes, self._pushes = time.perf_counter(), self._pushes, []
        self.updates += 1
        self._samples += samples
        self._latest, self.shapes = totals, shapes
        values = {LOSS: totals.loss, **totals.metrics} if totals.sums else {}
        self.fresh.append(UpdateRecord(self.version, self.epoch, samples, values, time.time()))
        self._pace.advanced(now)
        if self._timed_codec != self.compression.name:
            self._timed_codec = self.compression.name
            self._timings.clear()
        timing = None
        if self._began is not None and pushes:
            work, loading = map(math.fsum, zip(*pushes, strict=True))
            workers = max(1, len(self.workers))
            # A round waits for its slowest worker. Without rounds, the workers' times lie side by side.
            busy, loading = max(pushes) if self.mode.policy.rounds else (work / workers, loading / workers)
            timing = UpdateTiming(now - self._began, steps, samples, busy, loading, now - stepping_since, work)
        self._timed(timing)
        self._began = now

    def recent(self) -> UpdateTiming | None:
        """The latest updates with the present workers and codec, summed."""
        return self._recent()[0]

    def _recent(self) -> tuple[UpdateTiming | None, list[Spent]]:
        chosen, spent = list[UpdateTiming](), list[Spent]()
        seconds = 0.0
        for timing, leases in reversed(self._timings.copy()):
            if seconds >= RECENT_SECONDS and len(chosen) >= RECENT_UPDATES:
                break
            chosen.append(timing)
            spent += leases
            seconds += timing.seconds
        total = UpdateTiming(*map(sum, zip(*chosen, strict=True))) if chosen else None
        return total if total and total.steps and total.seconds > 0 else None, spent

    def loop_progress(self) -> tuple[int, int | None]:
        """Steps done in the latest loop, and how many it has, where that is known."""
        if not (ledger := self._ledger):
            return 0, None
        work, done = ledger.work, ledger.steps
        if work.kind is Kind.BATCHES:
            return done, len(work.batch_ends)
        if work.kind is Kind.ITEMS and ledger.applied:
            # How many items a step takes depends on the workers.
            expected = round(done * work.size / ledger.applied)
            return done, min(expected, work.limit or expected)
        return done, work.limit

    def _condition(self) -> tuple[str, dict[str, Any] | None]:
        """The state, and the particulars if it is stalled."""
        if (state := self.state) != "training" or (seconds := self._pace.overdue(time.perf_counter())) is None:
            return state, None
        if self.parallel and not (self._in_call or self._awaiting):
            return "script", None
        holders = [peer.id for peer in self.connections() if any(peer.leases.copy().values())]
        return state, {"seconds": seconds, "workers": holders}

    def progress(self) -> dict[str, Any]:
        state, stalled = self._condition()
        parallel = self.parallel() if self.parallel else None
        going = not stalled and state == self.state
        timing, latest = self.recent() if going else None, self._latest
        speed = timing.samples / timing.seconds if timing else None
        if parallel and going and not timing:
            speed = parallel["samples_per_second"]
        with self._lock:
            (step, steps), epoch, epochs = self.loop_progress(), self.epoch, self.epochs
            part, in_epoch = self._loops.part(step, steps) if steps else (0.0, 0)
        done = left = None
        if steps and (epochs is None or epoch < epochs):
            later = epochs - epoch - 1 if epochs else 0
            done = (epoch + part) / epochs if epochs else part
            if timing and state != "waiting" and (self._in_epochs or not epochs):
                pace = timing.seconds / timing.steps
                left = max(steps - step, (1 - part) * in_epoch) * pace + later * (self.epoch_seconds or in_epoch * pace)
        return {
            "state": state,
            "stalled": stalled,
            "version": self.version,
            "epoch": epoch,
            "epochs": epochs,
            "step": step,
            "steps": steps,
            "done": done,
            "seconds_left": left,
            "samples": self._samples,
            "samples_per_second": speed,
            "step_seconds": timing.split() if timing else None,
            "latest_loss": latest.loss,
            **({"parallel": parallel} if parallel else {}),
        }

    def exchange_bytes(self) -> int:
        """Of the dense tensors in one push. The weights that answer it are as large."""
        if scheme := self.compression.scheme:
            return sum(coding.wire_bytes(scheme.up, shape, dtype) for shape, dtype in self.shapes)
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.shapes)

    def snapshot(self) -> dict[str, Any]:
        totals = Totals(self.figures.totals.sums.copy())
        departed, records = list(self.departed.copy()), list(self.workers.copy().values())
        known = {record.peer for record in records}
        records += [WorkerRecord(peer, 0.0) for peer in self.connections() if peer not in known and not peer.gone]
        gone = [record for record in records if record.peer.gone]
        progress, (timing, spent) = self.progress(), self._recent()
        timing = timing if progress["step_seconds"] else None
        described = {id(each): each.describe(timing and timing.of_worker(each.peer.id, spent)) for each in records}
        preparing = self.preparing.copy().items()
        return {
            **progress,
            "mode": self.mode.name,
            "compress": self.compression.name,
            "loss": totals.loss,
            "metrics": totals.metrics,
            "exchange_bytes": self.exchange_bytes(),
            "steps_per_exchange": self.steps_per_exchange,
            "workers": [described[id(record)] for record in records if record not in gone],
            "departed": (departed + [described[id(record)] for record in gone])[-DEPARTED:],
            "preparing": [{"name": printable(name), "doing": printable(doing)} for name, doing in preparing],
            "best_change": self.best_change(),
        }

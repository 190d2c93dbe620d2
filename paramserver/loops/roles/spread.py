"""`join` after `parallel`, on a server: the loop runs here as it does alone, and only its calls are spread."""

from collections.abc import Generator

from paramserver.checkpoint.resuming import OpenLoop
from paramserver.launch import context
from paramserver.launch.interrupts import Interrupts
from paramserver.loops.roles.alone import Alone
from paramserver.loops.roles.server import say_how_to_resume
from paramserver.parallel.startup import ParallelServer
from paramserver.protocol.errors import Error
from paramserver.server.training_state import TrainingState
from paramserver.settings import Settings
from paramserver.worker.loops.loading import Feed, Turn


class Spread(Alone):
    def __init__(
        self, store: TrainingState, settings: Settings, interrupts: Interrupts, server: ParallelServer
    ) -> None:
        """The run directory and its records are the server's, which outlives the loop."""
        super().__init__(store, settings, interrupts, owns_directory=False)
        self._server, self._path = server, server.directory()
        server.record(store.version, resumable=True)
        self._accounting = server.workforce.accounting
        self._accounting.in_join, self._accounting.monitor.figures = True, store

    def epochs(self, loop: int, total: int | None) -> Generator[int, None, None]:
        return self._accounting.monitor.timed(super().epochs(loop, total), total)

    def _turns(self, open_loop: OpenLoop, feed: Feed) -> Generator[Turn, None, None]:
        self._accounting.monitor.opened(open_loop.position[1], open_loop.ledger)
        return super()._turns(open_loop, feed)

    def _record(self, epoch: int, values: dict[str, float]) -> None:
        self._accounting.updated(self._store.version, epoch, self._samples, values)

    def close(self, error: BaseException | None) -> None:
        self._accounting.in_join = False
        self._server.unseen_ending = error if isinstance(error, SystemExit) else None
        try:
            super().close(error)
        except Error as failure:
            self._server.unseen_ending = error or failure
            raise
        if error and self._store.version:
            say_how_to_resume(self._tracker, self._path, by_command=context.current is not None)

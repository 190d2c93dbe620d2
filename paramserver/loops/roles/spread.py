"""`join` after `parallel`, on a server: the loop runs here as it does alone, and only its calls are spread."""

from paramserver.launch import context
from paramserver.launch.interrupts import Interrupts
from paramserver.loops.roles.alone import Alone
from paramserver.loops.roles.server import say_how_to_resume
from paramserver.parallel.hosting import ParallelServer
from paramserver.server.state import TrainingState
from paramserver.settings import Settings


class Spread(Alone):
    def __init__(
        self, store: TrainingState, settings: Settings, interrupts: Interrupts, server: ParallelServer
    ) -> None:
        """The run directory and its records are the server's, which outlives the loop."""
        super().__init__(store, settings, interrupts, owns_directory=False)
        self._path = server.directory()
        server.record(store.version)

    def close(self, error: BaseException | None) -> None:
        super().close(error)
        if error and self._store.version:
            say_how_to_resume(self._tracker, self._path, by_command=context.current is not None)

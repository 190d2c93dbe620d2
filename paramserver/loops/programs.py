"""`Server` and `Worker`, for a server and workers that are separate programs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Self

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from paramserver.launch import context
from paramserver.loops import checks
from paramserver.loops.roles.server import ServerRole
from paramserver.loops.roles.worker import connect, goodbye_for
from paramserver.loops.run import choose_settings, join
from paramserver.parallel import startup
from paramserver.protocol.errors import UsageError
from paramserver.protocol.tensors.optimizers import Optimizers
from paramserver.worker.actions import RunOver
from paramserver.worker.loops.loading import Feed
from paramserver.worker.loops.turn_report import SKIP, TurnReport


class Server:
    """Holds the canonical weights, and listens from the moment it is made. Its arguments are those of `join`."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        *,
        step_scheduler: LRScheduler | Sequence[LRScheduler] | None = None,
        clip_norm: float | None = None,
        state: dict[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        _check_role("server", settings)
        settings["role"] = "server"
        self._run = join(model, optimizer, step_scheduler=step_scheduler, clip_norm=clip_norm, state=state, **settings)
        assert isinstance(self._run._role, ServerRole)
        self.address = str(self._run._role.address)
        """HOST:PORT as bound, with the port that was chosen if 0 was asked for."""
        self.token = self._run._role.token

    @property
    def version(self) -> int:
        return self._run.version

    @property
    def loss(self) -> float:
        return self._run.loss

    @property
    def metrics(self) -> dict[str, float]:
        return self._run.metrics

    def epochs(self, n: int | None) -> Iterator[int]:
        return self._run.epochs(n)

    def serve(self, source: Any = None, *, steps: int | None = None, limit: int | None = None) -> None:
        """Return once the workers have been through a DataLoader or a sequence, or have made `steps` updates."""
        if (source is None) == (steps is None):
            raise UsageError("serve() needs either a DataLoader or sequence, or steps=K.")
        # Its source need only give the indices.
        next(self._run.batches(source, limit=limit, compare=False) if steps is None else self._run.steps(steps), None)

    def close(self) -> None:
        self._run.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._run._close(error)


@dataclass(frozen=True)
class Share:
    """What to compute a gradient on."""

    indices: list[Any]
    """Into the server's dataset or sequence. With `steps`, the number of the step."""
    epoch: int
    version: int


class Worker:
    """Connects when it is made. In `local` and `hogwild` it needs an optimizer of its own."""

    def __init__(
        self, model: nn.Module, optimizer: Optimizer | Sequence[Optimizer] | None = None, **settings: Any
    ) -> None:
        _check_role("worker", settings)
        chosen = choose_settings(settings | {"role": "worker"})
        self._model = checks.checked_model(model)
        self._optimizers = None if optimizer is None else Optimizers(self._model, checks.as_list(optimizer))
        try:
            self._session = connect(self._model, self._optimizers, chosen)
        except BaseException:
            self._release_optimizers()
            raise
        self.worker_id, self.seed = self._session.worker_id, self._session.seed
        self._feed = Feed(chosen.max_share)
        self._share: Share | None = None
        if context.current:
            context.current.run = self

    def pull(self) -> Share | None:
        """Wait for a share, and put the current weights into the model. None means that the run is over."""
        if self._share:
            raise UsageError("The last share has had no push(). Answer each pull() with push(loss) or skip().")
        session = self._session
        try:
            while True:
                while not session.opened:
                    session.listen()
                epoch = session.opened.position[1]
                if turn := session.pull(None, self._feed):
                    self._share = Share(turn.batch, epoch, session.version)
                    return self._share
        except RunOver:
            return None

    def push(self, loss: Tensor | float, *, weight: Tensor | float | None = None, **metrics: Tensor | float) -> None:
        """Send the model's gradients, and clear them. The arguments are those of `Run.step`."""
        self._answer(TurnReport.checked(self._model, loss, weight, metrics, len(self._pulled().indices)))

    def skip(self) -> None:
        self._pulled()
        self._answer(SKIP)

    def _pulled(self) -> Share:
        if not self._share:
            raise UsageError("There is no share to answer. Call pull() before each push() or skip().")
        return self._share

    def _answer(self, report: TurnReport) -> None:
        self._share = None
        self._session.answer(report)

    def close(self) -> None:
        self._close(None)

    def _close(self, error: BaseException | None) -> None:
        self._session.close(goodbye_for(error))
        self._release_optimizers()

    def _release_optimizers(self) -> None:
        if self._optimizers:
            self._optimizers.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._close(error)


def _check_role(role: str, settings: dict[str, Any]) -> None:
    if startup.current:
        raise UsageError(f"This process serves parallel(), so it cannot make a {role.title()} too. Use join().")
    started_as = context.current.flags["role"] if context.current else settings.get("role", role)
    if started_as != role:
        raise UsageError(
            f"This program makes a {role.title()}, and was started as a {started_as}. Start it with python."
        )

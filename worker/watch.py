"""Notices what a script does in its loop that the server never hears of, and that would train silently wrong."""

from paramserver.protocol.errors import UsageError
from paramserver.protocol.messages import Hyperparameters
from paramserver.protocol.optimizers import Optimizers
from paramserver.worker.replica import Replica


class Watch:
    def __init__(self, replica: Replica, optimizers: Optimizers | None) -> None:
        self._replica = replica
        self._optimizers = optimizers
        self._leases = 0
        self._digests: dict[int, bytes] = {}
        self._rates: Hyperparameters | None = None
        self._remarked = False

    def weights_loaded(self, indices: list[int]) -> None:
        self._leases += 1
        # Only after leases 1, 2, 4, 8 and so on: a loop that edits weights does so again and again.
        if self._leases.bit_count() == 1:
            self._digests = self._replica.digests(indices)

    def check_weights(self) -> None:
        before, self._digests = self._digests, {}
        if edited := [index for index, digest in self._replica.digests(before).items() if digest != before[index]]:
            raise UsageError(
                f"The loop changed {self._replica.model.manifest[edited[0]].name} on a worker, where the server's "
                "weights replace it. Clamp, mask or average weights in optimizer.register_step_post_hook(...), which "
                "runs wherever the optimizer steps."
            )

    def rates_set(self) -> None:
        if self._optimizers and not self._remarked:
            self._rates = self._optimizers.hyperparameters()

    def check_rates(self) -> str | None:
        before, self._rates = self._rates, None
        if before is None or not self._optimizers or before == self._optimizers.hyperparameters():
            return None
        self._remarked = True
        return (
            "The loop changes the optimizer's settings on a worker, and the server's are the ones that count. Pass a "
            "per-step scheduler as join(..., step_scheduler=...), and do not step it yourself."
        )

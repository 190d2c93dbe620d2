"""Keeps the publisher true to a `join` script, which has the model to itself between loops."""

from collections.abc import Iterable, Mapping

from torch import Tensor

from paramserver.protocol.tensors import numerics
from paramserver.server.publisher import Changed, Publisher, WeightBucket
from paramserver.server.training_state import TrainingState
from paramserver.server.updates import UpdateRule


class ModelPublisher(Publisher):
    def __init__(self, store: TrainingState, rule: UpdateRule) -> None:
        super().__init__(rule.served)
        self._store, self._rule = store, rule
        aliased = set(store.model.parameters if rule.shared_weights else ())
        self._keys = [index for index in range(len(store.model)) if index not in aliased]
        self._digests: dict[int, bytes] = {}
        """Of the tensors that no update has changed since they were taken."""
        if store.version:
            # A checkpoint's mirror and momentum do not fit weights that the script edits before its first loop.
            self.pause()

    def use_codec(self, spec: str | None) -> None:
        self.compress(spec, self._store.extras.setdefault("mirror", {}))
        if spec is None:
            del self._store.extras["mirror"]

    def before_update(self, means: Mapping[int, Tensor]) -> None:
        self.prepare(index for index, mean in means.items() if not mean.is_sparse)

    def after_update(self, changes: Changed) -> None:
        for index in changes:
            self._digests.pop(index, None)
        self.publish(changes)

    def pause(self) -> None:
        """The script is about to get the model back."""
        self.resend(())
        for index in self._keys:
            if index not in self._digests:
                self._digests[index] = numerics.digest(self._store.model[index])

    def resume(self) -> None:
        """Publish, exactly, whatever the script has edited since `pause`."""
        self._rule.begin_loop()
        before, self._digests = self._digests, {}
        self.pause()
        edited = [index for index, digest in before.items() if self._digests[index] != digest]
        for index in edited:
            self._rule.edited(index)
        mirror = self._store.extras.get("mirror", {})
        # No later update would make up what compression has left out of a tensor that is now frozen.
        inexact = [*edited, *mirror.keys() - self._rule.movable()]
        for index in inexact:
            mirror.pop(index, None)
        self.resend(inexact)

    def declared(self, worker: int, digests: Iterable[tuple[int, bytes]]) -> None:
        """The worker holds tensors with these digests, and nothing else that the server has sent."""
        same = [index for index, digest in digests if self._digests.get(index) == digest]
        self.holdings.holds(
            worker, [key for key in same if self.held(key).data_ptr() == self._store.model[key].data_ptr()]
        )

    def weights_for(self, worker: int, *, shares_memory: bool = False, packs: bool = False) -> list[WeightBucket]:
        return self.buckets_for(worker, self._keys, shares_memory=shares_memory, packs=packs)

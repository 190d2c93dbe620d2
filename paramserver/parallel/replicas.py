"""The targets' tensors on their way to workers: what has changed in them, and the actions that bring a worker up."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from paramserver.core.holdings import HeldTarget
from paramserver.protocol import messages
from paramserver.protocol.tensors import buckets, bundle, numerics
from paramserver.protocol.tensors.bundle import Bundle
from paramserver.server.aggregator import Expected
from paramserver.server.chain_sum import layout_for
from paramserver.server.changes import Changes
from paramserver.server.driver import Brief
from paramserver.server.listener import Listener
from paramserver.server.peer import Peer
from paramserver.server.publisher import Publisher, WeightBucket
from paramserver.shares.program import Program

SMALLEST_BUCKET, USUAL_BUCKET = 64 << 10, 512 << 10
FEWEST_BUCKETS, MOST_BUCKETS = 8, 64

WATCHING = 1e-4
"""Seconds for each of a target's tensors that it costs to watch forward's reads. Quicker weights are waited for."""

STILL_CHANGING = 32
"""Publications for which a tensor that has changed is expected to change again, for each call of a step."""


def bucket_bytes(total: int) -> int:
    """Small enough that little of a transfer is left when computing ends, and large enough to be worth a message."""
    return max(SMALLEST_BUCKET, min(USUAL_BUCKET, total // FEWEST_BUCKETS), total // MOST_BUCKETS)


class Pushing(NamedTuple):
    """How a target's gradients come."""

    expected: dict[int, Expected]
    layout: list[list[int]]
    local_layout: list[list[int]]
    """For shared memory, where fewer buckets are quicker."""
    size: int
    known: bool
    """From an earlier push. Until then, the last parameters' gradients are taken to come first."""


class Replicas:
    def __init__(self, listener: Listener, peers: Mapping[int, Peer]) -> None:
        self.gradient_order: dict[int, None] = {}
        """The keys of dense gradients, in the order that backward gives them."""
        self.publications = 0
        self.changed_in: dict[int, int] = {}
        """By key, the latest publication that found the tensor other than it had been."""
        self._listener, self._peers = listener, peers
        self._tensors: dict[int, Tensor] = {}
        self._programs: dict[int, Program] = {}
        self._pushing: dict[int, tuple[Program, int, Pushing]] = {}
        self.changes = Changes()
        self.publisher = Publisher(self._tensors.__getitem__)
        self.holdings = self.publisher.holdings

    def publish(
        self, program: Program, codec: str | None, *, exact: bool = False, presumed: dict[int, Tensor] | None = None
    ) -> list[int]:
        """Take note of what has changed in a target, and return the keys in the order that forward should need them."""
        earlier, self._programs[program.target] = self._programs.get(program.target), program
        new = program.tensors.keys() - self._tensors.keys() if earlier is not program else set()
        self._tensors |= program.tensors
        if not earlier or earlier.tensors.keys() != program.tensors.keys():
            self._forget_unused()
        publisher = self.publisher
        publisher.compress(codec, {})
        changed = self.changes.since_last(program.tensors, presumed)
        self.publications += 1
        self.changed_in |= dict.fromkeys(set(changed) - new, self.publications)
        mirrored = publisher.mirror.tensors if publisher.mirror else {}
        # Only what training moves is compressed, since later steps make up what a codec leaves out of that.
        lossy = {key for key in changed if codec and not exact and key in self.gradient_order}
        lossy = {key for key in lossy if key in program.differentiable and numerics.finite(program.tensors[key])}
        continued = lossy & mirrored.keys()
        frozen = [key for key in mirrored if key in program.tensors and (exact or key not in self.gradient_order)]
        if changed or frozen:
            publisher.resend({*changed, *frozen} - continued)
            publisher.prepare(lossy)
            publisher.publish(dict.fromkeys(continued))
        late = [key for key in reversed(self.gradient_order) if key in program.tensors]
        return [key for key in program.tensors if key not in self.gradient_order] + late

    def changing(self, program: Program, calls: int = 1) -> list[int]:
        """The keys that an update is expected to leave every worker lacking."""
        since = self.publications - STILL_CHANGING * calls
        return [key for key, publication in self.changed_in.items() if publication > since and key in program.tensors]

    def pushing(self, program: Program) -> Pushing:
        kept = self._pushing.get(program.target)
        if not (kept and kept[0] is program and kept[1] == len(self.gradient_order)):
            trained = program.differentiable
            known = {key: trained[key] for key in self.gradient_order if key in trained}
            dense = known or dict(reversed(list(trained.items())))
            size = sum(like.nbytes for like in dense.values())
            expected = {key: Expected(program.name, like) for key, like in trained.items()}
            layouts = layout_for(dense, bucket_bytes(size)), layout_for(dense)
            kept = program, len(self.gradient_order), Pushing(expected, *layouts, size, bool(known))
            self._pushing[program.target] = kept
        return kept[2]

    def weights_for(self, peer: Peer, keys: list[int]) -> list[WeightBucket]:
        lacking = self.holdings.lacking(peer.id, keys)
        least = bucket_bytes(sum(self._tensors[key].nbytes for key in lacking)) if peer.remote else 0
        packs = self._listener.chains.packs(peer)
        return self.publisher.buckets_for(peer.id, keys, shares_memory=not peer.remote, packs=packs, least=least)

    def overlaps(self, program: Program, weights: Sequence[WeightBucket], seconds: float) -> bool:
        """Whether forward should begin before these are all there."""
        return len(weights) > 1 and seconds > WATCHING * len(program.tensors)

    def has_code(self, peer: Peer, program: Program) -> bool:
        held = self.holdings.of[peer.id].targets[program.target].code
        return held is program or (isinstance(held, Program) and _alike(held, program))

    def code(self, peer: Peer, program: Program) -> Brief:
        self.holdings.of[peer.id].targets.setdefault(program.target, HeldTarget()).code = program
        tensors = [(key, _part(tensor), tensor.stride()) for key, tensor in program.tensors.items()]
        differentiable = [(key, _part(tensor)) for key, tensor in program.differentiable.items()]
        load = messages.Load(program.target, program.name, tensors, differentiable, program.in_main_memory)
        return Brief([load], buckets.pack(bundle.to_items(Bundle(program.code, ()))))

    def never_had(self, peer: Peer, key: int) -> bool:
        return key in self._tensors and key not in self.holdings.of[peer.id].revisions

    def holds_if_current(self, peer: Peer, key: int, fingerprint: bytes) -> None:
        """The worker has this tensor with that fingerprint, from outside the publisher."""
        mirrored = self.publisher.mirror and key in self.publisher.mirror.tensors
        if fingerprint == self.changes.fingerprint(key) and not mirrored:
            self.holdings.of[peer.id].revisions[key] = self.holdings.revisions[key]

    def unload(self, peer: Peer, target: int, reason: str) -> None:
        """The worker drops the target, and the tensors that no other of its targets has."""
        targets = self.holdings.of[peer.id].targets
        targets[target].code = None
        kept = {key for each in targets.values() if isinstance(each.code, Program) for key in each.code.tensors}
        dropped = [key for key in self._tensors if key not in kept]
        self.holdings.forget(dropped, [peer.id])
        self._listener.send(peer, messages.Unload(target, reason))
        self._listener.send(peer, messages.Free([], dropped))

    def forget(self, target: int) -> None:
        self._programs.pop(target, None)
        self._pushing.pop(target, None)
        for worker, holding in self.holdings.of.items():
            if holding.targets.pop(target, None):
                self._listener.send(self._peers[worker], messages.Unload(target))
        self._forget_unused()

    def _forget_unused(self) -> None:
        used = {key for program in self._programs.values() for key in program.tensors}
        self._listener.schedule.model_bytes = sum(self._tensors[key].nbytes for key in used)
        if not (unused := self._tensors.keys() - used):
            return
        self.publisher.forget(unused)
        self.changes.forget(unused)
        for table in (self._tensors, self.changed_in, self.gradient_order):
            for key in unused:
                table.pop(key, None)
        for worker, holding in self.holdings.of.items():
            self._listener.send(self._peers[worker], messages.Free([], sorted(unused)))
            for held in holding.targets.values():
                if isinstance(held.code, Program) and not unused.isdisjoint(held.code.tensors):
                    held.code = None


def _alike(one: Program, other: Program) -> bool:
    return (
        one.code == other.code
        and one.tensors.keys() == other.tensors.keys()
        and one.differentiable.keys() == other.differentiable.keys()
    )


def _part(tensor: Tensor) -> messages.DenseArray:
    return messages.DenseArray(buckets.NAMES[tensor.dtype], tuple(tensor.shape))

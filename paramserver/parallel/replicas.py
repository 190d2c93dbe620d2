"""What each worker holds of each target, and the messages that bring it up to date."""

import logging
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum, auto

from torch import Tensor

from paramserver.protocol import messages
from paramserver.protocol.tensors import buckets, bundle, numerics
from paramserver.protocol.tensors.bundle import Bundle
from paramserver.server import link_schedule
from paramserver.server.changes import Changes
from paramserver.server.listener import Listener
from paramserver.server.peer import Peer
from paramserver.server.publisher import Publisher, WeightBucket
from paramserver.shares.program import Program

log = logging.getLogger("paramserver")

SMALLEST_BUCKET = 512 << 10
MOST_BUCKETS = 64


def bucket_bytes(total: int) -> int:
    """Small enough that little of a transfer is left when computing ends, and large enough to be worth a message."""
    return max(SMALLEST_BUCKET, total // MOST_BUCKETS)


class Standing(Enum):
    LOADING = auto()
    UNTRIED = auto()
    APPROVED = auto()
    SET_ASIDE = auto()


@dataclass
class Replica:
    program: Program | None = None
    """As last sent."""
    standing: Standing = Standing.LOADING
    reload_at: float | None = None
    """Set while its link is too slow. Only a download shows whether that is still so."""


class Replicas:
    def __init__(self, listener: Listener) -> None:
        self.of: defaultdict[int, dict[Peer, Replica]] = defaultdict(dict)
        """By target."""
        self.gradient_order: dict[int, None] = {}
        """The keys of dense gradients, in the order that backward gives them."""
        self.publications = 0
        self.changed_in: dict[int, int] = {}
        """By key, the latest publication that found the tensor changed."""
        self._listener = listener
        self._tensors: dict[int, Tensor] = {}
        self._programs: dict[int, Program] = {}
        self.changes = Changes()
        self.publisher = Publisher(lambda key: self._tensors[key].detach())

    def publish(
        self, program: Program, codec: str | None, *, exact: bool = False, presumed: dict[int, Tensor] | None = None
    ) -> list[int]:
        """Take note of what has changed in a target, and return the keys in the order that forward should need them."""
        earlier, self._programs[program.target] = self._programs.get(program.target), program
        self._tensors |= program.tensors
        if not earlier or earlier.tensors.keys() != program.tensors.keys():
            self._forget_unused()
        publisher = self.publisher
        publisher.compress(codec, {})
        changed = self.changes.since_last(program.tensors, presumed)
        self.publications += 1
        self.changed_in |= dict.fromkeys(changed, self.publications)
        mirrored = publisher.mirror.tensors if publisher.mirror else {}
        # Only what training moves is compressed, since later steps make up what a codec leaves out of that.
        lossy = {key for key in changed if codec and not exact and key in self.gradient_order}
        lossy = {key for key in lossy if key in program.differentiable and numerics.finite(program.tensors[key])}
        continued = lossy & mirrored.keys()
        frozen = [key for key in program.tensors if key in mirrored and (exact or key not in self.gradient_order)]
        if changed or frozen:
            publisher.resend({*changed, *frozen} - continued)
            publisher.prepare(lossy)
            publisher.publish(dict.fromkeys(continued))
        late = [key for key in reversed(self.gradient_order) if key in program.tensors]
        return [key for key in program.tensors if key not in self.gradient_order] + late

    def weights_for(self, peer: Peer, keys: list[int]) -> list[WeightBucket]:
        total = sum(self._tensors[key].nbytes for key in keys)
        least = bucket_bytes(total) if peer.remote and link_schedule.OVERLAP else 0
        return self.publisher.buckets_for(peer.id, keys, shares_memory=not peer.remote, packs=peer.packs, least=least)

    def send_code(
        self, peer: Peer, program: Program, lease: int | None = None, weights: Collection[WeightBucket] = ()
    ) -> None:
        """Unless the worker has it already."""
        replica = self.of[program.target].setdefault(peer, Replica())
        held, replica.program = replica.program, program
        if held and (held is program or _alike(held, program)):
            return
        tensors = [(key, _part(tensor), tensor.stride()) for key, tensor in program.tensors.items()]
        differentiable = [(key, _part(tensor)) for key, tensor in program.differentiable.items()]
        listed: messages.WeightList = [(each.id, None) for each in weights]
        load = messages.Load(program.target, program.name, tensors, differentiable, lease, listed)
        self._listener.send(peer, load, buckets.pack(bundle.to_items(Bundle(program.code, ()))))

    def lost(self, peer: Peer) -> None:
        self.publisher.lacks(peer.id)
        for replicas in self.of.values():
            replicas.pop(peer, None)

    def forget(self, target: int) -> None:
        self._programs.pop(target, None)
        peers = list(self.of.get(target, ()))
        for peer in peers:
            self._listener.send(peer, messages.Unload(target))
        self._forget_unused()
        self.of.pop(target, None)

    def _forget_unused(self) -> None:
        used = {key for program in self._programs.values() for key in program.tensors}
        self._listener.schedule.model_bytes = sum(self._tensors[key].nbytes for key in used)
        if not (unused := self._tensors.keys() - used):
            return
        self.publisher.forget(unused)
        self.changes.forget(unused)
        for key in unused:
            del self._tensors[key], self.changed_in[key]
            self.gradient_order.pop(key, None)
        for peer in {peer for replicas in self.of.values() for peer in replicas}:
            self._listener.send(peer, messages.Free([], sorted(unused)))
        for replica in (replica for replicas in self.of.values() for replica in replicas.values()):
            if replica.program and not unused.isdisjoint(replica.program.tensors):
                replica.program = None


def _alike(one: Program, other: Program) -> bool:
    return (
        one.code == other.code
        and one.tensors.keys() == other.tensors.keys()
        and one.differentiable.keys() == other.differentiable.keys()
    )


def _part(tensor: Tensor) -> messages.Part:
    return messages.Part(buckets.NAMES[tensor.dtype], tuple(tensor.shape))

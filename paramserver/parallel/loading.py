"""Loads a target onto workers, beside the script and on the driver's thread.

A worker first imports the target's packages, so that no weight is sent to one that lacks any. Then it looks in its disk
cache, gets the first copy of the rest, and unpickles the target.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from torch import Tensor

from paramserver.core.holdings import HeldTarget, Standing
from paramserver.launch.hosting import Host
from paramserver.monitor import formatting
from paramserver.parallel.first_copy import Digests, FirstCopy
from paramserver.parallel.replicas import Replicas
from paramserver.protocol import messages
from paramserver.server.driver import Brief
from paramserver.server.peer import Peer
from paramserver.server.routes import SLOW_LINK
from paramserver.shares.program import Program

CACHED_TENSOR, CACHED_TARGET = 256 << 10, 16 << 20
"""The fewest bytes that are worth a file, and that are worth asking for."""

UNDER_WAY, BEHIND = 2, 6
"""Buckets. The quickest worker is kept the first number ahead, and no worker lags by more than the second.

The others wait for one that does, unless its link is the cause: then it goes on by itself.
"""

Then = Callable[[Peer, messages.Answer], None]


class Errands(Protocol):
    def __call__(self, peers: Sequence[Peer], program: Program, brief: Brief, then: Then) -> None: ...


@dataclass(eq=False)
class _Load:
    peer: Peer
    program: Program
    held: HeldTarget
    views: Mapping[int, Tensor]
    copy: FirstCopy | None = None
    under_way: int = 0
    size: int = 0
    arrived: int = 0


class Loader:
    def __init__(
        self, host: Host, replicas: Replicas, errands: Errands, post: Callable[[Callable[[], None]], None]
    ) -> None:
        self._host, self._replicas, self._errands, self._post = host, replicas, errands, post
        self._loads: dict[Peer, _Load] = {}
        self._digests: dict[int, Digests] = {}
        self._digesting = threading.Lock()

    def begin(self, peer: Peer, program: Program) -> None:
        self.reconsider(peer)
        brief, views = self._replicas.code(peer, program), {key: each.detach() for key, each in program.tensors.items()}
        load = self._loads[peer] = _Load(
            peer, program, self._replicas.holdings.of[peer.id].targets[program.target], views
        )
        self._errands([peer], program, brief, lambda *_: self._take_digests(load))

    def reconsider(self, peer: Peer) -> None:
        """It is silent, lost or set aside, or its target has gone, so no other worker should wait for it."""
        if (load := self._loads.get(peer)) and (not self._goes_on(load) or peer.silent) and load.copy:
            self._advance(load.copy)

    def _goes_on(self, load: _Load) -> bool:
        """If not, it is ended."""
        targets = {} if load.peer.gone else self._replicas.holdings.of[load.peer.id].targets
        if targets.get(load.program.target) is load.held and load.held.standing is Standing.LOADING:
            return True
        self._end(load)
        return False

    def _end(self, load: _Load) -> None:
        if self._loads.get(load.peer) is load:
            del self._loads[load.peer]
            if load.copy:
                del load.copy.wanted[load.peer]
                self._host.preparing(load.peer.name, "")

    # The disk cache

    def _take_digests(self, load: _Load) -> None:
        if not self._goes_on(load):
            return
        peer, trained = load.peer, load.program.differentiable
        views = {
            key: view
            for key, view in load.views.items()
            if key not in trained and view.nbytes >= CACHED_TENSOR and view.is_contiguous()
            if self._replicas.never_had(peer, key)
        }
        if not (peer.caches and peer.remote and sum(view.nbytes for view in views.values()) >= CACHED_TARGET):
            self._join_copy(load)
            return
        latest = {key: self._replicas.changes.fingerprint(key) for key in views}

        def digest() -> None:
            try:
                with self._digesting:
                    for key, view in views.items():
                        if key not in self._digests or self._digests[key].fingerprint != latest[key]:
                            self._digests[key] = Digests.of(view)
            finally:
                self._post(partial(self._recall, load, {k: self._digests[k] for k in views if k in self._digests}))

        threading.Thread(target=digest, name="paramserver-digests", daemon=True).start()

    def _recall(self, load: _Load, digests: Mapping[int, Digests]) -> None:
        if not self._goes_on(load):
            return
        digests = {key: each for key, each in digests.items() if self._replicas.never_had(load.peer, key)}

        def recalled(peer: Peer, answer: messages.Answer) -> None:
            for key in digests.keys() & set(answer.recalled) if self._goes_on(load) else ():
                if self._replicas.never_had(peer, key):
                    self._replicas.holds_if_current(peer, key, digests[key].fingerprint)
            self._join_copy(load)

        recall = messages.Recall(load.program.target, [(key, each.sha256) for key, each in digests.items()])
        self._errands([load.peer], load.program, Brief([recall]), recalled)

    # The first copy

    def _join_copy(self, load: _Load) -> None:
        if not self._goes_on(load):
            return
        # Only within one target, since a worker whose bucket fails is set aside for the target that it was sent for.
        alike = (each for each in self._loads.values() if each.program.target == load.program.target)
        others = (each for each in alike if each.views.keys() == load.views.keys() and each.peer.remote)
        shared = next((each.copy for each in others if each.copy), None) if load.peer.remote else None
        wanted = {key: None for key in load.views if self._replicas.never_had(load.peer, key)}
        load.copy = shared or FirstCopy(self._replicas, load.views)
        load.copy.wanted[load.peer], load.size = wanted, sum(load.views[key].nbytes for key in wanted)
        self._advance(load.copy)

    def _advance(self, copy: FirstCopy) -> None:
        for load in [self._loads[peer] for peer in copy.wanted]:
            if self._goes_on(load) and load.under_way >= BEHIND and self._is_slow(load.peer, copy):
                load.copy = FirstCopy(self._replicas, load.views)
                load.copy.wanted[load.peer] = copy.wanted.pop(load.peer)
        while self._has_room(copy):
            receivers, weights = copy.next_bucket()
            if not weights:
                break
            loads = {peer: self._loads[peer] for peer in receivers}
            for load in loads.values():
                load.under_way += 1
            # There is one chain, and workers that train have more use for it.
            chains = not any(peer.answers for peer in self._host.peers.values())
            brief = Brief([], weights=[weights], chains=chains, first_copy=True)
            self._errands(receivers, load.program, brief, partial(self._arrived, loads, len(weights.bucket.data)))
            if all(load.under_way >= UNDER_WAY for load in loads.values()):
                break
        for load in [self._loads[peer] for peer, wanted in copy.wanted.items() if not wanted]:
            if not load.under_way:
                self._end(load)
                self._errands(
                    [load.peer], load.program, Brief([messages.Build(load.program.target)]), partial(_loaded, load)
                )

    def _is_slow(self, peer: Peer, copy: FirstCopy) -> bool:
        # The rate of a worker in a chain is an old one, since its weights come from another worker.
        chain, best = self._host.listener.chains.ready, max(each.rate or 0.0 for each in copy.wanted)
        return peer.silent or ((peer.rate or 0.0) < SLOW_LINK * best and not (chain and peer in chain.members))

    def _has_room(self, copy: FirstCopy) -> bool:
        under_way = [self._loads[peer].under_way for peer, wanted in copy.wanted.items() if wanted]
        return bool(under_way) and min(under_way) < UNDER_WAY and max(under_way) < BEHIND

    def _arrived(self, loads: Mapping[Peer, _Load], size: int, peer: Peer, _: messages.Answer) -> None:
        load = loads[peer]
        load.under_way, load.arrived = load.under_way - 1, min(load.size, load.arrived + size)
        if self._loads.get(peer) is load and load.copy:
            sizes = f"{formatting.size(load.arrived)} of {formatting.size(load.size)}"
            self._host.preparing(peer.name, f"getting {load.program.name}: {sizes}", quietly=True)
            self._advance(load.copy)


def _loaded(load: _Load, *_: object) -> None:
    if load.held.standing is Standing.LOADING:
        load.held.standing = Standing.LOADED

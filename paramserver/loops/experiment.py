"""The server's side of making sure that every machine trains the same experiment, and what it hears against that."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from paramserver.checkpoint.resuming import OpenLoop
from paramserver.core.events import Lost
from paramserver.core.work import Failure
from paramserver.protocol import limits, messages
from paramserver.protocol.errors import WorkersMisuse
from paramserver.protocol.manifest import source_difference
from paramserver.protocol.messages import Summaries
from paramserver.protocol.text import printable
from paramserver.server.listener import Listener
from paramserver.server.peer import Peer
from paramserver.server.training_state import TrainingState
from paramserver.worker.loops.experiment import samples, script_state, summaries
from paramserver.worker.loops.experiment.model_constants import ModelConstants
from paramserver.worker.loops.experiment.script_files import ScriptFiles
from paramserver.worker.loops.sources import Loop

log = logging.getLogger("paramserver")

_RELOADS, _RELOAD_SECONDS = 256, 3.0
"""To tell whether a sample is random, even with an augmentation that is seldom applied."""

_MOST_WARNINGS = 32

_USUAL_CAUSES = (
    "The usual causes are other files, classes numbered from a set() or os.listdir() without sorted(), data that is "
    "split or generated without a fixed seed, and shuffling after join(), which seeds each worker differently. "
    "Shuffle with DataLoader(shuffle=True). To choose samples with the model, give the loader a sampler: the server's "
    "is the one that is used"
)


class SampleCheck:
    """One loop's samples on the server. They are loaded once a worker has sent its own."""

    def __init__(self, data: Any, keys: list[Any], random_parts: set[str]) -> None:
        self._data, self._requests, self.random_parts = data, samples.requests_for(keys), random_parts
        self._ours: list[Summaries] = []
        self._reloaded: dict[tuple[int, bool], set[str]] = {}

    def difference(self, theirs: Sequence[Summaries]) -> tuple[str, bool] | None:
        """The first, and whether it is certain."""
        if missing := self._requests[len(self._ours) : len(theirs)]:
            self._ours += (samples.load(self._data, missing) + [{}] * len(missing))[: len(missing)]
        differing: defaultdict[str, list[int]] = defaultdict(list)
        for at, (ours, other) in enumerate(zip(self._ours, theirs, strict=False)):
            for part in ours:
                if part in other and not summaries.same(ours[part], other[part]):
                    differing[part].append(at)
        doubtful = None
        for part, (at, *more) in differing.items():
            if part not in self.random_parts:
                self.random_parts |= self._varying(at, reseeded=False)
            if part in self.random_parts:
                continue
            ours_part = self._ours[at][part]
            text = (
                f"sample {self._requests[at][0]!r:.60} differs: {f'its part {part}' if part else 'it'} "
                f"{summaries.contrast(theirs[at][part], ours_part)}"
            )
            # Another version of a library may draw other augmentations from the same seed.
            if part in self._varying(at, reseeded=True):
                doubtful = doubtful or (f"{text}, even with the same random augmentation", False)
            elif more or max(ours_part.shape, default=1) == 1 or len(theirs) == 1:
                return text, True
            else:
                doubtful = doubtful or (text, False)
        return doubtful

    def _varying(self, at: int, *, reseeded: bool) -> set[str]:
        """The parts of a sample that change when the server itself loads it again."""
        if (at, reseeded) not in self._reloaded:
            (key, seed), first = self._requests[at], self._ours[at]
            requests = [(key, seed + reseeded * more) for more in range(1, _RELOADS + 1)]
            again = samples.load(self._data, requests, _RELOAD_SECONDS)
            self._reloaded[at, reseeded] = {
                part for part in first for each in again if not summaries.same(first[part], each.get(part))
            }
        return self._reloaded[at, reseeded]

    @property
    def unreadable(self) -> bool:
        return bool(self._ours) and not any(self._ours)


class Experiment:
    def __init__(self, store: TrainingState, listener: Listener, argv: Sequence[str] | None) -> None:
        """`argv` is None for a program that was not started as the script of a run."""
        self._listener = listener
        self._constants = ModelConstants(store.model)
        self._state, self._at_epoch_start = store.state, script_state.plain(store.state)
        self._files = ScriptFiles(argv) if argv else None
        self._random_parts: defaultdict[tuple[int, int], set[str]] = defaultdict(set)
        self._first_items: dict[bytes, int] = {}
        self._warnings: dict[str, str] = {}
        """Each, with the worker that it is first about."""
        self._leaving: dict[int, str] = {}
        self._gone: dict[int, str] = {}
        """Why the script ended the part of these workers, since the run last had none."""
        self._said: set[str] = set()
        self._told_unreadable = False

    def begin_epoch(self) -> None:
        self._at_epoch_start = script_state.plain(self._state)

    def open(
        self, open_loop: OpenLoop, loop: Loop, version: int
    ) -> tuple[list[Any], messages.Constants, messages.ScriptState]:
        """The indices of the samples for workers to show, the tensors for them to compare, and the script's state."""
        order, position, keys = open_loop.order, open_loop.position, []
        if loop.compare and order.work.portable and loop.data is not None and (size := order.work.size):
            places = {(size * step // limits.SAMPLES + version) % size for step in range(limits.SAMPLES)}
            keys = [order.at(range(place, place + 1))[0] for place in sorted(places)]
        self._source, self._first_items = open_loop.source, {}
        self._samples = SampleCheck(loop.data, keys, self._random_parts[position[0], position[2]])
        values = messages.ScriptState(
            self._at_epoch_start, script_state.plain(self._state), script_state.tensors(self._state)
        )
        return keys, self._constants.describe(), values

    def compare_scripts(self, peer: Peer, script: messages.Script | None) -> None:
        if script and self._files and (difference := self._files.difference(script)):
            self._warn_both(
                peer,
                f"This worker may be training another experiment: {difference}. Unless that is meant, copy the "
                "server's files to it, and start it with the command that the server printed.",
            )

    def refusal(self, peer: Peer, ready: messages.Ready) -> str | None:
        if not ready.source:
            return None
        if problem := source_difference(self._source, ready.source, "on the worker", "on the server"):
            return f"{problem}. Give both machines the same script and the same data."
        found = self._samples.difference(ready.samples)
        if self._samples.unreadable and not self._told_unreadable:
            self._told_unreadable = True
            log.info("The server cannot read the samples, so it does not check that workers have the same ones.")
        if (random := self._samples.random_parts) and "random" not in self._said:
            self._said.add("random")
            log.info(
                "Samples are random whatever the seed, so the workers' are not compared with the server's in: %s.",
                ", ".join(sorted(part or "the whole sample" for part in random)),
            )
        if found and found[1]:
            return f"{printable(found[0])}. {_USUAL_CAUSES}."
        if found:
            self._warn_both(peer, f"This worker may have other data: {found[0]}. {_USUAL_CAUSES}.", topic="samples")
        return None

    def first_item(self, peer: Peer, digest: bytes | None) -> None:
        if digest and self._first_items.setdefault(digest, peer.id) != peer.id:
            self._warn_both(
                peer,
                "With own_data=True, two workers began with the same batch, so each sample probably counts twice. "
                "Use a map-style dataset, which the server deals out. Or give each worker its own part, such as "
                "rows[run.worker_id :: 2] if there are always two.",
            )

    def _warn_both(self, peer: Peer, text: str, topic: str | None = None) -> None:
        if (said := f"{peer.id} {topic or text}") not in self._said:
            self._said.add(said)
            self._listener.send(peer, messages.ScriptWarning(printable(text)))
            self._warn(peer, text)

    def _warn(self, peer: Peer, text: str, *, logged: bool = False) -> None:
        if (text := printable(text)) not in self._warnings and len(self._warnings) < _MOST_WARNINGS:
            self._warnings[text] = str(peer)
            if not logged:
                log.warning("%s: %s", peer, text)

    def hear(self, peer: Peer, warning: messages.ScriptWarning) -> None:
        if warning.leaves:
            self._leaving[peer.id] = printable(warning.text)
        else:
            self._warn(peer, warning.text)

    def lost(self, peer: Peer, failure: Failure | None, *, others: bool) -> WorkersMisuse | None:
        """A mistake after `run.step`, or a `break`, holds no lease that the core could blame."""
        if mistake := failure.reason if failure and failure.misuse else None:
            self._warn(peer, mistake, logged=True)
        if reason := self._leaving.pop(peer.id, mistake):
            self._gone[peer.id] = reason
        if others:
            return None
        gone, self._gone = self._gone, {}
        if reason and len(gone) > 1:
            return WorkersMisuse(reason)
        if reason and not mistake:
            log.warning("%s: %s", peer, reason)
        return None

    def finish(self) -> None:
        """Once the listener has closed. What a worker says after the last update is still unread."""
        while received := self._listener.receive(0):
            if isinstance(received.what, messages.ScriptWarning):
                self.hear(received.peer, received.what)
            elif isinstance(received.what, Lost):
                self.lost(received.peer, received.what.failure, others=True)
        repeat(f"{peer}: {text}" for text, peer in self._warnings.items())


def repeat(warnings: Iterable[str]) -> None:
    """At the end, since the first time may have scrolled away long ago."""
    if lines := "".join(f"\n  {each}" for each in warnings):
        log.warning("Before you use the result, note again:%s", lines)

"""A worker with no script, for one run: it holds the server's targets, and computes shares of their calls."""

import logging
import traceback
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec
import torch
from torch import Tensor

from paramserver.protocol import messages
from paramserver.protocol.errors import ProtocolError, failure_of_worker, out_of_memory
from paramserver.protocol.progress import Progress
from paramserver.protocol.tensors import buckets, bundle, devices
from paramserver.protocol.tensors.average import Sum
from paramserver.protocol.tensors.bundle import Bundle
from paramserver.protocol.text import printable
from paramserver.protocol.transport.keys import WrongToken
from paramserver.protocol.transport.memory import Bucket
from paramserver.shares.activations import Activations, Emit
from paramserver.shares.answers import Places
from paramserver.shares.early import Seeds
from paramserver.shares.executor import Executor, import_packages
from paramserver.worker import arrival
from paramserver.worker.actions import ActionLoop, Job, RunOver
from paramserver.worker.cache import TensorCache
from paramserver.worker.connection import Received
from paramserver.worker.link import ServerLink
from paramserver.worker.threads import ThreadBudget
from paramserver.worker.weights import WeightLoader

log = logging.getLogger("paramserver")


@dataclass
class _Target:
    code: bytes
    tensors: dict[int, Tensor]
    executor: Executor | None = None
    reads_unseen: bool = False
    """It may read a weight by some way that cannot be watched, so it waits for them all."""
    to_keep: list[tuple[int, bytes]] = field(default_factory=list)
    """For the disk cache, once they have come."""


@dataclass
class _Held:
    """All that the server takes one connection to hold."""

    targets: dict[int, _Target] = field(default_factory=dict)
    tensors: dict[int, Tensor] = field(default_factory=dict)
    gradients: dict[int, Tensor] = field(default_factory=dict)
    """What each is like, on the meta device."""
    loader: WeightLoader = field(default_factory=WeightLoader)
    activations: dict[int, Activations] = field(default_factory=dict)
    sums: dict[int, tuple[Sum, int]] = field(default_factory=dict)
    """Of gradients that are yet to be pushed, each with its number of terms."""
    failed_sum: tuple[int, bool] | None = None
    """The latest, and whether that was for want of memory."""
    early: int | None = None
    """The lease whose backward can begin, if there is nothing else to do."""
    spoiled: str | None = None
    """Why it does not hold that after all. No share may be computed on such weights."""


class _Download:
    """Of a target's first copy."""

    def __init__(self, name: str, size: int) -> None:
        self.name, self.size, self._arrived, self._progress = name, size, 0, Progress()

    def add(self, size: int) -> None:
        self._arrived = min(self.size, self._arrived + size)
        if self._progress.is_due() and self._arrived < self.size:
            sizes = self._arrived / 1e6, self.size / 1e6
            log.info("Getting %s: %.0f of %.0f MB%s.", self.name, *sizes, self._progress.so_far())


class DeviceFailed(Exception):
    """The worker was set aside, and its CPU may do what its GPU could not."""


class _Overtaken(Exception):
    """There is something else to do than an early backward."""


class CallWorker(ActionLoop[None]):
    def __init__(self, link: ServerLink, threads: ThreadBudget, device: torch.device, cache: TensorCache) -> None:
        """`link` must be to a server that is trusted with this machine: its code runs here."""
        super().__init__(link, threads)
        self.run: bytes | None = None
        self._device, self._held, self._cache = device, _Held(), cache
        self._other_versions: list[str] = []
        self._download = _Download("", 0)

    def serve(self) -> None:
        """Until the run ends, or another has taken its place. Raises Error if it stopped early or cannot be joined."""
        goodbye = messages.Goodbye()
        try:
            while not self.over:
                self.pusher.settle()
                self.receive()
                self.work()
            # Another run has taken the address, and its server knows nothing of a KEY that was for this one.
            if not (isinstance(self.over, RunOver) or (isinstance(self.over, WrongToken) and self.run)):
                raise self.over
        except DeviceFailed:
            log.warning("It joins again, and computes on its CPU instead of %s.", self._device)
            self.link.send(messages.ScriptWarning(f"joins again, to compute on its CPU instead of {self._device}."))
            raise
        except Exception as error:
            goodbye = messages.Goodbye(printable(failure_of_worker(error)))
            raise
        finally:
            self.link.close(goodbye)

    def work(self) -> None:
        """Until a message has to come first."""
        self.advance()
        while (lease := self._held.early) is not None and not (self.job or self.over):
            self._held.early = None
            if activations := self._held.activations.get(lease):
                activations.run_early(partial(self._look_up, lease, activations))
            self.advance()

    def _look_up(self, lease: int, activations: Activations) -> None:
        """From an early backward. If the true one has been asked for, and fits, this one becomes that."""
        self.catch_up()
        self.take_messages()
        if self.over or self._held.activations.get(lease) is not activations:
            raise _Overtaken
        if job := self.next_job():
            if not (isinstance(order := job.orders.actions[0], messages.Backward) and order.forwards == [lease]):
                raise _Overtaken
            asked, seeds = _seeds(job, [activations])
            if asked.changed or activations.factor(seeds[0]) is None:
                raise _Overtaken
            self.begin()
            if not self.step():
                raise _Overtaken

    def hear(self, received: Received) -> bool:
        if isinstance(welcome := received.message, messages.Welcome):
            if self.run in (None, welcome.run):
                self.run, self._held = welcome.run, _Held()
            else:
                self.over = RunOver()
        return False

    def take(self, message: messages.Message) -> None:
        held = self._held
        match message:
            case messages.Free(forwards, tensors, sums):
                for number in sums:
                    held.sums.pop(number, None)
                for lease in forwards:
                    held.activations.pop(lease, None)
                for key in tensors:
                    held.tensors.pop(key, None)
                    held.gradients.pop(key, None)
                held.loader.forget(tensors)
            case messages.Unload(target, reason):
                held.targets.pop(target, None)
                if reason:
                    log.warning("The server has set this worker aside: %s", printable(reason))
                if reason and self._device.type != "cpu":
                    self.over = self.over or DeviceFailed()

    def like(self, key: int) -> Tensor:
        return self._held.gradients[key]

    def load(self, weights: Bucket) -> None:
        held = self._held
        try:
            for item in () if held.spoiled else buckets.unpack(weights):
                # It may have been freed while it was on its way.
                if item.tensor in held.tensors:
                    held.loader.load(item, held.tensors[item.tensor].data)
                    if item.form == buckets.SLICE:
                        self._download.add(item.parts[-1].nbytes)
        except (MemoryError, RuntimeError, OSError) as error:
            self._spoil(error)

    def _spoil(self, error: BaseException) -> None:
        log.debug("%s", traceback.format_exc())
        self._held = _Held(spoiled=printable(failure_of_worker(error)))

    def failed(self, job: Job, error: BaseException) -> None:
        if isinstance(error, ProtocolError):
            raise error
        log.debug("%s", traceback.format_exc())
        versions = "".join(f"; {each}" for each in self._other_versions)
        job.answer.error = self._held.spoiled or printable(failure_of_worker(error) + versions)
        job.answer.too_large = out_of_memory(error) and not self._held.spoiled
        for action in job.orders.actions:
            if isinstance(action, messages.Backward) and action.sum is not None:
                self._held.failed_sum = action.sum, job.answer.too_large

    def perform(self, action: messages.Action, job: Job) -> Iterator[None]:
        result = None
        match action:
            case _ if self._held.spoiled:
                pass
            case messages.Load():
                self._hold(action, bundle.from_bucket(job.received.bucket).description)
            case messages.Recall():
                job.answer.recalled = self._recall(action)
            case messages.Build(target):
                self._keep(self._held.targets[target], job)
                self._executor(self._held.targets[target], job)
            case messages.Forward():
                result = self._forward(action, job)
            case messages.Backward():
                result = yield from self._backward(action, job)
        if self._held.spoiled:
            raise RuntimeError(self._held.spoiled)
        devices.synchronize([self._device])
        job.result = result and buckets.pack(bundle.to_items(result), self.link.pool)

    def _hold(self, load: messages.Load, code: bytes) -> None:
        held, new = self._held, 0
        self._other_versions = import_packages(code)
        try:
            for key, part, strides in load.tensors:
                if key not in held.tensors:
                    dtype, device = buckets.DTYPES[part.dtype], "cpu" if key in load.in_main_memory else self._device
                    held.tensors[key] = torch.empty_strided(part.shape, strides, dtype=dtype, device=device)
                    new += held.tensors[key].nbytes
        except (MemoryError, RuntimeError) as error:
            self._spoil(error)
            return
        for key, part in load.differentiable:
            held.gradients[key] = torch.empty(part.shape, dtype=buckets.DTYPES[part.dtype], device="meta")
        earlier, tensors = held.targets.get(load.target), {key: held.tensors[key] for key, *_ in load.tensors}
        held.targets[load.target] = _Target(code, tensors, reads_unseen=bool(earlier and earlier.reads_unseen))
        self._download = _Download(printable(load.name), new)

    def _recall(self, order: messages.Recall) -> tuple[int, ...]:
        held, target = self._held, self._held.targets[order.target]
        shared = {key for each in held.targets.values() if each is not target for key in each.tensors}
        recalled = []
        for key, digest in (each for each in order.digests if each[0] in held.tensors):
            if (mapped := self._cache.recall(digest, own := held.tensors[key])) is None:
                target.to_keep.append((key, digest))
                continue
            if own.is_cpu and key not in shared and not target.executor:
                held.tensors[key] = target.tensors[key] = mapped
            else:
                own.copy_(mapped)
            recalled.append(key)
            self._download.size -= own.nbytes
        if recalled:
            size = sum(held.tensors[key].nbytes for key in recalled)
            log.info("%.1f MB of %s were in this worker's cache.", size / 1e6, self._download.name)
        return tuple(recalled)

    def _keep(self, target: _Target, job: Job) -> None:
        self.load_all(job)
        while target.to_keep:
            key, digest = target.to_keep.pop(0)
            self._cache.keep(digest, target.tensors[key])

    def _executor(self, target: _Target, job: Job) -> Executor:
        if not target.executor:
            # Unpickling may run code that reads them.
            self.load_all(job)
            target.executor = Executor(target.code, target.tensors, self._device)
        return target.executor

    def _forward(self, order: messages.Forward, job: Job) -> Bundle:
        held = self._held
        target = held.targets[order.target]
        executor, result, gather = self._executor(target, job), None, partial(self.gather, job)
        arriving = {key: target.tensors[key] for key in self.arriving if key in target.tensors}
        if arriving and not target.reads_unseen:
            weights = arrival.Arrival(arriving, partial(self.load_next, job))
            request = bundle.from_bucket(job.received.bucket)
            with weights.watching():
                result = executor.forward(request, recorded := arrival.Recorded(gather))
            if weights.unread:
                log.info("The target has a weight that no operation reads, so forward waits for all of them.")
                target.reads_unseen, result, gather = True, None, partial(recorded.again, job.answer)
        if result is None:
            self.load_all(job)
            result = executor.forward(bundle.from_bucket(job.received.bucket), gather)
        outputs, activations = result
        if order.keeps and activations:
            held.activations[job.orders.lease] = activations
            held.early = job.orders.lease if activations.early and len(activations.pieces) == 1 else None
        return outputs

    def _backward(self, order: messages.Backward, job: Job) -> Generator[None, None, Bundle]:
        held = self._held
        total, terms = held.sums.pop(-1 if order.sum is None else order.sum, (Sum(), 0))
        if terms != order.terms:
            kind = MemoryError if held.failed_sum == (order.sum, True) else RuntimeError
            raise kind("An earlier backward has failed here.")
        self.load_all(job)
        shares = [held.activations[lease] for lease in order.forwards]
        asked, seeds = _seeds(job, shares)

        def keep(key: int, gradient: Tensor) -> None:
            total.add({key: gradient.detach()})

        def push(key: int, gradient: Tensor) -> None:
            assert job.push
            keep(key, gradient)
            job.push.emit_filled_rows(key, total.pop(key))

        found: dict[tuple[int, int], Tensor] = {}
        for at, activations in reversed(list(enumerate(shares))):
            # The first is the largest, and the push goes on beside it.
            emit: Emit = push if job.push and not at else keep
            if asked.changed:
                activations.early = None
            gather, first = partial(self.gather, job), sum(len(each.pieces) for each in shares[:at])
            rest = yield from activations.backward(seeds[at], emit, gather, retain=asked.retain)
            _count_early(job, activations)
            for (piece, index), gradient in rest.items():
                if (key := activations.key_of(index)) is not None and emit is keep:
                    keep(key, gradient)
                else:
                    found[first + piece, index] = gradient.to_dense().resolve_conj()
        if job.push:
            for key, gradient in total.take().items():
                job.push.emit_filled_rows(key, gradient)
        elif order.sum is not None and not job.answer.alone:
            held.sums[order.sum] = total, terms + 1
        return Bundle(msgspec.msgpack.encode(Places(list(found))), list(found.values()))


def _seeds(job: Job, shares: Sequence[Activations]) -> tuple[Places, list[list[Seeds]]]:
    """By share and piece. The server numbers the pieces through."""
    given = bundle.from_bucket(job.received.bucket)
    asked = msgspec.msgpack.decode(given.description, type=Places)
    seeds: list[list[Any]] = [[{} for _ in each.pieces] for each in shares]
    pieces = [piece for share in seeds for piece in share]
    for (piece, index), seed in zip(asked.places, given.tensors, strict=True):
        pieces[piece][index] = seed
    return asked, seeds


def _count_early(job: Job, activations: Activations) -> None:
    """What was computed before the lease came belongs to it."""
    if span := activations.early_span:
        began, ended, activations.early_span = span[0], min(span[1], job.began), None
        job.began -= ended - began
        job.spans += [messages.Span("early backward", began, ended - began)] * job.orders.traced

"""A worker with no script, for one run: it holds the server's targets, and computes shares of their calls."""

import logging
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from paramserver.protocol import messages
from paramserver.protocol.errors import ProtocolError, failure_of_worker
from paramserver.protocol.tensors import buckets, bundle
from paramserver.protocol.tensors.bundle import Bundle
from paramserver.protocol.text import printable
from paramserver.protocol.transport.memory import Bucket
from paramserver.shares.executor import Activations, Executor
from paramserver.worker import arrival
from paramserver.worker.actions import ActionLoop, Job, RunOver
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


@dataclass
class _Held:
    """All that the server takes one connection to hold."""

    targets: dict[int, _Target] = field(default_factory=dict)
    tensors: dict[int, Tensor] = field(default_factory=dict)
    gradients: dict[int, Tensor] = field(default_factory=dict)
    """What each is like, on the meta device."""
    loader: WeightLoader = field(default_factory=WeightLoader)
    activations: dict[int, Activations] = field(default_factory=dict)
    spoiled: str | None = None
    """Why it does not hold that after all. No share may be computed on such weights."""


class CallWorker(ActionLoop[None]):
    def __init__(self, link: ServerLink, threads: ThreadBudget, device: torch.device) -> None:
        """`link` must be to a server that is trusted with this machine: its code runs here."""
        super().__init__(link, threads)
        self.run: bytes | None = None
        self._device, self._held = device, _Held()

    def serve(self) -> None:
        """Until the run ends, or another has taken its place. Raises Error if it stopped early or cannot be joined."""
        goodbye = messages.Goodbye()
        try:
            while not self.over:
                self.pusher.settle()
                self.receive()
                self.advance()
            if not isinstance(self.over, RunOver):
                raise self.over
        except Exception as error:
            goodbye = messages.Goodbye(printable(failure_of_worker(error)))
            raise
        finally:
            self.link.close(goodbye)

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
            case messages.Free(forwards, tensors):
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

    def like(self, key: int) -> Tensor:
        return self._held.gradients[key]

    def load(self, weights: Bucket) -> None:
        held = self._held
        try:
            for item in () if held.spoiled else buckets.unpack(weights):
                held.loader.load(item, held.tensors[item.tensor].data)
        except (MemoryError, RuntimeError, OSError) as error:
            self._spoil(error)

    def _spoil(self, error: BaseException) -> None:
        log.debug("%s", traceback.format_exc())
        self._held = _Held(spoiled=printable(failure_of_worker(error)))

    def failed(self, job: Job, error: BaseException) -> None:
        if isinstance(error, ProtocolError):
            raise error
        log.debug("%s", traceback.format_exc())
        job.answer.error = self._held.spoiled or printable(failure_of_worker(error))

    def perform(self, action: messages.Action, job: Job) -> Iterator[None]:
        result = None
        match action:
            case _ if self._held.spoiled:
                pass
            case messages.Load():
                self._hold(action, bundle.from_bucket(job.received.bucket).description)
            case messages.Build(target):
                self._executor(self._held.targets[target], job)
            case messages.Forward():
                result = self._forward(action, job)
            case messages.Backward(forward):
                seeds = bundle.from_bucket(job.received.bucket)
                result = self._held.activations[forward].backward(
                    seeds, partial(self.emit, job), partial(self.gather, job)
                )
        if self._held.spoiled:
            raise RuntimeError(self._held.spoiled)
        job.result = result and buckets.pack(bundle.to_items(result), self.link.pool)
        yield from ()

    def _hold(self, load: messages.Load, code: bytes) -> None:
        held = self._held
        try:
            for key, part, strides in load.tensors:
                if key not in held.tensors:
                    dtype = buckets.DTYPES[part.dtype]
                    held.tensors[key] = torch.empty_strided(part.shape, strides, dtype=dtype, device=self._device)
        except (MemoryError, RuntimeError) as error:
            self._spoil(error)
            return
        for key, part in load.differentiable:
            held.gradients[key] = torch.empty(part.shape, dtype=buckets.DTYPES[part.dtype], device="meta")
        earlier, tensors = held.targets.get(load.target), {key: held.tensors[key] for key, *_ in load.tensors}
        held.targets[load.target] = _Target(code, tensors, reads_unseen=bool(earlier and earlier.reads_unseen))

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
        if job.arriving and self.link.weights and not target.reads_unseen:
            weights = arrival.Arrival({key: target.tensors[key] for key in job.arriving}, partial(self.load_next, job))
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
        return outputs

"""A worker with no script, for one run: it holds the server's targets, and computes shares of their calls."""

import logging
import time
import traceback
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from paramserver.protocol import limits, messages
from paramserver.protocol.errors import ProtocolError, ServerStopped, describe
from paramserver.protocol.release import PYTHON
from paramserver.protocol.tensors import buckets, bundle
from paramserver.protocol.tensors.bundle import Bundle
from paramserver.protocol.text import printable
from paramserver.protocol.transport.addresses import Address
from paramserver.protocol.transport.keys import Keys
from paramserver.shares.executor import Activations, Executor
from paramserver.worker import arrival
from paramserver.worker.connection import Received
from paramserver.worker.gradients import GradientPush
from paramserver.worker.link import ServerLink
from paramserver.worker.pushing import Pusher
from paramserver.worker.threads import ThreadBudget
from paramserver.worker.weights import WeightLoader

log = logging.getLogger("paramserver")


class _Interrupted(BaseException):
    """What this worker was doing is void. It is no Exception, so that a target cannot swallow it."""

    def __init__(self, by: Received | BaseException) -> None:
        self.by = by


@dataclass
class _Target:
    code: bytes
    tensors: dict[int, Tensor]
    differentiable: dict[int, Tensor]
    """On the meta device."""
    executor: Executor | None = None
    reads_unseen: bool = False
    """It may read a weight by some way that cannot be watched, so it waits for them all."""


@dataclass
class _Held:
    """All that the server takes one connection to hold."""

    targets: dict[int, _Target] = field(default_factory=dict)
    tensors: dict[int, Tensor] = field(default_factory=dict)
    loader: WeightLoader = field(default_factory=WeightLoader)
    pusher: Pusher = field(default_factory=Pusher)
    activations: dict[int, tuple[Activations, _Target]] = field(default_factory=dict)
    orders: deque[Received] = field(default_factory=deque)


class CallWorker:
    def __init__(
        self,
        locate: Callable[[], Address],
        keys: Keys,
        *,
        name: str | None,
        wait: float,
        threads: int | None,
        device: torch.device,
    ) -> None:
        """`keys` must be of a server that is trusted with this machine: its code runs here."""
        self._link = ServerLink(
            locate, keys, name=name, wait=wait, largest=limits.CALL_BYTES, manifest=[], python=PYTHON
        )
        self._device, self._threads = device, ThreadBudget(threads)
        self._held = _Held()
        self.run: bytes | None = None
        self._waited = 0.0

    def serve(self) -> None:
        """Until the run ends, or another has taken its place. Raises Error if it stopped early or cannot be joined."""
        goodbye = messages.Goodbye()
        try:
            while self._serve_connection():
                pass
        except Exception as error:
            goodbye = messages.Goodbye(printable(describe(error)))
            raise
        finally:
            self._link.close(goodbye)

    def _serve_connection(self) -> bool:
        try:
            while True:
                while not self._held.orders:
                    self._held.pusher.settle()
                    self._receive()
                self._carry_out(self._held.orders.popleft())
        except _Interrupted as interrupted:
            by = interrupted.by
        match by:
            case BaseException():
                raise by
            case Received(message=messages.Welcome(run=run)) if self.run in (None, run):
                self.run, self._held = run, _Held()
                return True
            case Received(message=messages.Goodbye(error=str(error))):
                raise ServerStopped(f"The server stopped: {printable(error)}")
        return False

    def _receive(self) -> None:
        received = self._link.receive()
        if isinstance(received, BaseException) or isinstance(received.message, messages.Welcome | messages.Goodbye):
            raise _Interrupted(received)
        if not isinstance(received.message, messages.Weights):
            self._held.orders.append(received)

    def _carry_out(self, received: Received) -> None:
        held = self._held
        match received.message:
            case messages.Load(lease=lease) as load:
                self._hold(load, bundle.from_bucket(received.bucket).description)
                if lease is not None:
                    self._answer(lease, load.weights, lambda answer: self._prepare(held.targets[load.target]))
            case messages.Forward() as forward:
                self._answer(forward.lease, forward.weights, lambda answer: self._forward(forward, received))
            case messages.Backward() as backward:
                self._answer(backward.lease, [], lambda answer: self._backward(backward, received, answer))
            case messages.Free(forwards, tensors):
                for lease in forwards:
                    held.activations.pop(lease, None)
                for key in tensors:
                    held.tensors.pop(key, None)
                held.loader.forget(tensors)
            case messages.Unload(target, reason):
                held.targets.pop(target, None)
                if reason:
                    log.warning("The server has set this worker aside: %s", printable(reason))

    def _answer(
        self, lease: int, weights: messages.WeightList, work: Callable[[messages.Answer], Bundle | None]
    ) -> None:
        self._link.weights.expect(weights)
        answer, began, self._waited = messages.Answer(lease, 0.0), time.perf_counter(), 0.0
        try:
            result = work(answer)
        except ProtocolError:
            raise
        except (Exception, SystemExit) as error:
            log.debug("%s", traceback.format_exc())
            answer.error, result = printable(describe(error)), None
        # The server counts them as delivered, whatever became of the share.
        self._load_all()
        answer.busy = max(0.0, time.perf_counter() - began - self._waited)
        self._link.send(answer, result and bundle.to_items(result))

    def _hold(self, load: messages.Load, code: bytes) -> None:
        tensors = self._held.tensors
        for key, (dtype, shape), strides in ((key, (p.dtype, p.shape), strides) for key, p, strides in load.tensors):
            if key not in tensors:
                tensors[key] = torch.empty_strided(shape, strides, dtype=buckets.DTYPES[dtype], device=self._device)
        like = {
            key: torch.empty(p.shape, dtype=buckets.DTYPES[p.dtype], device="meta") for key, p in load.differentiable
        }
        earlier = self._held.targets.get(load.target)
        target = self._held.targets[load.target] = _Target(code, {key: tensors[key] for key, *_ in load.tensors}, like)
        target.reads_unseen = bool(earlier and earlier.reads_unseen)

    def _prepare(self, target: _Target) -> None:
        self._executor(target)

    def _executor(self, target: _Target) -> Executor:
        if not target.executor:
            # Unpickling may run code that reads them.
            self._load_all()
            target.executor = Executor(target.code, target.tensors, self._device)
        return target.executor

    def _load_next(self) -> list[int]:
        began = time.perf_counter()
        while (bucket := self._link.weights.pop()) is None:
            if not self._link.weights:
                raise ProtocolError("fewer weights than it announced")
            self._receive()
        items = buckets.unpack(bucket)
        for item in items:
            self._held.loader.load(item, self._held.tensors[item.tensor].data)
        self._waited += time.perf_counter() - began
        return [item.tensor for item in items]

    def _load_all(self) -> None:
        while self._link.weights:
            self._load_next()

    def _forward(self, order: messages.Forward, received: Received) -> Bundle:
        self._threads.share_with(order.neighbours)
        target = self._held.targets[order.target]
        executor, result = self._executor(target), None
        if order.arriving and self._link.weights and not target.reads_unseen and arrival.can_watch_reads():
            weights = arrival.Arrival({key: target.tensors[key] for key in order.arriving}, self._load_next)
            request = bundle.from_bucket(received.bucket)
            with weights.watching():
                result = executor.forward(request)
            if weights.unread:
                log.info("The target has a weight that no operation reads, so forward waits for all of them.")
                target.reads_unseen, result = True, None
        if result is None:
            self._load_all()
            result = executor.forward(bundle.from_bucket(received.bucket))
        outputs, activations = result
        if order.keeps and activations:
            self._held.activations[order.lease] = activations, target
        return outputs

    def _backward(self, order: messages.Backward, received: Received, answer: messages.Answer) -> Bundle:
        activations, target = self._held.activations[order.forward]
        self._held.pusher.judged(order.counted)
        push = GradientPush(self._link, order, target.differentiable, self._held.pusher)
        result = activations.backward(bundle.from_bucket(received.bucket), push.emit)
        push.finish()
        answer.buckets, answer.absent = push.buckets, tuple(push.absent)
        return result

"""One half of one call on the server: the leases that are out, and the answers and gradients as they come."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from paramserver.core import events as ev
from paramserver.core.calls import Calls, Half
from paramserver.core.work import Lease, TaskState, WorkerId
from paramserver.parallel.engine import Unanswered
from paramserver.protocol import messages
from paramserver.protocol.errors import ProtocolError
from paramserver.protocol.tensors import bundle
from paramserver.protocol.tensors.bundle import Bundle
from paramserver.protocol.text import printable
from paramserver.server.aggregator import Aggregator, Expected, NotFinitePush
from paramserver.server.chain_sum import ChainSum
from paramserver.server.listener import FromPeer


class Exchange:
    def __init__(self, calls: Calls, half: Half, expected: Mapping[int, Expected], *, ordered: bool) -> None:
        """`expected` are the gradients that it may bring."""
        self.half = half
        self.aggregator = Aggregator(mean=False, ordered=ordered)
        self.aggregator.expected = expected
        self.sum: ChainSum | None = None
        self.counted: defaultdict[WorkerId, set[int]] = defaultdict(set)
        """Direct buckets are committed as they come, so that the server holds no copy of the model for each worker."""
        self.dense: dict[int, None] = {}
        self.not_finite: set[WorkerId] = set()
        self.answered_at: dict[WorkerId, float] = {}
        self.whole_at: dict[WorkerId, float] = {}
        self._calls = calls
        self._leases = {lease.id: lease for lease in half.leases.values()}
        self._places = {lease: place for place, lease in enumerate(self._leases)}
        self._answers: dict[WorkerId, tuple[messages.Answer, Bundle]] = {}
        self._buckets: Counter[WorkerId] = Counter()
        self._errors: dict[WorkerId, str] = {}

    def reply(self, worker: WorkerId) -> Bundle | Unanswered:
        if (lease := self.half.leases.get(worker)) and lease.task.state is TaskState.APPLIED:
            return self._answers[worker][1]
        return Unanswered(self._errors.get(worker))

    def busy(self, worker: WorkerId) -> float:
        return self._answers[worker][0].busy

    def take(self, received: FromPeer, message: messages.Answer | messages.Gradients) -> None:
        lease = self._leases.get(message.lease)
        if lease not in self.half.awaited or not lease:
            return
        try:
            if isinstance(message, messages.Answer):
                self._take_answer(lease, message, received)
            elif message.bucket is None:
                self._take_bucket(lease, received)
            elif self.sum:
                self.sum.take(message, received.bucket)
        except NotFinitePush:
            self.not_finite.add(lease.worker)
            self.give_up(self._calls.give_up(lease))
        except ProtocolError as error:
            self._fail(lease, f"it sent {error}")
        self._complete(received.time)

    def _take_answer(self, lease: Lease, answer: messages.Answer, received: FromPeer) -> None:
        if answer.error is not None:
            self._fail(lease, answer.error)
            return
        self._answers[lease.worker] = answer, bundle.from_bucket(received.bucket)
        self.answered_at[lease.worker] = received.time
        if self.sum and lease.id in self.sum.pending:
            self.sum.answered(lease.id, answer.absent, received.time)

    def _take_bucket(self, lease: Lease, received: FromPeer) -> None:
        counted = self.counted[lease.worker]
        self.dense |= dict.fromkeys(self.aggregator.stage(lease.id, received.bucket, counted=counted))
        counted |= self.aggregator.commit(lease.id, place=self._places[lease.id])
        self._buckets[lease.worker] += 1

    def _fail(self, lease: Lease, error: str) -> None:
        self._errors[lease.worker] = printable(error)
        self.give_up(self._calls.give_up(lease))

    def give_up(self, lease: Lease) -> None:
        if self.sum:
            self.sum.give_up(lease.id)

    def _complete(self, now: float) -> None:
        for done in self.sum.commit(self._places) if self.sum else ():
            assert self.sum
            worker = self._leases[done].worker
            summed = {key for keys in self.sum.request.layout for key in keys}
            self.counted[worker] |= summed.difference(self._answers[worker][0].absent)
        for lease in self.half.awaited:
            answer = self._answers.get(lease.worker)
            summing = self.sum and lease.id in self.sum.pending
            if answer and not summing and self._buckets[lease.worker] >= answer[0].buckets:
                self.whole_at[lease.worker] = now
                self._calls.handle(ev.Completed(lease.worker, lease.id), now)

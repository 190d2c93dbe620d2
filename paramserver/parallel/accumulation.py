"""Gradients that belong in `.grad` and are not there yet: those that workers hold, and the server's own next backward.

Its rules:
- They are all there before the script reads or sets any `.grad`.
- A backward is put off only if nothing else could show the difference.
- Each share's gradient is added once: from its worker's push, or else from the server's replay.
"""

import contextlib
import itertools
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from paramserver.core.period import Period
from paramserver.core.work import TaskState, WorkerId
from paramserver.launch.interrupts import ctrl_c_postponed
from paramserver.parallel import parameter_watch
from paramserver.parallel.dispatcher import Assignment
from paramserver.parallel.gradient_sum import GradientSum
from paramserver.parallel.remote import HeldSum, RemoteCall, Unanswered
from paramserver.parallel.replay import Add
from paramserver.protocol.tensors import internals
from paramserver.server.peer import Peer
from paramserver.shares import graphs
from paramserver.shares.program import Program

MOST_SHARES, MOST_BYTES = 256, 256 << 20
"""That the server keeps for replays, beside one copy of the weights. Beyond either, the workers push."""


class Owed(NamedTuple):
    """One share's gradient."""

    compute: Callable[[Add], None]
    seconds: float
    """That it would take the server."""
    size: int
    """The bytes that are kept for it."""


@dataclass(eq=False)
class Account:
    """What one worker holds of one target."""

    number: int
    peer: Peer
    program: Program
    shares: list[Owed] = field(default_factory=list)
    tasks: list[Assignment] = field(default_factory=list)
    counted: Collection[int] = ()
    """The ids of the tensors whose gradient did arrive, before the rest failed."""
    fault: str | None = None
    unfinished: bool = False
    """A backward has been asked for, and has yet to say what became of it."""

    @property
    def is_sound(self) -> bool:
        lost = self.peer.gone or any(task.state is TaskState.WITHDRAWN for task in self.tasks)
        return not (lost or self.unfinished)

    @property
    def held(self) -> HeldSum:
        return HeldSum(self.number, self.tasks, sum(share.seconds for share in self.shares))


def may_wait(tensors: Iterable[Tensor], accumulators: Iterable[Any]) -> bool:
    """Whether nothing but `.grad` shows when this backward's gradients reach these tensors."""
    return (
        internals.accumulates_everywhere()
        and not torch.is_anomaly_enabled()
        and all(
            isinstance(each, nn.Parameter)
            and each.requires_grad
            and each.is_leaf
            and not (internals.gradient_hooks(each) or internals.shares_its_gradient(each))
            for each in tensors
        )
        and not any(graphs.node_hooks(node) for node in accumulators if hasattr(node, "variable"))
    )


class Accumulation:
    def __init__(
        self, remote: Callable[[Program], RemoteCall | None], set_aside: Callable[[WorkerId, Program, str], None]
    ) -> None:
        """`remote` gives None once the server has closed."""
        self.periods: defaultdict[int, Period] = defaultdict(Period)
        """By target."""
        self._remote, self._set_aside = remote, set_aside
        self._open: dict[tuple[int, WorkerId], Account] = {}
        self._pushing: list[tuple[RemoteCall, Mapping[WorkerId, Account]]] = []
        self._forfeited: deque[Account] = deque()
        self._own: deque[tuple[Callable[[Add], None], Owed]] = deque()
        self._failed: deque[Owed] = deque()
        self._numbers = itertools.count()
        self._lock = threading.RLock()
        self._settling = False

    def went_backward(self, target: int) -> None:
        if self.periods[target].went_backward():
            parameter_watch.gradients.start(self.settle)

    def end_periods(self, *, stepped: bool = False) -> None:
        for period in list(self.periods.values()):
            period.end(stepped=stepped)

    def holds(self, target: int) -> bool:
        return any(key[0] == target for key in self._open)

    @property
    def is_behind(self) -> bool:
        """The server has a backward of its own to catch up on."""
        return bool(self._own)

    # A backward's side

    def accounts(self, program: Program, peers: Mapping[WorkerId, Peer]) -> dict[WorkerId, Account]:
        """For a backward that is about to be asked for. Each must then be told `owes`, `paid` or `forfeit`."""
        with self._lock:
            every = [*self._open.values(), *self._forfeited, *(a for _, each in self._pushing for a in each.values())]
            shares = [share for account in every for share in account.shares]
            other = any(a.program.target == program.target and not _same_tensors(a.program, program) for a in every)
            if other or len(shares) >= MOST_SHARES or sum(share.size for share in shares) > MOST_BYTES:
                self.settle()
            found = {}
            for worker, peer in peers.items():
                if (account := self._open.get(key := (program.target, worker))) and not account.is_sound:
                    self.forfeit(account)
                found[worker] = self._open.setdefault(key, Account(next(self._numbers), peer, program))
                found[worker].unfinished = True
            parameter_watch.gradients.start(self.settle)
            return found

    def is_open(self, account: Account) -> bool:
        return self._open.get((account.program.target, account.peer.id)) is account

    def owes(self, account: Account, shares: Iterable[Owed]) -> None:
        with self._lock:
            if not self.is_open(account):
                self._forfeited.append(account := Account(account.number, account.peer, account.program))
            account.shares += shares
            account.unfinished = False
            parameter_watch.gradients.start(self.settle)

    def paid(self, account: Account) -> None:
        del self._open[account.program.target, account.peer.id]

    def forfeit(self, account: Account) -> None:
        """The server will compute it again."""
        with self._lock:
            if self.is_open(account):
                self._forfeited.append(self._open.pop((account.program.target, account.peer.id)))
                if remote := self._remote(account.program):
                    remote.drop(account.peer, account.held)

    def postpone(self, backward: Callable[[Add], None], otherwise: Owed) -> None:
        """The server's own, until it waits for a worker. If that raises, the share is replayed."""
        self._own.append((backward, otherwise))
        parameter_watch.gradients.start(self.settle)

    def catch_up(self) -> None:
        while self._own:
            backward, otherwise = self._own.popleft()
            if _run([backward]):
                self._failed.append(otherwise)

    def push(self, target: int | None = None, *, but: Collection[WorkerId] = ()) -> None:
        """Have workers begin, since they will get no more to add."""
        with self._lock:
            chosen: defaultdict[int, dict[WorkerId, Account]] = defaultdict(dict)
            for (of, worker), account in list(self._open.items()):
                if target in (None, of) and worker not in but:
                    if account.is_sound and self._remote(account.program):
                        chosen[of][worker] = self._open.pop((of, worker))
                    else:
                        self.forfeit(account)
            for accounts in chosen.values():
                remote = self._remote(next(iter(accounts.values())).program)
                assert remote
                with self._forfeited_if_broken_off(remote, accounts):
                    remote.push({worker: account.held for worker, account in accounts.items()})
                self._pushing.append((remote, accounts))

    @contextlib.contextmanager
    def _forfeited_if_broken_off(self, remote: RemoteCall, accounts: Mapping[WorkerId, Account]) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._forfeited += accounts.values()
            remote.free()
            raise

    # The script's side

    def settle(self, _: Tensor | None = None) -> None:
        """Raises what a backward raised that ran late, once all else is added."""
        with self._lock, ctrl_c_postponed():
            if self._settling:
                return
            self._settling = True
            try:
                self.end_periods()
                with internals.no_function_modes():
                    self._settle()
            finally:
                self._settling = False
                if not (self._open or self._pushing or self._forfeited or self._own or self._failed):
                    parameter_watch.gradients.stop(self.settle)

    def _settle(self) -> None:
        self.push()
        self.catch_up()
        while self._pushing:
            self._collect(*self._pushing.pop(0))
        errors: list[Exception] = []
        while self._failed:
            errors += _run([self._failed.popleft().compute])
        while self._forfeited:
            account = self._forfeited.popleft()
            errors += (raised := _run([share.compute for share in account.shares], account.counted))
            # Only if the server could compute the same, since otherwise the fault is the script's.
            fault = next(filter(None, [*(task.error for task in account.tasks), account.fault]), None)
            if fault and not (raised or account.unfinished) and self._remote(account.program):
                self._set_aside(account.peer.id, account.program, fault)
        if errors:
            raise errors[0]

    def _collect(self, remote: RemoteCall, accounts: Mapping[WorkerId, Account]) -> None:
        program = next(iter(accounts.values())).program
        if not self._remote(program):
            self._forfeited += accounts.values()
            return
        with self._forfeited_if_broken_off(remote, accounts):
            pushed = remote.gradients()
        for key, gradient in pushed.sums.items():
            _accumulate(program.differentiable[key], gradient)
        for worker, account in accounts.items():
            if isinstance(reply := pushed.replies.get(worker, Unanswered()), Unanswered):
                account.counted = {id(program.differentiable[key]) for key in pushed.counted.get(worker, ())}
                account.fault = reply.error
                self._forfeited.append(account)
                remote.drop(account.peer, account.held)


def _same_tensors(one: Program, other: Program) -> bool:
    first, second = one.differentiable, other.differentiable
    return first is second or (first.keys() == second.keys() and all(first[key] is second[key] for key in first))


def _run(backwards: Iterable[Callable[[Add], None]], counted: Collection[int] = ()) -> list[Exception]:
    """Each one's gradients reach `.grad` whole or not at all. Returns what they raised."""
    errors = []
    for backward in backwards:
        total = GradientSum()
        try:
            backward(partial(total.add, own=True))
        except Exception as error:
            errors.append(error)
            continue
        for tensor, gradient in total.rest():
            if id(tensor) not in counted:
                _accumulate(tensor, gradient)
    return errors


def _accumulate(parameter: Tensor, gradient: Tensor) -> None:
    """As autograd would have, when the parameter had no hooks."""
    with torch.inference_mode(False), torch.no_grad():
        present = internals.gradient(parameter)
        if present is None:
            fresh = gradient.clone() if gradient.is_sparse else torch.empty_like(parameter).copy_(gradient)
            internals.set_gradient(parameter, fresh.to(parameter.device, parameter.dtype))
        elif present.is_sparse and not gradient.is_sparse:
            internals.set_gradient(parameter, gradient.to(present.device) + present)
        else:
            present.add_(gradient.to(present.device))

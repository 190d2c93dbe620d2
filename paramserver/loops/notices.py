"""What a `join` server tells the user of the core's decisions: whom it waits for, goes on without, or blames."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace

from paramserver.checkpoint.order import Order
from paramserver.core import events as ev
from paramserver.core.roster import Member, Roster
from paramserver.core.work import Kind, Task
from paramserver.launch.hosting import Host
from paramserver.loops import checks
from paramserver.monitor import unused
from paramserver.monitor.formatting import duration
from paramserver.protocol.errors import Error, WorkersMisuse
from paramserver.protocol.text import printable
from paramserver.server.peer import Peer

log = logging.getLogger("paramserver")

_MOST_NAMED = 8


class Notices:
    """For one loop."""

    def __init__(
        self, host: Host, roster: Roster, order: Order, timeout: float, step_bytes: Callable[[Peer], float]
    ) -> None:
        self._host, self._roster, self._order, self._timeout = host, roster, order, timeout
        self._step_bytes = step_bytes
        self._told: set[Peer] = set()

    def give(self, notice: ev.Notice) -> None:
        host = self._host
        match notice:
            case ev.LeftOut(worker):
                peer = host.peers[worker]
                if peer.rate and notice.link > notice.computing:
                    # The link's rate is that of its best recent download, which a slow upload does not show in.
                    notice = replace(notice, rate=min(peer.rate, self._step_bytes(peer) / notice.link))
                reason = host.monitor.workers[worker].unused = unused.explain(notice, "step", host.compression)
                if peer not in self._told:
                    self._told.add(peer)
                    log.info(unused.NO_SHARE, peer, reason)
            case ev.Stuck(worker, seconds, dropped):
                lost = " No other worker can compute its turn, so that is left out of the update." if dropped else ""
                if self._order.work.kind is Kind.OWN:
                    lost += " Until then its own data is not trained on."
                log.warning(
                    "%s has not %s for %s, and the run goes on without it until it does.%s Look at its output. If it "
                    "is only slow, raise --timeout.",
                    host.peers[worker],
                    "answered" if self._roster.members[worker].lease else "come to the loop",
                    duration(seconds),
                    lost,
                )
            case ev.Disputed(task):
                log.warning(
                    "%s has failed on two workers, unless that was only their connections. Waiting %s for them to "
                    "come back.",
                    self._share(task, 10).replace("the", "The", 1),
                    duration(self._timeout),
                )
            case ev.Stalled(seconds):
                log.warning("There has been no update for %s. %s", duration(seconds), self._awaited())

    def _awaited(self) -> str:
        holders = [member for member in self._roster if member.lease and not member.lease.task.closed]
        members = holders or [member for member in self._roster if member.id not in self._roster.idle]
        lines = [self._doing(member) for member in members if not member.exhausted]
        if not lines:
            return "No worker that is here can take the work that is left."
        more = f"; and {len(lines) - _MOST_NAMED} more" if lines[_MOST_NAMED:] else ""
        return (
            f"Waiting for {'; '.join(lines[:_MOST_NAMED])}{more}. If a worker is stuck, look at its output, then stop "
            "it or start another."
        )

    def _doing(self, member: Member) -> str:
        lease = member.lease
        if member.silent:
            what = "is silent"
        elif not lease:
            what = "has not come to this loop"
        elif lease.uploading:
            what = "is sending its gradients"
        elif lease.moving:
            what = "is getting the weights"
        else:
            share = "an earlier share" if lease.task.closed else self._share(lease.task, 10)
            what = f"has had {share} for {duration(time.perf_counter() - lease.since)}"
        return f"{str(self._host.peers[member.id]).replace('Worker', 'worker', 1)}, which {what}"

    def _share(self, task: Task, most: int) -> str:
        if not self._order.work.portable:
            return "its turn"
        keys = [key for turn in task.turns[:most] for key in self._order.at(turn[:most])][:most]
        more = f" and {task.size - most:,} more" if task.size > most else ""
        return f"the share with the sample indices {printable(str(keys), 10 * most + 100)}{more}"

    def error_for(self, halt: ev.Halt, version: int) -> Error:
        if all(failure.misuse for failure in halt.failures):
            return WorkersMisuse(halt.failures[0].reason)
        portable = halt.task and self._order.work.portable
        what = self._share(halt.task, 1000).replace("the", "The", 1) if halt.task and portable else "The loop"
        reasons = "".join(f"\n  worker {failure.worker}: {failure.reason}" for failure in dict.fromkeys(halt.failures))
        not_finite = any("NaN or Inf" in failure.reason for failure in halt.failures)
        advice = checks.advice_on_failure(not_finite=not_finite, split=self._order.work.kind is Kind.BATCHES)
        return Error(f"{what} fails wherever it runs, at version {version}:{reasons}\n{advice}")

"""The real engine and real workers, joined in memory. Workers have their own copies of everything, and scripted faults.

Each worker has a thread, so that it can stop at an exchange. Only one runs at a time, and only while the script waits,
since all would use one set of global generators.
"""

import contextlib
import functools
import pickle
import queue
import threading
from types import SimpleNamespace
from unittest import mock

import torch
from torch.nn.utils import parametrize

from paramserver.core import events as ev
from paramserver.launch import hosting
from paramserver.parallel import meeting
from paramserver.parallel import target as targets
from paramserver.parallel.workforce import Workforce
from paramserver.protocol import messages, wire
from paramserver.protocol.tensors import buckets, bundle
from paramserver.protocol.tensors.average import Totals
from paramserver.protocol.transport.memory import Bucket, allocate
from paramserver.protocol.transport.transfers import Channel
from paramserver.server.chains import Chains
from paramserver.server.inquiries import Inquiries
from paramserver.server.link_schedule import LinkSchedule
from paramserver.server.listener import FromPeer, Inbox
from paramserver.server.peer import Peer
from paramserver.settings import Settings
from paramserver.shares import randomness
from paramserver.shares.options import Options
from paramserver.worker.cache import TensorCache
from paramserver.worker.call_worker import CallWorker
from paramserver.worker.connection import Received
from paramserver.worker.weights import WeightQueue

KEYS = SimpleNamespace(trusted=True)
OPEN = []
"""For conftest.py to close."""


def travelled(message, bucket):
    if bucket:
        data = allocate(len(bucket.data))
        data[:] = bucket.data
        bucket = Bucket(bucket.entries, data)
    return wire.decode(wire.encode(message)), bucket


class Cut(BaseException):
    pass


class Link:
    """A worker's end of one connection."""

    connection, pool = 0, None

    def __init__(self, listener, peer):
        self.listener, self.peer, self.inbox, self.weights = listener, peer, [], WeightQueue(self.send)
        self.turns = None

    def all_read(self):
        return not self.inbox

    def receive(self):
        while not self.inbox:
            self.turns.give_back()
        message, bucket = self.inbox.pop(0)
        if isinstance(message, messages.Weights):
            self.weights.put(message, bucket)
        return Received(0, message, bucket, 0.0)

    def send(self, message, bucket=None, urgent=False):
        message, bucket = travelled(message, bucket)
        self.peer.relay(message)
        if not isinstance(message, messages.Exchange):
            self.listener.tell(self.peer, message, bucket)


class Turns:
    """Runs `work` on a thread of its own, from `take` until it gives the turn back. It has its own generators."""

    def __init__(self, work):
        self.go, self.done, self.closed = threading.Semaphore(0), threading.Semaphore(0), False
        self.generators = randomness.states(randomness.GLOBALS)
        threading.Thread(target=self.run, args=[work], daemon=True).start()

    def run(self, work):
        self.go.acquire()
        try:
            if not self.closed:
                work()
        except Cut:
            pass
        finally:
            self.closed = True
            self.done.release()

    def take(self, computes=True):
        """Only a turn that computes nothing may be taken beside the script."""
        if computes:
            found, dtype = randomness.states(randomness.GLOBALS), torch.get_default_dtype()
            randomness.set_states(randomness.GLOBALS, self.generators)
        with mock.patch.object(parametrize, "_cache_enabled", 0) if computes else contextlib.nullcontext():
            self.go.release()
            assert self.done.acquire(timeout=120)
        if computes:
            self.generators = randomness.states(randomness.GLOBALS)
            randomness.set_states(randomness.GLOBALS, found)
            torch.set_default_dtype(dtype)

    def give_back(self):
        self.done.release()
        self.go.acquire()
        if self.closed:
            raise Cut

    def close(self):
        if not self.closed:
            self.closed = True
            self.take()


class Worker:
    def __init__(self):
        self.builds = self.backwards = 0
        self.fault = None
        """Where it is lost in each call: "forward", "between", "backward", or at the exchange of this number."""
        self.tamper = lambda bundle, first: bundle
        self.around_build = lambda build: build()
        self.loop = None


class ScriptedLoop(CallWorker):
    def __init__(self, link, worker, cluster):
        cache = TensorCache(cluster.cache)
        super().__init__(link, SimpleNamespace(share_with=lambda _: None), torch.device(cluster.device), cache)
        self.worker, self.cluster = worker, cluster

    def _executor(self, target, job):
        self.worker.builds += not target.executor
        return self.worker.around_build(functools.partial(super()._executor, target, job))

    def _forward(self, order, job):
        first = pickle.loads(bundle.from_bucket(job.received.bucket).description).conditions.purpose
        if self.worker.fault == "forward" and not first:
            raise Cut
        return self.worker.tamper(super()._forward(order, job), first)

    def perform(self, action, job):
        if isinstance(action, messages.Backward):
            self.cluster.events.append("backward")
            if self.worker.fault == "between":
                raise Cut
            self.worker.backwards += 1
            if self.worker.fault == "backward":
                self.link.send = functools.partial(self.send_half, self.link.send)
        return super().perform(action, job)

    def gather(self, job, number, own):
        self.cluster.exchanges += 1
        if self.worker.fault == number:
            raise Cut
        return super().gather(job, number, own)

    def serve(self):
        while True:
            self.receive()
            self.catch_up()
            self.work()

    def send_half(self, send, message, bucket=None, **how):
        if isinstance(message, messages.Exchange):
            return send(message)
        if isinstance(message, messages.Gradients):
            items = buckets.unpack(bucket)
            send(message, buckets.pack(items[: len(items) // 2]))
        raise Cut

    def take(self, message):
        if isinstance(message, messages.Unload) and message.reason:
            self.cluster.aside[self.link.peer.id, message.target] = message.reason
        super().take(message)


class Listener(Inbox):
    """The server's end of every connection."""

    def __init__(self, cluster):
        super().__init__()
        self.cluster, self.links, self.address = cluster, {}, None
        self.working = threading.RLock()
        self.schedule, self.inquiries = LinkSchedule(self.tell), Inquiries()
        self.chains = Chains(self.schedule, self.tell)

    def tell(self, peer, what, bucket=None):
        self.put(FromPeer(peer, what, 0.0, bucket))

    def connect(self, number):
        channel = Channel(None, 0, admits_all=True, peer_admits_all=True)
        peer = Peer(b"", number, f"worker-{number}", b"", f"machine-{number}", "", channel, 0.0, 0.0)
        peer.caches = bool(self.cluster.cache)
        worker, self.links[number] = self.cluster.workers[number], Link(self, peer)
        worker.loop = ScriptedLoop(self.links[number], worker, self.cluster)
        self.links[number].turns = Turns(worker.loop.serve)
        self.tell(peer, ev.Joined(number))

    def cut(self, number):
        link = self.links.pop(number)
        peer, link.peer.gone = link.peer, True
        link.turns.close()
        peer.end_relays()
        self.tell(peer, ev.Lost(number))

    def send(self, peer, message, bucket=None):
        if not peer.gone:
            self.links[peer.id].inbox.append(travelled(message, bucket))
            if isinstance(message, messages.Free | messages.Unload):
                with self.working:
                    link = self.links[peer.id]
                    if len(link.inbox) == 1 and not self.cluster.workers[peer.id].loop.job:
                        link.turns.take(computes=False)

    send_at_once = send

    def publish(self, peer, lease, weights):
        for each in weights:
            self.send(peer, messages.Weights(each.id), each.bucket)
        self.work()

    def work(self):
        """Until no worker has anything left to read."""
        with self.working:
            while link := next((link for link in self.links.values() if link.inbox), None):
                link.turns.take()
                if link.turns.closed:
                    self.cut(link.peer.id)

    def after_sending(self, then):
        then()

    def connections(self):
        return [link.peer for link in self.links.values()]

    def close(self, goodbye):
        for link in self.links.values():
            link.turns.close()


class WaitingForWorkers(queue.SimpleQueue):
    """The workers run when the script comes to wait for them at an exchange."""

    listener = None

    def get(self, **how):
        if self.listener:
            self.listener.work()
        return super().get(**how)


meeting.queue = SimpleNamespace(SimpleQueue=WaitingForWorkers, Empty=queue.Empty)


class UnevenWorkforce(Workforce):
    def __init__(self, host, cluster):
        super().__init__(host, even=True)
        self.cluster, until = cluster, self.driver.until
        self.driver.until = lambda *what: cluster.listener.work() or until(*what)

    def has_workers(self):
        WaitingForWorkers.listener = self.cluster.listener
        self.driver.ask(self.cluster.follow_workers)
        self.driver.ask(lambda: None)
        return super().has_workers()

    def plan(self, planner, program, demand, peers, **how):
        """Different on each call."""
        plan = super().plan(planner, program, demand, peers, **how)
        if plan.in_turn or self.limits(program, plan.shares) or sum(plan.shares.values()) < demand.samples:
            return plan
        sizes = [demand.least] * len(plan.shares)
        for sample in range(demand.samples - sum(sizes)):
            sizes[(min(sample % 5, len(sizes) - 1) + len(self.cluster.records)) % len(sizes)] += 1
        plan.shares = dict(zip(plan.shares, sizes, strict=True))
        return plan


class Cluster:
    def __init__(self, workers=2, device="cpu", cache=0):
        self.cache = cache
        self.device = device
        """The workers'."""
        self.workers = {number: Worker() for number in range(workers)}
        self.aside, self.records, self.events, self.reports = {}, [], [], []
        self.exchanges = 0
        """That workers took part in."""
        self.listener, figures = Listener(self), SimpleNamespace(version=0, totals=Totals())
        admission = SimpleNamespace(run=b"")
        with mock.patch.object(hosting, "Listener", lambda *_: self.listener):
            self.host = hosting.Host(Settings(), None, figures, keys=KEYS, admission=admission, largest_bucket=0)
        self.workforce = UnevenWorkforce(self.host, self)
        self.workforce.accounting.called = lambda *_, whole_because, **__: self.records.append(whole_because)
        OPEN.append(self)

    def follow_workers(self):
        for number in self.listener.links.keys() - self.workers.keys():
            self.listener.cut(number)
        for number in sorted(self.workers.keys() - self.listener.links.keys()):
            self.listener.connect(number)

    def parallel(self, target=None, count=None, **options):
        if target is None:
            return functools.partial(self.parallel, **options)
        return targets.wrap(target, Options.checked(target, **options), self.workforce, self.reports.append)

    def held(self, number=0):
        """What a worker holds, once the driver has nothing left to do."""
        return self.workforce.driver.ask(lambda: self.workers[number].loop._held)

    def close(self):
        self.workforce.close()
        self.host.close(None)

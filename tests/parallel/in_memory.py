"""The real engine and real workers, joined in memory. Workers have their own copies of everything, and scripted faults.

A worker carries out its leases on the driver's thread while the script waits, since both would use one set of global
generators.
"""

import functools
import pickle
from types import SimpleNamespace
from unittest import mock

import torch

from paramserver.core import events as ev
from paramserver.launch import hosting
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
from paramserver.shares.options import Options
from paramserver.worker.call_worker import CallWorker
from paramserver.worker.connection import Received
from paramserver.worker.weights import WeightQueue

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

    def all_read(self):
        return not self.inbox

    def receive(self):
        message, bucket = self.inbox.pop(0)
        if isinstance(message, messages.Weights):
            self.weights.put(message, bucket)
        return Received(0, message, bucket, 0.0)

    def send(self, message, bucket=None):
        message, bucket = travelled(message, bucket)
        self.listener.tell(self.peer, message, bucket)


class Worker:
    def __init__(self):
        self.builds = self.backwards = 0
        self.fault = None
        """One of "forward", "between" and "backward": where it is lost in each call."""
        self.tamper = lambda bundle, first: bundle
        self.around_build = lambda build: build()
        self.loop = None


class ScriptedLoop(CallWorker):
    def __init__(self, link, worker, cluster):
        super().__init__(link, SimpleNamespace(share_with=lambda _: None), torch.device("cpu"))
        self.worker, self.cluster = worker, cluster

    def _executor(self, target, job):
        self.worker.builds += not target.executor
        return self.worker.around_build(functools.partial(super()._executor, target, job))

    def _forward(self, order, job):
        first = pickle.loads(bundle.from_bucket(job.received.bucket).description).conditions.constant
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

    def send_half(self, send, message, bucket):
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
        self.schedule, self.inquiries = LinkSchedule(self.tell), Inquiries()
        self.chains = Chains(self.schedule, self.tell)

    def tell(self, peer, what, bucket=None):
        self.put(FromPeer(peer, what, 0.0, bucket))

    def connect(self, number):
        channel = Channel(None, 0, admits_all=True, peer_admits_all=True)
        peer = Peer(b"", number, f"worker-{number}", b"", f"machine-{number}", "", channel, 0.0, 0.0)
        worker, self.links[number] = self.cluster.workers[number], Link(self, peer)
        worker.loop = ScriptedLoop(self.links[number], worker, self.cluster)
        self.tell(peer, ev.Joined(number))

    def cut(self, number):
        peer = self.links.pop(number).peer
        peer.gone = True
        self.tell(peer, ev.Lost(number))

    def send(self, peer, message, bucket=None):
        if not peer.gone:
            self.links[peer.id].inbox.append(travelled(message, bucket))
            if not isinstance(message, messages.Orders | messages.Weights):
                self.work(peer)

    def publish(self, peer, lease, weights):
        for each in weights:
            self.send(peer, messages.Weights(each.id), each.bucket)
        self.work(peer)

    def work(self, peer):
        loop = self.cluster.workers[peer.id].loop
        try:
            loop.catch_up()
            loop.advance()
        except Cut:
            self.cut(peer.id)

    def after_sending(self, then):
        then()

    def connections(self):
        return [link.peer for link in self.links.values()]

    def close(self, goodbye):
        pass


class UnevenWorkforce(Workforce):
    def __init__(self, host, cluster):
        super().__init__(host, even=True)
        self.cluster = cluster

    def has_workers(self):
        self.driver.ask(self.cluster.follow_workers)
        self.driver.ask(lambda: None)
        return super().has_workers()

    def plan(self, planner, program, demand, peers, **how):
        """Different on each call."""
        plan = super().plan(planner, program, demand, peers, **how)
        sizes = [demand.least] * len(plan.shares)
        for sample in range(demand.samples - sum(sizes)):
            sizes[(min(sample % 5, len(sizes) - 1) + len(self.cluster.records)) % len(sizes)] += 1
        plan.shares = dict(zip(plan.shares, sizes, strict=True))
        return plan


class Cluster:
    def __init__(self, workers=2):
        self.workers = {number: Worker() for number in range(workers)}
        self.aside, self.records, self.events, self.reports = {}, [], [], []
        self.listener, figures = Listener(self), SimpleNamespace(version=0, totals=Totals())
        with mock.patch.object(hosting, "Listener", lambda *_: self.listener):
            self.host = hosting.Host(Settings(), None, figures, keys=None, admission=None, largest_bucket=0)
        self.workforce = UnevenWorkforce(self.host, self)
        self.workforce.accounting.called = lambda *_, whole_because, **__: self.records.append(whole_because)
        OPEN.append(self)

    def follow_workers(self):
        for number in self.listener.links.keys() - self.workers.keys():
            self.listener.cut(number)
        for number in sorted(self.workers.keys() - self.listener.links.keys()):
            self.listener.connect(number)

    def parallel(self, target=None, **options):
        if target is None:
            return functools.partial(self.parallel, **options)
        return targets.wrap(target, Options.checked(target, **options), self.workforce, self.reports.append)

    def held(self, number=0):
        """What a worker holds, once the driver has nothing left to do."""
        return self.workforce.driver.ask(lambda: self.workers[number].loop._held)

    def close(self):
        self.workforce.close()
        self.host.close(None)

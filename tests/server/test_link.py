"""The link's schedule, with a fake clock."""

import torch

from paramserver.core import events as ev
from paramserver.protocol import messages as m
from paramserver.protocol.tensors import buckets
from paramserver.protocol.tensors.buckets import SET, Item
from paramserver.protocol.transport.transfers import Channel
from paramserver.server.link_schedule import LEAST_STAGING, STALLED, LinkSchedule
from paramserver.server.peer import Peer
from paramserver.server.publisher import WeightBucket

SIZE = 1 << 20
WEIGHTS = [WeightBucket(0, buckets.pack([Item(0, SET, (torch.zeros(SIZE, dtype=torch.uint8),))]))]


class Link:
    def __init__(self):
        self.told = []
        self.schedule = LinkSchedule(lambda _, event: self.told.append(event))
        channels = [Channel(lambda *_: None, 1 << 30, admits_all=False, peer_admits_all=True) for _ in range(3)]
        self.peers = [Peer(b"", id, "", b"", "", "", channel, 0, 0) for id, channel in enumerate(channels)]

    def publish(self, *ids, now=0.0):
        for id in ids:
            self.schedule.download(self.peers[id], 7, WEIGHTS, None, now)
        self.schedule.advance(now)

    def finish(self, id, now):
        channel = self.peers[id].channel
        channel.receive(m.Credit(next(iter(channel.outgoing)), SIZE), None)
        self.schedule.credited(self.peers[id], now)
        self.schedule.advance(now)

    @property
    def downloading(self):
        return [peer.id for peer in self.peers if peer.channel.outgoing]


def test_weights_go_to_one_remote_worker_at_a_time_and_measure_its_link():
    link = Link()
    link.publish(0, 1, 2)
    assert link.downloading == [0]
    link.finish(0, now=2.0)
    assert link.downloading == [1] and link.told == [ev.Delivered(0, 7)]
    assert link.peers[0].rate == link.schedule.capacity == SIZE / 2
    assert link.peers[0].packs


def test_a_stalled_or_slow_worker_does_not_hold_the_turn():
    link = Link()
    link.publish(0, 1, 2)
    link.peers[0].silent = True
    link.schedule.advance(0.0)
    assert link.downloading == [0, 1]
    link.schedule.capacity = SIZE
    link.schedule.advance(1.0)
    assert link.downloading == [0, 1, 2]


def test_a_worker_that_asks_is_told_when_its_turn_comes_and_keeps_it():
    link = Link()
    link.publish(0)
    link.schedule.ask(link.peers[1])
    link.publish(2)
    assert not link.told
    link.finish(0, now=1.0)
    assert link.told[-1] == ev.LinkFree(1) and not link.downloading
    link.publish(1, now=1.0)
    assert link.downloading == [1]


def test_pushes_are_admitted_as_memory_allows_and_a_stalled_one_holds_none():
    link, offers = Link(), []
    for peer in link.peers:
        offers.append(peer.channel.receive(m.Gradients(1, payload=m.Payload([], LEAST_STAGING, transfer=0)), None))
        link.schedule.uploading(peer, offers[-1], 0.0)

    def admitted(now):
        link.schedule.advance(now)
        return sum(offer.bucket is not None for offer in offers)

    assert admitted(0.0) == 1
    link.schedule.consumed(offers[0])
    assert admitted(0.1) == admitted(0.2) == 2
    assert admitted(0.2 + STALLED) == 3


def test_only_a_few_copies_for_workers_that_asked_are_under_way_at_once(monkeypatch):
    monkeypatch.setattr("paramserver.server.link_schedule.DOWNLOADS", 2)
    monkeypatch.setattr("paramserver.server.link_schedule.LEAST_DOWNLOADING", SIZE)
    link = Link()
    link.schedule.capacity = 100 * SIZE
    for id, peer in enumerate(link.peers):
        link.schedule.ask(peer)
        link.schedule.advance(id)
        if ev.LinkFree(id) in link.told:
            link.publish(id, now=id)
    assert link.downloading == [0, 1]
    link.finish(0, now=100.0)
    assert link.told[-1] == ev.LinkFree(2)

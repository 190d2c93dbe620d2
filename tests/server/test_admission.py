"""Tokens, versions, mismatched scripts, and peers that break the protocol."""

import contextlib
import os
import socket

import msgpack
import pytest
import torch
import zmq
from torch import nn
from torch.utils.data import DataLoader, random_split

from paramserver.protocol import limits, wire
from paramserver.protocol import messages as m
from paramserver.protocol.tensors import buckets
from paramserver.protocol.tensors.buckets import SET, Item
from paramserver.protocol.tensors.model import ModelTensors
from paramserver.protocol.transport import sockets
from paramserver.protocol.transport.addresses import server_address
from paramserver.protocol.transport.keys import Keys
from tests.cases import Momentum, assert_matches_reference
from tests.harness import DEADLINE, TOKEN


class Named(Momentum):
    names = ("a", "b")

    def make_model(self):
        layers = {"a": nn.Linear(6, 6), "b": nn.Linear(6, 6), "c": nn.Linear(6, 6)}
        return nn.ModuleDict({name: layers[name] for name in self.names}).double()

    def make_loader(self):
        generator = torch.Generator().manual_seed(self.split_seed)
        return DataLoader(random_split(self.make_dataset(), [0.9, 0.1], generator)[0], self.batch_size, shuffle=True)

    split_seed = 0

    def loss(self, x, y):
        return nn.functional.cross_entropy(self.model.b(self.model.a(x).tanh()), y)


class Swapped(Named):
    names = ("b", "a")


class ExtraLayer(Named):
    names = ("a", "b", "c")


class WrongWidth(Named):
    def make_model(self):
        return nn.ModuleDict({"a": nn.Linear(6, 6), "b": nn.Linear(6, 3)}).double()


class WrongDtype(Named):
    def make_model(self):
        return super().make_model().float()


class MoreData(Named):
    samples = 100


class OtherSplit(Named):
    split_seed = 1


def test_workers_that_differ_are_refused_with_the_difference_and_the_run_goes_on(lab):
    server = lab.server(*Named.argv())
    for case, difference in {
        ExtraLayer: "c.bias exists on the worker but not on the server",
        WrongWidth: "b.bias is (3,) on the worker and (6,) on the server",
        WrongDtype: "a.bias is float32 on the worker and float64 on the server",
        MoreData: "the dataset's length is 90 on the worker and 46 on the server",
        OtherSplit: "give random_split a generator",
    }.items():
        assert difference in lab.worker(server, *case.argv()).fail()
        assert difference in server.output
    stranger = lab.start("paramserver", "worker", "--server", server.address, "--token", "wrong", *Named.argv())
    assert "does not accept this token" in stranger.fail(60)
    lab.worker(server, *Swapped.argv()).finish()
    server.finish()
    assert_matches_reference(lab, Named)


class Peer:
    """Speaks to the test's own server with no worker behind it."""

    def __init__(self, context, server, keys):
        self.socket, _ = sockets.dial(context, server_address(server.address), keys)

    def send(self, message, data=None):
        self.socket.send(message) if isinstance(message, bytes) else sockets.send(self.socket, None, message, data)

    def expect(self, kind):
        while True:
            assert self.socket.poll(DEADLINE * 1000), f"no {kind.__name__} came"
            message, _ = sockets.read(self.socket.recv_multipart(copy=False))
            if isinstance(message, kind):
                return message
            assert not isinstance(message, m.Refusal | m.Orders), message

    def hello(self, name="peer"):
        manifest = ModelTensors(Momentum().model).manifest
        self.send(m.Hello(m.VERSION, "0", "0", name, os.urandom(16), manifest))
        return self

    def lease(self):
        self.hello().send(m.Ready(self.expect(m.LoopOpened).position, None, 0))
        return self.expect(m.Orders).lease


@pytest.fixture
def peers():
    context, keys = sockets.Context(), Keys.from_token(TOKEN)
    yield lambda server, keys=keys: Peer(context, server, keys)
    context.destroy(0)


def finish_training(lab, server):
    lab.worker(server, *Momentum.argv()).finish()
    server.finish()
    assert_matches_reference(lab, Momentum)


def test_another_protocol_is_refused_with_both_versions(lab, peers):
    server = lab.server(*Momentum.argv())
    peer = peers(server)
    peer.send(msgpack.packb({"type": "hello", "protocol": 99, "new": "fields"}))
    assert f"protocol 99 and the server speaks protocol {m.VERSION}" in peer.expect(m.Refusal).reason
    finish_training(lab, server)


def test_without_the_whole_of_the_token_nothing_comes_back(lab, peers):
    server = lab.server(*Momentum.argv())
    right, wrong = Keys.from_token(TOKEN), Keys.from_token("wrong")
    only_the_servers_key = Keys(b"", right.server_public, wrong.worker_secret, wrong.worker_public)
    strangers = [peers(server, keys) for keys in (wrong, only_the_servers_key)]
    for stranger in strangers:
        with contextlib.suppress(zmq.Again):
            stranger.hello()
    with socket.create_connection(server_address(server.address)) as plain, contextlib.suppress(OSError):
        plain.sendall(b"GET / HTTP/1.1\r\n\r\n" * 1000)
    finish_training(lab, server)
    assert not any(stranger.socket.poll(0) for stranger in strangers)
    assert server.output.count("joined") == 1


def test_bad_messages_are_refused_and_training_goes_on(lab, peers):
    server = lab.server(*Momentum.argv())
    push = m.Answer(0, totals=m.TurnTotals(1.0, 1))
    for header, reason in [
        (wire.encode(push)[:-3], "malformed"),
        (b"\x91" * 2000 + b"\x00", "nested deeper"),
        (wire.encode(push), "an answer to no lease"),
        (wire.encode(m.Cancel(1)), "not a worker's to send"),
    ]:
        peer = peers(server).hello()
        peer.send(header)
        assert reason in peer.expect(m.Refusal).reason
    greedy = peers(server)
    greedy.send(m.Gradients(greedy.lease(), payload=m.Payload([], 1 << 40, transfer=0)))
    assert "over this model's limit" in greedy.expect(m.Refusal).reason
    finish_training(lab, server)


def payload(entry, size):
    return m.Payload([entry], size), memoryview(bytes(size))


def packed(*items):
    bucket = buckets.pack(items)
    return m.Payload(bucket.entries, len(bucket.data)), bucket.data


GOOD = Item(0, SET, (torch.ones(16, dtype=torch.float64),))


@pytest.mark.parametrize(
    ("payload", "reason"),
    [
        (payload(m.ManifestEntry(0, SET, (m.DenseArray("float64", (16,)),)), 64), "its bytes do not fill"),
        (packed(GOOD, Item(1, SET, (torch.ones(3, dtype=torch.float64),))), "not the model's"),
        (packed(GOOD, Item(1, "int8", (torch.ones(3),))), "int8 form"),
        (packed(GOOD, GOOD), "repeated"),
    ],
)
def test_a_bad_push_is_refused_whole(lab, peers, payload, reason):
    server = lab.server(*Momentum.argv())
    peer = peers(server)
    peer.send(m.Gradients(lease := peer.lease(), payload=payload[0]), payload[1])
    peer.send(m.Answer(lease, buckets=1, totals=m.TurnTotals(12.0, 12)))
    assert reason in server.wait_for(r'from worker 0 \("peer"\) was refused.*\n')[0]
    peer.send(m.Goodbye())
    finish_training(lab, server)


class FewWorkers(Momentum):
    def __init__(self):
        super().__init__()
        limits.WORKERS = 2


def test_past_the_limit_on_workers_one_more_is_refused(lab, peers):
    server = lab.server(*FewWorkers.argv())
    admitted = [peers(server).hello("\x1b[2J\x07" + "x" * 500) for _ in range(2)]
    for peer in admitted:
        peer.expect(m.Welcome)
    assert "limit" in peers(server).hello().expect(m.Refusal).reason
    admitted[0].send(m.Goodbye("\x1b]0;title\x07"))
    server.wait_for("failed with")
    finish_training(lab, server)
    assert "\x1b" not in server.output and "\x07" not in server.output and "x" * 100 not in server.output

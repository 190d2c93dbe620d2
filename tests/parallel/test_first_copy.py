"""A target's first copy goes in slices from the live tensors, which the script may change meanwhile."""

from unittest import mock

import pytest
import torch
from torch import nn

from paramserver.parallel import first_copy
from paramserver.parallel.loading import Loader
from paramserver.parallel.replicas import Replicas
from paramserver.server.publisher import Publisher
from paramserver.shares.program import Program
from tests.parallel.in_memory import Cluster


@pytest.mark.parametrize("changed_after", [None, 1, 3, 6])
def test_a_worker_ends_up_with_the_servers_values(monkeypatch, changed_after):
    monkeypatch.setattr(first_copy, "STEP", 4096)
    torch.manual_seed(0)
    engine, table, sent = Cluster(workers=1), nn.Embedding(256, 16, dtype=torch.float64), []
    table.requires_grad_(False)
    bucket_of = Publisher.bucket_of

    def noted(self, items, **how):
        sent.append(sum(item.parts[-1].nbytes for item in items))
        if len(sent) == changed_after:
            table.weight.data[[0, -1]] += 1
        return bucket_of(self, items, **how)

    monkeypatch.setattr(Publisher, "bucket_of", noted)
    model, ids = engine.parallel(table), torch.tensor([0, 255] * 6)
    for _ in range(2):
        assert torch.equal(model(ids), table.weight[ids])
    assert engine.records == [None, None] and not engine.aside
    assert max(sent[:8]) == 4096
    [held] = engine.held().tensors.values()
    assert torch.equal(held, table.weight)


def test_a_worker_gets_its_buckets_for_its_own_target_beside_another_with_the_same_tensors(monkeypatch):
    monkeypatch.setattr(first_copy, "STEP", 4096)
    peers = {number: mock.Mock(id=number, gone=False, remote=True, caches=False, answers=0) for number in range(2)}
    replicas, tensors, errands = Replicas(mock.Mock(), peers), {0: torch.randn(8192)}, []

    def send(receivers, program, brief, then):
        errands.extend((peer, program.target, then) for peer in receivers)

    loader = Loader(mock.Mock(peers=peers), replicas, send, None)
    for number, peer in peers.items():
        replicas.publish(program := Program(number, "a target", b"code", tensors, {}), None)
        loader.begin(peer, program)
    for peer, target, then in errands:
        assert target == peer.id
        then(peer, None)
    assert not any(replicas.holdings.lacking(number, tensors) for number in peers)


def test_a_worker_that_falls_silent_does_not_hold_up_the_first_copy_of_another(monkeypatch):
    monkeypatch.setattr(first_copy, "STEP", 4096)
    alike = {"gone": False, "remote": True, "caches": False, "answers": 0, "rate": 1e8, "silent": False}
    peers = {number: mock.Mock(id=number, **alike) for number in range(2)}
    replicas, tensors, errands = Replicas(mock.Mock(), peers), {0: torch.randn(32768)}, []
    host = mock.Mock(peers=peers)
    host.listener.chains.ready = None
    loader = Loader(host, replicas, lambda to, program, brief, then: errands.extend((each, then) for each in to), None)
    replicas.publish(program := Program(0, "a target", b"code", tensors, {}), None)
    for peer in peers.values():
        loader.begin(peer, program)
    errands.pop(1)[1](peers[1], None)

    def first_answers():
        while errand := next((each for each in errands if each[0] is peers[0]), None):
            errands.remove(errand)
            errand[1](peers[0], None)

    first_answers()
    assert replicas.holdings.lacking(0, tensors), "it waits for a worker that is only behind"
    peers[1].silent = True
    loader.reconsider(peers[1])
    first_answers()
    assert not replicas.holdings.lacking(0, tensors)

"""Whatever a worker has missed, after its next bucket it holds exactly what the server takes it to hold."""

from itertools import count

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from paramserver.checkpoint import snapshot
from paramserver.loops.checks import checked_state
from paramserver.loops.publishing import ModelPublisher
from paramserver.protocol.tensors import buckets, numerics
from paramserver.protocol.tensors.model import ModelTensors
from paramserver.server.publisher import LONGEST_HISTORY, Publisher
from paramserver.server.updates import LookAheadRule, OuterRule, PublishedRule
from paramserver.worker.loops.replica import Replica
from paramserver.worker.weights import WeightLoader
from tests.protocol.properties import seeded

IDS = count()


def make_model():
    parts = {"wide": nn.Linear(96, 80), "table": nn.Embedding(50, 48, sparse=True), "frozen": nn.Linear(8, 8)}
    parts["frozen"].requires_grad_(False)
    return nn.ModuleDict(parts)


class Server:
    def __init__(self, step_type, codec, saved=None):
        model = make_model()
        self.store = checked_state(model, torch.optim.SGD(model.parameters(), lr=0.1), None, None, None)
        if saved:
            snapshot.restore(self.store, saved, arrived=False)
        self.step = step_type(self.store)
        self.publisher = ModelPublisher(self.store, self.step)
        self.publisher.resume()
        self.publisher.use_codec(codec)

    def update(self, leave_out=None):
        means = {}
        for index in self.store.trained() - {leave_out}:
            means[index] = torch.randn_like(self.store.model[index])
            if "table" in self.store.model.manifest[index].name:
                means[index] = (means[index] * (torch.rand(50, 1) < 0.1)).to_sparse(1)
        self.publisher.before_update(means)
        self.publisher.after_update(self.step.apply(means, look_ahead=leave_out is None))
        self.store.version += 1

    def edit(self, index):
        self.publisher.pause()
        self.store.model[index].detach().add_(1)
        self.publisher.resume()
        assert torch.equal(self.publisher.held(index), self.store.model[index])


class Worker:
    def __init__(self):
        self.replica, self.id = Replica(ModelTensors(make_model())), next(IDS)

    def pull(self, server, packs=False):
        self.got = [each.bucket for each in server.publisher.weights_for(self.id, packs=packs)]
        self.replica.load(self.got)
        for index in range(len(self.replica.model)):
            assert numerics.digest(self.replica.model[index]) == numerics.digest(server.publisher.held(index))
        return sum(len(bucket.data) for bucket in self.got)


CODECS = [None, "bf16", "fp16", "int8", "int4", "lowrank:2"]
HAPPENINGS = st.tuples(
    st.sampled_from(
        ["update"] * 4 + ["pull"] * 4 + ["unpacked", "partial", "many", "edit", "replace", "switch", "restart"]
    ),
    st.integers(0, 4),
)


@pytest.mark.parametrize("step_type", [PublishedRule, LookAheadRule, OuterRule])
@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(st.sampled_from(CODECS), st.lists(HAPPENINGS, min_size=5, max_size=25))
def test_the_mirror_equals_each_workers_weights_after_any_faults(step_type, codec, happenings):
    torch.manual_seed(0)
    server, workers = Server(step_type, codec), [Worker() for _ in range(5)]
    for what, which in happenings:
        if what in ("update", "many"):
            for _ in range(1 if what == "update" else LONGEST_HISTORY - 2 + which):
                server.update()
        elif what == "partial":
            server.update(leave_out=which)
        elif what == "pull":
            workers[which].pull(server, packs=which > 0)
        elif what == "unpacked":
            workers[which].pull(server)
        elif what == "edit":
            server.edit(which)
        elif what == "replace":
            workers[which] = Worker()
        elif what == "switch":
            server.publisher.use_codec(codec := CODECS[which])
        else:
            server.publisher.settle()
            mirror = dict(server.store.extras.get("mirror", {}))
            server = Server(step_type, codec, snapshot.capture(server.store, copy_weights=True))
            assert all(torch.equal(server.publisher.held(index), kept) for index, kept in mirror.items())
            for worker in workers:
                server.publisher.declared(worker.id, worker.replica.digests(server.store.frozen()).items())
    for worker in workers:
        worker.pull(server)


def test_a_worker_that_keeps_up_gets_only_the_compressed_differences():
    server, worker = Server(PublishedRule, "lowrank:2"), Worker()
    whole = worker.pull(server)
    server.update()
    assert worker.pull(server) < whole / 10
    assert worker.pull(server) == 0


def test_a_worker_that_keeps_up_gets_exact_differences_whatever_its_script_does_to_its_weights():
    server, worker = Server(PublishedRule, None), Worker()
    for _ in range(2):
        worker.pull(server, packs=True)
        server.update()
    worker.replica.model.model["wide"].weight.data.mul_(2)
    worker.pull(server, packs=True)
    assert {entry.form for entry in worker.got[0].entries} == {buckets.DIFFERENCE, buckets.ROWS}


@seeded
@given(st.lists(st.sampled_from([0, 1, 2, "change", "change", "settle"]), min_size=20, max_size=60))
def test_differences_stay_exact_whoever_asks_in_whatever_order(happenings):
    served = {key: torch.arange(8.0) + key for key in range(3)}
    publisher = Publisher(served.get)
    workers = [(WeightLoader(), {key: torch.empty(8) for key in served}) for _ in range(3)]
    for what in happenings:
        if what == "change":
            for tensor in served.values():
                tensor.mul_(-1.1)
            publisher.publish(dict.fromkeys(served))
        elif what == "settle":
            publisher.settle()
        else:
            loader, held = workers[what]
            for each in publisher.buckets_for(what, served, packs=True, least=32 * what):
                for item in buckets.unpack(each.bucket):
                    loader.load(item, held[item.tensor])
            assert all(torch.equal(held[key], tensor) for key, tensor in served.items())

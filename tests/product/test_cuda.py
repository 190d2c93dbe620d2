"""GPUs. The tests that need one skip without it, in CI too. The others stand in for it."""

import os
import subprocess
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from paramserver.core.cost import Links
from paramserver.launch import context
from paramserver.protocol.codecs import coding
from paramserver.protocol.messages import Push
from paramserver.protocol.tensors import buckets, devices
from paramserver.protocol.tensors.buckets import ROWS, SET, Item
from paramserver.protocol.transport.addresses import Address
from paramserver.server.compression import Compression, UpdateCost
from paramserver.settings import Settings
from paramserver.worker.gradients import GradientPush
from paramserver.worker.pushing import Pusher
from tests import cases
from tests.cases import Case, Large, assert_matches_reference
from tests.harness import LINUX
from tests.systems import jobs

needs_fork = pytest.mark.skipif(not LINUX, reason="only forked processes are given the simulated device")


@pytest.mark.parametrize(
    ("count", "visible", "expected"),
    [
        (0, None, [None, None, None]),
        (1, "3", ["3", "3", "3"]),
        (2, None, ["0", "1", "0"]),
        (3, "5, 2,GPU-8f6d", ["5", "2", "GPU-8f6d"]),
        (2, "1,0,-1,2", ["1", "0", "1"]),
    ],
)
def test_workers_on_one_machine_each_see_their_own_gpu(monkeypatch, count, visible, expected):
    given = []
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    monkeypatch.setattr(subprocess, "Popen", lambda *_, env, **__: given.append(env.get("CUDA_VISIBLE_DEVICES")))
    started = context.Launch("run", {}, ["train.py"], environment={"CUDA_VISIBLE_DEVICES": visible} if visible else {})
    started.start_workers(context.ServerInfo(Settings(workers=3), Address("127.0.0.1", 1), "token", lambda: 0))
    assert given == expected


def test_they_keep_to_the_gpus_that_the_script_has_chosen(monkeypatch):
    given, started = [], context.Launch("run", {}, ["train.py"], environment={})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(subprocess, "Popen", lambda *_, env, **__: given.append(env["CUDA_VISIBLE_DEVICES"]))
    started.start_workers(context.ServerInfo(Settings(workers=2), Address("127.0.0.1", 1), "key", lambda: 0, True))
    assert given == ["6", "4"]


def test_the_scripts_default_device_does_not_reach_what_stays_in_main_memory():
    table, indices, values = torch.zeros(4, 2), torch.tensor([[3]]), torch.ones(1, 2)
    bucket = buckets.pack([Item(0, ROWS, (indices, values)), Item(1, SET, (torch.empty(0),))])
    with torch.device("meta"):
        rows, empty = buckets.unpack(bucket)
        assert buckets.rows(rows, table)[0].equal(indices) and empty.parts[0].is_cpu
        compression = Compression("auto", local=False)
        compression.choose(UpdateCost([((256, 256), torch.float32)], 0.001, Links(2, 1e5, 1e5)))
    assert compression.name == "lowrank"


class OnDevice(Case):
    """Each process puts the model where DEVICE says."""

    def make_optimizers(self):
        self.device = os.environ.get("DEVICE", "cpu")
        self.model.to(self.device)
        return super().make_optimizers()

    def loss(self, x, y):
        return super().loss(x.to(self.device), y.to(self.device))

    def after_epoch(self, epoch):
        if epoch + 1 == self.epochs:
            self.model.cpu()


class Dense(OnDevice, Large):
    pass


class Wide(OnDevice):
    """Its matrices are large enough to be compressed, and it has enough steps to learn."""

    samples, batch_size, width = 480, 24, 256


class Sparse(OnDevice):
    clip_norm = None

    def make_model(self):
        return nn.Sequential(nn.EmbeddingBag(500, 8, sparse=True), nn.Linear(8, 3)).double()

    def make_optimizers(self):
        super().make_optimizers()
        return [torch.optim.SGD(self.model.parameters(), lr=0.5)]

    def make_dataset(self):
        words = torch.randint(500, (self.samples, 4))
        return TensorDataset(words, words[:, 0] % 3)


def train(lab, case, devices, options=()):
    """The first device is the server's."""
    server = lab.server(*case.argv(), options=["--min-workers", 2, *options], env={"DEVICE": devices[0]})
    for device in devices[1:]:
        lab.worker(server, *case.argv(), env={"DEVICE": device})
    server.finish()


MIXES = [
    pytest.param(("cuda", "cuda", "cpu"), marks=pytest.mark.gpu, id="gpu-server"),
    pytest.param(("cpu", "cuda", "cpu"), marks=pytest.mark.gpu, id="cpu-server"),
    pytest.param(("sim", "sim", "cpu"), marks=needs_fork, id="simulated-server"),
    pytest.param(("cpu", "sim", "cpu"), marks=needs_fork, id="simulated-worker"),
]


@pytest.mark.parametrize("devices", MIXES)
def test_gpus_and_cpus_in_one_run_match_plain_pytorch(lab, devices):
    train(lab, Dense, devices)
    assert_matches_reference(lab, Dense)


@pytest.mark.parametrize("devices", MIXES[:2])
def test_so_they_do_with_sparse_gradients_which_the_simulated_device_lacks(lab, devices):
    train(lab, Sparse, devices)
    assert_matches_reference(lab, Sparse)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("sim", marks=needs_fork)])
def test_a_bare_worker_computes_on_its_own_device(lab, device):
    *options, script = jobs.parallel_script(lab)
    server = lab.parallel_server(script, options=["--min-workers", 2, *options])
    workers = [lab.bare_worker(server, ["--device", each], env={"DEVICE": each}) for each in (device, "cpu")]
    for process in (server, *workers):
        process.finish()
    jobs.assert_spread_and_exact(lab, workers=2)


@pytest.mark.parametrize("devices", MIXES)
@pytest.mark.parametrize("options", ["--mode async --compress int8", "--mode local --local-steps 2 --compress lowrank"])
def test_the_other_modes_learn_on_mixed_devices(lab, options, devices):
    train(lab, Wide, devices, options.split())
    first, *_, last = cases.result(lab)["losses"]
    assert last < first / 2


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_gradients_are_pushed_from_pinned_memory(monkeypatch, device):
    asked, sent, empty = [], [], torch.empty
    if device == "meta":
        monkeypatch.setattr(devices, "stages_in_pinned_memory", lambda each: each.type == "meta")
        monkeypatch.setattr(torch.Tensor, "copy_", lambda slot, _: slot)
    pinning = lambda *size, pin_memory=False, **how: asked.append(pin_memory) or empty(*size, **how)  # noqa: E731
    monkeypatch.setattr(torch, "empty", pinning if device == "meta" else empty)
    link, like = SimpleNamespace(pool=None, send=lambda _, bucket: sent.append(bucket)), empty(300, 70)
    GradientPush(link, 1, Push(layout=[[0]]), lambda _: like, Pusher()).emit(0, torch.ones(300, 70, device=device))
    assert any(asked) if device == "meta" else buckets.unpack(sent[0])[0].parts[0].is_pinned()


@pytest.mark.gpu
def test_tensors_leave_a_gpu_through_pinned_memory():
    sent = torch.randn(300, 70, device="cuda").t()
    bucket = buckets.pack([Item(0, SET, (sent,))])
    (staged,) = buckets.unpack(bucket)[0].parts
    assert staged.is_pinned()
    assert buckets.to_device(staged, sent.device).equal(sent)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["highest", "medium"])
@pytest.mark.parametrize("spec", ["bf16", "int8", "int4", "lowrank:16"])
def test_a_compressed_update_gives_a_gpu_the_bits_that_it_gives_a_cpu(spec, precision):
    generator = torch.Generator().manual_seed(0)
    weights, change = (torch.randn(512, 300, generator=generator) for _ in range(2))
    on_gpu, before = weights.cuda(), torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(precision)
    try:
        encoded = coding.encode(spec, change.cuda(), {})
        coding.add_to(on_gpu, encoded)
    finally:
        torch.set_float32_matmul_precision(before)
    coding.add_to(weights, encoded)
    assert on_gpu.cpu().equal(weights)

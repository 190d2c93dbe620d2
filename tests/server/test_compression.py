"""The codecs, in real runs."""

import pytest
import torch
from torch import nn

from tests import cases
from tests.cases import Case
from tests.scripts import join_case, play, train

# Compression


class Wide(Case):
    epochs, samples, batch_size, clip_norm = 4, 256, 64, None

    def make_model(self):
        layers = [nn.Linear(6, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 3)]
        return nn.Sequential(*layers).double()

    def make_optimizers(self):
        return [torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.5)]

    def vector(self, weights):
        return torch.cat([weight.flatten() for weight in weights.values()])


@pytest.mark.parametrize(
    ("codec", "bytes_each", "error"),
    [("bf16", 2, 0.01), ("fp16", 2, 0.01), ("int8", 1, 0.01), ("int4", 0.6, 0.05), ("lowrank:4", 0.3, 0.2)],
)
def test_each_codec_saves_bytes_both_ways_and_stays_near_the_exact_weights(lab, lan, codec, bytes_each, error):
    network = lan(3)
    train(lab, Wide, lan=network, options=["--compress", codec])
    case = Wide()
    start, exact = case.vector(case.model.state_dict()), case.vector(cases.reference(Wide)["weights"])
    assert 0 < (case.vector(cases.result(lab)["weights"]) - exact).norm() < error * (exact - start).norm()
    sent, received = network.hosts[0].bytes()
    compressed = 2 * 16 * len(start) * bytes_each
    assert received < 1.5 * compressed
    assert sent < 1.5 * compressed + 2 * start.nbytes


@pytest.mark.parametrize("mode", ["async", "local"])
def test_compression_works_in_the_other_modes(lab, mode):
    train(lab, Wide, options=["--mode", mode, "--compress", "int4"])
    losses = cases.result(lab)["losses"]
    assert losses[-1] < losses[0] / 2


def freezing_under_compression():
    case = Wide()
    run = join_case(case)
    for epoch in run.epochs(2):
        if run.is_server:
            case.model[2].requires_grad_(epoch == 0)
        for batch in run.batches(case.loader):
            run.step(**case.backward(batch), held=case.model[2].weight.square().sum())
    return run.metrics["held"], case.model[2].weight.square().sum().item()


def test_workers_get_a_newly_frozen_tensor_exactly(lab):
    held, canonical = play(lab, freezing_under_compression, workers=1, options=["--compress", "lowrank:1"])
    assert held == pytest.approx(canonical, rel=1e-13)


def chosen_codec():
    case = Wide()
    run = join_case(case)
    for batch in run.batches(case.loader):
        run.step(**case.backward(batch))
    return run._status()["compress"], case.model.state_dict()


class OneEpoch(Wide):
    epochs = 1


def test_auto_compresses_on_a_slow_link(lab, lan):
    codec, _ = play(lab, chosen_codec, workers=1, lan=lan(2, "20mbit"), options=["--compress", "auto"])
    assert codec != "none"
    assert f"--compress auto chose {codec}" in lab.processes[0].output


def test_auto_stays_exact_through_shared_memory(lab):
    codec, weights = play(lab, chosen_codec, options=["--compress", "auto"])
    assert codec == "none"
    torch.testing.assert_close(weights, cases.reference(OneEpoch)["weights"], rtol=0, atol=1e-9)

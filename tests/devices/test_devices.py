"""A second device as the server's, the workers', and both: the simulated one, and CUDA where there is a GPU."""

import copy
import json

import pytest
import torch
from torch import nn

import paramserver
from paramserver.launch.torchrun import Torchrun
from paramserver.protocol.tensors import devices
from paramserver.shares.bounds import Bounds
from tests.harness import ROOT
from tests.parallel.comparing import mlp
from tests.parallel.in_memory import Cluster
from tests.parallel.test_with_workers import ENVIRONMENT


@pytest.mark.parametrize("device", ["sim", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("where", ["server", "workers", "both"])
def test_the_comparisons_hold(lab, device, where):
    placed = ["cpu" if where == "workers" else device, "cpu" if where == "server" else device]
    lab.start("python", ROOT / "tests/devices/cases.py", *placed, env=ENVIRONMENT, exec=True).finish()
    faults = json.loads((lab.folder / "faults.json").read_text())
    assert len(faults) > 10 and not any(faults.values()), "\n".join(filter(None, faults.values()))


def test_results_are_compared_without_tf32_which_is_then_as_it_was():
    before = devices.Precision.now()
    assert any(before.tf32)
    with devices.full_precision(torch.device("cuda")):
        assert not any(devices.Precision.now().tf32)
    assert devices.Precision.now() == before


def test_an_index_from_the_end_is_in_range_only_where_torch_takes_one():
    x, last = torch.zeros(3), torch.tensor([-1])
    with Bounds():
        assert x.index_fill(0, last, 1.0).tolist() == [0, 0, 1]
        for beyond in (lambda: x.index_fill(0, 4 * last, 1.0), lambda: x.index_select(0, last)):
            with pytest.raises(IndexError, match="out of range for a size of 3"):
                beyond()


@pytest.mark.parametrize("alone", [False, True])
def test_a_replica_as_data_parallel_makes_it_computes_with_its_own_weights(alone):
    model, x = (paramserver if alone else Cluster()).parallel(mlp()), torch.randn(8, 6)
    other, replica = copy.deepcopy(model).apply(lambda each: getattr(each, "reset_parameters", list)()), {}
    for (name, module), weights in zip(model.named_modules(), other.modules(), strict=True):
        replica[name] = module._replicate_for_data_parallel()
        for key, parameter in weights.named_parameters(recurse=False):
            setattr(replica[name], key, parameter.detach())
        if name:
            setattr(replica[""], name, replica[name])
    assert isinstance(replica[""], nn.Sequential) and replica[""](x).equal(other(x)) and not other(x).equal(model(x))


def test_a_process_that_lightning_starts_for_a_second_gpu_is_no_rank(monkeypatch):
    for name, value in {"WORLD_SIZE": 2, "LOCAL_RANK": 1, "NODE_RANK": 0, "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, str(value))
    assert not Torchrun.present()
    monkeypatch.setenv("RANK", "1")
    assert Torchrun.present()

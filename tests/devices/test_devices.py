"""A second device as the server's, the workers', and both: the simulated one, and CUDA where there is a GPU."""

import copy
import json
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import paramserver
from paramserver.launch.torchrun import Torchrun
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


SWITCHES = """
    import sys, torch
    from paramserver.protocol.tensors import devices

    backends, matmul_precision = torch.backends, torch.get_float32_matmul_precision

    def readings():
        for each in ("backends.cudnn.allow_tf32", "backends.cuda.matmul.allow_tf32", "matmul_precision()"):
            try:
                yield eval(each)
            except RuntimeError:
                yield None

    if sys.argv[1] == "worker":
        of_the_script, readable = torch.load("sent.pt", weights_only=False)
        of_the_script.apply()
    else:
        exec(sys.argv[1])
        torch.save((of_the_script := devices.Precision.now(), readable := list(readings())), "sent.pt")
    with devices.full_precision(torch.device("cuda")):
        assert not {True, "tf32", "bf16", "high", "medium"} & set(devices.Precision.now().float32)
        assert all(now is not None for now, was in zip(readings(), readable) if was is not None)
    assert (devices.Precision.now(), list(readings())) == (of_the_script, readable)
"""


@pytest.mark.parametrize(
    "setting",
    [
        "pass",
        "torch.set_float32_matmul_precision('medium')",
        "backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32 = True, False",
        "backends.cuda.matmul.fp32_precision, backends.cudnn.rnn.fp32_precision = 'tf32', 'ieee'",
        "backends.fp32_precision = 'tf32'",
    ],
)
def test_tf32_travels_is_off_for_comparisons_and_can_be_read_as_the_script_reads_it(lab, setting):
    if "fp32_precision" in setting and not hasattr(torch.backends.cudnn, "conv"):
        pytest.skip("needs torch 2.9")
    for argument in (setting, "worker"):
        lab.start("python", lab.script(SWITCHES), argument).finish()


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


@pytest.mark.gpu
def test_tf32_in_convolutions_sets_no_worker_aside():
    engine, layers = (
        Cluster(1, "cuda"),
        [each for _ in range(8) for each in (nn.Conv2d(64, 64, 3, padding=1), nn.ReLU())],
    )
    model = engine.parallel(nn.Sequential(*layers).cuda())
    for _ in range(3):
        model(torch.randn(16, 64, 16, 16, device="cuda")).square().mean().backward()
    assert engine.records == [None] * 3 and not engine.aside


@pytest.mark.gpu
def test_data_parallel_gives_the_gradients_of_the_plain_model():
    plain, x = mlp().double().cuda(), torch.randn(8, 6).double().cuda()
    model = Cluster(1, "cuda").parallel(copy.deepcopy(plain))
    for each in (plain, nn.DataParallel(model, [0, torch.cuda.device_count() - 1])):
        each(x).square().mean().backward()
    torch.testing.assert_close(*([weight.grad for weight in each.parameters()] for each in (model, plain)))


@pytest.mark.gpu
def test_lightning_trains_on_all_the_gpus_that_it_finds(lab):
    pytest.importorskip("lightning")
    script = lab.script("""
        import lightning, torch, paramserver

        class Net(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = torch.nn.Linear(4, 1)

            def training_step(self, x, _):
                return self.net(x).square().mean()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)

        trainer = lightning.Trainer(max_epochs=1, logger=False, enable_checkpointing=False)
        trainer.fit(paramserver.parallel(Net()), torch.utils.data.DataLoader(torch.randn(64, 4), 8))
        print("steps:", trainer.global_step)
    """)
    assert "steps: " in lab.start("python", script, exec=True).finish()


@pytest.mark.parametrize(
    ("device", "sooner", "advice"),
    [("cuda", None, "has a GPU"), ("cpu", 9.0, "about 9 times as quickly"), ("cpu", None, None), ("cuda", 1.2, None)],
)
def test_the_log_says_once_to_run_the_script_on_a_far_quicker_machine(said, device, sooner, advice):
    engine = Cluster(1)
    engine.workforce.has_workers()
    [peer] = engine.host.peers.values()
    peer.device, untried = device, [SimpleNamespace(worker=peer.id, samples=0)] * (sooner is None)
    planner = SimpleNamespace(notices=untried, sooner_on=lambda *_: sooner)
    for _ in range(2):
        engine.workforce._dispatcher._advise_moving(planner, SimpleNamespace(accelerators=set()), None, [peer])
    assert [advice in line for line in said if "Run the script on that machine" in line] == [True] * bool(advice)

"""Real processes, of which some have a second device: the simulated one, and CUDA where there is a GPU."""

import pytest
import torch

from tests.cases import result
from tests.harness import LINUX
from tests.systems import jobs

DEVICES = [
    pytest.param("sim", marks=pytest.mark.skipif(not LINUX, reason="needs fork")),
    pytest.param("cuda", marks=pytest.mark.gpu),
]

TRAINS = """
    import copy, os, sys, torch, paramserver
    from torch import nn

    device, last = sys.argv[1], int(sys.argv[2])
    torch.manual_seed(0)
    x = torch.randn(240, 32, dtype=torch.float64)
    data = torch.utils.data.TensorDataset(x, x[:, :3].argmax(1))
    original = nn.Sequential(nn.Linear(32, 256), nn.Tanh(), nn.Linear(256, 3)).double().to(device)

    def trained(model, spread):
        optimizer, losses = torch.optim.Adam(model.parameters(), 0.01), []
        run = paramserver.join(paramserver.parallel(model), optimizer, run_dir="run") if spread else None
        loader = torch.utils.data.DataLoader(data, 60)
        for epoch in run.epochs(4) if run else range(4):
            if run and epoch == last:
                raise SystemExit(3)
            for x, y in run.batches(loader) if run else loader:
                losses.append((loss := nn.functional.cross_entropy(model(x.to(device)), y.to(device))).item())
                loss.backward()
                run.step(loss) if run else (optimizer.step(), optimizer.zero_grad())
        return {name: each.cpu() for name, each in model.state_dict().items()}, losses

    torch.save({"plain": trained(copy.deepcopy(original), False), "parallel": trained(original, True)}, "result.pt")
"""


def spread(lab, servers, workers, *, last=9, options=()):
    options = ["--min-workers", 1, "--shares", "even", *options]
    server = lab.parallel_server(lab.script(TRAINS), servers, last, options=options, env={"DEVICE": servers})
    lab.bare_worker(server, ["--device", workers], env={"DEVICE": workers})
    assert server.wait() == (3 if last < 4 else 0) and "set aside" not in server.output, server.output
    return server.output


@pytest.mark.parametrize("device", DEVICES)
def test_a_checkpoint_goes_from_the_device_to_the_cpu_and_back(lab, device):
    spread(lab, device, "cpu", last=1)
    spread(lab, "cpu", device, last=2)
    assert "8 of 8 calls spread" in spread(lab, device, device)
    torch.testing.assert_close(result(lab)["parallel"][0], result(lab)["plain"][0], rtol=0, atol=1e-9)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("where", "codec"), [("server", "int8"), ("workers", "lowrank"), ("both", "int4")])
def test_compression_learns_as_one_process_does(lab, device, where, codec):
    placed = "cpu" if where == "workers" else device, "cpu" if where == "server" else device
    assert "16 of 16 calls spread" in spread(lab, *placed, options=["--compress", codec])
    (_, plain), (_, ours) = result(lab)["plain"], result(lab)["parallel"]
    assert ours != plain and ours[-1] < 1.5 * plain[-1] < plain[0] / 2


@pytest.mark.parametrize("device", DEVICES)
def test_a_worker_picks_its_gpu_and_goes_on_with_its_cpu_where_that_fails(lab, device):
    script = lab.script("""
        import os, time, torch, paramserver
        server = os.getpid()

        @paramserver.parallel
        def target(x):
            assert x.is_cpu, "an operation that this device lacks"
            if os.getpid() != server:
                print("computing on the CPU", flush=True)
            return 2 * x

        while not os.path.exists("end"):
            assert target(torch.ones(4)).tolist() == [2] * 4
            time.sleep(0.05)
    """)
    server = lab.parallel_server(script, options=["--min-workers", 1, "--shares", "even"])
    worker = lab.bare_worker(server, env={"DEVICE": device})
    worker.wait_for("computing on the CPU")
    (lab.folder / "end").touch()
    assert "this device lacks" in server.finish() and f"on its CPU instead of {device}" in server.output
    assert "this device lacks" in worker.finish()


@pytest.mark.skipif(not LINUX, reason="needs fork")
def test_a_device_without_float64_is_picked_only_where_the_model_allows(lab):
    *options, script = jobs.parallel_script(lab)
    server = lab.parallel_server(script, options=["--min-workers", 1, *options])
    lab.bare_worker(server, env={"DEVICE": "sim", "SIM_LACKS_FLOAT64": 1})
    assert "float64" in server.finish() and "instead of sim" in server.output
    torch.testing.assert_close(result(lab)["parallel"], result(lab)["plain"], rtol=0, atol=1e-9)


@pytest.mark.parametrize("device", DEVICES)
def test_a_gpu_that_holds_a_part_of_its_share_is_not_lost(lab, device):
    script = lab.script("""
        import copy, os, torch, paramserver
        from torch import nn

        class Hungry(nn.Linear):
            def forward(self, x):
                if os.getpid() != server and x.is_cuda:
                    torch.cuda.set_per_process_memory_fraction(2e9 / torch.cuda.mem_get_info()[1])
                elif os.getpid() != server:
                    getattr(torch, "sim").limit = 2e6
                wide = super().forward(x)[:, :, None].expand(-1, -1, width).tanh()
                return wide.mean(2)

        server, width = os.getpid(), 2_000_000 if torch.cuda.is_available() else 2000
        model, x = Hungry(4, 4).double(), torch.randn(48, 4).double()
        plain = copy.deepcopy(model)
        for each in (plain, paramserver.parallel(model)):
            for _ in range(6):
                each(x).square().mean().backward()
                torch.optim.SGD(each.parameters(), 0.1).step(), each.zero_grad()
        torch.testing.assert_close(model.weight, plain.weight, rtol=0, atol=1e-9)
    """)
    server = lab.parallel_server(script, options=["--min-workers", 1, "--shares", "even"])
    lab.bare_worker(server, env={"DEVICE": device})
    assert "ran out of memory, and now computes" in server.finish() and "set aside" not in server.output

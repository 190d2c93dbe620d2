"""A worker that runs out of memory takes smaller pieces, or else is set aside with that reason. The result is right."""

import os
import pickle
from pathlib import Path
from unittest import mock

import pytest
import torch

from paramserver.shares.executor import Activations, Executor
from paramserver.worker.weights import WeightLoader
from tests.harness import LINUX, require
from tests.parallel.comparing import batches, float64, mlp, plain, seeded, sgd, train
from tests.parallel.in_memory import Cluster

FULL = RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 1048576 bytes.")


@pytest.mark.parametrize("error", [FULL, MemoryError(), torch.OutOfMemoryError("CUDA out of memory.")], ids=repr)
@pytest.mark.parametrize(
    ("owner", "name", "after"),
    [
        (torch, "empty_strided", 0),
        (Executor, "__init__", 0),
        (WeightLoader, "load", 0),
        (WeightLoader, "load", 9),
        (Executor, "forward", 0),
        (Executor, "forward", 2),
        (Activations, "backward", 1),
    ],
)
def test_at_each_point(owner, name, after, error):
    real, calls = getattr(owner, name), []

    def failing(*arguments, **keywords):
        calls.append(name)
        if len(calls) > after:
            raise error
        return real(*arguments, **keywords)

    def run(parallel):
        return train(parallel(mlp()), data=batches(6))

    with float64():
        expected, engine = seeded(run, plain), Cluster(workers=1)
        with mock.patch.object(owner, name, failing):
            found = seeded(run, engine.parallel)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-9)
    [reason] = engine.aside.values()
    assert "ran out of memory" in reason


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize(("normalizes", "calls"), [(False, 1), (False, 3), (True, 1)])
def test_one_that_holds_a_part_of_its_share_goes_on_with_smaller_pieces(engine, said, phase, normalizes, calls):
    owner, held = {"forward": Executor, "backward": Activations}[phase], []
    real = getattr(owner, phase)

    def limited(self, request, *rest, **how):
        pieces = pickle.loads(request.description).pieces if phase == "forward" else self.pieces
        held.append(max(piece[1] for piece in pieces))
        if held[-1] > 4:
            raise FULL
        return real(self, request, *rest, **how)

    def run(parallel):
        model = parallel(torch.nn.Sequential(mlp(), *[torch.nn.BatchNorm1d(3)] * normalizes))
        optimizer = sgd(model)
        for at, (x, y) in enumerate(batches(12, 24), 1):
            torch.nn.functional.cross_entropy(model(x), y).backward()
            if not at % calls:
                optimizer.step(), optimizer.zero_grad()
        return model.state_dict()

    del engine.workers[1]
    with mock.patch.object(owner, phase, limited):
        found = seeded(run, engine.parallel)
    torch.testing.assert_close(found, seeded(run, plain), rtol=0, atol=1e-9)
    assert not engine.aside and engine.records[-4:] == [None] * 4 and max(held) > 4 >= max(held[-4:])
    assert any("ran out of memory, and now computes" in line for line in said)


LARGE = """
    import torch, paramserver

    table = torch.nn.Embedding(600_000, 128).requires_grad_(False)
    model = paramserver.parallel(torch.nn.Sequential(table, torch.nn.Linear(128, 1)))
    for _ in range(3):
        model(torch.arange(8)).sum().backward()
    assert model[1].bias.grad.item() == 24
"""


def test_a_model_that_does_not_fit_in_a_real_process(lab):
    require(LINUX, "it needs prlimit")
    import resource

    server = lab.parallel_server(lab.script(LARGE), options=["--shares", "even", "--min-workers", 2])
    small = lab.bare_worker(server)
    small.wait_for("Joined the run")
    used = int(Path(f"/proc/{small.pid}/statm").read_text().split()[0]) * os.sysconf("SC_PAGE_SIZE")
    resource.prlimit(small.pid, resource.RLIMIT_AS, (used + (150 << 20),) * 2)
    lab.bare_worker(server)
    output = server.finish()
    assert "set aside" in output and "ran out of memory" in output and "3 of 3 calls spread" in output
    assert "lost its connection" not in output and "Traceback" not in small.finish()

"""`Server` and `Worker`, as separate programs."""

import pytest

import paramserver
from tests.cases import Case, assert_matches_reference
from tests.harness import TOKEN, until
from tests.scripts import argv, note, notes


def server_program(mode):
    case = Case()
    settings = {"bind": "127.0.0.1:0", "token": TOKEN, "mode": mode}
    with paramserver.Server(
        case.model, case.optimizers, step_scheduler=case.scheduler, clip_norm=case.clip_norm, **settings
    ) as server:
        note("address", server.address)
        losses = []
        for _ in server.epochs(case.epochs):
            server.serve(case.loader)
            losses.append(server.loss)
        assert (server.version, server.metrics, server.token) == (15, {"one": 1}, TOKEN)
        server.serve(steps=2)
        with pytest.raises(paramserver.Error, match="either"):
            server.serve()
    return {"weights": case.model.state_dict(), "losses": losses}


def worker_program(address, with_optimizer):
    case = Case()
    optimizers = case.optimizers if with_optimizer else None
    with paramserver.Worker(case.model, optimizers, server=address, token=TOKEN) as worker:
        with pytest.raises(paramserver.Error, match=r"Call pull\(\)"):
            worker.push(0)
        while share := worker.pull():
            with pytest.raises(paramserver.Error, match="has had no push"):
                worker.pull()
            note("shares", [share.epoch, share.version])
            if share.version == 15:
                worker.skip()
            else:
                worker.push(**case.backward(case.loader.dataset[share.indices]), one=1)
        assert worker.pull() is None


@pytest.mark.parametrize("mode", ["sync", "hogwild"])
def test_separate_programs_match_plain_pytorch(lab, mode):
    server = lab.start("python", *argv(server_program, mode))
    (address,) = until(lambda: notes(lab, "address"), lambda: server.output)
    if mode == "hogwild":
        assert "Worker(model, optimizer)" in lab.start("python", *argv(worker_program, address, False)).fail()
    lab.start("python", *argv(worker_program, address, mode == "hogwild")).finish()
    server.finish()
    assert_matches_reference(lab, Case)
    assert {(0, 0), (1, 5), (2, 10)} <= set(map(tuple, notes(lab, "shares")))

"""A small run to stop and resume."""

import pytest
import torch

import paramserver
from tests.cases import reference


class Stop(Exception):
    pass


def train(case, folder, *, stop_at=None, stop_after_epoch=None, state=None, **settings):
    """Alone, in this process. Returns each epoch's loss."""
    losses = []
    state = {"losses": losses} if state is None else state
    options = {"step_scheduler": case.scheduler, "clip_norm": case.clip_norm, "state": state, "run_dir": folder}
    with paramserver.join(case.model, case.optimizers, **options, **settings) as run:
        for epoch in run.epochs(case.epochs):
            case.before_epoch(epoch)
            for batch in run.batches(case.loader):
                run.step(**case.backward(batch))
                if run.version == stop_at:
                    raise Stop
            losses.append(run.loss)
            case.after_epoch(epoch)
            if epoch == stop_after_epoch:
                raise Stop
    return losses


def stopped(case, folder, **where):
    with pytest.raises(Stop):
        train(case, folder, **where)


def assert_resumes_exactly(case_type, folder):
    case = case_type()
    losses = train(case, folder)
    expected = reference(case_type)
    torch.testing.assert_close(case.model.state_dict(), expected["weights"], rtol=0, atol=1e-12)
    assert losses == pytest.approx(expected["losses"], abs=1e-12)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("checkpoint*")}

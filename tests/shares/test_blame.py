"""An error of the target makes a call fall back. One of ours is never hidden that way."""

import pytest
import torch

from paramserver.shares import joined_outputs
from tests.parallel.comparing import toy
from tests.parallel.targets import Around


class TooFew(Exception):
    pass


class NeedsAllInBackward(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient.view(48, 3))


def in_forward(self, x):
    if len(x) < 48:
        raise TooFew
    return self.net(x)


@pytest.mark.parametrize("forward", [in_forward, lambda self, x: NeedsAllInBackward.apply(self.net(x))])
def test_a_share_that_raises_leaves_the_call_to_the_server(engine, forward):
    model, (x, _) = engine.parallel(Around(forward)), toy()
    torch.testing.assert_close(model(x), model.forward(x), rtol=0, atol=0)
    [cause] = engine.records
    assert "a share of the batch raised" in cause


def test_a_fault_of_ours_is_raised(engine, monkeypatch):
    monkeypatch.setattr(joined_outputs, "values", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        engine.parallel(torch.sin)(toy()[0])

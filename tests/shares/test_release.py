"""What a call's graph holds after backward: no more than plain PyTorch's."""

import gc
import weakref

import pytest
import torch
from torch import nn

from tests.parallel.comparing import mlp, plain, seeded, toy
from tests.parallel.targets import Around

OUTPUTS = {
    "one": lambda self, x: {"loss": self.net(x).square().mean()},
    "another that is unused": lambda self, x: {"loss": self.net(x).square().mean(), "other": self.net(x + 1)},
    "another that it comes from": lambda self, x: {"logits": (y := self.net(x)), "loss": y.square().mean()},
}


@pytest.mark.parametrize("options", [{}, {"max_share": 8}])
@pytest.mark.parametrize("outputs", OUTPUTS)
def test_a_loss_that_is_kept_does_not_hold_its_batch(engine, outputs, options):
    model, losses, batches = engine.parallel(Around(OUTPUTS[outputs]), **options), [], []
    for _ in range(3):
        x = toy()[0]
        batches.append(weakref.ref(x.untyped_storage()))
        losses.append(model(x)["loss"])
        losses[-1].backward()
    model.zero_grad()
    del x
    gc.collect()
    assert engine.records == [None] * 3
    assert [each() for each in batches] == [None] * 3


@pytest.mark.parametrize("options", [{}, {"max_share": 8}])
def test_a_second_backward_raises_as_torchs_does(engine, options):
    def run(parallel):
        model = parallel(mlp(), **options)
        loss = model(toy()[0]).sum()
        loss.backward(retain_graph=True)
        loss.backward()
        with pytest.raises(RuntimeError, match="backward through the graph a second time"):
            loss.backward()
        return [each.grad for each in model.parameters()]

    torch.testing.assert_close(seeded(run, engine.parallel), seeded(run, plain), rtol=0, atol=1e-12)
    assert engine.records == [None]


def test_outputs_with_graphs_of_their_own_go_backward_one_after_the_other(engine):
    def run(parallel):
        model = parallel(Around(lambda self, x: (self.net(x), self.head(x)), head=nn.Linear(6, 2)))
        for loss in [output.square().sum() for output in model(toy()[0])]:
            loss.backward()
        return [each.grad for each in model.parameters()]

    torch.testing.assert_close(seeded(run, engine.parallel), seeded(run, plain), rtol=0, atol=1e-12)
    assert engine.records == [None]

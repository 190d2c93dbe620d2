"""Forward starts before its weights are all there, and no operation reads one too early."""

import pytest
import torch
from torch import nn

from paramserver.worker.arrival import Arrival
from tests.server.linked import Tied


class Arriving:
    """Each weight is NaN until it is asked for, and they come in the given order."""

    def __init__(self, weights):
        self.weights, self.loaded = dict(enumerate(weights)), 0
        self._values = [weight.detach().clone() for weight in weights]
        for weight in weights:
            weight.data.fill_(torch.nan)
        self.arrival = Arrival(self.weights, self._load_next)

    def _load_next(self):
        self.weights[self.loaded].data.copy_(self._values[self.loaded])
        self.loaded += 1
        return [self.loaded - 1]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("training", [True, False])
def test_tied_and_attention_weights_give_the_plain_result_in_any_order(order, training):
    model, ids = Tied().double().train(training), torch.arange(12).view(4, 3)
    with torch.set_grad_enabled(training):
        expected, arriving = model(ids), Arriving(list(model.parameters())[::order])
        with arriving.arrival.watching():
            torch.testing.assert_close(model(ids), expected, rtol=0, atol=1e-12)
    assert not arriving.arrival.unread


def test_a_layer_computes_before_the_next_ones_weights_are_there():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    arriving = Arriving(list(model.parameters()))
    with arriving.arrival.watching():
        assert model[0](torch.ones(2)).isfinite().all()
    assert arriving.loaded == 2


@pytest.mark.parametrize("read", [lambda t: t.tolist(), lambda t: t.numpy().tolist(), lambda t: [t[0].item()]])
def test_a_read_that_is_no_operation_waits_too(read):
    arriving = Arriving([torch.ones(1)])
    with arriving.arrival.watching():
        assert read(arriving.weights[0]) == [1]


def test_a_weight_that_was_not_seen_to_be_read_is_reported():
    arriving = Arriving([torch.ones(1), torch.ones(1)])
    with arriving.arrival.watching():
        arriving.weights[0].sum()
        arriving.weights[1].data_ptr()
    assert list(arriving.arrival.unread.values()) == [1]

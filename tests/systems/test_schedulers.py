"""What a scheduler calls its state differs between releases of torch."""

import pytest
from torch.optim import lr_scheduler as schedulers
from torch.optim.swa_utils import SWALR

from tests.cases import Case
from tests.checkpoint.runs import assert_resumes_exactly, stopped


class OlderSWALR(SWALR):
    def state_dict(self):
        return {name: value for name, value in vars(self).items() if name != "optimizer"}


MAKERS = {
    "SWALR": lambda optimizer: SWALR(optimizer, 0.01),
    "SWALR as in torch 2.6": lambda optimizer: OlderSWALR(optimizer, 0.01),
    "SWALR after a warm-up": lambda optimizer: schedulers.SequentialLR(
        optimizer, [schedulers.LinearLR(optimizer), SWALR(optimizer, 0.01)], [3]
    ),
    "CyclicLR": lambda optimizer: schedulers.CyclicLR(optimizer, 0.01, 0.1, 3),
    "LambdaLR": lambda optimizer: schedulers.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
    "CosineAnnealingWarmRestarts": lambda optimizer: schedulers.CosineAnnealingWarmRestarts(optimizer, 4),
}


@pytest.mark.parametrize("name", MAKERS)
def test_it_resumes_exactly(tmp_path, name):
    class Scheduled(Case):
        def make_scheduler(self):
            return MAKERS[name](self.optimizers[0])

    stopped(Scheduled(), tmp_path, stop_at=7)
    assert_resumes_exactly(Scheduled, tmp_path)

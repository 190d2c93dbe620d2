"""Limits are met where the user can act, by name, and indices have none in practice."""

import numpy as np
import pytest
import torch

import paramserver
from paramserver.protocol import indices, limits
from paramserver.protocol.errors import ProtocolError
from paramserver.protocol.transport.memory import Bucket


def test_indices_of_every_kind_come_back_and_take_four_bytes_or_none():
    kinds = [range(3, 10**6), np.arange(10**5, dtype=">i4")[::-1], np.array([2**40, -1]), ["a", [2**64 - 1, "b"]]]
    rates = [[{"lr": 0.1, "betas": (0.9, 0.99), "amsgrad": False}], []]
    bucket = indices.pack(kinds, kinds[2:], rates)
    listed = [list(each) for each in kinds]
    assert indices.unpack(bucket) == (listed, listed[2:], rates) and len(bucket.data) < 401_000
    for damaged in (None, Bucket([], bucket.data[:-9]), Bucket([], memoryview(b"\x93\x01\x02\x03"))):
        with pytest.raises(ProtocolError, match="malformed indices"):
            indices.unpack(damaged)


def test_a_tensor_of_too_many_dimensions_is_named_at_join():
    model = torch.nn.ParameterDict({"cube": torch.zeros([1] * (limits.DIMENSIONS + 1))})
    with pytest.raises(paramserver.Error, match="cube has 65 dimensions"):
        paramserver.join(model, torch.optim.SGD(model.parameters(), 1))


NAMES = """
    import torch, paramserver

    model = torch.nn.Linear(1, 1)
    run = paramserver.join(model, torch.optim.SGD(model.parameters(), 0.1))
    for step in run.steps(100):
        (loss := model.weight.sum()).backward()
        run.step(loss, **{f"m {run.worker_id} {step} {number}": 0 for number in range(50)})
"""


@pytest.mark.parametrize(("workers", "first"), [(1, "m 0 20 0"), (2, "m . 10 0")])
def test_the_metric_that_is_one_too_many_for_a_loop_is_named(lab, workers, first):
    script = lab.script(NAMES)
    server = lab.server(script, options=["--min-workers", workers])
    crew = [lab.worker(server, script) for _ in range(workers)]
    for process in (server, *crew):
        process.wait_for(f"The metric '{first}' is one too many")
    assert "malformed" not in crew[0].fail()

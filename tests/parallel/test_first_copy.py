"""A target's first copy goes in slices from the live tensors, which the script may change meanwhile."""

import pytest
import torch
from torch import nn

from paramserver.parallel import first_copy
from paramserver.server.publisher import Publisher
from tests.parallel.in_memory import Cluster


@pytest.mark.parametrize("changed_after", [None, 1, 3, 6])
def test_a_worker_ends_up_with_the_servers_values(monkeypatch, changed_after):
    monkeypatch.setattr(first_copy, "STEP", 4096)
    torch.manual_seed(0)
    engine, table, sent = Cluster(workers=1), nn.Embedding(256, 16, dtype=torch.float64), []
    table.requires_grad_(False)
    bucket_of = Publisher.bucket_of

    def noted(self, items, **how):
        sent.append(sum(item.parts[-1].nbytes for item in items))
        if len(sent) == changed_after:
            table.weight.data[[0, -1]] += 1
        return bucket_of(self, items, **how)

    monkeypatch.setattr(Publisher, "bucket_of", noted)
    model, ids = engine.parallel(table), torch.tensor([0, 255] * 6)
    for _ in range(2):
        assert torch.equal(model(ids), table.weight[ids])
    assert engine.records == [None, None] and not engine.aside
    assert max(sent[:8]) == 4096
    [held] = engine.held().tensors.values()
    assert torch.equal(held, table.weight)

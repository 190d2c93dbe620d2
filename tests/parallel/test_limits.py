"""A call that is past a limit of the wire is computed on the server, which names the limit."""

import pytest
import torch

from paramserver.protocol import limits

HELD = [torch.ones(1) for _ in range(9)]


@pytest.mark.parametrize(
    ("target", "extra", "cause"),
    [
        (lambda x, extra: x * sum(extra), HELD, "10 tensors in its arguments, and at most 8"),
        (lambda x, extra: x * sum(HELD), [], "9 tensors in what it holds, and at most 8"),
        (lambda x, extra: [x + n for n in range(9)], [], "tensors in its output, and at most 8"),
        (lambda x, extra: x * extra.sum(), torch.ones([1] * 6), "its arguments has 6 dimensions, and at most 5"),
        (lambda x, extra: x.view(-1, *[1] * 5) * 2, [], "its output has 6 dimensions, and at most 5"),
    ],
)
def test_past_a_limit(engine, said, monkeypatch, target, extra, cause):
    monkeypatch.setattr(limits, "TENSORS", 8)
    monkeypatch.setattr(limits, "DIMENSIONS", 5)
    x = torch.arange(12.0)
    torch.testing.assert_close(engine.parallel(target)(x, extra), target(x, extra), rtol=0, atol=0)
    assert any(cause in line for line in said), said

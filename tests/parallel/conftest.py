import logging

import pytest
import torch

from tests.parallel.comparing import float64
from tests.parallel.in_memory import Cluster


@pytest.fixture
def engine():
    torch.manual_seed(0)
    with float64():
        yield Cluster()


@pytest.fixture
def said(monkeypatch):
    """What paramserver has logged, a line for each message."""
    lines, log = [], logging.getLogger("paramserver")
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    monkeypatch.setattr(log, "handlers", [handler])
    level = log.level
    log.setLevel(logging.INFO)
    yield lines
    log.setLevel(level)

"""A script can go on after an exception has broken into a call, as a notebook does after Ctrl-C."""

import re
import signal

import pytest
import torch

import paramserver
from paramserver.launch import interrupts
from tests.harness import until
from tests.parallel import interrupted


@pytest.mark.parametrize("way", interrupted.WAYS)
def test_wherever_a_step_is_broken_off_the_next_is_exact_and_spread(lab, way):
    server, _ = lab.spread(interrupted.__file__, way, 15, 1, workers=1)
    assert int(re.search(r"struck (\d+)", server.output)[1]) > 60


def test_ctrl_c_ends_a_call_that_would_not_end(monkeypatch):
    monkeypatch.setattr(interrupts, "POSTPONEMENT", 0.01)
    handler, timed_out = signal.getsignal(signal.SIGINT), []

    def stuck(x):
        signal.raise_signal(signal.SIGINT)
        try:
            until(lambda: False, "Ctrl-C")
        except AssertionError as error:
            timed_out.append(error)

    with pytest.raises(KeyboardInterrupt):
        paramserver.parallel(stuck, max_share=8)(torch.ones(4))
    assert not timed_out and signal.getsignal(signal.SIGINT) is handler

"""The rules for packed sequences. Each share sorts and packs its own, and torch puts their order back afterwards."""

import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any

from torch import nn
from torch.nn.utils import rnn

from paramserver.protocol.tensors import internals
from paramserver.shares.following.operations import Crosses, paired
from paramserver.shares.following.tags import Layout, Rows
from paramserver.shares.following.torch_calls import TorchCall

NAMES = frozenset({"sort", "scatter_", internals.PACK, internals.PAD_PACKED})


def is_caller() -> bool:
    """Whether torch's own code for sequences makes the call that is being traced. Any other sort mixes the batch."""
    frame: FrameType | None = sys._getframe()
    while frame and str(frame.f_globals.get("__name__")).startswith("paramserver."):
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__") in (rnn.__name__, nn.RNNBase.__module__)


def _counts(sequences: Layout) -> Layout:
    """Of `batch_sizes`. As positions that fit no tensor, they are good for nothing but packed data."""
    return Layout(0, rows=Rows.SHUFFLED, positions=sequences.pointer._replace(outer=0))


def sequences_of(data: Any, counts: Any) -> Layout:
    """The layout of what has a row for each sequence of this packed data."""
    if type(data) is not Layout or type(counts) is not Layout or not counts.positions or counts.positions.outer:
        raise Crosses
    if data != counts._replace(positions=None):
        raise Crosses
    return Layout(0, 1, counts.positions.inner, counts.positions.rows, order=counts.positions.order)


def run(call: TorchCall, tags: Sequence[Any], number: int) -> tuple[Any, list[Layout]]:
    """The result, and the layouts of its tensors. `number` tells this sort from the others."""
    if not all(type(tag) is Layout for tag in tags):
        raise Crosses
    first = tags[0]
    if call.name == internals.PAD_PACKED:
        sequences = sequences_of(*tags)
        return call.run(), [sequences.at(0 if call.args[2] else 1), sequences]
    if call.name == "scatter_":
        # The inverse of the sort: each sample's place among the sorted rows.
        return call.run(), [tags[2]._replace(positions=first.pointer)]
    if first.positions or first.outer != 1:
        raise Crosses
    if call.name == "sort":
        layout = Layout(0, rows=Rows.SHUFFLED, order=("sorted", number))
        return call.run(), [layout, layout._replace(positions=first.pointer)]
    if first.dim != (0 if call.args[2] else 1):
        raise Crosses
    sequences, result = paired(first.at(0), tags[1]), call.run()
    counts = _counts(sequences)._replace(order=(sequences.order, *result[1].tolist()))
    return result, [counts._replace(positions=None), counts]

"""The numbers and texts in `state`, of which the server's changes reach the workers."""

from itertools import islice
from typing import Any

from torch import Tensor

from paramserver.protocol import limits
from paramserver.protocol.messages import PlainValues, Summaries
from paramserver.worker.loops.experiment import summaries


def _travels(value: Any) -> bool:
    if isinstance(value, int):
        return abs(value) < 2**63
    return isinstance(value, float) or (isinstance(value, str) and len(value) <= limits.TEXT_LENGTH)


def plain(state: dict[Any, Any]) -> PlainValues:
    found = ((key, value) for key, value in state.items() if type(key) is str and _travels(value))
    # NumPy's floats are floats, and an enum's members may be numbers or texts that must keep their type.
    found = ((key, float(value) if isinstance(value, float) else value) for key, value in found)
    return {key: value for key, value in islice(found, limits.CONSTANTS) if type(value) in (bool, int, float, str)}


def tensors(state: dict[Any, Any]) -> Summaries:
    found = ((key, value) for key, value in state.items() if type(key) is str and isinstance(value, Tensor))
    return {key: summary for key, value in islice(found, limits.CONSTANTS) if (summary := summaries.of_part(value))}


class StateFollower:
    """A value that the server leaves alone stays the worker's own."""

    def __init__(self, state: dict[str, Any]) -> None:
        self._state, self._servers = state, plain(state)

    def follow(self, values: PlainValues) -> None:
        self._state.update({key: value for key, value in values.items() if self._servers.get(key) != value})
        self._servers |= values

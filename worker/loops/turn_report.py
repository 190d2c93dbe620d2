"""What the script says of one turn."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from paramserver.protocol import limits
from paramserver.protocol.errors import UsageError
from paramserver.protocol.tensors.average import LOSS
from paramserver.protocol.tensors.model import ModelTensors


class TurnReport(NamedTuple):
    values: dict[str, float]
    """The loss and the metrics."""
    weight: float

    @classmethod
    def checked(
        cls, model: ModelTensors, loss: Any, weight: Any, metrics: Mapping[str, Any], samples: int
    ) -> "TurnReport":
        weight = samples if weight is None else _number("weight", weight)
        if not 0 <= weight < math.inf:
            raise UsageError(f"weight is the number of samples or tokens that the loss is a mean of, not {weight}.")
        if not weight:
            return SKIP
        for place, name in enumerate(metrics):
            if place >= limits.METRICS or len(name) > limits.NAME_LENGTH:
                raise UsageError(
                    f"A step takes at most {limits.METRICS} metrics, named in {limits.NAME_LENGTH} characters, and "
                    f"{name!r:.100} is past that. Leave it out, or give it a shorter name."
                )
        if getattr(loss, "requires_grad", False) and all(model[index].grad is None for index in model.parameters):
            raise UsageError(
                "No parameter has a gradient. Call loss.backward() before the step, with no zero_grad() between "
                "them. For a turn that should not count, call skip()."
            )
        return cls({name: _number(name, value) for name, value in {LOSS: loss, **metrics}.items()}, weight)


SKIP = TurnReport({}, 0.0)


def _number(name: str, value: Any) -> float:
    try:
        if isinstance(value, str):
            raise TypeError
        return float(value.detach() if isinstance(value, Tensor) else value)
    except (TypeError, ValueError, RuntimeError):
        got = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"{value!r:.40}"
        raise UsageError(f"{name} must be one real number, such as a mean over the share, and is {got}.") from None

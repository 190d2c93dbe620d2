"""The rules for a few of torch's functions whose operations would hide what is plain from their arguments."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.nn import functional as F

from paramserver.shares.following import packing
from paramserver.shares.following.operations import Crosses, WouldDraw, paired
from paramserver.shares.following.tags import Layout
from paramserver.shares.following.torch_calls import TorchCall

Layouts = Sequence[Layout | None]
Rule = Callable[[TorchCall, Layouts, bool], Any]
"""Its last argument says that a draw has been seeded for."""


def _first(layouts: Layouts, *dims: int) -> Layout:
    """Which must be the only one with samples, and have them in one of `dims`."""
    if not layouts[0] or any(layouts[1:]) or layouts[0].dim not in dims or layouts[0].positions:
        raise Crosses
    return layouts[0]


def _one_hot(call: TorchCall, layouts: Layouts, _: bool) -> Any:
    if call.argument(1, "num_classes", -1) < 0:
        raise Crosses
    return _first(layouts, *range(call.tensors[0].ndim))


def normalization(call: TorchCall) -> dict[str, Any]:
    """The arguments of `batch_norm` or `instance_norm`, which torch and `torch.nn.functional` order differently."""
    names = ["running_mean", "running_var", "weight", "bias"]
    names = names if call.func in (F.batch_norm, F.instance_norm) else [*names[2:], *names[:2]]
    given = dict(zip(["input", *names, "training", "momentum", "eps"], call.args, strict=False)) | call.kwargs
    return given | {"training": given.get("training", given.get("use_input_stats"))}


def _batch_norm(call: TorchCall, layouts: Layouts, _: bool) -> Any:
    """With fixed statistics, or with the samples as its channels."""
    if layouts[0] and layouts[0].dim == 1:
        return _agreed([each.at(0) if each and place == 0 else each for place, each in enumerate(layouts)], 0).at(1)
    return _first(layouts, *range(call.tensors[0].ndim))


def _instance_norm(call: TorchCall, layouts: Layouts, _: bool) -> Any:
    return _first(layouts, 0)


def _agreed(layouts: Layouts, dim: int) -> Layout:
    found, *others = filter(None, layouts)
    for other in others:
        found = paired(found, other)
    if found.dim != dim:
        raise Crosses
    return found


def _embedding_bag(call: TorchCall, layouts: Layouts, _: bool) -> Any:
    if call.tensors[0].ndim != 2 or layouts[1]:
        raise Crosses
    return _agreed(layouts, 0)


def _ctc_loss(call: TorchCall, layouts: Layouts, _: bool) -> Any:
    layout = _first(layouts[:1], 1).at(0)
    if not all(each and each.in_order and each.dim == 0 for each in layouts[1:]) or len(layouts) < 4:
        raise Crosses
    return layout


def _recurrent(call: TorchCall, layouts: Layouts, seeded: bool) -> Any:
    if len(call.args) != 9:
        raise Crosses
    packed = not isinstance(call.args[3], bool)
    layers, dropout, training = call.args[4 + packed : 7 + packed]
    if dropout and training and layers > 1 and not seeded:
        raise WouldDraw
    states = 2 if call.name == "lstm" else 1
    if packed:
        if any(layouts[2 + states :]):
            raise Crosses
        return [layouts[0], *[_agreed([packing.sequences_of(*layouts[:2]).at(1), *layouts[2:]], 1)] * states]
    batch_first = call.args[8]
    given = layouts[0] and layouts[0].at(layouts[0].dim ^ batch_first)
    if any(layouts[1 + states :]):
        raise Crosses
    layout = _agreed([given, *layouts[1 : 1 + states]], 1)
    return [layout.at(1 - batch_first), *[layout] * states]


RULES: dict[str, Rule] = {
    "one_hot": _one_hot,
    "batch_norm": _batch_norm,
    "instance_norm": _instance_norm,
    "embedding_bag": _embedding_bag,
    "ctc_loss": _ctc_loss,
    **dict.fromkeys(("lstm", "gru", "rnn_tanh", "rnn_relu"), _recurrent),
}

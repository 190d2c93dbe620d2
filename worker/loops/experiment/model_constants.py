"""The model's tensors that do not travel: buffers with persistent=False, and plain attributes."""

from collections.abc import Iterator
from itertools import islice

from torch import Tensor, nn

from paramserver.protocol import limits
from paramserver.protocol.errors import UsageError
from paramserver.protocol.messages import Constants, Summaries
from paramserver.protocol.tensors import internals
from paramserver.protocol.tensors.model import ModelTensors, plain_names
from paramserver.shares.watch import is_dense
from paramserver.worker.loops.experiment import summaries

_TORCHS_OWN = frozenset(vars(nn.Module()))


def _tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for prefix, module in model.named_modules():
        members = {name: getattr(module, internals.BUFFERS).get(name) for name in internals.unsaved_buffers(module)}
        members |= {name: vars(module)[name] for name in vars(module).keys() - _TORCHS_OWN}
        for name, member in sorted(members.items()):
            if not isinstance(member, Tensor | list | tuple | dict):
                continue
            # Pruning and weight norm compute `weight` from `weight_orig` or `weight_v` for each forward pass.
            if any(parameter.startswith(f"{name}_") for parameter, _ in module.named_parameters(recurse=False)):
                continue
            for way, part in summaries.parts(member, f"{prefix}.{name}" if prefix else name):
                if isinstance(part, Tensor) and is_dense(part) and not part.requires_grad:
                    yield way, part


def summarize(model: ModelTensors) -> Summaries:
    found = dict(islice(_tensors(model.model), limits.CONSTANTS))
    if not found:
        return {}
    travelling = {model[at].untyped_storage().data_ptr() for at in range(len(model)) if is_dense(model[at])}
    names = plain_names(found)
    return {
        names[name]: summary
        for name, tensor in found.items()
        if tensor.untyped_storage().data_ptr() not in travelling and (summary := summaries.of_part(tensor))
    }


class ModelConstants:
    """A tensor that a turn writes is a cache or a worker's own state, so a worker compares after its first turn."""

    def __init__(self, model: ModelTensors) -> None:
        self._model = model
        self._at_join = summarize(model)
        self._written: set[str] = set()
        self._pending: tuple[Constants, Constants] | None = None
        self._before_turns: Summaries = {}

    def describe(self) -> Constants:
        now = summarize(self._model)
        return Constants(now, [name for name in now if now[name] != self._at_join.get(name)])

    def enter_loop(self, on_server: Constants) -> None:
        self._pending = self.describe(), on_server
        self._before_turns = self._pending[0].tensors

    def note_writes(self) -> None:
        if self._before_turns:
            now = summarize(self._model)
            self._written.update(name for name, before in self._before_turns.items() if now.get(name) != before)

    def check(self) -> str | None:
        """Refuses a difference that the model was built with. A later one may be a cache that evaluation left."""
        if not self._pending:
            return None
        (ours, theirs), self._pending = self._pending, None
        differing = [name for name, each in theirs.tensors.items() if not summaries.same(ours.tensors.get(name), each)]
        if differing:
            self.note_writes()
        warning = None
        for name in differing:
            if name in self._written or name not in ours.tensors:
                continue
            mine, servers = ours.tensors[name], theirs.tensors[name]
            problem = (
                f"The model's {name} {summaries.contrast(mine, servers)}. It is not in the state_dict, so it does not "
                "travel. Register it with register_buffer(), without persistent=False"
            )
            if name not in ours.changed and name not in theirs.changed:
                raise UsageError(f"{problem}, or build the model from a fixed seed.")
            if mine.shape == servers.shape:
                warning = warning or f"{problem}."
        return warning

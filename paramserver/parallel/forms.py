"""The forms that a target has lately had, as in training and in evaluation, and the programs that workers get."""

import itertools
import operator
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch

from paramserver.parallel.report import Report
from paramserver.parallel.weight_copies import WeightCopies
from paramserver.parallel.workforce import Workforce
from paramserver.protocol.tensors import internals
from paramserver.shares.batch import Batch
from paramserver.shares.doubt import Doubt, Unready
from paramserver.shares.held import Held
from paramserver.shares.program import Program
from paramserver.shares.torch_modes import Modes

_FORMS = 4
"""Pickles kept for one target, so that going between training and evaluation makes no new one."""
_is_training = operator.attrgetter("training")
_numbers = itertools.count()


class Forms:
    def __init__(
        self, target: Callable[..., Any], workforce: Workforce | None, report: Report, lock: threading.RLock
    ) -> None:
        self.number, self.copies = next(_numbers), WeightCopies()
        self._target, self._workforce, self._report, self._lock = target, workforce, report, lock
        self._forms: list[Held] = []
        self._sent: Held | None = None
        if workforce:
            weakref.finalize(self, workforce.forget, self.number).atexit = False

    @property
    def latest(self) -> Held | None:
        return self._forms[0] if self._forms else None

    def current(self, batch: Batch) -> Held:
        modules = {f"{type(module).__name__} {place}": module for place, module in enumerate(batch.modules())}
        roots = {self._report.name: self._target} | modules
        held = next((each for each in self._forms if each.is_current(roots)), None) or Held(
            roots, batch.device, self._lock
        )
        others = [each for each in self._forms if each is not held and each.has_the_tensors_of(held)]
        self._forms = [held, *others[: _FORMS - 1]]
        return held

    def program(self, held: Held) -> Program:
        idle = not (self._workforce and self._workforce.holds_activations(self.number))
        replaced = self._sent.keys if idle and self._sent and self._sent not in self._forms else None
        program = held.program(self.number, self._report.name, replaced)
        if held is not self._sent:
            self._report.before_sending(held, program)
            if self._workforce:
                self._workforce.uses(held.state.installed_modules)
        self._sent = held
        return program


def kind_of(batch: Batch, held: Held) -> Hashable:
    """Calls of one kind have arguments of one structure, and the same modes."""
    return batch.kind(), Modes.now(held.device), bytes(map(_is_training, held.state.modules))


def refuse_transforms() -> None:
    if internals.under_transform():
        raise Doubt("it is called under torch.func or forward-mode differentiation", "Move that inside the target.")
    if internals.is_tracing() or getattr(torch.compiler, "is_exporting", bool)():
        raise Unready("it was being traced")
    if internals.under_saved_tensor_hooks() or internals.in_autograd_function():
        cause = "it is called under checkpointing, saved-tensor hooks or an autograd Function"
        raise Doubt(cause, "Move that inside the target, or use `max_share`.")

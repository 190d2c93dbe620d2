"""What the user is told about a target: what is sent, each reason for staying on the server, and the totals."""

import collections
import re

import numpy as np
import torch
from torch import nn

from paramserver.monitor.console import log
from paramserver.monitor.formatting import counted, size
from paramserver.shares.doubt import Doubt
from paramserver.shares.held import Held
from paramserver.shares.program import Program

_MUCH_DATA = 16e6
_TIMES_THE_MODEL = 4
_REASONS = 12
"""A reason can quote an error, which may differ on every call."""


class Report:
    def __init__(self, name: str, *, of_a_library: bool = False, whole: "Report | None" = None) -> None:
        """A part's exchanges and replays count for the `whole`."""
        self.name, self._of_a_library, self._whole = name, of_a_library, whole or self
        self.spread = self.samples = self.by_workers = self.exchanges = 0
        self.whole: collections.Counter[str] = collections.Counter()
        self.replayed: collections.Counter[str] = whole.replayed if whole else collections.Counter()
        """Workers' shares that the server computed again for backward, by the reason."""
        self.called = self.nested = self.takes_turns = False
        self.children: list[Report] = []
        self.methods: list[Report] = []
        """Those that the script calls itself."""
        self._said: set[str] = set()
        self._warnings: dict[str, str] = {}

    def once(self, topic: str) -> bool:
        new = topic not in self._said
        self._said.add(topic)
        return new

    def _reason(self, cause: str) -> str:
        return cause if cause in self.whole or len(self.whole) < _REASONS else "of other reasons"

    def count(self, samples: int, by_workers: int, cause: str | None) -> None:
        """A call, with the reason if it stayed on the server."""
        if cause:
            self.whole[self._reason(cause)] += 1
        else:
            self.spread += 1
            self.samples += samples
            self.by_workers += by_workers

    def _topic(self, cause: str) -> str:
        # The numbers in a quoted error differ from call to call.
        return re.sub(r"\d+", "", cause) if " raised " in cause else self._reason(cause)

    def warning_of(self, cause: str) -> str | None:
        return self._warnings.get(self._topic(cause))

    def has_warned_of(self, cause: str) -> bool:
        return self._topic(cause) in self._warnings

    def warn(self, doubt: Doubt) -> None:
        if not self.has_warned_of(doubt.cause):
            why = doubt.told(of_a_library=self._of_a_library, trains=torch.is_grad_enabled())
            self._warnings[self._topic(doubt.cause)] = text = (
                f"{self.name} is computed on the server alone, because {why}"
            )
            log.warning("%s", text)

    def never_called(self, *, yet: bool) -> None:
        if self.once("never called"):
            log.warning(
                "%s %s called, nor a child of it, so none of it %s spread. Call what parallel returned, as in "
                "model(x). A model.compile() must come before parallel().",
                *(self.name, "has not been" if yet else "was never", "is" if yet else "was"),
            )

    def before_sending(self, held: Held, program: Program) -> None:
        if "data" in self._said:
            return
        buffers = set(map(id, held.machine.buffers().values()))
        data = [each for each in held.tensors if not isinstance(each, nn.Parameter) and id(each) not in buffers]
        tensors = sum(each.nbytes for each in program.tensors.values())
        model = sum(each.nbytes for each in held.tensors) - sum(each.nbytes for each in data)
        extra = tensors + len(program.code) - model
        if extra > max(_MUCH_DATA, _TIMES_THE_MODEL * model) and self.once("data"):
            # A Python object takes some tens of bytes in a pickle.
            sizes = [
                (each.nbytes if isinstance(each, np.ndarray) else 30 * len(each), held.state.names[id(each)])
                for each in held.state.objects
                if isinstance(each, np.ndarray | list | dict | tuple | set | bytearray)
            ]
            largest = max(
                [*sizes, *((each.nbytes, held.state.names[id(each)]) for each in data)], default=(0, "its code")
            )
            log.warning(
                "%s holds %s of data beside a model of %s, and every worker will receive it. The largest is %s. "
                "If the target does not need it, keep it outside.",
                *(self.name, size(extra), size(model), largest[1]),
            )
        if self.once("sent"):
            trained = sum(each.nbytes for each in program.differentiable.values())
            log.info(
                "Workers get %s as %s of code and %s of %s. After that only changes travel, with each call's inputs "
                "and outputs, and up to %s of gradients.",
                *(
                    self.name,
                    size(len(program.code)),
                    counted(len(program.tensors), "tensor"),
                    size(tensors),
                    size(trained),
                ),
            )

    def exchanged(self, count: int, first: str, *, normalizes: str | None) -> None:
        self._whole.exchanges += count
        if self.once("exchanges"):
            log.info(
                "The shares of %s exchange what they reduce over the batch, %s in forward, first at %s.%s",
                *(self.name, "once" if count == 1 else f"{count:,} times", first),
                ' batch_norm="share" saves BatchNorm\'s, and gives each share its own statistics.' * bool(normalizes),
            )

    def dealt(self, doubt: Doubt) -> None:
        if not self.takes_turns:
            self.takes_turns = True
            what = "Workers help with %s after all. It is not cut, because %s. But while its gradients accumulate, "
            log.info(what + "the machines take whole calls in turn.", self.name, doubt.cause)

    @property
    def _any_called(self) -> bool:
        return any(each.called for each in (self, *self.children, *self.methods))

    @property
    def is_used(self) -> bool:
        return self.nested or self._any_called

    def close(self) -> None:
        if not self.is_used:
            self.never_called(yet=False)
        elif not self._any_called:
            log.info("%s ran only inside other parallel calls, or in backward.", self.name)
        # Many children are too small to be worth a word.
        children = [each for each in self.children if each.spread] or self.children[: not self.called]
        for each in (self, *children, *self.methods):
            each._give_totals()

    def _give_totals(self) -> None:
        if not (calls := self.spread + self.whole.total()):
            return
        part = f", and workers computed {self.by_workers / self.samples:.0%} of their samples" if self.samples else ""
        reasons = "".join(f" {count:,} stayed on the server, because {why}." for why, count in self.whole.most_common())
        for why, count in self.replayed.most_common():
            reasons += f" For backward the server computed {counted(count, 'share')} again, because {why}."
        say = log.info if self.spread else log.warning
        say("%s: %s of %s spread%s.%s", self.name, f"{self.spread:,}", counted(calls, "call"), part, reasons)

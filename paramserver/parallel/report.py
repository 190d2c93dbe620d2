"""What the user is told about a target: what is sent, each reason for staying on the server, and the totals."""

import collections
import re
from collections.abc import Sized

import numpy as np
from torch import nn

from paramserver.monitor.console import log
from paramserver.monitor.formatting import counted, size
from paramserver.shares.doubt import Doubt, Raised
from paramserver.shares.held import Held
from paramserver.shares.program import Program

_MUCH_DATA = 16e6
_TIMES_THE_MODEL = 4
_REASONS = 12
"""A reason can quote an error, which may differ on every call."""


class Report:
    def __init__(self, name: str) -> None:
        self.name = name
        self.spread = self.samples = self.by_workers = self.exchanges = 0
        self.whole: collections.Counter[str] = collections.Counter()
        self.replayed: collections.Counter[str] = collections.Counter()
        """Workers' shares that the server computed again for backward, by the reason."""
        self.called = self.nested = self.takes_turns = False
        self._said: set[str] = set()

    def once(self, topic: str) -> bool:
        new = topic not in self._said
        self._said.add(topic)
        return new

    def _reason(self, cause: str) -> str:
        return cause if cause in self.whole or len(self.whole) < _REASONS else "of other reasons"

    def stayed(self, cause: str) -> None:
        self.whole[self._reason(cause)] += 1

    def warn(self, doubt: Doubt) -> None:
        # The numbers in a quoted error differ from call to call.
        topic = re.sub(r"\d+", "", doubt.cause) if isinstance(doubt, Raised) else self._reason(doubt.cause)
        if self.once(topic):
            log.warning("%s is computed on the server alone, because %s", self.name, doubt)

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
                if isinstance(each, np.ndarray | list | dict | tuple | set | bytearray) and isinstance(each, Sized)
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
        self.exchanges += count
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

    def close(self) -> None:
        calls = self.spread + self.whole.total()
        if not calls:
            if self.nested:
                log.info("%s ran only inside other parallel calls, or in backward.", self.name)
            elif not self.called:
                log.warning(
                    "%s was never called, so none of it was spread. Call what parallel returned, as in model(x): "
                    "model.forward(x) and other methods go around it, and model.compile() must come before it.",
                    self.name,
                )
            return
        part = f", and workers computed {self.by_workers / self.samples:.0%} of their samples" if self.samples else ""
        reasons = "".join(f" {count:,} stayed on the server, because {why}." for why, count in self.whole.most_common())
        for why, count in self.replayed.most_common():
            reasons += f" For backward the server computed {counted(count, 'share')} again, because {why}."
        say = log.info if self.spread else log.warning
        say("%s: %s of %s spread%s.%s", self.name, f"{self.spread:,}", counted(calls, "call"), part, reasons)

"""The watch on a worker's turns, and all that it says.

Up to `run.step` a turn computes with the model, so there it compares before and after. From there on it sees every
torch call. What the server would overwrite or ignore is refused. What may be meant for this worker alone, such as
printing a weight's norm, draws a warning.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from paramserver.protocol.errors import UsageError
from paramserver.protocol.messages import Hyperparameters, LoopOpened
from paramserver.protocol.tensors.model import ModelTensors
from paramserver.protocol.tensors.optimizers import Optimizers
from paramserver.shares.watch import is_dense
from paramserver.worker.loops.experiment import script_state, summaries
from paramserver.worker.loops.experiment.model_constants import ModelConstants
from paramserver.worker.loops.experiment.script_files import current_line
from paramserver.worker.loops.sources import Loop
from paramserver.worker.loops.watch.gradient_edits import GradientWatch, living, refuse_scaled
from paramserver.worker.loops.watch.outdated import Outdated
from paramserver.worker.loops.watch.recurrence import Recurrence
from paramserver.worker.loops.watch.uses import Uses
from paramserver.worker.loops.watch.values import ExtraState, Values
from paramserver.worker.loops.watch.weight_edits import Edit, Excerpt, WeightWatch, thorough

OR_PARALLEL = "Or keep the plain loop, with paramserver.parallel(model) in place of join()."
STOPPING = (
    "To stop after N updates, pass limit=N - run.version to run.batches(), and after that loop write "
    "`if run.is_server and run.version >= N: break`."
)
POST_HOOK = "optimizer.register_step_post_hook(...)"


@dataclass
class JoinArguments:
    """What `join` was given besides the model and the optimizers."""

    state: dict[str, Any]
    schedulers: Sequence[Any]


class TurnWatch:
    def __init__(
        self,
        model: ModelTensors,
        optimizers: Optimizers | None,
        joined: JoinArguments | None,
        warn: Callable[[str], None],
    ) -> None:
        """`joined` is None for a `Worker`, whose program may read its model whenever it likes."""
        self._model, self._optimizers, self._joined, self._warn = model, optimizers, joined, warn
        self._weights, self._gradients = WeightWatch(model), GradientWatch(model)
        self._uses, self._recurrence = Uses(model, self._weights.about_to_use), Recurrence(model.model)
        self._constants = ModelConstants(model) if joined else None
        self._outdated, self._turns = Outdated(model), 0
        self._values: list[Values | ExtraState] = []
        self._outsiders: list[weakref.ref[nn.Parameter]] | None = None
        """Parameters that are not the model's. Finding them takes a look through all objects, so it is done once."""
        self._outside = Excerpt([])
        self._settings: tuple[Hyperparameters, list[object]] = [], []
        self._said: set[str] = set()
        self._in_turn = self._own_steps = self._dealt = self._shared = False

    def _say(self, topic: str, text: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            self._warn(text)

    def before_loop(self) -> None:
        self._outdated.stop()
        self._turns = 0

    def enter_loop(self, loop: Loop | None, opened: LoopOpened, *, own_steps: bool) -> None:
        self._own_steps, self._dealt = own_steps, loop is not None and loop.source.kind in ("batches", "items")
        self._find_outsiders()
        if loop and self._joined and self._constants:
            for key, summary in script_state.tensors(self._joined.state).items():
                if not summaries.same(summary, opened.state.tensors.get(key, summary)):
                    self._outdated.mark(self._joined.state[key], f"state[{key!r}]")
            self._constants.enter_loop(opened.constants)
            loader = loop.data if self._dealt and isinstance(loop.data, torch.utils.data.DataLoader) else None
            self._values = [Values({"state": self._joined.state, "loader": loader}), ExtraState(self._model.model)]

    def _find_outsiders(self) -> None:
        alive = (ref() for ref in self._outsiders or ())
        self._outside = Excerpt([each for each in alive if each is not None and is_dense(each)])

    def exit_loop(self) -> None:
        self._values, self._outside = [], Excerpt([])
        if self._constants:
            self._constants.note_writes()
        self._refuse(self._weights.finish(), {})

    def between_loops(self) -> None:
        if self._joined and not self._shared:
            self._outdated.between_loops()

    def written(self, held: list[int], changed: Iterable[int]) -> None:
        """The run itself has just set the `changed` tensors. With none `held`, the weights are the server's own."""
        self._shared = not held
        self._weights.written(held, changed)

    def begin_turn(self, *, whole_gradient: bool) -> None:
        self._in_turn = True
        self._settings = self._read_settings()
        self._outside.keep()
        for values in self._values:
            values.keep()
        if self._dealt:
            self._recurrence.begin_turn()
        if not whole_gradient:
            self._gradients.begin_turn()
        self._turns += 1
        if thorough(self._turns):
            self._outdated.begin_turn()

    def _read_settings(self) -> tuple[Hyperparameters, list[object]]:
        places = [getattr(each, "last_epoch", None) for each in self._joined.schedulers] if self._joined else []
        return self._optimizers.hyperparameters() if self._optimizers else [], places

    def before_step(self) -> None:
        self._outdated.stop()
        if self._outdated.used:
            self._say(
                "outdated",
                f"{current_line()}: The turn uses {self._outdated.used}, and this worker's is not the server's. Put it "
                "in the model, as a buffer or in one nn.ModuleDict, and change it in place under `if run.is_server`: "
                f"that reaches the workers. {OR_PARALLEL}",
            )
        if self._outsiders is None:
            refuse_scaled(found := living(torch.amp.GradScaler, nn.Parameter))
            ours = self._model.index_of
            self._outsiders = [weakref.ref(each) for each in found if type(each) is nn.Parameter and ours(each) is None]
            self._find_outsiders()
            self._outside.keep()
        self._refuse(self._weights.look(whole=True), {})
        if self._constants and (difference := self._constants.check()):
            self._say("constants", difference)
        if warning := self._gradients.end_turn():
            self._say("gradients", f"{current_line()}: {warning}")
        if self._recurrence.end_turn():
            self._say(
                "recurrence",
                f"{current_line()}: The loop carries a recurrent layer's state from one turn to the next, but a "
                "worker's next turn does not continue its last one. Keep the plain loop, with "
                "paramserver.parallel(model) in place of join().",
            )

    def after_step(self) -> None:
        if self._joined:
            self._uses.start()

    def end_turn(self) -> None:
        if not self._in_turn:
            return
        self._in_turn = False
        uses = self._uses
        uses.stop()
        self._outdated.stop()
        self._refuse(self._weights.look(whole=not self._joined), uses.used | uses.written)
        # In hogwild an edit in place reaches the server's weights.
        if (uses.used or uses.compiled) and not (self._shared and uses.written):
            self._used_after_step()
        self._check_settings()
        for values in self._values:
            if name := values.changed():
                self._changed(name)
        for at in self._outside.changed():
            self._say(
                "outsiders",
                f"{current_line()}: The loop changes a parameter of shape {tuple(self._outside.tensors[at].shape)} "
                "that is not in the model, so only this worker's copy changes. Put a moving average, a target network "
                "or a second network in one nn.ModuleDict with the model. Then give join() its optimizer, or update "
                f"it in {POST_HOOK}. {OR_PARALLEL}",
            )
            self._outsiders, self._outside = [], Excerpt([])
            break

    def _refuse(self, edit: Edit | None, lines: dict[int, str]) -> None:
        if not edit:
            return
        start = f"The loop changed {self._model.manifest[edit.tensor].name} on a worker"
        start += f" ({lines[edit.tensor]})" if edit.tensor in lines else f" (in the turn at {current_line()})"
        if edit.rounding and edit.tensor not in lines:
            raise UsageError(
                f"{start}, by the rounding that undoing a change leaves. Put it back from a clone(), with copy_(). "
                "If the change depends on the gradient, as in sharpness-aware training, it would see one share's "
                "only: keep the plain loop, with paramserver.parallel(model) in place of join()."
            )
        first_batch = "For a layer that sets itself from its first batch, run that batch through it before join(). "
        raise UsageError(
            f"{start}, where the server's weights replace it. Clamp, mask or average weights in {POST_HOOK}, which "
            "runs wherever the optimizer steps, and give join() every optimizer. "
            f"{'' if edit.tensor in lines else first_batch}{OR_PARALLEL}"
        )

    def _used_after_step(self) -> None:
        index, line = next(iter(self._uses.used.items()), (None, None))
        what = "a compiled model" if index is None else self._model.manifest[index].name
        if len(self._said) < 16:
            self._say(
                f"use at {line}",
                f"{line or current_line()}: The turn uses {what} after run.step(). Only workers take turns, so the "
                "server never gets what this computes, keeps or saves. Move a moving average, validation or saving "
                f"into {POST_HOOK}, or after the loop. Move what belongs to the turn before run.step(). {OR_PARALLEL}",
            )

    def _check_settings(self) -> None:
        (before, places), (now, places_now) = self._settings, self._read_settings()
        if len(now) == len(before) and all(new.items() <= old.items() for new, old in zip(now, before, strict=True)):
            return
        problem = (
            f"The loop at {current_line()} changes the optimizer's settings on a worker, and the server's are the "
            "ones that count. Pass a per-step scheduler, such as a LambdaLR of your formula, as "
            f"join(..., step_scheduler=...), and do not step it yourself. {OR_PARALLEL}"
        )
        # The result can still be right if the server has this schedule too, or the worker takes the steps.
        if self._joined and places == places_now and not self._own_steps:
            raise UsageError(problem)
        self._say("settings", problem)

    def _changed(self, name: str) -> None:
        remedy = "Change it between loops."
        if name.startswith("state"):
            remedy = f"Count with run.version, and change anything else between loops or in {POST_HOOK}."
        self._say(
            name.partition("[")[0].partition(".")[0].partition(" ")[0],
            f"{current_line()}: A turn of this loop changes {name}. Only workers take turns, so the server's copy, "
            f"which is the one that is used and saved, stays as it was. {remedy} {OR_PARALLEL}",
        )

    def asked_for_server(self) -> None:
        if self._in_turn and "is_server" not in self._said:
            self._say(
                "is_server",
                f"{current_line()}: run.is_server is never true inside a turn, because the server takes none. Move "
                f"what it guards after the loop, or into {POST_HOOK}. {STOPPING} {OR_PARALLEL}",
            )

    def close(self) -> None:
        self._in_turn = False
        self._uses.stop()
        self._outdated.stop()
        self._gradients.unhook()
        self._recurrence.end_turn()

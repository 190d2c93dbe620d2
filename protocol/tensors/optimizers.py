"""The script's optimizers as one: the only way to step them, and their settings as plain values."""

import inspect
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from paramserver.protocol.errors import UsageError
from paramserver.protocol.messages import Hyperparameters
from paramserver.protocol.tensors import internals
from paramserver.protocol.tensors.model import ModelTensors
from paramserver.protocol.tensors.numerics import widened

_MACHINE_CHOICES = {"params", "param_names", "fused", "foreach", "capturable", "differentiable"}
"""How to compute a step, which each machine decides for itself."""


class Optimizers:
    def __init__(self, model: ModelTensors, optimizers: Sequence[Optimizer]) -> None:
        for optimizer in optimizers:
            _check(optimizer)
        self.model = model
        self.all = list(optimizers)
        self.groups()
        self._stepping = False
        self._all_stock = all(map(is_stock, self.all))
        self._not_settings = set(_MACHINE_CHOICES)
        """Also what an optimizer turns out to keep in its groups as state, such as a count of steps."""
        self._guards = [optimizer.register_step_pre_hook(self._guard) for optimizer in self.all]
        # Otherwise a scheduler warns, on every worker, that the optimizer was never stepped.
        internals.mark_as_stepped(self.all)

    def _guard(self, *_: Any) -> None:
        if not self._stepping:
            raise UsageError(
                "optimizer.step() was called after join(). Call run.step(loss) in place of optimizer.step() and "
                "zero_grad(): the server steps, with every worker's gradients."
            )

    def release(self) -> None:
        for guard in self._guards:
            guard.remove()

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.all for group in optimizer.param_groups]

    @property
    def hooked(self) -> bool:
        """Whether the script's own code runs with each step, and so may change any tensor."""
        before = any(len(getattr(each, internals.HOOKS_BEFORE_STEP)) > 1 for each in self.all)
        return before or bool(internals.GLOBAL_HOOKS_BEFORE_STEP) or self.post_hooked

    @property
    def post_hooked(self) -> bool:
        after = any(getattr(each, internals.HOOKS_AFTER_STEP) for each in self.all)
        return after or bool(internals.GLOBAL_HOOKS_AFTER_STEP)

    def match_groups(self, groups: list[list[int]]) -> bool:
        """Add those of these groups that were added elsewhere. False if the two differ in some other way."""
        unmatched = [
            (optimizer, set(map(self._index, g["params"]))) for optimizer in self.all for g in optimizer.param_groups
        ]
        owner = None
        for group in groups:
            if unmatched and unmatched[0][1] == set(group):
                owner = unmatched.pop(0)[0]
            elif owner is None or any(optimizer is owner or members & set(group) for optimizer, members in unmatched):
                return False
            else:
                # add_param_group appends, so a new group follows one of its own optimizer.
                self.add_group(owner, group)
        return not unmatched

    def add_group(self, optimizer: Optimizer, group: list[int]) -> None:
        # torch wants names in every group, or in none.
        named = any("param_names" in each for each in optimizer.param_groups)
        parameters = [(self.model.manifest[at].name, self.model[at]) if named else self.model[at] for at in group]
        optimizer.add_param_group({"params": parameters})

    def groups(self) -> list[list[int]]:
        """The tensors in each parameter group."""
        return [[self._index(parameter) for parameter in group["params"]] for group in self.param_groups]

    def _index(self, parameter: Tensor) -> int:
        if (index := self.model.index_of(parameter)) is None:
            raise UsageError(
                f"The optimizer holds a tensor of shape {tuple(parameter.shape)} that is not a parameter of the model. "
                "Put everything that trains in one module, such as nn.ModuleDict({'net': net, 'head': head}), and "
                "pass that to join()."
            )
        return index

    def step(self, gradients: Mapping[int, Tensor], clip_norm: float | None) -> None:
        """Step with these gradients, which it may overwrite."""
        parameters = [self.model[index] for index in gradients]
        for parameter, gradient in zip(parameters, gradients.values(), strict=True):
            parameter.grad = _laid_out_like(gradient, parameter)
        if clip_norm is not None and parameters:
            _clip([parameter.grad for parameter in parameters if parameter.grad is not None], clip_norm)
        before = None if self._all_stock else self.hyperparameters()
        self._stepping = True
        try:
            for optimizer in self.all:
                optimizer.step()
        finally:
            self._stepping = False
            for parameter in self.model.model.parameters() if self.hooked else parameters:
                parameter.grad = None
        for old, new in zip(before, self.hyperparameters(), strict=False) if before else ():
            self._not_settings.update(name for name, _ in new.items() - old.items())

    def hyperparameters(self) -> Hyperparameters:
        return [
            {
                name: plain
                for name, value in group.items()
                if name not in self._not_settings and (plain := _plain(value)) is not None
            }
            for group in self.param_groups
        ]

    def adopt(self, hyperparameters: Hyperparameters) -> None:
        for group, values in zip(self.param_groups, hyperparameters, strict=False):
            for name, value in values.items():
                if name in self._not_settings:
                    continue
                if isinstance(group.get(name), Tensor):
                    group[name].fill_(value)
                elif _plain(group.get(name)) != value:
                    group[name] = value


def is_stock(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim")


def _check(optimizer: Optimizer) -> None:
    if not isinstance(optimizer, Optimizer):
        raise UsageError(f"join() needs a torch optimizer, or a list of them, and got {type(optimizer).__name__}.")
    if not hasattr(optimizer, internals.HOOKS_BEFORE_STEP):
        raise UsageError(
            f"{type(optimizer).__name__} never ran Optimizer.__init__, as a wrapper around another often does not, so "
            "join() cannot step it. Keep the plain loop, with paramserver.parallel(model) in place of join()."
        )
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure is not None and closure.default is inspect.Parameter.empty:
        raise UsageError(
            f"{type(optimizer).__name__} needs a closure to compute the loss again within a step, and the server "
            "has only gradients. Use an optimizer such as Adam or SGD."
        )


def _plain(value: object) -> float | bool | tuple[float, ...] | None:
    if isinstance(value, bool):
        return value
    if isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1):
        return float(value)
    if isinstance(value, tuple | list) and all(isinstance(each, Real | Tensor) for each in value):
        return tuple(map(float, value))
    return None


def _laid_out_like(gradient: Tensor, parameter: Tensor) -> Tensor:
    # A fused optimizer silently misreads a gradient whose strides are not its parameter's.
    if gradient.is_sparse or gradient.stride() == parameter.stride():
        return gradient.to(parameter.device, parameter.dtype)
    return torch.empty_like(parameter).copy_(gradient)


def _clip(gradients: list[Tensor], limit: float) -> None:
    """As torch's clip_grad_norm_, which cannot take sparse gradients. These are coalesced."""
    values = [internals.sparse_values(gradient) if gradient.is_sparse else gradient for gradient in gradients]
    norms = [torch.linalg.vector_norm(widened(value)).cpu() for value in values]
    scale = limit / (float(torch.linalg.vector_norm(torch.stack(norms))) + 1e-6)
    if scale < 1:
        for value in values:
            value.mul_(scale)

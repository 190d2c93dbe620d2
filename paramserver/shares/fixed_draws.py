"""What the check runs under: random operations return constants, and BatchNorm uses fixed statistics.

Dropout becomes the identity whichever kernel a device chooses, so that a CPU and a GPU can be compared.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from paramserver.protocol.tensors import internals

_UNIFORM, _NORMAL = 0.625, 0.375
"""Neither is zero, which would hide whatever it multiplies."""

_DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
_FILLS: dict[str, Callable[[dict[str, Any]], Any]] = {
    "rand": lambda a: _UNIFORM,
    "uniform": lambda a: a.get("from", 0) + _UNIFORM * (a.get("to", 1) - a.get("from", 0)),
    "randn": lambda a: _NORMAL,
    "normal": lambda a: a.get("mean", 0) + _NORMAL * a.get("std", 1),
    "randint": lambda a: a.get("low", 0),
    "random": lambda a: a.get("from", 0),
    "bernoulli": lambda a: a.get("p", a["self"] if a["overload"] in ("default", "out") else 0.5),
    "randperm": lambda a: torch.arange(a["n"]),
    "multinomial": lambda a: a["self"].topk(1 if a.get("replacement") else a["num_samples"]).indices,
    "poisson": lambda a: a["self"].round(),
    "binomial": lambda a: (a["count"] * a["prob"]).round(),
    internals.GAMMA: lambda a: a["self"],
    internals.DIRICHLET: lambda a: a["self"] / a["self"].sum(-1, keepdim=True),
    **dict.fromkeys(("exponential", "geometric", "log_normal", "cauchy"), lambda a: 1),
}


@functools.cache
def _treatment(operation: Any) -> tuple[str, list[str], str | None] | None:
    """The operation's plain name, its arguments' names, and the one that is a rate of dropout. None if it is usual."""
    name = operation.overloadpacket.__name__.removesuffix("_").removesuffix("_like")
    arguments = internals.argument_names(operation)
    rate = "p" if name in _DROPOUTS else next((each for each in arguments if each in ("dropout", "dropout_p")), None)
    return (name, arguments, rate) if rate or name in _FILLS or name.startswith("native_dropout") else None


class FixedDraws(internals.UncompiledDispatchMode):
    def __init__(self, generators: Sequence[Any]) -> None:
        """`generators` have just been seeded for the share. The first is the device's own."""
        super().__init__()
        self._default = generators[0]
        self._seeds = {
            internals.identity(each): each.initial_seed() for each in generators if type(each) is type(self._default)
        }
        self.dtypes: set[torch.dtype] = set()
        """Of every result, since the coarsest decides how closely two computations can agree."""
        self.needed_in_backward = False
        """Backward has a rate of dropout of its own, or will run some of forward again."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.needed_in_backward |= internals.under_saved_tensor_hooks() is not False
        if (treatment := _treatment(func)) is None:
            result = func(*args, **kwargs)
            if isinstance(result, Tensor) and args and isinstance(args[0], Tensor):
                self.dtypes.add(result.dtype)
            return result
        name, names, rate = treatment
        given = dict(zip(names, args, strict=False)) | kwargs
        generator = given.get("generator") or self._default
        # With a seed of the target's own, every share would draw the same numbers, and the check has to see that.
        if self._seeds.get(internals.identity(generator)) != generator.initial_seed():
            return func(*args, **kwargs)
        if rate:
            self.needed_in_backward |= bool(given.get(rate))
            args = [0.0 if each == rate else value for each, value in zip(names, args, strict=False)]
            return func(*args, **(kwargs | {rate: 0.0} if rate in kwargs else kwargs))
        if name.startswith("native_dropout"):
            self.needed_in_backward, kept = True, args[0].clone()
            return (kept, torch.ones_like(kept, dtype=torch.bool)) if name == "native_dropout" else kept
        value = _FILLS[name](given | {"overload": internals.overload_name(func)})
        result = func(*args, **kwargs)
        return result.copy_(value) if isinstance(value, Tensor) else result.fill_(value)


def uses_batch_statistics(module: nn.Module) -> bool:
    return isinstance(module, internals.BatchNorm) and (module.training or module.running_mean is None)


@contextlib.contextmanager
def fixed_statistics(modules: Sequence[nn.Module], device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    norms: list[tuple[Any, bool, bool]] = [
        (module, module.training, module.running_mean is None) for module in modules if uses_batch_statistics(module)
    ]
    for norm, _, untracked in norms:
        norm.training = False
        if untracked:
            like = torch.empty(0, device=device, dtype=dtype) if norm.weight is None else norm.weight
            norm.running_mean, norm.running_var = like.new_zeros(norm.num_features), like.new_ones(norm.num_features)
    try:
        yield
    finally:
        for norm, training, untracked in norms:
            norm.training = training
            if untracked:
                norm.running_mean = norm.running_var = None


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    """Compiled code would hide its operations, and would be compiled again for the check's few samples."""
    if internals.COMPILER in sys.modules and hasattr(torch.compiler, "set_stance"):
        with torch.compiler.set_stance("force_eager"):
            yield
    else:
        yield

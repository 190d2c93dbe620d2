"""`parallel`: the script runs once, on the server, and workers compute shares of its calls."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, overload

T = TypeVar("T", bound=Callable[..., Any])
_OMITTED: Any = object()


@overload
def parallel(
    target: T,
    *,
    dim: Any = 0,
    keep: Any = None,
    count: Any = None,
    max_share: int | None = None,
    strict: bool = False,
    **settings: Any,
) -> T: ...


@overload
def parallel(
    *,
    dim: Any = 0,
    keep: Any = None,
    count: Any = None,
    max_share: int | None = None,
    strict: bool = False,
    **settings: Any,
) -> Callable[[T], T]: ...


def parallel(
    target: Any = _OMITTED,
    *,
    dim: Any = 0,
    keep: Any = None,
    count: Any = None,
    max_share: int | None = None,
    strict: bool = False,
    **settings: Any,
) -> Any:
    """Make each call of `target` cut its batch into shares, which the server and the workers compute.

    Outputs and gradients are those of the whole batch. Where that is in doubt, the server computes the call whole, and
    says why.

    Args:
        target: A module, which is changed in place and returned, or a function. Without it, this returns a decorator.
        dim: The batch's dimension. Or a tree of dimensions shaped like the arguments, with None for what goes whole.
        keep: A hint: the key or position of the output that the script will read, or a list of them.
        count: Has no effect, since every denominator is followed.
        max_share: The most samples that a machine holds activations for at once.
        strict: Raise where a call would fall back to the server.
        settings: As for `join`, where they apply.
    """
    given = {"dim": dim, "keep": keep, "max_share": max_share, "strict": strict}
    if target is _OMITTED:
        return functools.partial(parallel, **given, **settings)
    # Imported here, so that the commands which need no torch start at once.
    from paramserver.parallel import startup
    from paramserver.parallel import target as targets
    from paramserver.shares import options

    checked = options.Options.checked(target, **given, batch_norm=startup.batch_norm_for(settings))
    if estimate := startup.estimate_for(settings):
        return estimate.wrap(target, checked)
    workforce = startup.workforce_for(settings)
    return targets.wrap(target, checked, workforce, startup.at_end)

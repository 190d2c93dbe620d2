"""Outputs that were left where they were computed. They act as their values, which are computed when first used."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from paramserver.protocol.errors import UsageError
from paramserver.protocol.tensors import internals
from paramserver.shares import graphs, stand_in, trees
from paramserver.shares.following.tags import Layout
from paramserver.shares.following.torch_calls import classify

_NO_READ = frozenset(
    {
        *("shape", "size", "dim", "ndim", "numel", "__len__", "dtype", "device", "layout", "element_size"),
        *("is_floating_point", "is_complex", "is_cpu", "is_cuda", "is_sparse", "is_nested", "is_quantized", "is_meta"),
        *("requires_grad", "grad_fn", "output_nr", "is_leaf", "grad", "retain_grad", "retains_grad"),
        *("register_hook", "backward", *internals.HOOK_TABLES),
    }
)


class Unread(Tensor):
    """It has its shape and its place in the graph."""

    fetch: Callable[[], Tensor]
    place: torch.device
    value: Tensor | None = None
    changed = False
    """The script has changed it in place, so that only its value knows its shape and its place."""

    @staticmethod
    def of(shape: Sequence[int], dtype: torch.dtype, device: torch.device, fetch: Callable[[], Tensor]) -> "Unread":
        made: Unread = internals.hollow(Unread, shape, dtype)
        made.fetch, made.place = fetch, device
        return made

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func.__self__ if func.__name__ in ("__get__", "__set__") else func, "__name__", "")
        first, sets = args[0] if args and type(args[0]) is Unread else None, func.__name__ == "__set__"
        if name in _NO_READ and not (sets and name == "requires_grad") and not (first is not None and first.changed):
            with internals.no_subclass_functions():
                return func(*args, **kwargs or {})
        args, kwargs = trees.mapped((args, kwargs or {}), value_of)
        result = func(*args, **kwargs)
        if first is None:
            return result
        if name == "detach":
            # `nn.Parameter` wants the same class, and `.data = ...` real memory.
            detached: Unread = internals.subclass_on(Unread, result)
            detached.fetch = result.detach
            return detached
        if sets or (classify(func).writes or name == "requires_grad_" or (kwargs or {}).get("inplace")):
            first.changed = True
            return first if result is args[0] else result
        return result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For what goes around torch's functions, as TorchScript does."""
        if func is internals.DEVICE_OF:
            return args[0].place
        if func is torch.ops.aten.detach.default:
            return Unread.of(args[0].shape, args[0].dtype, args[0].device, args[0].fetch)
        args, kwargs = trees.mapped((args, kwargs or {}), lambda x: x.fetch().detach() if type(x) is Unread else x)
        return func(*args, **kwargs)


class UnreadObject(stand_in.StandIn):
    """For an output that shares cannot join, such as a cache."""

    def __init__(self, kind: type, fetch: Callable[[], Any]) -> None:
        super().__init__(functools.partial(_outside_functions, fetch))
        vars(self)["kind"] = kind

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        kind: type = vars(self)["kind"]
        return kind


def _outside_functions(fetch: Callable[[], Any]) -> Any:
    value = fetch()
    if isinstance(value, Tensor) and value.requires_grad and internals.in_autograd_function():
        raise UsageError(
            "An output of a parallel call that its shares cannot join was first read by an autograd Function, which "
            "would lose its gradient. Read it before that, or name it in `keep`."
        )
    return value


def value_of(thing: Any) -> Any:
    """What an unread output stands for. Anything else is returned as it is."""
    if type(thing) is not Unread:
        return stand_in.fetched(thing) if type(thing) is UnreadObject else thing
    if thing.value is None:
        value = thing.fetch()
        with torch.inference_mode(False), torch.enable_grad():
            thing.value = _Filled.apply(thing, [value]) if thing.requires_grad else value.detach()
    return thing.value


def joined(layout: Layout | None, parts: Sequence[Tensor], device: torch.device, fetch: Callable[[], Tensor]) -> Tensor:
    """With the gradient of `layout.joined(parts)`, or with no layout that of the one part."""
    made: Tensor = _Joined.apply(layout, device, fetch, *parts)
    return made


class _Joined(graphs.Ours):
    @staticmethod
    def forward(ctx: Any, layout: Layout | None, device: torch.device, fetch: Any, *parts: Tensor) -> Tensor:
        shape, ctx.layout = list(parts[0].shape), layout
        ctx.set_materialize_grads(False)
        ctx.parts = [(part.shape[layout.dim] if layout else 0, part.device) for part in parts]
        if layout:
            shape[layout.dim] = sum(size for size, _ in ctx.parts)
        return Unread.of(shape, parts[0].dtype, device, fetch)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return (None,) * (3 + len(ctx.parts))
        parts = ctx.layout.split(gradient, [size for size, _ in ctx.parts]) if ctx.layout else [gradient]
        return None, None, None, *(part.to(device) for part, (_, device) in zip(parts, ctx.parts, strict=True))


class _Filled(graphs.Ours):
    @staticmethod
    def forward(ctx: Any, unread: Tensor, value: list[Tensor]) -> Tensor:
        return value[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None

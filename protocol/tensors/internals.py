"""Every private name of torch that we use, under one of our own. A release of torch may change any of them.

`tests/shares/test_internals.py` states what each must do, and refuses such a name anywhere else. Getters are
`attrgetter`s, since many are mapped over every tensor on every call.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from operator import attrgetter, methodcaller
from typing import Any

import torch
from torch import Tensor, nn, overrides
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.modules import module
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils import _python_dispatch
from torch.utils.data._utils.pin_memory import pin_memory as _pin_memory

# Tensors

version: Callable[[Tensor], int] = attrgetter("_version")
identity: Callable[[Any], int] = attrgetter("_cdata")
"""Of a storage or a generator, whichever Python object stands for it."""
backward_hooks: Callable[[Tensor], Any] = attrgetter("_backward_hooks")
base: Callable[[Tensor], Tensor | None] = attrgetter("_base")
sparse_values: Callable[[Tensor], Tensor] = methodcaller("_values")
sparse_indices: Callable[[Tensor], Tensor] = methodcaller("_indices")
has_storage = torch._C._has_storage
is_batched = torch._C._functorch.is_legacy_batchedtensor
"""As under `is_grads_batched`."""
is_wrapped_by_transform = torch._C._functorch.is_functorch_wrapped_tensor
PACK, PAD_PACKED = "_pack_padded_sequence", "_pad_packed_sequence"
"""The names of the functions within `pack_padded_sequence` and `pad_packed_sequence`."""


def storage_of(tensor: Tensor) -> int:
    return identity(tensor.untyped_storage())


def weak_storage(tensor: Tensor) -> object:
    """While it lives, no other storage gets the same identity."""
    return StorageWeakRef(tensor.untyped_storage())


def is_sole_user_of_memory(tensor: Tensor) -> bool:
    storage = tensor.untyped_storage()
    return bool(torch._C._storage_Use_Count(identity(storage)) <= 2)


GRADIENT = "grad", "_grad"
"""The attributes that give a tensor's gradient."""
ASKED_BEFORE_A_SWAP = "_use_count"
gradient: Callable[[Tensor], Tensor | None] = torch._C.TensorBase.grad.__get__  # type: ignore[union-attr]
set_gradient: Callable[[Tensor, Tensor | None], None] = torch._C.TensorBase.grad.__set__  # type: ignore[union-attr]
"""These two go around whatever a class puts in the place of those attributes."""


def _gradients_holders(leaf: Tensor) -> tuple[int, int]:
    found: Any = gradient(leaf)
    return sys.getrefcount(found), found._use_count()


def shares_its_gradient(leaf: Tensor) -> bool:
    """Whether anything but the leaf holds its gradient, or that gradient's memory."""
    if gradient(leaf) is None:
        return False
    if _gradients_holders(leaf) != _unshared():
        return True
    found: Any = gradient(leaf)
    return not (found.is_sparse or is_sole_user_of_memory(found))


@functools.cache
def _unshared() -> tuple[int, int]:
    leaf = torch.empty(1, device="cpu")
    set_gradient(leaf, torch.empty(1, device="cpu"))
    return _gradients_holders(leaf)


def hollow(kind: Any, shape: Sequence[int], dtype: torch.dtype) -> Any:
    """A tensor with no memory, whose class must answer DEVICE_OF. `x.data = it` raises, where x would later crash."""
    return Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=torch.device("meta"), dispatch_device=True)


DEVICE_OF = torch.ops.prim.device.default
subclass_on = Tensor._make_subclass
"""Makes one of a subclass on a tensor's memory."""
no_subclass_functions = torch._C.DisableTorchFunctionSubclass
HOOK_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")


def gradient_hooks(tensor: Tensor) -> list[dict[int, Any]]:
    """Those of its tables of hooks that have any."""
    return [hooks for hooks in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks) if hooks]


# Autograd

next_place_in_graph = torch._C._autograd._get_sequence_nr
"""Of the nodes that are ready, backward runs that with the highest place."""
function_of: Callable[[Any], type] = attrgetter("_forward_cls")
"""The autograd Function whose backward a node is."""
retains_graph = torch._C._autograd._get_current_graph_task_keep_graph
accumulates_everywhere = torch.autograd._is_checkpoint_valid
"""Whether this is a plain backward, and neither `autograd.grad` nor one with `inputs`."""
will_run = torch._C._will_engine_execute_node
_saved_tensor_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)


def place_in_graph(node: Any) -> int:
    return int(node._sequence_nr())


def set_place_in_graph(node: Any, place: int) -> None:
    node._set_sequence_nr(place)


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass: call this at its end."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def run_backward(
    outputs: Sequence[Tensor], gradients: Sequence[Tensor], retain: bool, again: bool = False, of: Sequence[Tensor] = ()
) -> Any:
    """As `autograd.backward`, or with `of` as `autograd.grad`. Those would turn the function modes off."""
    return torch.autograd.graph._engine_run_backward(
        tuple(outputs), tuple(gradients), retain, again, tuple(of), allow_unreachable=True, accumulate_grad=not of
    )


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def under_saved_tensor_hooks() -> bool:
    if _saved_tensor_hooks:
        return _saved_tensor_hooks(True) is not None
    # Before 2.8 it shows only in that torch refuses to disable hooks that are in force.
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


def in_autograd_function() -> bool:
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


transform = torch._C._functorch.peek_interpreter_stack
"""The innermost of `torch.func` that is running, or None."""


def under_transform() -> bool:
    """Of `torch.func`, or forward-mode differentiation."""
    return transform() is not None or torch.autograd.forward_ad._current_level >= 0


def is_tracing() -> bool:
    return bool(torch._C._get_tracing_state())


# Modules

MODULES, PARAMETERS, BUFFERS = "_modules", "_parameters", "_buffers"
"""The attributes that hold a module's members."""
CALL = "_compiled_call_impl"
"""The attribute that a module calls in place of its plain call. Copies leave it out."""
plain_call: Callable[[nn.Module], Callable[..., Any]] = attrgetter("_call_impl")
MODULE_CALL = nn.Module._wrapped_call_impl.__code__
"""It passes a call on to the hook."""
COND = torch.ops.higher_order.cond
BATCH_NORM = nn.modules.batchnorm._BatchNorm
MODULE_TO = nn.Module._apply.__code__
"""What `Module.to` and its like run."""
GLOBAL_MODULE_HOOKS = [
    getattr(module, f"_global_{way}{when}_hooks") for way in ("forward", "backward") for when in ("", "_pre")
]


def has_hooks(of: nn.Module) -> bool:
    return bool(any(forward_hook_tables(of)) or has_backward_hooks(of) or any(GLOBAL_MODULE_HOOKS))


def forward_hook_tables(of: nn.Module) -> tuple[Any, Any]:
    return of._forward_pre_hooks, of._forward_hooks


def has_backward_hooks(of: nn.Module) -> bool:
    return bool(of._backward_hooks or of._backward_pre_hooks)


def unsaved_buffers(of: nn.Module) -> set[str]:
    return getattr(of, "_non_persistent_buffers_set", set())


# The compiler

COMPILER = "torch._dynamo"
COMPILERS_NOTES = "_dynamo"
"""How the attributes begin that it leaves on tensors."""
uncompiled_module: Callable[[Any], nn.Module] = attrgetter("_orig_mod")


def uncompiled_function(function: Any) -> Any:
    """None unless the compiler made this one."""
    its_own = function.__globals__.get("__name__", "").startswith(COMPILER)
    return getattr(function, "_torchdynamo_orig_callable", None) if its_own else None


# Operations and modes

OPERATIONS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
BOOKKEEPING = ("_set_grad_enabled", "_record_function", "_parse_to", "_has_compatible_shallow_copy_type")
"""How the names begin of functions that a mode sees, and that read no tensor's values."""
NESTED_FAST_PATH = "_nested_tensor_from_mask_left_aligned"
"""What `nn.TransformerEncoder` calls when it considers nested tensors."""
DispatchMode = _python_dispatch.TorchDispatchMode
no_dispatch_modes = _python_dispatch._disable_current_modes
no_function_modes = torch._C.DisableTorchFunction
function_modes_again = torch._C._EnableTorchFunction
function_modes = overrides._get_current_function_mode_stack
push_function_mode, pop_function_mode = overrides._push_mode, overrides._pop_mode
autocast_switches: Callable[[torch.autocast], tuple[bool, bool]] = attrgetter("_enabled", "_cache_enabled")


class UncompiledDispatchMode(_python_dispatch.TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled under it. Torch's guard against that would import the compiler, and slow every call."""
        return False


def defaults(operation: Any) -> dict[str, Any]:
    """Of all of its arguments, in order."""
    return {argument.name: argument.default_value for argument in operation._schema.arguments}


def mutates(operation: Any) -> bool:
    return bool(operation._schema.is_mutable)


@functools.cache
def is_composite(operation: Any) -> bool:
    """Whether it is only a way of calling other operations."""
    return bool(operation.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd))


def default_device_mode() -> Any:
    return getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)


def mps_generator() -> torch.Generator:
    return torch.mps._get_default_mps_generator()


# Optimizers, schedulers and loaders

GLOBAL_HOOKS_BEFORE_STEP, GLOBAL_HOOKS_AFTER_STEP = _global_optimizer_pre_hooks, _global_optimizer_post_hooks
HOOKS_BEFORE_STEP, HOOKS_AFTER_STEP = "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"
INNER_SCHEDULERS, LAST_RATES = "_schedulers", "_last_lr"
"""A scheduler's attributes, and keys of its state."""
RUNNING_ITERATOR, MAKES_ITERATOR = "_iterator", "_get_iterator"
"""A loader's attribute that holds its persistent processes, and its method that starts a pass."""
pin_memory = _pin_memory


def mark_as_stepped(optimizers: Sequence[Optimizer]) -> None:
    for optimizer in optimizers:
        optimizer._opt_called = True  # type: ignore[attr-defined]


def has_scaled(scaler: torch.amp.GradScaler) -> bool:
    return scaler._scale is not None

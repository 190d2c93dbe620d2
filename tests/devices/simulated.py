"""A second device, made of main memory, that behaves as an accelerator does. Importing this registers it as "sim".

Its tensors cannot be mixed with the CPU's. Its work takes time that only waiting for it shows. It has its own random
numbers and its own rounding of matrix products, and its memory can be limited. A bad index ruins it, as on CUDA, and it
can do without float64, as MPS does. It cannot be unregistered, so only processes that a test starts may import it.
"""

import contextlib
import os
import re
import time
import types
import weakref

import torch
from torch.utils import _pytree as pytree
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten, NAME = torch.ops.aten, "sim"
_ON_THE_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_PRODUCTS = {aten.mm, aten.addmm, aten.bmm}
_MAY_MIX = {aten.copy_.default, aten._copy_from.default, aten.index.Tensor, aten.index_put_.default}
_MAY_MIX |= {aten._index_put_impl_.default}


class Backend(types.ModuleType):
    """`torch.sim`."""

    def __init__(self):
        super().__init__(f"torch.{NAME}")
        self.default_generators = (torch.Generator(),) * self.device_count()
        self.pace = 0.0
        """Seconds for each row of a matrix product."""
        self.limit, self.allocated, self.busy_until = float("inf"), 0, 0.0
        self.has_float64, self.ruined = not os.environ.get("SIM_LACKS_FLOAT64"), False
        self.downloaded = 0
        """Bytes that were copied to main memory."""

    is_available = is_initialized = staticmethod(lambda: True)
    device_count, current_device = staticmethod(lambda: int(os.environ.get("SIM_COUNT", 1))), staticmethod(lambda: 0)
    empty_cache = staticmethod(lambda: None)
    _is_in_bad_fork, set_device = staticmethod(lambda: False), staticmethod(lambda _: None)
    get_amp_supported_dtype = staticmethod(lambda: [torch.float16, torch.bfloat16])
    device = staticmethod(lambda _: contextlib.nullcontext())

    def synchronize(self, device=None):
        time.sleep(max(0.0, self.busy_until - time.perf_counter()))

    def manual_seed_all(self, seed):
        self.default_generators[0].manual_seed(seed)

    def get_rng_state(self, device=None):
        return self.default_generators[0].get_state()

    def set_rng_state(self, state, device=None):
        self.default_generators[0].set_state(state)


backend = Backend()
_setup_privateuseone_for_python_backend(NAME, backend)
DEVICE = torch.device(NAME, 0)
# A backend that is written in Python has no way to register this.
torch.accelerator.synchronize = backend.synchronize
# So that `Module.to` keeps each parameter's identity, as it does for CUDA.
torch.__future__.set_swap_module_params_on_conversion(True)


def _release(size):
    backend.allocated -= size


def _storage_on(host):
    if backend.allocated + (size := host.nbytes()) > backend.limit:
        raise torch.OutOfMemoryError(f"{NAME} out of memory. Tried to allocate {size} bytes.")
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), DEVICE, size)
    # torch keeps a storage's Python object for as long as the storage.
    storage.host, backend.allocated = host, backend.allocated + size
    weakref.finalize(host, _release, size)
    return storage


def _point(tensor, storage, like):
    where = like.storage_offset(), like.shape, like.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(_ON_THE_CPU, tensor, storage, *where)


def _from_host(tensor):
    if tensor.dtype is torch.float64 and not backend.has_float64:
        raise TypeError(f"Cannot convert a {NAME} tensor to float64, which that device does not support.")
    made = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    return _point(made, _storage_on(tensor.untyped_storage()), tensor)


def _on_host(tensor):
    made = torch.empty(0, dtype=tensor.dtype, device="cpu")
    if (host := getattr(tensor.untyped_storage(), "host", None)) is None:
        return made.new_empty(tensor.shape)
    return made.set_(host, tensor.storage_offset(), tensor.shape, tensor.stride())


def _is_ours(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def _run(op, *args, **kwargs):
    if op.is_view or op.overloadpacket is aten.set_:
        return op.redispatch(_ON_THE_CPU, *args, **kwargs)
    if backend.ruined:
        raise RuntimeError(f"{NAME} error: device-side assert triggered")
    tensors = [each for each in pytree.tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    if op not in _MAY_MIX and any(each.is_cpu and each.ndim for each in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} found {DEVICE} and cpu")
    if op is aten._local_scalar_dense.default or (op in _MAY_MIX and any(each.is_cpu for each in tensors)):
        backend.synchronize()
        backend.downloaded += sum(each.nbytes for each in tensors[1:] if tensors[0].is_cpu and _is_ours(each))
    hosts = {id(each): (each, _on_host(each)) for each in tensors if _is_ours(each)}

    def to_host(value):
        if isinstance(value, torch.device) and value.type == NAME:
            return torch.device("cpu")
        return hosts[id(value)][1] if id(value) in hosts else value

    # A number that torch had wrapped in a tensor arrives as a number.
    wrapped = any(
        str(a.type) == "Tensor" and isinstance(b, int | float) for a, b in zip(op._schema.arguments, args, strict=False)
    )
    host_args, host_kwargs = pytree.tree_map(to_host, (args, kwargs))
    with _own_numbers() if torch.Tag.nondeterministic_seeded in op.tags else contextlib.nullcontext():
        try:
            result = (op.overloadpacket if wrapped else op)(*host_args, **host_kwargs)
        except (IndexError, RuntimeError) as error:
            backend.ruined = bool(re.search("out of (bounds|range)|offsets", str(error)))
            raise
    if op.overloadpacket in _PRODUCTS:
        backend.busy_until = max(backend.busy_until, time.perf_counter()) + backend.pace * len(result)
        result.copy_(result.nextafter(result * 2))
    for tensor, host in hosts.values():
        # An argument named `out` may have been resized.
        if (host.shape, host.stride()) != (tensor.shape, tensor.stride()):
            _point(tensor, _storage_on(host.untyped_storage()), host)
    given = {id(host): tensor for tensor, host in hosts.values()} | {id(t): t for t in tensors if t.is_cpu}
    return pytree.tree_map_only(torch.Tensor, lambda t: given[id(t)] if id(t) in given else _from_host(t), result)


@contextlib.contextmanager
def _own_numbers():
    """The same seed gives other numbers than on the CPU."""
    own, former = backend.default_generators[0], torch.get_rng_state()
    torch.default_generator.manual_seed(int(torch.randint(1 << 62, (), generator=own, device="cpu")))
    try:
        yield
    finally:
        torch.set_rng_state(former)


def _convolution_backward(gradient, x, weight, *rest):
    bias = [weight.shape[1] * rest[5] if rest[3] else len(weight)]
    return _run(aten.convolution_backward.default, gradient, x, weight, bias, *rest)


def _lstm_cell(inputs, hidden, cell, input_bias=None, hidden_bias=None):
    enter, forget, new, leave = (inputs + hidden + (0 if input_bias is None else input_bias + hidden_bias)).chunk(4, 1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * new.tanh()
    return leave.sigmoid() * cell.tanh(), cell, cell.detach()


def _gru_cell(inputs, hidden, state, input_bias=None, hidden_bias=None):
    ours, its = (
        each.chunk(3, 1)
        for each in ((inputs, hidden) if input_bias is None else (inputs + input_bias, hidden + hidden_bias))
    )
    update, new = (ours[1] + its[1]).sigmoid(), (ours[2] + (ours[0] + its[0]).sigmoid() * its[2]).tanh()
    return new + update * (state - new), state.detach()


def _autocast(op, wide):
    """As on CUDA, and unlike on the CPU, softmax and layer norm give float32."""

    def run(*args, **kwargs):
        dtype = torch.float32 if wide else torch.get_autocast_dtype(NAME)
        with torch.autocast(NAME, enabled=False):
            cast = lambda each: each.to(dtype) if each.is_floating_point() and each.itemsize < 8 else each  # noqa: E731
            return op(*pytree.tree_map_only(torch.Tensor, cast, args), **kwargs)

    return run


_fallback, _kernels = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_fallback.fallback(_run, "PrivateUse1")
for _name, _kernel in {
    "copy_": lambda *args, **kwargs: _run(aten.copy_.default, *args, **kwargs),
    "convolution_overrideable": lambda *args: _run(aten.convolution.default, *args),
    "convolution_backward_overrideable": _convolution_backward,
}.items():
    _kernels.impl(_name, _kernel, "PrivateUse1")
_kernels.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")
_kernels.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradPrivateUse1")
_fallback.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
for _op in (aten.linear.default, aten.conv2d.default, aten.softmax.int, aten.layer_norm.default):
    _kernels.impl(_op, _autocast(_op, _op in (aten.softmax.int, aten.layer_norm.default)), "AutocastPrivateUse1")

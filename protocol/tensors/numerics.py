"""Questions about a tensor's values that must have an answer for every dtype."""

import cmath

import torch
import xxhash
from torch import Tensor

from paramserver.protocol.tensors import internals


def digest(tensor: Tensor) -> bytes:
    """Tells whether two tensors are identical. It is quick, and no defence against forgery."""
    return xxhash.xxh3_128_digest(bytes_of(tensor))


def bytes_of(tensor: Tensor) -> bytes | memoryview:
    flat = tensor.detach().cpu().resolve_conj().contiguous().view(-1)
    return flat.view(torch.uint8).numpy().data if flat.numel() else b""


def finite(tensor: Tensor) -> bool:
    tensor = internals.sparse_values(tensor) if tensor.is_sparse else tensor.detach()
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return True
    if tensor.itemsize == 1:
        tensor = tensor.float()
    # A sum is one pass with no allocation, and is finite only if every term is. It can overflow, hence the second look.
    return cmath.isfinite(tensor.sum().item()) or bool(tensor.isfinite().all())


def identical(one: Tensor, other: Tensor) -> bool:
    """Equal, where NaN equals NaN."""
    if one.is_floating_point() or one.is_complex():
        one, other = widened(one), widened(other)
    return torch.equal(one, other) or (not finite(one) and digest(one) == digest(other))


def widened(tensor: Tensor) -> Tensor:
    """In a dtype that has every operation, and in which a long sum does not round away its later terms."""
    if tensor.is_floating_point():
        return tensor.float() if tensor.itemsize < 4 else tensor
    if tensor.is_complex():
        return tensor.to(torch.promote_types(tensor.dtype, torch.complex64))
    return tensor.long()


def counts(tensor: Tensor) -> bool:
    """Whether this is a buffer of signed integers, which travel as differences."""
    return tensor.dtype in (torch.int8, torch.int16, torch.int32, torch.int64)

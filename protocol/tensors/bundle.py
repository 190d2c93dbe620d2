"""One side of a parallel call on one machine: a share's arguments, its outputs, or their gradients."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Bundle(NamedTuple):
    description: bytes
    """What holds the tensors. From the server it may be a pickle. From a worker it is msgpack, and is not trusted."""
    tensors: Sequence[Tensor]
    """Dense, of the dtypes in `buckets.DTYPES`, on any device. They arrive contiguous, on the CPU, and the
    receiver's own."""

"""A target as workers hold it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor


@dataclass(frozen=True)
class Program:
    target: int
    """The same for as long as the target lives."""
    name: str
    code: bytes
    """Its pickle. Other bytes are sent again."""
    tensors: Mapping[int, Tensor]
    """The live tensors that `code` refers to, none overlapping another. The engine finds and sends their changes.

    A key is unique in the process, and stands for one shape, dtype and order of strides for good.
    """
    differentiable: Mapping[int, Tensor]
    """Those that may get a gradient, by the key under which a worker emits it. Keys last as above."""
    in_main_memory: tuple[int, ...] = ()
    """The keys of those that stay off a worker's GPU."""

    @cached_property
    def accelerators(self) -> set[torch.device]:
        return {tensor.device for tensor in self.tensors.values() if not tensor.is_cpu}

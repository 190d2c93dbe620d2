"""One side of a parallel call on one machine: a share's arguments, its outputs, or their gradients."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from paramserver.protocol.errors import ProtocolError
from paramserver.protocol.tensors import buckets
from paramserver.protocol.tensors.buckets import SET, Item
from paramserver.protocol.transport.memory import Bucket


class Bundle(NamedTuple):
    description: bytes
    """What holds the tensors. From the server it may be a pickle. From a worker it is msgpack, and is not trusted."""
    tensors: Sequence[Tensor]
    """Dense, of the dtypes in `buckets.DTYPES`, on any device. They arrive contiguous, on the CPU, and the
    receiver's own."""


def to_items(bundle: Bundle) -> list[Item]:
    description = torch.from_numpy(np.frombuffer(bytearray(bundle.description), np.uint8))
    return [Item(place, SET, (tensor,)) for place, tensor in enumerate([description, *bundle.tensors])]


def from_bucket(bucket: Bucket | None) -> Bundle:
    items = buckets.unpack(bucket) if bucket else []
    if not items or any(len(item.parts) != 1 for item in items) or items[0].parts[0].dtype != torch.uint8:
        raise ProtocolError("a call's tensors without their description")
    description, *tensors = (item.parts[0] for item in items)
    return Bundle(description.numpy().tobytes(), [tensor.clone() for tensor in tensors])

"""What a script may loop over."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import xxhash
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset

from paramserver.protocol.errors import UsageError
from paramserver.protocol.messages import Source


@dataclass(frozen=True)
class Loop:
    """The arguments of one call of `batches` or `steps`."""

    source: Source
    data: Any = None
    limit: int | None = None
    max_share: int | None = None
    compare: bool = True

    @classmethod
    def of_steps(cls, count: int) -> "Loop":
        return cls(Source("steps"), limit=whole_number("run.steps()", count, 0))

    @classmethod
    def of_batches(
        cls, data: Any, limit: int | None, max_share: int | None, own_data: bool, compare: bool = True
    ) -> "Loop":
        source = _describe(data, own_data)
        if max_share is not None and source.kind != "batches":
            raise UsageError("max_share splits the batches of a DataLoader. These items go whole, so leave it out.")
        return cls(
            source,
            data,
            None if limit is None else whole_number("limit", limit, 0),
            None if max_share is None else whole_number("max_share", max_share, 1),
            compare,
        )


def whole_number(what: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise UsageError(f"{what} needs a whole number of {least} or more, and got {value!r}.")
    return int(value)


def _describe(data: Any, own_data: bool) -> Source:
    if own_data and (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        return Source("own")
    if isinstance(data, DataLoader):
        if not isinstance(data.dataset, IterableDataset):
            return _describe_loader(data)
    elif hasattr(data, "__len__") and hasattr(data, "__getitem__") and not isinstance(data, Mapping | IterableDataset):
        return Source("items", len(data))
    if not isinstance(data, Iterable):
        raise UsageError(f"run.batches() needs a DataLoader or a sequence, and got {type(data).__name__}.")
    raise UsageError(
        f"This {type(data).__name__} cannot be read by index, so every worker would train on the same data. Use a "
        "DataLoader over a map-style dataset, or a list. If each worker has data of its own, pass own_data=True."
    )


def _describe_loader(loader: DataLoader[Any]) -> Source:
    for sampler in (loader.sampler, getattr(loader.batch_sampler, "sampler", None)):
        if isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1:
            raise UsageError(
                "The loader has a DistributedSampler, so the run would see only part of the data. The server deals "
                "out the samples: use shuffle=True, and give batch_size for all workers together."
            )
    dataset, picks = loader.dataset, None
    length = len(dataset) if hasattr(dataset, "__len__") else None
    # An unseeded random_split gives each machine other training samples, and so trains on the test set.
    while isinstance(dataset, Subset):
        picks = picks or xxhash.xxh3_128()
        picks.update(np.asarray(dataset.indices).astype("<i8").tobytes())
        dataset = dataset.dataset
    return Source("items" if loader.batch_sampler is None else "batches", length, picks and picks.digest())

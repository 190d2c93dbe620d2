"""Gets a loader's indices as iterating over it would, without loading any data."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader, RandomSampler, SequentialSampler, SubsetRandomSampler

from paramserver.protocol.errors import UsageError
from paramserver.protocol.tensors import internals


def holders(loader: Any) -> list[Any]:
    """The loader, and the samplers within it."""
    found = [loader]
    for holder in found:
        for name in ("sampler", "batch_sampler"):
            inner = getattr(holder, "__dict__", {}).get(name)
            if inner is not None and not any(inner is each for each in found):
                found.append(inner)
    return found


def draw_seed(loader: DataLoader[Any]) -> None:
    """iter(loader) draws one for its processes. Doing the same gives the batches of the plain script."""
    torch.empty((), dtype=torch.int64).random_(generator=loader.generator)


def requests(loader: DataLoader[Any], *, starts_processes: bool) -> Iterator[Any]:
    """What the loader would ask of its dataset for each batch: a list of indices, or with no batch_size one."""
    if has_own_iter(loader):
        return _through_own_iter(loader, starts_processes)
    sampler: Iterable[Any] = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    if not starts_processes:
        return iter(sampler)
    first = iter(sampler)
    draw_seed(loader)
    # With processes, torch begins the sampler twice, which shows in one that shuffles at once.
    return iter(sampler) if loader.num_workers else first


def is_stock(sampler: Any) -> bool:
    """Whether `stock_indices` can stand in for it."""
    if type(sampler) is RandomSampler:
        return not sampler.replacement and sampler.num_samples == len(sampler.data_source)
    if type(sampler) is SubsetRandomSampler:
        indices = sampler.indices
        return isinstance(indices, np.ndarray | torch.Tensor) and indices.ndim == 1 and _whole(np.asarray(indices[:1]))
    return type(sampler) is SequentialSampler


def _whole(array: NDArray[Any]) -> bool:
    return array.dtype.kind == "i"


def stock_indices(sampler: Any, *, exhausted: bool) -> NDArray[Any] | None:
    """The sampler's indices, or None for 0, 1, 2 and so on. torch itself makes a list, at 40 bytes for each."""
    if type(sampler) is SequentialSampler:
        return None
    count, generator = len(sampler), sampler.generator
    dtype = torch.int32 if count < 2**31 else torch.int64
    if type(sampler) is SubsetRandomSampler:
        picked: NDArray[Any] = np.asarray(sampler.indices)[torch.randperm(count, generator=generator, dtype=dtype)]
        return picked
    if generator is None:
        generator = torch.Generator().manual_seed(int(torch.empty((), dtype=torch.int64).random_()))
    order = torch.randperm(count, generator=generator, dtype=dtype, device=generator.device)
    if exhausted and sampler.generator:
        # RandomSampler ends by drawing another permutation, and using none of it.
        torch.randperm(count, generator=generator, dtype=dtype, device=generator.device)
    return order.cpu().numpy()


def has_own_iter(loader: DataLoader[Any]) -> bool:
    return any(
        getattr(type(loader), name) is not getattr(DataLoader, name) for name in ("__iter__", internals.MAKES_ITERATOR)
    )


def _through_own_iter(loader: DataLoader[Any], starts_processes: bool) -> Iterator[Any]:
    """Run a subclass's `__iter__` on stand-ins for its batches.

    It may reorder, skip or repeat them, and steer its sampler. Workers load the data without it, so it may not look.
    """
    looked: list[str] = []

    class Batch:
        def __init__(self, request: Any) -> None:
            object.__setattr__(self, "request", request)

        def __getattribute__(self, name: str) -> Any:
            looked.append("works on each batch")
            return object.__getattribute__(self, name)

    dataset = loader.dataset

    class Indices:
        def __len__(self) -> int:
            return len(dataset)  # type: ignore[arg-type]

        def __getitem__(self, index: Any) -> Any:
            return index

        def __getattr__(self, name: str) -> Any:
            if not name.startswith("__") and hasattr(dataset, name):
                looked.append(f"uses the dataset's {name}")
            raise AttributeError(name)

        def __setattr__(self, name: str, value: Any) -> None:
            looked.append(f"sets the dataset's {name}")

    stand_ins = {"dataset": Indices(), "collate_fn": Batch, "num_workers": 0, "timeout": 0, "pin_memory": False}
    stand_ins |= {
        internals.RUNNING_ITERATOR: None,
        "generator": loader.generator if starts_processes else torch.Generator(),
    }
    real = {name: vars(loader).get(name) for name in stand_ins}
    vars(loader).update(stand_ins)
    cause = None
    try:
        for batch in loader:
            if type(batch) is not Batch:
                looked.append("makes batches of its own")
            if looked:
                break
            yield object.__getattribute__(batch, "request")
    except Exception as error:
        cause = error
        looked.append("works on each batch")
    finally:
        vars(loader).update(real)
    if looked:
        raise UsageError(
            f"{type(loader).__name__}.__iter__ {looked[0]}, and workers load their shares without it. Move that work "
            "into the dataset, a collate_fn or the loop. Or keep the loader and a plain loop over it, with "
            "paramserver.parallel(model)."
        ) from cause

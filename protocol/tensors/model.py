"""A model's tensors, numbered alike on every machine whatever order they were registered in."""

import re
from collections import defaultdict
from collections.abc import Collection

import torch
from torch import Tensor, nn

from paramserver.protocol import limits
from paramserver.protocol.errors import UsageError
from paramserver.protocol.messages import TensorSpec
from paramserver.protocol.tensors import buckets, internals
from paramserver.protocol.transport.memory import Bucket

_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.")


def plain_names(names: Collection[str]) -> dict[str, str]:
    """Each name without what DataParallel and torch.compile add, unless that would make two alike."""
    plain = {name: _WRAPPERS.sub("", name) for name in names}
    return plain if len(set(plain.values())) == len(plain) else {name: name for name in names}


class ModelTensors:
    """Parameters, and the buffers that a state_dict would hold. A tied tensor counts once."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._homes, self.manifest = _survey(model)
        self.parameters = [index for index, spec in enumerate(self.manifest) if not spec.buffer]
        self.buffers = [index for index, spec in enumerate(self.manifest) if spec.buffer]
        self._indices = {id(self[index]): index for index in self.parameters}
        self.nbytes = sum(self[index].nbytes for index in range(len(self)))
        self._shared: dict[int, Tensor] = {}
        self._refuse_shared_memory()

    def _refuse_shared_memory(self) -> None:
        """A change that travels as a difference would be added to such memory twice."""
        starts: dict[tuple[torch.device, int], str] = {}
        for index, spec in enumerate(self.manifest):
            if (tensor := self[index]).numel() and tensor.data_ptr():
                first = starts.setdefault((tensor.device, tensor.data_ptr()), spec.name)
                if first != spec.name:
                    raise UsageError(
                        f"{first} and {spec.name} are two tensors in the same memory. To tie them, assign the "
                        "parameter itself (head.weight = embedding.weight), and transpose it in forward() if need "
                        "be. Otherwise give one of them a clone()."
                    )

    def __len__(self) -> int:
        return len(self.manifest)

    def __getitem__(self, index: int) -> Tensor:
        # Looked up each time, because `self.count = self.count + 1` replaces a buffer.
        module, attribute = self._homes[index]
        tensor: Tensor = getattr(module, attribute)
        return tensor

    def index_of(self, parameter: Tensor) -> int | None:
        return self._indices.get(id(parameter))

    def alias(self, bucket: Bucket) -> None:
        """Make the bucket's memory the parameters' own."""
        for item in buckets.unpack(bucket):
            parameter = self[item.tensor]
            if not parameter.is_cpu:
                raise UsageError("hogwild shares the weights in main memory. Keep the model on the CPU, or use async.")
            parameter.data = self._shared[item.tensor] = buckets.whole(item, parameter)

    def strayed(self) -> list[int]:
        """The aliased parameters that `parameter.data = ...` has since moved to other memory."""
        return [index for index, home in self._shared.items() if self[index].data_ptr() != home.data_ptr()]

    def bring_back(self) -> None:
        """Alias those again, with the values that they have now."""
        for index in self.strayed():
            self[index].data = self._shared[index].copy_(self[index].detach())

    def unalias(self) -> None:
        """Give the parameters private memory again."""
        for index in self._shared:
            self[index].data = self[index].data.clone()
        self._shared = {}

    def check_unchanged(self) -> None:
        """Tensors may change their values after `join`, and nothing else."""
        homes, manifest = _survey(self.model)
        changed = sorted(spec.name for spec in set(manifest) ^ set(self.manifest))
        if not changed:
            self._homes = homes
            changed = [manifest[index].name for index in self.parameters if self.index_of(self[index]) != index]
        if changed:
            raise UsageError(
                f"{changed[0]} was added, removed, replaced, resized or converted after join(). Finish building the "
                "model before join(), with one forward pass if that creates or sizes tensors, and then change "
                "weights in place (copy_, load_state_dict). A buffer that is only a cache takes persistent=False."
            )


def _survey(model: nn.Module) -> tuple[list[tuple[nn.Module, str]], list[TensorSpec]]:
    homes: dict[str, tuple[nn.Module, str]] = {}
    aliases: defaultdict[int, list[str]] = defaultdict(list)
    for prefix, module in model.named_modules(remove_duplicate=False):
        members = [
            *module.named_parameters(recurse=False, remove_duplicate=False),
            *module.named_buffers(recurse=False, remove_duplicate=False),
        ]
        for attribute, tensor in members:
            if attribute not in internals.unsaved_buffers(module):
                name = f"{prefix}.{attribute}" if prefix else attribute
                homes[name] = (module, attribute)
                aliases[id(tensor)].append(name)
    if len(aliases) > limits.TENSORS:
        raise UsageError(f"The model has {len(aliases):,} tensors, and the limit is {limits.TENSORS:,}. Merge some.")
    plain = plain_names(homes)
    chosen = sorted((min(names, key=plain.__getitem__) for names in aliases.values()), key=plain.__getitem__)
    return [homes[name] for name in chosen], [_spec(plain[name], getattr(*homes[name])) for name in chosen]


def _spec(name: str, tensor: Tensor) -> TensorSpec:
    if nn.parameter.is_lazy(tensor):
        raise UsageError(f"{name} belongs to a lazy layer and has no shape yet. Run one forward pass before join().")
    if tensor.is_meta:
        raise UsageError(f"{name} is on the meta device. Give the model real weights (to_empty) before join().")
    if str(tensor.layout) != "torch.strided" or tensor.dtype not in buckets.NAMES:
        raise UsageError(
            f"{name} is {tensor.dtype} with layout {tensor.layout}, which cannot be sent. Store it as an ordinary "
            "dense tensor, or if it is a constant, as a buffer with persistent=False."
        )
    if problem := limits.too_many_dimensions(name, tensor.shape):
        raise UsageError(problem)
    return TensorSpec(name, buckets.NAMES[tensor.dtype], tuple(tensor.shape), not isinstance(tensor, nn.Parameter))

"""Fine-tuning the pretrained encoder of examples/finetune.py on 1 Gbit: time a step beside DDP, and memory."""

import copy
import importlib.util
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from benchmarks import peers
from benchmarks.cluster import Script, codec, train
from benchmarks.job import Job
from benchmarks.lan import UNLIMITED
from benchmarks.report import Bench, Case, Row, Skipped, memory_row
from benchmarks.timing import Outcome, byte_count
from benchmarks.workloads import Workload

MBIT, LOCAL_STEPS = 1000, 10
POWER_SGD = "DDP, PowerSGD rank 4"
# Settings, then (steps, warm-up) in a full run and in a quick one. `auto` has chosen for good after 16 updates.
CONTENDERS: dict[str, tuple[dict[str, Any], tuple[int, int], tuple[int, int]]] = {
    "exact": ({}, (8, 2), (2, 1)),
    "`--compress auto`": ({"compress": "auto"}, (30, 18), (3, 2)),
    "`--mode local`": ({"mode": "local"}, (5 * LOCAL_STEPS, LOCAL_STEPS), (4, 1)),
}


@cache
def _pretrained() -> tuple[nn.Module, TensorDataset]:
    """Loaded before the fork: the LAN's hosts cannot reach the hub."""
    if not importlib.util.find_spec("transformers"):
        raise Skipped("needs transformers")
    from transformers import AutoModelForSequenceClassification, AutoTokenizer, logging

    from examples import finetune as example

    if not example.DATA.is_dir():
        raise Skipped("needs Debian's wordnet-base")
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    texts, labels = zip(*example.definitions(example.DATA)[:3200], strict=True)
    tokenizer = AutoTokenizer.from_pretrained(example.MODEL)
    tokens = tokenizer(list(texts), padding=True, truncation=True, max_length=example.TOKENS, return_tensors="pt")
    model = AutoModelForSequenceClassification.from_pretrained(example.MODEL, num_labels=len(example.CLASSES))
    return model, TensorDataset(tokens["input_ids"], tokens["attention_mask"], torch.tensor(labels))


def _loss(model: nn.Module, batch: Sequence[Tensor]) -> Tensor:
    loss: Tensor = model(input_ids=batch[0], attention_mask=batch[1], labels=batch[2]).loss
    return loss


def _workload(frozen: bool = False) -> Workload:
    pretrained, samples = _pretrained()

    def model() -> nn.Module:
        loaded = copy.deepcopy(pretrained).train()
        for name, parameter in loaded.named_parameters():
            parameter.requires_grad_(not frozen or "pooler." in name or "classifier." in name)
        return loaded

    optimizer = partial(torch.optim.AdamW, lr=2e-4, fused=True)
    # These runs are too short for their loss to mean much. tests/product/test_finetune.py compares accuracy.
    return Workload(
        model, lambda: samples, _loss, lambda net: _loss(net, samples[:32]).item(), optimizer, 32, 0, "loss"
    )


def _ddp(bench: Bench, variant: str = peers.DDP, frozen: bool = False) -> Outcome:
    job = Job(_workload(frozen), *bench.size((12, 3), (3, 2)), 2, MBIT)
    return bench.once(variant + ", frozen" * frozen, partial(peers.ddp, job, variant, fast_warmup=True))


def _ours(bench: Bench, name: str) -> Outcome:
    settings, full, quick = CONTENDERS[name]
    if settings.get("mode") == "local":
        settings = settings | {"local_steps": bench.size(LOCAL_STEPS, 2)}
    return bench.once(name, partial(train, Job(_workload(), *bench.size(full, quick), 2, MBIT), Script(settings)))


def _row(name: str, ours: Outcome, peer_name: str, peer: Outcome) -> Row:
    case = f"{name} (`{codec(ours)}`): {byte_count(ours.bytes_up)} up and {byte_count(ours.bytes_down)} down a step"
    return Row(case, ours.time, f"{peer_name}: {peer.time}", f"{ours.ms / peer.ms:.2f} of its time")


def beside(name: str, variant: str, bench: Bench) -> Iterator[Row]:
    yield _row(name, _ours(bench, name), variant, _ddp(bench, variant))


def frozen(bench: Bench) -> Iterator[Row]:
    ours = bench.once("frozen", partial(train, Job(_workload(frozen=True), *bench.size((36, 6), (3, 1)), 2, MBIT)))
    yield _row("a frozen backbone", ours, peers.DDP, _ddp(bench, frozen=True))


def memory(bench: Bench) -> Iterator[Row]:
    """The first epoch's checkpoint is written while the second trains."""
    workload = _workload()
    size = sum(parameter.nbytes for parameter in _pretrained()[0].parameters())
    for name in bench.size(["none", "lowrank"], ["none"]):
        job, script = Job(workload, 4, 1, 2, UNLIMITED), Script({"compress": name}, epochs=2)
        peak = bench.once(f"memory, {name}", partial(train, job, script)).details["peak_bytes"]
        yield memory_row(f"server memory, `--compress {name}`", peak, size)


CASES: dict[str, Case] = {
    "finetune-exact": partial(beside, "exact", peers.DDP),
    "finetune-auto": partial(beside, "`--compress auto`", peers.DDP),
    "finetune-powersgd": partial(beside, "`--compress auto`", POWER_SGD),
    "finetune-local": partial(beside, "`--mode local`", peers.DDP),
    "finetune-frozen": frozen,
    "finetune-memory": memory,
}

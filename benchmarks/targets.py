"""What the project aims for. A run prints these for whoever is tuning; the docs give only the results."""

from collections.abc import Iterator

from benchmarks import scaling, sections, tables
from benchmarks.results import Results, ms, over
from benchmarks.sections import EXACT
from benchmarks.tables import Reader

OF_DDP = {"paced-4": 1.0, "paced-8": 1.0, "short": 0.85, "uneven": 0.4, "one-machine": 0.9, "join": 1.3}
GAINS = 0.9
"""Of one machine's time. Above it, a gain may be noise."""
REAL = {
    "ddp_ms": {
        **dict.fromkeys(("lora-1gbit", "lora-125mbit", "gpt-1gbit", "resnet-18-compressed-125mbit"), 1.0),
        **dict.fromkeys(("resnet-20-share-1gbit", "resnet-20-share-125mbit"), 1.0),
        "minilm-accumulating-1gbit": 0.9,
        "resnet-20-1gbit": 1.15,
    },
    "limit_ms": dict.fromkeys(("lora-1gbit", "lora-125mbit", "minilm-evaluating-125mbit"), 1.05),
    "plain_ms": {"resnet-18-1gbit": 1 / 1.25, "minilm-1gbit": 1 / 1.2, "mnist-1gbit": 1 / 1.15}
    | {"lora-one-125mbit": 1 / 1.3, "resnet-18-compressed-125mbit": 1 / 1.4},
}
PEERS = {"ddp_ms": "DDP", "limit_ms": "the limit", "plain_ms": "one machine"}


def _figures(read: Reader) -> Iterator[tuple[str, float, float]]:
    """Each that has been measured, with the most that it should be."""
    for name, run in read.contenders("real").items():
        for key, peer in PEERS.items():
            if most := REAL[key].get(name, 1 / 0.97 * (key == "plain_ms")):
                yield f"{name}: of {peer}'s time", over(run, "ms", key), most
        if over(run, "ms", "plain_ms") < GAINS:
            yield f"{name}: the first steps, of one machine's time", sum(run["first_ms"]) / run["first_plain_ms"], 1
        workload, _, link = name.rpartition("-")
        if said := read("estimate", workload):
            measured = over(run, "plain_ms", "ms")
            yield f"{name}: the estimate's error", abs(said[link] / measured - 1), 0.2
            if said[link] > 1:
                yield f"{name}: of one machine's time, where the estimate said yes", 1 / measured, 1
    for case in ("swing-4", "swing-8"):
        if (ours := read(case, "parallel")) and (ddp := read(case, "ddp")):
            yield f"{case}: of DDP's time", ms(ours) / ms(ddp), 0.9
    for name, run in read.contenders("max-share").items():
        yield f"max_share, {name}: of the time by hand", over(run, "ms", "plain_ms"), 1.03
    if cost := sections.slow_machine_cost(read):
        yield "with a machine 60 times slower: of the two's time", cost[0], 1.03
        yield "the same, in the first steps", cost[1], 1.03
    if run := read("dip", "parallel"):
        yield "seconds until a worker is used after a dip", run["seconds"] if run["used"] else float("inf"), 10
    for name, run in read.contenders("memory").items():
        plain, server, worker = (run[f"{who}_bytes"] / run["weight_bytes"] for who in ("plain", "server", "worker"))
        if name == "trained":
            yield "trained: model copies on the server beyond plain PyTorch's", server - plain, 2.5
            yield "trained: model copies on a worker", worker, 3.3
        else:
            yield "frozen: model copies on the server beyond plain PyTorch's", server - plain, 0.2
            yield "frozen: model copies on a worker beyond plain PyTorch's", worker - plain, 0.2
    for name, limit in OF_DDP.items():
        if (ours := read(*EXACT[name].ours)) and (ddp := read(*EXACT[name].ddp)):
            yield f"{EXACT[name].label}: of DDP's time", ms(ours) / ms(ddp), limit
    if hook := sections.fastest_hook(read):
        yield f"--compress auto: of {hook}'s time", ms(read("compressed", "parallel")) / ms(read("compressed", hook)), 1
    if (few := read("paced-3", "parallel")) and (many := read("paced-8", "parallel")):
        growth = (many["sent"] + many["received"]) / (few["sent"] + few["received"])
        yield "the server's bytes, 8 machines over 3", growth, 1.2
        yield "the server's processor time, 8 machines over 3", ms(many, "cpu_ms") / ms(few, "cpu_ms"), 1.2
    if (cost := scaling.push_ms(read, "none")) is not None:
        yield "the server's ms for a push and its weights", cost, 25
    for case, limit in (("alone", 1), ("no-worker", 3)):
        if run := read(case, "parallel"):
            yield f"{case}: % over the plain loop", 100 * sections.added(run), limit
    if run := read("call", "parallel"):
        yield "the server's own ms for a call of DistilBERT", ms(run) - ms(run, "plain_ms"), 5
        if deep := read("call", "ten-times"):
            growth = (ms(deep) - ms(deep, "plain_ms")) / (ms(run) - ms(run, "plain_ms"))
            yield "the same with ten times the tensors, in times that", growth, 10
    for case, contender, limit in (("checks", "parallel", 3), ("join-checks", "join", 1)):
        if run := read(case, contender):
            yield f"{case}: % of a step", 100 * run["checks_ms"] / ms(run), limit
    for name, run in read.contenders("following").items():
        yield f"following and checks, {name}: % of a step", 100 * run["checks_ms"] / ms(run), 1
    if run := read("batch-norm", "no-delay"):
        yield "the whole batch's statistics: of share's time", over(run, "ms", "share_ms"), 1.1
    for name in read.contenders("show"):
        yield f"show, {name}: seconds until every curve is drawn", ms(read.contenders("show")[name]) / 1000, 3
    if run := read("standing", "one-worker"):
        yield "a second run's bytes, of the frozen weights", run["second"]["copies"], 0.02
        yield "seconds until a standing worker helps a second run", run["second"]["seconds"], 5
        yield "seconds until a paused worker's memory is free", run["pause_seconds"], 3
    if run := read("standing", "two-workers"):
        yield "copies that the server sends to two new workers", run["copies"], 1.2
    if runs := read.contenders("stalls-parallel"):
        yield "the longest stall of parallel, in seconds", max(run["worst"] for run in runs.values()), 1


def table(results: Results) -> str:
    rows = [
        [what, f"{value:.3f}", f"{limit:.3g}", "met" if value <= limit else "MISSED"]
        for what, value, limit in _figures(Reader(results))
    ]
    return tables.table(["Figure", "Measured", "At most", ""], rows)

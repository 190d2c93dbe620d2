"""What the project aims for. A run prints these for whoever is tuning; the docs give only the results."""

from collections.abc import Iterator

from benchmarks import scaling, sections, tables
from benchmarks.results import Results, ms
from benchmarks.sections import EXACT
from benchmarks.tables import Reader

OF_DDP = {
    "paced-2": 1.05,
    "paced-4": 1.0,
    "paced-8": 1.0,
    "short": 0.85,
    "uneven": 0.4,
    "one-machine": 0.9,
    "join": 1.3,
}
OF_ONE_MACHINE = dict.fromkeys(("tiny", "1gbit", "100mbit"), 1.05)


def _figures(read: Reader) -> Iterator[tuple[str, float, float]]:
    """Each that has been measured, with the most that it should be."""
    for limits, peer, whose in ((OF_DDP, "ddp", "DDP's"), (OF_ONE_MACHINE, "alone", "one machine's")):
        for name, limit in limits.items():
            if (ours := read(*EXACT[name].ours)) and (theirs := read(*getattr(EXACT[name], peer))):
                yield f"{EXACT[name].label}: of {whose} time", ms(ours) / ms(theirs), limit
    if hook := sections.fastest_hook(read):
        yield f"--compress auto: of {hook}'s time", ms(read("compressed", "parallel")) / ms(read("compressed", hook)), 1
    if (few := read("paced-3", "parallel")) and (many := read("paced-8", "parallel")):
        growth = (many["sent"] + many["received"]) / (few["sent"] + few["received"])
        yield "the server's bytes, 8 machines over 3", growth, 1.2
        yield "the server's processor time, 8 machines over 3", ms(many, "cpu_ms") / ms(few, "cpu_ms"), 1.2
    if (cost := scaling.push_ms(read, "none")) is not None:
        yield "the server's ms for a push and its weights", cost, 25
    if (few := read("memory", "parallel-3")) and (many := read("memory", "parallel-8")):
        for who in ("server", "worker"):
            copies = (many[f"{who}_bytes"] - few[f"{who}_bytes"]) / few["weight_bytes"]
            yield f"more model copies on a {who}, from 3 machines to 8", copies, 0.5
    for case, limit in (("alone", 1), ("no-worker", 3)):
        if run := read(case, "parallel"):
            yield f"{case}: % over the plain loop", 100 * sections.added(run), limit
    if run := read("call", "parallel"):
        yield "the server's own ms for a call of DistilBERT", ms(run) - ms(run, "plain_ms"), 5
    for case, contender, limit in (("checks", "parallel", 2), ("join-checks", "join", 1)):
        if run := read(case, contender):
            yield f"{case}: % of a step", 100 * run["checks_ms"] / ms(run), limit
    for name in read.contenders("show"):
        yield f"show, {name}: seconds until every curve is drawn", ms(read.contenders("show")[name]) / 1000, 3
    if runs := read.contenders("stalls-parallel"):
        yield "the longest stall of parallel, in seconds", max(run["worst"] for run in runs.values()), 1


def table(results: Results) -> str:
    rows = [
        [what, f"{value:.3f}", f"{limit:g}", "met" if value <= limit else "MISSED"]
        for what, value, limit in _figures(Reader(results))
    ]
    return tables.table(["Figure", "Measured", "At most", ""], rows)

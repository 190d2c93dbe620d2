"""The generated parts of docs/benchmarks.md on one server: what it spends, and what follows for many machines."""

from typing import NamedTuple

from benchmarks.results import ms
from benchmarks.sections import section
from benchmarks.tables import Reader, duration, size, table, time

# The shaper counts whole Ethernet frames, of which this much is TCP payload.
PAYLOAD = 1448 / 1514
PACED_MS, PACED_MBIT = 1000, 200
GPU_MS, CALLS = 20, 16


class Chain(NamedTuple):
    """A step of the paced workload. Bytes are a worker's weights and gradient, and its own inputs and outputs."""

    shared_bytes: float
    own_bytes: float
    chunk_bytes: float
    worker_cpu_ms: float

    def step_ms(
        self, machines: int, mbit: int, *, direct_cpu_ms: float | None = None, call_ms: float = PACED_MS, calls: int = 1
    ) -> float:
        workers, bytes_a_ms = machines - 1, mbit * 125
        if direct_cpu_ms is None:
            hops = 2 * (workers - 1) * self.chunk_bytes / PAYLOAD
            link, processor = self.shared_bytes + hops, self.worker_cpu_ms
        else:
            link, processor = machines * self.shared_bytes / 2, self.worker_cpu_ms + direct_cpu_ms
        return calls * call_ms + max(
            (link + calls * workers * self.own_bytes) / bytes_a_ms, calls * workers * processor
        )


def _chain(read: Reader) -> Chain | None:
    """From the difference between 3 machines and 8."""
    few, many = read("paced-3", "parallel"), read("paced-8", "parallel")
    if not (few and many):
        return None
    few_bytes, many_bytes = (run["sent"] + run["received"] for run in (few, many))
    own = max(0, many_bytes - few_bytes) / 5
    return Chain(few_bytes - 2 * own, own, few["chunk_bytes"], max(0, ms(many, "cpu_ms") - ms(few, "cpu_ms")) / 5)


def push_ms(read: Reader, codec: str) -> float | None:
    few, many = read("push", f"{codec}-2"), read("push", f"{codec}-8")
    return (ms(many, "cpu_ms") - ms(few, "cpu_ms")) / 6 if few and many else None


def server(read: Reader) -> str:
    chain = _chain(read)
    rows = [
        [
            str(machines),
            size(run["sent"]),
            size(run["received"]),
            duration(ms(run, "cpu_ms")),
            f"{ms(run) / chain.step_ms(machines, PACED_MBIT):.2f}" if chain else "",
        ]
        for machines in (3, 4, 8)
        if (run := read(f"paced-{machines}", "parallel"))
    ]
    pushes = [
        f"{duration(cost)} {how}"
        for codec, how in (("none", "for the 7.45 MB MLP"), ("lowrank", "with `lowrank`"))
        if (cost := push_ms(read, codec)) is not None
    ]
    return section(
        "### The server's traffic and processor time",
        "What the server spends on a step of the sleeping model, with its own share and the optimizer." * bool(rows),
        table(["Machines", "Sent", "Received", "Processor time", "Measured step / the formula's"], rows),
        f"A direct push and its weights take the server's processor {', and '.join(pushes)}." * bool(pushes),
        needs=rows or pushes,
    )


def prediction(read: Reader) -> str:
    if not (chain := _chain(read)):
        return ""
    counts, ways = (1, 10, 100, 1000), {"in a chain": None}
    if (direct := push_ms(read, "none")) is not None:
        ways["direct"] = direct
    kinds = [(way, gbit, {"direct_cpu_ms": cpu}) for way, cpu in ways.items() for gbit in (1, 10)]
    kinds += [
        (f"in a chain, {CALLS} calls a step", 1, {"calls": CALLS}),
        ("GPUs, in a chain", 1, {"call_ms": GPU_MS}),
    ]
    rows = []
    for label, gbit, how in kinds:
        alone = how.get("calls", 1) * how.get("call_ms", PACED_MS)
        steps = {n: chain.step_ms(1 + n, 1000 * gbit, **how) for n in counts}
        rows.append(
            [label, f"{gbit} Gbit", *(f"{ms / 1000:.2f} s, {(1 + n) * alone / ms:.1f}x" for n, ms in steps.items())]
        )
    about = (
        "**These come from the formula, and are not measured**: no such run had over 8 machines, or a GPU. Each is a "
        "step of the sleeping model, then its speed-up over one machine. A call computes for 1 s, and on "
        f"a GPU is taken to need {GPU_MS} ms. Each further worker was measured to add {size(chain.own_bytes)} to the "
        f"server's link and {duration(chain.worker_cpu_ms)} to its processor, which are charged to every call."
    )
    headings = ["Workers", "Link", *(f"{n:,} worker{'s' * (n > 1)}" for n in counts)]
    return section("### Predictions for more machines", about, table(headings, rows), needs=rows)


def memory(read: Reader) -> str:
    if not (run := read("gigabyte", "join")):
        return ""
    return (
        "### A large model\n\n"
        f"With `join`, Adam, 2 workers and a model of {size(run['weight_bytes'])}, the server peaks at "
        f"{size(run['server_bytes'])} while it writes a checkpoint, or {run['server_bytes'] / run['weight_bytes']:.1f} "
        f"copies of the model, and a worker at {size(run['worker_bytes'])}."
    )


def many_samples(read: Reader) -> str:
    if not (run := read("many-samples", "join")):
        return ""
    return (
        "### A large data set\n\n"
        f"With `join` and a shuffled epoch of {run['samples']:,} samples, the server's whole process peaks at "
        f"{size(run['server_bytes'])}. Their order takes {size(run['order_bytes'])} on disk, once, and each checkpoint "
        f"of a tiny model {size(run['checkpoint_bytes'])}."
    )


def sparse(read: Reader) -> str:
    rows = [
        [f"{count:,}", time(run), size(run["received"] / 2), size(run["sent"] / 2)]
        for count in (100_000, 1_000_000)
        if (run := read("embedding", str(count)))
    ]
    about = (
        "The cost of an embedding follows the rows that a batch touches: here 1,000 rows of 16 numbers, with "
        "SparseAdam, `join` and 2 workers on 1 Gbit."
    )
    return section(
        "### Sparse embeddings", about, table(["Rows", "A step", "A worker's push", "Its weights"], rows), needs=rows
    )


def core(read: Reader) -> str:
    counts = (10, 100, 1000)
    rows = [
        [f"`{mode}`", *(duration(ms(run)) if (run := read("core", f"{mode}-{n}")) else "" for n in counts)]
        for mode in ("sync", "async")
        if read.contenders("core")
    ]
    about = (
        "The processor time that scheduling takes for a step, with simulated workers of uneven speed and no tensors."
    )
    return section("### Scheduling", about, table(["Mode", *(f"{n:,} workers" for n in counts)], rows), needs=rows)


def soak(read: Reader) -> str:
    rows = [
        [
            f"`{mode}`",
            *("{:g}, then {:g}".format(*(round(x, 1) for x in run[key])) for key in ("megabytes", "threads", "files")),
        ]
        for mode in ("sync", "async")
        if (run := read("soak", mode))
    ]
    about = (
        "32 workers train a tiny MLP for 20,000 updates, half through shared memory and half on sockets. Every 100 "
        "updates one is killed and replaced. These are the server's medians in the second quarter, then in the last."
    )
    return section("### A long run", about, table(["Mode", "Memory, MB", "Threads", "Open files"], rows), needs=rows)

"""The generated parts of docs/benchmarks.md and of the README. Each is empty until it has been measured."""

from statistics import mean
from typing import NamedTuple

from benchmarks.results import Figures, ms
from benchmarks.tables import Reader, duration, ratio, size, table, time

PLOT = "accuracy-vs-time.png"
POINTS_BEHIND = 0.3


class Comparison(NamedTuple):
    """A label, and where the figures of paramserver, DDP and one machine are."""

    label: str
    ours: tuple[str, str]
    ddp: tuple[str, str]
    alone: tuple[str, str]


def _within(label: str, case: str, alone: str | None = None) -> Comparison:
    return Comparison(label, (case, "parallel"), (case, "ddp"), (alone or case, "one-process"))


def _on_link(label: str, link: str) -> Comparison:
    case = "slow-links"
    return Comparison(label, (case, f"parallel-{link}"), (case, f"ddp-{link}"), (case, "one-process"))


EXACT = {
    "paced-2": _within("paced, 2 machines", "paced-2"),
    "paced-4": _within("paced, 4 machines", "paced-4"),
    "paced-8": _within("paced, 8 machines", "paced-8"),
    "uneven": _within("paced, 4 machines, one of them 4 times slower", "paced-4-uneven", alone="paced-4"),
    "join": _within("paced, 4 machines, with `join`", "paced-4")._replace(ours=("paced-4-join", "join")),
    "short": _within("paced, 4 machines, C = 0.3 s", "paced-4-short"),
    "tiny": _within("paced, 2 machines, C = 0.05 s", "paced-2-tiny"),
    "resnet": _within("ResNet-18, 2 machines, 1 Gbit", "resnet"),
    "finetune": _within("MiniLM fine-tune, 2 machines, 1 Gbit", "finetune"),
    "one-machine": _within("MLP, 2 processes on one machine", "one-machine"),
    "1gbit": _on_link("MLP, 2 machines, 1 Gbit", "1gbit"),
    "100mbit": _on_link("MLP, 2 machines, 100 Mbit", "100mbit"),
}
_EXACT_HEADINGS = ["A step of", "paramserver", "DDP", "Of DDP's time", "One machine"]


def section(title: str, *parts: str, needs: object) -> str:
    return "\n\n".join(filter(None, [title, *parts])) if needs else ""


def _exact_rows(read: Reader, comparisons: list[Comparison]) -> list[list[str]]:
    rows = []
    for label, *places in comparisons:
        if read(*places[0]):
            ours, ddp, alone = all_three = [read(*place) for place in places]
            losses = " / ".join(f"{each['score']:.4f}" if each else "-" for each in all_three)
            label += "" if any(ours.get("shares", [1])) else "; the worker is left idle"
            rows.append([label, time(ours), time(ddp), ratio(ours, ddp), time(alone), losses])
    return rows


def exact(read: Reader) -> str:
    rows = _exact_rows(read, list(EXACT.values()))
    note = (
        "The last column is the test loss of the three after the same steps. It differs by rounding alone, except in "
        "ResNet-18, whose BatchNorm sees each share. Where a worker is left idle, the link is too slow for it to help: "
        "paramserver then runs at one machine's speed, and DDP below it."
    )
    return section("## Exact training", table([*_EXACT_HEADINGS, "Loss"], rows), note, needs=rows)


def parts(read: Reader) -> str:
    labels = {
        "no-packing": "packing without loss",
        "no-chain": "workers that sum and forward",
        "no-overlap": "overlap with forward and backward",
        "no-true-cost": "shares by true cost",
        "none": "all four",
    }
    rows = [
        [label, time(off), ratio(off, read("paced-4-short", "parallel"))]
        for name, label in labels.items()
        if (off := read("parts", name))
    ]
    about = "Each is turned off in turn, on the paced workload with 4 machines and C = 0.3 s."
    body = table(["Without", "A step", "Times as long"], rows)
    return section("### Where the speed comes from", about, body, needs=rows)


def fastest_hook(read: Reader) -> str | None:
    """Of those that end no more than `POINTS_BEHIND` below paramserver."""
    runs = read.contenders("compressed")
    least = runs["parallel"]["score"] - POINTS_BEHIND if "parallel" in runs else float("inf")
    hooks = [name for name, run in runs.items() if name.startswith("powersgd-") and run["score"] >= least]
    return min(hooks, key=lambda name: ms(runs[name]), default=None)


def lossy_runs(read: Reader, *, every_hook: bool) -> dict[str, Figures]:
    """By label. The plot and the README take only the hook that the table names as the fastest."""
    best = fastest_hook(read)
    hooks = sorted(name for name in read.contenders("compressed") if name.startswith("powersgd-"))
    places = {
        "paramserver `--compress auto`": ("compressed", "parallel"),
        **{
            f"DDP, PowerSGD rank {name.removeprefix('powersgd-')}": ("compressed", name)
            for name in hooks
            if every_hook or name == best
        },
        "paramserver `--mode local --compress auto`": ("local", "join"),
        "PyTorch's post-local SGD": ("local", "post-local"),
        "one machine": ("compressed", "one-process"),
    }
    return {label: run for label, place in places.items() if (run := read(*place))}


def lossy(read: Reader) -> str:
    runs = lossy_runs(read, every_hook=True)
    rows = [
        [label, time(run), size(run["received"]) if "received" in run else "", f"{run['score']:.2f}%"]
        for label, run in runs.items()
    ]
    verdict = ""
    if best := fastest_hook(read):
        verdict = (
            f"The fastest hook that ends within {POINTS_BEHIND} points of `--compress auto` is rank "
            f"{best.removeprefix('powersgd-')}, and `--compress auto` takes "
            f"{ratio(read('compressed', 'parallel'), read('compressed', best))} of its time."
        )
    return section(
        "## Compression and local steps",
        "The MLP by index, on 2 machines and 100 Mbit. Bytes are those that the first machine receives.",
        table(["Contender", "A step", "Bytes a step", "Test accuracy"], rows),
        verdict,
        f"![Test accuracy against seconds of training, for paramserver and its peers]({PLOT})",
        needs=rows,
    )


def lossy_finetune(read: Reader) -> str:
    ours, hook = read("finetune-compressed", "parallel"), read("finetune-compressed", "powersgd-4")
    if not (ours and hook):
        return ""
    return (
        f"In the MiniLM fine-tune on 1 Gbit, `--compress auto` picks `{ours['codec']}` and takes {time(ours)} a step, "
        f"and PowerSGD at rank 4 takes {time(hook)}. After {ours['steps']} steps their test losses are "
        f"{ours['score']:.3f} and {hook['score']:.3f}."
    )


def added(figures: Figures) -> float:
    """Beyond the plain loop, as a part of it, in the median window."""
    return ms({"ms": [ours / plain - 1 for ours, plain in zip(figures["ms"], figures["plain_ms"], strict=True)]})


def own_cost(read: Reader) -> str:
    rows = []
    for label, place in (
        ("`parallel`, alone", ("alone", "parallel")),
        ("`join`, alone", ("alone", "join")),
        ("`parallel`, on a server with no worker", ("no-worker", "parallel")),
    ):
        if run := read(*place):
            rows.append([label, f"{added(run):+.1%} of the plain loop's time"])
    if run := read("call", "parallel"):
        rows.append(["the server's own work for a call of DistilBERT", duration(ms(run) - ms(run, "plain_ms"))])
    for label, place in (
        ("the checks and the watch of `parallel`, on the server", ("checks", "parallel")),
        ("the checks of `join`, on a worker", ("join-checks", "join")),
    ):
        if run := read(*place):
            rows.append([label, f"{run['checks_ms'] / ms(run):.1%} of {run['steps']:,} steps"])
    return section("## What paramserver itself costs", table(["Of", "Cost"], rows), needs=rows)


def show(read: Reader) -> str:
    rows, sizes = [], ""
    for name, label in (("recorded", "with a summary"), ("unrecorded", "with none, as from 0.1.0")):
        if run := read("show", name):
            seconds = (f"{ms(run, key) / 1000:.1f} s" for key in ("table_ms", "ms", "spikes_ms"))
            rows.append([label, *seconds, size(run["bytes"])])
            sizes = f"{run['runs']} runs of {run['updates']:,} updates"
    method = (
        "Times are from starting `show`, with Chromium already open and the files in the system's cache. The memory is "
        "the peak of `show`."
    )
    return section(table([sizes, "The table", "Every curve", "Every spike", "Memory"], rows), method, needs=rows)


def watching(read: Reader) -> str:
    if not (run := read("watching", "join")):
        return ""
    return (
        "## What it costs\n\n"
        f"All of this, with TensorBoard and an open page, adds {run['added']:.1%} to a {duration(ms(run))} step of "
        f"[the benchmarks' MLP](benchmarks.md#method), with a standard error of {run['error']:.1%}. One run with "
        "`join` turns it on and off in alternate blocks of steps."
    )


def _stall(run: Figures | None) -> str:
    return f"{run['seconds']:.2f} s, at worst {run['worst']:.2f}" if run else ""


def faults(read: Reader) -> str:
    kinds = ("killed", "frozen", "unplugged")
    rows = [
        [label, *(_stall(read(case, kind)) for kind in kinds)]
        for case, label in (
            ("stalls-parallel", "`parallel`, paced, 4 machines, C = 0.3 s"),
            ("stalls", "`join`, MLP, 2 workers, 1 Gbit"),
        )
        if read.contenders(case)
    ]
    restart = read("restart", "join")
    return section(
        "## Faults",
        table(["Time lost when a worker is", *kinds], rows),
        f"A killed server, started again, makes its first update after {_stall(restart)}." if restart else "",
        needs=rows or restart,
    )


def accuracy(read: Reader) -> str:
    rows = []
    for name in ("sync", "async", "local", "hogwild", "bare-hogwild"):
        if (run := read("modes", name)) and (plain := read("modes", "one-process")):
            label = "PyTorch's own Hogwild recipe" if name == "bare-hogwild" else f"`{name}`"
            rows.append([f"MLP, {label}", f"{run['score']:.2f}%", f"{plain['score']:.2f}%"])
    for name, label in (("adam", "Adam"), ("sgd", "SGD with momentum")):
        runs = {count: run for count in (2, 8, 16) if (run := read("async", f"{name}-{count}"))}
        if runs and (plain := read("async", f"{name}-one-process")):
            label = f"a smaller MLP, `async`, {label}, {' / '.join(map(str, runs))} workers"
            rows.append([label, " / ".join(f"{run['score']:.2f}%" for run in runs.values()), f"{plain['score']:.2f}%"])
    for case, label, form in (("conv", "a small conv net", "{:.2f}%"), ("transformer", "a transformer", "loss {:.3f}")):
        for mode in ("sync", "local"):
            if (run := read(case, mode)) and (plain := read(case, "one-process")):
                scores = (form.format(mean(each["scores"])) for each in (run, plain))
                rows.append([f"{label}, `{mode}` with `lowrank`", *scores])
    about = "On the test set, with `join` and 2 workers unless stated. Rows with `lowrank` are means of three seeds."
    body = table(["Training", "Result", "One process"], rows)
    return section("## Accuracy of the modes", about, body, needs=rows)


def headline(read: Reader) -> str:
    """The README's. It repeats rows of the benchmarks' page, from the same results."""
    chosen = [EXACT[name] for name in ("paced-4", "paced-8", "short", "uneven", "resnet", "finetune", "100mbit")]
    text = [table(_EXACT_HEADINGS, [row[:-1] for row in _exact_rows(read, chosen)])]
    if text[0]:
        text.append(
            "That is exact training, on the same machines for both. All are simulated on one computer, and in the "
            "paced rows a sleep of C = 1 s stands in for each machine's computing, on 200 Mbit."
        )
    if best := fastest_hook(read):
        ours, hook = read("compressed", "parallel"), read("compressed", best)
        text.append(
            f"With `--compress auto` on 100 Mbit, a step of the MLP takes {duration(ms(ours))} and it ends at "
            f"{ours['score']:.1f}% accuracy. DDP with PowerSGD at rank {best.removeprefix('powersgd-')} takes "
            f"{duration(ms(hook))} and ends at {hook['score']:.1f}%."
        )
    stalls = [run["worst"] for case in ("stalls", "stalls-parallel") for run in read.contenders(case).values()]
    if stalls:
        text.append(f"A worker that was killed, frozen or unplugged cost at most {max(stalls):.2f} s.")
    return "\n\n".join(filter(None, text))

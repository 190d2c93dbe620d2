"""The generated parts of docs/benchmarks.md and of the README. Each is empty until it has been measured."""

from statistics import mean
from typing import NamedTuple

from benchmarks.results import DELAYS, FIRST_STEPS, LINKS, ORDINARY, Figures, ms, over
from benchmarks.tables import Reader, duration, ratio, size, table, time

PLOT = "accuracy-vs-time.png"
POINTS_BEHIND = 0.3
LEAST_GAIN = 1.1
"""A smaller one is within the noise of the measurement."""


class Comparison(NamedTuple):
    """A label, and where the figures of paramserver, DDP and one machine are."""

    label: str
    ours: tuple[str, str]
    ddp: tuple[str, str]
    alone: tuple[str, str]


def _within(label: str, case: str, alone: str | None = None) -> Comparison:
    return Comparison(label, (case, "parallel"), (case, "ddp"), (alone or case, "one-process"))


SWINGING = {
    "swing-4": "4 machines",
    "swing-8": "8 machines",
    "swing-4-uneven": "4 machines, one of them 4 times slower",
}
EXACT = {
    "paced-4": _within("4 machines", "paced-4"),
    "paced-8": _within("8 machines", "paced-8"),
    "uneven": _within("4 machines, one of them 4 times slower", "paced-4-uneven", alone="paced-4"),
    "join": _within("4 machines, with `join`", "paced-4")._replace(ours=("paced-4-join", "join")),
    "short": _within("4 machines, 0.3 s of sleep a step", "paced-4-short"),
    "one-machine": _within("the MLP, really computed by 2 processes on one machine", "one-machine"),
}
IN_THE_README = {
    "mnist": "MNIST net of pytorch/examples",
    "resnet-20-share": "ResNet-20, with DDP's kind of BatchNorm",
    "resnet-18-compressed": "ResNet-18, both with compressed gradients",
    "minilm": "MiniLM, a small BERT",
    "minilm-accumulating": "MiniLM, accumulating gradients",
    "minilm-evaluating": "MiniLM, evaluation only",
    "lora": "GPT-2 with LoRA",
    "lora-one": "GPT-2 with LoRA, accumulating batches of one",
    "llama-accumulating": "small Llama, accumulating gradients",
}
"""Labels for a reader who has not seen the table of workloads."""
_FIRST = f"First {FIRST_STEPS} steps"


def section(title: str, *parts: str, needs: object) -> str:
    return "\n\n".join(filter(None, [title, *parts])) if needs else ""


def _link(name: str) -> str:
    mbit = LINKS[name]
    return f"{mbit // 1000} Gbit" if mbit >= 1000 else f"{mbit} Mbit"


def _speed(run: Figures | None, key: str) -> str:
    """Times as quick as one machine."""
    return f"{over(run, 'plain_ms', key):.2f}" if run and run[key] else ""


def _first(run: Figures) -> str:
    return f"{sum(run['first_ms']) / run['first_plain_ms']:.2f}"


def _estimate(said: Figures | None, link: str) -> str:
    return "" if not said else "no" if said[link] == 1 else f"{said[link]:.2f}"


def _ordinary_table(read: Reader, link: str) -> str:
    rows = [
        [
            label,
            duration(ms(run, "plain_ms")),
            *(_speed(run, "ms"), _speed(run, "ddp_ms"), _speed(run, "limit_ms")),
            _estimate(read("estimate", name), link),
            f"{run['spread']:.0%} / {run['by_workers']:.0%}",
            _first(run),
            " / ".join(
                f"{run['losses'][who]:.4f}" if who in run["losses"] else "-"
                for who in ("parallel", "ddp", "one-process")
            )
            + f" at step {run['loss_step']}",
        ]
        for name, label in ORDINARY.items()
        if (run := read("real", f"{name}-{link}"))
    ]
    headings = ["One machine", "paramserver", "DDP", "No traffic", "Estimate", "Worker's part", _FIRST, "Loss"]
    return table([f"On {_link(link)}", *headings], rows)


def ordinary(read: Reader) -> str:
    tables = [_ordinary_table(read, link) for link in LINKS]
    about = (
        "**One machine** is the time of a step in plain PyTorch. The next four columns are speed-ups over that, so "
        "higher is better. **No traffic** is two machines that exchange nothing, which is the most that two could "
        "gain. **Estimate** is what `paramserver estimate` predicts, where that was run. "
        "**Worker's part** is how many of the calls were spread, and how many of the samples the worker "
        f"computed. **{_FIRST}** is their time, with start-up checks, as a multiple of one machine's, so lower is "
        "better. **Loss** is that of paramserver, DDP and one machine. Rounding makes them drift apart in float32. "
        "Compression changes the loss too, and so does BatchNorm over each share, which DDP always uses."
    )
    return section("## Real models on two machines", about, *tables, needs=any(tables))


def batch_norm(read: Reader) -> str:
    rows = [
        [
            f"{1000 * delay:g} ms",
            *(_speed(run, "ms"), _speed(run, "share_ms")),
            " / ".join(f"{each:.0%}" for each in run["spread"]),
            " / ".join(f"{each:.4f}" for each in run["losses"].values()) + f" at step {run['loss_step']}",
        ]
        for name, delay in DELAYS.items()
        if (run := read("batch-norm", name))
    ]
    about = (
        'ResNet-20 on 1 Gbit, with the whole batch\'s statistics, which is the default, and with `batch_norm="share"`. '
        "Both are speed-ups over one machine. The losses are those of the default, `share` and one machine."
    )
    headings = ["Delay each way", "Default", "`share`", "Calls spread", "Loss"]
    return section("## BatchNorm's exchanges", about, table(headings, rows), needs=rows)


def _losses(*runs: Figures | None) -> str:
    return " / ".join(f"{each['score']:.4f}" if each else "-" for each in runs)


def swinging(read: Reader) -> str:
    rows = []
    for case, label in SWINGING.items():
        if ours := read(case, "parallel"):
            ddp, alone = read(case, "ddp"), read(case, "one-process")
            first = f"{mean(ours['first_ms']) / ms(alone):.2f}" if alone and "first_ms" in ours else ""
            rows.append([label, ratio(alone, ours), ratio(alone, ddp), first, _losses(ours, ddp, alone)])
    about = (
        "These machines [sleep in place of computing](#the-other-cases), for a time that varies by 30% from step to "
        "step. The model returns its loss. The figures are speed-ups over one machine, then the time of the first "
        "steps as a multiple of one machine's, then the losses of paramserver, DDP and one machine."
    )
    body = table(["On 1 Gbit", "paramserver", "DDP", _FIRST, "Loss"], rows)
    return section("## More machines, of varying speed", about, body, needs=rows)


def exact(read: Reader) -> str:
    rows = []
    for label, *places in EXACT.values():
        if read(*places[0]):
            ours, ddp, alone = (read(*place) for place in places)
            rows.append([label, time(ours), time(ddp), time(alone), _losses(ours, ddp, alone)])
    body = table(["A step on", "paramserver", "DDP", "One machine", "Loss"], rows)
    about = (
        "Unless a row says otherwise, these machines [sleep in place of computing](#the-other-cases), equally long in "
        "every step. The losses are the test losses of the three after the same steps."
    )
    return section("## Machines of steady speed", about, body, needs=rows)


def slow_machine_cost(read: Reader) -> tuple[float, float] | None:
    """Of the two machines' time: the later steps, and the first. Means, since what it costs comes in a few steps."""
    two, three = read("slow-machine", "two"), read("slow-machine", "three")
    if not (two and three and "first_ms" in three):
        return None
    return mean(three["ms"]) / mean(two["ms"]), sum(three["first_ms"]) / sum(two["first_ms"])


def awkward(read: Reader) -> str:
    rows = []
    if cost := slow_machine_cost(read):
        result = f"a step takes {cost[0]:.2f} times as long, and {cost[1]:.2f} times in the first {FIRST_STEPS} steps"
        rows.append(["a machine 60 times slower is added to two", result])
    if run := read("dip", "parallel"):
        result = f"{'used again' if run['used'] else 'still unused'} after {run['seconds']:.1f} s"
        rows.append(["a worker's link dips to 2 Mbit for 2 s", result])
    if (run := read("many-tensors", "parallel")) and "first_ms" in run:
        first, *later = (each / ms(run) for each in run["first_ms"])
        plain = read("many-tensors", "one-process")
        result = (
            f"a step takes {duration(ms(run))}{f', and {duration(ms(plain))} on one machine' if plain else ''}. "
            f"The first takes {first:.1f} steps' time, the slowest of the next {len(later)} takes {max(later):.1f}, "
            f"and all {FIRST_STEPS} take {first + sum(later):.0f}"
        )
        rows.append(["a model has 2,000 tensors", result])
    return section("## Awkward cases", table(["When", "Result"], rows), needs=rows)


def memory(read: Reader) -> str:
    rows = [
        [
            f"{size(run['weight_bytes'])}, {label}",
            *(f"{run[f'{who}_bytes'] / run['weight_bytes']:.2f}" for who in ("plain", "server", "worker")),
        ]
        for name, label in (("trained", "trained with plain SGD"), ("frozen", "frozen but for a small head"))
        if (run := read("memory", name))
    ]
    body = table(["The model", "Plain PyTorch", "The server", "A worker"], rows)
    return section("## Memory", "Peak memory under `parallel`, as a multiple of the model's size.", body, needs=rows)


def fastest_hook(read: Reader) -> str | None:
    """Of those that end no more than `POINTS_BEHIND` below paramserver."""
    runs = read.contenders("compressed")
    least = runs["parallel"]["score"] - POINTS_BEHIND if "parallel" in runs else float("inf")
    hooks = [name for name, run in runs.items() if name.startswith("powersgd-") and run["score"] >= least]
    return min(hooks, key=lambda name: ms(runs[name]), default=None)


def lossy_runs(read: Reader, *, every_hook: bool) -> dict[str, Figures]:
    """By label. The plot takes only the hook that the table names as the fastest."""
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
            f"The fastest PowerSGD that ends within {POINTS_BEHIND} points of the accuracy of `--compress auto` is "
            f"rank {best.removeprefix('powersgd-')}, and `--compress auto` takes "
            f"{ratio(read('compressed', 'parallel'), read('compressed', best))} of its time."
        )
    ours, alone = read("compressed", "parallel"), read("compressed", "one-process")
    if ours and alone and ms(alone) < ms(ours):
        verdict = f"{verdict} For this model, one machine is faster than two with `--compress auto`.".strip()
    return section(
        "## Compression and local steps",
        "The MLP, on 2 machines and 100 Mbit. Each machine holds the images, so only their indices are sent. The bytes "
        "are those that the first machine receives.",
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
        "## Compression in a fine-tune\n\n"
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
            rows.append([label, f"{added(run):+z.1%} of the plain loop's time"])
    for name, run in read.contenders("max-share").items():
        losses = " and ".join(f"{each:.4f}" for each in run["losses"])
        result = f"{over(run, 'ms', 'plain_ms'):.2f} of the time of accumulating by hand, with losses of {losses}"
        rows.append([f"`max_share`, alone: {ORDINARY[name].removesuffix(', accumulating')}", result])
    for label, contender in (("DistilBERT", "parallel"), ("DistilBERT with ten times the tensors", "ten-times")):
        if run := read("call", contender):
            own, plain = duration(ms(run) - ms(run, "plain_ms")), duration(ms(run, "plain_ms"))
            rows.append([f"the server's own work for a call of {label}", f"{own}, where the plain loop takes {plain}"])
    places = {"the MLP": ("checks", "parallel"), **{label: ("following", name) for name, label in ORDINARY.items()}}
    if runs := {label: run for label, place in places.items() if (run := read(*place))}:
        costs = "; ".join(f"{run['checks_ms'] / ms(run):.1%} for {label}" for label, run in runs.items())
        rows.append(["tracking operations and checking results under `parallel`, as a part of the run's time", costs])
    if run := read("join-checks", "join"):
        cost = f"{run['checks_ms'] / ms(run):.1%} of the time of {run['steps']:,} steps"
        rows.append(["the checks of `join`, on a worker", cost])
    return section("## What paramserver itself costs", table(["Of", "Cost"], rows), needs=rows)


def show(read: Reader) -> str:
    rows, sizes = [], ""
    for name, label in (("recorded", "with `metrics.summary`"), ("unrecorded", "without it")):
        if run := read("show", name):
            seconds = (f"{ms(run, key) / 1000:.1f} s" for key in ("table_ms", "ms", "spikes_ms"))
            rows.append([label, *seconds, size(run["bytes"])])
            sizes = f"{run['runs']} runs of {run['updates']:,} updates"
    about = (
        "The time from starting `paramserver show` until its page has drawn the table, the curves and their spikes, "
        "and the command's peak memory. Chromium is already open, and the files are in the system's cache."
    )
    body = table([sizes, "The table", "Every curve", "Every spike", "Memory"], rows)
    return section("## Opening long runs", about, body, needs=rows)


def watching(read: Reader) -> str:
    if not (run := read("watching", "join")):
        return ""
    return (
        "## What monitoring costs\n\n"
        f"The progress bar, the metrics, TensorBoard and an open page together add {run['added']:.1%} to a "
        f"{duration(ms(run))} step of the MLP, with a standard error of {run['error']:.1%}. One run with `join` turns "
        "them on and off in alternate blocks of steps."
    )


def _stall(run: Figures | None) -> str:
    return f"{run['seconds']:.2f} s, at worst {run['worst']:.2f}" if run else ""


def standing(read: Reader) -> str:
    one, two = read("standing", "one-worker"), read("standing", "two-workers")
    if not (one and two):
        return ""
    runs = {"first run": one["first"], "second run": one["second"]}
    rows = [
        [
            name,
            f"{run['copies']:.1%}",
            f"{run['ready_seconds']:.0f} s",
            f"{run['seconds']:.0f} s, in step {run['steps']}",
        ]
        for name, run in runs.items()
    ]
    about = (
        f"One worker serves two runs of LoRA on {size(two['frozen_bytes'])} of frozen weights. A step takes "
        f"{one['second']['step_seconds']:.1f} s on the server alone. Times count from the script's first call. Between "
        "the worker being ready and its first share, the server checks that the batch can be split."
    )
    rest = (
        f"With two workers on a first run, the server sends {two['copies']:.2f} times the weights' size, since it "
        "compresses them losslessly and one worker passes them on. `paramserver pause` frees a worker's memory "
        f"in {one['pause_seconds']:.1f} s."
    )
    headings = ["", "Sent, as a part of the weights' size", "The worker is ready", "It computes a share"]
    return section("## A worker's first and second run", about, table(headings, rows), rest, needs=True)


def faults(read: Reader) -> str:
    kinds = ("killed", "frozen", "unplugged")
    rows = [
        [label, *(_stall(read(case, kind)) for kind in kinds)]
        for case, label in (
            ("stalls-parallel", "`parallel`, 4 machines that sleep 0.3 s a step"),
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


def _gain(run: Figures | None) -> str:
    speed = _speed(run, "ms")
    return f"{speed} (no gain)" if speed and float(speed) < LEAST_GAIN else speed


def headline(read: Reader) -> str:
    """The README's. It repeats rows of the benchmarks' page, from the same results."""
    rows = []
    for name, label in ORDINARY.items():
        runs = [read("real", f"{name}-{link}") for link in LINKS]
        if first := next(filter(None, runs), None):
            speeds = [cell for run in runs for cell in (_gain(run), _speed(run, "ddp_ms"))]
            rows.append([IN_THE_README.get(name, label), duration(ms(first, "plain_ms")), *speeds])
    contenders = [f"{who}, {_link(link)}" for link in LINKS for who in ("paramserver", "DDP")]
    about = (
        "The table gives the speed-up of two machines over one, once training is under way: 2 is twice as fast, and "
        "under 1 is slower than one machine. 125 Mbit is about the rate of Wi-Fi. Each machine is one CPU core of the "
        "same computer, behind a simulated network link. The cores' speeds vary, so a figure may be off by a tenth, "
        f'and one under {LEAST_GAIN} is marked "no gain".'
    )
    return section(about, table(["Model", "A step on one machine", *contenders], rows), needs=rows)

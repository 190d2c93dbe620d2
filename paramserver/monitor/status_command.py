"""`paramserver status`: the figures of a run, as text. It imports no torch."""

from collections.abc import Callable, Mapping
from typing import Any

from paramserver.monitor import formatting, progress, states
from paramserver.monitor.connecting import Find, Steps, connect
from paramserver.protocol.text import printable
from paramserver.protocol.transport.addresses import Address
from paramserver.protocol.transport.keys import Keys

_STATES = {
    "training": "Training",
    "waiting": "Waiting for workers",
    "script": "In the script",
    "stalled": "Stalled",
    "diverged": "Diverged",
}
_PARALLEL_PARTS = {"loading": "loading and the script", "server": "optimizer", "network": "waiting for workers"}
_OF_THE_SERVER = ("samples/s", "share", "of all samples")


def status(server: Address | None, keys: Keys | None, find: Find, *, as_json: bool) -> None:
    with connect(server, keys, find, Steps(shown=False)) as client:
        _, figures = client.status()
    formatting.show(formatting.to_json(figures, indent=2) if as_json else "\n".join(describe(figures)))


def describe(status: Mapping[str, Any]) -> list[str]:
    workers, state = status["workers"], states.of_status(status)
    done = [] if status["done"] is None else [f"{status['done']:.0%} done"]
    parallel = status.get("parallel")
    mode = "parallel" if parallel else status["mode"]
    lines = [
        f"{_STATES[state.name]}: {mode}, compress {status['compress']}, version {status['version']:,}",
        ", ".join(done + progress.facts(status, len(workers), loss_label="latest loss")),
    ]
    if state.reason:
        lines.append(printable(f"{state.reason} {state.next_step}".strip()))
    if status["loss"] is not None:
        lines.append(f"Means over this loop so far: {_listed({'loss': status['loss'], **status['metrics']})}")
    if logged := status.get("logged"):
        lines.append(f"Logged: {_listed(logged)}")
    if parts := status["step_seconds"]:
        step = sum(parts.values())
        names = _PARALLEL_PARTS if parallel else {}
        shown = [f"{names.get(name, name)} {seconds / step:.0%}" for name, seconds in parts.items()]
        lines.append(f"A step takes {formatting.duration(step)}: {', '.join(shown)}")
    columns = _COLUMNS
    if parallel:
        lines += _spread(parallel)
        samples = max(1, sum(each["samples"] for each in (parallel["server"], *workers, *status["departed"])))
        columns = dict(
            ("of all samples", lambda each: f"{each['samples'] / samples:.0%}") if name == "staleness" else (name, show)
            for name, show in _COLUMNS.items()
        )
    rows = [[show(each) for show in columns.values()] for each in workers]
    if parallel:
        shown = [show(parallel["server"]) if name in _OF_THE_SERVER else "" for name, show in columns.items()]
        rows.insert(0, ["the server", *shown[1:]])
    if rows:
        lines += ["", *formatting.columns([list(columns), *rows], right=range(1, len(columns)))]
    lines += [printable(f"Worker {each['id']} is not used: {each['unused']}") for each in workers if each.get("unused")]
    lines += [printable(f"{each['name']} is {each['doing']}") for each in status["preparing"]]
    for advice in dict.fromkeys(filter(None, [*status["advice"], status.get("best_change")])):
        lines += ["", printable(f"Advice so far: {advice}")]
    return lines


def _listed(figures: Mapping[str, float | None]) -> str:
    return ", ".join(f"{printable(name)} {formatting.figure(value)}" for name, value in figures.items())


def _spread(parallel: Mapping[str, Any]) -> list[str]:
    line = f"Workers computed {parallel['spread'] or 0:.0%} of the recent samples"
    if parallel["speedup"] is not None:
        line += f", at {parallel['speedup']:.2f} times the speed of the server alone"
    lines = [line]
    for target in parallel["targets"]:
        lines.append(printable(f"{target['name']}: {formatting.counted(target['spread'], 'call')} spread"))
        for reason, calls in target["whole"].items():
            lines.append(f"  {formatting.counted(calls, 'call')} on the server alone, because {printable(reason)}")
    return lines


def _part(worker: Mapping[str, Any], key: str) -> str:
    whole = worker["seconds_busy"] + worker["seconds_waiting"]
    return f"{worker[key] / whole:.0%}" if whole else "-"


_COLUMNS: dict[str, Callable[[Mapping[str, Any]], str]] = {
    "worker": lambda worker: f"{worker['id']} {printable(worker['name'])}" + (" (silent)" if worker["silent"] else ""),
    "samples/s": lambda worker: formatting.rate(speed) if (speed := worker["samples_per_second"]) else "-",
    "share": lambda worker: f"{worker['share']:,}",
    "staleness": lambda worker: f"{worker['staleness_mean']:.1f} / {worker['staleness_max']}",
    "sent": lambda worker: formatting.size(worker["bytes_up"]),
    "received": lambda worker: formatting.size(worker["bytes_down"]),
    "computing": lambda worker: _part(worker, "seconds_busy"),
    "waiting": lambda worker: _part(worker, "seconds_waiting"),
}

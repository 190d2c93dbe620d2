"""`paramserver check` and `paramserver status`. Neither imports torch."""

from collections.abc import Callable, Mapping
from statistics import harmonic_mean
from typing import Any

from paramserver.core.cost import Links, exchange_seconds
from paramserver.core.modes import MODES, Pushes
from paramserver.monitor import formatting, progress, states
from paramserver.protocol.errors import Error, UsageError
from paramserver.protocol.messages import VERSION, Needs
from paramserver.protocol.release import RELEASE
from paramserver.protocol.text import printable
from paramserver.protocol.transport.addresses import Address
from paramserver.protocol.transport.keys import Keys
from paramserver.protocol.transport.probe import PortState, probe_port
from paramserver.protocol.transport.status_client import PATIENCE, StatusClient

Find = Callable[[Keys], Address]
"""Looks for the server on the network. A LookupError says why there is none."""

_STATES = {
    "training": "Training",
    "waiting": "Waiting for workers",
    "script": "In the script",
    "stalled": "Stalled",
}
_PARALLEL_PARTS = {"loading": "loading and the script", "server": "optimizer", "network": "waiting for workers"}
_OF_THE_SERVER = ("samples/s", "share", "of all samples")


class _NoRun(Error):
    def __init__(self, server: Address, message: str) -> None:
        super().__init__(message)
        self.server = server


class _Steps:
    """Shows each step as it begins, so that a slow one is never a silent wait."""

    def __init__(self, *, shown: bool) -> None:
        self._shown = shown
        self.under_way = False

    def begin(self, name: str) -> None:
        self.under_way = True
        if self._shown:
            print(f"{name:<12}", end="", flush=True)

    def end(self, result: str, verdict: str = "ok") -> None:
        self.under_way = False
        if self._shown:
            print(f"{verdict:<8}{result}".rstrip(), flush=True)


def _connect(server: Address | None, keys: Keys | None, find: Find, steps: _Steps) -> StatusClient:
    if keys is None:
        raise UsageError(
            "This needs the run's token or the server's KEY. Give --token or --trust as the server printed it. The "
            "token is also in its run directory, and `paramserver key` there prints KEY."
        )
    if server is None:
        steps.begin("discovery")
        try:
            server = find(keys)
        except LookupError as error:
            raise Error(f"Cannot find the run: {error}") from None
        steps.end(f"found {server}")
    steps.begin("name")
    if server.ip:
        steps.end(f"{server.host} needs no look-up")
        steps.begin("port")
    found = probe_port(server, PATIENCE)
    failure = Error(f"Cannot reach the run: {found.explain(server)}.")
    if found.answer is PortState.UNKNOWN_NAME:
        raise failure
    if not server.ip:
        steps.end(f"{server.host} is {found.address.host}")
        steps.begin("port")
    if found.answer is PortState.REFUSED and keys.trusted:
        raise _NoRun(server, str(failure))
    if found.answer in (PortState.NO_ROUTE, PortState.SILENT, PortState.REFUSED):
        raise failure
    steps.end(f"{server.port} answers")
    steps.begin("program")
    if found.answer is not PortState.ENCRYPTED_ZMQ:
        raise failure
    steps.end("it greets as a paramserver does")
    steps.begin(keys.word.lower())
    client = StatusClient(found.address, keys)
    steps.end("it fits")
    return client


def check(server: Address | None, keys: Keys | None, find: Find, outlook: Callable[[Needs], str]) -> None:
    """`outlook` says what a worker would do about a run's needs."""
    steps, figures = _Steps(shown=True), None
    try:
        with _connect(server, keys, find, steps) as client:
            steps.begin("versions")
            needs = client.needs() if keys and keys.trusted else None
            if not needs or needs.protocol == VERSION:
                release, figures = client.status()
            if needs:
                steps.end(outlook(needs))
            else:
                steps.end(
                    f"both have {RELEASE}" if release == RELEASE else f"{RELEASE} here works with {release} there"
                )
            steps.begin("latency")
            latency = client.latency()
            steps.end(f"{formatting.duration(latency)} there and back")
            rates = []
            for name in ("download", "upload"):
                steps.begin(name)
                rates.append(client.bandwidth(latency, upload=name == "upload"))
                steps.end(f"{formatting.rate(rates[-1] * 8e-6)} Mbit/s")
    except _NoRun as idle:
        steps.end(f"{idle.server.host} answers, but nothing listens on port {idle.server.port}", "no run")
        raise Error(
            "Not yet. This machine reaches that one, and no firewall drops the port, so a worker that is started now "
            "will join when the script does. If it is running, check the port"
            + ("." if idle.server.loopback else ", and that it is not bound to 127.0.0.1.")
        ) from None
    except UsageError:
        raise
    except Error as error:
        raise Error(f"No, this machine cannot join. {error}") from None
    finally:
        if steps.under_way:
            steps.end("", "FAILED")
    print("", "Yes, this machine can join the run.", *(estimate(figures, latency, *rates) if figures else ()), sep="\n")


def estimate(status: Mapping[str, Any], latency: float, down: float, up: float) -> list[str]:
    if MODES[status["mode"]].pushes is Pushes.NOTHING:
        return [f"This run is {status['mode']}, which only workers on the server's machine can join."]
    size, steps = status["exchange_bytes"], status["steps_per_exchange"]
    if not size and "parallel" in status:
        return ["What a step costs on this link is known once a call has been shared with a worker."]
    rate = harmonic_mean([down, up])
    network = (exchange_seconds(size, size, Links(1, rate, rate)) + 2 * latency) / steps
    often = "a step" if steps == 1 else f"every {steps} steps"
    each_way, cost = formatting.size(size), formatting.duration(network)
    lines = [f"A worker exchanges {each_way} each way {often}: {cost} a step on this link."]
    rest = None
    if parts := status["step_seconds"]:
        rest = sum(parts.values()) - parts["network"]
        waits = f", and the {formatting.duration(parts['network'])} of waiting in it now" * (parts["network"] > network)
        lines.append(
            f"With the {formatting.duration(rest)} that the present workers and the server need{waits}, expect about "
            f"{formatting.duration(rest + max(network, parts['network']))} a step."
        )
    else:
        lines.append("The time to compute comes on top of that; no worker has shown it yet.")
    if status["compress"] == "none" and network > (0.05 if rest is None else rest):
        options = "`--compress auto`" + ("" if "parallel" in status else " or `--mode local`")
        lines.append(f"To cut the network's part, start the server with {options}.")
    if status["state"] == "training" and any(worker["remote"] for worker in status["workers"]):
        lines.append("Training is using the server's link, so the rates above are what it leaves.")
    return lines


def status(server: Address | None, keys: Keys | None, find: Find, *, as_json: bool) -> None:
    with _connect(server, keys, find, _Steps(shown=False)) as client:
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

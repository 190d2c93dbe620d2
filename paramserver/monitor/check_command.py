"""`paramserver check`: whether this machine can join a run, and what its link would cost. It imports no torch."""

from collections.abc import Callable, Mapping
from statistics import harmonic_mean
from typing import Any

from paramserver.core.cost import Links, exchange_seconds
from paramserver.core.modes import MODES, Pushes
from paramserver.monitor import formatting
from paramserver.monitor.connecting import Find, NoRun, Steps, connect
from paramserver.protocol.errors import Error, UsageError
from paramserver.protocol.messages import VERSION, Needs
from paramserver.protocol.release import RELEASE
from paramserver.protocol.transport.addresses import Address
from paramserver.protocol.transport.keys import Keys


def check(server: Address | None, keys: Keys | None, find: Find, outlook: Callable[[Needs], str]) -> None:
    """`outlook` says what a worker would do about a run's needs."""
    steps, figures = Steps(shown=True), None
    try:
        with connect(server, keys, find, steps) as client:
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
    except NoRun as idle:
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

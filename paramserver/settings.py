"""Each option, declared once. The command line and the keywords of `join` and `parallel` are read from here."""

import difflib
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from paramserver.core.modes import MODES, Pushes
from paramserver.protocol import limits, system
from paramserver.protocol.codecs import schemes
from paramserver.protocol.errors import UsageError
from paramserver.protocol.transport.addresses import DEFAULT_PORT, Address, bind_address, server_address
from paramserver.protocol.transport.keys import clean_key, clean_token

PAGE = Address("127.0.0.1", 8555)

Parser = Callable[[Any], Any]
"""Takes the text of a flag or the value of a keyword. A ValueError says what it needs instead."""


def _choice(*choices: str) -> Parser:
    def parse(value: Any) -> str:
        if (choice := str(value).strip().lower()) not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return choice

    return parse


def _whole(least: int, most: int) -> Parser:
    def parse(value: Any) -> int:
        text = str(value).strip()
        if not (text.isdecimal() and len(text) < 20 and least <= int(text) <= most):
            raise ValueError(f"a whole number from {least} to {most:,}")
        return int(text)

    return parse


def _seconds(least: float, most: float = math.inf) -> Parser:
    def parse(value: Any) -> float:
        try:
            seconds = float(str(value).strip().lower().removesuffix("s"))
        except ValueError:
            seconds = math.nan
        if not least <= seconds <= most:
            raise ValueError(f"a number of seconds, {least:g} " + ("or more" if most == math.inf else f"to {most:g}"))
        return seconds

    return parse


def _amount(value: Any) -> float:
    try:
        amount = float(str(value))
    except ValueError:
        amount = math.nan
    if not (0 <= amount < 1 or (1 <= amount <= 4096 and amount.is_integer())):
        raise ValueError("a whole number, or a fraction below 1")
    return amount


def _codec(value: Any) -> str:
    name = "".join(str(value).lower().split())
    if name not in ("none", "auto"):
        schemes.scheme(name, local=False)
    return name


def _device(value: Any) -> str:
    name = re.sub("^gpu", "cuda", "".join(str(value).lower().split()))
    if not re.fullmatch(r"[a-z]+(:(0|[1-9][0-9]{0,2}))?", name):
        raise ValueError("a device of torch's, such as cpu, cuda, cuda:1 or mps")
    return name


def _size(value: Any) -> int:
    found = re.fullmatch(r"(\d{1,15}(?:\.\d+)?)(?:([kmgt])(i?)b?|(b))?", "".join(str(value).lower().split()))
    if not found or not (found[2] or found[4] or float(found[1]) == 0):
        raise ValueError("a size with its unit, such as 500MB or 20GB, or 0")
    return int(float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " "))


def _folder(value: Any) -> Path:
    if not (text := str(value).strip()):
        raise ValueError("the name of a folder")
    return Path(text).expanduser().absolute()


def _address(parser: Callable[[str], Address]) -> Parser:
    return lambda value: parser(str(value))


def _switch(value: Any) -> bool:
    return bool(_choice("true", "false")(value) == "true")


def _page(value: Any) -> Address | Literal[False]:
    text = str(value).strip().lower().removeprefix("http://")
    if text in ("off", "false", "none"):
        return False
    if text in ("on", "true"):
        return PAGE
    # Unlike --bind, a bare port stays on this machine.
    text = f"{PAGE.host}:{text.lstrip(':')}" if text.lstrip(":").isdecimal() else text
    address = bind_address(text)
    return address if text.rstrip("/").endswith(f":{address.port}") else address._replace(port=PAGE.port)


def _option(default: Any, parse: Parser, commands: str, metavar: str, help: str, variable: str | None = None) -> Any:
    """`commands` take it as a flag, which has no value if `metavar` is empty. `variable` stands in for the flag."""
    commands = commands.replace("run", "ray run")  # `ray` is `run` with its workers on a cluster.
    about = {"parse": parse, "commands": commands.split(), "metavar": metavar, "help": help, "variable": variable}
    return field(default=default, metadata=about)


@dataclass(frozen=True)
class Settings:
    role: str | None = _option(None, _choice("server", "worker"), "", "", "what this process is")
    workers: int = _option(
        0, _whole(0, limits.WORKERS), "run server", "N", "workers to start (2 for run and ray, 0 for server)"
    )
    bind: Address = _option(
        Address("0.0.0.0", DEFAULT_PORT),
        _address(bind_address),
        "server",
        "HOST:PORT",
        f"where to listen (port {DEFAULT_PORT} on every interface)",
    )
    server: Address | None = _option(
        None,
        _address(server_address),
        "check status worker",
        "HOST[:PORT]",
        "the server's address (found on the network)",
        "PARAMSERVER_SERVER",
    )
    token: str | None = _option(
        None,
        lambda value: clean_token(str(value)),
        "check status run server worker",
        "T",
        "under join, the run's secret (a server makes one up)",
        "PARAMSERVER_TOKEN",
    )
    trust: str | None = _option(
        None,
        lambda value: clean_key(str(value)),
        "check status worker",
        "KEY",
        "under parallel, the server's key: a worker with it needs no script, and runs whatever that server sends",
        "PARAMSERVER_TRUST",
    )
    mode: str = _option("sync", _choice(*MODES), "run server", "MODE", f"{', '.join(MODES)} (sync)")
    max_staleness: int | None = _option(
        None, _whole(0, 10**9), "run server", "S", "in async, no applied gradient is more than S updates old"
    )
    local_steps: int = _option(
        50, _whole(1, 10_000), "run server", "H", "in local, the fastest worker's steps between exchanges (50)"
    )
    compress: str = _option(
        "none", _codec, "estimate run server", "CODEC", f"none, auto, {', '.join(schemes.NAMES)} (none)"
    )
    shares: str = _option(
        "auto", _choice("auto", "even"), "run server", "HOW", "auto: by speed; even: equal, and runs repeat (auto)"
    )
    batch_norm: str = _option(
        "whole",
        _choice("whole", "share"),
        "estimate run server",
        "WHOSE",
        "whole: the batch's statistics, as in one process; share: each share's own, as under DDP (whole)",
    )
    min_workers: int | None = _option(
        None,
        _whole(0, limits.WORKERS),
        "run server",
        "N",
        "start once N are ready (run: all that it starts; server: 0, but under join those it starts, else 1)",
    )
    run_dir: Path | None = _option(
        None, _folder, "run server", "DIR", "for checkpoints and the token; resumes what is there (new, under runs/)"
    )
    checkpoint_every: float = _option(60.0, _seconds(0), "run server", "SECONDS", "between checkpoints (60)")
    timeout: float = _option(
        15.0, _seconds(1, 86_400), "run server", "SECONDS", "of silence before a worker or the server is given up (15)"
    )
    page: Address | Literal[False] = _option(
        PAGE, _page, "run server", "HOST:PORT", f"where the live page listens, or off ({PAGE})"
    )
    tensorboard: bool = _option(False, _switch, "run server", "", "also write TensorBoard events in the run directory")
    trace: bool = _option(
        False,
        _switch,
        "run server",
        "",
        "write every machine's timeline to trace.json in the run directory, for Perfetto",
    )
    threads: int | None = _option(
        None, _whole(1, 4096), "run server worker", "N", "torch threads in each process (a fair part of the cores)"
    )
    device: str | None = _option(
        None, _device, "run server worker", "DEVICE", "where a worker with no script computes (its GPUs, else cpu)"
    )
    cpus: float = _option(1.0, _amount, "ray", "N", "to reserve for each worker (1)")
    gpus: float = _option(0.0, _amount, "ray", "N", "to reserve for each worker (0)")
    max_share: int | None = _option(
        None, _whole(1, 10**9), "worker", "N", "the most samples in one turn of the loop on this worker"
    )
    wait: float = _option(
        300.0, _seconds(0), "worker", "SECONDS", "for an absent server (300; no limit for a worker that stays)"
    )
    once: bool = _option(False, _switch, "worker", "", "with no script, end with one run and do not stay for the next")
    no_install: bool = _option(
        False, _switch, "worker", "", "never build an environment for a run; name what is missing"
    )
    cache: int = _option(20 * 10**9, _size, "worker", "SIZE", "of disk for frozen weights, or 0 for none (20GB)")
    name: str | None = _option(None, str, "worker", "NAME", "what the server calls this worker (its host name)")


OPTIONS: dict[str, Mapping[str, Any]] = {option.name: option.metadata for option in fields(Settings)}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse(name: str, value: Any, *, given_as: str) -> Any:
    try:
        return OPTIONS[name]["parse"](value)
    except UsageError:
        raise
    except ValueError as need:
        raise UsageError(f"{given_as} needs {need}, and got {value!r}.") from None


def from_environment() -> dict[str, Any]:
    return {
        name: parse(name, text, given_as=option["variable"])
        for name, option in OPTIONS.items()
        if option["variable"] and (text := os.environ.get(option["variable"], "").strip())
    }


def from_keywords(
    keywords: Mapping[str, Any], others: Sequence[str] = ("step_scheduler", "clip_norm", "state")
) -> dict[str, Any]:
    """`others` are the function's own keywords, which a misspelt one may have meant."""
    for name in keywords.keys() - OPTIONS.keys():
        known = [*OPTIONS, *others]
        if close := difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.7):
            raise UsageError(f"There is no setting {name!r}. Did you mean {close[0]!r}?")
        raise UsageError(f"There is no setting {name!r}. The settings are: {', '.join(OPTIONS)}.")
    return {name: parse(name, value, given_as=name) for name, value in keywords.items() if value is not None}


def combine(script: Mapping[str, Any], flags: Mapping[str, Any]) -> Settings:
    """The command line overrides the script, which overrides the environment."""
    if system.importing_script_again():
        # A loader's process must take neither the run's port nor its directory.
        return Settings()
    settings = Settings(**{**from_environment(), **script, **flags})
    if settings.role == "worker":
        return settings
    # One script serves every mode, so it may hold settings for another. A flag that does nothing is a mistake.
    for name, mode in [(mode.option, mode.name) for mode in MODES.values() if mode.option]:
        if settings.mode != mode and (name in flags or (name in script and "mode" in script and "mode" not in flags)):
            raise UsageError(f"{flag(name)} is for --mode {mode}, and the mode is {settings.mode}. Drop one of them.")
    if MODES[settings.mode].pushes is Pushes.NOTHING and settings.compress not in ("none", "auto"):
        raise UsageError(
            f"{settings.mode} sends no weights or gradients, so it cannot use --compress {settings.compress}. "
            "Its choices are none and auto."
        )
    return settings

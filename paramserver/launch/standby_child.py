"""The process that computes for a supervisor: it does its imports ahead, serves one run, and ends.

It may be of a later release than its supervisor, so what passes between them never changes.
"""

import contextlib
import importlib
import logging
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import msgspec

from paramserver.launch import context, environments, known_runs
from paramserver.monitor import console
from paramserver.protocol.errors import Error, ServerStopped, exit_status
from paramserver.protocol.transport.addresses import Address, server_address
from paramserver.protocol.transport.keys import WrongToken
from paramserver.settings import Settings

log = logging.getLogger("paramserver")

SUPERVISED = "PARAMSERVER_SUPERVISED"
"""Holds the Orders as JSON. They come once more on standard input, with the server."""

GIVE_UP = {1: 78, 2: 79}
"""By the supervisor's exit status, that of a child which has shown an error that another child would meet too."""


class ChildSettings(msgspec.Struct):
    standby: bytes
    modules: list[str]
    gpus_file: str = ""
    """Where to list the machine's other GPUs."""
    server: str = ""


class Interpreter(NamedTuple):
    python: Path | None = None
    """None for the user's own."""
    changed: tuple[float, ...] = ()
    """When the user's packages did, which a child that was started before would not see."""

    @classmethod
    def now(cls, python: Path | None = None) -> "Interpreter":
        return cls(python, tuple(os.stat(each).st_mtime for each in environments.users_folders()))


class Child:
    """As its supervisor sees it."""

    def __init__(self, settings: Settings, interpreter: Interpreter, orders: ChildSettings) -> None:
        self.interpreter, self.orders = interpreter, orders
        options = [f"--cache={settings.cache}B", *[f"--name={settings.name}"] * bool(settings.name)]
        variables = {**os.environ, "PARAMSERVER_TRUST": str(settings.trust)}
        variables[SUPERVISED] = msgspec.json.encode(orders).decode()
        if interpreter.python:
            # It would come before what was installed for the run.
            variables.pop("PYTHONPATH", None)
        arguments = [*context.bare_worker_command(settings), *options]
        self.process: subprocess.Popen[bytes] = context.start_child(arguments, variables, python=interpreter.python)

    def fits(self, interpreter: Interpreter, modules: Sequence[str]) -> bool:
        """A package that an earlier run used may have changed torch as it was imported."""
        return interpreter == self.interpreter and _tops(self.orders.modules) <= _tops(modules)

    def send_to(self, server: Address, modules: list[str]) -> None:
        assert self.process.stdin
        self.orders = ChildSettings(self.orders.standby, modules, server=str(server))
        # One that has just ended is seen to have, at the next look.
        with contextlib.suppress(OSError):
            os.write(self.process.stdin.fileno(), msgspec.json.encode(self.orders) + b"\n")

    def stop(self, *, told: bool) -> int:
        context.stop_children([self.process], told=told)
        return self.process.returncode


def _tops(modules: Sequence[str]) -> set[str]:
    return {each.partition(".")[0] for each in modules}


def _import(modules: Sequence[str]) -> None:
    for name in modules:
        # The server hears of it when it sends a target that needs this one.
        with contextlib.suppress(Exception, SystemExit):
            importlib.import_module(name)


def serve(settings: Settings, encoded: str) -> int:
    from paramserver.launch import one_run

    orders, device = msgspec.json.decode(encoded, type=ChildSettings), None
    try:
        device = one_run.device_for(settings.device)
        if orders.gpus_file and (others := one_run.other_gpus(device)):
            with contextlib.suppress(OSError):
                Path(orders.gpus_file).write_text(" ".join(others) + "\n")
        one_run.warm_up()
        _import(orders.modules)
        log.info("Ready to compute on %s.", device)
        if not (line := sys.stdin.buffer.readline()):
            return 0
        context.end_with_parent()
        orders = msgspec.json.decode(line, type=ChildSettings)
        _import(orders.modules)
        # It is the supervisor that decides when to give up.
        settings = replace(settings, server=server_address(orders.server), wait=2 * known_runs.SILENCE)
        one_run.serve(settings, device, standby=orders.standby)
    except ServerStopped as error:
        log.warning("%s", error)
    except WrongToken:
        # Another server has taken the address, which the supervisor is about to find.
        pass
    except Error as error:
        console.show_error(error)
        return 1 if device else GIVE_UP[exit_status(error)]
    # On a busy machine, taking torch down in good order would look like a process that hangs.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)

"""Gives a process its role. Among a launcher's ranks, rank 0 serves and the others work."""

import logging
import os
import sys
import time
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import torch

from paramserver import settings as options
from paramserver.launch import context, one_run
from paramserver.launch.context import Launch, ServerInfo
from paramserver.launch.launcher import Launcher
from paramserver.launch.slurm import Slurm
from paramserver.launch.torchrun import Torchrun
from paramserver.launch.trust import ServerKey
from paramserver.monitor import console
from paramserver.protocol import system
from paramserver.protocol.errors import UsageError
from paramserver.protocol.transport.addresses import Address
from paramserver.protocol.transport.keys import WrongToken

log = logging.getLogger("paramserver")

_NEW_WAIT = 5.0
"""The server asks after its workers only while it lacks some, so a pause this long means that it has trained since."""


def choose_settings(script: dict[str, Any], *, trusted: bool = False) -> options.Settings:
    """For `join`, or with `trusted` for `parallel`, according to how the script was started."""
    started = context.current
    if started and started.command == "server":
        _refuse_second_server()
    role_is_open = (started.command == "run" and not started.worker_group) if started else "role" not in script
    if role_is_open and (launcher := find_launcher()):
        console.show_log()
        context.current = started or Launch("run", {"role": "server"}, list(sys.argv))
        return _settings_for(launcher, context.current, script, trusted)
    if started and started.command == "run":
        script = {"workers": 2} | script
    settings = options.combine(script, started.flags if started else {})
    if settings.role:
        console.show_log()
    return settings


def find_launcher() -> Launcher | None:
    """None unless this process is one of several ranks."""
    if system.importing_script_again():
        return None
    # srun often starts torchrun, once on each node.
    launcher = Torchrun() if Torchrun.present() else Slurm() if Slurm.present() else None
    return launcher if launcher and launcher.size > 1 else None


def _refuse_second_server() -> None:
    if (launcher := find_launcher()) and launcher.rank:
        raise UsageError(
            f"{launcher.rank_variable} is {launcher.rank}, so `paramserver server` would start a server for each "
            "rank. Use `paramserver run`, under which rank 0 serves and the others work."
        )


def _settings_for(launcher: Launcher, started: Launch, script: dict[str, Any], trusted: bool) -> options.Settings:
    """The ranks take the place of the workers that `paramserver run` would start."""
    flags = {name: value for name, value in started.flags.items() if name != "bind"}
    bind = Address("127.0.0.1" if launcher.on_one_machine() else "0.0.0.0", 0)
    defaults = {"bind": bind, "workers": launcher.size - 1, "threads": launcher.threads()}
    settings = options.combine(defaults | script, flags | {"role": "server"})
    _check(launcher, settings)
    if trusted:
        _refuse_process_group()
        if not (settings.trust or launcher.is_private):
            settings = replace(settings, trust=ServerKey.of_user().text)
        started.trust_is_given = bool(settings.trust)
    if launcher.rank and trusted:
        _work(launcher, started, settings)
    if launcher.rank:
        server, token = launcher.look_up(settings.bind, settings.wait)
        if not (settings.token or token):
            raise UsageError("Rank 0 was given a token, and this rank was not. Set PARAMSERVER_TOKEN on every node.")
        return replace(settings, role="worker", server=server, token=settings.token or token)
    started.worker_group = partial(Ranks, launcher)
    port = launcher.port(settings.wait)
    if trusted:
        for kind in (Torchrun, Slurm):
            kind.hide_other_ranks()
    return replace(
        settings,
        bind=Address(settings.bind.host, settings.bind.port or port),
        run_dir=settings.run_dir or launcher.run_dir(started.argv),
    )


def _refuse_process_group() -> None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        raise UsageError(
            "torch.distributed has been started, but under parallel() only rank 0 goes on with the script. Drop "
            "init_process_group, DDP and DistributedSampler, and call parallel() before making TrainingArguments or "
            "an Accelerator."
        )


def _work(launcher: Launcher, started: Launch, settings: options.Settings) -> NoReturn:
    """Under `parallel` this rank leaves the script here, and runs the code that rank 0 sends."""
    started.worked, name = True, settings.device
    if name in (None, "cuda") and os.environ.get("LOCAL_RANK", "").isdecimal() and torch.cuda.is_available():
        name = f"cuda:{int(os.environ['LOCAL_RANK']) % torch.cuda.device_count()}"
    device = one_run.device_for(name)
    one_run.warm_up()
    server, key = launcher.look_up(settings.bind, settings.wait)
    if not (settings.trust or key):
        raise UsageError("Rank 0 was given a KEY, and this rank was not. Set PARAMSERVER_TRUST on every node.")
    try:
        # A cluster's homes are small and shared, so they are no place for a cache.
        one_run.serve(replace(settings, server=server, trust=settings.trust or key, cache=0), device)
    except WrongToken:
        raise UsageError(
            f"Rank 0 does not accept this node's KEY, and {launcher.name} has no safe way to pass its own on. Run "
            "`paramserver key` on the machine of rank 0, and set PARAMSERVER_TRUST to that on every node."
        ) from None
    raise SystemExit(0)


def _check(launcher: Launcher, settings: options.Settings) -> None:
    workers = launcher.size - 1
    size = (
        f"{launcher.size_variable} is {launcher.size}, which makes a server and {workers} worker{'s' * (workers > 1)}"
    )
    if settings.workers != workers:
        raise UsageError(f"{size}, but --workers is {settings.workers}. Drop that option.")
    if settings.min_workers and settings.min_workers > workers:
        raise UsageError(f"{size}, but --min-workers is {settings.min_workers}. Lower it, or start more ranks.")
    if settings.server:
        raise UsageError(
            f"{size}, but PARAMSERVER_SERVER or the script names a server at {settings.server}. Unset it, or to make "
            "every rank work for that server, start `paramserver worker` on each."
        )
    if settings.bind.loopback and not launcher.on_one_machine():
        raise UsageError(f"{size} on several machines, which cannot reach bind={settings.bind}. Drop that setting.")


class Ranks:
    """The server's view of the other ranks. It cannot see them end, so one that stays away has ended."""

    def __init__(self, launcher: Launcher, launch: Launch, info: ServerInfo) -> None:
        self._launcher, self._info = launcher, info
        self._count, self._wait = info.settings.workers, info.settings.wait
        self._connected = 0
        self._since = self._asked = time.perf_counter()
        given = info.settings.trust if info.trusted else info.settings.token
        launcher.publish(info.server, "" if given else info.token)
        log.info("Rank 0 of %s serves, and waits for the %d that work.", launcher.name, self._count)
        try:
            # A run may be over at once, if it resumes finished. A rank that missed it would wait in vain, and fail.
            while not any(self.statuses()) and self._connected < self._count:
                time.sleep(0.02)
        except BaseException:
            launcher.withdraw()
            raise

    def statuses(self) -> list[int | None]:
        now, connected = time.perf_counter(), self._info.connected()
        if connected != self._connected or now - self._asked > _NEW_WAIT:
            self._since = now
        self._connected, self._asked = connected, now
        given_up = now - self._since > self._wait
        return [1 if given_up and rank >= connected else None for rank in range(self._count)]

    def stop(self, *, told: bool) -> None:
        self._launcher.withdraw()

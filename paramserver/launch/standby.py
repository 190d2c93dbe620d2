"""`paramserver worker --trust KEY`: a worker with no script, which stays for run after run.

The process that the user starts only waits and supervises, with no torch and none of the server's code. Each run is
served by a fresh child, which has done its imports by the time that the run begins.
"""

import contextlib
import logging
import math
import os
import subprocess
import sys
import time
from dataclasses import replace

from paramserver.launch import context
from paramserver.launch.discovery import Finder
from paramserver.launch.interrupts import Interrupts, Terminated
from paramserver.monitor import console
from paramserver.protocol.errors import Error, ServerStopped, exit_status
from paramserver.protocol.transport.addresses import Address, server_address
from paramserver.protocol.transport.keys import Keys, OtherKind, WrongToken
from paramserver.protocol.transport.probe import PortState, probe_port
from paramserver.protocol.transport.status_client import PATIENCE, StatusClient
from paramserver.settings import Settings

log = logging.getLogger("paramserver")

_SUPERVISED = "PARAMSERVER_SUPERVISED"
"""Set for a child, which reads its server's address from standard input."""

_GIVE_UP = {1: 78, 2: 79}
"""By the supervisor's exit status, that of a child which has shown an error that another child would meet too."""

_POLL = 0.1
_LOOK_AGAIN = 0.25
_SILENCE = 60.0
"""Seconds after which a server that does not answer is looked for anew. Its run may well be going on."""

_UNKNOWN_NAME_PATIENCE = 5.0
_STEADY = 60.0
_MOST_EARLY_CRASHES = 3
"""A run that crashes this many children in a row, each before `_STEADY` seconds, would only be stalled by more."""


def work(settings: Settings, *, waits_for_ever: bool) -> int:
    supervised = os.environ.pop(_SUPERVISED, None) is not None
    is_child = os.environ.pop(context.CHILD, None) is not None
    # A server speaks for the workers that it started.
    console.show_log(logging.WARNING if is_child and not supervised else logging.INFO)
    if not is_child:
        log.warning(
            "This worker runs whatever code the server that owns this KEY sends, as your user, until %s.",
            "its run ends" if settings.once else "you stop it",
        )
    interrupts = Interrupts(active=True, as_keyboard_interrupt=True)
    try:
        if supervised:
            return _serve_for_supervisor(settings)
        if settings.once:
            return _serve_once(settings, is_child=is_child)
        return Supervisor(settings, math.inf if waits_for_ever else settings.wait).run()
    except KeyboardInterrupt:
        if interrupts.terminated:
            raise Terminated from None
        raise
    finally:
        interrupts.release()


def _serve_once(settings: Settings, *, is_child: bool) -> int:
    if is_child:
        context.end_with_parent()
    from paramserver.launch import one_run

    device = one_run.device_for(settings.device)
    one_run.warm_up()
    try:
        one_run.serve(settings, device)
    except ServerStopped:
        if not is_child:
            raise
        return 1
    return 0


def _serve_for_supervisor(settings: Settings) -> int:
    from paramserver.launch import one_run

    device = None
    try:
        device = one_run.device_for(settings.device)
        one_run.warm_up()
        log.info("Ready to compute on %s.", device)
        if not (line := sys.stdin.buffer.readline().decode()):
            return 0
        context.end_with_parent()
        # It is the supervisor that decides when to give up.
        one_run.serve(replace(settings, server=server_address(line), wait=2 * _SILENCE), device)
    except ServerStopped as error:
        log.warning("%s", error)
    except WrongToken:
        # Another server has taken the address, which the supervisor is about to find.
        pass
    except Error as error:
        console.show_error(error)
        return 1 if device else _GIVE_UP[exit_status(error)]
    log.info("The run is over. Waiting for the next one.")
    return 0


class _ChildGaveUp(Exception):
    def __init__(self, status: int) -> None:
        self.status = status


class Supervisor:
    def __init__(self, settings: Settings, wait: float) -> None:
        assert settings.trust
        self._settings, self._wait = settings, wait
        self._keys = Keys.from_key(settings.trust)
        self._finder = Finder(self._keys)
        self._runs = 0
        self._child = self._start_child()

    def run(self) -> int:
        try:
            while True:
                with self._await_server() as server:
                    self._runs += 1
                    self._serve(server)
        except _ChildGaveUp as ending:
            return ending.status
        finally:
            context.stop_children([self._child], told=False)

    def _start_child(self) -> "subprocess.Popen[bytes]":
        settings = self._settings
        name = [f"--name={settings.name}"] if settings.name else []
        variables = {"PARAMSERVER_TRUST": str(settings.trust), _SUPERVISED: "1"}
        return context.start_child([*context.bare_worker_command(settings), *name], {**os.environ, **variables})

    def _replace_child(self) -> int:
        """Returns the exit status of the one before."""
        context.stop_children([self._child], told=True)
        status = self._child.returncode
        for own, childs in _GIVE_UP.items():
            if status == childs:
                raise _ChildGaveUp(own)
        self._child = self._start_child()
        return status

    def _await_server(self) -> StatusClient:
        # After a run, that nothing listens is no news.
        began, told = time.perf_counter(), bool(self._runs)
        warned_of_join = False
        while True:
            self._mind_idle_child()
            patience, address = self._wait, self._settings.server
            try:
                found = probe_port(address := address or self._finder.locate(), PATIENCE)
                trouble = found.explain(address)
                if found.answer is PortState.ENCRYPTED_ZMQ:
                    return StatusClient(found.address, self._keys)
                if not self._runs and found.answer in (PortState.UNKNOWN_NAME, PortState.FOREIGN):
                    patience = min(patience, _UNKNOWN_NAME_PATIENCE)
            except OtherKind as error:
                # The KEY has fitted before, so the server's user is only running a script of the other kind for now.
                if not self._runs:
                    raise
                if not warned_of_join:
                    log.warning("%s Meanwhile this worker waits.", error)
                trouble, warned_of_join = error.brief, True
                time.sleep(8 * _LOOK_AGAIN)
            except WrongToken:
                raise
            except (LookupError, Error) as error:
                trouble = str(error).removesuffix(".")
            if time.perf_counter() - began >= patience:
                raise Error(f"Gave up on the server after {patience:g} s: {trouble}.")
            if not told:
                log.info("Waiting for a run: %s.", trouble)
                told = True
            time.sleep(_LOOK_AGAIN)

    def _mind_idle_child(self) -> None:
        if self._child.poll() is not None and 0 < self._replace_child() < 128:
            raise Error("The process that would compute cannot start. Its message is above.")

    def _serve(self, server: StatusClient) -> None:
        """Until that server is lost."""
        early_crashes = 0
        while early_crashes < _MOST_EARLY_CRASHES:
            began = time.perf_counter()
            self._send_child_to(server.address)
            while self._child.poll() is None and not server.loss(_SILENCE):
                time.sleep(_POLL)
            # Also one that the run has left stuck in its code.
            if not (status := self._replace_child()) or server.loss(_SILENCE):
                break
            early_crashes = early_crashes + 1 if time.perf_counter() - began < _STEADY else 0
            how = f"signal {-status}" if status < 0 else f"status {status}"
            then = "Another takes its place."
            if early_crashes == _MOST_EARLY_CRASHES:
                then = f"That is {early_crashes} in a row, so this worker waits for the next run."
            log.warning("This worker's process ended with %s. %s", how, then)
        while not (loss := server.loss(_SILENCE)):
            self._mind_idle_child()
            time.sleep(_POLL)
        # A child that ends with 0 has heard that the run is over, and has said so.
        if status:
            log.warning("%s. Waiting for it to come back, or for the next run.", loss)

    def _send_child_to(self, address: Address) -> None:
        assert self._child.stdin
        # One that has just ended is seen to have, at the next look.
        with contextlib.suppress(OSError):
            os.write(self._child.stdin.fileno(), f"{address}\n".encode())

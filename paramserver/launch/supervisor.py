"""Lends one device to run after run. It has no torch and none of any server's code: a fresh child serves each run."""

import contextlib
import importlib.util
import logging
import platform
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from paramserver.launch import environments, pausing
from paramserver.launch.discovery import Finder, Lookout
from paramserver.launch.environments import Installer
from paramserver.launch.known_runs import KnownRun, KnownRuns
from paramserver.launch.standby_child import GIVE_UP, Child, ChildSettings, Interpreter
from paramserver.monitor import console
from paramserver.protocol import limits, messages
from paramserver.protocol.errors import Error
from paramserver.protocol.progress import Progress
from paramserver.protocol.release import PYTHON, RELEASE
from paramserver.protocol.transport.addresses import Address
from paramserver.protocol.transport.keys import Keys, OtherKind, WrongToken
from paramserver.protocol.transport.probe import UNKNOWN_NAME_PATIENCE, PortState, probe_port
from paramserver.protocol.transport.status_client import PATIENCE, StatusClient
from paramserver.settings import Settings
from paramserver.shares import requirements, wheels

log = logging.getLogger("paramserver")

_POLL = 0.05
_LOOK_AGAIN = 0.25
_INSTALL_AGAIN = 60.0
_STEADY = 60.0
_MOST_EARLY_CRASHES = 3
"""A run that crashes this many children in a row, each before `_STEADY` seconds, would only be stalled by more."""


class _Ending(Exception):
    def __init__(self, status: int) -> None:
        self.status = status


class Supervisor:
    def __init__(self, settings: Settings, wait: float, lookout: Lookout | None) -> None:
        """With no `lookout` it knows of one server at a time."""
        assert settings.trust
        self._settings, self._wait, self._lookout = settings, wait, lookout
        self._keys = Keys.from_key(settings.trust)
        self._finder, self._known = Finder(self._keys), KnownRuns(self._keys, settings.name or platform.node())
        self._presence = pausing.Presence(self._known.standby.hex())
        self._gpus_file = None if settings.device else pausing.folder() / f"{self._known.standby.hex()}.gpus"
        self._others: list[tuple[Supervisor, threading.Thread]] = []
        self._child: Child | None = None
        self._lacking: list[messages.Need] = []
        """Of what the latest run needed, when this worker prepared for it."""
        self._found: list[Address] = []
        self._latest: tuple[Interpreter, list[str]] = Interpreter(), []
        """The next run is likely to need what the latest did."""
        self._has_met_a_run = self._closed = False
        self._idle_crashes = 0

    def stay(self) -> int:
        try:
            while True:
                self._sit_out_pause()
                self._warm_up()
                if run := self._await_run():
                    self._take(run)
        except _Ending as ending:
            return ending.status
        finally:
            self.close()

    def once(self, serve_here: Callable[[Address, bytes], int]) -> int:
        """In this process, if that has what the run needs."""
        self._gpus_file = None
        try:
            while True:
                if (run := self._await_run()) and self._prepare(run):
                    if not self._latest[0].python:
                        return serve_here(run.server.address, self._known.standby)
                    if (status := self._serve(run)) is not None:
                        return int(bool(status))
                elif run and run.trouble:
                    raise Error(f"This worker cannot join. {run.trouble}")
                self._known.taken = None
        except _Ending as ending:
            return ending.status
        finally:
            self.close()

    def close(self) -> None:
        for other, _ in self._others:
            other._closed = True
        self._stop_child(told=False)
        self._known.close()
        self._presence.release()
        for _, thread in self._others:
            thread.join(PATIENCE)

    # Between runs

    @property
    def _paused(self) -> bool:
        return not self._settings.once and pausing.is_paused()

    def _tick(self) -> None:
        time.sleep(_POLL)
        if self._closed:
            raise _Ending(0)
        if self._lookout and self._lookout.found is not self._found:
            self._found = self._lookout.found
            for address in self._found:
                with contextlib.suppress(Error):
                    self._known.connect(address)
        self._known.refresh()
        if self._gpus_file and self._gpus_file.exists() and (listed := self._gpus_file.read_text()).endswith("\n"):
            self._gpus_file.unlink()
            self._gpus_file = None
            for device in listed.split():
                self._lend(device)

    def _lend(self, device: str) -> None:
        name = f"{self._settings.name or platform.node()} {device}"
        other = Supervisor(replace(self._settings, device=device, name=name), self._wait, self._lookout)

        def stay() -> None:
            try:
                other.stay()
            except Error as error:
                console.show_error(error)

        self._others.append((other, thread := threading.Thread(target=stay, name=name, daemon=True)))
        thread.start()

    def _sit_out_pause(self) -> None:
        if self._paused:
            self._stop_child(told=False)
            self._presence.release()
            log.info("Paused. `paramserver resume` lets this worker go on.")
            while self._paused:
                self._tick()
            log.info("Resumed.")
        self._presence.hold()

    def _warm_up(self) -> None:
        if self._child or self._idle_crashes >= _MOST_EARLY_CRASHES:
            return
        # The system may have cleared the cache meanwhile.
        if (python := self._latest[0].python) and not python.exists():
            self._latest = Interpreter(), []
        interpreter, modules = self._latest
        if interpreter.python or importlib.util.find_spec("torch"):
            self._start_child(Interpreter.now(interpreter.python), modules)

    def _start_child(self, interpreter: Interpreter, modules: list[str]) -> Child:
        orders = ChildSettings(self._known.standby, modules, str(self._gpus_file or ""))
        self._child = Child(self._settings, interpreter, orders)
        return self._child

    def _stop_child(self, *, told: bool) -> int:
        child, self._child = self._child, None
        return child.stop(told=told) if child else 0

    def _ended_child(self) -> int:
        """The exit status of one that has ended, or is about to."""
        status = self._stop_child(told=True)
        for own, childs in GIVE_UP.items():
            if status == childs:
                raise _Ending(own)
        return status

    def _mind_idle_child(self) -> None:
        if self._child and self._child.process.poll() is not None:
            status, (interpreter, modules) = self._ended_child(), self._latest
            if 0 < status < 128 and not (interpreter.python or modules):
                raise Error("The process that would compute cannot start. Its message is above.")
            self._idle_crashes += 1
            if self._idle_crashes == _MOST_EARLY_CRASHES:
                log.warning(
                    "This worker's process keeps ending with %s, so the next one starts only for a run.", _how(status)
                )
            self._latest = Interpreter(), []
            self._warm_up()

    def _await_run(self) -> KnownRun | None:
        """None if this worker is paused meanwhile."""
        # After a run, that nothing listens is no news.
        began, told = time.perf_counter(), set[str | type](["waiting"] * self._has_met_a_run)
        while not (run := self._known.best()) and not self._paused:
            self._mind_idle_child()
            if self._known.runs:
                began = time.perf_counter()
            else:
                self._look(began, told)
            self._tick()
        return run

    def _look(self, began: float, told: set[str | type]) -> None:
        patience, address = self._wait, self._settings.server
        try:
            found = probe_port(address := address or self._finder.locate(), PATIENCE)
            trouble = found.explain(address)
            if found.answer is PortState.ENCRYPTED_ZMQ:
                self._known.connect(found.address)
                self._has_met_a_run = True
                return
            if not self._has_met_a_run and found.answer in (PortState.UNKNOWN_NAME, PortState.FOREIGN):
                patience = min(patience, UNKNOWN_NAME_PATIENCE)
        except OtherKind as error:
            # The KEY has fitted before, so the server's user is only running a script of the other kind for now.
            if not self._has_met_a_run:
                raise
            if OtherKind not in told:
                log.warning("%s Meanwhile this worker waits.", error)
            told.add(OtherKind)
            trouble = error.brief
            time.sleep(4 * _LOOK_AGAIN)
        except WrongToken:
            raise
        except (LookupError, Error) as error:
            trouble = str(error).removesuffix(".")
        if time.perf_counter() - began >= patience:
            raise Error(f"Gave up on the server after {patience:g} s: {trouble}.")
        if "waiting" not in told:
            log.info("Waiting for a run: %s.", trouble)
        told.add("waiting")
        time.sleep(_LOOK_AGAIN)

    # For one run

    def _take(self, run: KnownRun) -> None:
        self._has_met_a_run, self._idle_crashes, early_crashes = True, 0, 0
        while run.needs and self._prepare(run):
            began, packages = time.perf_counter(), run.needs.packages
            if (status := self._serve(run)) is None and run.needs.packages != packages and self._stays(run):
                continue
            if status == 0:
                log.info("The run is over. Waiting for the next one.")
                self._known.choice.shun(run.needs)
            if not status or run.loss:
                break
            early_crashes = early_crashes + 1 if time.perf_counter() - began < _STEADY else 0
            how = _how(status)
            if early_crashes < _MOST_EARLY_CRASHES:
                log.warning("This worker's process ended with %s. Another takes its place.", how)
                continue
            then = f"That is {early_crashes} in a row, so this worker waits for the next run."
            log.warning("This worker's process ended with %s. %s", how, then)
            self._known.choice.shun(run.needs)
            break
        self._known.taken = None

    def _stays(self, run: KnownRun) -> bool:
        return not (run.loss or self._paused or self._known.should_leave(run))

    def _prepare(self, run: KnownRun) -> bool:
        """Find or build what the run needs. False if this worker is not to serve it now."""
        assert run.needs
        needs = run.needs
        self._known.taken, python, trouble = run, None, ""
        self._lacking = lacking = requirements.lacking(needs)
        if lacking and self._settings.no_install:
            trouble = f"It has --no-install, and lacks {environments.describe(needs, lacking, every=True)}."
        elif lacking:
            installer = Installer(needs, lacking, partial(StatusClient, run.server.address, self._keys))
            if not self._await_install(run, installer):
                return False
            python, trouble = installer.python, installer.trouble
        if trouble and (obstacle := _obstacle(needs, lacking)):
            self._report(run, f"{obstacle} {trouble}")
            self._known.choice.shun(needs, time.perf_counter() + _INSTALL_AGAIN)
            return False
        self._report(run, trouble and f"{trouble} Meanwhile it tries with what it has.")
        self._latest = Interpreter.now(python), needs.modules
        return True

    def _report(self, run: KnownRun, trouble: str) -> None:
        if trouble and trouble != run.trouble:
            log.warning("This worker has trouble. %s", trouble)
        run.trouble = trouble[: limits.TEXT_LENGTH]
        if trouble:
            self._tick()

    def _await_install(self, run: KnownRun, installer: Installer) -> bool:
        progress = Progress(quiet=0.0)
        try:
            while not installer.has_ended(_POLL):
                run.doing = installer.doing[: limits.TEXT_LENGTH]
                if run.doing and progress.is_due():
                    log.info("This worker is %s%s.", run.doing, progress.so_far())
                self._tick()
                if not self._stays(run):
                    return False
            return True
        finally:
            run.doing = ""
            installer.cancel()

    def _serve(self, run: KnownRun) -> int | None:
        """The child's exit status, or None if this worker has left the run, or has to install more for it."""
        assert run.needs
        needs = run.needs
        interpreter, modules = self._latest
        if not (child := self._child) or not child.fits(interpreter, modules):
            self._stop_child(told=False)
            child = self._start_child(interpreter, [])
        log.info("Taking the run at %s.", run.server.address)
        child.send_to(run.server.address, modules)
        run.awaits_its_end = True
        while child.process.poll() is None and not run.loss:
            self._tick()
            assert run.needs
            grown, needs = run.needs.packages != needs.packages, run.needs
            if not (run.loss or self._stays(run)) or (grown and requirements.lacking(needs) != self._lacking):
                if not (grown or self._paused):
                    log.info("Leaving this run for another, which has more use for this worker.")
                self._stop_child(told=False)
                run.awaits_its_end = False
                return None
        # Also one that the run has left stuck in its code.
        status = self._ended_child()
        self._known.refresh()
        run.awaits_its_end = bool(status)
        return status


def _how(status: int) -> str:
    return f"signal {-status}" if status < 0 else f"status {status}"


def _obstacle(needs: messages.Needs, lacking: list[messages.Need]) -> str:
    """What keeps a worker from even trying with the environment that it has."""
    if needs.python != PYTHON:
        return (
            f"It has Python {PYTHON} and the server has Python {needs.python}, and code does not travel between them."
        )
    if needs.protocol != messages.VERSION:
        return f"Its paramserver {RELEASE} speaks protocol {messages.VERSION}, and the server's {needs.protocol}."
    for need in lacking:
        if need.digest and need.name != wheels.OURS and requirements.installed(need.name):
            return f"Its own copy of {need.name} is not the server's."
    return "" if importlib.util.find_spec("torch") else "It has no torch."

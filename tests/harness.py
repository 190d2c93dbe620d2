"""Real processes for tests, started quickly.

Importing torch takes seconds, so each process is forked from one that has imported it and done nothing else. It
then runs the real command line. `exec=True` starts a new interpreter instead, as every process is outside Linux.
"""

import atexit
import contextlib
import importlib
import multiprocessing
import os
import random
import re
import runpy
import signal
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import pytest

import testbed.lan

ROOT = Path(__file__).parent.parent
STARTUP = str(ROOT / "tests" / "startup")
TOKEN = "a-token-for-tests"
DEADLINE = 120

LINUX = sys.platform == "linux"

if LINUX:
    _forks = multiprocessing.get_context("forkserver")
    _forks.set_forkserver_preload(["tests.preload"])


def until(condition, what, timeout=DEADLINE):
    """Poll until `condition()` is true, and return its value. `what` may be a function, to describe a failure."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what() if callable(what) else what}"
        time.sleep(0.01)
    return value


def require(present, reason):
    """Skip where something is missing. In CI, conftest.py makes that a failure."""
    if not present:
        pytest.skip(reason)


@contextlib.contextmanager
def available():
    """Around the start of a part of the testbed."""
    try:
        yield
    except testbed.Unavailable as reason:
        require(False, str(reason))


def _end_with_the_tests():
    multiprocessing.parent_process().join()
    os.killpg(0, signal.SIGKILL)


def _command(argv, exec):
    """`exec` may be the command of another Python, such as Windows' under Wine."""
    python = exec if isinstance(exec, list) else [sys.executable]
    return [*python, *(["-m"] if argv[0] == "paramserver" else []), *argv[argv[0] == "python" :]]


def _become(argv, folder, environment, log, namespace, exec):
    os.setsid()
    if namespace:
        testbed.lan.enter(namespace)
    os.chdir(folder)
    multiprocessing.process.ORIGINAL_DIR = str(folder)
    os.environ.clear()
    os.environ.update(environment)
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    if exec:
        os.execvp((command := _command(argv, exec))[0], command)
    threading.Thread(target=_end_with_the_tests, daemon=True).start()
    import numpy
    import torch

    from paramserver.launch import cli

    sys.path[:0] = [each for each in environment["PYTHONPATH"].split(os.pathsep)[1:] if each not in sys.path]
    runpy.run_path(f"{STARTUP}/usual_priority.py")
    if environment.get("DEVICE") == "sim":
        importlib.import_module("tests.devices.simulated")
    sys.orig_argv = list(argv)
    sys.stdout, sys.stderr = (open(number, "w", buffering=1, closefd=False) for number in (1, 2))  # noqa: SIM115
    multiprocessing.set_start_method("fork", force=True)
    if threads := environment.get("OMP_NUM_THREADS"):
        torch.set_num_threads(int(threads))
    torch.seed(), numpy.random.seed(), random.seed()
    atexit._clear()
    status = 0
    try:
        if argv[0] == "paramserver":
            status = cli.main(argv[1:])
        else:
            sys.argv = argv[1:]
            sys.path.insert(0, str(Path(argv[1]).parent.absolute()))
            runpy.run_path(argv[1], run_name="__main__")
    except SystemExit as ending:
        status = ending.code
    except BaseException as error:
        sys.last_value, status = error, 1
        sys.excepthook(type(error), error, error.__traceback__)
    atexit._run_exitfuncs()
    sys.exit(status)


class _Unforked(subprocess.Popen):
    """With the names that multiprocessing uses."""

    exitcode = property(subprocess.Popen.poll)
    join = subprocess.Popen.wait

    def is_alive(self):
        return self.poll() is None


class Process:
    def __init__(self, argv, folder, environment, log, namespace, exec):
        self.argv, self._log = argv, log
        log.touch()
        if LINUX:
            self._process = _forks.Process(target=_become, args=(argv, folder, environment, log, namespace, exec))
            self._process.start()
        else:
            with log.open("ab") as output:
                streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
                self._process = _Unforked(_command(argv, exec), cwd=folder, env=environment, **streams)
        self.pid = self._process.pid

    @property
    def output(self):
        """Standard output and standard error so far."""
        return self._log.read_text(errors="replace")

    @property
    def running(self):
        return self._process.is_alive()

    def wait(self, timeout=DEADLINE):
        until(lambda: not self.running, lambda: f"{self.argv} to end:\n{self.output}", timeout)
        return self._process.exitcode

    def finish(self, timeout=DEADLINE):
        """Wait for status 0, and return the output."""
        assert self.wait(timeout) == 0, f"{self.argv} failed:\n{self.output}"
        return self.output

    def fail(self, timeout=DEADLINE):
        """Wait for a failure with no traceback, and return the output."""
        assert self.wait(timeout) > 0, f"{self.argv} did not fail:\n{self.output}"
        assert "Traceback" not in self.output, self.output
        return self.output

    def wait_for(self, pattern, timeout=DEADLINE):
        """The first match of a regular expression in the output."""

        def search():
            running = self.running
            found = re.search(pattern, self.output)
            assert found or running, f"{self.argv} ended without printing {pattern!r}:\n{self.output}"
            return found

        return until(search, lambda: f"{pattern!r} from {self.argv}:\n{self.output}", timeout)

    @property
    def address(self):
        """A server's, from the command that it prints."""
        return self.wait_for(r'--server "?([^\s"]+)')[1]

    @property
    def key(self):
        """A `parallel` server's, from the command that it prints."""
        return self.wait_for(r"--trust (\w+)\s")[1]

    def signal(self, number):
        os.kill(self.pid, number)

    def kill(self):
        if self.running:
            with contextlib.suppress(ProcessLookupError):
                self._process.kill()
                if LINUX:
                    os.killpg(self.pid, signal.SIGKILL)
        self._process.join(DEADLINE)


class Lab:
    """Starts processes in one temporary folder, and ends them with the test."""

    def __init__(self, folder):
        self.folder = folder
        self.processes = []

    def script(self, text, name="train.py"):
        (self.folder / name).write_text(textwrap.dedent(text))
        return name

    def start(self, *argv, env=None, host=None, exec=False, folder=None):
        """`argv` begins with "paramserver" or "python". `host` is from a Lan. None in `env` unsets a variable."""
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("PARAMSERVER_")}
        inherited["PARAMSERVER_KEY_FILE"] = self.folder / "private-key"
        inherited["PARAMSERVER_CACHE_DIR"] = self.folder / "cache"
        wanted = inherited | {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"} | (env or {})
        environment = {name: str(value) for name, value in wanted.items() if value is not None}
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [STARTUP, environment.get("PYTHONPATH")]))
        log = self.folder / f"process-{len(self.processes)}.log"
        folder = folder or self.folder
        process = Process([str(word) for word in argv], folder, environment, log, host and host.namespace, exec)
        self.processes.append(process)
        return process

    def key(self):
        """The lasting KEY of this folder's servers."""
        return self.start("paramserver", "key").finish().strip()

    def server(self, *argv, options=(), bind=None, host=None, **how):
        """On loopback, or with the default bind on a host of a Lan."""
        where = ["--bind", bind or "127.0.0.1:0"] if bind or not host else []
        return self.start("paramserver", "server", *where, "--token", TOKEN, *options, *argv, host=host, **how)

    def worker(self, server, *argv, options=(), **how):
        """`server` is its Process or its address."""
        address = server if isinstance(server, str) else server.address
        return self.start("paramserver", "worker", "--server", address, "--token", TOKEN, *options, *argv, **how)

    def train(self, *argv, workers=2, options=(), lan=None, timeout=DEADLINE, **how):
        """Run a script to its end, on the hosts of `lan` if given. Returns the server and the workers."""
        hosts = lan.hosts if lan else [None] * (workers + 1)
        server = self.server(*argv, options=["--min-workers", workers, *options], host=hosts[0], **how)
        crew = [self.worker(server, *argv, host=hosts[1 + number], **how) for number in range(workers)]

        def over():
            for worker in crew:
                assert worker.running or worker.wait() == 0, f"{worker.output}\nThe server:\n{server.output}"
            return not server.running

        until(over, lambda: "the run to end:\n" + "\n".join(each.output for each in (server, *crew)), timeout)
        for process in (server, *crew):
            process.finish()
        return server, crew

    def parallel_server(self, *argv, options=(), bind=None, host=None, **how):
        where = ["--bind", bind or "127.0.0.1:0"] if bind or not host else []
        return self.start("paramserver", "server", *where, *options, *argv, host=host, **how)

    def bare_worker(self, server, options=(), once=True, **how):
        """In an empty folder. Unless `once`, it stays, and each run costs a new interpreter."""
        folder = self.folder / f"worker-{len(self.processes)}"
        folder.mkdir()
        options = ["--server", server.address, "--trust", server.key, *["--once"] * once, *options]
        return self.start("paramserver", "worker", *options, folder=folder, **how)

    def spread(self, *argv, workers=2, options=(), lan=None, timeout=DEADLINE, **how):
        """Run a `parallel` script to its end, with even shares. Returns the server and the workers."""
        hosts = lan.hosts if lan else [None] * (workers + 1)
        options = ["--min-workers", workers, "--shares", "even", *options]
        server = self.parallel_server(*argv, options=options, host=hosts[0], **how)
        crew = [self.bare_worker(server, host=hosts[1 + number], **how) for number in range(workers)]
        for process in (server, *crew):
            process.finish(timeout)
        return server, crew

    def close(self):
        for process in self.processes:
            process.kill()


class Lan(testbed.lan.Lan):
    def __init__(self, hosts, rate="full", burst=None):
        with available():
            super().__init__(hosts, rate, burst)

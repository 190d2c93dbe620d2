"""What tests and benchmarks run on: a private LAN and a private Docker engine. Both need Linux and root."""

import os
import shutil
import subprocess
import sys
from pathlib import Path


class Unavailable(Exception):
    """This machine lacks something. The message says what."""


def need_root_and(*programs: str) -> None:
    if sys.platform != "linux" or os.geteuid() != 0:
        raise Unavailable("needs root on Linux")
    if missing := [program for program in programs if not shutil.which(program)]:
        raise Unavailable(f"needs {' and '.join(missing)} on PATH")


def run(*command: object, input: str | None = None, folder: Path | None = None, timeout: float = 120) -> str:
    """The output of a command that must succeed."""
    words = [str(word) for word in command]
    done = subprocess.run(words, input=input, cwd=folder, capture_output=True, text=True, timeout=timeout)
    if done.returncode:
        raise OSError(f"`{' '.join(words)}` failed: {done.stderr.strip()}")
    return done.stdout

"""Windows' Python under Wine, with a clone as Git for Windows would make it, and the wheels to install there."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from testbed import Unavailable, run

ROOT = Path(__file__).parent.parent
PATIENCE_SECONDS = 1200

_FOR_TORCH = ("sympy", "networkx", "jinja2", "fsspec", "typing_extensions", "setuptools")
"""Named here, since pip on Linux would take torch's own list to include CUDA."""

_RUNTIMES = "ucrtbase,msvcp140,vcruntime140,vcruntime140_1"
"""Microsoft's. With Wine's own NumPy aborts, and torch crashes on any exception in backward."""


def _program(name: str) -> str:
    # Debian keeps these off the PATH.
    if not (found := shutil.which(name, path=f"{os.environ['PATH']}:/usr/lib/wine")):
        raise Unavailable(f"needs {name}: the programs are wine64, wineserver and micromamba")
    return found


def _windows_path(path: Path) -> str:
    return "Z:" + str(path).replace("/", "\\")


class Wine:
    def __init__(self, home: Path, python: str, torch: str) -> None:
        """What it downloads and installs stays in `home`, for the next time."""
        self._wine, self._server, self._micromamba = map(_program, ("wine64", "wineserver", "micromamba"))
        self._home = home = home.absolute() / f"python-{python}-torch-{torch}"
        self.clone = home / "clone"
        self._variables = {
            **{name: os.environ[name] for name in ("HOME", "PATH", "USER") if name in os.environ},
            "LC_ALL": "C.UTF-8",
            "WINEPREFIX": str(home / "prefix"),
            "WINEDEBUG": "-all",
            "WINEPATH": ";".join(_windows_path(home / "python" / part) for part in ("", "Library/bin")),
            "WINEDLLOVERRIDES": f"mscoree,mshtml=;{_RUNTIMES}=n,b;winedbg.exe,winemenubuilder.exe=d",
            # OpenMP aborts when it asks Wine about the processors.
            "KMP_AFFINITY": "disabled",
            "OMP_NUM_THREADS": "1",
            "PYTHONUNBUFFERED": "1",
            "PYTHONPATH": _windows_path(home / "packages"),
            "PIP_NO_INDEX": "1",
            "PIP_COMPILE": "0",
            "PIP_FIND_LINKS": _windows_path(home / "wheels"),
        }
        self._download(python, torch)
        self._check_out(torch)
        (home / "prefix").mkdir(exist_ok=True)
        # Started first, Wine's own processes hold none of a command's pipes.
        self._quietly(self._server, "--persistent")
        self._quietly(self._wine, "wineboot")
        self._quietly(self._wine, "winecfg", "-v", "win10")
        # Wine's does nothing, and a test would take it for the real one.
        for stub in (home / "prefix").glob("drive_c/windows/*/WindowsPowerShell/*/powershell.exe"):
            stub.unlink()

    def _download(self, python: str, torch: str) -> None:
        for_windows = ["--only-binary", ":all:", "--platform", "win_amd64", "--python-version", python]

        def pip(*arguments: object) -> None:
            run(sys.executable, "-m", "pip", *arguments, *for_windows, timeout=PATIENCE_SECONDS)

        if not (self._home / "packages" / "pytest").exists():
            create = ["create", "-y", "-p", self._home / "python", "--platform", "win-64", "-c", "conda-forge"]
            run(self._micromamba, *create, f"python={python}", timeout=PATIENCE_SECONDS)
            # The large ones are unpacked from here, since Wine takes very long over many files.
            unpack = ["install", "--no-compile", "--target", self._home / "packages"]
            pip(*unpack, "--no-deps", f"torch=={torch}")
            pip(*unpack, *_FOR_TORCH, "numpy", "pytest")
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        wanted = project["dependencies"] + project["optional-dependencies"]["test"]
        names = [each.partition(";")[0] for each in wanted if not each.startswith("torch")]
        pip("download", "--dest", self._home / "wheels", "setuptools", *names)

    def _check_out(self, torch: str) -> None:
        """The working tree, with Windows' line ends, and with each link as a text file."""
        for old in self.clone.glob("*"):
            if old.name != ".venv":
                shutil.rmtree(old) if old.is_dir() else old.unlink()
        git = ["env", f"GIT_INDEX_FILE={self._home / 'index'}", "git"]
        run(*git, "add", "--all", folder=ROOT)
        windows = ["-c", "core.autocrlf=true", "-c", "core.symlinks=false"]
        run(*git, *windows, "checkout-index", "--all", f"--prefix={self.clone}/", folder=ROOT)
        (self.clone / "constraints.txt").write_text(f"torch=={torch}\n")

    def _quietly(self, *command: str) -> None:
        nowhere = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        subprocess.run(command, env=self._variables, timeout=PATIENCE_SECONDS, **nowhere)

    def command(self, *argv: object) -> list[str]:
        """Runs a Windows program. Its output goes through a pipe, since Python under Wine cannot use a Unix file."""
        variables = [f"{name}={value}" for name, value in self._variables.items()]
        piped = ["bash", "-c", 'set -o pipefail; "$@" </dev/null 2>&1 | cat', "wine"]
        return ["env", "-i", *variables, *piped, self._wine, *map(str, argv)]

    def script(self, name: str, *arguments: str) -> list[str]:
        return self.command("cmd", "/c", _windows_path(self.clone / "scripts" / name), *arguments)

    @property
    def python(self) -> list[str]:
        """Once one of the scripts has installed the clone."""
        return self.command(self.clone / ".venv" / "Scripts" / "python.exe")

    def close(self) -> None:
        """Ends the processes of this prefix, and of no other."""
        self._quietly(self._server, "--kill")

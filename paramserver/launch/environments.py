"""Builds the environment that a run needs, with uv, in the worker's own cache. The user's own is never changed.

Under the same Python it holds only what differs, and sees the user's packages behind those. So torch stays their build.
"""

import ast
import contextlib
import hashlib
import os
import re
import shutil
import site
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path

import filelock
import uv

from paramserver.monitor import formatting
from paramserver.protocol import system
from paramserver.protocol.errors import Error
from paramserver.protocol.messages import Need, Needs
from paramserver.protocol.release import PYTHON
from paramserver.protocol.transport.status_client import StatusClient
from paramserver.shares import requirements, wheels

KEPT = 30 * 86_400
"""Seconds for which an environment outlasts its latest use."""

_OF_PIP = {
    "index-url": "UV_INDEX_URL",
    "extra-index-url": "UV_EXTRA_INDEX_URL",
    "find-links": "UV_FIND_LINKS",
    "cert": "SSL_CERT_FILE",
    "no-index": "PIP_NO_INDEX",
}
_OWN_INDEX = ("UV_INDEX", "UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_CONFIG_FILE")
_MAKE_ROOM = "Make room, or name another folder in PARAMSERVER_CACHE_DIR."


def describe(needs: Needs, lacking: Sequence[Need], *, every: bool = False) -> str:
    if needs.python != PYTHON:
        return f"Python {needs.python} with {formatting.counted(len(lacking), 'package')}"
    names = [f"{need.name} {need.version}".strip() for need in lacking]
    return ", ".join(names) if every else formatting.listed(names)


def outlook(needs: Needs) -> str:
    """What a worker that was started here would do about them."""
    lacking = requirements.lacking(needs)
    return (
        f"a worker will first install {describe(needs, lacking)}"
        if lacking
        else "this machine has all that the run uses"
    )


def users_folders() -> list[str]:
    """Where this process finds packages."""
    own = [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE)
    named = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return [os.path.abspath(each) for each in (*named, *own, *site.getsitepackages()) if os.path.isdir(each)]


class Installer:
    """It works on a thread of its own. Afterwards it has `python`, or else `trouble`."""

    def __init__(self, needs: Needs, lacking: Sequence[Need], connect: Callable[[], StatusClient]) -> None:
        self.python: Path | None = None
        self.trouble = ""
        self.doing = ""
        """Empty for as long as it may only have to find an environment that it has kept."""
        self._needs, self._lacking, self._connect = needs, lacking, connect
        self._cache, self._what = system.cache_folder(), describe(needs, lacking)
        self._behind = users_folders() if needs.python == PYTHON else []
        self._process: subprocess.Popen[str] | None = None
        self._cancelled = threading.Event()
        self._thread = threading.Thread(target=self._run, name="paramserver-install", daemon=True)
        self._thread.start()

    def has_ended(self, within: float) -> bool:
        self._thread.join(within)
        return not self._thread.is_alive()

    def cancel(self) -> None:
        self._cancelled.set()
        if self._process:
            self._process.kill()
        self._thread.join(1)

    def _run(self) -> None:
        try:
            self.python = system.python_in(self._environment())
        except (Error, OSError) as error:
            remedy = "" if isinstance(error, Error) else f" {_MAKE_ROOM}"
            self.trouble = f"It cannot install {self._what}: {str(error).removesuffix('.')}.{remedy}"

    def _environment(self) -> Path:
        identity = self._needs.python, self._behind, [(need.name, need.version, need.digest) for need in self._lacking]
        folder = self._cache / "environments" / hashlib.sha256(repr(identity).encode()).hexdigest()[:20]
        folder.parent.mkdir(parents=True, exist_ok=True)
        # This machine's other GPUs want the same.
        with filelock.FileLock(folder.with_suffix(".lock")):
            if not _is_whole(folder):
                self.doing = f"installing {self._what}"
                _remove_unused(folder)
                with tempfile.TemporaryDirectory(".draft", folder.name, folder.parent, True) as draft:
                    self._build(built := Path(draft, "environment"))
                    (built / "extent").write_text(_extent(built))
                    built.rename(folder)
            (folder / "extent").touch()
        return folder

    def _build(self, folder: Path) -> None:
        python = sys.executable if self._needs.python == PYTHON else self._needs.python
        variables = {**_index_of_pip(), **os.environ, "UV_CACHE_DIR": str(self._cache / "uv"), "NO_COLOR": "1"}
        variables.setdefault("UV_PYTHON_INSTALL_DIR", str(self._cache / "pythons"))
        remedy = f"Install Python {self._needs.python} on this machine."
        self._uv(variables, remedy, "venv", "--no-project", "--python", python, folder)
        install: list[str | Path] = ["pip", "install", "--python", system.python_in(folder), "--only-binary", ":all:"]
        install += ["--no-index"] * (variables.get("PIP_NO_INDEX", "").lower() in ("1", "true", "yes"))
        remedy = "Name a package index in UV_DEFAULT_INDEX or pip's configuration there, or install by hand."
        # The server has listed every dependency, so that none of its own is ever looked for on an index.
        if wanted := [self._source(need, folder.parent) for need in self._lacking if need.name != requirements.TORCH]:
            self._uv(variables, remedy, *install, "--no-deps", "--", *wanted)
        for need in (need for need in self._lacking if need.name == requirements.TORCH):
            own = requirements.installed(need.name)
            with contextlib.suppress(Error):
                if own and requirements.serves(need, own.version):
                    self._uv(variables, remedy, *install, f"torch=={own.version}")
                    break
            self._uv(variables, remedy, *install, f"torch=={need.version}")
        if self._behind:
            [packages] = [*folder.glob("lib/*/site-packages")] or [folder / "Lib" / "site-packages"]
            lines = (f"import site; site.addsitedir({each!a})\n" for each in self._behind)
            (packages / "users-own.pth").write_text("".join(lines))

    def _source(self, need: Need, folder: Path) -> str | Path:
        if not need.digest:
            return f"{need.name}=={need.version}" if need.version else f"{need.name}{need.accepts}"
        if need.digest == wheels.TOO_LARGE:
            raise Error(
                f"the server has {need.name} from a folder of over {formatting.size(wheels.LARGEST)}. Shrink it"
            )
        with self._connect() as server, open(path := folder / Path(need.wheel).name, "wb") as file:
            for piece, size in server.fetch(need.digest):
                file.write(piece)
                self.doing = f"getting {need.name}: {formatting.size(file.tell())} of {formatting.size(size)}"
                self._end_if_cancelled()
        return path

    def _end_if_cancelled(self) -> None:
        if self._cancelled.is_set():
            raise Error("it was stopped")

    def _uv(self, variables: dict[str, str], remedy: str, *arguments: str | Path) -> None:
        self._end_if_cancelled()
        self.doing, said = f"installing {self._what}", deque[str](maxlen=40)
        # In the cache, where no project's uv.toml applies.
        with subprocess.Popen(
            [uv.find_uv_bin(), *arguments],
            cwd=self._cache,
            env=variables,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
        ) as self._process:
            for line in self._process.stderr or ():
                if line.startswith("Downloading"):
                    self.doing = f"installing {self._what}: d{line[1:].strip()}"
                elif not line.lstrip().startswith(("Using", "Resolved", "Downloaded", "warning")):
                    said.append(line)
        if self._process.returncode:
            cause = " ".join(re.sub(r"[\u00d7\u2500-\u25ff]|error:", " ", "".join(said)).split())[:600]
            raise Error(
                f"uv says: {cause.removesuffix('.') or 'nothing'}. {_MAKE_ROOM if 'space' in cause else remedy}"
            )


def _index_of_pip() -> dict[str, str]:
    """uv does not read pip's configuration, where most people have named their index."""
    if any(map(os.environ.get, _OWN_INDEX)):
        return {}
    listed = subprocess.run([sys.executable, "-m", "pip", "config", "list"], capture_output=True, text=True).stdout
    found = sorted(
        (("global", "install", ":env:").index(section), name, ast.literal_eval(value).split())
        for section, name, value in re.findall(r"^(global|install|:env:)\.([\w-]+)=(.*)$", listed, re.MULTILINE)
    )
    variables = {_OF_PIP[name]: (", "[name != "find-links"]).join(words) for _, name, words in found if name in _OF_PIP}
    # As pip does, look past an index that has the package but not its version.
    return variables | {"UV_INDEX_STRATEGY": "unsafe-first-match"}


def _extent(folder: Path) -> str:
    """Shows that a file has been lost or cut short since."""
    sizes = []
    for place, folders, names in os.walk(folder):
        folders[:] = [each for each in folders if each != "__pycache__"]
        sizes += [os.lstat(os.path.join(place, each)).st_size for each in names if each != "extent"]
    return f"{len(sizes)} files, {sum(sizes)} bytes"


def _is_whole(folder: Path) -> bool:
    noted = folder / "extent"
    return system.python_in(folder).exists() and noted.exists() and noted.read_bytes() == _extent(folder).encode()


def _remove_unused(damaged: Path) -> None:
    """That one, what an install of it that was killed has left, and whatever has not been used for long."""
    for each in damaged.parent.iterdir():
        used = max((path.stat().st_mtime for path in (each, each / "extent") if path.exists()), default=0.0)
        if each.is_dir() and (each.name.startswith(damaged.name) or time.time() - used > KEPT):
            shutil.rmtree(each, ignore_errors=True)

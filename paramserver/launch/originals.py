"""Puts back the files that a script overwrites or deletes, so that a trial run of it costs no checkpoint."""

import atexit
import functools
import gc
import importlib
import importlib.util
import io
import os
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from paramserver.monitor.console import log
from paramserver.monitor.formatting import listed

_NATIVE_WRITERS = [("torch", "save", "f"), ("safetensors", "serialize_file", "filename")]
"""They open their files where Python's audit hooks do not see it. Each takes the path second, under this name."""

_PATHS = {"os.remove": 1, "os.truncate": 1, "os.rename": 2, "shutil.rmtree": 1}
"""Audit events, with the number of their first arguments that are paths."""


class Originals:
    def __init__(self) -> None:
        self._began, self._process, self._home = time.time(), os.getpid(), Path.cwd()
        self._copies: dict[Path, Path] = {}
        self._folder: Path | None = None
        self._lock, self._busy = threading.RLock(), False
        sys.addaudithook(self._audit)
        for package, name, parameter in _NATIVE_WRITERS:
            if importlib.util.find_spec(package):
                module = importlib.import_module(package)
                setattr(module, name, self._guarded(getattr(module, name), parameter))
        # It runs after the script's own exit handlers.
        atexit.register(self.restore)

    def _guarded(self, write: Callable[..., Any], parameter: str) -> Callable[..., Any]:
        @functools.wraps(write)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            self._keep(args[1] if len(args) > 1 else kwargs.get(parameter))
            return write(*args, **kwargs)

        return guarded

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            self._keep(arguments[0])
        for path in arguments[: _PATHS.get(event, 0)]:
            self._keep(path, whole_folder=event != "os.remove")

    def _keep(self, given: object, *, whole_folder: bool = False) -> None:
        if not isinstance(given, str | bytes | os.PathLike) or os.getpid() != self._process:
            return
        with self._lock:
            if self._busy:
                return
            self._busy, path = True, Path(os.path.realpath(os.fsdecode(given)))
            try:
                for each in path.rglob("*") if whole_folder and path.is_dir() else [path]:
                    self._copy(each)
            finally:
                self._busy = False

    def _copy(self, path: Path) -> None:
        if path in self._copies or not path.is_file() or path.suffix == ".pyc":
            return
        # An empty file may be a lock, which must keep its identity.
        if (found := path.stat()).st_size and found.st_mtime < self._began:
            self._folder = self._folder or Path(tempfile.mkdtemp(prefix="before-estimate-", dir=self._home))
            self._copies[path] = Path(shutil.copy2(path, self._folder / f"{len(self._copies)}-{path.name}"))

    def restore(self) -> None:
        if os.getpid() != self._process or not self._folder:
            return
        with self._lock:
            self._busy, undone = True, []
            for path, copy in self._copies.items():
                try:
                    _put_back(copy, path)
                    undone.append(path.name)
                except OSError as error:
                    log.warning(
                        "The script changed %s, which cannot be undone (%s). Its original is %s.", path, error, copy
                    )
            if len(undone) == len(self._copies):
                self._folder.rmdir()
            if undone:
                log.info("The script had changed %s. That is undone.", listed(undone))
            self._folder = None


def _put_back(copy: Path, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # The script may still have it open, and what it writes then must not reach the original.
    try:
        path.unlink(missing_ok=True)
    except PermissionError:
        # Windows deletes no open file, and the collector lists no frozen object.
        gc.unfreeze()
        for file in [each for each in gc.get_objects() if type(each) is io.FileIO and not each.closed]:
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                file.close()
        path.unlink()
    shutil.move(copy, path)

"""The run directory: one server at a time, and a token that outlives it."""

import contextlib
import errno
import os
import secrets
import time
from pathlib import Path

import filelock

from paramserver.protocol import system
from paramserver.protocol.errors import Error
from paramserver.protocol.transport.keys import clean_token, new_token


def new_path() -> Path:
    return Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")


def remedy(error: OSError) -> str:
    """What to do about a file in the run directory that cannot be read or written."""
    match error.errno:
        case errno.ENOSPC | errno.EDQUOT:
            return "Make room."
        case errno.ENOENT | errno.ENOTDIR | errno.ESTALE:
            return "The run directory was moved or removed: put it back."
        case errno.EMFILE | errno.ENFILE:
            return "Close the files that the script leaves open, or raise the limit with `ulimit -n`."
        case errno.EACCES | errno.EPERM | errno.EROFS:
            return "Check the run directory's permissions, and close any program that has its files open."
        case errno.EFBIG:
            return "Use a --run-dir on a file system that takes larger files, or raise the limit with `ulimit -f`."
    return "Check the disk that holds the run directory."


class RunDir:
    def __init__(self, path: Path | None) -> None:
        self.path = path or new_path()
        self._new = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        self._lock = filelock.FileLock(self.path / "lock", thread_local=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            # A server that was just killed may take a moment to let go.
            self._lock.acquire(timeout=1)
        except filelock.Timeout:
            raise Error(f"Another process is using {self.path}. Stop it, or choose another --run-dir.") from None
        except OSError as error:
            advice = remedy(error) if error.errno in (errno.EMFILE, errno.ENFILE) else "Choose another --run-dir."
            raise Error(f"Cannot use {self.path} as the run directory ({error.strerror}). {advice}") from None
        if self._new:
            system.sync_directory(self.path.parent)

    def token(self, given: str | None) -> str:
        """The given token, else the one from before a restart, else a new one."""
        file = self.path / "token"
        try:
            stored = file.read_text(encoding="utf-8-sig").strip() if file.exists() else None
        except OSError as error:
            raise Error(f"Cannot read {file} ({error.strerror}). {remedy(error)}") from None
        except UnicodeError:
            raise Error(f"{file} is not UTF-8 text. Save it as that, or remove it to get a new token.") from None
        token = clean_token(given or stored or new_token())
        if token != stored:
            fresh = file.with_suffix(".new")
            try:
                fresh.unlink(missing_ok=True)
                with open(os.open(fresh, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w", encoding="utf-8") as out:
                    out.write(token + "\n")
                    out.flush()
                    system.sync_file(out.fileno())
                fresh.replace(file)
                system.sync_directory(self.path)
            except OSError as error:
                raise Error(f"Cannot write {file} ({error.strerror}). {remedy(error)}") from None
        return token

    def close(self, *, unused: bool = False) -> None:
        self._lock.release()
        if unused and self._new:
            for name in ("lock", "token", "token.new", "page-address"):
                (self.path / name).unlink(missing_ok=True)
            # The script or another run may have put files there meanwhile.
            with contextlib.suppress(OSError):
                for folder in self._new:
                    folder.rmdir()

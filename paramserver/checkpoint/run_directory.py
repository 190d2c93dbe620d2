"""The run directory: one server at a time, and a token that outlives it."""

import os
import secrets
import time
from pathlib import Path

import filelock

from paramserver.protocol.errors import Error
from paramserver.protocol.transport.keys import clean_token, new_token


def new_path() -> Path:
    return Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")


class RunDir:
    def __init__(self, path: Path | None) -> None:
        self.path = path or new_path()
        self._new = not self.path.exists()
        self._lock = filelock.FileLock(self.path / "lock", thread_local=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            # A server that was just killed may take a moment to let go.
            self._lock.acquire(timeout=1)
        except filelock.Timeout:
            raise Error(f"Another process is using {self.path}. Stop it, or choose another --run-dir.") from None
        except OSError as error:
            raise Error(
                f"Cannot use {self.path} as the run directory ({error.strerror}). Choose another --run-dir."
            ) from None

    def token(self, given: str | None) -> str:
        """The given token, else the one from before a restart, else a new one."""
        file = self.path / "token"
        stored = file.read_text(encoding="utf-8").strip() if file.exists() else None
        token = clean_token(given or stored or new_token())
        if token != stored:
            fresh = file.with_suffix(".new")
            try:
                fresh.unlink(missing_ok=True)
                with open(os.open(fresh, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w", encoding="utf-8") as out:
                    out.write(token + "\n")
                fresh.replace(file)
            except OSError as error:
                raise Error(
                    f"Cannot write {file} ({error.strerror}). Make room, or choose another --run-dir."
                ) from None
        return token

    def close(self, *, unused: bool = False) -> None:
        self._lock.release()
        if unused and self._new:
            for name in ("lock", "token", "token.new"):
                (self.path / name).unlink(missing_ok=True)
            self.path.rmdir()

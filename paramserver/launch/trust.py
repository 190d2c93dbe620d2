"""The private key of a `parallel` server, and the file in which its user keeps it between runs."""

import errno
import logging
import os
import re
import secrets
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import filelock
import platformdirs

from paramserver.protocol import system
from paramserver.protocol.errors import Error
from paramserver.protocol.transport.keys import ADMISSION_BYTES, Keys, key_text

log = logging.getLogger("paramserver")

FILE_VARIABLE = "PARAMSERVER_KEY_FILE"

_HEADING = "paramserver private key 1"
_STORED = re.compile(rf"{_HEADING}\s+([0-9a-f]{{64}})\s+([0-9a-f]{{{2 * ADMISSION_BYTES}}})")


def key_file() -> Path:
    if named := os.environ.get(FILE_VARIABLE, "").strip():
        return Path(named).expanduser().absolute()
    # Not with the configuration, which people copy between machines and publish.
    return platformdirs.user_data_path("paramserver", appauthor=False) / "private-key"


def _keep_private(path: Path) -> None:
    """Windows has no such modes, and keeps a user's own folder from others."""
    if sys.platform != "win32" and path.stat().st_mode & 0o077:
        path.chmod(0o600)
        if path.stat().st_mode & 0o077:
            raise OSError(errno.EPERM, "its file system lets other users read it")
        log.warning(
            "Other users could read %s, which is now mended. If any may have, run `paramserver key --new`, and give "
            "your workers the new KEY.",
            path,
        )


@dataclass(frozen=True)
class ServerKey:
    private: bytes = field(repr=False)
    admission: bytes = field(repr=False)

    @classmethod
    def new(cls) -> "ServerKey":
        return cls(secrets.token_bytes(32), secrets.token_bytes(ADMISSION_BYTES))

    @classmethod
    def of_user(cls, *, replace: bool = False) -> "ServerKey":
        """The one in the key file, which is made if there is none."""
        path = key_file()
        try:
            if replace or not path.exists():
                path.parent.mkdir(0o700, parents=True, exist_ok=True)
                # Two servers that start together must end up with one key.
                with filelock.FileLock(f"{path}.lock", timeout=10):
                    if replace or not path.exists():
                        cls.new()._write(path)
            _keep_private(path)
            stored = _STORED.fullmatch(path.read_text(encoding="utf-8-sig", errors="replace").strip())
        except OSError as error:
            raise Error(
                f"Cannot keep the server's key in {path} ({error.strerror or error}). Set {FILE_VARIABLE} to a file "
                "that only you can read and write."
            ) from None
        if not stored:
            raise Error(
                f"{path} does not hold a private key of paramserver. Restore it, or overwrite it with "
                "`paramserver key --new` and give the workers the new KEY."
            )
        return cls(*map(bytes.fromhex, stored.groups()))

    def for_one_run(self) -> "ServerKey":
        """Its KEY admits nobody once this server has ended."""
        return ServerKey(self.private, secrets.token_bytes(ADMISSION_BYTES))

    def _write(self, path: Path) -> None:
        # Only its owner can read a temporary file.
        with tempfile.NamedTemporaryFile(dir=path.parent, prefix=path.name, delete=False) as draft:
            draft.write(f"{_HEADING}\n{self.private.hex()}\n{self.admission.hex()}\n".encode())
            draft.flush()
            system.sync_file(draft.fileno())
        system.replace(Path(draft.name), path)
        system.sync_directory(path.parent)

    @property
    def keys(self) -> Keys:
        return Keys.from_private_key(self.private, self.admission)

    @property
    def text(self) -> str:
        """KEY, which leaves the private key out."""
        return key_text(self.keys.server_public, self.admission)

"""What a server prints for the user to paste on other machines."""

import importlib.metadata
import logging
import sys
from collections.abc import Sequence
from pathlib import PurePosixPath
from urllib.parse import unquote, urlsplit

from paramserver.monitor.console import UNLISTED
from paramserver.protocol import system
from paramserver.protocol.transport import interfaces
from paramserver.protocol.transport.addresses import Address
from paramserver.shares import wheels

log = logging.getLogger("paramserver")

ONE_RUN = (
    "That KEY is for this run only, since this output may be kept. For a worker that is to stay for later runs, use "
    "the KEY that `paramserver key` prints here."
)


def may_be_kept() -> bool:
    """Whether the log goes anywhere but to a terminal."""
    handlers = [*log.handlers, *(logging.root.handlers if log.propagate else ())]
    streams = [getattr(each, "stream", None) for each in handlers if not isinstance(each, logging.NullHandler)]
    return not all(getattr(each, "isatty", bool)() for each in streams or [sys.stderr])


def how_to_install() -> str:
    """From where the server's own came."""
    origins = map(wheels.origin, importlib.metadata.distributions(name=wheels.OURS))
    origin = next(filter(None, origins), {"url": f"file:///{wheels.OURS}"})
    if (url := urlsplit(origin["url"])).scheme == "file":
        name = PurePosixPath(unquote(url.path)).name
        return f"copy {name} there and run: {system.command_line(['uv', 'tool', 'install', f'./{name}'])}"
    # What stands before an @ in the host may be a password.
    host = url.netloc if url.scheme == "ssh" else url.netloc.rpartition("@")[2]
    source = "git+" * ("vcs_info" in origin) + url._replace(netloc=host, query="").geturl()
    return f"run: {system.command_line(['uv', 'tool', 'install', source])}"


def show(address: Address, arguments: Sequence[str], notes: Sequence[str], *, only_here: str | None) -> list[str]:
    """Returns the command. `only_here` names a mode that takes no worker from elsewhere."""
    found = interfaces.reachable_at(address)
    if address.loopback or not found:
        where = "Only this machine can reach it. Start each worker with"
        found = found or [Address("127.0.0.1", address.port)]
    elif only_here:
        where = f"{only_here} takes workers on this machine only. Start each with"
    else:
        where = "On each other machine, run"
        notes = [*notes, *[f"If it has no paramserver yet, first {how_to_install()}"] * ("--trust" in arguments)]
    words = ["paramserver", "worker", "--server", str(found[0]), *arguments]
    others = f"If that cannot connect, this machine is also {', '.join(map(str, found[1:]))}." if found[1:] else ""
    below = "".join(f"\n{note}" for note in (system.quoting_note(arguments), others, *notes) if note)
    command = system.command_line(words)
    log.info("Listening on port %d. %s:\n\n    %s\n%s", address.port, where, command, below, extra=UNLISTED)
    return words

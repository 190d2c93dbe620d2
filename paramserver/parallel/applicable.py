"""Which settings apply to `parallel`."""

import logging
from collections.abc import Mapping
from typing import Any

from paramserver import settings as options
from paramserver.protocol.errors import UsageError

log = logging.getLogger("paramserver")

OF_RECORDS = frozenset({"run_dir", "checkpoint_every", "tensorboard", "page", "trace"})
"""A later `parallel`, or `join`, may still set these."""

IGNORED = frozenset({"token"})

_OWN = ("dim", "keep", "count", "max_share", "strict")
_OF_MODES = ("mode", "max_staleness", "local_steps")
_OF_WORKERS = ("server", "trust", "name", "once", "no_install", "cache")


def checked(keywords: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """The script's settings, parsed."""
    script = options.from_keywords(keywords, _OWN)
    given = {**script, **flags}
    if given.get("role") == "worker" or script.keys() & _OF_WORKERS:
        where = f" --server {given['server']}" if "server" in given else ""
        raise UsageError(
            "A script that uses parallel() runs only on the server, and its workers need no script. Start each with "
            f"the command that the server printed: paramserver worker{where} --trust KEY"
        )
    refuse_modes(script, flags)
    return script


def refuse_modes(script: Mapping[str, Any], flags: Mapping[str, Any]) -> None:
    for name in _OF_MODES:
        if (value := flags.get(name, script.get(name))) not in (None, "sync"):
            given = f"{options.flag(name)} {value}" if name in flags else f"{name}={value!r}"
            raise UsageError(
                f"{given} does not apply to parallel(), whose loop runs once, on the server, and steps as one process "
                "does. Drop it, or use join() without parallel()."
            )


def warn_of_token(settings: options.Settings) -> None:
    """One in the environment may be there for other scripts."""
    if settings.token != options.from_environment().get("token"):
        log.warning("--token does not apply to parallel(), and admits nobody. Workers need --trust KEY.")

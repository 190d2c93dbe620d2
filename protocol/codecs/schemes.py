"""What each name given to `--compress` means. The command line reads this, so it does not import torch."""

from typing import NamedTuple

from paramserver.protocol.errors import UsageError

# Bounds the time to decode a peer's factors, and keeps their product exact.
MAX_RANK = 512

_ELEMENTWISE = ("bf16", "fp16", "int8", "int4")
_DEFAULT_RANK = 16
# A change over many steps has more directions than one gradient, and is sent far less often.
_DEFAULT_LOCAL_RANK = 128

NAMES = (*_ELEMENTWISE, "lowrank", "lowrank:RANK")
# From gentlest to strongest.
AUTO_CANDIDATES = ("bf16", "int8", "lowrank")


class Scheme(NamedTuple):
    """The codec specs for workers' pushes and for the server's updates."""

    up: str
    down: str


def scheme(name: str, *, local: bool) -> Scheme:
    """The specs for a name in NAMES. `local` says that weight changes over many steps are sent, not gradients."""
    codec, colon, rank = (word.strip() for word in name.lower().partition(":"))
    if codec in _ELEMENTWISE and not colon:
        return Scheme(codec, codec)
    if codec != "lowrank":
        raise UsageError(f"--compress {name!r} is not a codec. Choose one of: none, auto, {', '.join(NAMES)}.")
    if not colon:
        rank = str(_DEFAULT_LOCAL_RANK if local else _DEFAULT_RANK)
    if not (rank.isdecimal() and len(rank) < 10 and 1 <= int(rank) <= MAX_RANK):
        raise UsageError(f"--compress {name!r} needs a rank from 1 to {MAX_RANK}, as in lowrank:{_DEFAULT_RANK}.")
    spec = f"lowrank:{int(rank)}"
    return Scheme(spec, spec)

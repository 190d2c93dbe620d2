"""Why a worker gets no share, and what would make it useful, under `join` and `parallel` alike."""

from paramserver.monitor import formatting
from paramserver.monitor.formatting import duration
from paramserver.server.compression import Compression

NO_SHARE = "%s would not shorten the step, and gets no share: %s"


def slow_link(seconds: float, rate: float, step: float, compression: Compression) -> str:
    remedy = "a faster link" if compression.scheme or compression.automatic else "--compress auto, a faster link"
    return (
        f"weights and gradients take {duration(seconds)} on its {formatting.rate(rate * 8e-6)} Mbit/s link, and a "
        f"whole step takes {duration(step)}. It would help with {remedy} or a batch {2 * seconds / step:.0f} times as "
        "large."
    )


def slow_machine(per_sample: float, transfer: float) -> str:
    return (
        f"it needs {duration(per_sample)} a sample and {duration(transfer)} for transfers, and the others finish "
        "sooner without it. It would help with a larger batch or a faster link."
    )

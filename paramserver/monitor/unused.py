"""Why a worker gets no share, and what would make it useful, under `join` and `parallel` alike."""

from paramserver.core.events import LeftOut
from paramserver.core.policies.policy import SMALLEST_SHARE
from paramserver.monitor import formatting
from paramserver.monitor.formatting import counted, duration
from paramserver.server.compression import Compression

NO_SHARE = "%s would not shorten the step, and gets no share: %s"
NO_SHARE_OF_EVALUATION = "%s would not shorten calls without gradients, and gets no share of those: %s"


def better_server(worker: str, sooner: float | None) -> str:
    """`sooner` is how many times as quick its machine would be alone. None for a GPU that was never tried."""
    if sooner is None:
        found = f"{worker} has a GPU and this script computes on the CPU, but the link is too slow for it to help."
    else:
        found = f"{worker} alone would compute these calls about {sooner:.0f} times as quickly as the link allows."
    return f"{found} Run the script on that machine instead."


def explain(why: LeftOut, unit: str, compression: Compression) -> str:
    """`unit` is what was timed: a step, or a call."""
    without = duration(why.without)
    link = f"its {formatting.rate(why.rate * 8e-6)} Mbit/s link" if why.rate else ""
    codec = "" if compression.scheme or compression.automatic else "--compress auto, "
    remedy = f"It might help with {codec}a faster link or a larger batch."
    if not why.samples:
        return (
            f"weights and gradients take {duration(why.link)} on {link}, and a whole {unit} takes {without} without "
            f"it. {remedy}"
        )
    times = f"a {unit} takes {duration(why.seconds)} with it, and {without} without."
    if why.together:
        times = f"a {unit} takes {duration(why.seconds)} with the workers, and {without} on the server alone."
    share = f"{duration(why.computing)} to compute {counted(why.samples, 'sample')}"
    if link and why.link > why.computing:
        return f"{times} Its transfers take {duration(why.link)} on {link}, beside {share}. {remedy}"
    if why.computing >= why.without and why.samples <= SMALLEST_SHARE:
        return f"{times} It needs {share}. It might help with a larger batch."
    return (
        f"{times} It needs {share}, and sharing out costs more than that saves. It might help with a larger batch"
        + ("." if link else ", or with cores or a machine of its own.")
    )

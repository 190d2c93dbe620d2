"""What an exchange costs on the network. Shares, `--compress auto`, the advice and `check` all use this formula."""

from typing import NamedTuple


class Links(NamedTuple):
    """Rates are in bytes a second."""

    workers: int
    """Those whose bytes cross the server's link."""
    server: float
    slowest: float


def exchange_seconds(up: float, down: float, links: Links, *, chained: bool = False) -> float:
    """For every worker to get `down` bytes of weights and push `up` bytes.

    Direct workers take turns on the server's link, and one's push overlaps the next one's weights. Along a chain each
    link carries one copy each way, however many workers there are.
    """
    copies = 1 if chained else links.workers
    return max((copies * max(up, down) + min(up, down)) / links.server, (up + down) / links.slowest)

"""In the place of `Planner.even` and `Spare.take`, these hold half of each share back wherever that is allowed."""

from paramserver.core.cost import ExpectedTime
from paramserver.core.planner import Planner
from paramserver.core.work import SERVER


def holding_back(planner, demand, workers, even=Planner.even):
    plan = even(planner, demand, workers)
    first = {machine: max(demand.least, size // 2) for machine, size in plan.shares.items()}
    if demand.in_pieces and plan.workers and demand.samples - sum(first.values()) >= demand.least:
        plan.shares, plan.estimates = first, plan.estimates or {each: [ExpectedTime(1, 1)] * 2 for each in first}
    return plan


def in_smallest_pieces(spare, machine, _):
    """The server takes one, and so leaves the workers some."""
    size = spare._least if machine != SERVER or spare._timed.isdisjoint([SERVER]) else 0
    spare._timed.add(machine)
    piece = spare._give(machine, len(spare.left) if size and len(spare.left) < 2 * size else size)
    print(f"a piece for {'the server' if machine == SERVER else 'a worker'}\n" * bool(piece), end="")
    return piece

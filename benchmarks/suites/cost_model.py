"""Where one server becomes the limit: a model of a step's cost, checked on shaped links and carried to 1,000 workers.

Its constants are processor times, measured alone and on an unlimited link. The runs that check it are other runs.
"""

import json
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from statistics import median

import psutil

from benchmarks.cluster import Script, cluster, train
from benchmarks.job import LOCAL_STEPS, REFERENCE, Job
from benchmarks.lan import PAYLOAD_FRACTION, UNLIMITED, link_name
from benchmarks.launch import in_own_process
from benchmarks.report import Bench, Case, Failed, Row, Skipped, Table
from paramserver.protocol import limits
from paramserver.protocol.codecs import coding, schemes
from paramserver.protocol.codecs.feedback import Residuals
from paramserver.protocol.transport.transfers import INLINE, WINDOW

SHARE = REFERENCE.batch_size // 2
FEW, MANY = 2, 8
TOLERANCE = 0.25
EXACT, LOW_RANK, LOCAL = "exact", "`--compress lowrank`", "`--mode local`"
SETTINGS: dict[str, dict[str, str]] = {EXACT: {}, LOW_RANK: {"compress": "lowrank"}, LOCAL: {"mode": "local"}}
# (contender, Mbit, workers). Where workers outnumber cores, the link is slow enough to hide that.
CHECKS = [(EXACT, 1000, 2), (EXACT, 1000, 4), (EXACT, 1000, 8), (EXACT, 200, 2), (LOW_RANK, 100, 2), (LOCAL, 200, 2)]


@dataclass(frozen=True)
class Costs:
    """Of one exchange, in bytes and seconds."""

    size: int  # Each way, for one worker.
    worker: float
    server_fixed: float
    server_per_push: float
    steps: int = 1

    def parts(self, workers: int, mbit: int) -> dict[str, float]:
        # Large weights go out in turn, so pushes overlap downloads. Small ones go out together.
        transfers = workers + 1 if self.size > INLINE else 2 * workers
        return {
            "link": transfers * self.size * 8 / (mbit * 1e6 * PAYLOAD_FRACTION),
            "processor": workers * self.server_per_push,
        }

    def step_ms(self, workers: int, mbit: int) -> float:
        return 1000 * (self.worker + self.server_fixed + max(self.parts(workers, mbit).values())) / self.steps

    def most_workers(self, mbit: int) -> int:
        """That compute for at least half of each step."""
        busy = [n for n in range(1, limits.WORKERS + 1) if self.step_ms(n, mbit) * self.steps <= 2000 * self.worker]
        return max(busy, default=0)


def _job(workers: int, mbit: int, steps: int, warmup: int, share: int = SHARE) -> Job:
    return Job(replace(REFERENCE, batch_size=share * workers), steps, warmup, workers, mbit)


def _worker_costs(name: str, repeats: int) -> tuple[int, float]:
    """The bytes of a push, and a worker's seconds for one step."""
    job = Job(REFERENCE, 1, 0)
    model, optimizer = job.build()
    batch, parameters = next(iter(job.loader(job.even_shares(0)))), list(model.parameters())
    residuals = Residuals(schemes.scheme("lowrank", local=False).up)
    size, seconds = sum(parameter.nbytes for parameter in parameters), []
    for _ in range(repeats):
        began = time.process_time()
        job.backward(model, batch)
        if name == LOCAL:
            optimizer.step()
        elif name == LOW_RANK:
            pushed = residuals.encode({i: each.grad for i, each in enumerate(parameters) if each.grad is not None}, 1)
            size = sum(part.nbytes for encoded in pushed.values() for part in encoded.parts)
            for index, encoded in pushed.items():
                # As much work as taking in the server's compressed update.
                coding.add_to(parameters[index].detach().clone(), encoded)
            residuals.refuse()
        optimizer.zero_grad()
        seconds.append(time.process_time() - began)
    return size, median(seconds)


def _script(name: str) -> Script:
    """Every worker pushes in every update. Otherwise those that lose the race for this machine's cores are left out."""
    return Script(SETTINGS[name], even_split=name != LOCAL)


def _server_seconds(name: str, workers: int, steps: int) -> float:
    """The processor time of all the server's threads for one update. Small shares spare the machine."""
    with cluster(_job(workers, UNLIMITED, steps + 8, 1, share=4), _script(name)) as running:
        running.start_workers()
        readings = []
        for step in (4, 4 + steps):
            running.wait_for_step(step)
            readings.append((running.launch.progress.steps, sum(psutil.Process(running.server.pid).cpu_times()[:2])))
        running.outcome()
    (first, began), (last, ended) = readings
    return float((ended - began) / (last - first))


def _costs(bench: Bench, name: str) -> Costs:
    def measure() -> Costs:
        size, worker = in_own_process(partial(_worker_costs, name, bench.size(41, 3)))
        if name == LOCAL:
            # The server does with a push of weight changes what it does with one of gradients.
            return replace(_costs(bench, EXACT), worker=LOCAL_STEPS * worker, steps=LOCAL_STEPS)
        rounds = [
            [_server_seconds(name, workers, bench.size(20, 4)) for workers in (FEW, MANY)]
            for _ in range(bench.size(3, 1))
        ]
        few, many = map(median, zip(*rounds, strict=True))
        per_push = (many - few) / (MANY - FEW)
        if per_push <= 0:
            raise Failed(
                f"An update took the server no longer with {MANY} workers than with {FEW}. Is the machine busy?"
            )
        return Costs(size, worker, max(0, few - FEW * per_push), per_push)

    return bench.once(f"costs, {name}", measure)


def check(bench: Bench) -> Iterator[Row]:
    for name, mbit, workers in bench.size(CHECKS, CHECKS[:1]):
        size = {EXACT: (10, 4), LOW_RANK: (100, 10), LOCAL: (4 * LOCAL_STEPS, LOCAL_STEPS)}[name]
        case, job = f"{name}, {link_name(mbit)}, {workers} workers", _job(workers, mbit, *bench.size(size, (4, 2)))
        predicted = _costs(bench, name).step_ms(workers, mbit)
        ours = bench.once(case, partial(train, job, _script(name)))
        ratio = ours.ms / predicted
        yield Row(
            case,
            ours.time,
            f"the model: {predicted:.0f} ms",
            f"{ratio:.2f} of its time",
            f"within {TOLERANCE:.0%}",
            abs(ratio - 1) <= TOLERANCE,
        )


def time_a_step(bench: Bench) -> Iterator[Table]:
    costs = {name: _costs(bench, name) for name in SETTINGS}
    yield Table(
        "Measured costs of one exchange",
        ["Contender", "Each way", "A worker", "The server, fixed", "The server, for each push"],
        [
            [
                name,
                f"{c.size / 1e3:,.0f} kB",
                *(f"{1000 * s:.1f} ms" for s in (c.worker, c.server_fixed, c.server_per_push)),
            ]
            for name, c in costs.items()
        ],
    )
    counts, rows = (2, 10, 100, 1000), []
    for (name, cost), mbit in product(costs.items(), (1000, 10_000)):
        parts = cost.parts(counts[-1], mbit)
        times = [f"{cost.step_ms(workers, mbit):,.0f} ms" for workers in counts]
        rows.append([name, link_name(mbit), *times, max(parts, key=parts.__getitem__), str(cost.most_workers(mbit))])
    headings = ["Contender", "Link", *(f"{count:,} workers" for count in counts), "The limit", "Most workers half busy"]
    yield Table("Predicted time a step", headings, rows, f"Each worker has {SHARE} samples a step.")


def largest_model(bench: Bench) -> Iterator[Table]:
    path = bench.folder.parent / "large_model" / "gigabyte.json"
    if not path.exists() or (record := json.loads(path.read_text()))["error"]:
        raise Skipped("needs the results of the suite large_model")
    copies = record["measurements"]["copies"]
    counts = (2, 100, 1000)
    rows = [
        [f"{memory} GB", *(f"{(memory * 1e9 - workers * 2 * WINDOW) / copies / 1e9:.1f} GB" for workers in counts)]
        for memory in (16, 64, 256)
    ]
    notes = f"{copies:.1f} model copies, as measured with Adam, and a full window each way for every worker."
    yield Table("Predicted largest model", ["Free memory", *(f"{n:,} workers" for n in counts)], rows, notes)


CASES: dict[str, Case] = {"cost-check": check, "cost-time": time_a_step, "cost-memory": largest_model}

"""Measure paramserver beside its peers: python -m benchmarks [CASE ...]"""

import argparse
import importlib
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

from benchmarks import pages, results, targets, wheel
from testbed import Unavailable

LOGS = Path(__file__).with_name("logs")


def _options() -> tuple[argparse.ArgumentParser, argparse.Namespace]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Measure paramserver beside its peers.")
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", type=str.lower, help="default: the main cases, most important first")
    add("--list", action="store_true", help="show the cases, and about how long each takes")
    add("--only", action="append", default=[], metavar="CONTENDER", help="such as parallel or ddp; repeatable")
    add("--workload", action="append", default=[], choices=results.ORDINARY, help="of the case real; repeatable")
    add("--link", action="append", default=[], choices=results.LINKS, help="of the case real; repeatable")
    add("--seconds", type=float, default=18, help="for the rounds of each row of the case real; default: %(default)s")
    add("--wheel", action="store_true", help="measure a wheel built from the checkout, in a temporary folder")
    add("--trace", action="store_true", help="give the server --trace, and keep its trace.json with the logs")
    add("--quick", action="store_true", help="a few steps, to check that the cases run; nothing is published")
    add("--results", type=Path, metavar="FILE", help="write to this file, and leave the published figures alone")
    return parser, parser.parse_args()


def _in_own_process(name: str, case: Callable[[], bool]) -> bool:
    """What one case loads must not count in the next one's memory."""

    def main() -> None:
        try:
            sys.exit(not case())
        except Unavailable as reason:
            sys.exit(f"{name} cannot run here: it {reason}.")
        except KeyboardInterrupt:
            sys.exit(1)

    process = multiprocessing.get_context("fork").Process(target=main)
    process.start()
    try:
        process.join()
    except KeyboardInterrupt:
        process.terminate()
        process.join()
        raise
    return process.exitcode == 0


def _interrupt(*_: object) -> None:
    """Leaving by an exception ends the processes and removes the LAN, which a second signal must not cut short."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def main() -> int:
    parser, options = _options()
    if sys.platform != "linux":
        parser.error("the benchmarks need Linux, for fork, /proc and network namespaces.")
    # torch reads these when it is first imported, and every process inherits them.
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
    with wheel.installed() if options.wheel else nullcontext():
        return _measure(parser, options)


def _measure(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    from benchmarks import launch
    from benchmarks.bench import Bench
    from benchmarks.cases import FURTHER, MAIN

    cases = MAIN | FURTHER
    if options.list:
        for title, group in (("Main", MAIN), ("Further", FURTHER)):
            print(f"{title} cases, about {sum(case.seconds for case in group.values()) / 60:.0f} minutes:")
            print("\n".join(f"  {name:<18}{case.seconds:>5} s" for name, case in group.items()))
        return 0
    if unknown := [name for name in options.cases if name not in cases]:
        parser.error(f"there is no case {unknown[0]!r}. Choose from: {', '.join(cases)}.")
    # Every optimizer imports this on first use, which takes seconds. The forked processes inherit it instead.
    importlib.import_module("torch._dynamo")
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt)
    path = options.results or (LOGS / "quick.json" if options.quick else results.PUBLISHED)
    path.parent.mkdir(parents=True, exist_ok=True)

    def run(name: str) -> bool:
        launch.log_folder = (path.parent / "logs" if options.results else LOGS) / name
        launch.tracing = options.trace
        chosen = options.only, options.workload, options.link
        bench = Bench(name, path, options.quick, *chosen, options.seconds, options.wheel)
        cases[name].run(bench)
        return not bench.failed

    failed = []
    for name in options.cases or (["real"] if options.workload or options.link else MAIN):
        print(name, flush=True)
        began = time.monotonic()
        if not _in_own_process(name, lambda name=name: run(name)):
            failed.append(name)
        print(f"  took {time.monotonic() - began:.0f} s", flush=True)
        if path == results.PUBLISHED:
            pages.write_text(results.load())
    if path == results.PUBLISHED:
        pages.write_plot(results.load())
    if not options.quick:
        print(f"\n{targets.table(results.load(path))}")
    if failed:
        print(f"Failed: {' '.join(failed)}", file=sys.stderr)
    return bool(failed)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit("Interrupted. What had been measured is in the results file.")

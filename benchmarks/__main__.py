"""Measure paramserver beside its peers: python -m benchmarks [SUITE ...] [--quick] [--only CASE]"""

import argparse
import importlib
import os
import signal
import sys
from pathlib import Path

from benchmarks.report import Bench, run_suite

SUITES = ["exact", "faults", "links", "modes", "defaults", "soak", "finetune", "large_model", "cost_model"]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Measure paramserver beside its peers.")
    parser.add_argument("suites", nargs="*", metavar="SUITE", type=str.lower, help=f"{', '.join(SUITES)}; default: all")
    parser.add_argument("--quick", action="store_true", help="a few steps and one repeat, to check that the cases run")
    parser.add_argument("--only", action="append", metavar="CASE", type=str.lower, help="run this case; repeatable")
    parser.add_argument("--results", type=Path, default=Path(__file__).parent / "results", help="where the JSON goes")
    options = parser.parse_args()
    if unknown := [name for name in options.suites if name not in SUITES]:
        parser.error(f"there is no suite {unknown[0]!r}. Choose from: {', '.join(SUITES)}.")
    if sys.platform != "linux":
        parser.error("the benchmarks need Linux, for fork, /proc and network namespaces.")

    # torch reads these when it is first imported, and every process inherits them.
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
    # Every optimizer imports this on first use, which takes seconds. The forked processes inherit it instead.
    importlib.import_module("torch._dynamo")
    suites = {name: importlib.import_module(f"benchmarks.suites.{name}").CASES for name in options.suites or SUITES}
    known = [case for cases in suites.values() for case in cases]
    if unknown := [case for case in options.only or [] if case not in known]:
        parser.error(f"there is no case {unknown[0]!r}. Choose from: {', '.join(known)}.")

    # Leaving by an exception ends the processes and removes the network namespaces.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    results = options.results / "quick" if options.quick else options.results
    passed = True
    for name, cases in suites.items():
        if chosen := {case: cases[case] for case in cases if not options.only or case in options.only}:
            passed &= run_suite(name, chosen, Bench(results / name, options.quick))
    return 0 if passed else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit("Interrupted. The finished cases are in the results folder.")

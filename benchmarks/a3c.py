"""Train examples/a3c.py with two workers, on three seeds in each mode: python -m benchmarks.a3c"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "examples" / "a3c.py"
MODES = ("async", "hogwild")
SEEDS = (0, 1, 2)
SOLVED_RETURN = 475
SEEDS_TO_SOLVE = 2


def train(mode: str, seed: int) -> tuple[float, int]:
    """Return the final policy's mean return, and how many updates it took."""
    command = ["paramserver", "run", "--workers", "2", "--mode", mode, str(EXAMPLE), "--seed", str(seed)]
    with tempfile.TemporaryDirectory() as folder:
        run = subprocess.run([sys.executable, "-m", *command], cwd=folder, capture_output=True, text=True)
    if run.returncode:
        sys.exit(f"{' '.join(command)} ended with status {run.returncode}:\n{run.stderr}")
    (mean_return,) = re.findall(r"Mean return: ([\d.]+)", run.stdout)
    return float(mean_return), int(re.findall(r"After (\d+) updates", run.stdout)[-1])


def main() -> int:
    argparse.ArgumentParser(prog="python -m benchmarks.a3c", description=__doc__).parse_args()
    print("| Mode | Seed | Mean return | Updates | Seconds |\n|---|---|---|---|---|")
    solved = dict.fromkeys(MODES, 0)
    for mode in MODES:
        for seed in SEEDS:
            started = time.monotonic()
            mean_return, updates = train(mode, seed)
            print(f"| {mode} | {seed} | {mean_return} | {updates} | {time.monotonic() - started:.0f} |", flush=True)
            solved[mode] += mean_return >= SOLVED_RETURN
    for mode, count in solved.items():
        print(f"{mode}: {count} of {len(SEEDS)} seeds reached {SOLVED_RETURN}; the target is {SEEDS_TO_SOLVE}.")
    return 0 if min(solved.values()) >= SEEDS_TO_SOLVE else 1


if __name__ == "__main__":
    sys.exit(main())

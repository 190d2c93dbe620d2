"""How long `paramserver show` takes over long runs, and in how much memory: python -m benchmarks.show

It writes twenty runs of a million updates, 3 GB in all, and opens them in a pipe and in Chromium. Then it does so again
with only their metrics.jsonl, which is what release 0.1.0 left.
"""

import argparse
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from playwright.sync_api import Browser, sync_playwright

from paramserver.monitor import curves, lines, record
from paramserver.monitor.recorder import Recorder
from paramserver.settings import Settings

SPIKE = 77.0
EPOCHS = 50
_PATIENCE_MS = 900_000
_BROWSER = [
    "--disable-gpu",
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def write_runs(folder: Path, runs: int, updates: int) -> None:
    """The lines are made up, with one spike. The summary and the record are the product's own."""
    first, noise = folder / "run-00", random.Random(0)
    first.mkdir()
    with (first / lines.NAME).open("w") as file:
        for version in range(1, updates + 1):
            loss = SPIKE if version == updates // 3 + 1 else 3 * version**-0.2 * noise.uniform(0.8, 1.2)
            file.write(
                f'{{"version": {version}, "epoch": {(version - 1) * EPOCHS // updates}, '
                f'"time": {1.8e9 + version / 20:.3f}, "samples": 256, "loss": {loss}, '
                f'"metrics": {{"accuracy": {1 - loss / 100}}}}}\n'
            )
    recorder = Recorder(first, updates, Settings())
    recorder.start()
    recorder.close(None)
    for number in range(1, runs):
        shutil.copytree(first, folder / f"run-{number:02}")


def _processor_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:4])


def _peak_megabytes(process: psutil.Process) -> float:
    found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    assert found
    return int(found[1]) / 1024


def _browser_seconds() -> float:
    return sum(_processor_seconds(each) for each in psutil.Process().children(True) if "chrom" in each.name())


def in_a_pipe(folder: Path, runs: int) -> str:
    began, spent = time.perf_counter(), sum(psutil.Process().cpu_times()[2:4])
    command = [sys.executable, "-m", "paramserver", "show", str(folder)]
    assert len(subprocess.run(command, check=True, capture_output=True).stdout.splitlines()) == runs + 1
    return f"{time.perf_counter() - began:.2f} s, processor {sum(psutil.Process().cpu_times()[2:4]) - spent:.2f} s"


def in_a_browser(browser: Browser, folder: Path, runs: int) -> list[str]:
    """From starting the command, with the browser already open."""
    page = browser.new_page()
    began, drawing = time.perf_counter(), _browser_seconds()
    command = [sys.executable, "-m", "paramserver", "show", "--page", "127.0.0.1:0", str(folder)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as show:
        try:
            assert show.stdout
            process = psutil.Process(show.pid)
            page.goto(next(filter(None, (re.search(r"http\S+", line) for line in show.stdout)))[0])
            report = []
            for what, condition in (
                ("every curve drawn", f"document.querySelectorAll('polyline').length == {2 * runs}"),
                ("with every spike", "!document.getElementById('hint').textContent.includes('reading')"),
            ):
                page.wait_for_function(f"() => {condition}", timeout=_PATIENCE_MS, polling=50)
                report.append(
                    f"{what}: {time.perf_counter() - began:.2f} s, processor {_processor_seconds(process):.2f} s "
                    f"and the browser's {_browser_seconds() - drawing:.2f} s, peak {_peak_megabytes(process):.0f} MB"
                )
            assert max(map(float, page.locator(".chart").first.locator(".level").all_text_contents())) >= SPIKE
        finally:
            show.terminate()
    page.close()
    return report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--updates", type=int, default=1_000_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, sync_playwright() as playwright:
        folder = Path(name)
        write_runs(folder, arguments.runs, arguments.updates)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_BROWSER)
        for kind in ("Runs of this release", "Runs of 0.1.0"):
            print(f"{kind}\n  the table in a pipe: {in_a_pipe(folder, arguments.runs)}")
            print(*(f"  {line}" for line in in_a_browser(browser, folder, arguments.runs)), sep="\n", flush=True)
            for path in (*folder.glob(f"*/{record.NAME}"), *folder.glob(f"*/{curves.SUMMARY}")):
                path.unlink()


if __name__ == "__main__":
    main()

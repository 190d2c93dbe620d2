"""How long `paramserver show` takes over long runs, in a pipe and in Chromium, and in how much memory."""

import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.bench import Bench, Failed
from benchmarks.results import Figures
from paramserver.monitor import curves, lines, record
from paramserver.monitor.recorder import Recorder
from paramserver.settings import Settings
from testbed import Unavailable

SPIKE = 77.0
EPOCHS = 50
_PATIENCE_MS = 900_000
_BROWSER = [
    "--disable-gpu",
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def write_runs(folder: Path, runs: int, updates: int) -> None:
    """The lines are made up, with one spike, and the runs are links to one. The summary and the record are real."""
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
        shutil.copytree(first, folder / f"run-{number:02}", copy_function=os.link)


def _peak_bytes(process: int) -> int:
    found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process}/status").read_text())
    assert found
    return 1024 * int(found[1])


def _in_a_pipe(folder: Path, runs: int) -> float:
    began = time.perf_counter()
    command = [sys.executable, "-m", "paramserver", "show", str(folder)]
    if len(subprocess.run(command, check=True, capture_output=True).stdout.splitlines()) != runs + 1:
        raise Failed("The table does not have a row for each run.")
    return 1000 * (time.perf_counter() - began)


def _in_a_browser(chromium: str, folder: Path, runs: int) -> Figures:
    """From starting the command, with the browser already open."""
    from playwright.sync_api import sync_playwright

    command = [sys.executable, "-m", "paramserver", "show", "--page", "127.0.0.1:0", str(folder)]
    figures: Figures = {}
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=_BROWSER).new_page()
        began = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as show:
            try:
                assert show.stdout
                page.goto(next(filter(None, (re.search(r"http\S+", line) for line in show.stdout)))[0])
                for key, condition in (
                    ("ms", f"document.querySelectorAll('polyline').length == {2 * runs}"),
                    ("spikes_ms", "!document.getElementById('hint').textContent.includes('reading')"),
                ):
                    page.wait_for_function(f"() => {condition}", timeout=_PATIENCE_MS, polling=50)
                    figures[key] = [1000 * (time.perf_counter() - began)]
                if max(map(float, page.locator(".chart").first.locator(".level").all_text_contents())) < SPIKE:
                    raise Failed("The chart does not reach the spike.")
                return figures | {"bytes": _peak_bytes(show.pid)}
            finally:
                show.terminate()


def long_runs(bench: Bench) -> None:
    """Release 0.1.0 left only metrics.jsonl, so its runs have to be read whole."""
    if not (chromium := shutil.which("chromium-headless-shell") or shutil.which("chromium")):
        raise Unavailable("needs chromium on PATH")
    runs, updates = bench.size((20, 1_000_000), (2, 10_000))

    def measure(folder: Path) -> Figures:
        sizes = {"runs": runs, "updates": updates}
        return _in_a_browser(chromium, folder, runs) | {"table_ms": [_in_a_pipe(folder, runs)]} | sizes

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_runs(folder, runs, updates)
        bench.measure({"recorded": partial(measure, folder)}, launches=3)
        for path in (*folder.glob(f"*/{record.NAME}"), *folder.glob(f"*/{curves.SUMMARY}")):
            path.unlink()
        bench.measure({"unrecorded": partial(measure, folder)})

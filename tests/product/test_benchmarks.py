"""The benchmark harness runs a case and reports it. No speed is asserted here."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.report import Bench, Failed, Row, Skipped, run_suite
from benchmarks.timing import Mark, windows_ms
from benchmarks.workloads import IMAGES


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks need Linux")
@pytest.mark.skipif(not IMAGES.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_a_quick_case_trains_beside_ddp_and_reports_both(tmp_path):
    command = [sys.executable, "-m", "benchmarks", "exact", "--quick", "--only", "one-machine", "--results", tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=200)

    assert done.returncode == 0, done.stderr
    record = json.loads((tmp_path / "quick" / "exact" / "one-machine.json").read_text())
    [row] = record["reported"]
    assert f"| {row['case']} | {row['ours']} | {row['peer']} |" in done.stdout
    ours, ddp = (outcome["curve"][-1][-1] for outcome in record["measurements"]["one machine"])
    assert ours > 50
    assert ours == pytest.approx(ddp, abs=0.5), "both must have trained on the same batches"


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks need Linux")
def test_failed_and_skipped_cases_are_reported_and_the_rest_go_on(tmp_path, capsys):
    def broken(bench):
        raise Failed("the server died")

    def impossible(bench):
        raise Skipped("needs root")

    def slow(bench):
        yield Row("slow", met=False)

    assert not run_suite("suite", {"broken": broken, "impossible": impossible, "slow": slow}, Bench(tmp_path, True))

    printed = capsys.readouterr()
    assert "the server died" in printed.err
    assert "skipped: needs root" in printed.out
    assert "**missed**" in printed.out
    assert json.loads((tmp_path / "broken.json").read_text())["error"] == "the server died"


def test_windows_cover_whole_exchanges_and_count_slow_steps():
    marks = [Mark(steps, seconds) for steps, seconds in [(50, 9), (100, 10), (140, 11), (190, 16)]]
    assert windows_ms(marks) == [20, 25, 100]

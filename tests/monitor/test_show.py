"""`paramserver show` in a pipe."""

import re
import shutil
import subprocess
import sys

import pytest

from paramserver.launch import cli
from paramserver.monitor import record
from paramserver.monitor.curves import Curves
from tests.harness import DEADLINE, ROOT
from tests.monitor.runs import begin, write_lines, write_run

FIXTURES = ROOT / "tests" / "fixtures"


@pytest.fixture
def show(tmp_path, monkeypatch, capsys):
    """Gives the status, each run's cells by column, and all that was said."""
    monkeypatch.chdir(tmp_path)

    def run(*words):
        capsys.readouterr()
        status = cli.main(["show", *map(str, words)])
        out, err = capsys.readouterr()
        heading, *rows = (re.split(r"\s\s+", line) for line in out.partition("\n\n")[0].splitlines() or [""])
        return status, {row[0]: dict(zip(heading, row, strict=True)) for row in rows}, out + err

    return run


def test_the_table_has_results_and_only_the_arguments_that_differ(tmp_path, show):
    same = ["--epochs", "2", "data.csv"]
    write_run(tmp_path / "runs/a", "--lr", "0.1", *same, updates=100, loss=float, logged={"score": 0.75})
    write_run(tmp_path / "runs/b", "--lr=-1", "--amp", *same, "depth=3", mode="async", error=ValueError("no\x1b[2J"))
    going = begin(tmp_path / "runs/c", "--lr", "0.1", *same, "--mode", "tiny")
    status, rows, said = show()
    going.close(None)
    columns = ["state", "updates", "loss", "score", "--lr", "--amp", "depth", "--mode", "paramserver --mode"]
    assert status == 0 and set(rows["a"]) == {"run", "time", *columns}
    assert [[row[column] for column in columns] for row in rows.values()] == [
        ["finished", "100", "95", "0.75", "0.1", "-", "-", "-", "sync"],
        ["failed", "20", "0.05273", "-", "-1", "yes", "3", "-", "async"],
        ["training", "0", "-", "-", "0.1", "-", "-", "tiny", "sync"],
    ]
    assert r"b: ValueError: no\x1b[2J" in said and "\x1b" not in said


def test_what_is_no_run_is_named_and_the_others_still_show(tmp_path, show):
    runs = tmp_path / "runs"
    for name in ("cut", "damaged", "later", "sound"):
        write_run(runs / name)
    with (runs / "cut/metrics.jsonl").open("a") as file:
        file.write('{"version": 21, "ep')
    (runs / "damaged" / record.NAME).write_bytes(b"\xff{")
    (runs / "later" / record.NAME).write_text('{"format": 99}')
    write_lines(runs / "old", range(1, 21))
    (runs / "empty").mkdir()
    (runs / "photos").mkdir()
    (runs / "photos/cat.jpg").touch()

    def files():
        return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in runs.rglob("*")}

    before = files()
    status, rows, said = show("runs", "missing", " runs/sound/metrics.jsonl\n")
    assert status == 0 and files() == before
    assert {name: row["updates"] for name, row in rows.items()} == dict.fromkeys(
        ["cut", "damaged", "later", "old", "sound"], "20"
    )
    for problem in (
        "cut/metrics.jsonl is cut off",
        "damaged/run-record.json is damaged",
        "format 99, from a later paramserver",
        "empty is no run directory: it is empty",
        "photos is no run directory: it has no run-record.json",
        "missing is no run directory (No such file",
    ):
        assert problem in said
    status, rows, said = show("runs/empty")
    assert status == 1 and not rows and "There is no run to show. runs/empty is no run directory" in said


def test_runs_of_one_name_are_told_apart(tmp_path, show):
    assert list(show(*(write_run(tmp_path / name / "run").relative_to(tmp_path) for name in "ab"))[1]) == [
        "a/run",
        "b/run",
    ]


def test_every_format_opens_with_no_torch():
    program = (
        "import sys; from paramserver.launch.cli import main; main(sys.argv[1:]); assert 'torch' not in sys.modules"
    )
    command = [sys.executable, "-c", program, "show", FIXTURES / "format-1", FIXTURES / "record-2"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE, check=True)
    old, new = (re.split(r"\s\s+", line) for line in done.stdout.splitlines()[1:3])
    assert old == ["format-1", "unknown", "8", "1.2 s", "0.9024", "-", "-", "-"] and not done.stderr
    assert new[:3] + new[5:] == ["record-2", "finished", "6", "0.25", "0.5", "NaN or Inf"]


def test_a_directory_with_an_earlier_run_opens(show):
    rows = show(FIXTURES / "earlier-runs")[1]
    assert [[row[column] for column in ("run", "state", "updates", "time", "--lr")] for row in rows.values()] == [
        ["earlier-runs/earlier-1", "finished", "3", "3.0 s", "0.1"],
        ["earlier-runs", "failed", "2", "2.0 s", "9"],
    ]


@pytest.mark.parametrize(("fixture", "version", "starts"), [("format-1", 8, 1), ("record-2", 6, 2)])
def test_a_run_goes_on_in_a_directory_of_every_format(tmp_path, fixture, version, starts):
    folder = shutil.copytree(FIXTURES / fixture, tmp_path / "run")
    write_run(folder, version=version, updates=12)
    assert len(record.read(folder).starts) == starts
    assert [point[0] for point in Curves(folder).describe(float)["curves"][0]["points"]] == list(range(1, 13))

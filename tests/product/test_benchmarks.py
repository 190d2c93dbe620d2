"""The benchmarks run, and the pages say what the results file says. No speed is asserted here."""

import re

import pytest

from benchmarks import ordinary, pages, results, sections, targets
from benchmarks.bench import CORES, Bench, Failed
from benchmarks.data import IMAGES
from benchmarks.tables import Reader
from benchmarks.timing import Mark, windows_ms
from tests.harness import ROOT, require


@pytest.mark.parametrize("page", pages.PAGES)
def test_the_pages_match_the_results(page):
    assert (ROOT / page).read_text() == pages.render(page, results.load()), "run python -m benchmarks.pages"
    assert pages.PLOT.exists() == (sections.PLOT in (ROOT / "docs/benchmarks.md").read_text())


def measure_quickly(lab, lan, *arguments):
    lan(0)
    require(IMAGES.is_dir(), "needs Debian's dataset-fashion-mnist")
    main = lab.script("import runpy\nrunpy.run_module('benchmarks', run_name='__main__')", "main.py")
    lab.start("python", main, *arguments, "--quick", "--results", "results.json").finish()
    return results.load(lab.folder / "results.json")


def test_the_contenders_take_turns_on_the_same_batches(lab, lan):
    require(CORES >= 2, "needs two cores")
    measured = measure_quickly(lab, lan, "--workload", "mnist", "--link", "1gbit")

    (run,) = measured["real"].values()
    assert len(run["losses"]) == 3
    assert list(run["losses"].values()) == pytest.approx([run["losses"]["one-process"]] * 3, abs=1e-3)
    assert 0 <= run["by_workers"] <= run["spread"] <= 1
    assert all("| MNIST net " in pages.render(page, measured) for page in ("README.md", "docs/benchmarks.md"))


def test_a_ratio_is_the_median_of_the_rounds_that_both_took():
    run = {"ms": [10, 40, 30], "plain_ms": [20, 40, 90], "ddp_ms": [100]}
    assert results.over(run, "plain_ms", "ms") == 2
    assert results.over(run, "ms", "ddp_ms") == 0.1


def test_every_ordinary_model_has_a_row_and_pages_need_no_figures():
    assert list(ordinary.WORKLOADS) == list(results.ORDINARY)
    assert not any("<sub>Cases" in pages.render(page, {}) for page in pages.PAGES)


def test_the_readme_says_where_a_second_machine_gains_nothing():
    run = {"plain_ms": [100], "ddp_ms": [400], "machine": "a machine", "commit": "a commit"}
    measured = {"real": {"gpt-1gbit": run | {"ms": [80]}, "gpt-125mbit": run | {"ms": [98]}}}
    assert "| small GPT | 100 ms | 1.25 | 0.25 | 1.02 (no gain) | 0.25 |" in pages.render("README.md", measured)


def test_the_pages_can_be_written_without_any_one_case():
    measured = results.load()
    for absent in measured:
        rest = {case: runs for case, runs in measured.items() if case != absent}
        assert not any(re.search(f"<sub>Cases [^.]*`{absent}`", pages.render(page, rest)) for page in pages.PAGES)


def test_launches_alternate_and_a_failure_costs_only_its_own_figures(tmp_path, capsys):
    path, order, times = tmp_path / "results.json", [], iter([30, 1, 10, 2, 20, 3])
    results.merge(path, "other", "kept", {"ms": [5]})
    results.merge(path, "case", "broken", {"ms": [5]})

    def contender(name):
        return lambda: order.append(name) or {"ms": [next(times)]}

    def broken():
        raise Failed("the server died")

    bench = Bench("case", path)
    bench.measure({"a": contender("a"), "broken": broken, "b": contender("b")}, launches=3)

    assert order == ["a", "b"] * 3
    assert bench.failed
    assert "the server died" in capsys.readouterr().err
    kept = {case: {name: run["ms"] for name, run in runs.items()} for case, runs in results.load(path).items()}
    assert kept == {"other": {"kept": [5]}, "case": {"a": [30, 10, 20], "b": [1, 2, 3]}}


def test_the_table_and_the_plot_take_one_hook_and_it_is_accurate_enough():
    runs = {"parallel": (60, 88.4), "powersgd-2": (30, 88.0), "powersgd-4": (48, 88.2), "powersgd-8": (63, 88.5)}
    origin = {"machine": "a machine", "commit": "a commit"}
    measured = {"compressed": {name: {"ms": [ms], "score": score} | origin for name, (ms, score) in runs.items()}}

    assert "is rank 4, and `--compress auto` takes 1.25 of" in pages.render("docs/benchmarks.md", measured)
    assert list(sections.lossy_runs(Reader(measured), every_hook=False))[1:] == ["DDP, PowerSGD rank 4"]
    assert "1.250 | 1 | MISSED" in targets.table(measured)


def test_windows_cover_whole_exchanges_and_count_slow_steps():
    marks = [Mark(steps, seconds) for steps, seconds in [(50, 9), (100, 10), (140, 11), (190, 16)]]
    assert windows_ms(marks) == [20, 25, 100]

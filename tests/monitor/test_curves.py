"""Long runs in bounded memory, against the lines themselves."""

import json
import random
import tracemalloc

import pytest

from paramserver.monitor import curves, lines
from paramserver.monitor.curves import POINTS, Curves
from tests.monitor.runs import write_lines


def loss(version):
    return {12_345: 500.0, 23_456: -7.0}.get(version, random.Random(version).random())


def check(reader, folder):
    """Every line is in exactly one point, which has the right mean and extremes."""
    written = [line for text in (folder / lines.NAME).read_bytes().splitlines() if (line := lines.parse(text))]
    truth = {line.version: line.loss for line in written}
    reader.catch_up()
    described = reader.describe(lambda when: when - 1e9)
    [curve] = described["curves"]
    assert not described["sampled"] and len(curve["points"]) <= POINTS + 1
    covered = []
    for version, seconds, mean, *spread in curve["points"]:
        first, last, low, low_at, high, high_at = spread or (version, version, mean, version, mean, version)
        values = [truth[each] for each in range(first, last + 1) if each in truth]
        assert mean == pytest.approx(sum(values) / len(values)) and seconds == (first + last) / 2
        assert (low, high) == (min(values), max(values)) == (truth[low_at], truth[high_at])
        covered += [each for each in range(first, last + 1) if each in truth]
    assert covered == list(truth)
    return described


def test_spikes_survive_thinning_saving_and_restarts(tmp_path, monkeypatch):
    following = Curves(tmp_path)
    for first, last in ((1, 2), (2, 401), (401, 403), (403, 1000), (1000, 30_001)):
        write_lines(tmp_path, range(first, last), loss)
        described = check(following, tmp_path)
    assert described["epochs"] == [(epoch, 1000 * (epoch + 1), 1000 * (epoch + 1)) for epoch in range(29)]
    assert len(described["curves"][0]["points"]) >= POINTS / 2
    following.save()

    parsed = []
    with monkeypatch.context() as patched:
        patched.setattr(lines, "parse", lambda text, parse=lines.parse: parsed.append(text) or parse(text))
        assert Curves(tmp_path).describe(lambda when: when - 1e9) == described and len(parsed) < 10

    # The run resumes from 20,000 and passes where it was, with lines just as long, and is killed before it saves.
    write_lines(tmp_path, range(1, 20_001), loss, mode="w")
    write_lines(
        tmp_path, range(20_001, 31_000), lambda version: 9.75 if version == 23_456 else loss(version), samples=9
    )
    for reader in (following, Curves(tmp_path)):
        highs = {point[8]: point[7] for point in check(reader, tmp_path)["curves"][0]["points"] if point[3:]}
        assert highs[12_345] == 500 and highs[23_456] == 9.75


def test_a_long_file_with_no_summary_is_sampled_at_once_and_then_read_in_bounded_memory(tmp_path):
    write_lines(tmp_path, range(1, 100_001), lambda version: 500.0 if version == 12_345 else 1.0)
    (tmp_path / curves.SUMMARY).write_bytes(b"\xc1 damaged")
    reader = Curves(tmp_path)
    early = reader.describe(float)
    versions = [point[0] for point in early["curves"][0]["points"]]
    assert early["sampled"] and versions == sorted(versions) and (versions[0], versions[-1]) == (1, 100_000)
    tracemalloc.start()
    reader.catch_up()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (tmp_path / lines.NAME).stat().st_size / 3
    assert max(point[-2] for point in reader.describe(float)["curves"][0]["points"][:-1]) == 500


@pytest.mark.parametrize("damage", [b"\n", b"{}\n", b"[1]\n", b"\xff\xfe\n", b"\0" * 1_500_000 + b"\n"], ids=len)
def test_damage_costs_only_its_own_lines(tmp_path, damage):
    for first, ending in ((1, damage), (501, damage + b'{"version": 10')):
        write_lines(tmp_path, range(first, first + 500))
        with (tmp_path / lines.NAME).open("ab") as file:
            file.write(ending)
    assert check(Curves(tmp_path), tmp_path)["curves"][0]["points"][-1][0] == 1000


def test_ever_new_names_do_not_add_curves_without_end(tmp_path):
    line = {"epoch": 0, "time": 0, "samples": 1, "loss": None}
    written = [json.dumps(line | {"version": n, "metrics": {f"name {n}": 1e308, "huge": 1e308}}) for n in range(1000)]
    (tmp_path / lines.NAME).write_text("\n".join(written) + "\n")
    found = {curve["name"]: curve["points"] for curve in Curves(tmp_path).describe(float)["curves"]}
    assert len(found) == curves.NAMES and {point[2] for point in found["huge"]} == {1e308}

import pytest

from paramserver.worker import threads

SCRIPT = """
    import sys, torch, paramserver
    from paramserver.worker import threads
    threads.cores, threads.quota = lambda: 8, lambda: float(sys.argv[1])
    torch.set_num_threads(int(sys.argv[2]))
    model = torch.nn.Linear(2, 1)
    run = paramserver.join(model, torch.optim.SGD(model.parameters(), lr=0.1))
    for _ in run.steps(1):
        print("threads", torch.get_num_threads())
        run.skip()
    print("threads", torch.get_num_threads())
"""


@pytest.mark.parametrize(
    ("quota", "set_by_script", "variable", "expected"),
    [("inf", 8, None, 2), (4.5, 8, None, 1), ("inf", 3, None, 3), ("inf", 8, 8, 8)],
    ids=["cores shared", "quota shared", "the script wins", "OMP_NUM_THREADS wins"],
)
def test_four_workers_on_eight_cores(lab, quota, set_by_script, variable, expected):
    server, workers = lab.train(lab.script(SCRIPT), quota, set_by_script, workers=4, env={"OMP_NUM_THREADS": variable})
    assert [int(process.wait_for(r"threads (\d+)")[1]) for process in (server, *workers)] == [expected] * 5


def test_the_threads_option_wins(lab):
    argv, env = (lab.script(SCRIPT), "inf", 8), {"OMP_NUM_THREADS": None}
    server = lab.server(*argv, env=env)
    assert "threads 5" in lab.worker(server, *argv, options=["--threads", 5], env=env).finish()


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, float("inf")),
        ("0::/", {"cpu.max": "250000 100000"}, 2.5),
        ("0::/a/b", {"a/cpu.max": "100000 100000", "a/b/cpu.max": "400000 100000"}, 1),
        ("4:cpu,cpuacct:/x", {"cpu,cpuacct/cpu.cfs_quota_us": "300000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 3),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, float("inf")),
    ],
)
def test_the_quota_is_the_tightest_of_the_control_groups(tmp_path, membership, files, expected):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert threads.quota(tmp_path, tmp_path / "membership") == expected

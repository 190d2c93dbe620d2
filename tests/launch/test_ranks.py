"""Ranks take their roles from a launcher's environment: the real torchrun, and the variables that launchers set."""

import os
import signal
import stat
import sysconfig
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn

import paramserver
from paramserver.launch import context
from paramserver.launch.slurm import Slurm
from paramserver.launch.trust import ServerKey
from paramserver.protocol.transport.addresses import Address
from tests.cases import AdamW, Momentum, assert_matches_reference
from tests.harness import TOKEN
from tests.launch import plain_loop
from tests.launch.engines import MIDDLE, OneWorkerDies
from tests.launch.plain_loop import STEPS, assert_matches_plain_pytorch, spread

TORCHRUN = ["python", Path(sysconfig.get_path("scripts"), "torchrun")]
TORCH_RANK = {"RANK": 0, "WORLD_SIZE": 3, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 29500}
STOPS_EARLY = """
    import sys, torch, paramserver
    model = torch.nn.Linear(2, 1)
    run = paramserver.join(model, torch.optim.SGD(model.parameters(), lr=0.1))
    for epoch in run.epochs(2):
        for _ in run.batches(range(2)):
            run.skip()
        if sys.argv[1] == "True":
            break
    print("past the loop")
"""


def slurm_task(rank, tasks=3, nodes=1, step=0):
    names = ["SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_NUM_NODES"]
    return dict(zip(names, [41, step, rank, tasks, nodes], strict=True))


def token_of(lab):
    (file,) = lab.folder.glob("runs/*/token")
    return file.read_text().strip()


def test_torchrun_on_one_host_resumes_when_it_restarts_the_ranks(lab, lan):
    options = ["--nproc-per-node", 3, "--max-restarts", 1, "--monitor-interval", 0.02]
    output = lab.start(*TORCHRUN, *options, *OneWorkerDies.argv(), host=lan(1).hosts[0]).finish()
    assert (lab.folder / "died").exists()
    assert int(lab.processes[0].wait_for(r"Resuming from .* version (\d+)")[1]) >= MIDDLE
    assert_matches_reference(lab, OneWorkerDies)
    assert token_of(lab) not in output


def test_torchrun_on_two_hosts_spreads_a_parallel_script(lab, lan):
    hosts, script = lan(2, "1gbit").hosts, plain_loop.write(lab, width=200, settings={"shares": "even"})
    options = ["--nnodes", 2, "--nproc-per-node", 1, "--master-addr", hosts[0].ip]
    nodes = [lab.start(*TORCHRUN, *options, "--node-rank", host.number, script, host=host) for host in hosts]
    first, second = (node.finish() for node in nodes)
    assert spread(first) == (STEPS, 50) and hosts[1].bytes()[0] > STEPS * 200 * 200 * 4
    # Only rank 0 goes on with the script, and to the libraries there it is the only one.
    assert "ranks 1" in first and "ranks " not in second
    assert "--trust" not in first + second
    assert_matches_plain_pytorch(lab)


@pytest.mark.slow
def test_torchrun_restarts_a_parallel_script_and_join_resumes_it(lab, lan):
    script = plain_loop.write(lab, settings={"shares": "even"}, join={}, pauses=[7])
    options = ["--nproc-per-node", 3, "--max-restarts", 1, "--monitor-interval", 0.02]
    job = lab.start(*TORCHRUN, *options, script, host=lan(1).hosts[0])
    job.wait_for("paused at 7")
    next(rank for rank in psutil.Process(job.pid).children() if rank.environ()["RANK"] == "2").send_signal(
        signal.SIGKILL
    )
    job.wait_for("Resuming from .* version 7")
    plain_loop.go(lab, 7)
    assert spread(job.finish().partition("Resuming")[2])[0] == STEPS - 7
    assert_matches_plain_pytorch(lab)


@pytest.mark.parametrize("given", [False, True])
def test_slurm_tasks_spread_a_parallel_script_with_a_key_of_the_run_or_the_users(lab, lan, given):
    hosts, script = lan(3).hosts, plain_loop.write(lab, pauses=[0])
    key = lab.start("paramserver", "key").finish().strip()
    variables = {"SLURM_NTASKS": 3, "PARAMSERVER_TRUST": key if given else None}
    argv = ["paramserver", "run", "--shares", "even", script]
    tasks = [lab.start(*argv, env=slurm_task(host.number, nodes=3) | variables, host=host) for host in hosts]
    tasks[0].wait_for("paused at 0")
    (file,) = lab.folder.glob(".paramserver-*")
    published = file.read_text().partition(" ")[2]
    assert len(published) == (0 if given else len(key)) and published != key
    plain_loop.go(lab, 0)
    output, *_ = [task.finish() for task in tasks]
    assert spread(output)[0] == STEPS and "ranks 1" in output
    assert_matches_plain_pytorch(lab)


def test_a_key_that_is_not_that_of_rank_0_is_refused(lab):
    variables = slurm_task(0) | {"PARAMSERVER_TRUST": ServerKey.new().text}
    assert "is not the KEY of rank 0" in lab.start("python", plain_loop.write(lab), env=variables).fail()


def test_parallel_refuses_ranks_that_have_started_torch_distributed(join_under, monkeypatch):
    for name, value in TORCH_RANK.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    with pytest.raises(paramserver.Error, match="Drop init_process_group, DDP and DistributedSampler"):
        paramserver.parallel(nn.Linear(1, 1))


@pytest.mark.parametrize("breaks", [False, True])
def test_a_rank_is_warned_of_running_past_its_loop_only_if_it_did(lab, lan, breaks):
    script, host = lab.script(STOPS_EARLY), lan(1).hosts[0]
    variables = TORCH_RANK | {"WORLD_SIZE": 2}
    ranks = [lab.start("python", script, breaks, env=variables | {"RANK": rank}, host=host) for rank in range(2)]
    outputs = [rank.finish() for rank in ranks]
    assert ["past the loop" in output for output in outputs] == [True, breaks]
    assert ["broke out of its last loop" in output for output in outputs] == [False, breaks]


def test_a_given_token_stays_out_of_the_store_so_every_rank_needs_it(lab, lan):
    host = lan(1).hosts[0]
    ranks = [
        lab.start("python", *Momentum.argv(), env=TORCH_RANK | {"RANK": rank, "PARAMSERVER_TOKEN": token}, host=host)
        for rank, token in enumerate([TOKEN, TOKEN, None])
    ]
    assert "Set PARAMSERVER_TOKEN on every node" in ranks[2].fail()
    ranks[1].wait_for("Joined the run")


def test_tasks_on_several_nodes_take_the_options_of_run_and_can_resume_a_finished_run(lab, lan):
    hosts = lan(3).hosts
    for step in range(2):
        argv = ["paramserver", "run", "--run-dir", "kept", *AdamW.argv()]
        tasks = [lab.start(*argv, env=slurm_task(h.number, nodes=3, step=step), host=h) for h in hosts]
        outputs = [task.finish(timeout=60) for task in tasks]
        assert ("Resuming" in outputs[0]) == bool(step)
        assert all(f"Joined the run at {hosts[0].ip}" in output for output in outputs[1:])
        assert_matches_reference(lab, AdamW)
    assert not list(lab.folder.glob(".paramserver-*"))


def test_only_its_owner_can_read_the_token_of_a_slurm_step(lab):
    server = lab.start("python", *Momentum.argv(), env=slurm_task(0))
    server.wait_for("Rank 0 of srun")
    (file,) = lab.folder.glob(".paramserver-*")
    assert file.read_text().startswith("127.0.0.1:") and token_of(lab) in file.read_text()
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert token_of(lab) not in server.output


class Impatient(Momentum):
    settings = {"wait": 0.5}  # noqa: RUF012


def test_neither_side_waits_for_ever_for_a_rank_that_never_comes(lab):
    server = lab.start("python", *Impatient.argv(), env=slurm_task(0))
    worker = lab.start("python", *Impatient.argv(), env=slurm_task(1, step=1))
    assert "2 of the 2 workers ended" in server.fail()
    assert "a folder that every node shares" in worker.fail()


def test_every_rank_can_work_for_a_server_elsewhere(lab):
    server = lab.server(*Momentum.argv(), options=["--min-workers", 2])
    for rank in range(2):
        lab.worker(server, *Momentum.argv(), env=slurm_task(rank, tasks=2))
    server.finish()
    assert_matches_reference(lab, Momentum)


def test_server_is_refused_as_the_command_of_every_rank(lab):
    assert "SLURM_PROCID is 1" in lab.server(*Momentum.argv(), env=slurm_task(1)).fail()


@pytest.fixture
def join_under(monkeypatch, tmp_path):
    """Calls `join` in this process, with these variables."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(context, "current", None)
    monkeypatch.setattr("paramserver.monitor.console.show_log", lambda: None)

    def join(variables, **settings):
        for name, value in variables.items():
            if value is not None:
                monkeypatch.setenv(name, str(value))
        model = nn.Linear(1, 1)
        return paramserver.join(model, torch.optim.SGD(model.parameters()), **settings)

    return join


@pytest.mark.parametrize(
    "variables",
    [
        {"RANK": 0, "WORLD_SIZE": 1},
        {"RANK": 8},
        slurm_task(0, tasks=1),
        {"SLURM_JOB_ID": 41, "SLURM_PROCID": 0, "SLURM_NTASKS": 3},
        slurm_task(2) | {"RANK": 0, "WORLD_SIZE": 1},
    ],
    ids=["one rank", "the script's own RANK", "one task", "a batch script", "torchrun under srun"],
)
def test_a_single_rank_trains_alone(join_under, tmp_path, variables):
    with join_under(variables) as run:
        for _ in run.steps(2):
            run.step(0.0)
        assert run.is_server and run.version == 2
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("variables", "settings", "message"),
    [
        *((TORCH_RANK | {name: None}, {}, f"{name} is not set") for name in TORCH_RANK),
        *((slurm_task(0) | {name: None}, {}, f"{name} is not set") for name in ("SLURM_PROCID", "SLURM_JOB_ID")),
        (TORCH_RANK | {"RANK": "first"}, {}, "RANK needs a whole number"),
        (TORCH_RANK | {"MASTER_PORT": 70000}, {}, "MASTER_PORT needs a whole number"),
        (TORCH_RANK | {"RANK": 3}, {}, "RANK is 3 and WORLD_SIZE is 3"),
        (TORCH_RANK, {"workers": 3}, "WORLD_SIZE is 3, .* --workers is 3"),
        (slurm_task(1), {"min_workers": 3}, "SLURM_STEP_NUM_TASKS is 3, .* --min-workers is 3"),
        (TORCH_RANK | {"PARAMSERVER_SERVER": "127.0.0.1"}, {}, "WORLD_SIZE is 3, .* PARAMSERVER_SERVER"),
        (slurm_task(0, nodes=2), {"bind": "127.0.0.1:0"}, "on several machines"),
    ],
)
def test_an_environment_that_is_incomplete_or_contradicted_is_named(join_under, variables, settings, message):
    with pytest.raises(paramserver.Error, match=message):
        join_under(variables, **settings)


def test_a_task_does_not_follow_another_users_file(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name, value in slurm_task(1).items():
        monkeypatch.setenv(name, str(value))
    address = Address("127.0.0.1", 1)
    Slurm().publish(address, TOKEN)
    assert Slurm().look_up(address, 0) == (address, TOKEN)
    someone_else = os.getuid() + 1
    monkeypatch.setattr(os, "getuid", lambda: someone_else)
    with pytest.raises(paramserver.Error, match="another user"):
        Slurm().look_up(address, 0)

"""Debian's Slurm, as a cluster of one node on a private host."""

import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.cases import Momentum, assert_matches_reference
from tests.harness import DEADLINE, ROOT, require, until
from tests.launch import plain_loop
from tests.launch.engines import MIDDLE, Pauses, paused

pytestmark = pytest.mark.slow

CONFIGURATION = """
ClusterName=test
SlurmctldHost={node}({ip})
SlurmUser=root
AuthInfo=socket={home}/munge.socket,cred_expire=5
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
SlurmdParameters=config_overrides
CommunicationParameters=NoAddrCache
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
ProctrackType=proctrack/linuxproc
MpiDefault=none
MailProg=/bin/true
NodeName={node} NodeAddr={ip} CPUs=4
PartitionName=all Nodes=ALL Default=YES State=UP
"""


class Cluster:
    def __init__(self, lab, host, home):
        self._folder, self._host, self._home, self._daemons = lab.folder, host, home, []
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        self._environment = os.environ | {"SLURM_CONF": str(home / "slurm.conf"), "PATH": path}

    def start(self):
        home, node = self._home, os.uname().nodename.partition(".")[0]
        (home / "slurm.conf").write_text(CONFIGURATION.format(home=home, node=node, ip=self._host.ip))
        # No control group is used, but slurmd stops if it cannot tell which version it would use.
        (home / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (home / "spool").mkdir()
        (home / "munge.key").touch(0o600)
        (home / "munge.key").write_bytes(secrets.token_bytes(128))
        files = [f"--{kind}-file={home}/munge.{kind}" for kind in ("key", "pid", "seed")]
        self._daemon("munged", "--foreground", f"--socket={home}/munge.socket", *files)
        until((home / "munge.socket").exists, self.output)
        self._daemon("slurmctld", "-D")
        self._daemon("slurmd", "-D")
        until(lambda: self("sinfo", "--noheader", "--format=%T") == "idle", self.output)

    def _daemon(self, *argv):
        with open(self._folder / f"{argv[0]}.out", "w") as log:
            self._daemons.append(
                subprocess.Popen(self._host.command(*argv), env=self._environment, stdout=log, stderr=log)
            )

    def __call__(self, *argv):
        command = self._host.command(*argv)
        how = {"cwd": self._folder, "env": self._environment, "timeout": DEADLINE}
        return subprocess.check_output(command, text=True, **how).strip()

    def output(self):
        return "\n".join(path.read_text() for path in self._folder.glob("*.out"))

    def wait(self, job, state):
        until(lambda: f"JobState={state}" in self("scontrol", "show", "job", job), self.output)

    def close(self):
        try:
            if len(self._daemons) == 3:
                self("scancel", "--partition=all")
                until(lambda: not self("squeue", "--noheader"), "the jobs to end")
        finally:
            for daemon in reversed(self._daemons):
                daemon.terminate()
                daemon.wait(DEADLINE)


@pytest.fixture
def slurm(lab, lan):
    programs = ("munged", "slurmctld", "slurmd", "sbatch")
    require(all(map(shutil.which, programs)), "needs Debian's slurmctld, slurmd, slurm-client and munge")
    # munged wants every user to be able to reach its socket, and pytest's folders are private.
    with tempfile.TemporaryDirectory() as home:
        os.chmod(home, 0o755)
        cluster = Cluster(lab, lan(1).hosts[0], Path(home))
        try:
            cluster.start()
            yield cluster
        finally:
            cluster.close()


def test_a_requeued_job_resumes(lab, slurm):
    job = slurm("sbatch", "--parsable", ROOT / "deploy" / "train.sbatch", *Pauses.argv())
    paused(lab, 2, slurm.output)
    slurm("scontrol", "requeue", job)
    slurm.wait(job, "PENDING")
    (lab.folder / "go").touch()
    slurm.wait(job, "COMPLETED")
    output = (lab.folder / f"slurm-{job}.out").read_text()
    assert f"epoch 1, version {MIDDLE}." in output
    assert_matches_reference(lab, Pauses)
    assert (lab.folder / "runs" / f"slurm-{job}.0" / "token").read_text().strip() not in output


def test_the_run_outlives_a_task_that_is_killed(lab, slurm):
    job = slurm("sbatch", "--parsable", ROOT / "deploy" / "train.sbatch", *Pauses.argv())
    os.kill(paused(lab, 2, slurm.output)[0], signal.SIGKILL)
    (lab.folder / "go").touch()
    slurm.wait(job, "FAILED")
    assert_matches_reference(lab, Pauses)


def test_a_parallel_script_is_spread_and_with_join_resumes_after_a_requeue(lab, slurm):
    script = plain_loop.write(lab, settings={"shares": "even"}, join={}, pauses=[7])
    job = slurm("sbatch", "--parsable", ROOT / "deploy" / "train.sbatch", script)
    until(lambda: "paused at 7" in slurm.output(), slurm.output)
    slurm("scontrol", "requeue", job)
    slurm.wait(job, "PENDING")
    plain_loop.go(lab, 7)
    slurm.wait(job, "COMPLETED")
    _, resumed = (lab.folder / f"slurm-{job}.out").read_text().split("epoch 2, version 7.")
    assert plain_loop.spread(resumed)[0] == plain_loop.STEPS - 7
    plain_loop.assert_matches_plain_pytorch(lab)


@pytest.mark.parametrize(("command", "joined"), [("python", 0), ("python -m paramserver run --workers 1", 1)])
def test_without_srun_a_job_of_several_tasks_behaves_as_any_machine(lab, slurm, command, joined):
    line = " ".join(map(str, [command, *Momentum.argv()]))
    slurm.wait(slurm("sbatch", "--parsable", "--ntasks=3", f"--wrap={line}"), "COMPLETED")
    assert slurm.output().count(" joined ") == joined
    assert_matches_reference(lab, Momentum)

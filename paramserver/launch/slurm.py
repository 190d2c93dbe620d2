"""Slurm's srun. It has no store, so the tasks meet through a private file in the working folder, which they share."""

import contextlib
import os
import tempfile
import time
from pathlib import Path

import psutil

from paramserver.launch.launcher import Launcher
from paramserver.protocol.errors import Error
from paramserver.protocol.transport import interfaces
from paramserver.protocol.transport.addresses import Address, server_address


def _typed_into_shell() -> bool:
    """Under `srun --pty bash`, only one task runs what is typed.

    The tasks of an srun typed there inherit SLURM_PTY_PORT, but not the terminal.
    """
    if "SLURM_PTY_PORT" not in os.environ or os.environ.get("SLURM_TASK_PID") == str(os.getpid()):
        return False
    return psutil.Process().terminal() is not None


class Slurm(Launcher):
    name, rank_variable, size_variable = "srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"
    counts = ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "SLURM_NTASKS_PER_NODE", "SLURM_NNODES", "PMI_SIZE")

    @staticmethod
    def present() -> bool:
        # A batch script has SLURM_NTASKS and SLURM_PROCID too.
        return bool(os.environ.get("SLURM_STEP_NUM_TASKS")) and not _typed_into_shell()

    def __init__(self) -> None:
        super().__init__()
        self._step = f"slurm-{self.number('SLURM_JOB_ID')}.{self.number('SLURM_STEP_ID')}"
        restarts = self.number("SLURM_RESTART_COUNT") if "SLURM_RESTART_COUNT" in os.environ else 0
        self._file = Path(f".paramserver-{self._step}.{restarts}").absolute()

    def on_one_machine(self) -> bool:
        return self.number("SLURM_STEP_NUM_NODES") == 1

    def threads(self) -> int | None:
        if "SLURM_CPUS_PER_TASK" in os.environ and not os.environ.get("OMP_NUM_THREADS"):
            return self.number("SLURM_CPUS_PER_TASK", least=1)
        return None

    def run_dir(self, argv: list[str]) -> Path:
        return Path("runs", self._step).absolute()

    def publish(self, server: Address, token: str) -> None:
        if not (found := interfaces.reachable_at(server)):
            raise Error(
                "This node has no address that the other tasks could reach. Give the script one, as bind='HOST:0'."
            )
        try:
            # Only its owner can read a temporary file.
            with tempfile.NamedTemporaryFile(dir=self._file.parent, prefix=self._file.name, delete=False) as draft:
                draft.write(f"{found[0]} {token}".encode())
            os.replace(draft.name, self._file)
        except OSError as error:
            raise Error(
                f"Cannot write {self._file} ({error.strerror}). Start srun in a folder of yours that every node shares."
            ) from None

    def withdraw(self) -> None:
        self._file.unlink(missing_ok=True)

    def look_up(self, bind: Address, wait: float) -> tuple[Address, str]:
        deadline = time.perf_counter() + wait
        while True:
            with contextlib.suppress(FileNotFoundError):
                # Opening the folder makes NFS forget that the file was absent.
                os.scandir(self._file.parent).close()
                if self._file.lstat().st_uid != os.getuid():
                    raise Error(
                        f"{self._file} belongs to another user. Start srun in a folder that only you can write."
                    )
                address, _, token = self._file.read_text("utf-8").partition(" ")
                return server_address(address), token
            if time.perf_counter() > deadline:
                raise Error(
                    f"Task 0 did not write {self._file} within {wait:g} s. Look at its output, and start srun in a "
                    "folder that every node shares."
                )
            time.sleep(0.2)

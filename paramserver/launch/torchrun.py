"""torchrun, and whatever else sets its variables. The ranks meet in its key-value store."""

import os
import re
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from paramserver.checkpoint.run_directory import new_path
from paramserver.launch.launcher import Launcher
from paramserver.protocol.errors import Error
from paramserver.protocol.transport.addresses import Address

_SERVER, _RUN_DIR = "paramserver/server", "paramserver/run_dir"


class Torchrun(Launcher):
    name, rank_variable, size_variable = "torchrun", "RANK", "WORLD_SIZE"
    counts = ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE")
    is_private = False
    _store: Any

    @staticmethod
    def present() -> bool:
        # RANK alone may well be the script's own, such as the rank of an adapter.
        if os.environ.get("NODE_RANK") and os.environ.get("LOCAL_RANK") and not os.environ.get("RANK"):
            # A process that Lightning has started for a further GPU.
            return False
        return bool(os.environ.get("WORLD_SIZE") or (os.environ.get("RANK") and os.environ.get("MASTER_ADDR")))

    def on_one_machine(self) -> bool:
        return os.environ.get("LOCAL_WORLD_SIZE") == str(self.size) or Address(self.text("MASTER_ADDR"), 0).loopback

    def _open_store(self, wait: float) -> None:
        # Some builds of torch lack it, and need it for nothing else.
        from torch.distributed.rendezvous import rendezvous

        master = Address(self.text("MASTER_ADDR"), self.number("MASTER_PORT", least=1, most=65535))
        try:
            self._store, _, _ = next(rendezvous("env://", timeout=timedelta(seconds=max(wait, 1))))
        except dist.DistError as error:
            raise Error(
                f"The ranks did not meet at {master} ({str(error).splitlines()[0]}). Check MASTER_ADDR, MASTER_PORT "
                "and WORLD_SIZE on every machine."
            ) from None

    def port(self, wait: float) -> int:
        # The store outlives a restart, and a worker may read it before this server has written. So keep the port.
        self._open_store(wait)
        return self._published()[0] if self._store.check([_SERVER]) else 0

    def run_dir(self, argv: list[str]) -> Path:
        # Anyone may have written there, so it holds a name and no path.
        name = self._store.compare_set(_RUN_DIR, "", (new := new_path()).name).decode(errors="replace")
        return (new.with_name(name) if re.fullmatch(r"[0-9a-f-]{1,64}", name) else new).absolute()

    def publish(self, server: Address, token: str) -> None:
        self._store.set(_SERVER, f"{server.port} {token}")

    def _published(self) -> tuple[int, str]:
        port, _, token = self._store.get(_SERVER).decode().partition(" ")
        return int(port), token

    def look_up(self, bind: Address, wait: float) -> tuple[Address, str]:
        deadline = time.perf_counter() + wait
        self._open_store(wait)
        try:
            # Polled, since a signal cannot interrupt the store's own wait.
            while not self._store.check([_SERVER]):
                if time.perf_counter() > deadline:
                    raise Error(f"Rank 0 did not start its server within {wait:g} s. Look at its output.")
                time.sleep(0.05)
            port, token = self._published()
        except dist.DistError:
            raise Error("Rank 0 ended before it started its server. Look at its output.") from None
        return Address(self.text("MASTER_ADDR") if bind.wildcard else bind.host, port), token

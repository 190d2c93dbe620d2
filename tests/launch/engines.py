"""Jobs that meet trouble in the middle of their second epoch, for the tests of engines."""

import contextlib
import os
import signal
from pathlib import Path

from tests.cases import AdamW
from tests.harness import until

MIDDLE = 7


class OneWorkerDies(AdamW):
    def backward(self, batch):
        if self.run and self.run.version == MIDDLE:
            with contextlib.suppress(FileExistsError):
                Path("died").touch(exist_ok=False)
                os.kill(os.getpid(), signal.SIGKILL)
        return super().backward(batch)


class Pauses(AdamW):
    """Each worker that reaches the middle leaves a file `paused-PID`, and goes on once there is a file `go`."""

    def backward(self, batch):
        if self.run and self.run.version == MIDDLE and not Path("go").exists():
            Path(f"paused-{os.getpid()}").touch()
            until(Path("go").exists, "the test to let the job go on")
        return super().backward(batch)


def paused(lab, count, explain):
    """The process ids of the workers of a `Pauses` job, once `count` have paused."""
    until(lambda: len(list(lab.folder.glob("paused-*"))) >= count, lambda: f"{count} workers to pause:\n{explain()}")
    return [int(path.name.removeprefix("paused-")) for path in lab.folder.glob("paused-*")]

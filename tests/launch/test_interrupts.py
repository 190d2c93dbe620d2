"""A signal stops the script, wherever it lands."""

import signal

import pytest

from tests.harness import until

SWALLOWED = """
    import os, signal, sys, time
    from paramserver.launch.interrupts import Interrupts

    def stop():
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(60)

    class Dropped:
        def __del__(self):
            stop()

    Interrupts(active=True)
    if sys.argv[1] == "__del__":
        Dropped()
    else:
        os.register_at_fork(after_in_parent=stop)
        os.fork() or os._exit(0)
    time.sleep(60)
"""


@pytest.mark.parametrize("place", ["__del__", "fork hook"])
def test_a_signal_that_lands_where_python_drops_exceptions_still_stops_the_script(lab, place):
    process = lab.start("python", lab.script(SWALLOWED), place)
    assert (process.wait(30), process.output) == (128 + signal.SIGTERM, "")


LOADS_IN_A_PROCESS = """
    import torch, paramserver
    model = torch.nn.Linear(2, 1)
    loader = torch.utils.data.DataLoader(torch.ones(4, 2), 4, num_workers=1)
    run = paramserver.join(model, torch.optim.SGD(model.parameters(), 0.0))
    for epoch in run.epochs(None):
        for x in run.batches(loader):
            (loss := model(x).mean()).backward()
            run.step(loss)
            print("stepped")
"""


def test_workers_that_keep_starting_a_loaders_process_stop_at_sigterm(lab):
    script = lab.script(LOADS_IN_A_PROCESS)
    server = lab.server(script)
    for steps in range(1, 5):
        worker = lab.worker(server, script)
        until(lambda: worker.output.count("stepped") >= steps, "steps")  # noqa: B023
        worker.signal(signal.SIGTERM)
        assert worker.wait(30) == 128 + signal.SIGTERM, worker.output

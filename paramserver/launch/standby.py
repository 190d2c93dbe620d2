"""`paramserver worker --trust KEY`: a worker with no script."""

import logging
import os

from paramserver.launch import context, trust
from paramserver.monitor import console
from paramserver.protocol.errors import ServerStopped
from paramserver.settings import Settings


def work(settings: Settings) -> int:
    import torch

    from paramserver.worker.calls import CallWorker

    is_child = os.environ.pop(context.CHILD, None) is not None
    if is_child:
        context.end_with_parent()
    console.show_log(logging.WARNING if is_child else logging.INFO)
    server = settings.server
    assert server and settings.trust
    keys, device = trust.worker_keys(settings.trust), torch.device("cpu")
    worker = CallWorker(
        lambda: server, keys, name=settings.name, wait=settings.wait, threads=settings.threads, device=device
    )
    try:
        worker.serve()
    except ServerStopped:
        if not is_child:
            raise
    return 0

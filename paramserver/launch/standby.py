"""`paramserver worker --trust KEY`: a worker with no script, which stays for run after run."""

import logging
import math
import os
from dataclasses import replace

from paramserver.launch import context, standby_child
from paramserver.launch.discovery import Lookout
from paramserver.launch.interrupts import Interrupts, Terminated
from paramserver.launch.supervisor import Supervisor
from paramserver.monitor import console
from paramserver.protocol import system
from paramserver.protocol.errors import ServerStopped
from paramserver.protocol.transport.addresses import Address
from paramserver.protocol.transport.keys import Keys
from paramserver.settings import Settings

log = logging.getLogger("paramserver")


def work(settings: Settings, *, waits_for_ever: bool) -> int:
    orders = os.environ.pop(standby_child.SUPERVISED, None)
    of_a_server = os.environ.pop(context.CHILD, None) is not None and orders is None
    # A server speaks for the workers that it started.
    console.show_log(logging.WARNING if of_a_server else logging.INFO)
    if not of_a_server:
        system.give_way()
    if not (of_a_server or orders):
        log.warning(
            "This worker runs whatever code the server that owns this KEY sends, as your user, until %s.",
            "its run ends" if settings.once else "you stop it",
        )
    interrupts = Interrupts(active=True, as_keyboard_interrupt=True)
    try:
        if orders:
            return standby_child.serve(settings, orders)
        if settings.once:
            return _serve_once(settings, of_a_server=of_a_server)
        lookout = Lookout(Keys.from_key(str(settings.trust)), settings.server)
        return Supervisor(settings, math.inf if waits_for_ever else settings.wait, lookout).stay()
    except KeyboardInterrupt:
        if interrupts.terminated:
            raise Terminated from None
        raise
    finally:
        interrupts.release()


def _serve_once(settings: Settings, *, of_a_server: bool) -> int:
    if of_a_server:
        context.end_with_parent()
    from paramserver.launch import one_run

    device = one_run.device_for(settings.device)
    one_run.warm_up()

    def serve_here(server: Address, standby: bytes) -> int:
        one_run.serve(replace(settings, server=server), device, standby=standby)
        return 0

    if not of_a_server:
        log.info("Ready to compute on %s.", device)
        return Supervisor(settings, settings.wait, None).once(serve_here)
    try:
        one_run.serve(replace(settings, cache=0), device)
    except ServerStopped:
        return 1
    return 0

"""Finding the server with only the token."""

import re
import subprocess

import pytest

from tests.harness import TOKEN
from tests.monitor.observing import WATCHED, ask, stop

LISTENER = """
    import sys, threading, zeroconf
    from paramserver.launch.discovery import SERVICE

    def heard(zeroconf, name, **_):
        info = zeroconf.get_service_info(SERVICE, name)
        info and print("heard", info.port, info.name, info.server, info.parsed_addresses(), info.properties, flush=True)

    zeroconf.ServiceBrowser(zeroconf.Zeroconf([sys.argv[1]]), SERVICE, [heard])
    print("listening")
    threading.Event().wait()
"""


def test_a_worker_with_only_the_token_waits_for_its_own_server_and_trains(lab, lan):
    ours, theirs, here = lan(3).hosts
    script = [WATCHED, "--epochs", 1]
    worker = lab.start("paramserver", "worker", "--token", TOKEN, *script, host=here)
    lost = ask(lab, "status", None, host=here)
    worker.wait_for("multicast may be blocked.*--server HOST:PORT")
    assert re.search("multicast may be blocked.*--server HOST:PORT", lost.fail())
    other = lab.start("paramserver", "server", "--token", "theirs", *script, host=theirs)
    other.wait_for("Waiting for workers")
    assert f"the one at {theirs.ip}:5555 does not accept this token" in ask(lab, "check", None, host=here).fail()
    worker.wait_for("Still looking: .*does not accept this token")
    assert "Waiting for workers" in ask(lab, "status", None, token="theirs", host=here).finish()
    server = lab.server(*script, bind=":6000", host=ours)
    assert "epoch 0 done" in server.finish()
    assert f"Joined the run at {ours.ip}:6000" in worker.finish()
    assert "joined" not in other.output


@pytest.mark.slow
def test_a_worker_follows_a_restarted_server_to_another_machine(lab, lan):
    first, second, here = lan(3).hosts
    server = lab.server(WATCHED, options=["--run-dir", "run"], host=first)
    worker = lab.start("paramserver", "worker", "--token", TOKEN, WATCHED, host=here)
    server.wait_for("epoch 1 done")
    server.kill()
    server = lab.server(WATCHED, options=["--run-dir", "run"], host=second)
    worker.wait_for(f"Joined the run at {second.ip}")
    stop(lab, server, worker)


def test_an_announcement_holds_nothing_of_the_token_and_loopback_makes_none(lab, lan):
    here, there = lan(2).hosts
    listener = lab.start("python", lab.script(LISTENER, "listen.py"), here.ip, host=here)
    listener.wait_for("listening")
    lab.server(WATCHED, bind="127.0.0.1:6000", host=there).wait_for("Waiting for workers")
    for port in (6001, 6002):
        lab.server(WATCHED, bind=f":{port}", host=there)
    first, second = (listener.wait_for(rf"heard {port} (\S+) (\S+) (.*)").groups() for port in (6001, 6002))
    # The two have one token, so whatever came from it would be the same in both.
    assert first[0] != second[0] and first[1] != second[1]
    assert first[2] == second[2] == f"{[there.ip]} {{}}"
    assert "heard 6000" not in listener.output


IN_AN_EVENT_LOOP = """
    import asyncio, time
    from paramserver.launch.discovery import Announcement
    from paramserver.protocol.transport.addresses import Address

    async def cell():
        Announcement(Address("0.0.0.0", 6003))
        time.sleep(120)

    asyncio.run(cell())
"""


def test_a_server_in_a_busy_event_loop_is_announced_and_again_when_its_address_changes(lab, lan):
    here, there = lan(2).hosts
    listener = lab.start("python", lab.script(LISTENER, "listen.py"), here.ip, host=here)
    listener.wait_for("listening")
    server = lab.start("python", lab.script(IN_AN_EVENT_LOOP), host=there)
    listener.wait_for(rf"heard 6003 .*'{there.ip}'", timeout=30)
    for change in (f"del {there.ip}/24", "add 10.77.0.99/24"):
        subprocess.run(there.command("ip", "addr", *change.split(), "dev", "eth0"), check=True, timeout=30)
    listener.wait_for(r"heard 6003 .*\['10.77.0.99'\]", timeout=30)
    assert "Traceback" not in server.output

"""A real kernel, whose cells run inside an asyncio loop, on a host of a LAN."""

from jupyter_client import BlockingKernelClient
from jupyter_client.connect import write_connection_file

from tests.harness import DEADLINE, TOKEN

KERNEL = "from ipykernel.kernelapp import launch_new_instance; launch_new_instance()"
CELL = """
import torch, paramserver
model = torch.nn.Linear(4, 1)
validation = torch.utils.data.DataLoader(torch.randn(8, 4), 4, num_workers=1, persistent_workers=True)
with paramserver.join(model, torch.optim.SGD(model.parameters(), lr=0.1), **SETTINGS) as run:
    for epoch in run.epochs(1):
        for _ in run.steps(3):
            model(torch.ones(4)).sum().backward()
            run.step(0.0)
        if run.is_server:
            KEPT.append((validation, list(validation)))
assert run.version == 3
"""


def test_a_cell_is_found_by_discovery_and_again_while_its_loaders_processes_live(lab, lan):
    here, there = lan(2).hosts
    # Sockets that are files reach into the kernel's host.
    file, _ = write_connection_file(str(lab.folder / "kernel.json"), ip=str(lab.folder / "k"), transport="ipc")
    kernel = lab.start("python", lab.script(KERNEL, "kernel.py"), "-f", file, host=there)
    client = BlockingKernelClient(connection_file=file)
    client.load_connection_file()
    client.start_channels(hb=False)
    try:
        client.wait_for_ready(DEADLINE)
        client.execute(f"SETTINGS, KEPT = dict(role='server', token={TOKEN!r}), []", reply=True, timeout=DEADLINE)
        for _ in range(2):
            cell = client.execute(CELL)
            script = lab.script(f"SETTINGS = {{}}{CELL}")
            worker = lab.start("paramserver", "worker", "--token", TOKEN, script, host=here)
            while (reply := client.get_shell_msg(timeout=DEADLINE))["parent_header"]["msg_id"] != cell:
                pass
            assert reply["content"]["status"] == "ok", (reply["content"], kernel.output)
            assert f"Joined the run at {there.ip}:5555" in worker.finish()
    finally:
        client.stop_channels()

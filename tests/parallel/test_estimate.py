"""`paramserver estimate`, on scripts whose models sleep, so that the answer does not depend on the computer."""

import importlib.util
import re

import pytest

from tests.parallel.test_with_workers import ENVIRONMENT

SCRIPT = """
    import socket, sys, time
    import torch, zmq
    from torch import nn
    import paramserver, paramserver.parallel.startup

    socket.socket = zmq.Context = None

    class Sleeping(nn.Linear):
        def forward(self, x):
            time.sleep({pace} * len(x))
            return super().forward(x)

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.table = Sleeping(4, 4), nn.Embedding({rows}, 4)

        def forward(self, x):
            return {output}

    model = paramserver.parallel(Net())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    try:
        for step in range({steps}):
            time.sleep({loading})
            model(torch.randn(16, 4)).square().mean().backward()
            optimizer.step()
    finally:
        torch.save(model.state_dict(), "model.pt")
"""


def estimate(lab, *, pace=0.03, rows=1, output="self.body(x)", steps=4, loading=0):
    script = lab.script(SCRIPT.format(pace=pace, rows=rows, output=output, steps=steps, loading=loading))
    return lab.start("paramserver", "estimate", script)


def gains(output):
    rows = re.findall(r"^  (Wi-Fi|1 Gbit|10 Gbit) +(\S+) +(\S+) +(\S+)$", output, re.MULTILINE)
    return {link: [1.0 if cell == "no" else float(cell) for cell in cells] for link, *cells in rows}


def test_a_yes_that_needs_no_socket_and_leaves_no_file(lab):
    output = estimate(lab, steps=10**6).finish()
    assert "Running the first steps" in output and "Net would be spread whole" in output and "Yes: " in output
    assert list(found := gains(output)) == ["Wi-Fi", "1 Gbit", "10 Gbit"]
    assert all(1.1 < one < 2 and one < three < 4 and three < seven < 8 for one, three, seven in found.values())
    assert {each.name for each in lab.folder.iterdir()} == {"train.py", "process-0.log"}


def test_what_the_script_overwrites_or_deletes_is_put_back(lab):
    earlier = ["model.pt", "log.txt", "old/checkpoint/weights", "moved.json", "model.safetensors", "gone"]
    for name in earlier:
        (lab.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (lab.folder / name).write_text(name)
    damage = """
    import os, shutil, safetensors.torch
    log = open("log.txt", "w")
    shutil.rmtree("old"), os.replace("moved.json", "new.json"), os.remove("gone")
    safetensors.torch.save_file({"x": torch.ones(1)}, "model.safetensors"), torch.save(1, "model.pt")
    class Sleeping"""
    if not importlib.util.find_spec("safetensors"):
        # The portable tests do without it, since Wine cannot load it.
        damage = re.sub(r", safetensors.torch|safetensors.torch.save_file.*?\"\), ", "", damage)
    for steps in (3, 10**6):
        text = SCRIPT.format(pace=0.002, rows=1, output="self.body(x)", steps=steps, loading=0)
        script = lab.script(text.replace("\n    class Sleeping", damage))
        assert "That is undone" in lab.start("paramserver", "estimate", script).finish()
        assert [(lab.folder / name).read_text() for name in earlier] == earlier
    assert not list(lab.folder.glob("before-estimate*"))


def test_a_file_that_cannot_be_put_back_is_kept_and_holds_up_no_other(lab):
    for name in ("blocked", "model.pt"):
        (lab.folder / name).write_text(name)
    damage = (
        '\n    import os\n    os.remove("blocked"), os.mkdir("blocked"), torch.save(1, "model.pt")\n    class Sleeping'
    )
    text = SCRIPT.format(pace=0.002, rows=1, output="self.body(x)", steps=3, loading=0)
    output = lab.start("paramserver", "estimate", lab.script(text.replace("\n    class Sleeping", damage))).finish()
    [kept] = lab.folder.glob("before-estimate*/*")
    assert (kept.read_text(), (lab.folder / "model.pt").read_text()) == ("blocked", "model.pt")
    assert "cannot be undone" in output and kept.name in output


def test_a_script_that_trains_in_another_thread(lab):
    script = lab.script("""
        import threading, torch, paramserver
        from tests.parallel.comparing import batches, mlp, train
        threading.Thread(target=lambda: train(paramserver.parallel(mlp()), data=batches(50))).start()
        threading.Event().wait(60)
    """)
    assert "No: " in lab.start("paramserver", "estimate", script, env=ENVIRONMENT).finish()


def test_the_part_is_named_where_the_whole_cannot_be_cut(lab):
    output = estimate(lab, output="self.body(x).roll(1, 0)").finish()
    assert "in part: Net.body" in output and "because `roll`" in output and "Yes: " in output


def test_a_no_names_what_would_change_it(lab):
    output = estimate(lab, pace=0.008, loading=1).finish()
    assert "No: " in output and "most is more loader processes" in output and gains(output)["1 Gbit"][0] == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("print('hello')", "ended without calling paramserver.parallel"),
        ("while True: optimizer.step()", "took 10 steps without calling paramserver.parallel"),
        ("paramserver.join(model, optimizer)", "is for scripts that call parallel()"),
        ("paramserver.parallel(model)", "ended without calling what it gave to parallel()"),
        ("paramserver.parallel(model)(torch.ones(4, 2))", "ended after 0 steps"),
        ("paramserver.parallel(model)\nwhile True: optimizer.step()", "never called what it gave to parallel()"),
    ],
)
def test_a_script_that_gives_no_estimate_is_told_why(lab, text, message):
    start = (
        "import torch, paramserver\nmodel = torch.nn.Linear(2, 2)\noptimizer = torch.optim.SGD(model.parameters())\n"
    )
    assert message in lab.start("paramserver", "estimate", lab.script(start + text)).fail()


def test_a_script_that_raises_shows_its_own_traceback(lab):
    process = estimate(lab, output="self.body(x) @ x")
    assert process.wait() == 1 and "cannot be multiplied" in process.output
    assert "There is no estimate, because train.py failed" in process.output

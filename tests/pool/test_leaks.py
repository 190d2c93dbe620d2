"""What must not reach a worker, a log or a launcher's store under default options."""

import importlib
import logging.handlers
import stat
import sys
import textwrap
from types import SimpleNamespace

import pytest
import torch

from paramserver.launch import invitation
from paramserver.launch.trust import ServerKey, key_file
from paramserver.monitor import console
from paramserver.shares import pickling
from tests.harness import TOKEN
from tests.launch import plain_loop
from tests.launch.test_ranks import TORCH_RANK
from tests.monitor.observing import WATCHED

SECRET = "sk-not-for-workers"
CONFIG = f"""
    import os
    from os import environ
    __version__ = "1.0"
    API_KEY, SCALE, RATE_small, EVERYTHING = "{SECRET}", 2.0, 3.0, dict(os.environ)

    def upload():
        return API_KEY

    def shifted(x):
        return x + SCALE
"""


@pytest.fixture
def sent(engine, tmp_path, monkeypatch):
    """Given the body of a function of x, returns what workers were sent, once its result is checked."""
    monkeypatch.setenv("A_PASSWORD", SECRET)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "leaky_config.py").write_text(textwrap.dedent(CONFIG))
    pickles = []
    for name in ("target", "request"):
        real = getattr(pickling, name)
        monkeypatch.setattr(
            pickling, name, lambda *a, real=real, **k: pickles.append((made := real(*a, **k))[0]) or made
        )

    def run(body, *arguments):
        (tmp_path / "leaky_model.py").write_text(
            f"import os, leaky_config as config\ndef forward(x, *more):\n    {body}"
        )
        forward, x = importlib.import_module("leaky_model").forward, torch.randn(12, 3)
        given = [importlib.import_module("leaky_config") if each == "config" else each for each in arguments]
        torch.testing.assert_close(engine.parallel(forward)(x, *given), forward(x, *given))
        return b"".join(pickles)

    yield run
    for name in ("leaky_model", "leaky_config"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    "body",
    [
        "return x * config.SCALE",
        "return config.shifted(x) * getattr(config, 'RATE_small')",
        "from leaky_config import SCALE; return x * SCALE",
        "return x * more[0].SCALE",
        "return x * len(getattr(config, '__version__', ''))",
        "return x * len(config.environ.get('NO_SUCH_VARIABLE', 'ab'))",
    ],
)
def test_only_what_the_target_uses_of_a_module_travels(engine, sent, body):
    assert SECRET.encode() not in sent(body, "config") and engine.records == [None]


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ("return x * getattr(config, 'RATE_' + more[0], 1.0)", "RATE_small by a name that it computes"),
        ("return x * len(os.environ.copy())", "reads the whole environment"),
        ("return x * len(config.EVERYTHING)", "a copy of the whole environment"),
    ],
)
def test_what_would_need_more_stays_on_the_server(engine, sent, body, said):
    assert SECRET.encode() not in sent(body, "small") and said in f"{engine.records} {engine.aside}"


def test_a_log_that_is_passed_on_may_be_kept_though_the_script_runs_in_a_terminal(monkeypatch):
    monkeypatch.setattr(sys, "stderr", SimpleNamespace(isatty=lambda: True))
    monkeypatch.setattr(invitation, "log", log := logging.Logger("of this test"))
    log.propagate, log.handlers = False, [console._Stderr(), logging.NullHandler()]
    assert not invitation.may_be_kept()
    log.addHandler(logging.handlers.QueueHandler(None))
    assert invitation.may_be_kept()


def test_a_module_of_the_scripts_package_that_forward_imports_travels(lab):
    (lab.folder / "mine").mkdir()
    lab.script("def forward(x):\n    from .ops import twice\n    return twice(x)", "mine/__init__.py")
    lab.script("def twice(x):\n    return 2 * x", "mine/ops.py")
    script = lab.script("""
        import torch, mine, paramserver
        target = paramserver.parallel(mine.forward)
        assert mine.forward(torch.ones(4)).tolist() == target(torch.ones(4)).tolist() == [2] * 4
    """)
    assert "1 of 1 call spread" in lab.spread(script, workers=1)[0].output


def test_a_key_in_a_log_admits_to_that_run_only_and_one_on_a_terminal_lasts(lab):
    script, lasting = plain_loop.write(lab, pauses=[0]), lab.key()
    first, second = (lab.parallel_server(script) for _ in range(2))
    for server, key, status in [(first, first.key, 0), (first, lasting, 0), (second, first.key, 1)]:
        assert lab.start("paramserver", "status", "--server", server.address, "--trust", key).wait() == status
    assert lasting not in first.output and "for this run only" in first.output
    lab.script("import runpy, sys\nsys.stderr.isatty = lambda: True\nrunpy.run_path('train.py')", "terminal.py")
    assert lab.parallel_server("terminal.py").key == lasting


def test_a_token_that_the_user_chose_stays_out_of_a_log(lab):
    server = lab.server(WATCHED)
    server.wait_for("--token TOKEN (?s:.*)the one that you gave")
    assert TOKEN not in server.output


def test_a_key_file_that_others_can_read_is_mended(monkeypatch, tmp_path, said):
    monkeypatch.setenv("PARAMSERVER_KEY_FILE", str(tmp_path / "key"))
    key = ServerKey.of_user()
    key_file().chmod(0o644)
    assert ServerKey.of_user() == key and stat.S_IMODE(key_file().stat().st_mode) == 0o600
    assert "paramserver key --new" in said[0]


READS_THE_STORE = """
    import datetime, torch.distributed as dist
    store = dist.TCPStore("127.0.0.1", 29500, is_master=False, timeout=datetime.timedelta(seconds=60))
    store.wait(["paramserver/server"])
    print("it holds", store.get("paramserver/server").split())
"""


def test_torchruns_store_holds_no_key_and_a_node_with_another_key_is_told_the_step(lab, lan):
    (host,), script, ranks = lan(1).hosts, plain_loop.write(lab), TORCH_RANK | {"WORLD_SIZE": 2}
    lab.start("python", script, env=ranks, host=host)
    elsewhere = {"RANK": 1, "PARAMSERVER_KEY_FILE": lab.folder / "another-node" / "key"}
    assert (
        "set PARAMSERVER_TRUST to that on every node"
        in lab.start("python", script, env=ranks | elsewhere, host=host).fail()
    )
    lab.start("python", lab.script(READS_THE_STORE, "reads.py"), host=host).wait_for(r"it holds \[b'\d+'\]")


@pytest.mark.parametrize(
    ("origin", "said"),
    [
        (
            {"url": "file:///home/a/my%20clone", "dir_info": {}},
            'copy my clone there and run: uv tool install "./my clone"',
        ),
        ({"url": "file:///tmp/paramserver-1-py3-none-any.whl"}, "uv tool install ./paramserver-1-py3-none-any.whl"),
        (
            {"url": "https://me:secret@example.invalid/ps.git", "vcs_info": {}},
            "install git+https://example.invalid/ps.git",
        ),
    ],
)
def test_the_invitation_says_how_to_install_from_where_the_server_did(monkeypatch, origin, said):
    monkeypatch.setattr(invitation.wheels, "origin", lambda _: origin)
    assert said in invitation.how_to_install()


def test_check_says_what_it_can_without_a_run(lab, lan):
    command = ["paramserver", "check", "--server", "127.0.0.1", "--trust", lab.key()]
    assert "Not yet. This machine reaches that one" in lab.start(*command, host=lan(1).hosts[0]).fail()

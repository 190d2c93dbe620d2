"""KEY: where it is kept, how it may be pasted, whom it admits, and whose code a worker runs."""

import base64
import contextlib
import os
import pickle
import secrets
import shlex
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
import zmq
from zmq.utils import z85

from paramserver.launch import cli
from paramserver.launch.trust import ServerKey, key_file
from paramserver.protocol import messages
from paramserver.protocol.errors import UsageError
from paramserver.protocol.release import PYTHON
from paramserver.protocol.tensors import buckets, bundle
from paramserver.protocol.transport import sockets
from paramserver.protocol.transport.addresses import bind_address
from paramserver.protocol.transport.keys import Keys, clean_key
from paramserver.protocol.transport.transfers import Channel
from tests.cases import Momentum
from tests.harness import DEADLINE, TOKEN, until
from tests.launch import plain_loop
from tests.launch.plain_loop import STEPS, assert_matches_plain_pytorch, go, spread

KEY = ServerKey(bytes(range(32)), bytes(range(16))).text


@pytest.fixture
def key_command(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("PARAMSERVER_KEY_FILE", str(tmp_path / "folder" / "private-key"))

    def key(*options, status=0):
        assert cli.main(["key", *options]) == status
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return key


def test_the_key_lasts_until_it_is_replaced_and_only_its_owner_can_read_it(key_command):
    first = key_command()
    assert key_command() == first == f"{clean_key(first)}\n"
    second = key_command("--new")
    assert key_command() == second
    old, new = Keys.from_key(first), Keys.from_key(second)
    assert old.server_public != new.server_public and old.worker_public != new.worker_public
    assert [stat.S_IMODE(path.stat().st_mode) for path in (key_file(), key_file().parent)] == [0o600, 0o700]
    assert ServerKey.of_user().private not in base64.b32decode(second.strip(), casefold=True)


def test_servers_that_start_together_make_one_key(key_command):
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda _: ServerKey.of_user().text, range(8)))) == 1


def test_the_key_file_is_in_the_users_own_data(monkeypatch, tmp_path):
    monkeypatch.delenv("PARAMSERVER_KEY_FILE")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    assert key_file() == tmp_path / "paramserver" / "private-key"


def test_a_key_file_that_is_damaged_or_cannot_be_made_is_named(key_command, monkeypatch):
    key_command()
    key_file().write_bytes(damaged := key_file().read_bytes()[:-9] + b"\xff")
    assert "paramserver key --new" in key_command(status=1)
    assert key_file().read_bytes() == damaged
    monkeypatch.setenv("PARAMSERVER_KEY_FILE", str(key_file() / "below-a-file"))
    assert "Set PARAMSERVER_KEY_FILE" in key_command(status=1)


@pytest.mark.parametrize(
    "pasted",
    [
        f" {KEY}\r\n",
        KEY.upper(),
        f"\u201c{KEY}\u201d",
        f"\ufeff{KEY}\u200b",
        f"{KEY[:50]}\n  {KEY[50:]}",
        f"--trust {KEY}.",
    ],
)
def test_a_key_works_as_it_was_pasted(pasted):
    assert clean_key(pasted) == KEY


def test_every_mistyped_character_of_a_key_is_noticed():
    for place, right in enumerate(KEY):
        with pytest.raises(UsageError, match="mistyped"):
            clean_key(KEY[:place] + ("a" if right != "a" else "b") + KEY[place + 1 :])


@pytest.mark.parametrize(
    ("line", "said"),
    [
        (f"worker --trust {KEY[:-3]}", "it has 77 characters, and a KEY has 80"),
        (f"worker --trust {KEY[:-1]}0", "a character other than"),
        ("worker --trust ' '", "it has 0 characters"),
        (f"status --trust {TOKEN}", "A token goes with --token"),
        ("worker", "paramserver worker --trust KEY"),
        (f"worker --token {KEY}", "never a token"),
        (f"worker --trust {KEY} train.py", "leave the script out"),
        (f"worker --trust {KEY} --max-share 2", "parallel(..., max_share=N)"),
        (f"worker --token {TOKEN} --device cpu train.py", "--device is for a worker with no script"),
        (f"worker --token {TOKEN} --once train.py", "--once is for a worker with no script"),
        (f"server --trust {KEY} train.py", "--trust is an option of `paramserver worker`"),
    ],
)
def test_a_mistake_gets_one_message_that_keeps_the_secret(capsys, line, said):
    assert cli.main(shlex.split(line)) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert said in message and KEY[-20:-3] not in message


OTHER_PYTHON = """
    import sys
    from paramserver.launch import cli
    from paramserver.launch import environments, supervisor
    from paramserver.shares import requirements
    environments.PYTHON = supervisor.PYTHON = requirements.PYTHON = "3.99"
    sys.exit(cli.main(sys.argv[1:]))
"""


def error_of(process):
    (error,) = [line for line in process.fail().splitlines() if "error" in line]
    return error


def test_whoever_does_not_fit_is_told_why_and_the_run_goes_on(lab):
    script = plain_loop.write(lab, pauses=[1])
    replaced = lab.start("paramserver", "key").finish().strip()
    lab.start("paramserver", "key", "--new").finish()
    server, joiner = lab.parallel_server(script), lab.server(*Momentum.argv())
    here, there = ["--server", server.address], ["--server", joiner.address]
    for argv, said in [
        (
            ["worker", *here, "--trust", replaced],
            "does not accept this KEY. It is another server's, has been replaced",
        ),
        (["worker", *here, "--token", server.key, *Momentum.argv()], f"worker --server {server.address} --trust KEY"),
        (["status", *here, "--token", TOKEN], "takes a KEY and no token"),
        (["worker", *there, "--trust", server.key], f"worker --server {joiner.address} --token TOKEN SCRIPT"),
        (["worker", *here, "--trust", server.key, "--once", "--device", "cuda:99"], "It finds: cpu"),
    ]:
        assert said in error_of(lab.start("paramserver", *argv))
    other = ["python", lab.script(OTHER_PYTHON, "other.py")]
    refusing = lab.start(*other, "worker", "--once", "--no-install", *here, "--trust", server.key)
    assert f"has Python 3.99 and the server has Python {PYTHON}" in error_of(refusing)
    checked = lab.start(*other, "check", *here, "--trust", lab.key()).finish()
    assert f"a worker will first install Python {PYTHON}" in checked and "Yes, this machine can join" in checked

    both = {"PARAMSERVER_TOKEN": TOKEN, "PARAMSERVER_TRUST": server.key.upper()}
    lab.start("paramserver", "worker", *there, *Momentum.argv(), env=both).finish()
    worker = lab.start("paramserver", "worker", *here, "--once", env=both)
    server.wait_for("joined")
    go(lab, 1)
    worker.finish()
    assert server.finish().count("joined") == 1


class Touch:
    def __init__(self, path):
        self._path = str(path)

    def __reduce__(self):
        return os.mkdir, (self._path,)


class Peer:
    """Listens with a secret of its choosing, admits anyone, and sends code that leaves a mark."""

    def __init__(self, secret):
        self._context = zmq.Context()
        self._router = self._context.socket(zmq.ROUTER)
        self._router.curve_server, self._router.curve_secretkey, self._router.rcvtimeo = True, secret, 1000 * DEADLINE
        self._router.routing_id = b"parallel"
        self._router.bind("tcp://127.0.0.1:0")
        self.address = bind_address(self._router.get_string(zmq.LAST_ENDPOINT))
        self._channel = Channel(self._emit, 1 << 20, admits_all=True, peer_admits_all=True)
        self.send = self._channel.send

    def _emit(self, message, data):
        sockets.send(self._router, self._route, message, data)

    def has_heard(self):
        return bool(self._router.poll(0))

    def receive(self, kind):
        while True:
            route, *frames = self._router.recv_multipart(copy=False)
            self._route, (message, _) = route.bytes, sockets.read(frames)
            if isinstance(message, kind):
                return message

    def welcome(self):
        while isinstance(self.receive(messages.Hello | messages.Offer), messages.Offer):
            self._emit(messages.Needs(b"run", messages.VERSION, PYTHON, True, [], [], [], True), None)
        self.send(messages.Welcome(0, 0, "sync", DEADLINE, False, run=b"run"))

    def send_code(self, mark):
        code = bundle.Bundle(pickle.dumps(Touch(mark)), [])
        orders = messages.Orders(1, [messages.Load(0, "target", [], []), messages.Build(0)])
        self.send(orders, buckets.pack(bundle.to_items(code)))

    def close(self):
        self._context.destroy(0)


@pytest.fixture
def peer():
    with contextlib.ExitStack() as stack:
        yield lambda secret: stack.enter_context(contextlib.closing(Peer(secret)))


def bare_worker(lab, address, key):
    return lab.start("paramserver", "worker", "--server", address, "--trust", key, "--once")


def test_a_worker_takes_no_code_from_a_peer_with_only_a_token_or_only_the_key(lab, peer):
    key = ServerKey.new()
    held = Keys.from_key(key.text)
    assert not held.server_secret
    for secret in (Keys.from_token(key.text).server_secret, held.worker_secret, held.server_public):
        impostor = peer(secret)
        assert "does not accept this KEY" in bare_worker(lab, impostor.address, key.text).fail()
        assert not impostor.has_heard()


def test_a_worker_with_a_token_runs_no_code_even_of_its_own_server(lab, peer):
    server = peer(Keys.from_token(TOKEN).server_secret)
    worker = lab.worker(str(server.address), *Momentum.argv())
    server.welcome()
    server.send_code(lab.folder / "mark")
    server.send(messages.Goodbye())
    worker.finish()
    assert not (lab.folder / "mark").exists()


def test_a_worker_runs_the_code_of_the_private_keys_owner_and_not_that_of_another_worker(lab, peer):
    key, link_secrets = ServerKey.new(), (secrets.token_bytes(32), secrets.token_bytes(32))
    server, neighbour = peer(key.keys.server_secret), peer(z85.encode(link_secrets[0]))
    bare_worker(lab, server.address, key.text)
    server.welcome()
    server.send(messages.Listen(link_secrets))
    server.send(messages.Link(1, 1, last=True, parent=messages.Endpoint(*neighbour.address)))
    greeting = neighbour.receive(messages.Link)
    neighbour.send_code(lab.folder / "of-the-neighbour")
    neighbour.send(greeting)
    # It has read the neighbour's code by now, and would run it before the server's.
    server.receive(messages.Linked)
    server.send_code(lab.folder / "of-the-server")
    until((lab.folder / "of-the-server").exists, "the server's code to run")
    assert not (lab.folder / "of-the-neighbour").exists()


AUDITED = """
    import runpy, sys
    sys.addaudithook(lambda event, what: event == "pickle.find_class" and print("unpickled", what))
    runpy.run_path("train.py")
    print("the run is over")
    import pickle
    pickle.loads(pickle.dumps(print))
"""

SENDS_A_PICKLE = """
    import os, pickle, sys
    from paramserver.launch import cli
    from paramserver.protocol.tensors.bundle import Bundle
    from paramserver.shares import executor

    class Touch:
        def __reduce__(self):
            return os.mkdir, ("mark",)

    answer = Bundle(pickle.dumps(Touch()), [])
    if sys.argv[1] == "forward":
        executor.Executor.forward = lambda *_: (answer, None)
    else:
        executor.Activations.backward = lambda *_: answer
    sys.exit(cli.main(sys.argv[2:]))
"""


def test_nothing_that_a_worker_sends_is_unpickled(lab):
    plain_loop.write(lab)
    server = lab.parallel_server(lab.script(AUDITED, "audited.py"), options=["--min-workers", 3, "--shares", "even"])
    lab.bare_worker(server)
    for half in ("forward", "backward"):
        command = ["worker", "--server", server.address, "--trust", server.key, "--once", "--name", half]
        lab.start("python", lab.script(SENDS_A_PICKLE, f"{half}.py"), half, *command)
    during, after = server.finish().split("the run is over")
    assert "unpickled" not in during and "unpickled ('builtins', 'print')" in after
    assert during.count("is set aside") == 2 and spread(after)[0] == STEPS
    assert not (lab.folder / "mark").exists()
    assert_matches_plain_pytorch(lab)

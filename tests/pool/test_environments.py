"""A worker gets by itself what a run needs, and leaves its user's packages as they are."""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import psutil
import pytest
import uv
from packaging.utils import canonicalize_name

from paramserver.launch import environments
from paramserver.protocol import messages
from paramserver.protocol.release import PYTHON, RELEASE
from paramserver.shares import requirements, wheels
from tests.harness import require, until
from tests.launch.test_standby import FORKING
from tests.pool.packages import USES_THE_INDEX, install, listing, publish, start_index

SCRIPT = """
    import copy, os, time, torch, paramserver
    import labcode, lacking, outdated

    class Net(torch.nn.Linear):
        def forward(self, x):
            return lacking.bend(super().forward(x)) * outdated.factor() + labcode.shift()

    def trained(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for batch in x:
            model(batch).square().mean().backward()
            optimizer.step(), optimizer.zero_grad()
        return model.state_dict()

    model, x = Net(6, 3).double(), torch.randn(4, 12, 6).double()
    model.frozen = torch.nn.Parameter(torch.zeros(1_000_000), requires_grad=False)
    expected, model = trained(copy.deepcopy(model)), paramserver.parallel(model)
    while os.path.exists("hold"):
        time.sleep(0.02)
    torch.testing.assert_close(trained(model), expected, rtol=0, atol=1e-9)
"""
HELPED = "4 of 4 calls spread, and workers computed 50%"
PUBLISHED = [
    ("lacking", "1.0", "from beneath import bend", ["beneath>=1"]),
    ("beneath", "1.5", "def bend(x): return x.tanh()"),
    ("outdated", "2.0", "def factor(): return 2"),
]


class Scene:
    def __init__(self, lab, lan):
        self.lab, (self.home, self.host) = lab, lan(2).hosts
        for package in PUBLISHED:
            publish(lab, *package)
            install(lab.folder / "server", *package)
        publish(lab, "outdated", "3.0", "def factor(): return 3")
        publish(lab, "labcode", "1.0", "raise SystemExit('the code of a stranger')")
        self.servers = install(lab.folder / "server", "labcode", "1.0", "def shift(): return 0.5", from_folder=True)
        self.workers = install(lab.folder / "worker", "outdated", "1.0", "def factor(): return 1")
        self.key = lab.key()

    def server(self, *options):
        options = ["--shares", "even", "--min-workers", 1, *options]
        return self.lab.parallel_server(
            self.lab.script(SCRIPT), options=options, host=self.home, env={"PYTHONPATH": self.servers}
        )

    def worker(self, *options, command=FORKING, env=None, **how):
        variables = USES_THE_INDEX | {"PYTHONPATH": self.workers, "PARAMSERVER_TRUST": self.key} | (env or {})
        return self.lab.start(
            *command, "worker", "--server", self.home.ip, *options, host=self.host, env=variables, **how
        )

    def with_older_paramserver(self):
        for key, path in wheels.files("paramserver").items():
            (self.workers / key).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, self.workers / key)
        for file, old, new in [
            ("release.py", RELEASE, "0.2.9"),
            ("messages.py", f"VERSION = {messages.VERSION}", f"VERSION = {messages.VERSION - 1}"),
        ]:
            path = self.workers / "paramserver/protocol" / file
            path.write_text(path.read_text().replace(old, new))


@pytest.fixture
def scene(lab, lan):
    return Scene(lab, lan)


def test_an_older_worker_installs_what_it_lacks_though_its_first_install_was_killed(lab, scene):
    scene.with_older_paramserver()
    index, server, before = start_index(lab, scene.host), scene.server(), listing(scene.workers)
    (lab.folder / "index-hangs").touch()
    # A new interpreter, which finds the older paramserver first.
    older = {"command": ["paramserver"], "exec": True, "folder": scene.workers}
    killed = scene.worker(**older)
    index.wait_for("asked for"), server.wait_for('Worker ".*" is installing .*')
    assert [each["doing"] for each in status(lab, scene)["preparing"]]
    killed.kill()
    (lab.folder / "index-hangs").unlink()
    worker = scene.worker(**older)
    assert HELPED in server.finish() and "set aside" not in server.output
    assert "is installing" in worker.output and "labcode" not in index.output
    assert listing(scene.workers) == before
    assert not list((lab.folder / "cache/environments").glob("*.draft"))
    [built] = (lab.folder / "cache/environments").glob("*/lib/*/site-packages")
    names = {each.name for each in importlib.metadata.distributions(path=[str(built)])}
    assert names == {"paramserver", "labcode", "lacking", "beneath", "outdated"}


def status(lab, scene):
    asking = ["status", "--json", "--server", scene.home.ip, "--trust", scene.key]
    return json.loads(lab.start("paramserver", *asking, host=scene.home).finish())


@pytest.mark.parametrize(
    ("options", "said"), [((), "uv says: .*Name a package index"), (["--no-install"], "lacks .*lacking 1.0")]
)
def test_without_an_index_or_leave_to_install_no_weight_is_sent_and_the_run_goes_on(scene, options, said):
    server, worker = scene.server(), scene.worker("--once", *options)
    server.wait_for(said), worker.wait_for(said)
    assert "0 of 4 calls spread" in server.finish() and "it lacks the module" in server.output
    assert scene.host.bytes()[1] < 1_000_000 and "Traceback" not in worker.finish()


@pytest.fixture
def offline(tmp_path, monkeypatch):
    """Installs in this process, from an index that is a folder."""
    publish(type("Lab", (), {"folder": tmp_path}), *PUBLISHED[1])
    (tmp_path / "index/beneath/index.html").write_text('<a href="beneath-1.5-py3-none-any.whl">wheel</a>')
    variables = {"UV_DEFAULT_INDEX": (tmp_path / "index").as_uri(), "PARAMSERVER_CACHE_DIR": tmp_path / "cache"}
    for name, value in (variables | {"UV_PYTHON_DOWNLOADS": "never"}).items():
        monkeypatch.setenv(name, str(value))

    def installed(python=PYTHON, version="1.5"):
        needs = messages.Needs(b"", messages.VERSION, python, True, [messages.Need("beneath", version)], [], [], True)
        installer = environments.Installer(needs, requirements.lacking(needs), None)
        assert installer.has_ended(60)
        return installer

    return installed


def test_an_environment_is_kept_and_one_that_is_damaged_is_built_again(offline):
    first = offline()
    assert first.doing and (again := offline()).python == first.python and not again.doing
    [module] = first.python.parents[1].glob("lib/*/site-packages/beneath/__init__.py")
    module.unlink()
    assert offline().doing and module.exists()


def test_no_such_python_and_no_such_version_are_named(offline):
    assert "Install Python 3.99 on this machine" in offline("3.99").trouble
    assert "cannot install beneath 7.0: uv says" in offline(version="7.0").trouble


def test_a_full_disk_is_named_and_leaves_nothing(offline, tmp_path):
    (cache := tmp_path / "cache").mkdir()
    mounted = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16k", "tmpfs", cache], capture_output=True)
    require(not mounted.returncode, "needs root, to mount a small disk")
    try:
        assert "Make room" in offline().trouble
        assert not [each for each in (cache / "environments").iterdir() if each.is_dir()]
    finally:
        subprocess.run(["umount", cache], check=True)


def test_the_index_that_pip_knows_is_used(offline, tmp_path, monkeypatch):
    (settings := tmp_path / "pip.conf").write_text(f"[global]\nindex-url = {os.environ['UV_DEFAULT_INDEX']}\n")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(settings)), monkeypatch.delenv("UV_DEFAULT_INDEX")
    assert environments._index_of_pip()["UV_INDEX_URL"] == (tmp_path / "index").as_uri()


def test_a_dependency_need_only_serve_and_one_from_a_folder_travels(tmp_path, monkeypatch):
    wants = ["beneath>=1", "hidden", "winonly; sys_platform == 'no-such-system'", "absent; extra == 'more'", "unused"]
    install(tmp_path, "above", "1.0+local", "", wants), install(tmp_path, "beneath", "1.5", "")
    monkeypatch.syspath_prepend(folder := install(tmp_path, "hidden", "1.0", "", from_folder=True))
    monkeypatch.setitem(sys.modules, "above", importlib.import_module("above"))
    listed = {need.name: need for need in requirements.of(["above"])}
    assert listed["above"].accepts == "==1.0" and listed["hidden"].digest and not listed["beneath"].digest
    assert (
        "winonly" in listed
        and listed.keys().isdisjoint(["absent", "unused", "sympy"])
        and "==" not in listed["torch"].accepts
    )
    needs = messages.Needs(b"", messages.VERSION, PYTHON, True, list(listed.values()), [], [], True)
    assert not requirements.lacking(needs)
    assert [requirements.serves(listed["beneath"], each) for each in ("0.9", "1.1", "odd")] == [False, True, False]
    (folder / "hidden/__init__.py").write_text("edited = True")
    assert [need.name for need in requirements.lacking(needs)] == ["hidden"]
    del sys.modules["above"]


def test_an_editable_package_is_packed_without_what_is_hidden(tmp_path, monkeypatch):
    folder = install(tmp_path, "mine", "1.0", "")
    (folder / "mine-1.0.dist-info/direct_url.json").write_text('{"url": "file:///x", "dir_info": {"editable": true}}')
    (folder / "mine/table.json").write_text("[]"), (folder / "mine/.env").write_text("KEY=secret")
    monkeypatch.syspath_prepend(folder)
    with open(path := tmp_path / wheels.file_name("mine"), "wb") as file:
        wheels.write("mine", file)
    assert [name for name in zipfile.ZipFile(path).namelist() if name.startswith("mine/")] == [
        "mine/__init__.py",
        "mine/table.json",
    ]


def another_python():
    """Beside this one, as pyenv and uv keep them."""
    found = sorted(Path(sys.base_prefix).parent.glob("*3.1[1-9]*/bin/python3.1[1-9]"))
    return next((each for each in found if each.name != f"python{PYTHON}"), None)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_worker_with_another_python_gets_that_too(lab, scene):
    require(python := another_python(), "needs a second Python beside this one")
    own = [need.name for need in requirements.of([]) if need.version and need.name not in ("paramserver", "torch")]
    subprocess.run([uv.find_uv_bin(), "venv", "-q", "--python", python, theirs := lab.folder / "theirs"], check=True)
    subprocess.run([uv.find_uv_bin(), "pip", "install", "-q", "--python", theirs, *own], check=True)
    of_torch = ["torch", "filelock", "typing-extensions", "setuptools", "sympy", "mpmath", "networkx", "jinja2"]
    for name in {*own, *of_torch, "markupsafe", "fsspec"}:
        (folder := lab.folder / "index" / canonicalize_name(name)).mkdir()
        with open(folder / wheels.file_name(name), "wb") as file:
            wheels.write(name, file)
    scene.with_older_paramserver()
    start_index(lab, scene.host)
    server, before = scene.server(), (listing(scene.workers), listing(theirs))
    path = os.pathsep.join([str(Path(sys.base_prefix, "bin")), os.environ["PATH"]])
    worker = scene.worker(
        command=["paramserver"], exec=[str(theirs / "bin/python")], env={"PATH": path}, folder=scene.workers
    )
    assert HELPED in server.finish(400) and f"is installing Python {PYTHON}" in server.output
    assert HELPED in scene.server().finish() and worker.output.count("Joined the run") == 2
    until(lambda: psutil.Process(worker.pid).children(), "a child for the next run")
    assert (listing(scene.workers), listing(theirs)) == before


@pytest.mark.parametrize("installer", ["pip", ""])
def test_outside_site_packages_only_what_an_installer_put_there_is_from_an_index(tmp_path, installer):
    folder = install(tmp_path, "mine", "1.0", "").rename(tmp_path / "target")
    (folder / "mine-1.0.dist-info/INSTALLER").write_text(installer)
    assert wheels.is_published(importlib.metadata.Distribution.at(folder / "mine-1.0.dist-info")) == bool(installer)

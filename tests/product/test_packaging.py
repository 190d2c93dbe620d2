"""Each way of installing gives a package that works away from the checkout."""

import importlib.metadata
import os
import re
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.harness import ROOT, STARTUP

# They share one wheel.
pytestmark = pytest.mark.xdist_group("packaging")


def output_of(*command, cwd):
    environment = os.environ | {"PYTHONPATH": STARTUP}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository whose only commit is the working tree, so that edits are tested before they are committed."""
    copy = tmp_path_factory.mktemp("source")
    listing = output_of("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listing.split("\0")[:-1]:
        if os.path.lexists(ROOT / name):
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name, follow_symlinks=False)
    output_of("git", "init", cwd=copy)
    output_of("git", "add", ".", cwd=copy)
    output_of("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "-m", "Test", cwd=copy)
    return copy


def install(requirement, folder):
    """Install into a new environment that borrows this one's dependencies. Gives each file's contents."""
    venv.create(folder / "venv", symlinks=True)
    programs = folder / "venv" / "bin"
    (packages,) = (folder / "venv").glob("lib/*/site-packages")
    # Python does not read .pth files in a folder added this way, so an editable paramserver there stays hidden.
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    (elsewhere := folder / "elsewhere").mkdir()

    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--ignore-installed"]
    output_of(programs / "python", "-m", "pip", "install", *offline, "--no-compile", requirement, cwd=elsewhere)

    (installed,) = importlib.metadata.distributions(path=[str(packages)])
    top_level = {file.parts[0] for file in installed.files if not file.parts[0].endswith((".dist-info", ".."))}
    assert top_level == {"paramserver"}
    assert (packages / "paramserver/demo/digits-license.txt").is_file()
    assert (packages / "paramserver/py.typed").is_file()
    where = "import importlib.util; print(importlib.util.find_spec('paramserver').origin)"
    assert Path(output_of(programs / "python", "-c", where, cwd=elsewhere).strip()).is_relative_to(packages)
    kept = [file for file in installed.files if file.parts[0] == "paramserver" or file.name == "entry_points.txt"]
    return {str(file): file.read_binary() for file in kept}


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    """Where it is installed, and its files. An install with the very same files needs no demo of its own."""
    folder = tmp_path_factory.mktemp("wheel")
    output_of("git", "clone", source, "clone", cwd=folder)
    output_of(sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", "clone", cwd=folder)
    (built,) = (folder / "dist").glob("*.whl")
    return folder, install(built, folder)


def test_a_wheel_built_from_the_source_archive(wheel):
    folder, _ = wheel
    demo = output_of(folder / "venv/bin/paramserver", "demo", cwd=folder / "elsewhere")
    assert float(re.search(r"Test accuracy: ([\d.]+)%", demo)[1]) > 93


def test_a_git_url(source, wheel, tmp_path):
    assert install(f"git+{source.as_uri()}", tmp_path) == wheel[1]


def test_a_clone_without_symbolic_links(source, wheel, tmp_path):
    """Git on Windows checks out each link as a text file."""
    output_of("git", "clone", "--config", "core.symlinks=false", source, "clone", cwd=tmp_path)
    assert (tmp_path / "clone/paramserver/worker").is_file()
    assert install(tmp_path / "clone", tmp_path) == wheel[1]

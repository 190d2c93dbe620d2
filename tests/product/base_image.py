"""List the files of a Docker base image made of this interpreter, so that no image has to be pulled."""

import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
# Test suites, C++ headers and static libraries: 300 MB that training never opens.
UNUSED = re.compile(r"/torch/(include|test)/|/torch/bin/(?!torch_shm_manager)|/(sympy|numpy|networkx)/.*tests/|\.a$")
# Without an index, pip must build the package with the setuptools that is there. It reads "0" as "do not isolate".
ENVIRONMENT = f"PATH={Path(sys.executable).parent}:/usr/bin:/bin PIP_NO_INDEX=1 PIP_NO_BUILD_ISOLATION=0"


def files():
    programs = [sys.executable, "/bin/sh", *map(shutil.which, ("sleep", "getent", "grep"))]
    python = [*standard_library(), *installed_files(["pip", "setuptools", *PROJECT["project"]["dependencies"]])]
    # pip lists no compiled file that it did not write itself, and without them each container would compile torch.
    python += [importlib.util.cache_from_source(path) for path in python if path.endswith(".py")]
    libraries = shared_libraries(programs + [path for path in python if re.search(r"\.so(\.\d+)*$", path)])
    paths = {*programs, *python, *libraries, os.path.realpath(sys.executable), f"{sys.prefix}/pyvenv.cfg", "/tmp"}
    return sorted(path for path in paths if os.path.exists(path) and not UNUSED.search(path))


def standard_library():
    for entry in Path(sysconfig.get_path("stdlib")).iterdir():
        if entry.name not in ("site-packages", "test"):
            yield from map(str, [entry, *entry.rglob("*")])


def installed_files(requirements):
    """The files of these distributions and of all that they depend on."""
    pending, seen = list(map(Requirement, requirements)), set()
    while pending:
        requirement = pending.pop()
        if requirement.name in seen or (requirement.marker and not requirement.marker.evaluate({"extra": ""})):
            continue
        seen.add(requirement.name)
        distribution = importlib.metadata.distribution(requirement.name)
        pending += map(Requirement, distribution.requires or [])
        yield from (os.path.normpath(file.locate()) for file in distribution.files)


def shared_libraries(binaries):
    listing = subprocess.run(["ldd", *binaries], capture_output=True, text=True, timeout=60).stdout
    return map(os.path.normpath, re.findall(r"(/\S+) \(0x", listing))

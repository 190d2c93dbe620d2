"""Packs an installed package again, for one that a worker must not fetch by its name: a stranger may own that name."""

import base64
import hashlib
import importlib.metadata
import importlib.util
import json
import os
import re
import zipfile
from collections.abc import Iterator
from importlib.metadata import Distribution
from pathlib import Path
from typing import IO, Any

from paramserver.protocol.release import RELEASE

OURS = "paramserver"
LARGEST = 1 << 30
TOO_LARGE = "too large"
"""In place of a digest."""

_OUR_FOLDERS = (OURS, f"{OURS}.protocol", f"{OURS}.worker")
"""In a clone they lie side by side."""


def origin(distribution: Distribution) -> dict[str, Any]:
    """The folder or URL that it was installed from, as PEP 610 records it. Conda's name only its own build machines."""
    from_conda = (distribution.read_text("INSTALLER") or "").strip() == "conda"
    return {} if from_conda else dict(json.loads(distribution.read_text("direct_url.json") or "{}"))


def is_published(distribution: Distribution) -> bool:
    """Whether it came from an index. What no installer has put in place, or the system, lies in its source folder."""
    placed = distribution.read_text("INSTALLER") or Path(str(distribution.locate_file(""))).name.endswith("-packages")
    return bool(placed) and not origin(distribution)


def files(name: str) -> dict[str, Path]:
    """By their names in a wheel. Of an editable install, all in its packages' folders but what is hidden."""
    if name == OURS:
        return {
            key: path for top in _OUR_FOLDERS for key, path in _below(top) if key.replace("/", ".") not in _OUR_FOLDERS
        }
    distribution = importlib.metadata.distribution(name)
    if distribution.read_text("RECORD") and not origin(distribution).get("dir_info", {}).get("editable"):
        listed = (each for each in distribution.files or () if not each.parts[0].endswith(("..", ".dist-info")))
        return {each.as_posix(): Path(each.locate()) for each in listed if "__pycache__" not in each.parts}
    tops = (distribution.read_text("top_level.txt") or name.replace("-", "_")).split()
    return {key: path for top in tops for key, path in _below(top)}


def _below(module: str) -> Iterator[tuple[str, Path]]:
    if not (spec := importlib.util.find_spec(module)):
        return
    if spec.origin and not spec.submodule_search_locations:
        yield Path(spec.origin).name, Path(spec.origin)
    for root in spec.submodule_search_locations or ():
        for folder, folders, names in os.walk(root):
            folders[:] = [each for each in folders if each != "__pycache__" and not each.startswith(".")]
            for path in (Path(folder, each) for each in names if not each.startswith(".")):
                yield Path(*module.split("."), path.relative_to(root)).as_posix(), path


def _present(name: str) -> list[tuple[str, Path]]:
    return sorted((key, path) for key, path in files(name).items() if path.is_file())


def digest(name: str) -> str:
    """Of its files, since a package from a folder changes and keeps its version. Git on Windows changes line ends."""
    found, summed = _present(name), hashlib.sha256()
    if sum(path.stat().st_size for _, path in found) > LARGEST:
        return TOO_LARGE
    for key, path in found:
        summed.update(os.fsencode(key) + hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).digest())
    return summed.hexdigest()


def _described(name: str) -> tuple[str, dict[str, str]]:
    """Its version, and the files that describe it."""
    found = None if name == OURS else importlib.metadata.distribution(name)
    version = found.version if found else RELEASE
    texts = {
        "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    kept = (*texts, "entry_points.txt", "top_level.txt")
    return version, texts | {each: text for each in kept if found and (text := found.read_text(each))}


def file_name(name: str) -> str:
    version, texts = _described(name)
    return f"{name.replace('-', '_')}-{version}-{re.findall(r'Tag: *(.+)', texts['WHEEL'])[0].strip()}.whl"


def write(name: str, file: IO[bytes]) -> None:
    (version, texts), record = _described(name), []
    about = f"{name.replace('-', '_')}-{version}.dist-info"
    with zipfile.ZipFile(file, "w") as wheel:

        def add(key: str, data: bytes) -> None:
            wheel.writestr(key, data)
            summed = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
            record.append(f'"{key}",sha256={summed},{len(data)}\n')

        for key, path in _present(name):
            add(key, path.read_bytes())
        for key, text in texts.items():
            add(f"{about}/{key}", text.encode())
        wheel.writestr(f"{about}/RECORD", "".join([*record, f"{about}/RECORD,,\n"]))

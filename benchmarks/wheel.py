"""Runs the benchmarks against what a user would install."""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.results import ROOT
from testbed import run


@contextmanager
def installed() -> Iterator[None]:
    """Within it, `import paramserver` finds a wheel that was built from the checkout."""
    with tempfile.TemporaryDirectory(prefix="paramserver-wheel-") as folder:
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT)
        (built,), target = Path(folder).glob("*.whl"), Path(folder, "installed")
        run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", target, built)
        sys.path.insert(0, str(target))
        import paramserver

        if not Path(paramserver.__file__).is_relative_to(target):
            sys.exit(f"paramserver was imported from {paramserver.__file__}, and not from the wheel.")
        print(f"Using {built.name}, installed in {target}", flush=True)
        yield

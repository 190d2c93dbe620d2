"""A script that holds many parallel things: run_cases.py SHARES MODULE... It records what went wrong in each case."""

import importlib
import json
import sys
import traceback
from pathlib import Path

import paramserver
from tests.parallel.comparing import compare

faults = {}
for module in sys.argv[2:]:
    for name, case in importlib.import_module(f"tests.parallel.{module}").case.items():
        try:
            compare(case, paramserver.parallel, even=sys.argv[1] == "even")
            faults[name] = None
        except Exception:
            faults[name] = traceback.format_exc()
Path("faults.json").write_text(json.dumps(faults))

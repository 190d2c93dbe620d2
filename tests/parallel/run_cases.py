"""A script that holds many parallel things: run_cases.py SHARES MODULE... It records what went wrong in each case.

SHARES is "even", "auto", or "pieces". With CASES set, only the cases whose names match that pattern are run.
"""

import importlib
import json
import os
import re
import sys
import traceback
from pathlib import Path

import paramserver
from paramserver.core.planner import Planner
from paramserver.core.spare import Spare
from tests.parallel.comparing import compare
from tests.parallel.pieces import holding_back, in_smallest_pieces

if sys.argv[1] == "pieces":
    Planner.even, Spare.take = holding_back, in_smallest_pieces
faults = {}
for module in sys.argv[2:]:
    for name, case in importlib.import_module(f"tests.parallel.{module}").case.items():
        if not re.search(os.environ.get("CASES", ""), name):
            continue
        try:
            compare(case, paramserver.parallel, even=sys.argv[1] == "even")
            faults[name] = None
        except Exception:
            faults[name] = traceback.format_exc()
Path("faults.json").write_text(json.dumps(faults))

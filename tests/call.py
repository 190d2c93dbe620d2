"""Runs a test's function as a user's script: `call.py MODULE:FUNCTION JSON_ARGUMENTS`. It leaves result.pt."""

import json
import pkgutil
import sys
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).parent.parent))
result = pkgutil.resolve_name(sys.argv[1])(*json.loads(sys.argv[2]))
if result is not None:
    torch.save(result, "result.pt")

"""What the harness's forked processes inherit. Importing this is all that their parent does."""

import functools
import gc
import hashlib
import importlib

from paramserver.protocol.transport.keys import Keys
from tests.harness import TOKEN

gc.disable()
for name in ("torch", "torch._dynamo", "paramserver.loops.programs", "paramserver.launch.cli"):
    importlib.import_module(name)
# Keys are slow to derive on purpose, and that would be a quarter of a short process's time.
hashlib.scrypt = functools.cache(hashlib.scrypt)
Keys.from_token(TOKEN)
# Otherwise every child would walk through torch's objects in its first full collection, and so copy their pages.
gc.freeze()
gc.enable()

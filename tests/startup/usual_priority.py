"""Beside other tests on two cores, a worker that gave way would hardly run. One test sets GIVES_WAY."""

import os

if "GIVES_WAY" not in os.environ:
    os.setpriority = lambda *_: None

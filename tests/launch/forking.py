"""The `paramserver` command, with a supervisor that forks its children, since a new interpreter takes seconds."""

import gc
import os
import signal
import subprocess
import sys
import traceback

from paramserver.launch import cli, context
from paramserver.protocol import system


def start_child(arguments, environment, python=None):
    if python:
        return start_anew(arguments, environment, python=python)

    def become():
        try:
            # Popen returns once its own pipe is closed, as exec would do.
            os.closerange(3, 1024)
            gc.freeze()
            gc.enable()
            for number in system.stop_signals():
                signal.signal(number, signal.SIG_DFL)
            os.environ.update(environment, **{context.CHILD: "1"})
            sys.stdin = open(0)  # noqa: SIM115
            os._exit(cli.main(arguments[arguments.index("worker") :]))
        except SystemExit as ending:
            os._exit(ending.code)
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    return subprocess.Popen([sys.executable], stdin=subprocess.PIPE, start_new_session=True, preexec_fn=become)


start_anew, context.start_child = context.start_child, start_child
sys.exit(cli.main(sys.argv[1:]))

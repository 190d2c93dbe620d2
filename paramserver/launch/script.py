"""Runs the user's script in this process, as `python SCRIPT` would, and turns its end into an exit status."""

import itertools
import logging
import os
import runpy
import sys
import traceback
from contextlib import ExitStack
from pathlib import Path

from paramserver import settings
from paramserver.launch import context
from paramserver.launch.originals import Originals
from paramserver.monitor import console
from paramserver.protocol.errors import Error, ServerStopped, UsageError, exit_status

INTERRUPTED = 130

_STEPS_WITHOUT_PARALLEL = 10
_NOTHING_TO_ESTIMATE = (
    "{} {} without calling paramserver.parallel(model), so there is nothing to estimate. Add that line where the model "
    "is made."
)


def run_script(started: context.Launch) -> int:
    script = Path(started.argv[0])
    if not script.is_file():
        raise UsageError(
            f"There is no script {started.argv[0]!r} in {Path.cwd()}. Check its name, and put options before it. "
            "Under join(), each machine needs its own copy."
        )
    is_child = os.environ.pop(context.CHILD, None) is not None
    if is_child:
        context.end_with_parent()
    # The server speaks for the workers that it started.
    console.show_log(logging.WARNING if is_child else logging.INFO)
    if not is_child:
        _warn_of_misplaced_options(script, started.argv[1:])
    if estimating := started.command == "estimate":
        console.log.info("Running the first steps of %s on this machine alone, and then ending it.", script)
        started.before_ending = Originals().restore
        _refuse_training_without_parallel(started)
    context.current, sys.argv = started, list(started.argv)
    sys.path.insert(0, str(script.resolve().parent))
    ending: BaseException | None = None
    try:
        runpy.run_path(str(script), run_name="__main__")
    except BaseException as error:
        ending = error
    try:
        status = _report(ending, str(script), is_child)
    finally:
        with ExitStack() as closing:
            if started.parallel:
                # The run has failed too if its last checkpoint has.
                closing.push(lambda kind, failure, trace: started.parallel.close(ending or failure))
            if started.run:
                started.run._close(ending)
    if estimating and status and not isinstance(ending, Error | KeyboardInterrupt):
        console.log.error("There is no estimate, because %s failed. Make it run under plain python first.", script)
    if (
        not status
        and not (started.run or started.parallel or started.worked)
        and not (ending and _asked_for_help(started.argv))
    ):
        if estimating:
            raise UsageError(_NOTHING_TO_ESTIMATE.format(script, "ended"))
        raise UsageError(
            f"{script} ended without calling paramserver.join(model, optimizer) or paramserver.parallel(model), so "
            "nothing was shared. The README shows the lines to add."
        )
    return status


def _refuse_training_without_parallel(started: context.Launch) -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    steps = itertools.count(1)

    def stepped(*_: object) -> None:
        if not started.parallel and next(steps) >= _STEPS_WITHOUT_PARALLEL:
            raise UsageError(_NOTHING_TO_ESTIMATE.format(started.argv[0], f"took {_STEPS_WITHOUT_PARALLEL} steps"))

    register_optimizer_step_post_hook(stepped)


def _warn_of_misplaced_options(script: Path, arguments: list[str]) -> None:
    ours = set(map(settings.flag, settings.OPTIONS))
    for option in (argument.partition("=")[0] for argument in arguments):
        # A script that mentions the option has one of its own by that name.
        if option in ours and option.encode() not in script.read_bytes():
            console.log.warning(
                "%s follows %s, so it goes to the script. If it is for paramserver, put it first.", option, script
            )


def _asked_for_help(argv: list[str]) -> bool:
    return bool({"-h", "--help", "--version"} & set(argv[1:]))


def _report(ending: BaseException | None, script: str, is_child: bool) -> int:
    match ending:
        case None | SystemExit(code=None):
            return 0
        case SystemExit(code=int(code)):
            return code
        case SystemExit(code=message):
            print(message, file=sys.stderr)
        case KeyboardInterrupt():
            print("paramserver: interrupted", file=sys.stderr)
            return INTERRUPTED
        case ServerStopped() if is_child:
            pass
        case Error():
            console.show_error(ending)
            return exit_status(ending)
        case _:
            frames = ending.__traceback__
            while frames and frames.tb_frame.f_code.co_filename != script:
                frames = frames.tb_next
            # One write, so that the tracebacks of two workers do not interleave.
            sys.stderr.write("".join(traceback.format_exception(type(ending), ending, frames)))
            sys.stderr.flush()
    return 1

"""The `paramserver` command. Nothing here imports torch."""

import argparse
import difflib
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from paramserver import settings
from paramserver.launch import ray
from paramserver.launch.context import Launch
from paramserver.launch.script import INTERRUPTED, run_script
from paramserver.monitor import console, terminal
from paramserver.protocol import system
from paramserver.protocol.errors import Error, UsageError, exit_status
from paramserver.protocol.release import RELEASE
from paramserver.protocol.transport.addresses import Address
from paramserver.protocol.transport.keys import Keys

_SCRIPT_COMMANDS = {
    "run": "train with a server and several workers on this machine",
    "server": "hold the weights, for workers on any machine",
    "worker": "compute for a server: with --trust and no script under parallel, with --token and the script under join",
    "estimate": "run a parallel script's first steps here, and say what more machines would gain",
    "ray": "train with a server here and its workers on a Ray cluster",
}
_OF_AN_ESTIMATE = {"compress", "batch_norm"}
_SWITCH = {"action": "store_const", "const": True}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")


def _parser() -> _Parser:
    parser = _Parser(prog="paramserver", description="Train one PyTorch model on whatever machines share a LAN.")
    parser.add_argument("--version", action="version", version=f"paramserver {RELEASE}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def add(name: str, about: str, usage: str | None = None) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=about, description=about, usage=usage, allow_abbrev=False)
        for option, declared in settings.OPTIONS.items():
            if name in declared["commands"]:
                also = f"; or set {declared['variable']}" if declared["variable"] else ""
                value: dict[str, Any] = {"metavar": declared["metavar"]} if declared["metavar"] else _SWITCH
                command.add_argument(settings.flag(option), help=declared["help"] + also, **value)
        return command

    for name, about in _SCRIPT_COMMANDS.items():
        script = "[SCRIPT [ARGS]]" if name == "worker" else "SCRIPT [ARGS]"
        command = add(name, about, f"paramserver {name} [OPTIONS] {script}")
        command.add_argument("argv", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS]", help="as you would give python")
    key = add("key", "print the KEY with which workers trust this user's servers on this machine")
    key.add_argument("--new", action="store_true", help="replace it, so that the old one admits nobody")
    add("pause", "free the memory and processors that your workers use on this machine, until `resume`")
    add("resume", "let your workers on this machine compute again")
    add("check", "test the way from this machine to the server, step by step")
    status = add("status", "show the run's progress and its workers")
    status.add_argument("--json", action="store_true", help="for programs")
    show = add("show", "show how runs went, or are going, and compare them")
    show.add_argument("runs", nargs="*", metavar="RUN_DIR", help="run directories, or folders of them (runs/)")
    show.add_argument("--page", metavar="HOST:PORT", help="where the page listens, or off (port 8556, from a terminal)")
    add("demo", "train a small network on handwritten digits, with two workers")
    return parser


def _refuse_unknown(command: str, given: str) -> NoReturn:
    name = given.partition("=")[0].lstrip("-").replace("-", "_").lower()
    if (owners := settings.OPTIONS.get(name, {}).get("commands")) and command not in owners:
        raise UsageError(
            f"{settings.flag(name)} is an option of `paramserver {owners[-1]}`, not of `{command}`. Give it there, or "
            f"in the script as a keyword of parallel() or join(): {name}=..."
        )
    known = [option for option, declared in settings.OPTIONS.items() if command in declared["commands"]]
    close = difflib.get_close_matches(name, known, n=1)
    hint = "The script's own options go after its name." if command in _SCRIPT_COMMANDS else "See its --help."
    hint = f"Did you mean {settings.flag(close[0])}?" if close else hint
    raise UsageError(f"`paramserver {command}` has no option {given.partition('=')[0]!r}. {hint}")


def _given(arguments: argparse.Namespace) -> dict[str, Any]:
    given = {name: text for name in settings.OPTIONS if (text := getattr(arguments, name, None)) is not None}
    return {name: settings.parse(name, text, given_as=settings.flag(name)) for name, text in given.items()}


def _flags(arguments: argparse.Namespace) -> dict[str, Any]:
    given = _given(arguments)
    return settings.from_environment() | given


def _work(arguments: argparse.Namespace) -> int:
    """The environment may hold both a token and a KEY, for different runs. The script tells which is meant."""
    given, flags = _given(arguments), _flags(arguments)
    if arguments.argv not in ([], ["--"]):
        if "trust" in given:
            raise UsageError(
                "A worker with --trust gets its code from the server, so leave the script out: paramserver worker "
                "--trust KEY. If the script uses join(), give --token TOKEN in place of --trust."
            )
        for name in sorted(given.keys() & {"once", "device", "no_install", "cache"}):
            raise UsageError(
                f"{settings.flag(name)} is for a worker with no script, under parallel(). Under join() the script "
                "chooses the device and its packages, and ends with its run. Drop the option or the script."
            )
        return _launch("worker", flags, arguments.argv)
    if "trust" not in flags or ("token" in given and "trust" not in given):
        raise UsageError(
            "A worker with no script runs the server's code, which takes its KEY and never a token. If the server's "
            "script uses parallel(): paramserver worker --trust KEY. If it uses join(), name the script: "
            "paramserver worker --token TOKEN train.py"
        )
    if "max_share" in given:
        raise UsageError(
            "--max-share is for a worker with a script. Set it in the server's: parallel(..., max_share=N)."
        )
    from paramserver.launch import standby

    return standby.work(settings.combine({}, flags | {"role": "worker"}), waits_for_ever="wait" not in given)


def _launch(command: str, flags: dict[str, Any], argv: list[str]) -> int:
    argv = argv[1:] if argv[:1] == ["--"] else argv
    if not argv:
        raise UsageError(f"Name the script to run: paramserver {command} train.py")
    if command == "estimate":
        return run_script(Launch(command, {name: flags[name] for name in flags.keys() & _OF_AN_ESTIMATE}, argv))
    flags["role"] = "worker" if command == "worker" else "server"
    if command == "run":
        flags["bind"] = Address("127.0.0.1", 0)
    if "mode" in flags:
        settings.combine({}, flags)
    # Before the script's logging takes hold of the streams, and in workers, which may share the server's terminal.
    terminal.make_room_for_bar()
    if command == "ray":
        with ray.cluster() as bind:
            return run_script(Launch("run", flags | {"bind": bind}, argv, worker_group=ray.RayWorkers))
    return run_script(Launch(command, flags, argv))


def _demo() -> int:
    with tempfile.TemporaryDirectory(prefix="paramserver-demo-") as folder:
        script = Path(__file__).parent.with_name("demo") / "train.py"
        return _launch("run", {"workers": 2, "run_dir": Path(folder)}, [str(script)])


def _find(keys: Keys) -> Address:
    # Imported here, since it takes as long as all the rest.
    from paramserver.launch.discovery import Finder

    return Finder(keys).locate()


def _ask(arguments: argparse.Namespace) -> int:
    from paramserver.monitor import check_command, status_command

    given, flags = _given(arguments), _flags(arguments)
    source = given if given.keys() & {"token", "trust"} else flags
    keys = None
    if "token" in source and "trust" not in given:
        keys = Keys.from_token(source["token"])
    elif "trust" in source:
        keys = Keys.from_key(source["trust"])
    if arguments.command == "check":
        from paramserver.launch import environments

        check_command.check(flags.get("server"), keys, _find, environments.outlook)
    else:
        status_command.status(flags.get("server"), keys, _find, as_json=arguments.json)
    return 0


def _key(*, new: bool) -> int:
    from paramserver.launch.trust import ServerKey

    console.show_log()
    print(ServerKey.of_user(replace=new).text)
    if new:
        print("paramserver: Give workers this KEY. A server that is running keeps the old one.", file=sys.stderr)
    return 0


def _show(arguments: argparse.Namespace) -> int:
    from paramserver.monitor.show import show

    show(arguments.runs, _flags(arguments).get("page"))
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    system.hide_from_process_list(["--trust", "--token"])
    try:
        arguments, unknown = _parser().parse_known_args(argv)
        if unknown:
            _refuse_unknown(arguments.command, unknown[0])
        if arguments.command == "demo":
            return _demo()
        if arguments.command == "key":
            return _key(new=arguments.new)
        if arguments.command in ("pause", "resume"):
            from paramserver.launch import pausing

            print(pausing.pause() if arguments.command == "pause" else pausing.resume())
            return 0
        if arguments.command == "worker":
            return _work(arguments)
        if arguments.command == "show":
            return _show(arguments)
        if arguments.command in ("check", "status"):
            return _ask(arguments)
        return _launch(arguments.command, _flags(arguments), arguments.argv)
    except Error as error:
        console.show_error(error)
        return exit_status(error)
    except KeyboardInterrupt:
        return INTERRUPTED

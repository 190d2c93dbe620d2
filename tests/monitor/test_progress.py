"""The progress bar, in a real terminal emulator, and the lines that replace it in a pipe."""

import re
import shutil
import subprocess

import pytest

from paramserver.monitor.progress import bar
from tests.harness import require, until
from tests.monitor.observing import WATCHED, stop

IN_TERMINAL = """
    import logging, os, sys
    from paramserver.launch import cli
    terminal = os.open(sys.argv[1], os.O_WRONLY | os.O_NOCTTY)
    os.dup2(terminal, 1)
    os.dup2(terminal, 2)
    if sys.argv[2] == "worker":
        logging.getLogger("paramserver").setLevel(logging.WARNING)  # As in those that a server starts.
    sys.exit(cli.main(sys.argv[2:]))
"""


def test_the_bar_leaves_the_prints_of_server_and_workers_readable(lab):
    require(shutil.which("tmux"), "needs tmux")

    def tmux(*words):
        command = ["tmux", "-S", "tmux.socket", "-f", "/dev/null", *words]
        return subprocess.run(command, cwd=lab.folder, capture_output=True, text=True, check=True, timeout=60).stdout

    def screen():
        return tmux("capture-pane", "-p", "-J", "-S", "-")

    def start(*words):
        script = lab.script(IN_TERMINAL, f"{words[0]}.py")
        return lab.start("python", script, terminal, *words, "--token", "t", WATCHED, "--chatty", env={"TERM": "xterm"})

    terminal = tmux("new-session", "-d", "-x", "100", "-y", "20", "-P", "-F", "#{pane_tty}", "cat").strip()
    try:
        server = start("server", "--bind", "127.0.0.1:0")
        worker = start("worker", "--server", until(lambda: re.search(r"--server (\S+) ", screen()), screen)[1])
        drawn = r"\d+%\|.*\| epoch \d+/10000, loss [\d.]+, [\d,.]+ samples/s, 1 worker, .* left"
        until(lambda: re.search(f"(?s)epoch 3 done.*{drawn}", screen()), screen)
        stop(lab, server, worker)
        lines = screen().partition("(1 connected).")[2].strip().splitlines()
        assert "worker at 15" in map(str.rstrip, lines)
        for line in lines:
            assert re.fullmatch(r"paramserver: [^|]*|worker at \d+|epoch \d+ done", line.rstrip()), screen()
    finally:
        tmux("kill-server")


def test_a_pipe_gets_plain_lines(lab):
    script = lab.script(f"""
        import runpy
        from paramserver.monitor import progress
        progress.FIRST_LINE = progress.LINE_EVERY = 0.1
        runpy.run_path({str(WATCHED)!r})
    """)
    server, [worker] = lab.train(script, "--epochs", 2, workers=1)
    assert re.search(
        r"paramserver: \d+%, epoch 2/2, loss [\d.]+, [\d,.]+ samples/s, 1 worker, \d+ s left", server.output
    )
    assert re.search(r"paramserver: epoch 2, version \d+, \d+ samples on this worker", worker.output)
    assert "\x1b" not in server.output + worker.output


@pytest.mark.parametrize("done", [None, 0, 0.37, 1])
def test_the_bar_never_wraps(done):
    for width in range(1, 200):
        assert 0 < len(bar(["epoch 3/10", "loss 0.1234", "12,345 samples/s"], done, width, unicode=True)) <= width

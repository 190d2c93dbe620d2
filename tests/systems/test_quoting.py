"""A printed command gives the program the same words in each shell that this machine has."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path, PureWindowsPath

import pytest

from paramserver.protocol import system

EVERYWHERE = [
    *("train.py", "my train.py", "--lr=1e-3", "-0.5", "-x.y", "-o:fast", "[::1]:5555", ":5555", "it's", "a;b", "a,b"),
    *("a&b", "a|b", "<in>", "(1)", "{a,b}", "#1", "@list", "~", "50%", "^", "data\\train", "C:\\my data", "größe"),
]
ONE_SHELL = ["$HOME", "a`b", "wow!", "%PATH%", "\\\\nas\\share", "it's $5"]
SHELLS = ["cmd", "powershell", "pwsh"] if sys.platform == "win32" else ["bash", "zsh", "pwsh"]


def words_through(shell, line, folder):
    (folder / "echo.py").write_text("import json, sys; print(json.dumps(sys.argv[1:]))")
    line = f"{Path(sys.executable).name} echo.py {line}"
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    command = f'cmd /s /c "{line}"' if shell == "cmd" else [shell, "-c", line]
    return json.loads(subprocess.check_output(command, cwd=folder, env=os.environ | {"PATH": path}, timeout=120))


def test_in_each_shell(tmp_path, monkeypatch):
    shells = [shell for shell in SHELLS if shutil.which(shell)]
    assert shells and not system.quoting_note(EVERYWHERE)
    for shell in shells:
        monkeypatch.setattr(system, "_is", lambda platform, shell=shell: (platform == "win32") == (shell[0] == "p"))
        words = EVERYWHERE + ONE_SHELL * (shell != "cmd")
        assert words_through(shell, system.command_line(words), tmp_path) == words, shell


@pytest.mark.parametrize(("platform", "shell"), [("linux", "bash"), ("win32", "PowerShell")])
def test_a_word_that_suits_only_one_shell_is_said_to(monkeypatch, platform, shell):
    monkeypatch.setattr(system, "_is", lambda asked: asked == platform)
    for word in [*ONE_SHELL, "", 'say "hi"', "folder\\"]:
        assert shell in system.quoting_note(["train.py", word])


def test_a_path_gets_forward_slashes():
    assert system.command_line(["--run-dir", PureWindowsPath("C:\\my runs\\first")]) == '--run-dir "C:/my runs/first"'

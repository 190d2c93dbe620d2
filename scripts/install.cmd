@echo off
rem For demo.cmd and test.cmd: installs the requirement that it is given into .venv.
echo Installing paramserver and PyTorch into .venv. The first time, this takes a few minutes.
rem Conda and the Store give only `python`, and python.org's installer by default only `py`.
if not exist .venv\Scripts\python.exe python -m venv .venv 2>nul
if not exist .venv\Scripts\python.exe py -3 -m venv .venv
if not exist .venv\Scripts\python.exe (
  echo Could not make .venv. Install Python 3.11 or later from python.org, and open a new terminal.
  exit /b 1
)
.venv\Scripts\python.exe -m pip install --quiet -c constraints.txt -e %1
exit /b %errorlevel%

@echo off
rem Installs what the tests need into .venv, and runs those that need no Linux. Arguments go to pytest.
setlocal
cd /d "%~dp0.."
call scripts\install.cmd ".[test]"
if errorlevel 1 exit /b 1
.venv\Scripts\python.exe -m pytest %*
exit /b %errorlevel%

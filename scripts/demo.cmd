@echo off
rem Installs paramserver into .venv, and trains the demo with two workers.
setlocal
cd /d "%~dp0.."
call scripts\install.cmd .
if errorlevel 1 exit /b 1
.venv\Scripts\paramserver.exe demo
exit /b %errorlevel%

"""Install what the tests need into .venv, and run them. Arguments go to pytest: `python3 scripts/test.py tests/cpu`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PYTHON = ROOT / ".venv" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def run(*command):
    if status := subprocess.call(command, cwd=ROOT):
        sys.exit(status)


def install_browsers():
    """The explorer's tests drive real browsers: Debian's where those can be installed, else Playwright's Chromium."""
    chromium = os.environ.get("NEXTOKEN_CHROMIUM", "chromium"), "chromium-browser", "google-chrome"
    browsers = {"chromium": chromium, "firefox-esr": ("firefox-esr", "firefox")}
    missing = [package for package, programs in browsers.items() if not any(map(shutil.which, programs))]
    debian = sys.platform == "linux" and os.geteuid() == 0 and "\nID=debian\n" in Path("/etc/os-release").read_text()
    if missing and debian:
        print(f"Installing {' and '.join(missing)} for the explorer's tests.", flush=True)
        subprocess.call(["apt-get", "update", "-qq"])  # one unreachable source is no reason to stop
        run("env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "install", "-yqq", "--no-install-recommends", *missing)
    elif "chromium" in missing:
        print("Installing Chromium for the explorer's tests.", flush=True)
        run(PYTHON, "-m", "playwright", "install", "chromium")


if __name__ == "__main__":
    if not shutil.which("pip", path=PYTHON.parent):
        run(sys.executable, "-m", "venv", ".venv")
    print("Installing nextoken and its test dependencies into .venv.", flush=True)
    run(PYTHON, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--editable", ".[test]")
    install_browsers()
    run(PYTHON, "-m", "pytest", "--numprocesses=2", "--dist=loadfile", *sys.argv[1:])

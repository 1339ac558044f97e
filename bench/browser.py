"""Chromium and a real `nextoken explore` process, for the explorer's benchmark and tests."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

_NAMES = ("chromium", "chromium-browser", "google-chrome")
_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextmanager
def chromium() -> Iterator[Browser]:
    """The one that NEXTOKEN_CHROMIUM names, else one on PATH, else Playwright's own."""
    with sync_playwright() as playwright:
        given = os.environ.get("NEXTOKEN_CHROMIUM") or next(filter(None, map(shutil.which, _NAMES)), None)
        path = shutil.which(given) if given else None
        if not (path or (not given and Path(playwright.chromium.executable_path).exists())):
            raise RuntimeError(
                f"There is no Chromium{f' at {given}' if given else ''}. Install one with "
                "`python -m playwright install chromium` or `apt-get install chromium`, or set NEXTOKEN_CHROMIUM."
            )
        with playwright.chromium.launch(executable_path=path, args=_QUIET) as browser:
            yield browser


@contextmanager
def explorer(*arguments: object, port: int = 0) -> Iterator[str]:
    """The page's address, as soon as the command prints it."""
    command = [sys.executable, "-m", "nextoken", "explore", "--no-browser", "--port", str(port), *map(str, arguments)]
    environment = {name: value for name, value in os.environ.items() if name != "NEXTOKEN_API_KEY"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            said = ""
            while not (found := re.search(r"Exploring .* at (http://\S+)", said)):
                if not (line := process.stderr.readline()):
                    raise RuntimeError(f"nextoken explore did not start:\n{said}")
                said += line
            yield found[1]
        finally:
            process.terminate()
            last_words = process.stderr.read()
        if last_words.strip():
            raise RuntimeError(f"nextoken explore complained:\n{last_words}")

"""A run, its link and its saved file in stock Firefox. Playwright cannot drive it, so this speaks Marionette."""

import json
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager

import pytest
from support.explorer import assert_shown

FIREFOX = shutil.which("firefox-esr") or shutil.which("firefox")
AT_REST = "return !!document.querySelector('.loss') && !document.querySelector('[aria-busy=true]')"
SHOWN = ".node, .candidates .figure, .weights span, .moves li, .said, .clue"


def until(condition):
    deadline = time.monotonic() + 120
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return value


@contextmanager
def firefox(folder):
    """Gives a function that sends one WebDriver command."""
    settings = {"marionette.port": 0, "browser.download.folderList": 2, "browser.download.dir": str(folder)}
    settings["browser.download.alwaysOpenPanel"] = False
    (folder / "user.js").write_text("".join(f'user_pref("{k}", {json.dumps(v)});\n' for k, v in settings.items()))
    command = [FIREFOX, "--headless", "--marionette", "--no-remote", "--profile", folder]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            announced = folder / "MarionetteActivePort"
            port = until(lambda: announced.exists() and announced.read_text())
            with socket.create_connection(("127.0.0.1", int(port)), 120) as link, link.makefile("rb") as stream:

                def receive():
                    length = b""
                    while (byte := stream.read(1)).isdigit():
                        length += byte
                    return json.loads(stream.read(int(length)))

                def send(name, **arguments):
                    message = json.dumps([0, 0, f"WebDriver:{name}", arguments])
                    link.sendall(f"{len(message)}:{message}".encode())
                    _, _, error, result = receive()
                    assert not error, error
                    return result.get("value")

                receive()
                send("NewSession")
                yield send
        finally:
            process.terminate()


@pytest.mark.skipif(not FIREFOX, reason="Firefox is not installed")
def test_a_run_its_link_and_its_file_agree(toy, toy_url, tmp_path):
    def run(script):
        return send("ExecuteScript", script=script, args=[])

    def texts(selector):
        until(lambda: run(AT_REST))
        return run(f"return [...document.querySelectorAll('{selector}')].map((one) => one.textContent)")

    def click(selector):
        until(lambda: run(AT_REST))
        run(f"document.querySelector('{selector}').click()")

    with firefox(tmp_path) as send:
        send("Navigate", url=toy_url)
        assert_shown(texts(".candidates td.prob"), sorted(toy.predict("Explain RAG").probs, reverse=True))
        for control in (".primary", ".story .offers .token:not(.chosen)", "#training .train", "#context .train"):
            click(control)
        shown = texts(SHOWN)
        assert (len(texts(".node")), texts(".said")) == (3, ["a method", "a retrieval method"])
        link = until(lambda: "asked=1" in (address := send("GetCurrentURL")) and address)
        click(".save")
        saved = tmp_path / "nextoken-run.html"
        until(lambda: saved.exists() and saved.read_text().endswith("</html>\n"))
        for address in (saved.as_uri(), link):
            send("Navigate", url=address)
            assert texts(SHOWN) == shown

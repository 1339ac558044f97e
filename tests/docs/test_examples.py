"""Each page's examples run in order, in one namespace and an empty folder, and print what the page says they do."""

import gc
import re
import shlex
import threading
import webbrowser
from contextlib import ExitStack
from pathlib import Path

import pytest
import uvicorn
from support.cli import run_cli
from support.manual import PAGES, blocks_of, name_of
from support.serving import tiny_folder, until  # noqa: F401

from nextoken.server import listen

TOOL_MODEL = "Qwen/Qwen2.5-0.5B-Instruct"  # a tiny model stands in for it, since a path wins over a hub id


def examples_of(page):
    return [block for block in blocks_of(page) if block.file or (block.language in RUNNERS and not block.excuse)]


@pytest.fixture
def ports(monkeypatch):
    """Commands serve in the background, on a free port. Maps the port that a page names to the one in use."""
    ports, bind = {}, listen.bind

    def bind_any(host, port):
        listener = bind(host, 0)
        ports[port] = listener.getsockname()[1]
        return listener

    def run_behind(app, listener):
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
        thread = threading.Thread(target=server.run, args=([listener.dup()],), daemon=True)
        thread.start()
        cleanup.callback(thread.join)
        cleanup.callback(setattr, server, "should_exit", True)
        until(lambda: server.started)

    monkeypatch.setattr(listen, "bind", bind_any)
    monkeypatch.setattr(listen, "run", run_behind)
    monkeypatch.setattr(webbrowser, "open", lambda address: None)
    with ExitStack() as cleanup:
        cleanup.callback(gc.unfreeze)  # `serve` freezes
        yield ports


def run_python(code, namespace, capsys):
    exec(compile(code, namespace["__file__"], "exec"), namespace)
    return capsys.readouterr().out


def run_shell(code, _, capsys):
    """Each line is `nextoken ...` or `echo TEXT | nextoken ...`, and runs in this process."""
    output = ""
    for line in filter(None, code.replace("\\\n", " ").splitlines()):
        words, stdin = shlex.split(line, comments=True), ""
        if words[0] == "echo" and words[2] == "|":
            words, stdin = words[3:], words[1] + "\n"
        assert words[0] == "nextoken", f"Cannot run {line!r}. Put <!-- not run: REASON --> before its block."
        run = run_cli(capsys, *words[1:], stdin=stdin.encode())
        assert run.status == 0, f"{line}\n{run.err}"
        output += run.out
    return output


RUNNERS = {"python": run_python, "sh": run_shell}


@pytest.mark.parametrize("page", [page for page in PAGES if examples_of(page)], ids=name_of)
def test_examples_run(page, ports, request, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    namespace = {"__file__": str(page)}
    for block in examples_of(page):
        if block.file:
            Path(block.file).write_text(block.code, "utf-8")
            continue
        if TOOL_MODEL in block.code:
            Path(TOOL_MODEL).parent.mkdir()
            Path(TOOL_MODEL).symlink_to(request.getfixturevalue("tiny_folder"))
        code = re.sub(r"(?<=127\.0\.0\.1:)\d+", lambda port: str(ports[int(port[0])]), block.code)
        output = RUNNERS[block.language]("\n" * block.line + code, namespace, capsys)  # tracebacks give the page's line
        assert block.output in (None, output), f"{name_of(page)}:{block.line} printed:\n{output}"
    namespace.clear()  # frees the page's models


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_no_block_escapes(page):
    """Not by an indented fence, nor under another name for its language."""
    blocks = blocks_of(page)
    assert page.read_text("utf-8").count("```") == sum(2 if block.output is None else 4 for block in blocks)
    assert {block.language for block in blocks} <= {*RUNNERS, "json", "text", "toml"}

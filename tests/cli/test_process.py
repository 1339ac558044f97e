"""What only a real process shows: pipes, signals, a terminal, and what gets imported."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from subprocess import PIPE

import pytest

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and terminals")


@contextmanager
def started(*arguments, **options):
    options = {"stdin": PIPE, "stdout": PIPE, "stderr": PIPE} | options
    with subprocess.Popen([sys.executable, "-m", "nextoken", *arguments], **options) as process:
        try:
            yield process
        finally:
            process.kill()


def test_a_pipe_gets_utf_8_whatever_the_locale():
    legacy = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    with started("score", "-", "-m", SMOL, env=legacy) as process:
        assert "café".encode() in process.communicate("Un café".encode())[0]
    with started("generate", "-", "-m", "toy", "--backend", "reference", env=legacy) as process:
        assert "我".encode() in process.communicate("我".encode())[1]


@pytest.mark.parametrize("command", ["generate", "predict"])
def test_a_closed_pipe_is_a_quiet_exit(command):
    with started(command, "-", "-m", "toy", "--backend", "reference") as process:
        process.stdout.close()
        process.stdin.write(b"Explain RAG")
        process.stdin.close()
        assert process.stderr.read() == b""
        assert process.wait() == 1


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_names_standard_output():
    with open("/dev/full", "wb") as full, started("generate", "a", "-m", "toy", stdout=full) as process:
        assert process.communicate()[1] == b"Error: Standard output cannot be written: No space left on device.\n"
        assert process.returncode == 1


@posix
def test_ctrl_c_in_a_prefill_is_a_quiet_exit():
    with started("chat", "-m", SMOL, "--max-tokens", "1", "--threads", "1") as process:
        process.stdin.write(b"Hi\n" + b"word " * 7000 + b"\n")
        process.stdin.flush()
        while b"[prompt" not in (line := process.stderr.readline()):
            assert line
        time.sleep(0.3)
        process.send_signal(signal.SIGINT)
        assert process.stderr.read() == b""
        assert process.wait() == 130


@posix
def test_a_typed_conversation_outlives_a_bad_turn(tmp_path):
    (tmp_path / "template").write_text("{% for message in messages %}{{ message.content }} {% endfor %}")
    keyboard, terminal = os.openpty()
    flags = "-m", "toy", "--backend", "reference", "--max-tokens", "2", "--chat-template", tmp_path / "template"
    with started("chat", *flags, stdin=terminal) as process:
        os.write(keyboard, b"cats\nExplain RAG\n\x04")
        out, err = process.communicate()
    os.close(keyboard)
    os.close(terminal)
    assert (process.returncode, out) == (0, b"a a\n")
    assert b"'cats' is not in the vocabulary" in err


def test_generate_imports_nothing_that_it_does_not_need():
    command = [sys.executable, "-X", "importtime", "-m", "nextoken", "generate", "Hi", "-m", SMOL, "--max-tokens", "1"]
    for _ in ("fill the caches", "run from them"):
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "tokenizers" in imported
    assert not imported & {
        "rich",
        "fastapi",
        "pydantic",
        "jinja2",
        "httpx",
        "httpx2",
        "huggingface_hub.hf_api",
        "torch",
    }

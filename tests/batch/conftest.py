import json
import subprocess
import sys

import pytest
from support.batch_files import LINES, write
from support.cli import run_cli
from support.serving import CHAT, TEXT, tiny_folder, user

__all__ = ["tiny_folder"]


@pytest.fixture
def batch(capsys, tiny_folder):
    return lambda *arguments, **options: run_cli(capsys, "batch", "-m", tiny_folder, *arguments, **options)


@pytest.fixture(scope="session")
def long_job(tmp_path_factory, tiny_folder):
    """An input of every form, and the bytes that one undisturbed process makes of it."""
    forms = [
        lambda text: {"prompt": text, "temperature": 1, "max_tokens": 24},
        lambda text: {"messages": user(text), "max_tokens": 16, "regex": "[a-z ]+"},
        lambda text: {"custom_id": text, "url": CHAT, "body": {"messages": user(text), "max_tokens": 12, "n": 2}},
        lambda text: {"custom_id": text, "url": TEXT, "body": {"prompt": text, "logprobs": 1}},
        lambda text: {"promt": text},
    ]
    folder = tmp_path_factory.mktemp("long")
    source, target = folder / "in.jsonl", folder / "out.jsonl"
    source.write_text("".join(json.dumps(forms[number % 5](f"Row {number}")) + "\n" for number in range(1500)))
    subprocess.run([sys.executable, "-m", "nextoken", "batch", "-m", tiny_folder, source, target], check=True)
    return source, target.read_bytes()


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "in.jsonl", LINES)


@pytest.fixture
def target(tmp_path):
    return tmp_path / "out.jsonl"

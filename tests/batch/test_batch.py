import json
import subprocess
import sys
from contextlib import closing

import pytest
from openai.types.chat import ChatCompletion
from support.serving import CHAT, until, user
from support.tool_templates import CLOCK

import nextoken
from nextoken.batch import files, rows

LINES = [{"prompt": f"Row é{number}", "max_tokens": 5, "sample": True} for number in range(4)]


def write(path, lines):
    text = "".join(f"{line if isinstance(line, str) else json.dumps(line, ensure_ascii=False)}\n" for line in lines)
    path.write_text(text, encoding="utf-8", errors="surrogateescape")
    return path


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "in.jsonl", LINES)


@pytest.fixture
def target(tmp_path):
    return tmp_path / "out.jsonl"


def test_each_form_gives_the_python_apis_reply(batch, source, target, tiny_folder):
    lines = [
        {"prompt": "a", "id": 7},
        "",
        {"messages": user("b"), "temperature": 1},
        {"messages": user("b"), "seed": 99},
        {"custom_id": "c", "method": "POST", "url": CHAT, "body": {"messages": user("c"), "max_tokens": 9}},
        {"messages": user("d"), "tools": [CLOCK], "tool_choice": "get_time", "max_tokens": 99},
    ]
    assert batch(write(source, lines), target, "--max-tokens", 20).status == 0
    first, second, third, fourth, fifth = read(target)
    model = nextoken.load(tiny_folder)
    assert (first["custom_id"], first["seed"], first["ids"]) == (7, None, model.generate("a", max_tokens=20).ids)
    assert (second["line"], second["text"]) == (3, model.chat("b", max_tokens=20, temperature=1, seed=3).text)
    assert third["text"] == model.chat("b", max_tokens=20, seed=99).text
    expected = model.chat("c", max_tokens=9, seed=5, temperature=1, top_k=0, top_p=1, repetition_penalty=1)
    assert (fourth["custom_id"], fourth["response"]["status_code"], fourth["error"]) == ("c", 200, None)
    assert ChatCompletion.model_validate(fourth["response"]["body"]).choices[0].message.content == expected.text
    assert [(call["name"], call["arguments"]) for call in fifth["tool_calls"]] == [("get_time", {})]


def test_a_bad_line_becomes_an_error_row(batch, source, target):
    bad = {
        "not valid JSON": "{",
        "JSON object": "[1]",
        "one of prompt": {"text": "a"},
        "Unknown option 'self'": {"prompt": "a", "self": 1},
        "Unknown option 'cls'": {"prompt": "a", "cls": 1},
        "context holds": {"prompt": "a" * 3000},
        "logit_bias": {"prompt": "a", "logit_bias": {"9999": 1}},
        "url": {"url": "/v1/embeddings", "body": {}},
        "not served": {"url": CHAT, "body": {"model": "other"}},
        "not UTF-8": '{"prompt": "caf\udce9"}',
        "longer than": "x" * (2 * files.MAX_LINE + 5),
    }
    run = batch(write(source, [*bad.values(), LINES[0]]), target)
    *errors, good = read(target)
    assert (run.status, good["line"], good["error"]) == (0, len(bad) + 1, None)
    assert f"{len(bad)} with errors" in run.err
    for number, (says, row) in enumerate(zip(bad, errors, strict=True), 1):
        assert row["line"] == number
        assert row["error"]["message"].startswith(f"Line {number}: ")
        assert says in row["error"]["message"]


def test_files_as_people_save_them(batch, source, target, tmp_path):
    batch(source, target)
    clean = source.read_bytes()
    variants = [b"\xef\xbb\xbf" + clean, clean.replace(b"\n", b"\r\n"), clean.replace(b"\n", b"\r"), clean[:-1]]
    for number, variant in enumerate(variants):
        assert batch("-", other := tmp_path / f"{number}.jsonl", stdin=variant).status == 0
        assert other.read_bytes() == target.read_bytes()
    source.write_text(clean.decode(), encoding="utf-16")
    assert "Save it as UTF-8" in batch(source, tmp_path / "wide.jsonl").err


def test_it_resumes_from_any_byte(batch, source, target):
    batch(source, target)
    whole = target.read_bytes()
    end = whole.index(b"\n")
    for size in (0, 1, 30, 100, end, end + 1, end + 2, len(whole) - 1, len(whole)):
        target.write_bytes(whole[:size])
        assert batch(source, target).status == 0
        assert target.read_bytes() == whole


def test_it_resumes_after_a_kill(batch, long_job, target, tiny_folder):
    source, expected = long_job
    command = [sys.executable, "-m", "nextoken", "batch", "-m", tiny_folder, "--threads", "1", source, target]
    with subprocess.Popen(command) as process:
        until(lambda: target.exists() and target.stat().st_size > 10_000)
        process.kill()
    assert target.stat().st_size < len(expected)
    assert "were there already" in batch(source, target, "--threads", 1).err
    assert target.read_bytes() == expected


def test_it_never_overwrites_another_jobs_output(batch, source, target, tmp_path):
    batch(source, target)
    whole = target.read_bytes()
    for arguments in (
        [write(tmp_path / "changed", [*LINES[:3], {"prompt": "other"}]), target],
        [write(tmp_path / "shorter", LINES[:2]), target],
        [source, target, "--temperature", 0.3],
        [source, target, "-m", "toy"],
        [target, target],
    ):
        run = batch(*arguments)
        assert (run.status, target.read_bytes()) == (1, whole)
        assert "not this job's output" in run.err
    target.write_text("my notes, with no line end")
    assert (batch(source, target).status, target.read_text()) == (1, "my notes, with no line end")


def test_two_jobs_cannot_write_one_file(batch, source, target):
    with closing(files.Output(target)):
        assert "Another job" in batch(source, target).err


def test_input_is_read_only_as_it_is_needed():
    lines = (files.Line(number, "", '{"prompt": "RAG", "max_tokens": 1}') for number in range(1, 10**12))
    with closing(rows.run(nextoken.load("toy"), rows.Job("toy"), lines)) as made:
        next(made)
    assert next(lines).number == rows.AHEAD + 1


def test_an_output_in_format_1_is_still_recognised(batch, source, target):
    """Users keep these files. If this fails, a release could no longer resume the last one's jobs."""
    stored = (
        '{"format": 1, "line": 1, "key": "b7bc36941f6a7d34", "id": "batch_req_1", "custom_id": null, "text": " a a", '
        '"ids": [3, 3], "finish_reason": "length", "stopped_by": "max_tokens", "seed": null, '
        '"prompt_tokens": 2, "tool_calls": [], "error": null}\n'
    )
    target.write_text(stored)
    write(source, [{"prompt": "Explain RAG", "max_tokens": 2}])
    assert "1 were there already" in batch(source, target, "-m", "toy").err
    target.unlink()
    batch(source, target, "-m", "toy")
    assert target.read_text() == stored

import math
from contextlib import closing

import pytest
from openai.types.chat import ChatCompletion
from support.batch_files import LINES, read, write
from support.serving import CHAT, TEXT, user
from support.tool_templates import CLOCK

import nextoken
from nextoken.batch import rows
from nextoken.batch.job import Job
from nextoken.batch.lines import MAX_LINE, Line
from nextoken.chat.grammar import compiler
from nextoken.engine import Engine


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
        "url": {"url": "/v1/moderations", "body": {}},
        "not served": {"url": CHAT, "body": {"model": "other"}},
        "not UTF-8": '{"prompt": "caf\udce9"}',
        "longer than": "x" * (2 * MAX_LINE + 5),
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


def test_input_is_read_only_as_it_is_needed():
    lines = (Line(number, '{"prompt": "RAG", "max_tokens": 1}') for number in range(1, 10**12))
    with closing(rows.run(nextoken.load("toy"), Job("toy"), lines)) as made:
        next(made)
    assert next(lines).number == rows.AHEAD + 1


def replies(path):
    """What is left of each row without the hashes of its line."""
    return [row.get("ids") or row["response"]["body"]["choices"] for row in read(path)]


@pytest.mark.parametrize("empty", [None, "", math.nan])
def test_an_empty_cell_is_not_given(batch, source, target, tmp_path, empty):
    options = "max_tokens", "temperature", "seed", "top_k", "stop", "logit_bias", "regex", "tools", "tool_choice", "n"
    columns = dict.fromkeys(("custom_id", "prompt", "messages", "method", "url", "body", "notes", *options), empty)
    bare = [
        {"prompt": "a", "id": 7},
        {"messages": user("b")},
        {"url": CHAT, "body": {"messages": user("c"), "max_tokens": 4}},
        {"url": TEXT, "body": {"prompt": "d"}},
    ]
    table = [columns | line | ({"body": columns | line["body"]} if "body" in line else {}) for line in bare]
    defaults = "--max-tokens", 3, "--temperature", 1.5, "--seed", 8, "--logit-bias", "70=2"
    batch(write(source, bare), expected := tmp_path / "bare.jsonl", *defaults)
    batch(write(source, table), target, *defaults)
    assert replies(target) == replies(expected)
    assert [(row["custom_id"], len(row["ids"]), row["seed"]) for row in read(target)[:2]] == [(7, 3, 8), (None, 3, 8)]


def test_a_table_may_write_whole_numbers_as_floats_and_fill_objects_with_null(batch, source, target):
    body = {"prompt": "a", "max_tokens": 2.0, "n": 2.0, "logit_bias": {"70": 100, "71": None}}
    lines = [
        {"prompt": "a", "id": 7.0, "max_tokens": 2.0, "seed": 4.0, "top_k": 1.0, "logit_bias": {"70": None}},
        {"url": TEXT, "body": body},
        {"prompt": "a", "max_tokens": 2.5},
        {"prompt": "a", "seed": 2.0**60},
    ]
    batch(write(source, lines), target, "--logit-bias", "71=100")
    short, full, fraction, rounded = read(target)
    assert (repr(short["custom_id"]), short["seed"], short["ids"]) == ("7", 4, [71, 71])
    assert full["response"]["body"]["usage"]["completion_tokens"] == 4
    assert all("whole number" in row["error"]["message"] for row in (fraction, rounded))


def test_a_repeated_custom_id_is_an_error_also_across_a_resume(batch, source, target):
    lines = [LINES[0] | label for label in ({"custom_id": "x"}, {}, {}, {"id": 1}, {"id": "1"}, {"id": "x"})]
    batch(write(source, lines[:2]), target)
    batch(write(source, lines), target)
    assert [row["custom_id"] for row in read(target)] == ["x", None, None, 1, "1", None]
    *good, repeat = (row["error"] for row in read(target))
    assert not any(good)
    assert "Line 6: Line 1 has the custom_id 'x' too" in repeat["message"]


def test_a_job_in_which_every_row_fails_has_failed(batch, source, target):
    for _ in range(2):
        run = batch(write(source, [{"promt": "a"}, "{"]), target)
        assert (run.status, len(read(target))) == (1, 2)
        assert "Error: Line 1: A line needs" in run.err
    assert batch(write(source, LINES), target, "--seed", 1).status == 0


def test_an_unforeseen_failure_spoils_only_its_row_and_is_tried_again(batch, source, target, monkeypatch):
    start = rows._start_short
    with monkeypatch.context() as patch:
        patch.setattr(rows, "_start_short", lambda row, *rest: 1 / 0 if row.number == 2 else start(row, *rest))
        assert batch(source, target).status == 1
    assert [row["error"] and row["error"]["code"] for row in read(target)] == [None, "internal_error", None, None]
    assert batch(source, target).status == 0
    assert not any(row["error"] for row in read(target))


@pytest.mark.parametrize("form", [lambda body: body, lambda body: {"url": TEXT, "body": body}], ids=["short", "openai"])
def test_rows_share_prefixes_only_under_one_cache_salt(batch, source, target, form, monkeypatch):
    sequences, submit = [], Engine.submit
    monkeypatch.setattr(Engine, "submit", lambda *given: sequences.append(submit(*given)) or sequences[-1])
    monkeypatch.setattr(rows, "AHEAD", 1)
    lines = [
        form({"prompt": "A shared opening. " * 8, "max_tokens": 1, "cache_salt": salt})
        for salt in ("a", "b", None, "a", 5)
    ]
    assert batch(write(source, lines), target).status == 0
    assert [sequence.cached_tokens > 0 for sequence in sequences] == [False, False, False, True]
    assert "cache_salt" in read(target)[-1]["error"]["message"]


def test_a_grammar_past_its_budget_is_the_lines_fault(batch, source, target, monkeypatch):
    def out_of_time(*_):
        raise compiler.OutOfTimeError

    monkeypatch.setattr(compiler._Host, "advance", out_of_time)
    assert batch(write(source, [{"prompt": "a", "regex": "b+"}, LINES[0]]), target).status == 0
    assert [row["error"] and row["error"]["code"] for row in read(target)] == ["grammar_too_complex", None]

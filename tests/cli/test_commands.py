import json
from functools import partial

import numpy as np
import pytest
from support.cli import run_cli

import nextoken
from nextoken.cli import COMMANDS
from nextoken.cli.rendering import terminal
from nextoken.system import disk_cache
from nextoken.text import Tokenizer

TOY = ("-m", "toy", "--backend", "reference")


@pytest.fixture
def cli(capsys):
    return partial(run_cli, capsys)


@pytest.fixture(scope="module")
def toy():
    return nextoken.load("toy", backend="reference")


@pytest.fixture
def template(tmp_path):
    path = tmp_path / "template.jinja"
    path.write_text("{{ opening }} {% for message in messages %}{{ message.content }} {% endfor %}")
    return "--chat-template", path


def test_generate_streams_the_text_and_reports_speed_apart(cli):
    run = cli("generate", "Explain RAG", *TOY)
    assert (run.status, run.out) == (0, " a" * 64 + "\n")
    assert "reply: 64 tokens at" in run.err


def test_generate_json_is_the_python_reply(cli, toy):
    flags = "--seed", 3, "--top-k", 4, "--max-tokens", 9, "--logit-bias", "6=-inf", "--no-cache", "--no-speculate"
    run = cli("generate", "Explain RAG", *TOY, *flags, "--json")
    reply = toy.generate("Explain RAG", seed=3, top_k=4, max_tokens=9, logit_bias={6: -np.inf})
    assert [run.json[key] for key in ("text", "ids", "finish_reason", "seed")] == [reply.text, reply.ids, "length", 3]
    assert "seed 3; cut at --max-tokens" in run.err


def test_stop_and_context_end_a_reply(cli):
    assert cli("generate", "Explain RAG", *TOY, "--stop", "x", "--stop", "a a").out == " \n"
    run = cli("generate", "Explain RAG", *TOY, "--context", 5)
    assert run.out == " a a a\n"
    assert "context is full" in run.err


@pytest.mark.parametrize("data", [b"a\nb", b"a\nb\n", b"\xef\xbb\xbfa\r\nb\r\n", b"a\rb"])
def test_a_file_or_a_pipe_gives_the_clean_text(cli, tmp_path, monkeypatch, data):
    texts = []
    monkeypatch.setattr(Tokenizer, "encode", lambda _, text: texts.append(text) or [0])
    (tmp_path / "prompt").write_bytes(data)
    for source in (["--file", tmp_path / "prompt"], ["-"], []):
        assert cli("generate", *TOY, "--max-tokens", 1, *source, stdin=data).status == 0
    assert texts == ["a\nb"] * 3


def test_predict(cli):
    lines = cli("predict", "Explain RAG", *TOY).out.splitlines()
    assert lines[1].split()[:6] == [">", '"', 'a"', "3", "1.3636", "0.4679"]
    assert lines[-1] == 'Next token: " a", the highest score after repetition penalty 1.1.'
    assert "top-k 2 (keeps 2)" in cli("predict", "Explain RAG", *TOY, "--top-k", 2).out

    step = cli("predict", "Explain RAG", *TOY, "--top", 2, "--json").json
    assert (step["token"], [candidate["id"] for candidate in step["top"]]) == (3, [3, 0])
    np.testing.assert_allclose(step["probs"], [0.2354, 0.0212, 0.0404, 0.4679, 0.0959, 0.0596, 0.0796], atol=1e-4)


def test_predict_lists_the_chosen_token_even_if_it_is_not_a_leader(cli):
    assert '>  " RAG"' in cli("predict", "Explain RAG", *TOY, "--top", 1, "--logit-bias", "1=50").out


def test_score(cli, toy):
    scores = cli("score", "Explain RAG a", *TOY, "--json").json
    assert scores["logprobs"] == toy.score("Explain RAG a").tolist()
    assert scores["perplexity"] == pytest.approx(np.exp(-np.mean(scores["logprobs"])))
    lines = cli("score", "Explain RAG a", *TOY).out.splitlines()
    assert lines[3].split()[2:5] == ["3", "0.4679", "1.10"]
    assert lines[-1].startswith(f"Perplexity {scores['perplexity']:.2f}")


def test_info(cli, toy):
    assert cli("info", *TOY, "--json").json["parameters"] == toy.info()["parameters"]
    assert ["width", "8"] in [line.split() for line in cli("info", *TOY).out.splitlines()]


def test_cache(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("NEXTOKEN_CACHE", str(tmp_path))
    disk_cache.write(disk_cache.path("code", "matmul", 1), [bytes(2000)])
    assert "matmul" in cli("cache").out
    size = cli("cache", "--json").json["size"]
    assert size >= 2000
    assert cli("cache", "--clear", "--json").json == {"folder": str(tmp_path), "size": 0, "freed": size, "entries": []}


def test_the_chat_flag_system_and_template_arguments(cli, template):
    flags = *TOY, *template, "--system", "is", "--template-arg", "opening=method", "--json"
    assert cli("score", "a", "--chat", *flags).json["ids"] == [5, 2, 3]
    reply = cli("chat", "a", "--max-tokens", 3, *flags).json
    assert reply == cli("generate", "a", "--chat", "--max-tokens", 3, *flags).json
    assert reply["prompt_tokens"] == 3
    assert not reply["text"].startswith(" ")


def test_a_conversation_remembers_and_reuses_its_turns(cli, template):
    lines = b"Explain RAG " * 40 + b"\n\nis\r\n/clear\nmethod\n/exit\na\n"
    run = cli("chat", *TOY, *template, "--max-tokens", 2, "--logit-bias", "6=-inf", "--json", stdin=lines)
    turns = [json.loads(line) for line in run.out.splitlines()]
    assert [turn["prompt_tokens"] for turn in turns] == [80, 83, 1]
    assert turns[1]["cached_tokens"] >= 64


@pytest.mark.parametrize(
    ("arguments", "stdin", "cause"),
    [
        (["generate", "Explain cats"], b"", "Explain RAG is a retrieval method <eos>"),
        (["generate", "a", "--top-p", "2"], b"", "--top-p must be"),
        (["generate", "a", "--threads", "0"], b"", "--threads must be"),
        (["generate", "a", "--logit-bias", "3"], b"", "--logit-bias takes"),
        (["generate", "a", "--stop", ""], b"", "--stop takes"),
        (["generate", "a", "--system", "a"], b"", "Add --chat"),
        (["generate", "a a a", "--context", "2"], b"", "3 tokens and the context holds 2"),
        (["generate", ""], b"", "no start token"),
        (["generate"], b"", "no text"),
        (["generate", "a", "--file", "a"], b"", "both"),
        (["generate", "--file", "missing.txt"], b"", "missing.txt cannot be read"),
        (["generate", "-"], "a".encode("utf-16"), "Save it as UTF-8"),
        (["generate", "-"], "a".encode("utf-16-le"), "Save it as UTF-8"),
        (["generate", "a\udcff"], b"", "not valid Unicode"),
        (["chat", "a"], b"", "generate"),
        (["chat"], b"", "generate"),
        (["score", "a"], b"", "only one"),
    ],
)
def test_a_mistake_is_one_line_that_names_it(cli, arguments, stdin, cause):
    run = cli(*arguments, *TOY, stdin=stdin)
    assert (run.status, run.out, run.err.count("\n")) == (1, "", 1)
    assert cause in run.err


def test_a_size_may_have_a_unit(cli):
    sizes = [cli("info", "--cache-bytes", size, "--json", *TOY).json["cache_bytes"] for size in ("1.5MB", 1_500_000)]
    assert 1_400_000 < sizes[0] == sizes[1] <= 1_500_000
    assert "is 1.0 kB" in cli("trace", "a " * 30, "--tap", "*", "--memory-limit", "1kB", *TOY).err
    for flag in ("--cache-bytes", "--memory-limit"):
        run = cli("trace", "a", flag, "lots", *TOY)
        assert run.status == 2
        assert "500MB" in run.err


def test_help_lists_every_command_and_a_slip_gets_a_hint(cli):
    overview = cli().out
    for name in COMMANDS:
        assert name in overview
        assert f"nextoken {name}" in cli(name, "--help").out
    assert cli("--version").out == f"nextoken {nextoken.__version__}\n"
    run = cli("genrate")
    assert run.status == 2
    assert "generate" in run.err


def test_a_models_text_cannot_drive_the_terminal(cli, monkeypatch):
    hostile = "\x1b]0;title\x07\x9b2J\r[red]:smile:"
    monkeypatch.setattr(Tokenizer, "token_bytes", lambda *_, **__: hostile.encode())
    for command in (["generate", "--max-tokens", 1], ["predict"], ["score"]):
        assert r"\x1b]0;title\x07\x9b2J\r[red]:smile:" in cli(*command, "Explain RAG", *TOY).out
    run = cli("generate", "Explain RAG", "--max-tokens", 1, "--json", *TOY)
    assert run.json["text"] == hostile
    assert run.out.strip().isprintable()


def test_json_has_no_infinities(capsys):
    terminal.print_json({"a": np.array([1, -np.inf, np.nan])})
    assert capsys.readouterr().out == '{"a": [1.0, null, null]}\n'


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_a_schema_or_a_regex_shapes_the_reply(cli, tmp_path, command):
    ask = partial(cli, command, "Is ice cold?", "--no-speculate")
    (schema := tmp_path / "schema.json").write_text('{"type": "boolean"}')
    assert ask("--json-schema", schema).out in ("true\n", "false\n")
    assert ask("--regex", "yes|no").out in ("yes\n", "no\n")
    for text, cause in (("{", "is not JSON"), ("null", "must hold a JSON schema")):
        schema.write_text(text)
        assert cause in ask("--json-schema", schema).err


def test_a_log_hears_only_of_slow_work(capsys, monkeypatch):
    monkeypatch.setattr(terminal, "QUIET_SECONDS", 1e9)
    with terminal.progress() as report:
        report("quick", 1, 2)
        monkeypatch.setattr(terminal, "QUIET_SECONDS", 0)
        report("slow", 1, 2)
        report("slow", 2, 2)
    assert capsys.readouterr().err == "slow ...\n"

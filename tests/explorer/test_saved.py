"""The page that opens offline."""

import numpy as np
import pytest
from support.cli import run_cli
from support.explorer import served, spelled
from support.tiny import write_tiny

import nextoken
from nextoken.explorer import record
from nextoken.explorer.export import save_page

OFFLINE = {"offline": True}


def test_trace_html_steps_through_the_run(visit, toy, tmp_path, capsys):
    path = tmp_path / "run.html"
    options = [
        "--max-tokens",
        4,
        "--temperature",
        0.6,
        "--seed",
        3,
        "--logit-bias",
        "6=-9",
        "--top-k",
        3,
        "--zero-head",
        "1.0",
    ]
    assert run_cli(capsys, "trace", "Explain RAG", "-m", "toy", "--html", path, *options).status == 0
    name, patches = "blocks.2.attn.hook_pattern", {"blocks.1.attn.hook_z": nextoken.zero_head(0)}
    trace = toy.trace("Explain RAG", name, patches, max_tokens=4, temperature=0.6, seed=3, top_k=3, logit_bias={6: -9})
    assert trace.reply.stopped_by == "max_tokens"

    reader = visit(path.as_uri(), OFFLINE, layer=2).go("blocks")
    for index in range(4):
        step = toy.explain(trace, index)
        reader.go("choice").shows(".candidates td.prob", [one.prob for one in step.top(7)])
        reader.shows(".needle", step.choice.draw)
        reader.go("blocks").shows(".weights span:not(:empty)", trace[name][0][np.tril_indices(2 + index)])
        reader.press("Next token")
    assert reader.line() == [spelled(decision.text) for decision in trace.decisions]
    assert "max_tokens" in reader.text(".stop-reason")
    assert reader("[name=temperature]").is_disabled()
    reader.go("cache").shows(".timing.on tbody tr:first-child .positions", 2)
    reader.press("ES")
    assert reader.text(".primary") == "Siguiente token"


def test_the_save_button_keeps_every_branch(visit, toy_url, tmp_path):
    live = visit(toy_url).go("loop")
    live.generate(2)
    live.press("Step back")
    live.click(".story .offers .token:not(.chosen)")
    live.generate()
    saved = visit(live.save(tmp_path / "run.html"), OFFLINE).go("loop")
    assert saved.texts(".node") == live.texts(".node")
    for selector in (".node.taken", ".candidates td.prob", ".parts .figure"):
        assert saved.texts(selector) == live.texts(selector)
    saved.click(".node:not(.taken)")
    assert saved.line() == ["·a", "·a"]
    live.click(".node:not(.taken)")
    assert saved.go("blocks").texts(".weights span") == live.go("blocks").texts(".weights span")


def test_stepping_replays_each_token_with_its_own_settings(visit, toy_url, tmp_path):
    live = visit(toy_url, tree="-1.3.0_0.4.1", **{"with": ["0_1_0_1_1.1_1", "0_1_0_1_2_1"]}).go("loop")
    saved = visit(live.save(tmp_path / "run.html"), OFFLINE).go("loop")
    saved.generate()
    assert saved.text(".candidates tr.chosen .token") == "·retrieval"
    assert saved.text(".repetition_penalty output") == "2.00"
    saved.generate()
    assert saved.line() == ["·a", "·retrieval"]


def test_a_large_run_keeps_the_last_rows_of_attention(visit, toy, tmp_path, monkeypatch):
    monkeypatch.setattr(record, "ATTENTION_WEIGHTS", 3 * (9 + 8))
    save_page(toy, "a method is a retrieval method Explain RAG", tmp_path / "run.html", max_tokens=1)
    reader = visit((tmp_path / "run.html").as_uri(), OFFLINE).go("blocks")
    pattern = toy.trace("a method is a retrieval method Explain RAG")["blocks.0.attn.hook_pattern"]
    reader.shows(".weights span:not(:empty)", pattern[0, 7])
    assert "the first rows were not saved" in reader.text(".attention")


def test_tokens_are_text_live_and_saved(visit, tmp_path):
    markup = ["</script><script>window.ran=1</script>", "<img src=x onerror=window.ran=1>", "<!--<script>"]
    model = nextoken.load(write_tiny(tmp_path / "model", "llama", vocab_size=261))
    model.tokenizer.inner.add_tokens(markup)
    model.tokenizer.inner.save(str(tmp_path / "model" / "tokenizer.json"))
    model = nextoken.load(tmp_path / "model")
    save_page(model, "".join(markup), tmp_path / "run.html", max_tokens=2, logit_bias={258: 100, 0: -np.inf})
    with served(model) as address:
        for reader in (visit(address, text="".join(markup)), visit((tmp_path / "run.html").as_uri(), OFFLINE)):
            reader.generate()
            reader.rest()
            assert reader.texts(".chip .spelling")[:3] == list(map(spelled, markup))
            assert reader("body :is(script, img)").count() == 0
            assert reader.page.evaluate("window.ran") is None
        assert reader.line() == markup[:1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--max-tokens", 257], "--max-tokens is 257, and a page holds 256"),
        (["--json"], "takes none of"),
        (["--zero-head", "9.0"], "blocks.9"),
    ],
)
def test_a_refused_page_leaves_the_old_file(tmp_path, capsys, arguments, message):
    (path := tmp_path / "run.html").write_text("old")
    run = run_cli(capsys, "trace", "Explain RAG", "-m", "toy", "--html", path, *arguments)
    assert run.status == 1
    assert message in run.err
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]

"""The commands for tracing and probing."""

from dataclasses import asdict
from functools import partial

import numpy as np
import pytest
from support.cli import run_cli

import nextoken

TOY = ("-m", "toy")
WORKED_EXAMPLE = [
    "-0.7682 -0.2214 -0.1182 1.0726 -1.6504 -0.6181 1.6193 0.6844",
    "-0.6471 -0.1905 -0.0413 0.9344 -1.7325 -0.5531 1.7769 0.4532",
    *("0.6765 0.2354", "-1.7306 0.0212", "-1.0857 0.0404", "1.3636 0.4679"),
    *("-0.2210 0.0959", "-0.6975 0.0596", "-0.4073 0.0796"),
    '" a" (id 3), decided by the model.',
]


@pytest.fixture
def cli(capsys):
    return partial(run_cli, capsys)


def squeezed(run):
    assert run.status == 0, run.err
    return " ".join(run.out.split())


def test_the_toys_walk_prints_every_number(cli, toy):
    out = squeezed(cli("trace", "Explain RAG", *TOY))
    for line in WORKED_EXAMPLE:
        assert line in out
    for name, value in toy.trace("Explain RAG").items():
        for row in value.reshape(-1, value.shape[-1]):
            assert " ".join(f"{number:.4f}" for number in row) in out, name


def test_the_walk_shows_the_draw_landing(cli, toy):
    step = toy.predict("Explain RAG", seed=2)
    out = squeezed(cli("trace", "Explain RAG", *TOY, "--seed", 2, "--max-tokens", 3))
    assert f'gives {step.choice.draw:.4f}, and "{step.text}" covers' in out
    assert "top-p 0.95 keeps 5 and cuts 0.0358" in out
    assert "Each generated token" in out


def test_the_walk_through_any_layout(cli, load, layout):
    text = "a " * 70
    out = squeezed(cli("trace", text, "-m", load.source(layout)))
    assert f"(id {load(layout).predict(text).token})" in out


def test_save_and_load(cli, toy, tmp_path):
    path = tmp_path / "run.safetensors"
    assert "Saved 71 values" in cli("trace", "Explain RAG", *TOY, "--save", path, "--max-tokens", 1).err
    assert "blocks.*.attn.hook_pattern 3 [1, 3, 3]" in squeezed(cli("trace", "--load", path))
    assert WORKED_EXAMPLE[1] in squeezed(cli("trace", "--load", path, "--tap", "*2.hook_resid_post"))
    shown = cli("trace", "--load", path, "--tap", "hook_embed", "--json").json
    assert shown["taps"] == {"hook_embed": toy.trace("Explain RAG a")["hook_embed"].tolist()}
    assert "only --tap" in cli("trace", "--load", path, "--zero-head", "0.0").err


def test_json_is_what_python_gives(cli, toy, tmp_path):
    np.save(tmp_path / "v.npy", np.arange(8))
    flags = "Explain RAG", *TOY, "--zero-head", "1.0", "--steer", f"hook_embed={tmp_path / 'v.npy'}", "--json"
    patches = {"blocks.1.attn.hook_z": nextoken.zero_head(0), "hook_embed": nextoken.steer(np.arange(8))}
    assert cli("why", *flags, "--other", "is").json == asdict(toy.why("Explain RAG", None, "is", patches))
    assert cli("lens", *flags, "--token", "is").json["ranks"] == toy.lens("Explain RAG", -1, patches).ranks(2)
    trace = toy.trace("Explain RAG", [], patches, max_tokens=32, seed=1)
    assert cli("decisions", *flags, "--seed", 1).json["decisions"] == list(map(asdict, trace.decisions))
    assert cli("trace", *flags).json["logits"] == trace.logits[1:2].tolist()
    steps = toy.compare("Explain RAG", {}, {"patches": patches, "repetition_penalty": 2}).steps
    assert cli("compare", *flags, "--vs", "repetition-penalty=2").json["steps"] == list(map(asdict, steps))
    assert cli("neighbours", "a", *TOY, "--json").json == asdict(toy.neighbours("a"))
    swept = cli("sweep", "a a", "--source", "is a", "--token", "a", *TOY, "--json").json
    assert swept["scores"] == toy.sweep("a a", "is a", "a").scores.tolist()


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        (("lens", "Explain RAG"), 'block 2 1 " a" 0.468'),
        (("why", "Explain RAG", "--top", 3), "sum +0.6871"),
        (("decisions", "Explain RAG", "--max-tokens", 2), "The model decided 2, the penalty 0, the draw 0."),
        (("neighbours", "a is"), "'a is' is 2 tokens"),
        (("similarity", "a", "a", "is RAG"), '"a" 1.0000'),
        (("compare", "Explain RAG", "--vs", "backend=reference"), "They never part."),
        (("compare", "Explain RAG", "--vs", "repetition_penalty=5"), "They first part at step 1."),
        (("sweep", "a a", "--source", "is a", "--token", "a", "--other", "is"), "0 1.00 ."),
        (("sweep", "a a", "--source", "is a", "--token", "a", "--heads"), "attn.hook_z"),
        (("sweep", "a a", "--source", "a a", "--token", "a"), "nothing to recover"),
    ],
)
def test_tables(cli, arguments, shown):
    assert shown in squeezed(cli(*arguments, *TOY))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("trace", "a", "--tap", "pattern"), "Near names"),
        (("trace", "a", "--zero-head", "3"), "--zero-head takes LAYER.HEAD"),
        (("trace", "a", "--zero-head", "0.1"), "heads are 0 to 0"),
        (("lens", "a", "--steer", f"hook_embed={__file__}"), "not a .npy file"),
        (("lens", "a", "--position", 1), "--position must be"),
        (("compare", "a"), "how the second run differs"),
        (("compare", "a", "--vs", "temprature=1"), "Did you mean temperature"),
    ],
)
def test_a_slip_gets_one_message(cli, arguments, message):
    run = cli(*arguments, *TOY)
    assert (run.status, run.out) == (1, "")
    assert message in run.err
